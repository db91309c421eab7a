"""The innermost values of a column as NumPy, by casts that never change an integer."""

from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.arrow_buffers import Array, as_numpy, null_mask, objects
from data_loaders.column_types import is_bytes, is_text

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
