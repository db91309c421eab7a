"""Runs the Spark job that writes a frame into a new folder."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame

from horovod_spark_ext.staging import catalog, findings, tasks
from horovod_spark_ext.staging.column_spec import ColumnStats
from horovod_spark_ext.staging.manifest import SPLITS, Manifest
from horovod_spark_ext.staging.plan import StagingPlan
from horovod_spark_ext.staging.request import DataRequest
from horovod_spark_ext.stores import Store, files, urls
from horovod_spark_ext.stores.redaction import without_secrets


def write_frame(
    df: DataFrame, plan: StagingPlan, request: DataRequest, store: Store, folder: str
) -> Manifest:
    """Evaluates the frame once, without a shuffle. The caller writes the manifest, or removes the folder."""
    job = tasks.Job(
        store,
        folder,
        plan.specs,
        plan.validation,
        plan.seed,
        plan.drop_nulls,
        request.allow_ragged,
        bool(request.verbose),
    )
    most_tasks = int(request.num_processes * request.partitions_per_process)
    marker = urls.join(folder, tasks.OPEN_MARKER)
    store.write_bytes(marker, b"")
    try:
        report = _run(
            plan.select(df).coalesce(most_tasks), functools.partial(tasks.write_partition, job), job
        )
        findings.check_report(job, report, request)
        parts = _with_one_schema(df, job, report, most_tasks)
    finally:
        store.delete(marker)
    parts.sort(key=lambda part: (part.file.split, part.position))
    manifest = Manifest(
        created=time.time(),
        files=[part.file for part in parts],
        columns={spec.name: stats for spec, stats in zip(plan.specs, report.columns, strict=True)},
        dropped_rows=report.dropped_rows,
    )
    _remove_strays(store, folder, manifest)
    return manifest


def _run(
    df: DataFrame, task: Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]], job: tasks.Job
) -> tasks.Report:
    """Spark hands back the result of one successful attempt for each partition."""

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with without_secrets(job.store):  # Spark logs a task's error.
            yield from task(batches)

    report = tasks.Report([ColumnStats() for _ in job.specs])
    for row in df.mapInArrow(run, tasks.REPORT_SCHEMA).collect():
        report.add_json(row[0])
    return report


def _with_one_schema(
    df: DataFrame, job: tasks.Job, report: tasks.Report, most_tasks: int
) -> list[tasks.Part]:
    """Rewrites the files of tasks that knew too little, from those files rather than from the frame.

    A task stores vectors as lists until it meets a sparse one, and cannot fill a null array before it has
    seen how long one is. Data that is all dense, or mixed throughout, needs no second job.
    """
    sparse = [spec.name for spec, stats in zip(job.specs, report.columns, strict=True) if stats.sparse_rows]
    final: list[tasks.Part] = []
    drafts: list[tasks.Part] = []
    for part in report.parts:
        (final if part.complete and part.sparse_columns == sparse else drafts).append(part)
    if not drafts:
        return final
    numbers = df.sparkSession.range(len(drafts), numPartitions=min(len(drafts), most_tasks))
    rewritten = _run(numbers, functools.partial(tasks.rewrite_parts, job, drafts, report.columns), job)
    findings.check_visible(job, rewritten)
    return final + rewritten.parts


def _remove_strays(store: Store, folder: str, manifest: Manifest) -> None:
    """Failed attempts and rewritten drafts would otherwise be read by tools that list the folder."""
    for split in SPLITS:
        url = urls.join(folder, split)
        listed = files.children(*store.locate(url))
        wanted = {file.name for file in manifest.files_of(split)}
        if missing := wanted - listed.keys():
            raise FileNotFoundError(
                f"Executors wrote {len(missing):,} files to {urls.redact(url)} that the driver cannot see. "
                "The store must be shared by every node, and its listings must be up to date."
            )
        for name in filter(catalog.PART_NAME.fullmatch, listed.keys() - wanted):
            store.delete(urls.join(url, name))
