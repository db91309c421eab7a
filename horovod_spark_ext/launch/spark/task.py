"""What a task does: find its place, and hold one child until that ends.

A task returns its problems and does not raise them, because Spark would print a JVM stack trace for each.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import re
import socket
import tempfile
from collections.abc import Iterator

import psutil
from pyspark import BarrierTaskContext, TaskContext

from horovod_spark_ext.launch.channel import ENDED, EXCHANGE, FAILURE, JOB, OUTPUT, PROBLEM, RESULT, Channel
from horovod_spark_ext.launch.child import Child, run_child
from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.launch.heartbeat import DriverMonitor
from horovod_spark_ext.launch.rank_assignment import Member
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime.placement import Placement

# What a task returns to the driver: named pieces of bytes.
Reply = tuple[str, bytes]

OWN_PROBLEM = "problem"  # The name of a reply that is a pickled `Problem`. Any other is part of a message.

_REPLY_BYTES = 16 << 20  # Well under Spark Connect's limit on a message.


def run_task(spec: Spec) -> Iterator[Reply]:
    """Run one worker in a barrier stage, over a channel that every host shares."""
    context = BarrierTaskContext.get()
    placement = _placement(context)
    child = None
    problem: Problem | None = None
    try:
        try:
            child = Child(spec, placement)
        except RuntimeError as error:
            problem = Problem(str(error))
        is_ready = child is not None and child.wait_until_ready()
        all_ready = True
        if placement.local_size < spec.size:
            # A host that cannot see the channel cannot use it to stop the others.
            all_ready = all(context.allGather("ready" if is_ready else ""))
        if child is not None and (all_ready or not is_ready):
            child.wait()
    finally:
        if child is not None:
            problem = child.close()
    if problem:
        yield OWN_PROBLEM, pickle.dumps(problem)


def run_ordinary_task(spec: Spec, may_speculate: bool) -> Iterator[Reply]:
    """Run one worker with no barrier. The tasks meet in the channel."""
    context = TaskContext.get()
    assert context is not None
    member = Member(
        executor_host(),
        context.partitionId(),
        *_resources(context),
        is_first_try=context.attemptNumber() == 0,
        may_be_speculative=may_speculate,
    )
    problem, has_told_driver = run_child(spec, member)
    if problem and not has_told_driver:
        # A reply would reach the driver only after all the others, which wait for this task.
        raise RuntimeError(problem.text)
    return iter(())


def look_for_job(channel: Channel) -> Iterator[Reply]:
    """Reply only if this task cannot see the driver's channel."""
    with contextlib.suppress(OSError):
        if channel.is_open():
            return
    yield JOB, b""


def run_unshared_task(spec: Spec, job: bytes) -> Iterator[Reply]:
    """Run one worker where hosts share no folder, as in ``backend.run`` on a cluster, with no store.

    Each task has a private channel, for which it stands in for the driver. Spark's ``allGather`` copies the
    small messages between the channels, and the worker's own are returned to the driver at the end.
    """
    context = BarrierTaskContext.get()
    with tempfile.TemporaryDirectory() as folder:
        channel = Channel(folder)
        channel.secret = spec.channel.secret  # The workers check each other's messages with it.
        channel.write(JOB, job)
        spec = dataclasses.replace(spec, channel=channel)
        with (
            contextlib.closing(DriverMonitor(spec, has_reader=False)) as monitor,
            contextlib.closing(Child(spec, _placement(context))) as child,
        ):
            monitor.start()
            received = _copy_messages(context, channel, child)
            if problem := child.close():
                yield OWN_PROBLEM, pickle.dumps(problem)
        for name in sorted(channel.names() - received):
            if name.startswith((OUTPUT, RESULT, FAILURE)):
                data = channel.read(name) or b""
                for start in range(0, len(data), _REPLY_BYTES):
                    yield name, data[start : start + _REPLY_BYTES]


def _copy_messages(context: BarrierTaskContext, channel: Channel, child: Child) -> set[str]:
    """Share messages with the other tasks until all their children end. Returns the names of theirs."""
    sent: set[str] = set()
    received: set[str] = set()
    while True:
        has_ended = child.wait(0.2)
        news = {
            name: data.hex()
            for name in channel.names() - sent - received
            if name.startswith((EXCHANGE, FAILURE, PROBLEM, ENDED))
            and (data := channel.read(name)) is not None
        }
        sent.update(news)
        reports = [json.loads(text) for text in context.allGather(json.dumps([has_ended, news]))]
        for _, messages in reports:
            # A rank's end comes last, or its peers would take it to have skipped an exchange.
            for name in sorted(messages.keys() - sent, key=lambda name: name.startswith(ENDED)):
                channel.write(name, bytes.fromhex(messages[name]))
                received.add(name)
        if all(ended for ended, _ in reports):
            return received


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
