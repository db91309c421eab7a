"""Writes a frame's partitions as Parquet: the Spark job, its tasks, and the errors made from their counts.

A task does not raise for a fault in the data. It counts faults in its report, so that the driver can give one
error for the whole frame.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext
from pyspark.sql import DataFrame

from data_loaders.compat import WRITE_CHECKSUMS
from data_loaders.decode.arrow import as_numpy, is_vector
from data_loaders.decode.columns import count_nulls, rows_with_nulls
from data_loaders.preprocessing.statistics import Summary
from data_loaders.storage import clouds, files, urls
from horovod_spark_ext.staging import conform, rounding, summaries
from horovod_spark_ext.staging.cache.catalog import PART_NAME, SPLITS, Manifest, StagedFile
from horovod_spark_ext.staging.plan import StagingPlan
from horovod_spark_ext.staging.progress import counting_rows
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats, DataRequest
from horovod_spark_ext.staging.sources import scans
from horovod_spark_ext.staging.sources.batches import even_batches, value_bytes
from horovod_spark_ext.staging.sources.parquet_files import ROW_BITS
from horovod_spark_ext.staging.sources.vector_fields import split_vectors
from horovod_spark_ext.staging.values import check_lengths, counted
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

# Row groups are small, so that a reader's shuffle window draws on many row groups.
ROW_GROUP_BYTES = 4 << 20
ROW_GROUP_ROWS = 1 << 15
# With pyarrow's 1,024, the bookkeeping for each batch of values is a sixth of the time to write long lists.
_VALUES_AT_ONCE = 1 << 16
# A file for an object store waits in memory until it is whole, so a task begins another at this size.
_OBJECT_BYTES = 48 << 20
# This file exists from before the first task until the driver has chosen the dataset's files.
OPEN_MARKER = "_staging"


@dataclass(frozen=True)
class WriteJob:
    """What every task is told. Its input has a column for each spec, then any row id or validation flag."""

    store: Store
    folder: str
    specs: tuple[ColumnSpec, ...]
    request: DataRequest
    summarised: dict[str, str] = field(default_factory=dict)  # The stored name of each column to summarise.

    @property
    def follows_spark(self) -> bool:
        """Whether to write the files that an earlier release did, for a run that it began."""
        return self.request.most_tasks is None

    def is_awaited(self) -> bool:
        return self.store.exists(urls.join(self.folder, OPEN_MARKER))


@dataclass(frozen=True)
class Part:
    file: StagedFile
    position: list[int]  # Partition, then the file's number within it.
    sparse_columns: list[str]
    complete: bool


@dataclass
class Report:
    columns: list[ColumnStats]
    parts: list[Part] = field(default_factory=list)
    rows: int = 0
    dropped_rows: int = 0
    invalid_flags: int = 0
    summaries: list[str] = field(default_factory=list)
    blind_host: str | None = None  # Set by a task that cannot see the store.


def write_frame(df: DataFrame, plan: StagingPlan, store: Store, folder: str) -> Manifest:
    """Write a frame's rows into `folder`, and describe them. The frame is evaluated once, without a shuffle.

    Raises:
        ValueError: The rows cannot be trained on, or an executor cannot see the store.
    """
    job = WriteJob(store, folder, plan.specs, plan.request, summaries.columns_for_tasks(plan))
    most_tasks = job.request.most_tasks or int(job.request.num_processes * job.request.partitions_per_process)
    marker = urls.join(folder, OPEN_MARKER)
    access.write_bytes(store, marker, b"")
    try:
        write = partial(write_partition, job)
        numbered = partial(run_numbered, df.sparkSession, store)
        reports = None if job.follows_spark else scans.run_on_files(df, plan, most_tasks, write, numbered)
        if not reports:
            rows, task = (plan.select(df), write) if job.follows_spark else split_vectors(df, plan, write)
            reports = _run(rows.coalesce(most_tasks), store, task)
        report = _total(job, reports)
        _check_report(job, report)
        if job.summarised:
            summaries.keep_total(store, folder, job.request, report.summaries)
        parts = _with_one_schema(df.sparkSession, job, report, most_tasks)
    finally:
        access.delete(store, marker)
    parts.sort(key=lambda part: (part.file.split, part.position))
    columns = {spec.name: stats for spec, stats in zip(plan.specs, report.columns, strict=True)}
    manifest = Manifest(time.time(), [part.file for part in parts], columns, report.dropped_rows)
    _remove_strays(store, folder, manifest)
    return replace(manifest, most_tasks=job.request.most_tasks)


def run_numbered(
    spark: Any, store: Store, task: Callable[[int], Iterable[Any]], count: int, most_tasks: int
) -> list[dict[str, Any]]:
    """Run `task` on Spark for each number below `count`, and return the fields of its dataclasses."""

    def run_each(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
        return (each for batch in batches for number in batch.column(0).to_pylist() for each in task(number))

    return _run(spark.range(count, numPartitions=min(count, most_tasks)), store, run_each)


def _run(
    df: Any, store: Store, task: Callable[[Iterable[pa.RecordBatch]], Iterable[Any]]
) -> list[dict[str, Any]]:
    """Run `task` on each partition, and return the fields of the dataclasses that it yields.

    Spark returns the results of one successful attempt for each partition.
    """

    def run_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with without_secrets(store):  # Spark logs a task's error.
            for result in task(batches):
                yield _one_cell(json.dumps(asdict(result)).encode())

    return [json.loads(row[0]) for row in df.mapInArrow(run_partition, "result string").collect()]


def _one_cell(text: bytes) -> pa.RecordBatch:
    """Make a batch from buffers. `pa.array` would import pandas, and the whole job would wait for that."""
    buffers = pa.py_buffer(np.array([0, len(text)], np.int32)), pa.py_buffer(text)
    return pa.RecordBatch.from_arrays([pa.StringArray.from_buffers(1, *buffers)], ["result"])


def _total(job: WriteJob, reports: list[dict[str, Any]]) -> Report:
    """Add up the tasks' reports, or raise if a task could not see the store."""
    total = Report([ColumnStats() for _ in job.specs])
    for report in reports:
        if report["blind_host"] is not None:
            raise ValueError(
                f"An executor on host {report['blind_host']!r} cannot see {urls.redact(job.folder)}, which "
                "the driver has just written. The store must be shared by every node: use a mounted folder, "
                f"HDFS or a bucket. {access.OTHER_USER_REMEDY}"
            )
        for stats, more in zip(total.columns, report["columns"], strict=False):
            stats.add(ColumnStats(**more))
        total.parts += [Part(**{**part, "file": StagedFile(**part["file"])}) for part in report["parts"]]
        total.summaries += report["summaries"]
        total.rows += report["rows"]
        total.dropped_rows += report["dropped_rows"]
        total.invalid_flags += report["invalid_flags"]
    return total


def _with_one_schema(spark: Any, job: WriteJob, report: Report, most_tasks: int) -> list[Part]:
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
    rewrite = partial(_rewrite_part, job, drafts, report.columns)
    return final + _total(job, run_numbered(spark, job.store, rewrite, len(drafts), most_tasks)).parts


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
        for name in filter(PART_NAME.fullmatch, listed.keys() - wanted):
            access.delete(store, urls.join(url, name))


def _check_report(job: WriteJob, report: Report) -> None:
    """Raise unless the rows that were written make a dataset."""
    if not report.rows:
        raise ValueError(
            "The DataFrame is empty, so there is nothing to train on. Check its filters and joins."
        )
    if report.invalid_flags:
        raise ValueError(
            f"The validation column {job.request.validation!r} has "
            f"{counted(report.invalid_flags, 'null or negative value')} in {counted(report.rows, 'row')}. "
            "Use true or above 0 for validation rows and false or 0 for training rows, and filter out the "
            "rest."
        )
    if refused := _refused_nulls(job, report):
        spec, stats = refused[0]
        on_null = job.request.options.null_policy(spec.name)
        holder, held = ("a tensor", "nulls") if on_null == "error" else (spec.element, f"{on_null=}")
        more = ", ".join(f"{other.name!r} ({its.nulls:,})" for other, its in refused[1:])
        raise ValueError(
            f"Column {spec.name!r} has {counted(stats.nulls, 'null value')} in "
            f"{counted(report.rows, 'row')}, and {holder} cannot hold {held}. "
            + (f"There are also nulls in {more}. " if more else "")
            + 'Fill them (df.fillna) or pass on_null="drop".'
        )
    columns = list(zip(job.specs, report.columns, strict=True))
    if report.dropped_rows == report.rows:
        names = ", ".join(f"{spec.name!r} has {stats.nulls:,}" for spec, stats in columns if stats.nulls)
        raise ValueError(
            f'on_null="drop" left the data empty: all {report.rows:,} rows have a null ({names}). '
            "Leave those columns out, or give on_null a fill value."
        )
    for spec, stats in columns:
        _check_column(spec, stats)
    check_lengths(job.specs, {spec.name: stats for spec, stats in columns}, job.request)
    _check_splits(job, report)


def _refused_nulls(job: WriteJob, report: Report) -> list[tuple[ColumnSpec, ColumnStats]]:
    """Return the columns that have nulls which are neither dropped, filled nor kept."""
    columns = zip(job.specs, report.columns, strict=True)
    return [(spec, stats) for spec, stats in columns if stats.nulls and spec.refuses_nulls]


def _check_column(spec: ColumnSpec, stats: ColumnStats) -> None:
    if stats.changed_by_cast:
        raise ValueError(
            f"column_dtypes asks for column {spec.name!r} as {spec.element}, which would change "
            f"{counted(stats.changed_by_cast, 'value')}. Choose a wider type, or round the column first."
        )
    if spec.pad_to is not None and stats.lengths and stats.lengths[0][1] > spec.pad_to:
        raise ValueError(
            f"Column {spec.name!r} has a row of length {stats.lengths[0][1]}, longer than its pad_to of "
            f"{spec.pad_to}. Raise pad_to, or cut the rows with truncate_to."
        )
    is_filled = spec.pad_to is not None or (stats.nulls and spec.fill is not None)
    if is_filled and max(len(stats.stored_lengths(spec)), spec.is_uneven) < spec.depth:
        raise ValueError(
            f"Column {spec.name!r} has no row that shows how long its arrays are, so it cannot be filled. "
            f"Leave it out, or pass pad_to={{{spec.name!r}: length}}."
        )


def _check_splits(job: WriteJob, report: Report) -> None:
    written = {part.file.split for part in report.parts}
    for split, name in (("train", "training"), ("val", "validation")):
        if job.request.validation and split not in written:
            fix = "Change the fraction, or use more rows."
            if isinstance(job.request.validation, str):
                fix = "That column must be true or above 0 for some rows, and false or 0 for others."
            raise ValueError(
                f"validation={job.request.validation!r} leaves the {name} set empty: it got none of "
                f"{counted(report.rows - report.dropped_rows, 'row')}. {fix}"
            )


def write_partition(job: WriteJob, batches: Iterable[pa.RecordBatch]) -> Iterator[Report]:
    """Write one partition's training and validation rows in one pass, and yield its report."""
    context = TaskContext.get()
    partition = context.partitionId() if context else 0
    report = Report([ColumnStats() for _ in job.specs])
    batches = batches if job.follows_spark else even_batches(batches)
    choose = pa.Table.filter if job.follows_spark else conform.chosen_rows
    if job.request.verbose:
        batches = counting_rows(batches, job.store, job.folder, job.is_awaited)
    summary = Summary(job.request.statistics)
    is_held = clouds.is_object_store(access.locate(job.store, job.folder)[0])
    with _Output(job, report, [partition, 0], _OBJECT_BYTES if is_held else math.inf) as output:
        for batch in conform.with_dense_vectors(batches, job.specs) if output.visible else ():
            arrays, is_val = _keep_rows(job, batch, report)
            if report.invalid_flags or _refused_nulls(job, report):
                continue  # The driver is sure to raise, so the rest of the partition is only counted.
            arrays = list(map(conform.measure_and_cast, arrays, job.specs, report.columns))
            table, complete = _complete(job, arrays, _settled(job, report.columns))
            splits = [table] if is_val is None else [choose(table, ~is_val), choose(table, is_val)]
            for split, rows in zip(SPLITS, splits, strict=False):
                output.write(split, rows, complete)
                if job.summarised and rows.num_rows:
                    summary.add(split, {typed: rows[name] for typed, name in job.summarised.items()})
        if job.summarised and output.visible and job.is_awaited():
            report.summaries.append(summaries.post(job.store, job.folder, summary))
    yield report


def _rewrite_part(job: WriteJob, parts: list[Part], seen: list[ColumnStats], number: int) -> Iterator[Report]:
    """Write one of the parts again, now that what every task saw is known."""
    file, report = parts[number].file, Report([])
    storage = files.Storage(job.folder, access.options_for(job.store, job.folder))
    path = storage.path(urls.join(job.folder, file.split, file.name))
    with _Output(job, report, parts[number].position) as output:
        if output.visible:
            with storage.open(path, file.size) as stream:
                source = pq.ParquetFile(stream)
                for group in range(source.num_row_groups):
                    arrays = [column.combine_chunks() for column in source.read_row_group(group).columns]
                    output.write(file.split, *_complete(job, arrays, seen))
    yield report


def validation_rows(row_ids: npt.NDArray[np.int64], fraction: float, seed: int) -> npt.NDArray[np.bool_]:
    """Choose a random row from each run of 1/fraction rows of a partition.

    Every row has the same chance, as with a coin for each, but a partition's share is right to a row or
    two, so a small frame does not lose a split by bad luck. The result is independent of batch sizes, and
    of any `rand(seed)` in the frame.
    """
    if fraction > 0.5:
        return ~validation_rows(row_ids, 1 - fraction, seed)
    salt = np.frombuffer(hashlib.sha256(f"validation {seed}".encode()).digest()[:16], np.uint64)
    partitions, rows = row_ids >> ROW_BITS, row_ids & ((1 << ROW_BITS) - 1)
    phases = _uniform(partitions, salt[0])
    runs = np.floor(rows * fraction + phases)
    starts, ends = np.ceil((runs - phases) / fraction), np.ceil((runs + 1 - phases) / fraction)
    draws = _uniform((partitions << ROW_BITS) + runs.astype(np.int64), salt[1])
    return np.asarray(rows == starts + np.floor(draws * (ends - starts)))


def _uniform(keys: npt.NDArray[np.int64], salt: np.uint64) -> npt.NDArray[np.float64]:
    """Return a number in [0, 1) for each key, from the SplitMix64 generator at that position."""
    state = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> np.uint64(31))
    return np.asarray((state >> np.uint64(11)) / 2.0**53)


def _keep_rows(
    job: WriteJob, batch: pa.RecordBatch, report: Report
) -> tuple[list[pa.Array], conform.Mask | None]:
    """Return the columns without their dropped rows, and which of the other rows are for validation."""
    arrays = list(map(conform.with_filled_fields, batch.columns, job.specs))
    report.rows += batch.num_rows
    is_val = None
    if isinstance(job.request.validation, str):
        flags = rounding.doubles(batch.columns[-1])  # Null becomes NaN.
        report.invalid_flags += int(np.count_nonzero(~(flags >= 0)))
        is_val = flags > 0
    elif job.request.validation:
        is_val = validation_rows(as_numpy(batch.columns[-1]), job.request.validation, int(job.request.seed))

    keep = np.ones(batch.num_rows, bool)
    for array, spec, stats in zip(arrays, job.specs, report.columns, strict=True):
        if spec.drops_nulls and (count := count_nulls(array)):
            stats.nulls += count
            keep &= ~rows_with_nulls(array)
    if not keep.all():
        report.dropped_rows += int(np.count_nonzero(~keep))
        mask = pa.array(keep)
        arrays, is_val = [array.filter(mask) for array in arrays], None if is_val is None else is_val[keep]
    for array, spec, stats in zip(arrays, job.specs, report.columns, strict=True):
        stats.nulls += 0 if spec.drops_nulls else count_nulls(array)
    return arrays, is_val


def _settled(job: WriteJob, seen: list[ColumnStats]) -> list[ColumnStats]:
    """Drop the lengths that later rows may contradict, so that no null list is filled to such a length."""
    return [
        replace(stats, lengths=[])
        if job.request.allow_ragged and stats.nulls and spec.fill is not None and spec.pad_to is None
        else stats
        for spec, stats in zip(job.specs, seen, strict=True)
    ]


def _complete(job: WriteJob, arrays: list[pa.Array], seen: list[ColumnStats]) -> tuple[pa.Table, bool]:
    results = list(map(conform.complete, arrays, job.specs, seen))
    types = [spec.stored_type(stats.sparse_rows > 0) for spec, stats in zip(job.specs, seen, strict=True)]
    schema = pa.schema(zip((spec.name for spec in job.specs), types, strict=True))
    return pa.Table.from_arrays([array for array, _ in results], schema=schema), all(ok for _, ok in results)


class _Output(contextlib.AbstractContextManager["_Output"]):
    """A task's files. They are added to its report if it succeeds in time, and deleted otherwise."""

    def __init__(
        self, job: WriteJob, report: Report, position: list[int], most_bytes: float = math.inf
    ) -> None:
        self._job, self._report, self._position, self._most_bytes = job, report, position, most_bytes
        self._writers: list[_PartWriter] = []
        self._open: dict[str, _PartWriter] = {}  # By split.
        self.visible = job.is_awaited()
        if not self.visible:
            report.blind_host = socket.gethostname()

    def write(self, split: str, table: pa.Table, complete: bool) -> None:
        if not table.num_rows:
            return
        writer, position = self._open.get(split), self._position
        if writer is not None and (
            writer.complete != complete or writer.schema != table.schema or writer.size >= self._most_bytes
        ):
            self._report.parts.append(writer.close())
            position = [position[0], writer.position[1] + 1]
            writer = None
        if writer is None:
            writer = self._open[split] = _PartWriter(self._job, split, position, table.schema, complete)
            self._writers.append(writer)
        writer.write(table)

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        kept = False
        try:
            if error_type is None:
                self._report.parts += [writer.close() for writer in self._open.values()]
                # A task can outlive its job. By then the driver has swept the folder, and will not again.
                kept = not self._writers or self._job.is_awaited()
                if not kept:
                    raise FileNotFoundError(f"{urls.redact(self._job.folder)} is no longer being staged.")
        finally:
            for writer in () if kept else self._writers:
                writer.discard()


def parquet_writer(
    stream: IO[bytes], schema: pa.Schema, values_at_once: int | None = _VALUES_AT_ONCE
) -> pq.ParquetWriter:
    """Make a writer with the settings of every file in the cache."""
    # Dictionaries and statistics cost more time than the rest of the write, and only help text.
    text = [field.name for field in schema if pa.types.is_string(field.type)]
    return pq.ParquetWriter(
        stream,
        schema,
        compression="snappy",
        use_dictionary=text,
        write_statistics=False,
        write_batch_size=values_at_once,
        **WRITE_CHECKSUMS,
    )


class _PartWriter:
    """Writes one file, a row group at a time. Its name is random, so attempts at a task never collide."""

    def __init__(
        self, job: WriteJob, split: str, position: list[int], schema: pa.Schema, complete: bool
    ) -> None:
        self.position, self.schema, self.complete = position, schema, complete
        self._store, self._split = job.store, split
        self._name = f"part-{position[0]:05d}-{position[1]:03d}-{uuid.uuid4().hex[:12]}.parquet"
        self._url = urls.join(job.folder, split, self._name)
        self._pending = pa.Table.from_batches([], schema)
        self._pending_bytes = 0
        self._rows: list[int] = []
        self._bytes: list[int] = []
        self._stream: IO[bytes] = files.create(*access.locate(job.store, self._url))
        self._writer = parquet_writer(self._stream, schema, None if job.follows_spark else _VALUES_AT_ONCE)
        self._bytes_of = attrgetter("nbytes") if job.follows_spark else value_bytes

    @property
    def size(self) -> int:
        return self._stream.tell()

    def write(self, table: pa.Table) -> None:
        self._pending = pa.concat_tables([self._pending, table])
        self._pending_bytes += self._bytes_of(table)
        row_bytes = max(self._pending_bytes / self._pending.num_rows, 1)
        rows = min(max(int(ROW_GROUP_BYTES / row_bytes), 1), ROW_GROUP_ROWS)
        while self._pending.num_rows >= rows:
            self._write_row_group(rows)

    def close(self) -> Part:
        if self._pending.num_rows:
            self._write_row_group(self._pending.num_rows)
        self._writer.close()
        size = self.size
        self._stream.close()
        file = StagedFile(self._name, size, self._rows, self._bytes, self._split)
        sparse = [column.name for column in self.schema if is_vector(column.type)]
        return Part(file, self.position, sparse, self.complete)

    def discard(self) -> None:
        """Close and delete the file, without raising."""
        for step in (self._writer.close, self._stream.close, partial(access.delete, self._store, self._url)):
            with contextlib.suppress(Exception):
                step()

    def _write_row_group(self, rows: int) -> None:
        group, self._pending = self._pending.slice(0, rows), self._pending.slice(rows)
        self._writer.write_table(group, row_group_size=rows)
        self._rows.append(rows)
        self._bytes.append(self._bytes_of(group))
        self._pending_bytes = max(self._pending_bytes - self._bytes[-1], 0)
