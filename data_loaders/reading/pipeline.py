"""The two stages of a reader: filling shuffle windows from the files, and making batches from them.

Each stage works ahead on the reader's pools. What it holds is bounded by estimates that are made here too.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.compat import column_lines
from data_loaders.decode.arrow import Array, is_vector, wide_type
from data_loaders.decode.columns import Column, check_size, writable
from data_loaders.decode.nested import recast
from data_loaders.decode.rows import Rows, row_count, take
from data_loaders.parquet.dataset import Dataset, decode, non_finite, read_chunks, require_rectangular
from data_loaders.parquet.row_groups import Footers, changed_error
from data_loaders.plan import MAX_LANES, RowRange, Window
from data_loaders.preprocessing.encoding import encoded_on_load
from data_loaders.reading.pools import Workers
from data_loaders.reading.transformation import Transformation

logger = logging.getLogger(__name__)

_BYTES_AHEAD = 256 << 20
_REQUESTS_PER_WORKER = 4  # A thread that reads a remote file mostly waits.
_COPY_BYTES = 1 << 20
_OPEN_GROUPS_BYTES = 512 << 20
_OPEN_COLUMN_BYTES = 3 << 20  # A dictionary, and a page both compressed and not.
_TASKS_AHEAD = 64
_CACHE_LINE_BYTES = 64
_FEWEST_BLOCK_COLUMNS = 4
_SHUFFLE_PARTS = 4

# A batch, its number of rows before the transformation, and each column's counts of NaN and infinity.
_Finished = tuple[Rows, int, dict[str, tuple[int, int]]]


class Pipeline:
    """Gives a reader its rows: `load` fills windows from the files, and `finish` makes batches."""

    def __init__(
        self, dataset: Dataset, batch_size: int, workers: Workers, transformation: Transformation | None
    ) -> None:
        self.transformation = transformation or None
        self.has_user_steps = transformation is not None and transformation.has_user_steps
        if not self.has_user_steps:
            require_rectangular(dataset)
        if not transformation and any(dataset.options.encoded_by_argument.values()):
            raise ValueError(
                "The dataset was opened with categorical_cols or continuous_cols, so the reader needs "
                "transformation=Transformation(before=[Preprocessing.learn(training_dataset)])."
            )
        widest = max(dataset.columns.values(), key=lambda column: column.row_bytes)
        batch_bytes = batch_size * dataset.row_bytes
        check_size(f"column {widest.name!r} and the rest", batch_size, batch_bytes)

        self.row_bytes = held_row_bytes(dataset, deferred_columns(dataset, self.has_user_steps))
        if self.transformation is not None:
            dataset, before = encoded_on_load(dataset, self.transformation.before)
            self.transformation = replace(self.transformation, before=before)
        self.dataset, self.batch_size, self.workers = dataset, batch_size, workers
        self.deferred = deferred_columns(dataset, self.has_user_steps)
        self.lanes = affordable_lanes(dataset)
        self._reported: dict[str, object] = {}
        threads = workers.threads
        # Sparse vectors and images can be far larger once decoded than they are in a window.
        self.batches_ahead = min(2 * threads, max(_BYTES_AHEAD // max(batch_bytes, 1), 1))
        waiters = 1 if dataset.groups.storage.is_local else _REQUESTS_PER_WORKER
        workers.add_pools(window=1, file=min(threads * waiters, self.lanes), batch=threads)

        columns = dataset.columns_by_name
        self._finish: Callable[[Rows], _Finished] = partial(_finish, columns, self.transformation)
        # Arrow decodes without the GIL, so only Python code gains from a process.
        if self.has_user_steps or any(column.encoded for column in columns.values()):
            self._finish = workers.offload(self._finish)

    def rows_in(self, size: float) -> int:
        """How many rows a window of `size` bytes holds."""
        return max(1, int(size / self.row_bytes))

    def load(self, windows: Iterable[Window]) -> Iterator[Rows]:
        """The windows' rows. The next window is loaded while one is in use."""
        return self.workers.map("window", _WindowLoader(self).load, windows, 1)

    def finish(self, batches: Iterable[Rows]) -> Iterator[tuple[Rows, int]]:
        """Each batch as the consumer gets it, with the number of rows it had before the transformation."""
        if not self.deferred and self.transformation is None:
            yield from ((batch, row_count(batch)) for batch in batches)
            return
        if self.workers.processes:
            batches = map(_compact, batches)
        for batch, rows, faults in self.workers.map("batch", self._finish, batches, self.batches_ahead):
            for name, counts in faults.items():
                self._report(name, counts, rows)
            yield batch, rows

    def decode(self, name: str, cells: pa.Array) -> Array:
        """Decode the cells of a column that is not `deferred`."""
        values = decode(self.dataset.columns_by_name[name], cells)
        self._report(name, non_finite(values), len(cells))
        return values

    def _report(self, name: str, counts: tuple[int, int], rows: int) -> None:
        """Warn once for each column in which NaN or infinity is found. Some models expect them."""
        token = object()
        if any(counts) and self._reported.setdefault(name, token) is token:
            logger.warning(
                "Column %r has %d NaN and %d infinite values in %d rows just read, and maybe more elsewhere. "
                "They reach the model as they are, and usually make the loss NaN. Replace or drop them.",
                name,
                *counts,
                rows,
            )


def _finish(columns: Mapping[str, Column], transformation: Transformation | None, rows: Rows) -> _Finished:
    """Decode a batch's Arrow columns and transform it. This may run in a child process."""
    batch, faults = {}, {}
    has_user_steps = transformation is not None and transformation.has_user_steps
    for name, values in rows.items():
        if not isinstance(values, np.ndarray):
            values = decode(columns[name], values, lenient=has_user_steps)
            faults[name] = non_finite(values)
        batch[name] = writable(values)
    if transformation is not None and batch:
        batch = transformation(batch)
    if has_user_steps:
        # The function may return one array twice, a read-only one, or one that it will use again.
        batch = {name: values.copy() for name, values in batch.items()}
    return batch, row_count(rows), faults


def _compact(rows: Rows) -> Rows:
    """Copy the Arrow columns, because pickling a slice would send its whole window along."""
    return {
        name: values if isinstance(values, np.ndarray) else pa.concat_arrays([values])
        for name, values in rows.items()
    }


class HeldRows:
    """Rows that are read once, on first use, and from then on copied out of memory."""

    def __init__(self, pipeline: Pipeline, ranges: list[RowRange]) -> None:
        self._pipeline = pipeline
        self._ranges = ranges
        self._rows: Rows | None = None

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            (self._rows,) = self._pipeline.load([Window(self._ranges, None)])
        return self._rows

    def blocks(self, orders: Iterable[Array]) -> Iterator[Rows]:
        """The rows at each array of positions in turn."""
        batch_size = self._pipeline.batch_size
        step = batch_size * max(1, int(_COPY_BYTES / (batch_size * self._pipeline.row_bytes)))
        # Passes over a tiny dataset are gathered, since every block costs a call for each column.
        gathered: list[Array] = []
        size = 0
        for order in orders:
            self._pipeline.workers.raise_if_stopped()
            gathered.append(order)
            size += len(order)
            if size >= batch_size:
                positions, gathered, size = np.concatenate(gathered), [], 0
                for start in range(0, len(positions), step):
                    yield take(self.rows, positions[start : start + step])


def deferred_columns(dataset: Dataset, lenient: bool) -> set[str]:
    """The columns that stay in Arrow until a batch is cut, because they would grow or may be ragged."""
    columns = {name: column for name, column in dataset.columns.items() if column.encode is None}
    deferred = {name for name, column in columns.items() if column.encoded or column.undecoded or column.form}
    for name, column in columns.items():
        stored_bytes = dataset.cell_bytes.get(name, 0)
        grows = column.row_bytes > 2 * stored_bytes and (
            is_vector(column.stored_type) or column.row_bytes > max(8 * stored_bytes, 1024)
        )
        if column.dtype.kind == "O" or None in column.shape or grows or (lenient and column.shape):
            deferred.add(name)
    return deferred


def held_row_bytes(dataset: Dataset, deferred: set[str]) -> float:
    """What a row takes in a window. It comes from the dataset alone, so every rank gets the same figure."""
    size = sum(
        dataset.cell_bytes.get(name, 0) if name in deferred else column.row_bytes
        for name, column in dataset.columns.items()
    )
    stored_bytes, stored_rows = dataset.groups.stored_bytes, dataset.groups.stored_rows
    if deferred and stored_bytes.any():
        # The sample may not be typical. Weighting by bytes leans towards the row groups with large rows.
        size = max(size, float(np.average(stored_bytes / np.maximum(stored_rows, 1), weights=stored_bytes)))
    # Shuffling takes 8 bytes a row.
    return size + 8


def affordable_lanes(dataset: Dataset, most: int = MAX_LANES) -> int:
    """How many row groups may be open at once."""
    largest = int(dataset.groups.stored_bytes.max(initial=0))
    open_bytes = max(min(largest, len(dataset.columns) * _OPEN_COLUMN_BYTES), 1)
    return min(max(_OPEN_GROUPS_BYTES // open_bytes, 1), most)


class Cursor:
    """A row group that is read forwards."""

    def __init__(
        self, dataset: Dataset, group: int, columns: list[str] | None, footers: Footers, workers: Workers
    ) -> None:
        self._chunks = read_chunks(dataset, group, columns, footers)
        self._path = dataset.groups.path_of(group)
        self._workers = workers
        self._chunk: pa.RecordBatch = None
        self._start = self._end = 0

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        while start < stop:
            if start >= self._end:
                self._workers.raise_if_stopped()
                self._chunk = next(self._chunks, None)
                if self._chunk is None:
                    raise changed_error(self._path)
                self._start, self._end = self._end, self._end + self._chunk.num_rows
                continue
            rows = min(stop, self._end) - start
            yield self._chunk.slice(start - self._start, rows)
            start += rows


class _Delivered:
    """A window without the ranges that deliver nothing."""

    def __init__(self, window: Window) -> None:
        until = window.rows if window.until is None else window.until
        self.ranges, self.size = window.ranges, until - window.skip
        self.places = window.places  # Where each delivered row goes in the result.
        # The delivered rows' ascending positions in the ranges. None means all rows.
        self.sources: Array | None = None
        if window.picked is not None:
            self.sources, self.size = window.picked, len(window.picked)
        elif self.size != window.rows:
            places = np.arange(window.rows) if window.places is None else window.places
            kept = (places >= window.skip) & (places < until)
            lengths = np.array([piece.stop - piece.start for piece in window.ranges])
            needed = np.logical_or.reduceat(kept, np.cumsum(lengths) - lengths)
            self.ranges = list(itertools.compress(window.ranges, needed))
            self.places = None if window.places is None else places[kept] - window.skip
            self.sources = np.flatnonzero(kept[np.repeat(needed, lengths)])

    def among(self, start: int, stop: int) -> tuple[slice, Array | None]:
        """Which delivered rows lie between two positions in the ranges, and where, unless they are all."""
        if self.sources is None:
            return slice(start, stop), None
        span = slice(*np.searchsorted(self.sources, [start, stop]).tolist())
        return span, self.sources[span] - start


class _WindowLoader:
    """Loads one window at a time. Each row's place is fixed beforehand, so thread timing cannot matter."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._dataset = dataset = pipeline.dataset
        # Wide rows go straight to their shuffled places. For narrow ones that would miss the CPU's cache
        # on every value, so they are shuffled afterwards, a column at a time.
        wide = {name for name, column in dataset.columns.items() if column.row_bytes > _CACHE_LINE_BYTES}
        self._scattered = wide - pipeline.deferred
        self._alike = _alike_scalars(dataset)
        self._in_blocks = {name for names in self._alike for name in names}
        self._footers: Footers = {}
        self._waiting: dict[tuple[int, int], Cursor] = {}

    def load(self, window: Window) -> Rows:
        delivered = _Delivered(window)
        size, columns = delivered.size, self._dataset.columns
        rows: Rows = {
            name: np.empty((size, *(length or 0 for length in column.shape)), column.dtype)
            for name, column in columns.items()
            if name not in self._pipeline.deferred and name not in self._in_blocks
        }
        blocks = [np.empty((len(names), size), columns[names[0]].dtype) for names in self._alike]
        read = partial(self._read, rows, blocks, delivered)
        runs = self._pipeline.workers.map("file", read, self._tasks(delivered.ranges), _TASKS_AHEAD)
        chunks = [chunk for run in runs for chunk in run]
        if window.until is not None:
            self._waiting.clear()
        for name in self._pipeline.deferred:
            rows[name] = pa.concat_arrays([chunk.pop(name) for chunk in chunks])
        if delivered.places is not None:
            order = np.empty_like(delivered.places)
            order[delivered.places] = np.arange(size)
            for name in rows.keys() - self._scattered:
                rows.update(take({name: rows[name]}, order))
            for block in blocks:
                # It is shuffled in parts, so that the window is never held twice.
                for lines in np.array_split(block, _SHUFFLE_PARTS):
                    lines[:] = lines.take(order, axis=1)
        for names, block in zip(self._alike, blocks, strict=True):
            rows.update(zip(names, block, strict=True))
        return {name: rows[name] for name in columns}

    def _tasks(self, ranges: list[RowRange]) -> Iterator[tuple[int, list[RowRange]]]:
        """Runs of ranges that one cursor can serve, each with its offset in the window."""
        run: list[RowRange] = []
        offset = 0
        waiting = set(self._waiting)
        for piece in ranges:
            if run and (
                run[-1].continues
                or run[-1].group != piece.group
                or run[-1].stop > piece.start
                or (piece.group, piece.start) in waiting
            ):
                yield offset, run
                offset += sum(done.stop - done.start for done in run)
                run = []
            run.append(piece)
        if run:
            yield offset, run

    def _read(
        self,
        dense: dict[str, Array],
        blocks: list[Array],
        delivered: _Delivered,
        task: tuple[int, list[RowRange]],
    ) -> list[Rows]:
        offset, run = task
        group = run[0].group
        cursor = self._waiting.pop((group, run[0].start), None)
        cursor = cursor or Cursor(self._dataset, group, None, self._footers, self._pipeline.workers)
        places, deferred = delivered.places, []
        for piece in run:
            for chunk in cursor.read(piece.start, piece.stop):
                span, picked = delivered.among(offset, offset + chunk.num_rows)
                offset += chunk.num_rows
                for name, target in dense.items():
                    where = places[span] if places is not None and name in self._scattered else span
                    values = self._decode(name, chunk, group)
                    target[where] = values if picked is None else values[picked]
                for names, block in zip(self._alike, blocks, strict=True):
                    lines = column_lines(chunk.select(names))
                    # A null, NaN or infinity is reported for its own column.
                    if lines is None or any(non_finite(lines)):
                        lines = np.stack([self._decode(name, chunk, group) for name in names])
                    block[:, span] = lines if picked is None else lines[:, picked]
                cells = {
                    name: recast(chunk[name], wide_type(chunk[name].type)) for name in self._pipeline.deferred
                }
                deferred.append(cells if picked is None else take(cells, picked))
        if run[-1].continues:
            self._waiting[group, run[-1].stop] = cursor
        return deferred

    def _decode(self, name: str, chunk: pa.RecordBatch, group: int) -> Array:
        try:
            return self._pipeline.decode(name, chunk.column(name))
        except ValueError as error:
            raise ValueError(f"{error} Found in {self._dataset.groups.path_of(group)}.") from None


def _alike_scalars(dataset: Dataset) -> list[list[str]]:
    """Groups of scalar columns that are stored and delivered in the same number type.

    Each group is held as a block, one 2-D array, so that one NumPy call serves all its columns.
    """
    groups: dict[np.dtype[Any], list[str]] = defaultdict(list)
    for name, column in dataset.columns.items():
        is_number = column.dtype.kind in "iuf" and not (column.shape or column.undecoded or column.hash_size)
        if is_number and column.stored_type == pa.from_numpy_dtype(column.dtype):
            groups[column.dtype].append(name)
    return [names for names in groups.values() if len(names) >= _FEWEST_BLOCK_COLUMNS]
