"""Arrow types and buffers as NumPy sees them.

Arrays are converted through their buffers, because pyarrow's own conversions import pandas, and a worker
should not have to wait for that.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array = NDArray[Any]

VECTOR_FIELDS = ["type", "size", "indices", "values"]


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
        packed = np.frombuffer(array.buffers()[1], np.uint8)[array.offset // 8 :]
        start = array.offset % 8
        return np.unpackbits(packed, count=start + len(array), bitorder="little")[start:].view(bool)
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
    """An Arrow string array, in which None is null."""
    encoded = [(text or "").encode() for text in texts]
    valid = np.packbits(np.array([text is not None for text in texts], bool), bitorder="little")
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [pa.py_buffer(valid), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def join_vectors(arrays: Iterable[pa.Array], is_split: Sequence[bool]) -> list[pa.Array]:
    """Return the columns, of which those that ``is_split`` marks came as an array for each vector field."""

    def vectors(kinds: pa.Array, *others: pa.Array) -> pa.Array:
        absent = kinds.is_null() if kinds.null_count else None
        return pa.StructArray.from_arrays([kinds, *others], VECTOR_FIELDS, mask=absent)

    given = iter(arrays)
    return [vectors(*islice(given, len(VECTOR_FIELDS))) if each else next(given) for each in is_split]


def null_mask(array: pa.Array) -> NDArray[np.bool_]:
    return as_numpy(array.is_null()) if array.null_count else np.zeros(len(array), bool)


def list_lengths(lists: pa.Array) -> Array:
    """The length of each list. A null list has none, as in `lists.flatten()`."""
    lengths = as_numpy(pc.list_value_length(lists)).astype(np.int64)
    if lists.null_count:
        lengths[null_mask(lists)] = 0
    return lengths


def one_chunk(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(array, pa.ChunkedArray):
        return array
    if not array.num_chunks:
        return pa.nulls(0, array.type)
    return array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)


def objects(items: Sequence[Any]) -> Array:
    """One object for each item, even if the items are arrays of one shape."""
    return np.fromiter(items, object, len(items))


def is_vector(data_type: pa.DataType) -> bool:
    """Whether this is the struct in which Spark stores a dense or sparse vector."""
    return (
        pa.types.is_struct(data_type)
        and [field.name for field in data_type] == VECTOR_FIELDS
        and is_list(data_type.field("values").type)
    )


def is_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type)
        or pa.types.is_large_list(data_type)
        or pa.types.is_fixed_size_list(data_type)
    )


def is_struct(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and not is_vector(data_type)


def is_nested(data_type: pa.DataType) -> bool:
    """Whether this is a struct or a map, or lists of those. A batch has such a column as a dict."""
    element, _ = element_type(data_type)
    return bool(pa.types.is_struct(element) or pa.types.is_map(element))


def entry_type(map_type: pa.DataType) -> pa.DataType:
    """The struct of a map's key and value. Writers name the two as they like."""
    return pa.struct([map_type.key_field, map_type.item_field])


def is_number(data_type: pa.DataType) -> bool:
    """Whether NumPy has the same type. Booleans count, and decimals do not."""
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or data_type == pa.bool_())


def is_instant(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_text(data_type: pa.DataType) -> bool:
    return str(data_type) in ("string", "large_string", "string_view")


def is_bytes(data_type: pa.DataType) -> bool:
    return str(data_type).startswith(("binary", "large_binary", "fixed_size_binary"))


def storage_type(data_type: pa.DataType) -> pa.DataType:
    """The type under a dictionary or an extension."""
    if isinstance(data_type, pa.BaseExtensionType):
        return storage_type(data_type.storage_type)
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def storage_array(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return storage_array(array.storage)
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def element_type(data_type: pa.DataType) -> tuple[pa.DataType, int]:
    """The type of the innermost values, and the number of lists around them."""
    data_type = storage_type(data_type)
    if is_vector(data_type):
        return data_type.field("values").type.value_type, 1
    if is_list(data_type):
        element, depth = element_type(data_type.value_type)
        return element, depth + 1
    return data_type, 0


def natural_dtype(data_type: pa.DataType) -> np.dtype[Any] | None:
    """The NumPy type that a column has when no other is asked for; None if no array can hold it."""
    element, _ = element_type(data_type)
    if is_number(element):
        return numpy_dtype(element)
    if pa.types.is_decimal(element) or pa.types.is_null(element):
        return np.dtype(np.float64)
    if pa.types.is_temporal(element) and not pa.types.is_interval(element):
        return np.dtype(np.int64)
    return np.dtype(object) if is_text(element) or is_bytes(element) else None


def plain_type(data_type: pa.DataType) -> pa.DataType:
    """A type without what writers choose freely: offset widths, dictionaries, nullability, time units."""
    if isinstance(data_type, pa.FixedShapeTensorType):
        return data_type
    data_type = storage_type(data_type)
    if is_list(data_type):
        return pa.list_(plain_type(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, plain_type(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(plain_type(data_type.key_type), plain_type(data_type.item_type))
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us")
    return pa.string() if is_text(data_type) else pa.binary() if is_bytes(data_type) else data_type


def readable_type(data_type: pa.DataType) -> pa.DataType:
    """A type whose arrays Arrow can filter and join: not a dictionary, nor a view."""
    if pa.types.is_dictionary(data_type):
        return data_type.value_type
    is_awkward = any(word in str(data_type) for word in ("string_view", "binary_view", "dictionary<"))
    return plain_type(data_type) if is_awkward else data_type


def wide_type(data_type: pa.DataType) -> pa.DataType:
    """The same type with 64-bit offsets, since the rows of a window can pass 2 GB."""
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pa.large_list(wide_type(data_type.value_type))
    if pa.types.is_map(data_type):
        return wide_type(pa.list_(pa.struct([("key", data_type.key_type), ("value", data_type.item_type)])))
    if is_struct(data_type):
        return pa.struct([(field.name, wide_type(field.type)) for field in data_type])
    if is_text(data_type):
        return pa.large_string()
    return pa.large_binary() if is_bytes(data_type) else data_type


def tensor_axes(tensor_type: pa.FixedShapeTensorType) -> list[int]:
    """Which stored axis each of a tensor's own axes is."""
    return list(tensor_type.permutation or range(len(tensor_type.shape)))
