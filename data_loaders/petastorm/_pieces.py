"""A shard's rows as pieces of row groups, each small enough to decode at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow_buffers import Array, as_arrow, one_chunk
from data_loaders.decode.column_types import is_vector
from data_loaders.decode.nested import vector_sizes
from data_loaders.parquet.dataset import Dataset, is_encoded
from data_loaders.parquet.row_groups import Footers
from data_loaders.petastorm_format import Unischema
from data_loaders.plan.read_plan import ReadPlan, RowRange
from data_loaders.reading.pools import Pool, StopSignal

PIECE_BYTES = 64 << 20

_ROW_PIECE_BYTES = 4 << 20
_OBJECT_BYTES = 40  # a NumPy scalar and the pointer to it
_ASSUMED_COMPRESSION = 16
_GROUPS_AHEAD = 3
_GROUP_ORDER, _ROW_ORDER = range(2)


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
    pieces = []
    for group, start, stop, _ in ranges:
        count = min(parts, stop - start)
        edges = [start + (stop - start) * part // count for part in range(count + 1)]
        pieces += [RowRange(group, *pair) for pair in itertools.pairwise(edges)]
    return pieces


@dataclass(frozen=True)
class Pieces:
    """The order follows from the seed and the pass alone."""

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
        for chunk in self.dataset._chunks(rows.group, self.columns, self._footers):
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
