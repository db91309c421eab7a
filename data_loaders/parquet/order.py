"""Tells from a sample whether the stored order of a dataset's rows follows their values.

Each number in a row is compared with two thresholds, and the rows above each are counted in blocks of
neighbours. In a random order those counts are binomial, whatever the values' distribution, so the G-test
finds any order by label, user, day or feature, with about one false alarm in a million datasets.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import (
    Array,
    as_numpy,
    is_bytes,
    is_list,
    is_nested,
    is_text,
    is_vector,
    natural_dtype,
    storage_array,
)
from data_loaders.decode.columns import decode_scalars, list_lengths
from data_loaders.decode.nested import fields_of
from data_loaders.parquet.dataset import Dataset, read_chunks
from data_loaders.parquet.filters import KeptRows
from data_loaders.parquet.row_groups import Footers

_FALSE_ALARMS = 1e-7  # At each size of block.
_BLOCK_ROWS = 128
_BLOCKS_MERGED = 8
_MOST_POSITIONS = 2048  # Of one array column.

_FEWEST_GROUPS = 16
_MOST_HEADS = 256
_HEAD_BYTES = 1 << 20
_HEAD_ROWS = (16, 1024)
_LARGEST_SCANNED_GROUP_BYTES = 512 << 20
_LABEL_BYTES = 64 << 20
_MOST_LABEL_GROUPS = 1024
_LOCAL_THREADS, _REMOTE_THREADS = 2, 8

# A row for each block: its number of rows, and then the count for each threshold.
_Counts = Array


def is_ordered(dataset: Dataset, labels: Sequence[str]) -> bool:
    """Whether neighbouring rows are more alike than in a random order. The same files give the same answer.

    Args:
        dataset: All its columns are sampled, at the start of some row groups and throughout the largest.
        labels: Columns to read in full, up to 64 MiB of them, since a rare class may lie anywhere.
    """
    if dataset.num_rows < 2:
        return False
    # Nothing shows what such a row group holds but decoding all of it, which a reader would do many times.
    if dataset.groups.stored_bytes.max() > _LARGEST_SCANNED_GROUP_BYTES:
        return True
    with ThreadPoolExecutor(_LOCAL_THREADS if dataset.groups.storage.is_local else _REMOTE_THREADS) as pool:
        if labels and _is_uneven(_count_labels(dataset, labels, pool)):
            return True
        return _is_uneven(_count_sample(dataset, pool))


def _count_labels(dataset: Dataset, labels: Sequence[str], pool: ThreadPoolExecutor) -> _Counts:
    sampler = _Sampler(dataset, labels)
    rows = max(1, _LABEL_BYTES // sampler.row_bytes)
    affordable = int(np.count_nonzero(dataset.group_rows)) * rows // dataset.num_rows
    groups = _spread(dataset, min(max(affordable, _FEWEST_GROUPS), _MOST_LABEL_GROUPS))
    most_rows = rows if affordable >= len(groups) else max(1, rows // len(groups))
    return np.concatenate(list(pool.map(partial(sampler.first_rows, rows=most_rows), groups)))


def _count_sample(dataset: Dataset, pool: ThreadPoolExecutor) -> _Counts:
    sampler = _Sampler(dataset, list(dataset.columns))
    largest = int(dataset.group_rows.argmax())
    heads = min(max(int(np.count_nonzero(dataset.group_rows)) // 8, _FEWEST_GROUPS), _MOST_HEADS)

    def count(group: int) -> _Counts:
        # Row groups that are each sorted all begin alike, so one is followed to its end.
        return sampler.throughout(group) if group == largest else sampler.first_rows(group, sampler.head_rows)

    return np.concatenate(list(pool.map(count, sorted({largest, *_spread(dataset, heads)}))))


def _spread(dataset: Dataset, count: int) -> list[int]:
    """Up to `count` row groups that have rows, evenly spaced from the first to the last."""
    groups = np.flatnonzero(dataset.group_rows)
    spread: list[int] = groups[_evenly(len(groups), count)].tolist()
    return spread


def _evenly(length: int, most: int) -> Array:
    return np.unique(np.linspace(0, length - 1, min(length, most)).round().astype(np.int64))


class _Sampler:
    """Counts rows of some columns against thresholds, which are the quartiles of the first rows."""

    def __init__(self, dataset: Dataset, names: Sequence[str]) -> None:
        self._dataset, self._names = dataset, list(names)
        self._footers: Footers = {}
        self._positions = {name: _positions(dataset.columns[name].shape) for name in names}
        stored_bytes = sum(dataset.cell_bytes.get(name, 0) for name in names)
        self.row_bytes = int(max(stored_bytes, 8 * sum(map(len, self._positions.values()))))
        self.head_rows = int(np.clip(_HEAD_BYTES // self.row_bytes, *_HEAD_ROWS))
        first = np.sort(np.concatenate(list(map(self._numbers, self._head()))), axis=0)
        self._low, self._high = first[len(first) // 4], first[3 * len(first) // 4]

    def first_rows(self, group: int, rows: int) -> _Counts:
        counts = []
        for chunk in self._chunks(group, min(rows, max(self.head_rows, _HEAD_BYTES // self.row_bytes))):
            counts.append(self._count(chunk))
            if (rows := rows - chunk.num_rows) <= 0:
                break
        return np.concatenate(counts)

    def throughout(self, group: int) -> _Counts:
        """The first rows of each stretch of a row group. Even a small one has several stretches."""
        rows = int(self._dataset.groups.stored_rows[group]) // _FEWEST_GROUPS
        chunks = self._chunks(group, max(min(rows, self._dataset.chunk_rows), self.head_rows))
        return np.concatenate([self._count(chunk.slice(0, self.head_rows)) for chunk in chunks])

    def _head(self) -> Iterator[pa.RecordBatch]:
        """The rows that set the thresholds. Where `filters=` leaves few in a chunk, it takes more chunks."""
        is_thinned = any(isinstance(rule, KeptRows) for rule in self._dataset.filters)
        rows = self.head_rows if is_thinned else 1
        for group in np.flatnonzero(self._dataset.group_rows).tolist():
            for chunk in self._chunks(group, self.head_rows):
                yield chunk
                if (rows := rows - chunk.num_rows) <= 0:
                    return

    def _chunks(self, group: int, rows: int) -> Iterator[pa.RecordBatch]:
        return read_chunks(self._dataset, group, self._names, self._footers, rows)

    def _count(self, chunk: pa.RecordBatch) -> _Counts:
        numbers = self._numbers(chunk)
        flags = np.hstack([np.ones((len(numbers), 1), bool), numbers > self._low, numbers < self._high])
        flags = np.pad(flags, [(0, -len(flags) % _BLOCK_ROWS), (0, 0)])
        counts: _Counts = flags.reshape(-1, _BLOCK_ROWS, flags.shape[1]).sum(axis=1, dtype=np.uint8)
        return counts

    def _numbers(self, chunk: pa.RecordBatch) -> Array:
        """The same number of values for each row, whatever its columns hold. NaN counts as the lowest."""
        with np.errstate(all="ignore"):
            columns = map(_described, chunk.columns, self._positions.values())
            numbers: Array = np.fmax(np.column_stack(list(columns)), -np.inf)
        return numbers


def _positions(shape: Sequence[int | None]) -> Array:
    """Which of a cell's values to look at: for one of unknown size, the first and the last."""
    if not shape or None in shape:
        return np.array([0, 2**40])
    return _evenly(max(math.prod(size or 0 for size in shape), 1), _MOST_POSITIONS)


def _described(cells: pa.Array, positions: Array) -> Array:
    """A number as it is. An array or a text as its length, its sum and its values at `positions`."""
    cells = storage_array(cells)
    if is_nested(cells.type):
        return np.column_stack([_described(each, positions) for each in fields_of(cells).values()])
    if is_vector(cells.type):
        _, _, indices, values = cells.flatten()
        return np.hstack([_described(indices, _positions(())), _described(values, positions)])
    edges, values = _flattened(cells)
    if not (is_list(cells.type) or is_text(cells.type) or is_bytes(cells.type)):
        return values
    starts, lengths = edges[:-1], np.diff(edges)
    described = np.zeros((len(cells), 2 + len(positions)))
    described[:, 0] = lengths
    if (filled := lengths > 0).any():
        values, starts, lengths = values[: edges[-1]], starts[filled], lengths[filled]
        described[filled, 1] = np.add.reduceat(values, starts, dtype=np.float64)
        if filled.all() and (lengths == len(positions)).all() and positions[-1] < len(positions):
            described[:, 2:] = values[starts[0] :].reshape(len(cells), -1)
        else:
            described[filled, 2:] = values[starts[:, None] + np.minimum(positions, lengths[:, None] - 1)]
    return described


def _flattened(cells: pa.Array) -> tuple[Array, Array]:
    """Where each cell's innermost values begin and end, and those values. Text counts as its bytes."""
    cells = storage_array(cells)
    if is_vector(cells.type):
        return _flattened(cells.flatten()[-1])
    if is_list(cells.type):
        edges, values = _flattened(cells.flatten())
        return edges[np.concatenate([[0], np.cumsum(list_lengths(cells))])], values
    if len(cells) and (is_text(cells.type) or is_bytes(cells.type)):
        cells = cells.cast(pa.large_binary())
        _, offsets, data = cells.buffers()
        edges = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
        return edges, np.frombuffer(data or b"", np.uint8)
    edges = np.arange(len(cells) + 1)
    if pa.types.is_decimal(cells.type):
        return edges, as_numpy(cells.cast(pa.float64()).fill_null(0))
    return edges, decode_scalars("", cells, np.dtype(natural_dtype(cells.type)), 0)


def _is_uneven(counts: _Counts) -> bool:
    """Whether one block, or the blocks together, differ from the mean by more than chance allows."""
    totals = counts.sum(axis=0, dtype=np.int64)
    varying = (totals > 0) & (totals < totals[0])
    varying[0] = True
    counts, shares = counts[:, varying].astype(np.float64), totals[varying][1:] / totals[0]
    margin = math.log(counts.shape[1] / _FALSE_ALARMS)
    while len(shares) and (blocks := len(counts)) > 1:
        rows, hits = counts[:, :1], counts[:, 1:]
        # By chance, a block's log-likelihood ratio has no heavier a tail than an exponential variable.
        ratios = _log_ratio(hits, rows * shares) + _log_ratio(rows - hits, rows * (1 - shares))
        if ratios.max() > margin + math.log(blocks):
            return True
        if ratios.sum(axis=0).max() > blocks + math.sqrt(2 * blocks * margin) + margin:
            return True
        # A slow drift shows only in longer blocks.
        counts = np.add.reduceat(counts, np.arange(0, blocks, _BLOCKS_MERGED))
    return False


def _log_ratio(seen: Array, expected: Array) -> Array:
    ratio: Array = seen * np.log(np.maximum(seen, 1) / expected)
    return ratio
