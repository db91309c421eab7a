"""Shows how far staging has come, and estimates the time left without running the frame a second time.

A task tells its count of rows in the name of a file, which holds the id of its Spark stage.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext

from data_loaders.storage import urls
from horovod_spark_ext import internals
from horovod_spark_ext.screen import Screen, duration
from horovod_spark_ext.staging.cache.query_plans import reads_files
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

_FOLDER = "_progress"
_COUNT = re.compile(r"(\d+)-(\d+)")
_SECONDS = 1.0
# These operators give as many rows as they get.
_KEEPS_ROWS = re.compile(r"Project|Repartition\w*|SubqueryAlias|View|ResolvedHint|Sort")
_SAMPLED_FILES = 8


def counting_rows(
    batches: Iterable[pa.RecordBatch], store: Store, folder: str, is_awaited: Callable[[], bool]
) -> Iterator[pa.RecordBatch]:
    """Tell the driver how many rows a task has read, less often over time, as there may be many tasks."""
    context = TaskContext.get()
    partition, stage = (context.partitionId(), context.stageId()) if context else (0, -1)

    def tell(rows: int) -> None:
        with contextlib.suppress(OSError):
            if is_awaited():
                access.write_bytes(store, urls.join(folder, _FOLDER, f"{partition}-{rows}"), b"%d" % stage)

    began = time.monotonic()
    due, rows = began + _SECONDS, 0
    for batch in batches:
        rows += batch.num_rows
        if (now := time.monotonic()) >= due:
            due = now + max(_SECONDS, (now - began) / 10)
            tell(rows)
        yield batch
    tell(rows)


@contextlib.contextmanager
def showing_rows(screen: Screen, df: Any, store: Store, folder: str) -> Iterator[None]:
    """On the driver, show how many rows of `df` the tasks have read, for as long as the block is open."""
    done, began, url = threading.Event(), time.monotonic(), urls.join(folder, _FOLDER)
    in_sources = functools.cache(lambda: _rows_in_sources(df))

    def show() -> None:
        # When rows were first seen, and how many. What came before, such as a join, says nothing of the rate.
        origin: tuple[float, int] | None = None
        while not done.wait(_SECONDS / 2 if urls.is_local(url) else 2 * _SECONDS):
            with contextlib.suppress(Exception):  # The job reports a failing store.
                counts, now = _counts(store, url), time.monotonic()
                rows = sum(counts.values())
                origin = origin or ((now, rows) if rows else None)
                clock = duration(now - began)
                if origin is not None and rows > origin[1]:
                    total = in_sources() or _rows_by_finished_tasks(df, store, url, counts)
                    if total is not None and total > rows:
                        clock = f"{duration((total - rows) * (now - origin[0]) / (rows - origin[1]))} left"
                screen.update("Staging", f"{rows:,} rows  {rows / (now - began):,.0f} rows/s  {clock}")
        screen.clear()

    thread = threading.Thread(target=show, name="staging-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(5 * _SECONDS)
        with contextlib.suppress(OSError):
            access.delete_own(store, url, _COUNT.fullmatch)


def _counts(store: Store, url: str) -> dict[int, int]:
    """Return each partition's rows so far. It counts once, however many attempts it has had."""
    most: dict[int, int] = {}
    for match in filter(None, map(_COUNT.fullmatch, access.children(store, url))):
        most[int(match[1])] = max(most.get(int(match[1]), 0), int(match[2]))
    return most


def _rows_in_sources(df: Any) -> float | None:
    """Estimate the rows of a frame that only picks or computes columns of one source."""
    # Spark Connect shows no plan, and a file may be no Parquet. Either costs only the estimate.
    with contextlib.suppress(Exception):
        plan = internals.plan_with_cached_data(df)
        while _KEEPS_ROWS.fullmatch(plan.nodeName()):
            plan = plan.child()
        if plan.children().isEmpty() and (known := plan.computeStats().rowCount()).isDefined():
            return float(str(known.get()))
        if reads_files(plan):
            return _rows_in_files([urls.localize(unquote(uri)) for uri in df.inputFiles()])
    return None


def _rows_in_files(paths: Sequence[str]) -> float:
    """Estimate the rows of local Parquet files from the footers of a few."""
    sample = paths[:: max(1, len(paths) // _SAMPLED_FILES)]
    rows: int = sum(pq.read_metadata(path).num_rows for path in sample)
    return rows * sum(map(os.path.getsize, paths)) / sum(map(os.path.getsize, sample))


def _rows_by_finished_tasks(df: Any, store: Store, url: str, counts: dict[int, int]) -> float | None:
    """Estimate a frame's rows from those of the tasks that have ended, which have the highest counts."""
    if internals.is_connect(df.sparkSession):
        return None
    partition = max(counts)
    stage_id = int(access.read(store, urls.join(url, f"{partition}-{counts[partition]}")) or -1)
    stage = df.sparkSession.sparkContext.statusTracker().getStageInfo(stage_id)
    if stage is None or not stage.numCompletedTasks:
        return None
    finished = sorted(counts.values())[-stage.numCompletedTasks :]
    return float(stage.numTasks * sum(finished) / len(finished))
