"""Counts slots by using them, where Spark cannot say, or adds executors only for tasks that wait."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from horovod_spark_ext.launch import spark_slots, spark_stage
from horovod_spark_ext.launch.spark_job import Reply, SparkJob, without_java_stack

_HOLD_SECONDS = 3.0  # Longer than tasks take to start, and than clocks differ.
_GROWTH_SECONDS = 20.0  # How long dynamic allocation may take to bring another executor.


def count_slots(spark: Any, least: int, most: int, timeout: float) -> int:
    """How many of ``most`` tasks run at once. Waits up to ``timeout`` for ``least``."""
    patience = _GROWTH_SECONDS if spark_slots.is_dynamic(spark) else 0.0
    deadline = time.monotonic() + timeout
    count, grew_at = 0, time.monotonic()
    while count < most and time.monotonic() < deadline:
        job = SparkJob(spark, most, _holding(_HOLD_SECONDS), barrier=False)
        try:
            while not job.wait(0.1) and time.monotonic() < deadline:
                if spark_stage.is_any_running():  # Fits of one driver take turns, however long that takes.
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
        raise ValueError(spark_slots.too_few(spark, "min_num_proc", least, count, timeout))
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
