"""The innermost values of a column as NumPy, by casts that never change an integer."""

# MERGED Finding nulls at any depth of a column.

from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow_buffers import Array, as_numpy, null_mask, objects
from data_loaders.decode.column_types import is_bytes, is_list, is_text, is_vector, storage_array

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MILLISECONDS_A_DAY = 86_400_000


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
    """What pads a short array."""
    return "" if is_text(element) else b"" if is_bytes(element) else 0


def fill_value(name: str, fill: Any, element: pa.DataType, dtype: np.dtype[Any]) -> Any:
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
