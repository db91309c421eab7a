"""Spark's tasks: one job, the stage of a launch and what its tasks do, and a count of slots by using them."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import pickle
import re
import socket
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import psutil
from pyspark import BarrierTaskContext, TaskContext
from pyspark.sql.types import BinaryType, StructType

from horovod_spark_ext.internals import is_connect, session_tags
from horovod_spark_ext.launch import fork_server
from horovod_spark_ext.launch.channel import ENDED, EXCHANGE, FAILURE, JOB, OUTPUT, PROBLEM, RESULT, Channel
from horovod_spark_ext.launch.child import Child, run_child, start_fork_server
from horovod_spark_ext.launch.driver import fit_launch
from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.launch.heartbeat import DriverMonitor, Member
from horovod_spark_ext.launch.notices import Executor
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.spark.slots import Cluster
from horovod_spark_ext.launch.spec import Options, Spec
from horovod_spark_ext.runtime import placement

logger = logging.getLogger(__name__)

Task = Callable[[], Iterable[Any]]  # What it yields reaches the driver when every task has ended.

_SCHEMA = StructType().add("reply", BinaryType())
_REPLY_BYTES = 16 << 20  # Well under Spark Connect's limit on a message.
_WARNING_SECONDS = 30.0  # Of waiting for slots.
_CANCEL_SECONDS = 10.0
_END_SECONDS = 5.0  # How long tasks get to end by themselves before they are cancelled.
HOLD_SECONDS = 3.0  # Longer than tasks take to start, and than clocks differ.
_GROWTH_SECONDS = 20.0  # How long dynamic allocation may take to bring another executor.

# Spark keeps these for each thread. The job must stay in its caller's group and pool.
_THREAD_PROPERTIES = (
    "spark.jobGroup.id",
    "spark.job.description",
    "spark.job.interruptOnCancel",
    "spark.job.tags",
    "spark.scheduler.pool",
)

# Spark's words for a task that died or was killed. A cancelled job and a task's exception have none of them.
_LOSS = re.compile(
    r"ExecutorLostFailure|TaskKilled|TaskResultLost|Python worker exited unexpectedly"
    r"|java\.(net\.SocketException|io\.IOException): (Connection reset|Broken pipe)"
)
_CANCELLED = re.compile(r"Job \d+ cancelled|OPERATION_CANCELED")
_BARRIER_REFUSED = re.compile(r"BarrierJobRunWithDynamicAllocation|not support dynamic resource allocation")

# The launches of this driver that occupy slots now. The others are waiting their turn.
_holding_slots: set[Stage] = set()
# Ordinary tasks take slots one by one. Two launches with half each would wait for each other.
_gathering = threading.Lock()
# For each session, until when each kind of fork server is known to be running.
_warmed: WeakKeyDictionary[Any, dict[object, float]] = WeakKeyDictionary()


class SparkJob:
    """Calls ``task`` in ``size`` Spark tasks, from a thread, so the caller is free to show output or cancel.

    Afterwards ``replies`` or ``error`` is set.
    """

    def __init__(
        self, spark: Any, size: int, task: Task, *, barrier: bool = False, profile: Any = None
    ) -> None:
        def run(batches: Iterable[Any]) -> Iterator[Any]:  # It is nested, so it needs no package of ours.
            import pyarrow as pa

            for _ in batches:  # Spark reuses a Python worker only if it has read all its input.
                pass
            for reply in task():
                yield pa.record_batch([[pickle.dumps(reply)]], names=["reply"])

        self.replies: list[Any] = []
        self.error: Exception | None = None
        self.waiting_since = time.monotonic()
        self._spark = spark
        self._tag = f"horovod-spark-ext-{uuid.uuid4().hex}"
        self._done = threading.Event()
        names = () if is_connect(spark) else _THREAD_PROPERTIES
        properties = {name: spark.sparkContext.getLocalProperty(name) for name in names}
        options = {"barrier": barrier} if profile is None else {"barrier": barrier, "profile": profile}
        frame = spark.range(size, numPartitions=size).mapInArrow(run, _SCHEMA, **options)
        collect = partial(self._collect, frame, properties, session_tags(spark))
        threading.Thread(target=collect, name="spark-stage", daemon=True).start()

    def wait(self, timeout: float) -> bool:
        return self._done.wait(timeout)

    def finish(self, timeout: float, description: str) -> bool:
        """Wait for the replies, or cancel the job and return False once it has waited for ``timeout``.

        Fits of one driver take turns, so the count begins anew while another launch occupies slots.

        Raises:
            RuntimeError: If the job fails. Its message begins with ``description``.
        """
        try:
            while not self.wait(0.1):
                if _holding_slots:
                    self.waiting_since = time.monotonic()
                elif time.monotonic() - self.waiting_since > timeout:
                    return False
        finally:
            self.cancel()
        if self.error is not None:
            raise RuntimeError(f"{description} {without_java_stack(self.error)}")
        return True

    def cancel(self) -> None:
        deadline = time.monotonic() + _CANCEL_SECONDS
        # Repeated, because a job that is still being planned does not have its tag yet.
        while not self._done.is_set() and time.monotonic() < deadline:
            with contextlib.suppress(Exception):  # A stopped session has no job to cancel.
                if is_connect(self._spark):
                    self._spark.interruptTag(self._tag)
                else:
                    self._spark.sparkContext.cancelJobsWithTag(self._tag)
            self._done.wait(0.5)

    def _collect(self, frame: Any, properties: dict[str, str | None], tags: set[str]) -> None:
        try:
            for name, value in properties.items():
                if value is not None:
                    self._spark.sparkContext.setLocalProperty(name, value)
            for tag in tags:
                self._spark.addTag(tag)
            if is_connect(self._spark):
                self._spark.addTag(self._tag)
            else:
                self._spark.sparkContext.addJobTag(self._tag)
            self.replies = [pickle.loads(row["reply"]) for row in frame.collect()]
        except Exception as error:
            self.error = error
        finally:
            self._done.set()


def without_java_stack(error: Exception) -> str:
    """Spark's message, without the JVM's frames."""
    lines = str(error).splitlines()
    kept = (line for line in lines if line.strip() and not line.lstrip().startswith(("at ", "... ")))
    return "\n".join(dict.fromkeys(kept))[:4000]


class Stage:
    """Submits the tasks of a launch: a barrier stage, or ordinary tasks where Spark refuses one.

    Where executors may not see the channel, a first stage asks them. ``has_limit`` says that the user has
    chosen ``start_timeout``.
    """

    def __init__(self, cluster: Cluster, spec: Spec, *, has_limit: bool) -> None:
        spec = replace(spec, keep_warm=_warm_seconds(cluster, spec))
        self._cluster, self._spec = cluster, spec
        # A local master's slots are known to exist, and only this program's jobs can be using them.
        self._is_patient = cluster.is_local and not has_limit
        self._is_asking = not cluster.is_local and fit_launch.get() is None
        self._is_unshared = self._is_gathering = False
        self._is_barrier = not cluster.is_dynamic
        self._profile = cluster.profile_for(spec.size, spec.env)
        self._warn_at = time.monotonic() + _WARNING_SECONDS
        self._job = self._submit()

    def wait(self, timeout: float) -> bool:
        if self._job is None:
            self._job = self._submit(timeout)
            return False
        if not self._job.wait(timeout):
            return False
        if self._job.error is not None:
            # Some Spark Connect servers do not show their settings.
            if not (self._is_barrier and _BARRIER_REFUSED.search(str(self._job.error))):
                return True
            self._is_barrier, self._profile = False, None
        elif self._is_asking:
            self._is_asking, self._is_unshared = False, bool(self._job.replies)
        else:
            return True
        self._job = self._submit()
        return False

    def is_excused(self, started: int) -> bool:
        if started or self._is_unshared:
            _holding_slots.add(self)
            self._stop_gathering()
            # Unshared tasks cannot say that they have started; the first stage showed that they can.
            return self._is_unshared
        if time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            logger.warning("Still waiting for %d task slots to be free at once.", self._spec.size)
        return self._is_patient or self._job is None or bool(_holding_slots)

    def is_cancelled(self) -> bool:
        error = self._job and self._job.error
        return error is not None and bool(_CANCELLED.search(str(error)))

    def close(self) -> list[Problem]:
        if self._job is None:
            return []
        try:
            # Tasks that end by themselves leave Spark's log quiet and its Python workers reusable.
            is_ending = self in _holding_slots and not self._is_unshared
            has_ended = self._job.wait(_END_SECONDS if is_ending else 0)
            if not has_ended:
                self._job.cancel()
        finally:
            _holding_slots.discard(self)
            self._stop_gathering()
        if has_ended and self._job.error is not None:
            text = without_java_stack(self._job.error)
            return [
                Problem(f"The Spark job that held the workers ended early. {text}", bool(_LOSS.search(text)))
            ]
        return self._take_replies(self._job) if has_ended and not self._is_asking else []

    def _submit(self, patience: float = 0) -> SparkJob | None:
        """The job for the next step, or None while another launch is gathering its tasks."""
        spec = self._spec
        if self._is_asking:
            task: Task = partial(_look_for_job, spec.channel)
        elif self._is_unshared:
            if not self._is_barrier:
                raise RuntimeError(
                    f"Executors cannot see {spec.channel.location}, and under dynamic allocation the "
                    "workers have no other way to meet. Set TMPDIR on the driver to a folder that every "
                    "executor can read and write, or set spark.dynamicAllocation.enabled=false."
                )
            task = partial(_run_unshared_task, spec, spec.channel.load(JOB))
        elif self._is_barrier:
            task = partial(run_barrier_task, spec, is_local=self._cluster.is_local)
        else:
            task = partial(_run_ordinary_task, spec, self._cluster.may_speculate)
            self._is_gathering = _gathering.acquire(timeout=patience)
            if not self._is_gathering:
                return None
        try:
            return SparkJob(
                self._cluster.spark, spec.size, task, barrier=self._is_barrier, profile=self._profile
            )
        except BaseException:
            self._stop_gathering()
            raise

    def _stop_gathering(self) -> None:
        if self._is_gathering:
            self._is_gathering = False
            _gathering.release()

    def _take_replies(self, job: SparkJob) -> list[Problem]:
        pieces = defaultdict(list)
        for name, piece in job.replies:
            pieces[name].append(piece)
        problems = pieces.pop(PROBLEM, [])
        for name, message in pieces.items():
            self._spec.channel.write(name, b"".join(message))
        return problems


def _warm_seconds(cluster: Cluster, options: Options) -> float:
    if options.keep_warm is not None:
        return options.keep_warm
    # A cluster manager may count a fork server's memory against the executor once for each fork.
    return fork_server.DEFAULT_SECONDS if cluster.is_local else 0


def warm_up(cluster: Cluster, options: Options, size: int) -> SparkJob | None:
    """Submit tasks that start the executors' fork servers and end at once, unless those are running."""
    seconds, now = _warm_seconds(cluster, options), time.monotonic()
    warmed, key = _warmed.setdefault(cluster.spark, {}), (options.preload, frozenset(options.env.items()))
    if cluster.is_dynamic or not seconds or now < warmed.get(key, -math.inf):
        return None
    warmed[key] = now + seconds
    options = replace(options, keep_warm=seconds, console=Console())  # Streams stay in the driver.
    return SparkJob(cluster.spark, 1 if cluster.is_local else size, partial(_warm_up_task, options))


def _warm_up_task(options: Options) -> tuple[()]:
    context = TaskContext.get()
    assert context is not None
    start_fork_server(options, _member(context, hosts=(placement.LOOPBACK,)), is_driver=False)
    return ()


def run_barrier_task(spec: Spec, *, is_local: bool) -> Iterator[tuple[str, Problem]]:
    """Run one worker. A problem is returned if it can be, since Spark prints a stack trace for an error."""
    member = _barrier_member(is_local=is_local)
    if problem := run_child(spec, member):
        if not problem.is_posted and len(set(member.hosts)) > 1:
            raise RuntimeError(problem.text)  # A reply would wait for the other hosts, which wait for this.
        yield PROBLEM, problem


def _run_ordinary_task(spec: Spec, may_speculate: bool) -> tuple[()]:
    """Run one worker with no barrier. The tasks meet in the channel."""
    context = TaskContext.get()
    assert context is not None
    member = _member(
        context,
        host=own_address(executor_host()),
        is_first_try=not context.attemptNumber(),
        may_be_speculative=may_speculate,
    )
    if (problem := run_child(spec, member)) and not problem.is_posted:
        raise RuntimeError(problem.text)  # A reply would wait for the other tasks, which wait for this one.
    return ()


def _look_for_job(channel: Channel) -> Iterator[str]:
    """Reply only if this task cannot see the driver's channel."""
    with contextlib.suppress(OSError):
        if channel.is_open():
            return
    yield socket.gethostname()


def _run_unshared_task(spec: Spec, job: bytes) -> Iterator[tuple[str, Problem | bytes]]:
    """Run one worker where hosts share no folder, as in ``backend.run`` on a cluster, with no store.

    Each task has a private channel, for which it stands in for the driver. Spark's ``allGather`` copies the
    small messages between the channels, and the worker's own are returned to the driver at the end.
    """
    with tempfile.TemporaryDirectory() as folder:
        channel = Channel(folder)
        channel.secret = spec.channel.secret  # The workers check each other's messages with it.
        channel.write(JOB, job)
        spec = replace(spec, channel=channel)
        with (
            contextlib.closing(DriverMonitor(spec, has_reader=False)) as monitor,
            contextlib.closing(Child(spec, _barrier_member(is_local=False))) as child,
        ):
            monitor.start()
            received = _copy_messages(channel, child)
        if child.problem:
            yield PROBLEM, child.problem
        for name in sorted(channel.names() - received):
            if name.startswith((OUTPUT, RESULT, FAILURE)):
                data = channel.read(name) or b""
                for start in range(0, len(data), _REPLY_BYTES):
                    yield name, data[start : start + _REPLY_BYTES]


def _copy_messages(channel: Channel, child: Child) -> set[str]:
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
        reports = [
            json.loads(text) for text in BarrierTaskContext.get().allGather(json.dumps([has_ended, news]))
        ]
        for _, messages in reports:
            # A rank's end comes last, or its peers would take it to have skipped an exchange.
            for name in sorted(messages.keys() - sent, key=lambda name: name.startswith(ENDED)):
                channel.write(name, bytes.fromhex(messages[name]))
                received.add(name)
        if all(ended for ended, _ in reports):
            return received


def _barrier_member(*, is_local: bool) -> Member:
    context = BarrierTaskContext.get()
    # These are the addresses from which the driver sees executors connect. Behind NAT or a proxy they belong
    # to no executor, and may all be the same, so each task tells the others its own.
    seen = [host_of(info.address) for info in context.getTaskInfos()]
    if is_local or len(seen) == 1:
        return _member(context, hosts=(placement.LOOPBACK,) * len(seen))
    own = own_address(executor_host(), seen[context.partitionId()])
    return _member(context, hosts=tuple(context.allGather(own)))


def _member(context: TaskContext, **more: Any) -> Member:
    gpus = context.resources().get("gpu")
    addresses = tuple(gpus.addresses) if gpus else ()
    cores, executor = max(1, int(context.cpus())), Executor.of_this_task()
    return Member(rank=context.partitionId(), cores=cores, gpus=addresses, executor=executor, **more)


def own_address(*names: str) -> str:
    """The IP address of the first name that means a network interface of this host, or else the first name.

    A name is not passed on where that can be helped, since a pod's is known only inside the pod.
    """
    for name in names:
        with contextlib.suppress(OSError):
            address = placement.resolve(name)
            if not placement.is_loopback(address) and placement.interface_of(address):
                return address
    return names[0]


def executor_host() -> str:
    """The name at which other executors fetch this one's blocks. Spark puts it on the command line."""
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


def count_slots(cluster: Cluster, least: int, most: int, timeout: float) -> int:
    """How many of ``most`` tasks run at once. Waits up to ``timeout`` for ``least``.

    It runs tasks to find out, where Spark cannot say, or adds executors only for tasks that wait.
    """
    present = cluster.check_slots(least, timeout, "num_proc" if least == most else "min_num_proc")
    most = min(most, present or cluster.known_slots() or most)
    if present is not None or least == most:
        return most
    if (count := count_by_running(cluster, least, most, timeout)) < least:
        raise cluster.too_few("min_num_proc", least, count, timeout)
    return count


def hold_slots(cluster: Cluster, tasks: int, profile: Any = None) -> SparkJob:
    """Submit tasks that each keep a slot for a moment, and reply with when they did."""

    def hold() -> Iterator[tuple[float, float]]:  # It is nested, so executors need not have this package yet.
        start = time.time()
        time.sleep(HOLD_SECONDS)
        yield start, time.time()

    return SparkJob(cluster.spark, tasks, hold, profile=profile)


def count_by_running(cluster: Cluster, least: int, most: int, timeout: float) -> int:
    """Run ``most`` tasks until ``least`` overlap and no executor is to come, or for ``timeout``."""
    patience = _GROWTH_SECONDS if cluster.is_dynamic else 0.0
    count, grew_at, waiting_since = 0, time.monotonic(), time.monotonic()
    while count < most and time.monotonic() - waiting_since < timeout:
        job = hold_slots(cluster, most)
        job.waiting_since = waiting_since  # All rounds share one limit.
        if not job.finish(timeout, "Could not count the task slots."):
            break
        before, count, waiting_since = count, most_at_once(job.replies), job.waiting_since
        if count > before:
            grew_at = time.monotonic()
        if count >= least and time.monotonic() - grew_at >= patience:
            break
    return count


def most_at_once(spans: Sequence[Sequence[float]]) -> int:
    """The largest number of these (start, end) spans that overlap."""
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
