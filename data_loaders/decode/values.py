"""Arrow scalars, lists and Spark vectors as NumPy arrays, with their nulls filled or counted.

No cast changes an integer, and dense results are built without a Python step for each row.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import (
    Array,
    as_arrow,
    as_numpy,
    element_type,
    is_bytes,
    is_list,
    is_text,
    is_vector,
    null_mask,
    objects,
    storage_array,
)
from data_loaders.stored_paths import public

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MILLISECONDS_A_DAY = 86_400_000

MAX_BATCH_BYTES = 4 << 30

Shape = tuple[int | None, ...]


@public("data_loaders")
@dataclass(frozen=True)
class Column:
    """What a batch holds for one column.

    `shape` is per row, with None where arrays differ in length. Text and bytes have the object dtype.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    stored_type: pa.DataType
    # The column's share of `ColumnOptions`. These serve the decoder, and are not part of the public API.
    pad_to: int | None = field(default=None, repr=False, compare=False)
    on_null: Any = field(default="error", repr=False, compare=False)

    @property
    def row_bytes(self) -> int:
        """The decoded size of a row, without what its objects or ragged dimensions hold."""
        return math.prod(1 if size is None else size for size in self.shape) * self.dtype.itemsize


def decode_scalars(name: str, array: pa.Array, dtype: np.dtype[Any], fill: Any) -> Array:
    """One dimension of `dtype`, with `fill` for nulls. It may be a read-only view of `array`."""
    if array.null_count:
        values = np.full(len(array), fill_value(name, fill, array.type, dtype), dtype)
        if array.null_count < len(array):
            values[~null_mask(array)] = decode_scalars(name, array.drop_null(), dtype, fill)
        return values
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "O":
        return objects(array.to_pylist())
    if pa.types.is_decimal(array.type):
        return cast(name, _decimals(name, array, dtype), dtype)
    return cast(name, _times(array) if pa.types.is_temporal(array.type) else as_numpy(array), dtype)


def cast(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats may be rounded to other floats. Any other cast must keep every value."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f" or values.dtype.kind == "b":
            return result
        changed = result.astype(values.dtype) != values
    if {values.dtype.kind, dtype.kind} == {"i", "u"}:
        # Wrapping around survives the trip there and back.
        changed |= (values < 0) != (result < 0)
    if changed.any():
        raise ValueError(
            f"Column {name!r} holds {values[changed][0]}, which would become {result[changed][0]} as "
            f"{dtype}. Pass a type that holds it, such as column_dtypes={{{name!r}: '{values.dtype}'}}."
        )
    return result


def blank(element: pa.DataType) -> Any:
    """The value that pads a short array."""
    return "" if is_text(element) else b"" if is_bytes(element) else 0


def fill_value(name: str, fill: Any, element: pa.DataType, dtype: np.dtype[Any]) -> Any:
    """The value that replaces a null. Raises a ValueError if `dtype` cannot hold `fill`."""
    if dtype.kind == "O":
        return blank(element)
    if dtype.kind == "f":
        return fill
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= fill <= high or fill != int(fill):
        raise ValueError(
            f"on_null={fill!r} cannot fill the nulls of column {name!r}, which is {dtype}. Pass a value of "
            f"that type, or column_dtypes={{{name!r}: 'float32'}}."
        )
    return fill


def _decimals(name: str, array: pa.Array, dtype: np.dtype[Any]) -> Array:
    # A decimal with no fraction is often an id, so it is held to the rule for integers.
    if dtype.kind == "f" and array.type.scale > 0:
        return as_numpy(array.cast(pa.float64()))
    try:
        return as_numpy(array.cast(pa.int64()))
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"Column {name!r} holds decimals that {dtype} would change ({error}). "
            "Cast it to double, or to text, before it is stored."
        ) from None


def _times(array: pa.Array) -> Array:
    """Days for dates, and microseconds for timestamps, times of day and durations."""
    counts = as_numpy(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()))
    counts = counts.astype(np.int64, copy=False)
    if pa.types.is_date(array.type):
        return counts if pa.types.is_date32(array.type) else counts // _MILLISECONDS_A_DAY
    nanoseconds = _NANOSECONDS[array.type.unit]
    return counts // 1000 if nanoseconds == 1 else counts * (nanoseconds // 1000)


def list_lengths(lists: pa.Array) -> Array:
    """The length of each list. A null list has none, as in `lists.flatten()`."""
    if pa.types.is_fixed_size_list(lists.type):
        lengths = np.full(len(lists), lists.type.list_size, np.int64)
    elif len(lists):
        lengths = np.diff(as_numpy(lists.offsets)).astype(np.int64)
    else:
        lengths = np.zeros(0, np.int64)
    if lists.null_count:
        lengths[null_mask(lists)] = 0
    return lengths


def count_nulls(array: pa.Array) -> int:
    """Null rows plus nulls inside rows."""
    array = storage_array(array)
    if is_vector(array.type):
        # The other fields are null in every dense vector.
        return count_nulls(array.flatten()[-1])
    return int(array.null_count) + (count_nulls(array.flatten()) if is_list(array.type) else 0)


def rows_with_nulls(array: pa.Array) -> Array:
    """A mask of the rows that are null, or hold a null at any depth."""
    array = storage_array(array)
    if is_vector(array.type):
        return rows_with_nulls(array.flatten()[-1])
    rows = null_mask(array)
    if is_list(array.type) and count_nulls(inner := array.flatten()):
        owners = np.repeat(np.arange(len(array)), list_lengths(array))
        rows[owners[rows_with_nulls(inner)]] = True
    return rows


def null_error(name: str, count: int, rows: int, *, exact: bool = True, can_drop: bool = True) -> ValueError:
    policy = 'on_null="drop" or a fill value' if can_drop else "a fill value as on_null"
    return ValueError(
        f"Column {name!r} has {'' if exact else 'at least '}{count:,} null value{'s' * (count != 1)} in "
        f"{rows:,} rows, and a tensor cannot hold nulls. Fill them (df.fillna) or pass {policy}."
    )


class RaggedError(ValueError):
    """A column's arrays differ in length."""


def check_size(names: str, rows: int, size: int) -> None:
    if size > MAX_BATCH_BYTES:
        raise ValueError(
            f"A batch of {rows:,} rows of {names} would take {size / 2**30:,.1f} GiB once decoded, and the "
            f"limit is {MAX_BATCH_BYTES / 2**30:g} GiB. Use a smaller batch, a narrower type or fewer values."
        )


def ragged_error(name: str, one: int, other: int, *, outermost: bool = True) -> RaggedError:
    short, long = sorted((one, other))
    fix = f"Pass pad_to={{{name!r}: {long}}} (or the greatest length), or pad" if outermost else "Pad"
    return RaggedError(
        f"Column {name!r} has {'' if outermost else 'inner '}arrays of length {short} and of length {long}, "
        f"and a tensor needs one length. {fix} them in a transformation."
    )


def decode_dense(array: pa.Array, column: Column) -> Array:
    """An array of shape (rows, ...), which may be a read-only view. Raises `RaggedError`."""
    array = storage_array(array)
    return _vectors(array, column) if is_vector(array.type) else _lists(array, column)


def decode_ragged(array: pa.Array, column: Column) -> Array:
    """An object array that holds each row's own writable array."""
    array = storage_array(array)
    if is_vector(array.type):
        free = replace(column, shape=(None,))
        sizes = vector_sizes(array)
        check_size(f"column {column.name!r}", len(array), int(sizes.sum()) * column.dtype.itemsize)
        empty = np.empty(0, column.dtype)
        return objects(
            [_vectors(array[i : i + 1], free)[0].copy() if n else empty for i, n in enumerate(sizes)]
        )
    inner = replace(column, shape=(None,) * (len(column.shape) - 1), pad_to=None)
    try:
        values = decode_dense(array.flatten(), inner).copy()
    except RaggedError:
        values = decode_ragged(array.flatten(), inner)
    edges = np.concatenate([[0], np.cumsum(list_lengths(array))]).tolist()
    return objects([values[start:stop] for start, stop in pairwise(edges)])


def vector_sizes(vectors: pa.Array) -> Array:
    """Each Spark vector's length, whether it is dense or sparse."""
    kinds, sizes, _, values = vectors.flatten()
    return np.where(_is_sparse(kinds), as_numpy(sizes), list_lengths(values))


def _is_sparse(kinds: pa.Array) -> Array:
    sparse: Array = (as_numpy(kinds) == 0) & ~null_mask(kinds)
    return sparse


def list_width(column: Column, lengths: Array, depth: int) -> int:
    """The one length at this depth, given those of the lists that are not null."""
    if depth == 0 and column.pad_to is not None:
        check_padding(column, int(lengths.max(initial=0)))
        return column.pad_to
    expected = column.shape[depth]
    if expected is None:
        expected = int(lengths[0]) if len(lengths) else 0
    others = lengths[lengths != expected]
    if len(others):
        raise ragged_error(column.name, expected, int(others.max()), outermost=depth == 0)
    return expected


def check_padding(column: Column, length: int) -> None:
    if column.pad_to is not None and length > column.pad_to:
        raise ValueError(
            f"Column {column.name!r} has an array of length {length}, but pad_to gives it {column.pad_to}. "
            "Nothing is cut off: pass the greatest length."
        )


def _positions_in_lists(lengths: Array) -> Array:
    """Each element's position in its own list."""
    positions: Array = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return positions


def _check_fillable(array: pa.Array, column: Column) -> None:
    unknown = column.shape[:1] == (None,) and column.pad_to is None
    if unknown and 0 < array.null_count == len(array):
        raise ValueError(
            f"Column {column.name!r} is null in all of these {len(array):,} rows, so the length to fill is "
            f"unknown. Pass pad_to={{{column.name!r}: length}}."
        )


def _lists(array: pa.Array, column: Column) -> Array:
    """Scalars, or lists of any depth, as one dense array. Short lists are padded and null ones filled."""
    _check_fillable(array, column)
    shape = [len(array)]
    # Where each item of the current level goes in the flat result; None while none is missing.
    slots: Array | None = None
    null_lists: list[tuple[int, Array]] = []
    while is_list(array.type):
        lengths = list_lengths(array)
        nulls = null_mask(array)
        width = list_width(column, lengths[~nulls], len(shape) - 1)
        check_size(f"column {column.name!r}", shape[0], math.prod(shape) * width * column.dtype.itemsize)
        if slots is not None or (lengths != width).any():
            slots = np.arange(len(array)) if slots is None else slots
            if array.null_count:
                null_lists.append((len(shape), slots[nulls]))
            slots = np.repeat(slots * width, lengths) + _positions_in_lists(lengths)
        shape.append(width)
        array = storage_array(array.flatten())
    if is_vector(array.type):
        inner = replace(column, shape=column.shape[len(shape) - 1 :], pad_to=None)
        values = _vectors(array, inner)
    else:
        values = decode_scalars(column.name, array, column.dtype, column.on_null)
    if slots is None:
        return values.reshape(*shape, *values.shape[1:])
    element, _ = element_type(array.type)
    result = np.full((math.prod(shape), *values.shape[1:]), blank(element), column.dtype)
    result[slots] = values
    for depth, where in null_lists if result.size else ():
        fill = fill_value(column.name, column.on_null, element, column.dtype)
        result.reshape(math.prod(shape[:depth]), -1)[where] = fill
    return result.reshape(*shape, *values.shape[1:])


def _vectors(array: pa.Array, column: Column) -> Array:
    kinds, _, indices, lists = array.flatten()
    sparse = _is_sparse(kinds)
    if not sparse.any():
        return _lists(lists, column)
    nulls = null_mask(lists)
    sizes = vector_sizes(array)
    width = list_width(column, sizes[~nulls], 0)
    check_size(f"column {column.name!r}", len(array), len(array) * width * column.dtype.itemsize)

    counts = list_lengths(lists)
    indices = indices.filter(as_arrow(sparse))
    given = as_numpy(indices.flatten())
    if (list_lengths(indices) != counts[sparse]).any() or (
        (given < 0) | (given >= np.repeat(sizes[sparse], counts[sparse]))
    ).any():
        raise ValueError(
            f"Column {column.name!r} has a sparse vector whose indices do not match its values or lie "
            f"outside its size ({width:,}). Repair the job that wrote it."
        )
    positions = given
    if not sparse.all():
        positions = _positions_in_lists(counts)
        positions[np.repeat(sparse, counts)] = given
    result = np.zeros((len(array), width), column.dtype)
    values = decode_scalars(column.name, lists.flatten(), column.dtype, column.on_null)
    result.reshape(-1)[np.repeat(np.arange(len(array)) * width, counts) + positions] = values
    if lists.null_count:
        result[nulls] = fill_value(column.name, column.on_null, pa.float64(), column.dtype)
    return result
