"""Runs the Spark job that writes a frame into a new folder, and turns its tasks' counts into errors."""

from __future__ import annotations

import functools
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

from pyspark.sql import DataFrame

from data_loaders.storage import urls
from horovod_spark_ext.staging import catalog, tasks
from horovod_spark_ext.staging.manifest import SPLITS, Manifest
from horovod_spark_ext.staging.plan import StagingPlan
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats, DataRequest
from horovod_spark_ext.staging.tasks import Job, Part, Report
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.access import OTHER_USER_REMEDY
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)


def write_frame(
    df: DataFrame, plan: StagingPlan, request: DataRequest, store: Store, folder: str
) -> Manifest:
    """Write a frame's rows into `folder`. The frame is evaluated once, without a shuffle.

    Returns:
        The manifest, which the caller writes. After an error the caller removes the files.

    Raises:
        ValueError: The rows cannot be trained on, or an executor cannot see the store.
    """
    job = Job(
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
    access.write_bytes(store, marker, b"")
    try:
        report = _run(plan.select(df).coalesce(most_tasks), job, tasks.write_partition)
        _check_report(job, report, request)
        parts = _with_one_schema(df, job, report, most_tasks)
    finally:
        access.delete(store, marker)
    parts.sort(key=lambda part: (part.file.split, part.position))
    manifest = Manifest(
        created=time.time(),
        files=[part.file for part in parts],
        columns={spec.name: stats for spec, stats in zip(plan.specs, report.columns, strict=True)},
        dropped_rows=report.dropped_rows,
    )
    _remove_strays(store, folder, manifest)
    return manifest


def _run(df: DataFrame, job: Job, task: Callable[..., Iterator[Report]], *args: object) -> Report:
    """Run `task(job, *args, batches)` on each partition, and add up the reports."""
    report = Report([ColumnStats() for _ in job.specs])
    for fields in tasks.run(df, job.store, functools.partial(task, job, *args)):
        report.add(fields)
    if report.blind_host is not None:
        raise ValueError(
            f"An executor on host {report.blind_host!r} cannot see {urls.redact(job.folder)}, which the "
            "driver has just written. The store must be shared by every node: use a mounted folder, HDFS or "
            f"a bucket. {OTHER_USER_REMEDY}"
        )
    return report


def _with_one_schema(df: DataFrame, job: Job, report: Report, most_tasks: int) -> list[Part]:
    """Rewrite the files that disagree with what other tasks saw, without evaluating the frame again.

    A task stores vectors as lists until it meets a sparse one, and cannot fill a null array before it has
    seen how long one is. Data that is all dense, or mixed throughout, needs no second job.
    """
    sparse = [spec.name for spec, stats in zip(job.specs, report.columns, strict=True) if stats.sparse_rows]
    final: list[Part] = []
    drafts: list[Part] = []
    for part in report.parts:
        (final if part.complete and part.sparse_columns == sparse else drafts).append(part)
    if not drafts:
        return final
    numbers = df.sparkSession.range(len(drafts), numPartitions=min(len(drafts), most_tasks))
    return final + _run(numbers, job, tasks.rewrite_parts, drafts, report.columns).parts


def _remove_strays(store: Store, folder: str, manifest: Manifest) -> None:
    """Remove failed attempts' files and rewritten drafts, which tools that list the folder would read."""
    for split in SPLITS:
        url = urls.join(folder, split)
        listed = access.children(store, url)
        wanted = {file.name for file in manifest.files_of(split)}
        if missing := wanted - listed.keys():
            raise FileNotFoundError(
                f"Executors wrote {len(missing):,} files to {urls.redact(url)} that the driver cannot see. "
                "The store must be shared by every node, and its listings must be up to date."
            )
        for name in filter(catalog.PART_NAME.fullmatch, listed.keys() - wanted):
            access.delete(store, urls.join(url, name))


def _check_report(job: Job, report: Report, request: DataRequest) -> None:
    """Raise unless the rows that were written make a dataset."""
    if not report.rows:
        raise ValueError(
            "The DataFrame is empty, so there is nothing to train on. Check its filters and joins."
        )
    if report.invalid_flags:
        raise ValueError(
            f"The validation column {job.validation!r} has "
            f"{_count(report.invalid_flags, 'null or negative value')} in {_count(report.rows, 'row')}. Use "
            "true or above 0 for validation rows and false or 0 for training rows, and filter out the rest."
        )
    columns = list(zip(job.specs, report.columns, strict=True))
    if not job.drop_nulls:
        _check_nulls([(spec, stats) for spec, stats in columns if spec.refuses_nulls], report.rows, request)
    if report.dropped_rows == report.rows:
        names = ", ".join(f"{spec.name!r} has {stats.nulls:,}" for spec, stats in columns if stats.nulls)
        raise ValueError(
            f'on_null="drop" left the data empty: all {report.rows:,} rows have a null ({names}). '
            "Leave those columns out, or give on_null a fill value."
        )
    for spec, stats in columns:
        _check_column(spec, stats)
    check_lengths(job.specs, {spec.name: stats for spec, stats in columns}, request)
    _check_splits(job, report)


def check_lengths(
    specs: tuple[ColumnSpec, ...], columns: Mapping[str, ColumnStats], request: DataRequest
) -> None:
    """Raise `ValueError` if a column's arrays differ in length and the request cannot take that."""
    if request.allow_ragged and not (request.compress_sparse or request.for_petastorm):
        return
    for spec in specs:
        for level, (shortest, longest) in enumerate(columns[spec.name].stored_lengths(spec)):
            if shortest != longest:
                kind = "vectors" if spec.is_vector else "inner arrays" if level else "arrays"
                fix = "Give them one length" if level else f"Pass pad_to={{{spec.name!r}: {longest}}}"
                if not request.for_petastorm:
                    fix += ", or even them out in a transformation function"
                raise ValueError(
                    f"Column {spec.name!r} has {kind} of length {shortest} and of length {longest}, and a "
                    f"tensor needs one length. {fix}."
                )


def report_values(manifest: Manifest) -> None:
    """Warn of dropped rows, NaN and infinity, which may be a mistake. Cache hits warn too."""
    if manifest.dropped_rows:
        total = manifest.dropped_rows + manifest.rows("train") + manifest.rows("val")
        logger.warning('on_null="drop" left out %s of %s rows.', f"{manifest.dropped_rows:,}", f"{total:,}")
    found = [
        f"Column {name!r} has {_count(stats.nans, 'NaN value')} and "
        f"{_count(stats.infinities, 'infinite value')}."
        for name, stats in manifest.columns.items()
        if stats.nans or stats.infinities
    ]
    if found:
        warnings.warn(
            f"{' '.join(found)} They reach the model as they are and can make the loss NaN. Replace them "
            "(df.fillna, df.replace) or filter those rows out. A value too large for float32 counts as "
            "infinite.",
            RuntimeWarning,
            stacklevel=2,
        )


def _check_nulls(columns: list[tuple[ColumnSpec, ColumnStats]], rows: int, request: DataRequest) -> None:
    with_nulls = [(spec, stats) for spec, stats in columns if stats.nulls]
    if not with_nulls:
        return
    (spec, stats), others = with_nulls[0], with_nulls[1:]
    on_null = request.options.on_null
    reason = "a tensor cannot hold nulls" if on_null == "error" else f"{spec.element} cannot hold {on_null=}"
    more = ", ".join(f"{other.name!r} ({counted.nulls:,})" for other, counted in others)
    raise ValueError(
        f"Column {spec.name!r} has {_count(stats.nulls, 'null value')} in {_count(rows, 'row')}, and "
        f"{reason}. "
        + (f"There are also nulls in {more}. " if more else "")
        + 'Fill them (df.fillna) or pass on_null="drop".'
    )


def _check_column(spec: ColumnSpec, stats: ColumnStats) -> None:
    if stats.changed_by_cast:
        raise ValueError(
            f"column_dtypes asks for column {spec.name!r} as {spec.element}, which would change "
            f"{_count(stats.changed_by_cast, 'value')}. Choose a wider type, or round the column first."
        )
    if spec.pad_to is not None and stats.lengths and stats.lengths[0][1] > spec.pad_to:
        raise ValueError(
            f"Column {spec.name!r} has a row of length {stats.lengths[0][1]}, longer than its pad_to of "
            f"{spec.pad_to}. Raise pad_to, or cut the rows with pyspark.sql.functions.slice."
        )
    is_filled = spec.pad_to is not None or (stats.nulls and spec.fill is not None)
    if is_filled and len(stats.stored_lengths(spec)) < spec.depth:
        raise ValueError(
            f"Column {spec.name!r} has no row that shows how long its arrays are, so it cannot be filled. "
            f"Leave it out, or pass pad_to={{{spec.name!r}: length}}."
        )


def _check_splits(job: Job, report: Report) -> None:
    written = {part.file.split for part in report.parts}
    for split, name in (("train", "training"), ("val", "validation")):
        if job.validation and split not in written:
            fix = "Change the fraction, or use more rows."
            if isinstance(job.validation, str):
                fix = "That column must be true or above 0 for some rows, and false or 0 for others."
            raise ValueError(
                f"validation={job.validation!r} leaves the {name} set empty: it got none of "
                f"{_count(report.rows - report.dropped_rows, 'row')}. {fix}"
            )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
