"""The driver's hold on Spark's tasks: one job, the stage of a launch, and a count of slots by using them."""

from __future__ import annotations

import contextlib
import json
import pickle
import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from pyspark.sql.types import BinaryType, StringType, StructField, StructType

from horovod_spark_ext.compat import session_tags
from horovod_spark_ext.internals import is_connect
from horovod_spark_ext.launch.channel import JOB
from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.launch.spark import slots
from horovod_spark_ext.launch.spark import task as spark_task
from horovod_spark_ext.launch.spark.task import Reply
from horovod_spark_ext.launch.spec import Spec

_SCHEMA = StructType([StructField("name", StringType()), StructField("data", BinaryType())])
_CANCEL_SECONDS = 10.0
_END_SECONDS = 5.0  # How long tasks get to end by themselves before they are cancelled.
_HOLD_SECONDS = 3.0  # Longer than tasks take to start, and than clocks differ.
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
_BARRIER_REFUSED = re.compile(r"BarrierJobRunWithDynamicAllocation|not support dynamic resource allocation")

# The launches of this driver that occupy slots now. The others are waiting their turn.
_holding_slots: set[Stage] = set()
# Ordinary tasks take slots one by one. Two launches with half each would wait for each other.
_gathering = threading.Lock()


class SparkJob:
    """Calls ``task`` in ``size`` Spark tasks, from a thread, so the caller is free to show output or cancel.

    Afterwards ``replies`` or ``error`` is set.
    """

    def __init__(
        self,
        spark: Any,
        size: int,
        task: Callable[[], Iterable[Reply]],
        *,
        barrier: bool,
        profile: Any = None,
    ) -> None:
        self.replies: list[Reply] = []
        self.error: Exception | None = None
        self._spark = spark
        self._tag = f"horovod-spark-ext-{uuid.uuid4().hex}"
        self._done = threading.Event()
        self._session_tags = session_tags(spark)
        names = () if is_connect(spark) else _THREAD_PROPERTIES
        self._properties = {name: spark.sparkContext.getLocalProperty(name) for name in names}
        options = {"barrier": barrier} if profile is None else {"barrier": barrier, "profile": profile}
        frame = spark.range(size, numPartitions=size).mapInArrow(_on_batches(task), _SCHEMA, **options)
        threading.Thread(target=self._collect, args=(frame,), name="spark-stage", daemon=True).start()

    def wait(self, timeout: float) -> bool:
        return self._done.wait(timeout)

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

    def _collect(self, frame: Any) -> None:
        try:
            for name, value in self._properties.items():
                if value is not None:
                    self._spark.sparkContext.setLocalProperty(name, value)
            for tag in self._session_tags:
                self._spark.addTag(tag)
            if is_connect(self._spark):
                self._spark.addTag(self._tag)
            else:
                self._spark.sparkContext.addJobTag(self._tag)
            self.replies = [(row["name"], bytes(row["data"])) for row in frame.collect()]
        except Exception as error:
            self.error = error
        finally:
            self._done.set()


def _on_batches(task: Callable[[], Iterable[Reply]]) -> Callable[[Iterable[Any]], Iterator[Any]]:
    def run(batches: Iterable[Any]) -> Iterator[Any]:
        import pyarrow as pa

        for _ in batches:  # Spark reuses a Python worker only if it has read all its input.
            pass
        schema = pa.schema([("name", pa.string()), ("data", pa.binary())])
        for name, data in task():
            yield pa.record_batch([[name], [data]], schema=schema)

    return run


def without_java_stack(error: Exception) -> str:
    """Spark's message, without the JVM's frames."""
    lines = str(error).splitlines()
    kept = (line for line in lines if line.strip() and not line.lstrip().startswith(("at ", "... ")))
    return "\n".join(dict.fromkeys(kept))[:4000]


def is_any_running() -> bool:
    """Whether a launch of this driver occupies slots."""
    return bool(_holding_slots)


class Stage:
    """Submits the tasks: a barrier stage, or ordinary tasks where Spark refuses one.

    ``is_shared`` says that executors are meant to see the spec's channel; otherwise a first, empty stage
    asks them. ``is_patient`` lifts the limit on waiting for slots.
    """

    def __init__(self, spark: Any, spec: Spec, *, is_shared: bool, is_patient: bool) -> None:
        self._spark = spark
        self._spec = spec
        self._is_patient = is_patient
        self._is_asking = not is_shared
        self._is_unshared = False
        self._is_gathering = False
        self._is_barrier = not slots.is_dynamic(spark)
        self._profile = slots.profile_for(spark, spec.size, spec.env)
        self._job = self._submit()

    @property
    def is_queued(self) -> bool:
        return self not in _holding_slots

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
        return self._is_patient or self._job is None or bool(_holding_slots)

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
            return [problem_of(self._job.error)]
        return self._take_replies(self._job) if has_ended and not self._is_asking else []

    def _submit(self, patience: float = 0) -> SparkJob | None:
        """The job for the next step, or None while another launch is gathering its tasks."""
        spec = self._spec
        if self._is_asking:
            task = partial(spark_task.look_for_job, spec.channel)
        elif self._is_unshared:
            if not self._is_barrier:
                raise RuntimeError(
                    f"Executors cannot see {spec.channel.location}, and under dynamic allocation the "
                    "workers have no other way to meet. Set TMPDIR on the driver to a folder that every "
                    "executor can read and write, or set spark.dynamicAllocation.enabled=false."
                )
            task = partial(spark_task.run_unshared_task, spec, spec.channel.load(JOB))
        elif self._is_barrier:
            task = partial(spark_task.run_task, spec)
        else:
            task = partial(spark_task.run_ordinary_task, spec, slots.may_speculate(self._spark))
            self._is_gathering = _gathering.acquire(timeout=patience)
            if not self._is_gathering:
                return None
        try:
            return SparkJob(self._spark, spec.size, task, barrier=self._is_barrier, profile=self._profile)
        except BaseException:
            self._stop_gathering()
            raise

    def _stop_gathering(self) -> None:
        if self._is_gathering:
            self._is_gathering = False
            _gathering.release()

    def _take_replies(self, job: SparkJob) -> list[Problem]:
        problems, messages = [], defaultdict(list)
        for name, data in job.replies:
            if name == spark_task.OWN_PROBLEM:
                problems.append(pickle.loads(data))
            else:
                messages[name].append(data)
        for name, pieces in messages.items():
            self._spec.channel.write(name, b"".join(pieces))
        return problems


def problem_of(error: Exception) -> Problem:
    """What a failed Spark job means for its launch."""
    text = without_java_stack(error)
    return Problem(f"The Spark job that held the workers ended early. {text}", bool(_LOSS.search(text)))


def count_slots(spark: Any, least: int, most: int, timeout: float) -> int:
    """How many of ``most`` tasks run at once. Waits up to ``timeout`` for ``least``.

    It runs tasks to find out, for where Spark cannot say, or adds executors only for tasks that wait.
    """
    patience = _GROWTH_SECONDS if slots.is_dynamic(spark) else 0.0
    deadline = time.monotonic() + timeout
    count, grew_at = 0, time.monotonic()
    while count < most and time.monotonic() < deadline:
        job = SparkJob(spark, most, _holding(_HOLD_SECONDS), barrier=False)
        try:
            while not job.wait(0.1) and time.monotonic() < deadline:
                if is_any_running():  # Fits of one driver take turns, however long that takes.
                    deadline = time.monotonic() + timeout
            if not job.wait(0):
                break
        finally:
            job.cancel()
        if job.error is not None:
            raise RuntimeError(f"Could not count the task slots. {without_java_stack(job.error)}")
        before, count = count, most_at_once([json.loads(data) for _, data in job.replies])
        if count > before:
            grew_at = time.monotonic()
        if count >= least and time.monotonic() - grew_at >= patience:
            break
    if count < least:
        raise ValueError(slots.too_few(spark, "min_num_proc", least, count, timeout))
    return count


def most_at_once(spans: Sequence[Sequence[float]]) -> int:
    """The largest number of these (start, end) spans that overlap."""
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def _holding(seconds: float) -> Callable[[], Iterator[Reply]]:
    def hold() -> Iterator[Reply]:  # Nested, so that executors need not have this package yet.
        start = time.time()
        time.sleep(seconds)
        yield "span", json.dumps([start, time.time()]).encode()

    return hold
