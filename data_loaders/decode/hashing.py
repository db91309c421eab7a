"""Turns integers and text into the row numbers of an embedding table, by XXH64 on whole arrays.

Saved models depend on every bit of the result, so the function must never change. It is Spark's `xxhash64`,
and follows https://github.com/Cyan4973/xxHash/blob/dev/doc/xxhash_spec.md.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.arguments import whole_number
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
    storage_array,
)

_SEED = 42
_P1, _P2, _P3 = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)
_P4, _P5 = np.array([0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5], np.uint64)
_STRIPE = 32
_ACCUMULATORS = np.array(
    [(_SEED + step) % 2**64 for step in (int(_P1) + int(_P2), int(_P2), 0, -int(_P1))], np.uint64
)
_SHORT_START = np.uint64(_SEED) + _P5


def check_hashable(name: str, stored_type: pa.DataType) -> None:
    """Raise `ValueError` unless the column holds integers, text or bytes, in any number of arrays."""
    element, _ = element_type(stored_type)
    is_whole = pa.types.is_integer(element) or (pa.types.is_decimal(element) and element.scale == 0)
    is_hashable = is_whole or is_text(element) or is_bytes(element) or pa.types.is_null(element)
    if not is_hashable or is_vector(stored_type) or isinstance(stored_type, pa.FixedShapeTensorType):
        raise ValueError(
            f"hash_cols names column {name!r}, which holds {stored_type}. Integers, text, bytes and arrays "
            "of those can be hashed. Cast the column to long or to string."
        )


def check_hash_size(argument: str, size: Any) -> int:
    if whole_number(argument, size, 2) >= 2**63:
        raise ValueError(f"{argument} must be the number of rows of an embedding; got {size!r}.")
    return int(size)


def hashed(name: str, array: pa.Array, size: int) -> pa.Array:
    """Replace each value by `1 + xxhash64(value) mod (size - 1)`. Lists and nulls stay as they are."""
    array = storage_array(array)
    if is_list(array.type):
        lengths = np.where(null_mask(array), 0, as_numpy(pc.list_value_length(array)))
        offsets = pa.py_buffer(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
        items = hashed(name, array.flatten(), size)
        kind = pa.large_list(items.type)
        return pa.Array.from_buffers(kind, len(array), [_validity(array), offsets], children=[items])
    if pa.types.is_floating(array.type):  # pandas makes doubles and NaN of integers and nulls.
        array = pc.if_else(pc.is_nan(array), pa.nulls(len(array), array.type), array)
    if array.null_count == len(array):
        return pa.nulls(len(array), pa.int64())
    if is_text(array.type) or is_bytes(array.type):
        hashes = hash_bytes(array.cast(pa.large_binary()))
    else:
        hashes = _of_integers(_integers(name, array))
    rows = as_arrow(hashes.view(np.int64) % (size - 1) + 1)
    return pa.Array.from_buffers(pa.int64(), len(array), [_validity(array), rows.buffers()[1]])


def _validity(array: pa.Array) -> pa.Buffer | None:
    return as_arrow(~null_mask(array)).buffers()[1] if array.null_count else None


def _integers(name: str, array: pa.Array) -> Array:
    if pa.types.is_integer(array.type):
        return as_numpy(array).astype(np.uint64)
    if pa.types.is_decimal(array.type) or pa.types.is_floating(array.type):
        with suppress(pa.ArrowInvalid):
            return as_numpy(array.cast(pa.int64())).astype(np.uint64)
    raise ValueError(
        f"Column {name!r} is in hash_cols, but holds {array.type} values that are not 64-bit integers. Cast "
        "it to long or to string."
    )


def _of_integers(words: Array) -> Array:
    return _avalanche(_with_word(_SHORT_START + np.uint64(8), words))


def hash_bytes(cells: pa.Array) -> Array:
    """Hash large binary cells. Each step of the algorithm is taken by all those that are long enough."""
    _, offsets, content = cells.buffers()
    edges = np.frombuffer(offsets, np.int64, len(cells) + 1, cells.offset * 8)
    data = np.zeros(edges[-1] - edges[0] + 8, np.uint8)
    data[:-8] = np.frombuffer(content or b"", np.uint8)[edges[0] : edges[-1]]
    # This view has the little-endian word that starts at each byte.
    words = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))
    at, ends = edges[:-1] - edges[0], edges[1:] - edges[0]
    lengths = ends - at

    state = np.full(len(cells), _SHORT_START)
    if len(long := np.flatnonzero(lengths >= _STRIPE)):
        state[long] = _of_stripes(words, at[long], lengths[long] // _STRIPE)
        at += lengths // _STRIPE * _STRIPE
    state += lengths.astype(np.uint64)
    while len(rows := np.flatnonzero(ends - at >= 8)):
        state[rows] = _with_word(state[rows], words[at[rows]])
        at[rows] += 8
    if len(rows := np.flatnonzero(ends - at >= 4)):
        half = words[at[rows]] & np.uint64(0xFFFFFFFF)
        state[rows] = _rotated(state[rows] ^ (half * _P1), 23) * _P2 + _P3
        at[rows] += 4
    while len(rows := np.flatnonzero(ends > at)):
        state[rows] = _rotated(state[rows] ^ (data[at[rows]].astype(np.uint64) * _P5), 11) * _P1
        at[rows] += 1
    return _avalanche(state)


def _of_stripes(words: Array, starts: Array, stripes: Array) -> Array:
    lanes, rows = np.tile(_ACCUMULATORS, (len(starts), 1)), np.arange(len(starts))
    for stripe in range(stripes.max()):
        rows = rows[stripes[rows] > stripe]
        places = starts[rows, None] + np.arange(stripe * _STRIPE, (stripe + 1) * _STRIPE, 8)
        lanes[rows] = _round(lanes[rows], words[places])
    state: Array = np.zeros(len(starts), np.uint64)
    for lane, bits in zip(lanes.T, (1, 7, 12, 18), strict=True):
        state += _rotated(lane, bits)
    for lane in lanes.T:
        state = (state ^ _round(np.uint64(0), lane)) * _P1 + _P4
    return state


def _with_word(state: Array | np.uint64, words: Array) -> Array:
    result: Array = _rotated(state ^ _round(np.uint64(0), words), 27) * _P1 + _P4
    return result


def _round(state: Array | np.uint64, words: Array) -> Array:
    result: Array = _rotated(state + words * _P2, 31) * _P1
    return result


def _rotated(words: Array, bits: int) -> Array:
    result: Array = (words << np.uint64(bits)) | (words >> np.uint64(64 - bits))
    return result


def _avalanche(state: Array) -> Array:
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    result: Array = state ^ (state >> np.uint64(32))
    return result
