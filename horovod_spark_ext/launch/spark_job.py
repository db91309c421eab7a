"""One Spark stage, run from a thread so that the caller stays free to show output and to cancel."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyspark.sql.types import BinaryType, StringType, StructField, StructType

from horovod_spark_ext.compat import session_tags
from horovod_spark_ext.launch.spark_slots import is_connect

# What a task returns to the driver: named pieces of bytes.
Reply = tuple[str, bytes]

_SCHEMA = StructType([StructField("name", StringType()), StructField("data", BinaryType())])
_CANCEL_SECONDS = 10.0

# Spark keeps these for each thread. The job must stay in its caller's group and pool.
_THREAD_PROPERTIES = (
    "spark.jobGroup.id",
    "spark.job.description",
    "spark.job.interruptOnCancel",
    "spark.job.tags",
    "spark.scheduler.pool",
)


class SparkJob:
    """Calls ``task`` in ``size`` tasks. Afterwards ``replies`` or ``error`` is set."""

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
