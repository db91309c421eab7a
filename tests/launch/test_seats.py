"""Ordinary Spark tasks, played by threads, meet in a mailbox."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from horovod_spark_ext.launch import rank_assignment
from horovod_spark_ext.launch.channel import ENDED, JOB, MEMBER, STARTED, STOP, Mailbox
from horovod_spark_ext.launch.rank_assignment import Seat
from horovod_spark_ext.launch.spark.stage import most_at_once
from horovod_spark_ext.launch.spec import Ticket
from horovod_spark_ext.runtime.placement import Placement


@pytest.fixture
def mailbox(tmp_path):
    mailbox = Mailbox(str(tmp_path))
    mailbox.write(JOB)
    return mailbox


@pytest.fixture
def take(mailbox):
    ticket = Ticket(mailbox, 2, 60, 60, {})
    with ThreadPoolExecutor(3) as pool:
        yield lambda seat: pool.submit(seat.take, ticket, lambda: False)
        mailbox.delete(JOB)


def still_waits(future):
    return not wait([future], 0.2).done


def test_a_task_waits_for_the_others_and_then_knows_every_host(take):
    early = take(Seat(1, "b", 4, ("3",)))
    assert still_waits(early)
    assert take(Seat(0, "a", 2)).result() == Placement(0, ("a", "b"), 2)
    assert early.result() == Placement(1, ("a", "b"), 4, ("3",))


def test_a_stopped_launch_frees_the_task_that_waits(take, mailbox):
    early = take(Seat(0, "a", 1))
    mailbox.write(STOP)
    assert early.result() is None


def test_a_retry_takes_no_place_and_ends_the_launch_as_a_loss(take, mailbox):
    peer = take(Seat(0, "a", 1))
    assert take(Seat(1, "b", 1, is_first=False)).result() is None
    assert peer.result() is None
    [problem] = rank_assignment.problems_in(mailbox)
    assert problem.is_loss and "rank 1" in problem


def test_a_speculative_copy_stops_nobody_and_outlasts_the_worker(take, mailbox, monkeypatch):
    monkeypatch.setattr(rank_assignment, "_LATE_SECONDS", 0.1)
    for name in (f"{MEMBER}0", f"{MEMBER}1", f"{STARTED}1"):
        mailbox.write(name, b"a")
    copy = take(Seat(1, "b", 1, is_first=False, may_be_speculative=True))
    assert still_waits(copy)
    mailbox.write(f"{ENDED}1")
    assert copy.result() is None
    assert STOP not in mailbox.names() and mailbox.read(f"{MEMBER}1") == b"a"


def test_a_copy_of_a_task_that_never_came_ends_the_launch_as_a_loss(take, mailbox, monkeypatch):
    monkeypatch.setattr(rank_assignment, "_LATE_SECONDS", 0.1)
    assert take(Seat(1, "b", 1, is_first=False, may_be_speculative=True)).result() is None
    assert STOP in mailbox.names() and rank_assignment.problems_in(mailbox)[0].is_loss


def test_slots_are_counted_by_the_tasks_that_ran_at_once():
    assert most_at_once([(0, 3), (0.2, 3.2), (3, 6), (3.3, 6.3), (6.1, 9.1)]) == 2
