"""The two stages of a reader: filling shuffle windows from the files, and making batches from them.

A window's rows come from the disk cache where that has or takes them, and are otherwise decoded into memory.
Each stage works ahead on the reader's pools. What it holds is bounded by estimates that are made here too.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from data_loaders.arguments import fraction
from data_loaders.compat import column_lines
from data_loaders.decode.arrow import Array, is_vector, wide_type
from data_loaders.decode.columns import Column, check_size, writable
from data_loaders.decode.nested import recast
from data_loaders.decode.rows import Rows, row_count, take
from data_loaders.decode.selection import SELECTED, Block, Selection, blocks_of
from data_loaders.parquet.dataset import Dataset, decode, non_finite, read_chunks, require_rectangular
from data_loaders.parquet.row_groups import Footers, changed_error
from data_loaders.plan import MAX_LANES, RowRange, Window
from data_loaders.preprocessing.encoding import Preprocessing, encoded_on_load
from data_loaders.reading.disk_cache import DiskCache, MappedRows, cache_key
from data_loaders.reading.pools import Workers
from data_loaders.reading.transformation import Transformation

logger = logging.getLogger(__name__)

_BYTES_AHEAD = 256 << 20
_REQUESTS_PER_WORKER = 4  # A thread that reads a remote file mostly waits.
_SMALL_BYTES = 32 << 20
_OPEN_GROUPS_BYTES = 512 << 20
_OPEN_COLUMN_BYTES = 3 << 20  # A dictionary, and a page both compressed and not.
_TASKS_AHEAD = 64
_COPY_BYTES = 1 << 20
_MANY_COLUMNS = 8
_MOST_GATHERED = 16

# A batch, its number of rows before the transformation, and each column's counts of NaN and infinity.
_Finished = tuple[Rows, int, dict[str, tuple[int, int]]]


class Pipeline:
    """Gives a reader its rows: `load` fills windows from the files, and `finish` makes batches."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        workers: Workers,
        transformation: Transformation | None,
        disk_cache_share: float = 0.0,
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
        self.blocks = blocks_of(each for name, each in dataset.columns.items() if name not in self.deferred)
        self._disk_cache_share = fraction("disk_cache_share", disk_cache_share)
        self._cache: DiskCache | None = None
        self._held_arrays: list[Array] = []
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
        return self.workers.map("window", _WindowLoader(self, self._opened_cache()).load, windows, 1)

    def hold(self, ranges: list[RowRange]) -> Rows:
        """The ranges' rows, for a reader that keeps them. A few are not worth a file."""
        is_small = self.dataset.num_rows * self.row_bytes <= _SMALL_BYTES
        loader = _WindowLoader(self, None if is_small else self._opened_cache(), self._held_arrays)
        (rows,) = self.workers.map("window", loader.load, [Window(ranges, None)], 1)
        return rows

    def close(self) -> None:
        """Let go of the disk cache."""
        cache, self._cache, self._held_arrays, self._disk_cache_share = self._cache, None, [], 0.0
        if cache is not None:
            cache.release()

    def _opened_cache(self) -> DiskCache | None:
        share, self._disk_cache_share = self._disk_cache_share, 0.0  # It is tried once.
        if share:
            steps = self.transformation.before if self.transformation else ()
            encoding = [each.to_dict() for each in steps if isinstance(each, Preprocessing) and each.done]
            try:
                key = cache_key(self.dataset, self.deferred, encoding)
                self._cache = DiskCache(key, self.dataset, self.blocks, share)
            except OSError as error:
                logger.info("Decoded rows are not kept on disk: %s", error)
            if self.workers.stopped:
                self.close()
        return self._cache

    def finish(self, batches: Iterable[Rows]) -> Iterator[tuple[Rows, int]]:
        """Each batch as the consumer gets it, with the number of rows it had before the transformation."""
        batches = self._gather(iter(batches))
        if not self.deferred and self.transformation is None:
            yield from ((batch, row_count(batch)) for batch in batches)
            return
        if self.workers.processes:
            batches = map(_compact, batches)
        for batch, rows, faults in self.workers.map("batch", self._finish, batches, self.batches_ahead):
            for name, counts in faults.items():
                self.report(name, counts, rows)
            yield batch, rows

    def _gather(self, batches: Iterator[Rows]) -> Iterator[Rows]:
        names = list(self.dataset.columns)
        in_order = names == [name for block in self.blocks for name in block.names]
        gather = partial(_gathered, None if in_order else dict.fromkeys(names))
        # A gather lets go of the GIL, and the switch of threads costs more than a batch of scalars does.
        count = min(_COPY_BYTES // max(self.batch_size * self.dataset.row_bytes, 1), _MOST_GATHERED)
        count = max(count, 1) if len(names) >= _MANY_COLUMNS else 1
        groups = iter(lambda: list(itertools.islice(batches, count)), [])
        return itertools.chain.from_iterable(map(gather, groups))

    def decode(self, name: str, cells: pa.Array) -> Array:
        """Decode the cells of a column that is not `deferred`."""
        values = decode(self.dataset.columns_by_name[name], cells)
        counts, cache = non_finite(values), self._cache
        if any(counts) and cache is not None:
            cache.note_faults(name, counts, len(cells))
        self.report(name, counts, len(cells))
        return values

    def report(self, name: str, counts: tuple[int, int], rows: int) -> None:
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


def _gathered(names: Rows | None, batches: list[Rows]) -> list[Rows]:
    """Replace each batch's `Selection` by its columns. `names` has their order, unless the blocks do."""
    gathered = Selection.gather([rows[SELECTED] for rows in batches if SELECTED in rows])
    if names is None:
        return [next(gathered) if SELECTED in rows else rows for rows in batches]
    results = [names | rows | next(gathered) if SELECTED in rows else rows for rows in batches]
    for rows in results:
        rows.pop(SELECTED, None)
    return results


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
    """Rows that are read once, on first use, and from then on gathered from memory or from the disk cache."""

    def __init__(self, pipeline: Pipeline, ranges: list[RowRange]) -> None:
        self._pipeline = pipeline
        self._ranges = ranges
        self._rows: Rows | None = None

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            self._rows = self._pipeline.hold(self._ranges)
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

    def read(self, start: int, stop: int, to_chunk_end: bool = False) -> Iterator[pa.RecordBatch]:
        """The rows from `start` to `stop`, or on to the end of the chunk in which `stop` lies."""
        while start < stop:
            if start >= self._end:
                self._workers.raise_if_stopped()
                self._chunk = next(self._chunks, None)
                if self._chunk is None:
                    raise changed_error(self._path)
                self._start, self._end = self._end, self._end + self._chunk.num_rows
                continue
            rows = (self._end if to_chunk_end else min(stop, self._end)) - start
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


# Some consecutive rows: an array for each block, and the columns that stay in Arrow.
_Part = tuple[list[Array], Rows]
_Task = tuple[int, list[RowRange]]


class _WindowLoader:
    """Loads one window at a time. Each row's place is fixed beforehand, so thread timing cannot matter.

    Each window maps the cache anew, so that a worker's resident pages do not grow with the dataset. Windows
    that the reader keeps have one mapping instead, whose arrays go into `shared`.
    """

    def __init__(
        self, pipeline: Pipeline, cache: DiskCache | None, shared: list[Array] | None = None
    ) -> None:
        self._pipeline, self._cache, self._shared = pipeline, cache, shared
        self._dataset = dataset = pipeline.dataset
        self._first_rows = (np.cumsum(dataset.group_rows) - dataset.group_rows).tolist()
        self._verbatim = [block for block in pipeline.blocks if _is_verbatim(block, dataset)]
        self._footers: Footers = {}
        self._waiting: dict[tuple[int, int], Cursor] = {}

    def load(self, window: Window) -> Rows:
        delivered = _Delivered(window)
        mapped = self._fill(delivered.ranges)
        arrays, numbers, chunks = self._from_disk(mapped, delivered) if mapped else self._streamed(delivered)
        if window.until is not None:
            self._waiting.clear()
        for faults in self._cache.faults() if self._cache else ():
            self._pipeline.report(*faults)
        rows: Rows = {SELECTED: Selection(self._pipeline.blocks, arrays, numbers)}
        for name in self._pipeline.deferred:
            rows[name] = pa.concat_arrays([chunk.pop(name) for chunk in chunks])
        if delivered.places is None:
            return rows
        order = np.empty_like(delivered.places)
        order[delivered.places] = np.arange(delivered.size)
        for name in rows:  # A column at a time, so that the window is never held twice.
            rows.update(take({name: rows[name]}, order))
        return rows

    def _fill(self, ranges: list[RowRange]) -> MappedRows | None:
        """Put the ranges in the cache, and map it. None if it cannot take them all."""
        if (cache := self._cache) is None:
            return None
        absent = {piece for piece in ranges if not cache.has(self._numbers(piece))}
        size = sum(piece.stop - piece.start for piece in absent) * self._pipeline.row_bytes
        if absent and not cache.has_room(size):
            return None

        def fill(task: _Task) -> bool:
            run = task[1]
            cursor = self._cursor(run)
            is_filled = all(self._write(cache, cursor, piece) for piece in run if piece in absent)
            self._set_aside(cursor, run)
            return is_filled

        # Every task must have ended before the ranges are read in another way.
        on_pool = partial(self._pipeline.workers.map, "file", ahead=_TASKS_AHEAD)
        filled = list((on_pool if absent else map)(fill, self._tasks(ranges)))
        return cache.mapped() if all(filled) else None

    def _write(self, cache: DiskCache, cursor: Cursor, piece: RowRange) -> bool:
        """Put a range in the cache, and tell whether it is there.

        If a later window reads on, the rest of the last chunk goes in too. Each call of Arrow, NumPy or the
        disk hands the GIL over, which takes longer than a few thousand rows do.
        """
        first = self._numbers(piece).start
        for chunk in cursor.read(piece.start, piece.stop, to_chunk_end=piece.continues):
            rows = range(first, first := first + chunk.num_rows)
            if cache.has(rows):
                continue
            try:
                part = self._decoded(chunk, piece.group)
            except ValueError:  # The row may lie beyond the range. Streaming raises it when that row is due.
                return False
            if not cache.write(rows, *part):
                return False
        return True

    def _from_disk(self, mapped: MappedRows, delivered: _Delivered) -> tuple[list[Array], Array, list[Rows]]:
        if self._shared is not None:
            self._shared[:] = self._shared or mapped.arrays
            mapped = mapped._replace(arrays=self._shared)
        spans, chunks, offset = list(map(self._numbers, delivered.ranges)), [], 0
        mapped.touch(spans)
        for rows in spans if self._pipeline.deferred else ():
            for cells in mapped.chunks(rows):
                _, picked = delivered.among(offset, offset := offset + row_count(cells))
                chunks.append(cells if picked is None else take(cells, picked))
        numbers = np.concatenate([np.arange(0), *(np.arange(rows.start, rows.stop) for rows in spans)])
        return mapped.arrays, numbers if delivered.sources is None else numbers[delivered.sources], chunks

    def _streamed(self, delivered: _Delivered) -> tuple[list[Array], Array, list[Rows]]:
        """Hold the delivered rows in memory. Only those that the cache lacks are decoded."""
        arrays = [np.empty((delivered.size, *block.shape), block.dtype) for block in self._pipeline.blocks]

        def read(task: _Task) -> list[Rows]:
            offset, chunks = task[0], []
            for size, (values, cells) in self._all_parts(task[1]):
                span, picked = delivered.among(offset, offset := offset + size)
                for array, each in zip(arrays, values, strict=True):
                    array[span] = each if picked is None else each[picked]
                chunks.append(cells if picked is None else take(cells, picked))
            return chunks

        runs = self._pipeline.workers.map("file", read, self._tasks(delivered.ranges), _TASKS_AHEAD)
        return arrays, np.arange(delivered.size), [chunk for run in runs for chunk in run]

    def _all_parts(self, run: list[RowRange]) -> Iterator[tuple[int, _Part]]:
        """The run's rows, from the cache if it has them all, each part with its length."""
        cache, cursor = self._cache, self._cursor(run)
        is_cached = cache is not None and all(cache.has(self._numbers(piece)) for piece in run)
        mapped = cache.mapped() if cache and is_cached else None
        for piece in run:
            if mapped is None:
                for chunk in cursor.read(piece.start, piece.stop):
                    yield chunk.num_rows, self._decoded(chunk, piece.group)
                continue
            rows = self._numbers(piece)
            chunks = list(mapped.chunks(rows)) if self._pipeline.deferred else []
            # These are copies, since a view would keep a file open for each run of the window.
            cells = {name: pa.concat_arrays([c[name] for c in chunks]) for name in self._pipeline.deferred}
            yield len(rows), ([array[rows.start : rows.stop] for array in mapped.arrays], cells)
        self._set_aside(cursor, run)

    def _cursor(self, run: list[RowRange]) -> Cursor:
        cursor = self._waiting.pop((run[0].group, run[0].start), None)
        return cursor or Cursor(self._dataset, run[0].group, None, self._footers, self._pipeline.workers)

    def _set_aside(self, cursor: Cursor, run: list[RowRange]) -> None:
        if run[-1].continues:
            self._waiting[run[-1].group, run[-1].stop] = cursor

    def _numbers(self, piece: RowRange) -> range:
        return range(self._first_rows[piece.group] + piece.start, self._first_rows[piece.group] + piece.stop)

    def _tasks(self, ranges: list[RowRange]) -> Iterator[_Task]:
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

    def _decoded(self, chunk: pa.RecordBatch, group: int) -> _Part:
        arrays = []
        for block in self._pipeline.blocks:
            values = column_lines(chunk.select(block.names)) if block in self._verbatim else None
            # A null, NaN or infinity is reported for its own column.
            if values is None or any(non_finite(values)):
                columns = [self._decode(name, chunk, group) for name in block.names]
                values = np.stack(columns) if block.has_scalars else columns[0]
            values = np.asarray(values.T if block.has_scalars else values, block.dtype)
            arrays.append(values.reshape(chunk.num_rows, *block.shape))
        deferred = self._pipeline.deferred
        return arrays, {name: recast(chunk[name], wide_type(chunk[name].type)) for name in deferred}

    def _decode(self, name: str, chunk: pa.RecordBatch, group: int) -> Array:
        try:
            return self._pipeline.decode(name, chunk.column(name))
        except ValueError as error:
            raise ValueError(f"{error} Found in {self._dataset.groups.path_of(group)}.") from None


def _is_verbatim(block: Block, dataset: Dataset) -> bool:
    """Whether a block's columns are scalars that are stored and delivered in the same number type."""
    return block.dtype.kind in "iuf" and all(
        not (column.shape or column.undecoded or column.hash_size)
        and column.stored_type == pa.from_numpy_dtype(block.dtype)
        for column in map(dataset.columns_by_name.__getitem__, block.names)
    )
