"""Petastorm's two readers, which stream a shard as pieces of row groups that are small enough to decode."""

import itertools
import math
import secrets
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array, as_arrow, is_vector, one_chunk
from data_loaders.decode.values import vector_sizes
from data_loaders.parquet.dataset import Dataset, is_encoded, read_chunks
from data_loaders.parquet.row_groups import Footers
from data_loaders.petastorm._conversion import Selection, ToBatches, ToRows, select
from data_loaders.petastorm._options import (
    Fields,
    ReaderOptions,
    Urls,
    chosen_schema,
    dataset_schema,
    open_stored,
)
from data_loaders.petastorm.errors import NoDataAvailableError
from data_loaders.petastorm.transform import TransformSpec, transform_schema
from data_loaders.petastorm_format.unischema import Unischema, row_type
from data_loaders.plan.read_plan import ReadPlan, RowRange
from data_loaders.reading.pools import BaseReader, Pool, StopSignal, Workers

PIECE_BYTES = 64 << 20

_ROW_PIECE_BYTES = 4 << 20
_OBJECT_BYTES = 40  # a NumPy scalar and the pointer to it
_ASSUMED_COMPRESSION = 16
_GROUPS_AHEAD = 3
_GROUP_ORDER, _ROW_ORDER = range(2)


__all__ = ["Reader", "make_batch_reader", "make_reader"]

_MIN_DROPPED_ROWS = 1000


def make_reader(
    dataset_url: Urls,
    schema_fields: Fields = None,
    reader_pool_type: str = ReaderOptions.reader_pool_type,
    workers_count: int = ReaderOptions.workers_count,
    **options: Any,
) -> "Reader":
    """A reader of single rows, decoded by the dataset's Unischema if it has one.

    Args:
        dataset_url: A path or fsspec URL of a folder or a file, or a list of them.
        schema_fields: Fields, or regular expressions that match whole names. None reads all.
        reader_pool_type: Where rows are decoded and transformed: "thread", "process" or "dummy".
        workers_count: The size of that pool. It does not change the order of rows.

    Keyword Args:
        num_epochs: Passes over the shard, 1 by default. None never ends.
        cur_shard, shard_count: Read every `shard_count`th row group, from number `cur_shard`.
        seed: Fixes the order. By default each reader has another.
        shuffle_row_groups: Read the row groups in a new order in each pass. On by default.
        shuffle_rows: Also shuffle the rows within each. Off by default.
        shuffle_row_drop_partitions: Cut each row group into this many parts, which are shuffled apart.
        predicate: A `PredicateBase` that chooses rows.
        filters: `(column, operator, value)` conditions in pyarrow's form, on any column.
        transform_spec: A `TransformSpec`.
        results_queue_size: The most pieces to decode ahead, if that is below `workers_count`.
        storage_options: Passed to the fsspec file system.
        filesystem: An fsspec file system, whose options are used instead.

    Returns:
        An iterator of namedtuples. Use it in a `with` block, which stops it at the end.

    Raises:
        NoDataAvailableError: There are fewer row groups than shards, or an endless reader has no rows.
        PetastormMetadataError: The stored schema is damaged or refused.
        TypeError: A keyword is unknown.
        ValueError: An argument is out of range, or the files cannot be read as one dataset.
    """
    chosen = ReaderOptions.of(
        schema_fields=schema_fields, reader_pool_type=reader_pool_type, workers_count=workers_count, **options
    )
    return Reader(open_stored(dataset_url, chosen.storage_options, chosen.filesystem), chosen, batched=False)


def make_batch_reader(
    dataset_url_or_urls: Urls,
    schema_fields: Fields = None,
    reader_pool_type: str = ReaderOptions.reader_pool_type,
    workers_count: int = ReaderOptions.workers_count,
    **options: Any,
) -> "Reader":
    """A reader that yields each row group as an array for each column. A large one comes in several pieces.

    Its arguments, result and errors are those of `make_reader`. It does not apply a Unischema's codecs.
    """
    chosen = ReaderOptions.of(
        schema_fields=schema_fields, reader_pool_type=reader_pool_type, workers_count=workers_count, **options
    )
    dataset = open_stored(dataset_url_or_urls, chosen.storage_options, chosen.filesystem)
    return Reader(dataset, chosen, batched=True)


class Reader(BaseReader[Any]):
    """An iterator of namedtuples, from `make_reader` or `make_batch_reader`. `with` stops it at the end."""

    def __init__(
        self, dataset: Dataset, options: ReaderOptions, *, batched: bool, equal_shards: bool = False
    ) -> None:
        workers = Workers(options.reader_pool_type, options.workers_count)
        super().__init__(workers)
        self.dataset = dataset
        self.batched_output = self.is_batched_reader = batched
        self.num_epochs = options.num_epochs
        self.seed = secrets.randbits(63) if options.seed is None else int(options.seed) % 2**64

        stored = dataset_schema(dataset, batched)
        source = chosen_schema(dataset, stored, options.schema_fields, batched)
        spec = options.transform_spec
        self.schema = source if spec is None else transform_schema(source, spec)
        if not self.schema.fields:
            raise ValueError(f"The TransformSpec leaves none of the fields {list(source.fields)}.")
        group_rows, selection = select(
            dataset, Selection(stored, batched, options.filters, options.predicate)
        )
        divide = shard_of_rows if equal_shards else shard_of_groups
        ranges = divide(group_rows, options.cur_shard or 0, options.shard_count or 1)
        _check_shard(dataset, options, equal_shards, is_empty=not ranges)

        self._pieces = Pieces(
            dataset=dataset,
            schema=stored,
            columns=list(dict.fromkeys([*source.fields, *selection.columns])),
            ranges=subdivided(ranges, options.shuffle_row_drop_partitions),
            batched=batched,
            seed=self.seed,
            shuffle_row_groups=options.shuffle_row_groups,
            shuffle_rows=options.shuffle_rows,
            stop=workers.stop,
        )
        conversion = (ToBatches if batched else ToRows)(
            source, self.schema, selection, spec or TransformSpec()
        )
        self._convert = workers.offload(conversion)
        self._reading, self._converting = (workers.pool(workers.threads, name) for name in ("file", "batch"))
        self._ahead = min(workers.threads, options.results_queue_size)
        self._passes = itertools.count()
        self._items = self._read()

    def _next_item(self) -> Any:
        return next(self._items)

    def _stopped_error(self) -> Exception:
        return RuntimeError("The reader has been stopped. Read it inside its `with` block.")

    def reset(self) -> None:
        """Start another `num_epochs` passes, in new orders.

        Raises:
            NotImplementedError: The reader has not been read to its end.
        """
        if not self.last_row_consumed:
            raise NotImplementedError("A reader can be reset only after it has been read to its end.")
        self._items = self._read()
        self.last_row_consumed = False

    def stop(self) -> None:
        super().stop()
        self._items = iter(())

    def join(self) -> None:
        """Wait for the reads and transformations that had begun.

        Raises:
            RuntimeError: The reader is neither stopped nor read to its end.
        """
        if not self.stopped and not self.last_row_consumed:
            raise RuntimeError("The reader still has rows to read. Call stop() before join().")
        if self.stopped:
            super().join()

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self.join()

    def _read(self) -> Iterator[Any]:
        row = row_type(tuple(self.schema.fields))
        pieces = self._pieces.read(itertools.islice(self._passes, self.num_epochs), self._reading)
        limit = max(3 * sum(rows.stop - rows.start for rows in self._pieces.ranges), _MIN_DROPPED_ROWS)
        dropped = 0
        for items, rows in self._converting.map(self._convert, pieces, self._ahead):
            dropped = 0 if items else dropped + rows
            if self.num_epochs is None and dropped >= limit:
                raise NoDataAvailableError(
                    f"The predicate, filters or TransformSpec dropped {dropped:,} rows in a row, which is "
                    "every row of this shard, so an endless reader would never yield. Check their conditions."
                )
            yield from itertools.starmap(row, items)


def _check_shard(dataset: Dataset, options: ReaderOptions, equal_shards: bool, is_empty: bool) -> None:
    available = dataset.num_rows if equal_shards else int(np.count_nonzero(dataset.row_group_rows))
    if options.shard_count is not None and available < options.shard_count:
        raise NoDataAvailableError(
            f"{dataset.url} has {available:,} {'rows' if equal_shards else 'row groups with rows'}, too few "
            f"for shard_count={options.shard_count}. Use fewer shards, or write more or smaller row groups."
        )
    if is_empty:
        message = f"This reader has no rows to read in {dataset.url}. Check its predicate, filters and shard."
        if options.num_epochs is None:
            raise NoDataAvailableError(message)
        warnings.warn(message, stacklevel=4)


def shard_of_groups(group_rows: Array, shard: int, shard_count: int) -> list[RowRange]:
    """Every `shard_count`th row group that has rows."""
    groups = np.flatnonzero(group_rows)[shard::shard_count].tolist()
    return [RowRange(group, 0, int(group_rows[group])) for group in groups]


def shard_of_rows(group_rows: Array, shard: int, shard_count: int) -> list[RowRange]:
    """An equal share of the rows, to within one."""
    if not group_rows.any():
        return []
    return ReadPlan(group_rows, rank=shard, world_size=shard_count, window_rows=1, shuffle=False).share(0)


def subdivided(ranges: Sequence[RowRange], parts: int) -> list[RowRange]:
    """Each range cut into `parts` ranges of equal length, or into single rows if it has fewer."""
    pieces = []
    for group, start, stop, _ in ranges:
        count = min(parts, stop - start)
        edges = [start + (stop - start) * part // count for part in range(count + 1)]
        pieces += [RowRange(group, *pair) for pair in itertools.pairwise(edges)]
    return pieces


@dataclass(frozen=True)
class Pieces:
    """Reads a shard's ranges as Arrow tables. Their order follows from the seed and the pass alone."""

    dataset: Dataset
    schema: Unischema
    columns: Sequence[str]
    ranges: Sequence[RowRange]
    batched: bool
    seed: int
    shuffle_row_groups: bool
    shuffle_rows: bool
    stop: StopSignal
    _footers: Footers = field(default_factory=dict)

    def read(self, passes: Iterator[int], pool: Pool) -> Iterator[pa.Table]:
        """The pool reads the first piece of each range ahead. Most ranges have no other."""
        tasks = ((index, position) for index in passes for position in self._order(index))
        for pieces in pool.map(self._started, tasks, _GROUPS_AHEAD):
            yield from pieces

    def _order(self, pass_index: int) -> Sequence[int]:
        if not self.shuffle_row_groups:
            return range(len(self.ranges))
        return list(
            np.random.default_rng((_GROUP_ORDER, pass_index, self.seed)).permutation(len(self.ranges))
        )

    def _started(self, task: tuple[int, int]) -> Iterator[pa.Table]:
        pass_index, position = task
        rows = self.ranges[position]
        generator = np.random.default_rng((_ROW_ORDER, pass_index, rows.group, rows.start, self.seed))
        pieces = (piece for stored in self._stored(rows) for piece in self._cut(stored, generator))
        return itertools.chain([next(pieces)], pieces)

    def _stored(self, rows: RowRange) -> Iterator[pa.Table]:
        chunks: list[pa.RecordBatch] = []
        position = size = 0
        for chunk in read_chunks(self.dataset, rows.group, self.columns, self._footers):
            self.stop.check()
            start, position = position, position + chunk.num_rows
            if position <= rows.start:
                continue
            chunks.append(chunk.slice(0, rows.stop - start).slice(max(rows.start - start, 0)))
            size += chunks[-1].nbytes
            if size >= PIECE_BYTES or position >= rows.stop:
                whole, chunks, size = pa.Table.from_batches(chunks).combine_chunks(), [], 0
                yield whole
            if position >= rows.stop:
                return

    def _cut(self, stored: pa.Table, generator: np.random.Generator) -> Iterator[pa.Table]:
        count = stored.num_rows
        limit = 2 * PIECE_BYTES if self.batched else _ROW_PIECE_BYTES
        parts = min(count, math.ceil(self._decoded_bytes(stored) / limit))
        if parts <= 1 and not self.shuffle_rows:
            yield stored
            return
        # Copies, since a slice that is sent to a process would carry all of `stored`.
        order = generator.permutation(count) if self.shuffle_rows else np.arange(count)
        for rows in np.array_split(order, max(parts, 1)):
            yield stored.take(as_arrow(rows))

    def _decoded_bytes(self, stored: pa.Table) -> int:
        """An estimate: images and sparse vectors grow many times over."""
        size = 0 if self.batched else _OBJECT_BYTES * stored.num_rows * stored.num_columns
        for name, cells in zip(stored.schema.names, stored.columns, strict=True):
            declared = self.schema.fields[name]
            if is_vector(cells.type):
                size += 8 * int(vector_sizes(one_chunk(cells)).sum())
            elif not is_encoded(cells.type, declared):
                size += cells.nbytes
            elif None in declared.shape:
                size += cells.nbytes * _ASSUMED_COMPRESSION
            else:
                size += max(cells.nbytes, len(cells) * self.dataset.columns[name].row_bytes)
        return size
