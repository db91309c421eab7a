"""NumPy to Arrow and back. pyarrow's own conversions import pandas, which a worker should not wait for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]


def numpy_dtype(number_type: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_boolean(number_type):
        return np.dtype(bool)
    kind = "f" if pa.types.is_floating(number_type) else "i"
    if pa.types.is_unsigned_integer(number_type):
        kind = "u"
    return np.dtype(f"{kind}{number_type.bit_width // 8}")


def as_numpy(array: pa.Array) -> Array:
    """Numbers or booleans, without a copy where possible. What stands in a null's place is arbitrary."""
    dtype = numpy_dtype(array.type)
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array.buffers()[1], array.offset, len(array))
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    values.flags.writeable = False
    return values


def as_arrow(values: Array) -> pa.Array:
    """One dimension of numbers or booleans."""
    data = (
        np.packbits(values, bitorder="little") if values.dtype.kind == "b" else np.ascontiguousarray(values)
    )
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def text_array(texts: Sequence[str | None]) -> pa.Array:
    encoded = [(text or "").encode() for text in texts]
    valid = np.packbits(np.array([text is not None for text in texts], bool), bitorder="little")
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [pa.py_buffer(valid), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def null_mask(array: pa.Array) -> NDArray[np.bool_]:
    return as_numpy(array.is_null()) if array.null_count else np.zeros(len(array), bool)


def one_chunk(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(array, pa.ChunkedArray):
        return array
    if not array.num_chunks:
        return pa.nulls(0, array.type)
    return array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)


def objects(items: Sequence[Any]) -> Array:
    """One object for each item, even if the items are arrays of one shape."""
    return np.fromiter(items, object, len(items))


def _bits(buffer: pa.Buffer, offset: int, length: int) -> Array:
    packed = np.frombuffer(buffer, np.uint8)[offset // 8 : (offset + length + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[offset % 8 :][:length].view(bool)
