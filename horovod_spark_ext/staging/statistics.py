"""Gets the statistics of a fit's rows: those that staging's tasks gathered, or else by reading the files."""

from __future__ import annotations

import posixpath
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from data_loaders import Transformation
from data_loaders.preprocessing.scan import Scan, in_this_process
from data_loaders.preprocessing.statistics import Statistics, Summary, Wanted
from horovod_spark_ext.launch.spark.preflight import check_package
from horovod_spark_ext.staging import summaries
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.staging.writer import run_numbered
from horovod_spark_ext.stores.store import Store

# The driver reads this many values in about the time that a Spark job takes to start.
_DRIVER_VALUES = 1 << 24
_TASK_VALUES = 1 << 23
_MOST_TASKS = 512


@dataclass(frozen=True)
class _Posted:
    text: str


def learn(
    data: PreparedData, wanted: Wanted, store: Store, spark: Any, transformation: Transformation | None = None
) -> Statistics:
    """Return the statistics. The frame is never evaluated again, and a staged dataset keeps them.

    Args:
        spark: The session whose tasks read large data. With None the driver does.
        transformation: It makes the wanted columns, so it is run on all rows. Nothing is then kept.

    Raises:
        ValueError: A counted column has too many values, or the transformation does not make a column.
    """
    if not wanted:
        return Statistics()
    if data.val is not None and data.val_url and data.staged_validation and not transformation:
        # A validation frame is a dataset of its own, whose tasks have counted its labels.
        val = PreparedData(data.val, None, data.val_url, None, {}, data.staged_validation)
        val_counts = learn(val, Wanted(counted=wanted.counted), store, spark).counts
        return replace(learn(replace(data, val=None), wanted, store, spark), val_counts=val_counts)
    datasets = {"train": data.train} | ({} if data.val is None else {"val": data.val})

    def summarise(empty: Summary) -> Summary:
        scan = Scan(datasets, empty, transformation or None)
        return (
            _on_spark(scan, store, spark) if spark and scan.values > _DRIVER_VALUES else in_this_process(scan)
        )

    folder = None if transformation else _staged_folder(data, wanted)
    reading = summaries.reading_of(wanted, data.train.options, has_val=data.val is not None)
    summary = kept = summaries.kept(store, folder, wanted, reading) if folder else None
    if summary is None:
        summary = summarise(Summary(wanted))
        if not summary.kinds:
            raise ValueError("The transformation drops every training row, so there is nothing to train on.")
        summary.finish()
    if (summary.settle(summarise) or kept is None) and folder:
        summaries.keep(store, folder, summary, reading)
    return summary.statistics()


def _staged_folder(data: PreparedData, wanted: Wanted) -> str | None:
    """Return the staged dataset's folder, if the rows to learn from are exactly the ones that it holds."""
    folder = posixpath.dirname(data.train_url)
    is_val_staged = data.val is None or (
        posixpath.dirname(data.val_url or "") == folder and not data.val.filters
    )
    is_whole = data.staged is not None and not data.train.filters and (is_val_staged or not wanted.counted)
    return folder if is_whole else None


def _on_spark(scan: Scan, store: Store, spark: Any) -> Summary:
    check_package(spark)
    groups = len(scan.datasets["train"].group_rows)
    scan = replace(scan, pieces=min(-(-scan.values // _TASK_VALUES), groups, _MOST_TASKS))
    # A leased folder of the cache is removed by a later fit if this driver is killed.
    name = f"{uuid.uuid4().hex}-{uuid.uuid4().hex[:8]}"
    folder = catalog.folder_of(store, name)
    with catalog.lease(store, name):
        try:
            results = run_numbered(
                spark, store, partial(_task, scan, store, folder), scan.pieces, _MOST_TASKS
            )
            return summaries.collect(store, folder, scan.empty.wanted, (each["text"] for each in results))
        finally:
            catalog.delete_files(store, name)


def _task(scan: Scan, store: Store, folder: str, piece: int) -> Iterator[_Posted]:
    yield _Posted(summaries.post(store, folder, scan.summarise(piece)))
