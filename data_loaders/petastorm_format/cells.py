"""Decodes a column of a Petastorm dataset."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_loaders.decode.rebatching import object_array, stack_cells
from data_loaders.petastorm_format import errors
from data_loaders.petastorm_format.codecs import ScalarCodec, decode_native
from data_loaders.petastorm_format.errors import DecodeFieldError
from data_loaders.petastorm_format.unischema import UnischemaField


def decode_cells(field: UnischemaField, cells: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """One writable array with a row for each cell.

    Numbers, and arrays of one shape, are stacked. Anything else is an object array: text, decimals, arrays
    of different shapes, and any column with nulls, which decode to None. Raises `DecodeFieldError`.
    """
    dtype = np.dtype(object if field.numpy_dtype is None else field.numpy_dtype)
    is_native = field.codec is None or isinstance(field.codec, ScalarCodec)
    if not len(cells):
        dense = dtype.kind in "biufc" and None not in field.shape
        return np.empty((0, *(size or 0 for size in field.shape)), dtype) if dense else object_array([])
    if is_native and not cells.null_count and _casts_whole(cells.type, dtype):
        try:
            numbers = cells.cast(pa.from_numpy_dtype(dtype), safe=dtype.kind != "f")
        except pa.ArrowException as error:
            raise DecodeFieldError(f"Column {field.name!r} is declared as {dtype}, but {error}.") from error
        return np.asarray(numbers, dtype=dtype).copy()  # Arrow's own memory is read-only.

    decode = decode_native if field.codec is None else field.codec.decode
    values = []
    size = 0
    for cell in cells.to_pylist():
        value = None if cell is None else decode(field, cell)
        values.append(value)
        size += getattr(value, "nbytes", 0)
        _check_size(field, size, len(cells))
        if len(values) == 1 and not cells.null_count and getattr(value, "shape", None) == field.shape != ():
            _check_size(field, size * len(cells), len(cells))
    return _stacked(field, values)


def _casts_whole(stored: pa.DataType, dtype: np.dtype[Any]) -> bool:
    if pa.types.is_integer(stored):
        return dtype.kind in "iu" or dtype in (np.float32, np.float64)
    if pa.types.is_floating(stored):
        return dtype in (np.float32, np.float64) and not pa.types.is_float16(stored)
    return bool(pa.types.is_boolean(stored)) and dtype.kind == "b"


def _stacked(field: UnischemaField, values: list[Any]) -> NDArray[Any]:
    dtypes = {value.dtype for value in values if isinstance(value, np.ndarray)}
    if len(dtypes) > 1:
        # Stacking text pads it to the longest, and stacking other mixed types would change values.
        widest = max(dtype.itemsize for dtype in dtypes)
        padded = widest * sum(np.size(value) for value in values)
        if {dtype.kind for dtype in dtypes} not in ({"S"}, {"U"}) or padded > errors.MAX_CELL_BYTES:
            return object_array(values)
    try:
        return stack_cells(values)
    except (ValueError, TypeError, OverflowError) as error:
        raise DecodeFieldError(
            f"The cells of column {field.name!r} do not make an array: {error}."
        ) from error


def _check_size(field: UnischemaField, size: int, rows: int) -> None:
    if size > errors.MAX_COLUMN_BYTES:
        raise DecodeFieldError(
            f"{rows:,} cells of column {field.name!r} decode to {size:,} bytes or more, and the limit is "
            f"{errors.MAX_COLUMN_BYTES:,}. Read fewer rows at a time."
        )
