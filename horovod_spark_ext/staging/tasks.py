"""What runs in Spark's Python workers to write a frame's partitions as Parquet.

A task does not raise for a fault in the data. It counts faults in its report, so that the driver can give one
error for the whole frame.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext

from data_loaders.compat import WRITE_CHECKSUMS
from data_loaders.decode.values import count_nulls, rows_with_nulls
from data_loaders.storage import files, urls
from horovod_spark_ext.screen import Screen, duration
from horovod_spark_ext.staging import conform
from horovod_spark_ext.staging.manifest import StagedFile
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

# Row groups are small, so that a reader's shuffle window draws on many row groups.
ROW_GROUP_BYTES = 4 << 20
ROW_GROUP_ROWS = 1 << 15
# monotonically_increasing_id() keeps the partition above this many bits of row number.
_ROW_BITS = 33
# Tasks show their progress in the names of empty files in this folder.
_PROGRESS_FOLDER = "_progress"
_PROGRESS_SECONDS = 1.0
# This file exists from before the first task until the driver has chosen the dataset's files.
OPEN_MARKER = "_staging"


@dataclass(frozen=True)
class Job:
    """What every task is told. Its input has a column for each spec, then any row id or validation flag."""

    store: Store
    folder: str
    specs: tuple[ColumnSpec, ...]
    validation: float | str | None
    seed: int
    drop_nulls: bool
    allow_ragged: bool = False
    is_watched: bool = False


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
    blind_host: str | None = None  # Set by a task that cannot see the store.

    def add(self, other: dict[str, Any]) -> None:
        """Add the report of a task, as `run` returns it."""
        for stats, more in zip(self.columns, other["columns"], strict=False):
            stats.add(ColumnStats(**more))
        self.parts += [Part(**{**part, "file": StagedFile(**part["file"])}) for part in other["parts"]]
        self.rows += other["rows"]
        self.dropped_rows += other["dropped_rows"]
        self.invalid_flags += other["invalid_flags"]
        self.blind_host = self.blind_host or other["blind_host"]


def run(
    df: Any, store: Store, task: Callable[[Iterable[pa.RecordBatch]], Iterable[Any]]
) -> list[dict[str, Any]]:
    """Run `task` on each partition, and return the fields of the dataclasses that it yields.

    Spark returns the results of one successful attempt for each partition.
    """

    def run_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with without_secrets(store):  # Spark logs a task's error.
            for result in task(batches):
                yield pa.RecordBatch.from_pydict({"result": [json.dumps(asdict(result))]})

    return [json.loads(row[0]) for row in df.mapInArrow(run_partition, "result string").collect()]


def write_partition(job: Job, batches: Iterable[pa.RecordBatch]) -> Iterator[Report]:
    """Write one partition's training and validation rows in one pass, and yield its report."""
    context = TaskContext.get()
    partition = context.partitionId() if context else 0
    report = Report([ColumnStats() for _ in job.specs])
    with _Output(job, report) as output:
        counter = _RowCounter(
            job.store, job.folder, partition, lambda: job.is_watched and output.is_awaited()
        )
        for batch in conform.with_dense_vectors(batches, job.specs) if output.visible else ():
            arrays, is_val = _keep_rows(job, batch, report)
            counter.reach(report.rows)
            if _has_failed(job, report):
                continue
            arrays = list(map(conform.measure_and_cast, arrays, job.specs, report.columns))
            table, complete = _complete(job, arrays, _settled(job, report.columns))
            if is_val is None:
                output.write("train", table, complete, [partition, 0])
                continue
            for split, rows in (("train", ~is_val), ("val", is_val)):
                output.write(split, table.filter(rows), complete, [partition, 0])
        counter.reach(report.rows, is_last=True)
    yield report


def rewrite_parts(
    job: Job, parts: list[Part], seen: list[ColumnStats], batches: Iterable[pa.RecordBatch]
) -> Iterator[Report]:
    """Write the numbered parts again, now that what every task saw is known."""
    report = Report([])
    with _Output(job, report) as output:
        for batch in batches if output.visible else ():
            for part in (parts[number] for number in batch.column(0).to_pylist()):
                fs, path = access.locate(job.store, urls.join(job.folder, part.file.split, part.file.name))
                with fs.open(path, "rb") as stream:
                    source = pq.ParquetFile(stream)
                    for group in range(source.num_row_groups):
                        arrays = [column.combine_chunks() for column in source.read_row_group(group).columns]
                        output.write(part.file.split, *_complete(job, arrays, seen), part.position)
                output.close(part.file.split)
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
    partitions, rows = row_ids >> _ROW_BITS, row_ids & ((1 << _ROW_BITS) - 1)
    phases = _uniform(partitions, salt[0])
    runs = np.floor(rows * fraction + phases)
    starts, ends = np.ceil((runs - phases) / fraction), np.ceil((runs + 1 - phases) / fraction)
    draws = _uniform((partitions << _ROW_BITS) + runs.astype(np.int64), salt[1])
    return np.asarray(rows == starts + np.floor(draws * (ends - starts)))


def _uniform(keys: npt.NDArray[np.int64], salt: np.uint64) -> npt.NDArray[np.float64]:
    """Return a number in [0, 1) for each key, from the SplitMix64 generator at that position."""
    state = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> np.uint64(31))
    return np.asarray((state >> np.uint64(11)) / 2.0**53)


def _keep_rows(job: Job, batch: pa.RecordBatch, report: Report) -> tuple[list[pa.Array], conform.Mask | None]:
    """Return the columns without their dropped rows, and which of the other rows are for validation."""
    arrays = batch.columns[: len(job.specs)]
    report.rows += batch.num_rows
    is_val = None
    if isinstance(job.validation, str):
        flags = batch.columns[-1].to_numpy(zero_copy_only=False)  # Null becomes NaN.
        report.invalid_flags += int(np.count_nonzero(~(flags >= 0)))
        is_val = flags > 0
    elif job.validation:
        is_val = validation_rows(batch.columns[-1].to_numpy(), job.validation, job.seed)

    keep = np.ones(batch.num_rows, bool)
    for array, stats in zip(arrays, report.columns, strict=True):
        count = count_nulls(array)
        stats.nulls += count
        if count and job.drop_nulls:
            keep &= ~rows_with_nulls(array)
    if keep.all():
        return arrays, is_val
    report.dropped_rows += int(np.count_nonzero(~keep))
    mask = pa.array(keep)
    return [array.filter(mask) for array in arrays], None if is_val is None else is_val[keep]


def _has_failed(job: Job, report: Report) -> bool:
    """Whether the driver is sure to raise, in which case the rest of the partition is only counted."""
    columns = zip(job.specs, report.columns, strict=True)
    has_nulls = not job.drop_nulls and any(stats.nulls and spec.refuses_nulls for spec, stats in columns)
    return has_nulls or report.invalid_flags > 0


def _settled(job: Job, seen: list[ColumnStats]) -> list[ColumnStats]:
    """Drop the lengths that later rows may contradict, so that no null list is filled to such a length."""
    return [
        replace(stats, lengths=[])
        if job.allow_ragged and stats.nulls and spec.fill is not None and spec.pad_to is None
        else stats
        for spec, stats in zip(job.specs, seen, strict=True)
    ]


def _complete(job: Job, arrays: list[pa.Array], seen: list[ColumnStats]) -> tuple[pa.Table, bool]:
    results = list(map(conform.complete, arrays, job.specs, seen))
    types = [spec.stored_type(stats.sparse_rows > 0) for spec, stats in zip(job.specs, seen, strict=True)]
    schema = pa.schema(zip((spec.name for spec in job.specs), types, strict=True))
    return pa.Table.from_arrays([array for array, _ in results], schema=schema), all(ok for _, ok in results)


class _Output(contextlib.AbstractContextManager["_Output"]):
    """A task's files. They are added to its report if it succeeds in time, and deleted otherwise."""

    def __init__(self, job: Job, report: Report) -> None:
        self._job = job
        self._report = report
        self._open: dict[str, tuple[_PartWriter, list[int], bool]] = {}
        self._created: list[str] = []
        self.visible = self.is_awaited()
        if not self.visible:
            report.blind_host = socket.gethostname()

    def write(self, split: str, table: pa.Table, complete: bool, position: list[int]) -> None:
        if not table.num_rows:
            return
        if split in self._open:
            writer, first_position, was_complete = self._open[split]
            if was_complete != complete or writer.schema != table.schema:
                self.close(split)
                position = [position[0], first_position[1] + 1]
        if split not in self._open:
            stem = f"part-{position[0]:05d}-{position[1]:03d}"
            writer = _PartWriter(self._job.store, self._job.folder, split, stem, table.schema)
            self._created.append(writer.url)
            self._open[split] = (writer, position, complete)
        self._open[split][0].write(table)

    def close(self, split: str) -> None:
        writer, position, complete = self._open[split]
        sparse = [column.name for column in writer.schema if pa.types.is_struct(column.type)]
        self._report.parts.append(Part(writer.close(), position, sparse, complete))
        del self._open[split]

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        kept = False
        try:
            if error_type is None:
                for split in list(self._open):
                    self.close(split)
                # A task can outlive its job. By then the driver has swept the folder, and will not again.
                kept = not self._created or self.is_awaited()
                if not kept:
                    raise FileNotFoundError(f"{urls.redact(self._job.folder)} is no longer being staged.")
        finally:
            if not kept:
                self._discard()

    def _discard(self) -> None:
        for writer, _, _ in self._open.values():
            writer.abandon()
        with contextlib.suppress(Exception):
            for url in self._created:
                access.delete(self._job.store, url)

    def is_awaited(self) -> bool:
        return self._job.store.exists(urls.join(self._job.folder, OPEN_MARKER))


def parquet_writer(stream: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    """Make a writer with the settings of every file in the cache."""
    # Dictionaries and statistics cost more time than the rest of the write, and only help text.
    text = [field.name for field in schema if pa.types.is_string(field.type)]
    return pq.ParquetWriter(
        stream,
        schema,
        compression="snappy",
        use_dictionary=text,
        write_statistics=False,
        **WRITE_CHECKSUMS,
    )


class _PartWriter:
    """Writes one file, a row group at a time. Its name is random, so attempts at a task never collide."""

    def __init__(self, store: Store, folder: str, split: str, stem: str, schema: pa.Schema) -> None:
        self.schema = schema
        self._split = split
        self._name = f"{stem}-{uuid.uuid4().hex[:12]}.parquet"
        self.url = urls.join(folder, split, self._name)
        self._pending = schema.empty_table()
        self._pending_bytes = 0
        self._rows: list[int] = []
        self._bytes: list[int] = []
        self._stream: IO[bytes] = files.create(*access.locate(store, self.url))
        self._writer = parquet_writer(self._stream, schema)

    def write(self, table: pa.Table) -> None:
        self._pending = pa.concat_tables([self._pending, table])
        self._pending_bytes += table.nbytes
        row_bytes = max(self._pending_bytes / self._pending.num_rows, 1)
        rows = min(max(int(ROW_GROUP_BYTES / row_bytes), 1), ROW_GROUP_ROWS)
        while self._pending.num_rows >= rows:
            self._write_row_group(rows)

    def close(self) -> StagedFile:
        if self._pending.num_rows:
            self._write_row_group(self._pending.num_rows)
        self._writer.close()
        size = self._stream.tell()
        self._stream.close()
        return StagedFile(self._split, self._name, size, self._rows, self._bytes)

    def abandon(self) -> None:
        """Close the file without raising. The caller deletes it."""
        for resource in (self._writer, self._stream):
            with contextlib.suppress(Exception):
                resource.close()

    def _write_row_group(self, rows: int) -> None:
        group, self._pending = self._pending.slice(0, rows), self._pending.slice(rows)
        self._writer.write_table(group, row_group_size=rows)
        self._rows.append(rows)
        self._bytes.append(group.nbytes)
        self._pending_bytes = max(self._pending_bytes - self._bytes[-1], 0)


class _RowCounter:
    """Tells the driver how many rows a task has read, less often over time, as there may be many tasks."""

    def __init__(self, store: Store, folder: str, partition: int, is_awaited: Callable[[], bool]) -> None:
        self._store, self._stem = store, urls.join(folder, _PROGRESS_FOLDER, str(partition))
        self._is_awaited = is_awaited
        self._began = time.monotonic()
        self._due = self._began + _PROGRESS_SECONDS

    def reach(self, rows: int, *, is_last: bool = False) -> None:
        now = time.monotonic()
        if is_last or now >= self._due:
            self._due = now + max(_PROGRESS_SECONDS, (now - self._began) / 10)
            with contextlib.suppress(OSError):
                if self._is_awaited():
                    access.write_bytes(self._store, f"{self._stem}-{rows}", b"")


@contextlib.contextmanager
def showing_rows(screen: Screen, store: Store, folder: str) -> Iterator[None]:
    """On the driver, show how many rows the tasks have read, for as long as the block is open."""
    done, began, url = threading.Event(), time.monotonic(), urls.join(folder, _PROGRESS_FOLDER)

    def show() -> None:
        while not done.wait(_PROGRESS_SECONDS / 2 if urls.is_local(url) else 2 * _PROGRESS_SECONDS):
            with contextlib.suppress(Exception):  # The job reports a failing store.
                rows, seconds = _rows_in(store, url), time.monotonic() - began
                screen.update("Staging", f"{rows:,} rows  {rows / seconds:,.0f} rows/s  {duration(seconds)}")
        screen.clear()

    thread = threading.Thread(target=show, name="staging-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(5 * _PROGRESS_SECONDS)
        with contextlib.suppress(OSError):
            access.delete_own(store, url, re.compile(r"\d+-\d+").fullmatch)


def _rows_in(store: Store, url: str) -> int:
    """Add up the tasks' counts. A partition counts once, however many attempts it has had."""
    most: dict[str, int] = {}
    for name in access.children(store, url):
        partition, _, rows = name.partition("-")
        if rows.isdecimal():
            most[partition] = max(most.get(partition, 0), int(rows))
    return sum(most.values())
