"""What runs in Spark's Python workers. Faults in the data are counted, for the driver to raise."""

# MERGED Which rows a validation fraction takes.
# MERGED Shows how many rows a staging job has read. Tasks say so in the names of empty files.

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext

from data_loaders.storage import urls
from horovod_spark_ext.screen import Screen, duration
from horovod_spark_ext.staging import conform
from horovod_spark_ext.staging.conform import with_dense_vectors
from horovod_spark_ext.staging.manifest import StagedFile
from horovod_spark_ext.staging.part_writer import PartWriter
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

# monotonically_increasing_id() keeps the partition above this many bits of row number.
_ROW_BITS = 33


def validation_rows(row_ids: npt.NDArray[np.int64], fraction: float, seed: int) -> npt.NDArray[np.bool_]:
    """A random row from each run of 1/fraction rows of a partition.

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
    """A number in [0, 1) for each key, from the SplitMix64 generator at that position."""
    state = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> np.uint64(31))
    return np.asarray((state >> np.uint64(11)) / 2.0**53)


_FOLDER = "_progress"
_SECONDS = 1.0


class Counter:
    """A task's side. It writes less often as time passes, since a job may have thousands of tasks."""

    def __init__(self, store: Store, folder: str, partition: int, is_awaited: Callable[[], bool]) -> None:
        self._store, self._stem = store, urls.join(folder, _FOLDER, str(partition))
        self._is_awaited = is_awaited
        self._began = time.monotonic()
        self._due = self._began + _SECONDS

    def reach(self, rows: int, *, is_last: bool = False) -> None:
        now = time.monotonic()
        if is_last or now >= self._due:
            self._due = now + max(_SECONDS, (now - self._began) / 10)
            with contextlib.suppress(OSError):
                if self._is_awaited():
                    access.write_bytes(self._store, f"{self._stem}-{rows}", b"")


@contextlib.contextmanager
def showing_rows(screen: Screen, store: Store, folder: str) -> Iterator[None]:
    """The driver's side, for as long as the job runs."""
    done, began, url = threading.Event(), time.monotonic(), urls.join(folder, _FOLDER)

    def show() -> None:
        while not done.wait(_SECONDS / 2 if urls.is_local(url) else 2 * _SECONDS):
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
        thread.join(5 * _SECONDS)
        with contextlib.suppress(OSError):
            access.delete_own(store, url, re.compile(r"\d+-\d+").fullmatch)


def _rows_in(store: Store, url: str) -> int:
    """A partition counts once, however many attempts it has had."""
    most: dict[str, int] = {}
    for name in access.children(store, url):
        partition, _, rows = name.partition("-")
        if rows.isdecimal():
            most[partition] = max(most.get(partition, 0), int(rows))
    return sum(most.values())


REPORT_SCHEMA = "report string"
# Exists from before the first task until the driver has chosen the dataset's files.
OPEN_MARKER = "_staging"


@dataclass(frozen=True)
class Job:
    """The input has one column for each spec, then the row id or the validation flag if there is a split."""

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

    def to_batch(self) -> pa.RecordBatch:
        return pa.RecordBatch.from_pydict({"report": [json.dumps(asdict(self))]})

    def add_json(self, text: str) -> None:
        other = json.loads(text)
        for stats, more in zip(self.columns, other["columns"], strict=False):
            stats.add(ColumnStats(**more))
        self.parts += [Part(**{**part, "file": StagedFile(**part["file"])}) for part in other["parts"]]
        self.rows += other["rows"]
        self.dropped_rows += other["dropped_rows"]
        self.invalid_flags += other["invalid_flags"]
        self.blind_host = self.blind_host or other["blind_host"]


def write_partition(job: Job, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Writes one partition's training and validation rows in one pass, and yields its report."""
    context = TaskContext.get()
    partition = context.partitionId() if context else 0
    report = Report([ColumnStats() for _ in job.specs])
    with _Output(job, report) as output:
        counter = Counter(job.store, job.folder, partition, lambda: job.is_watched and output.is_awaited())
        for batch in with_dense_vectors(batches, job.specs) if output.visible else ():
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
    yield report.to_batch()


def rewrite_parts(
    job: Job, parts: list[Part], seen: list[ColumnStats], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Writes the numbered parts again, now that what every task saw is known."""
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
    yield report.to_batch()


def _keep_rows(job: Job, batch: pa.RecordBatch, report: Report) -> tuple[list[pa.Array], conform.Mask | None]:
    """The columns without their dropped rows, and which of the remaining rows are for validation."""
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
        count, rows = conform.find_nulls(array)
        stats.nulls += count
        if rows is not None and job.drop_nulls:
            keep &= ~rows
    if keep.all():
        return arrays, is_val
    report.dropped_rows += int(np.count_nonzero(~keep))
    mask = pa.array(keep)
    return [array.filter(mask) for array in arrays], None if is_val is None else is_val[keep]


def _has_failed(job: Job, report: Report) -> bool:
    """Once the driver is sure to raise, the rest of the partition is only counted."""
    columns = zip(job.specs, report.columns, strict=True)
    has_nulls = not job.drop_nulls and any(stats.nulls and spec.refuses_nulls for spec, stats in columns)
    return has_nulls or report.invalid_flags > 0


def _settled(job: Job, seen: list[ColumnStats]) -> list[ColumnStats]:
    """`seen` without the lengths that other rows may yet contradict, so that no null is filled by them."""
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
        self._open: dict[str, tuple[PartWriter, list[int], bool]] = {}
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
            writer = PartWriter(self._job.store, self._job.folder, split, stem, table.schema)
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
