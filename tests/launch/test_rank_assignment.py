"""Ordinary Spark tasks, played by threads that each start a real supervisor, become one launch's ranks."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from horovod_spark_ext.common.backend import WorkerLostError
from horovod_spark_ext.launch.child import run_child
from horovod_spark_ext.launch.heartbeat import Member
from horovod_spark_ext.launch.spark.stage import most_at_once
from horovod_spark_ext.runtime import worker_context
from tests.launch import jobs

A, B = "127.0.0.1", "127.0.0.2"


class Tasks:
    """A backend of two ranks. ``play`` gets a function that starts one try of a task and returns a future."""

    def __init__(self, play):
        self._play = play

    def num_processes(self):
        return 2

    def run(self, fn, args=(), env=None):
        with ThreadPoolExecutor(3) as pool:
            self._play(lambda *place, **tries: pool.submit(run_child, *args, Member(*place, **tries)))


def test_a_task_waits_for_the_others_and_then_knows_its_host_cores_and_gpus(tmp_path):
    def play(start):
        early = start(B, 1, 4, ("3",))
        jobs.wait_for(lambda: list(tmp_path.glob("*/member.1")))
        assert not wait([early], 0.2).done
        start(A, 0, 2)

    def job():
        context = worker_context.current()
        return context.host, context.local_size, context.threads, context.gpus

    assert jobs.launch(Tasks(play), job, tmp_path) == [(A, 1, 2, ()), (B, 1, 4, ("3",))]


def test_a_retry_takes_no_rank_and_frees_the_others_by_ending_the_launch_as_a_loss(tmp_path):
    def play(start):
        start(A, 0)
        start(B, 1, is_first_try=False)

    with pytest.raises(WorkerLostError, match="The Spark task of rank 1 failed"):
        jobs.launch(Tasks(play), os.mkdir, tmp_path, tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


def test_a_speculative_copy_stops_nobody_and_outlasts_the_worker(tmp_path):
    def play(start):
        start(A, 0)
        start(A, 1)
        jobs.wait_for(lambda: len(list(tmp_path.glob("worker-*"))) == 2)
        copy = start(B, 1, is_first_try=False, may_be_speculative=True)
        clock.start()
        assert not wait([copy], 2.5).done  # That is over a minute on the clock.
        (tmp_path / "release").touch()

    def job():
        (tmp_path / f"worker-{os.getpid()}").touch()
        jobs.wait_for((tmp_path / "release").exists)
        return worker_context.current().host

    clock = jobs.FastClock(tmp_path)
    with clock.injected():
        assert jobs.launch(Tasks(play), job, tmp_path / "mail") == [A, A]
    assert len(list(tmp_path.glob("worker-*"))) == 2


def test_a_copy_of_a_task_that_never_came_ends_the_launch_as_a_loss(tmp_path):
    clock = jobs.FastClock(tmp_path, speed=100)
    clock.start()
    backend = Tasks(lambda start: start(B, 1, is_first_try=False, may_be_speculative=True))
    with clock.injected(), pytest.raises(WorkerLostError, match="The Spark task of rank 1 failed"):
        jobs.launch(backend, time.sleep, tmp_path / "mail", 600)


def test_slots_are_counted_by_the_tasks_that_ran_at_once():
    assert most_at_once([(0, 3), (0.2, 3.2), (3, 6), (3.3, 6.3), (6.1, 9.1)]) == 2
