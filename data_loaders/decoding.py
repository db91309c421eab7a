"""Decoding a dataset's columns, Petastorm's encoded ones included."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.arrow_buffers import Array, null_mask, objects, one_chunk
from data_loaders.column_types import element_type, is_bytes, natural_dtype
from data_loaders.columns import Column, ColumnOptions, decode_column, describe, setting
from data_loaders.nested import RaggedError, check_padding, check_size, ragged_error
from data_loaders.nulls import null_error
from data_loaders.scalars import cast, fill_value

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoder:
    """Turns stored cells into a dataset's `columns`."""

    columns: Mapping[str, Column]
    options: ColumnOptions
    encoded: Mapping[str, Any] = field(default_factory=dict)  # Petastorm fields that have a binary codec

    def decode(self, name: str, cells: pa.Array | pa.ChunkedArray, lenient: bool = False) -> Array:
        """The column's values, perhaps read-only. If `lenient`, ragged arrays come as an object array."""
        column = self.columns[name]
        if name in self.encoded:
            return self._decode_encoded(one_chunk(cells), column, lenient)
        if lenient and None in column.shape:
            return decode_column(cells, column, self.options, ragged=True)
        try:
            return decode_column(cells, column, self.options)
        except RaggedError:
            if not lenient:
                raise
            return decode_column(cells, column, self.options, ragged=True)

    def _decode_encoded(self, cells: pa.Array, column: Column, lenient: bool) -> Array:
        from data_loaders.petastorm_format import decode_cells

        if cells.null_count and not self.options.fills_nulls:
            raise null_error(column.name, cells.null_count, len(cells))
        check_size(f"column {column.name!r}", len(cells), len(cells) * column.row_bytes)
        values = decode_cells(self.encoded[column.name], cells.drop_null())
        length = setting(self.options.pad_to, column.name)
        stacked = values.dtype.kind != "O" and not cells.null_count
        if stacked and length is None and not (lenient and None in column.shape):
            return _converted(values, column)

        rows = [_padded(_converted(np.asarray(row), column), column, length) for row in values]
        if cells.null_count:
            shape = tuple(size or 0 for size in column.shape)
            fill = fill_value(column.name, self.options.on_null, pa.string(), column.dtype)
            present = iter(rows)
            rows = [
                np.full(shape, fill, column.dtype) if null else next(present) for null in null_mask(cells)
            ]
        if lenient and None in column.shape:
            return objects(rows)
        for row in rows:
            for depth, (one, other) in enumerate(zip(rows[0].shape, row.shape, strict=True)):
                if one != other:
                    raise ragged_error(column.name, one, other, outermost=depth == 0)
        return np.stack(rows) if rows else values


def describe_field(name: str, stored_type: pa.DataType, options: ColumnOptions, declared: Any) -> Column:
    """A column, with the type and shape of its Petastorm field if it has one."""
    if declared is None:
        return describe(name, stored_type, options)
    dtype = np.dtype(np.float64 if declared.numpy_dtype is Decimal else declared.numpy_dtype or object)
    dtype = dtype if dtype.kind in "biuf" else np.dtype(object)
    if is_encoded(stored_type, declared):
        return describe(name, stored_type, options, tuple(declared.shape), dtype)
    natural = natural_dtype(stored_type)
    numeric = natural is not None and "O" not in (natural.kind, dtype.kind)
    column = describe(name, stored_type, options, None, dtype if numeric else None)
    if len(declared.shape) == element_type(stored_type)[1] and setting(options.pad_to, name) is None:
        return replace(column, shape=tuple(declared.shape))
    return column


def is_encoded(stored_type: pa.DataType, declared: Any) -> bool:
    if declared is None or declared.codec is None or not is_bytes(stored_type):
        return False
    from data_loaders.petastorm_format.codecs import ScalarCodec

    return not isinstance(declared.codec, ScalarCodec)


def non_finite(values: Array) -> tuple[int, int]:
    """The numbers of NaNs and of infinities."""
    if values.dtype.kind == "O" and values.size and isinstance(values.flat[0], np.ndarray):
        counts = [non_finite(row) for row in values.flat]
        return sum(nans for nans, _ in counts), sum(infinities for _, infinities in counts)
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return 0, 0
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())


class NonFiniteReport:
    """Warns once for each column in which NaN or infinity is found. Some models expect them."""

    def __init__(self) -> None:
        self._reported: dict[str, object] = {}

    def add(self, name: str, counts: tuple[int, int], rows: int) -> None:
        token = object()
        if any(counts) and self._reported.setdefault(name, token) is token:
            logger.warning(
                "Column %r has %d NaN and %d infinite values in %d rows just read, and maybe more elsewhere. "
                "They reach the model as they are, and usually make the loss NaN. Replace or drop them.",
                name,
                *counts,
                rows,
            )


def _converted(values: Array, column: Column) -> Array:
    return values.astype(object) if column.dtype.kind == "O" else cast(column.name, values, column.dtype)


def _padded(row: Array, column: Column, length: int | None) -> Array:
    if length is None or len(row) == length:
        return row
    check_padding(column.name, len(row), length)
    padded = np.full((length, *row.shape[1:]), "" if row.dtype.kind == "O" else 0, row.dtype)
    padded[: len(row)] = row
    return padded
