"""What a task does: find its place, and hold one child until that ends.

A task returns its problems and does not raise them, because Spark would print a JVM stack trace for each.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import socket
import tempfile
from collections.abc import Iterator

import psutil
from pyspark import BarrierTaskContext, TaskContext

from horovod_spark_ext.launch import seats
from horovod_spark_ext.launch.child import Child, run_child
from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.launch.mailbox import ENDED, EXCHANGE, JOB, STOP, Mailbox
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime.placement import Placement

# What a task returns to the driver: named pieces of bytes.
Reply = tuple[str, bytes]

PROBLEM = "problem"
LOSS = "loss"

_REPLY_BYTES = 16 << 20  # Well under Spark Connect's limit on a message.


def run_task(ticket: Ticket) -> Iterator[Reply]:
    """Run one worker over a mailbox that every host shares."""
    context = BarrierTaskContext.get()
    placement = _placement(context)
    child = None
    problem: Problem | None = None
    try:
        try:
            child = Child(ticket, placement)
        except RuntimeError as error:
            problem = Problem(str(error))
        is_ready = child is not None and child.wait_until_ready()
        all_ready = True
        if placement.local_size < ticket.size:
            # A host that cannot see the mailbox cannot use it to stop the others.
            all_ready = all(context.allGather("ready" if is_ready else ""))
        if child is not None and (all_ready or not is_ready):
            child.wait()
    finally:
        if child is not None:
            problem = child.close()
    if problem:
        yield _reply(problem)


def run_ordinary_task(ticket: Ticket, may_speculate: bool) -> Iterator[Reply]:
    """Run one worker with no barrier. The tasks meet in the mailbox."""
    context = TaskContext.get()
    assert context is not None
    seat = seats.Seat(
        context.partitionId(),
        executor_host(),
        *_resources(context),
        is_first=context.attemptNumber() == 0,
        may_be_speculative=may_speculate,
    )
    try:
        problem = run_child(ticket, seat)
    except RuntimeError as error:
        problem = Problem(str(error))
    if problem:
        with contextlib.suppress(Exception):  # The mailbox may be the very problem.
            if seat.is_first and seats.give_up(ticket.mailbox, seat.rank, problem):
                return iter(())
        # A reply would reach the driver only after all the others, which wait for this task.
        raise RuntimeError(str(problem))
    return iter(())


def look_for_job(mailbox: Mailbox) -> Iterator[Reply]:
    """Reply only if this task cannot see the driver's mailbox."""
    with contextlib.suppress(OSError):
        if JOB in mailbox.names():
            return
    yield PROBLEM, b""


def run_unshared_task(ticket: Ticket, job: bytes) -> Iterator[Reply]:
    """Run one worker where hosts share no folder, as in ``backend.run`` on a cluster, with no store.

    Each task has a private mailbox. Spark's ``allGather`` copies the small messages between them, and
    the rest is returned to the driver at the end.
    """
    context = BarrierTaskContext.get()
    with tempfile.TemporaryDirectory() as folder:
        mailbox = Mailbox(folder)
        mailbox.write(JOB, job)
        ticket = dataclasses.replace(ticket, mailbox=mailbox)
        with contextlib.closing(Child(ticket, _placement(context))) as child:
            copied = _copy_messages(context, mailbox, child)
            if problem := child.close():
                yield _reply(problem)
        for name in sorted(mailbox.names() - copied - {JOB}):
            data = mailbox.read(name) or b""
            for start in range(0, len(data), _REPLY_BYTES):
                yield name, data[start : start + _REPLY_BYTES]


def _copy_messages(context: BarrierTaskContext, mailbox: Mailbox, child: Child) -> set[str]:
    copied: set[str] = set()
    while True:
        has_ended = child.wait(0.2)
        news = {
            name: data.decode()
            for name in mailbox.names() - copied
            if name.startswith((EXCHANGE, ENDED, STOP)) and (data := mailbox.read(name)) is not None
        }
        copied.update(news)
        reports = [json.loads(text) for text in context.allGather(json.dumps([has_ended, news]))]
        for _, messages in reports:
            # A rank's end comes last, or its peers would take it to have skipped an exchange.
            for name in sorted(messages.keys() - copied, key=lambda name: name.startswith(ENDED)):
                mailbox.write(name, messages[name].encode())
                copied.add(name)
        if all(ended for ended, _ in reports):
            return copied


def _reply(problem: Problem) -> Reply:
    return LOSS if problem.is_loss else PROBLEM, problem.encode()


def _placement(context: BarrierTaskContext) -> Placement:
    hosts = tuple(host_of(info.address) for info in context.getTaskInfos())
    return Placement(context.partitionId(), hosts, *_resources(context))


def _resources(context: TaskContext) -> tuple[int, tuple[str, ...]]:
    """The task's cores, and the addresses of its GPUs."""
    gpus = context.resources().get("gpu")
    return max(1, int(context.cpus())), tuple(gpus.addresses) if gpus else ()


def executor_host() -> str:
    """The address by which Spark knows this executor.

    Only barrier tasks are told it. Every cluster manager also puts it on the executor's command line.
    """
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            words = parent.cmdline()
            if "--executor-id" in words and "--hostname" in words[:-1]:
                return host_of(words[words.index("--hostname") + 1])
    return os.environ.get("SPARK_LOCAL_HOSTNAME") or os.environ.get("SPARK_LOCAL_IP") or socket.gethostname()


def host_of(address: str) -> str:
    """The host in Spark's ``host``, ``host:port`` or ``[IPv6]:port``."""
    match = re.fullmatch(r"\[(.+)\](?::\d+)?|([^:]+):\d+", address)
    return address if match is None else match[1] or match[2]
