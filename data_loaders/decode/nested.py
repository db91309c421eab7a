"""Lists and Spark vectors as dense arrays, without a Python step for each row."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow_buffers import Array, as_arrow, as_numpy, null_mask, objects
from data_loaders.decode.column_types import element_type, is_list, is_vector, storage_array
from data_loaders.decode.values import blank, decode_scalars, fill_value, list_lengths

MAX_BATCH_BYTES = 4 << 30

Shape = tuple[int | None, ...]


class RaggedError(ValueError):
    """A column's arrays differ in length."""


@dataclass(frozen=True)
class Target:
    """What a column is to become. A `None` in `shape` is taken from the rows at hand."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    pad_to: int | None
    fill: Any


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


def decode_dense(array: pa.Array, target: Target) -> Array:
    """An array of shape (rows, ...), which may be a read-only view. Raises `RaggedError`."""
    array = storage_array(array)
    return _vectors(array, target) if is_vector(array.type) else _lists(array, target)


def decode_ragged(array: pa.Array, target: Target) -> Array:
    """An object array that holds each row's own writable array."""
    array = storage_array(array)
    if is_vector(array.type):
        free = replace(target, shape=(None,))
        sizes = vector_sizes(array)
        check_size(f"column {target.name!r}", len(array), int(sizes.sum()) * target.dtype.itemsize)
        empty = np.empty(0, target.dtype)
        return objects(
            [_vectors(array[i : i + 1], free)[0].copy() if n else empty for i, n in enumerate(sizes)]
        )
    inner = replace(target, shape=(None,) * (len(target.shape) - 1), pad_to=None)
    try:
        values = decode_dense(array.flatten(), inner).copy()
    except RaggedError:
        values = decode_ragged(array.flatten(), inner)
    edges = np.concatenate([[0], np.cumsum(list_lengths(array))]).tolist()
    return objects([values[start:stop] for start, stop in pairwise(edges)])


def vector_sizes(vectors: pa.Array) -> Array:
    kinds, sizes, _, values = vectors.flatten()
    return np.where(_is_sparse(kinds), as_numpy(sizes), list_lengths(values))


def _is_sparse(kinds: pa.Array) -> Array:
    sparse: Array = (as_numpy(kinds) == 0) & ~null_mask(kinds)
    return sparse


def list_width(name: str, lengths: Array, expected: int | None, pad_to: int | None, depth: int) -> int:
    """The one length at this depth, given those of the lists that are not null."""
    if depth == 0 and pad_to is not None:
        check_padding(name, int(lengths.max(initial=0)), pad_to)
        return pad_to
    if expected is None:
        expected = int(lengths[0]) if len(lengths) else 0
    others = lengths[lengths != expected]
    if len(others):
        raise ragged_error(name, expected, int(others.max()), outermost=depth == 0)
    return expected


def check_padding(name: str, length: int, pad_to: int) -> None:
    if length > pad_to:
        raise ValueError(
            f"Column {name!r} has an array of length {length}, but pad_to gives it {pad_to}. "
            "Nothing is cut off: pass the greatest length."
        )


def _width(lengths: Array, target: Target, depth: int) -> int:
    return list_width(target.name, lengths, target.shape[depth], target.pad_to, depth)


def _ranks(lengths: Array) -> Array:
    """Each element's position in its own list."""
    positions: Array = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return positions


def _check_fillable(array: pa.Array, target: Target) -> None:
    unknown = target.shape[:1] == (None,) and target.pad_to is None
    if unknown and 0 < array.null_count == len(array):
        raise ValueError(
            f"Column {target.name!r} is null in all of these {len(array):,} rows, so the length to fill is "
            f"unknown. Pass pad_to={{{target.name!r}: length}}."
        )


def _lists(array: pa.Array, target: Target) -> Array:
    _check_fillable(array, target)
    shape = [len(array)]
    # Where each item of the current level goes in the flat result; None while none is missing.
    slots: Array | None = None
    null_lists: list[tuple[int, Array]] = []
    while is_list(array.type):
        lengths = list_lengths(array)
        nulls = null_mask(array)
        width = _width(lengths[~nulls], target, len(shape) - 1)
        check_size(f"column {target.name!r}", shape[0], math.prod(shape) * width * target.dtype.itemsize)
        if slots is not None or (lengths != width).any():
            slots = np.arange(len(array)) if slots is None else slots
            if array.null_count:
                null_lists.append((len(shape), slots[nulls]))
            slots = np.repeat(slots * width, lengths) + _ranks(lengths)
        shape.append(width)
        array = storage_array(array.flatten())
    if is_vector(array.type):
        inner = replace(target, shape=target.shape[len(shape) - 1 :], pad_to=None)
        values = _vectors(array, inner)
    else:
        values = decode_scalars(target.name, array, target.dtype, target.fill)
    if slots is None:
        return values.reshape(*shape, *values.shape[1:])
    element, _ = element_type(array.type)
    result = np.full((math.prod(shape), *values.shape[1:]), blank(element), target.dtype)
    result[slots] = values
    for depth, where in null_lists if result.size else ():
        fill = fill_value(target.name, target.fill, element, target.dtype)
        result.reshape(math.prod(shape[:depth]), -1)[where] = fill
    return result.reshape(*shape, *values.shape[1:])


def _vectors(array: pa.Array, target: Target) -> Array:
    kinds, _, indices, lists = array.flatten()
    sparse = _is_sparse(kinds)
    if not sparse.any():
        return _lists(lists, target)
    nulls = null_mask(lists)
    sizes = vector_sizes(array)
    width = _width(sizes[~nulls], target, 0)
    check_size(f"column {target.name!r}", len(array), len(array) * width * target.dtype.itemsize)

    counts = list_lengths(lists)
    indices = indices.filter(as_arrow(sparse))
    given = as_numpy(indices.flatten())
    if (list_lengths(indices) != counts[sparse]).any() or (
        (given < 0) | (given >= np.repeat(sizes[sparse], counts[sparse]))
    ).any():
        raise ValueError(
            f"Column {target.name!r} has a sparse vector whose indices do not match its values or lie "
            f"outside its size ({width:,}). Repair the job that wrote it."
        )
    positions = given
    if not sparse.all():
        positions = _ranks(counts)
        positions[np.repeat(sparse, counts)] = given
    result = np.zeros((len(array), width), target.dtype)
    values = decode_scalars(target.name, lists.flatten(), target.dtype, target.fill)
    result.reshape(-1)[np.repeat(np.arange(len(array)) * width, counts) + positions] = values
    if lists.null_count:
        result[nulls] = fill_value(target.name, target.fill, pa.float64(), target.dtype)
    return result
