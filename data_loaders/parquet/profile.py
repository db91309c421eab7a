"""What opening a dataset learns from its rows: shapes, sizes and nulls.

Footers point to the row groups worth reading. A fault that they hide is raised when its rows are read.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow_buffers import Array, null_mask
from data_loaders.decode.column_types import element_type, is_list, is_vector, storage_array
from data_loaders.decode.columns import Column, setting
from data_loaders.decode.nested import RaggedError, list_width, vector_sizes
from data_loaders.decode.values import count_nulls, fill_value, list_lengths, null_error
from data_loaders.parquet.dataset import Dataset
from data_loaders.parquet.footers import UNKNOWN
from data_loaders.parquet.row_filters import WithoutNulls
from data_loaders.parquet.row_groups import Footers

_SAMPLE_ROWS = 256
_SAMPLE_BYTES = 4 << 20
_SCAN_BYTES = 256 << 20
_SCAN_GROUPS = 256


def with_sizes(dataset: Dataset) -> Dataset:
    """Measures a sample: dictionary encoding can make a stored row far smaller than a row in memory."""
    for group in np.flatnonzero(dataset._group_rows)[:1].tolist():
        row = next(dataset._chunks(group, chunk_rows=1 if not dataset._filters else 16))
        rows = int(np.clip(_SAMPLE_BYTES / max(row.nbytes, dataset.avg_row_size, 1), 1, _SAMPLE_ROWS))
        sample = next(dataset._chunks(group, chunk_rows=rows))
        sizes = {name: sample.column(name).nbytes / sample.num_rows for name in sample.schema.names}
        return replace(dataset, _cell_bytes=sizes)
    return dataset


def without_nulls(dataset: Dataset, nulls: Mapping[str, Array]) -> Dataset:
    """Leaves out the rows with a null, and counts the rest exactly."""
    suspects = {name: counts != 0 for name, counts in nulls.items() if counts.any()}
    if not suspects:
        return dataset
    rule = WithoutNulls(tuple(dataset._stored_names[name] for name in suspects))
    rows = dataset._group_rows.copy()
    footers: Footers = {}
    for group in np.flatnonzero(np.any(list(suspects.values()), axis=0)).tolist():
        chunks = dataset._groups.chunks(group, [], [rule], dataset._chunk_rows, footers)
        rows[group] = sum(chunk.num_rows for chunk in chunks)
    return dataset._filtered(rule, rows)


def refuse_nulls(dataset: Dataset, nulls: Mapping[str, Array]) -> None:
    unsure, found, unread = {}, {}, {}
    for name, counts in nulls.items():
        nested = element_type(dataset.columns[name].stored_type)[1] > 0
        unsure[name] = counts != 0 if nested else counts == UNKNOWN
        found[name] = int(counts[~unsure[name]].sum())
        unread[name] = int(dataset._group_rows[unsure[name]].sum())
    for name, cells in _scan(dataset, unsure):
        found[name] += count_nulls(cells)
        unread[name] -= len(cells)
    for name, count in found.items():
        if count:
            raise null_error(name, count, dataset.num_rows, exact=not unread[name])


def check_fill(dataset: Dataset, nulls: Mapping[str, Array]) -> None:
    """Raises now, rather than in the middle of training, if a column with nulls cannot hold the fill."""
    for name, column in dataset.columns.items():
        if not column.shape and (nulls[name] > 0).any():
            fill_value(name, dataset._decoder.options.on_null, column.stored_type, column.dtype)


def with_shapes(dataset: Dataset, widths: Mapping[str, Array]) -> Dataset:
    """Takes each array column's shape from its first rows, and tests it where the footers disagree."""
    columns, ragged = dict(dataset.columns), {}
    for name, column in dataset.columns.items():
        if (
            not column.shape
            or name in dataset._decoder.encoded
            or isinstance(column.stored_type, pa.FixedShapeTensorType)
        ):
            continue
        lengths = _Lengths(column, setting(dataset._decoder.options.pad_to, name))
        for _, cells in _scan(dataset, {name: dataset._group_rows > 0}):
            lengths.add(cells)
            if lengths.complete:
                break
        if lengths.complete and name in widths and lengths.error is None:
            expected = math.prod(size or 0 for size in lengths.shape)
            odd = widths[name] > expected if lengths.pad_to else widths[name] != expected
            for _, cells in _scan(dataset, {name: odd & (dataset._group_rows > 0)}):
                lengths.add(cells)
                if lengths.error:
                    break
        columns[name] = replace(column, shape=lengths.shape)
        if lengths.error:
            ragged[name] = lengths.error
    return replace(dataset, _decoder=replace(dataset._decoder, columns=columns), _ragged=ragged)


def _scan(dataset: Dataset, wanted: Mapping[str, Array]) -> Iterator[tuple[str, pa.Array]]:
    """Each column in the row groups that its mask marks, until a bounded amount has been read."""
    footers: Footers = {}
    size = 0
    for group in np.flatnonzero(np.any(list(wanted.values()), axis=0))[:_SCAN_GROUPS].tolist():
        names = [name for name, mask in wanted.items() if mask[group]]
        for chunk in dataset._chunks(group, names, footers):
            yield from zip(names, chunk.columns, strict=True)
            size += chunk.nbytes
            if size > _SCAN_BYTES:
                return


class _Lengths:
    """The lengths seen so far at each depth of a column. Nothing is made dense to find them."""

    def __init__(self, column: Column, pad_to: int | None) -> None:
        self._name = column.name
        self._sizes = list(column.shape)
        self._varying: set[int] = set()
        self.pad_to = pad_to
        self.error: str | None = None

    @property
    def complete(self) -> bool:
        return None not in self._sizes or self.error is not None

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(None if depth in self._varying else size for depth, size in enumerate(self._sizes))

    def add(self, cells: pa.Array) -> None:
        for depth in range(len(self._sizes)):
            cells = storage_array(cells)
            lengths = (vector_sizes(cells) if is_vector(cells.type) else list_lengths(cells))[
                ~null_mask(cells)
            ]
            if len(lengths):
                try:
                    self._sizes[depth] = list_width(
                        self._name, lengths, self._sizes[depth], self.pad_to, depth
                    )
                except RaggedError as error:
                    self._varying.add(depth)
                    self.error = self.error or str(error)
            if is_list(cells.type):
                cells = cells.flatten()
