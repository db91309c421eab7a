"""Finds doubles and decimals that float32 cannot tell apart, such as large ids.

Each position of an array or a vector is judged alone, since it is often an assembled column. Rounding moves a
value by at most 2^-24 of its size. So once a position's spread is large beside its size, no later row can
make its error matter, and it is no longer followed. In ordinary data the first rows settle every position.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders import Column
from data_loaders.decode.arrow import (
    Array,
    as_numpy,
    element_type,
    is_list,
    is_vector,
    null_mask,
    storage_array,
)
from data_loaders.decode.columns import is_sparse, list_lengths, positions_in_lists

# The least value, the greatest and the largest rounding error of each position that is still followed. The
# keys are text, as in JSON.
Ranges = dict[str, list[float]]

_TOLERANCE = 1e-3  # Of the spread.
_SAFE_SPREAD = 2**-24 / (_TOLERANCE - 2**-24)  # Of the size.
_NOISE = 2**-40  # Of the size. Sums of doubles that are meant to be equal differ by less.
_FIRST_ROWS = 64
# In fewer rows, some position of a wide array is all but constant by chance.
_FEWEST_ROWS_OF_ARRAYS = 4


def is_finer_than_float32(data_type: pa.DataType) -> bool:
    """True for doubles and decimals. A whole decimal is left to the reader, which never rounds one."""
    element, _ = element_type(data_type)
    return bool(pa.types.is_float64(element) or (pa.types.is_decimal(element) and element.scale > 0))


def follow(known: Ranges | None, cells: pa.Array) -> Ranges | None:
    """Return `known` with these rows added. None means no rows, and {} that every position is safe."""
    for part in (cells[:_FIRST_ROWS], cells[_FIRST_ROWS:]):
        if known != {} and len(part):
            wanted = None if known is None else np.array(sorted(map(int, known)))
            known = merged(known, _measure(storage_array(part), wanted))
    return known


def merged(one: Ranges | None, other: Ranges | None) -> Ranges | None:
    """Return the ranges of two sets of rows together."""
    if one is None or other is None:
        return other if one is None else one
    both = {
        position: [min(least, theirs[0]), max(greatest, theirs[1]), max(error, theirs[2])]
        for position, (least, greatest, error) in one.items()
        if (theirs := other.get(position))
    }
    return {position: found for position, found in both.items() if _is_narrow(found[0], found[1])}


def first_loss(ranges: Ranges | None) -> str | None:
    """Return the first position, if any, whose rounding error is over a thousandth of its spread."""
    for position, (least, greatest, error) in (ranges or {}).items():
        spread = greatest - least
        if spread >= min(1, _NOISE * abs(least)) and error > _TOLERANCE * spread:
            return position
    return None


def refuse_loss(column: Column, ranges: Ranges | None, rows: int, remedy: str) -> None:
    """Raise `ValueError` if float32 would blur the column. The message ends with `remedy`."""
    if column.shape and rows < _FEWEST_ROWS_OF_ARRAYS:
        return
    if ranges is not None and (position := first_loss(ranges)) is not None:
        least, greatest, error = ranges[position]
        raise ValueError(
            f"Column {column.name!r} has values from {least!r} to {greatest!r}"
            + f" at position {position}" * bool(column.shape)
            + f", and rounding to float32 moves them by up to {error:.3g}, which is over a thousandth of "
            f"their spread. Subtract an offset in the DataFrame, cast ids to long, or {remedy}."
        )


def vector_entries(vectors: pa.Array) -> tuple[Array, Array, pa.Array]:
    """Return the row, the position and the value of each stored entry of dense or sparse vectors."""
    kinds, _, indices, values = vectors.flatten()
    sparse, lengths = is_sparse(kinds), list_lengths(values)
    rows, places = np.repeat(np.arange(len(lengths)), lengths), positions_in_lists(lengths)
    places[sparse[rows]] = indices.filter(pa.array(sparse)).flatten().to_numpy()
    return rows, places, values.flatten()


def _is_narrow(least: Any, greatest: Any) -> Any:
    """True too where no finite value has been seen, which is a range from infinity to minus infinity."""
    return greatest - least < _SAFE_SPREAD * np.maximum(abs(least), abs(greatest))


def _measure(cells: pa.Array, wanted: Array | None) -> Ranges | None:
    found = _of_vectors(cells, wanted) if is_vector(cells.type) else _of_arrays(cells, wanted)
    if found is None:
        return None
    positions, table = found
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.abs(table.astype(np.float32) - table)
    finite = np.isfinite(errors)
    least = table.min(0, where=finite, initial=math.inf)
    greatest = table.max(0, where=finite, initial=-math.inf)
    ranges = np.stack([least, greatest, errors.max(0, where=finite, initial=0)], axis=1)
    narrow = _is_narrow(least, greatest)
    return dict(zip(map(str, positions[narrow].tolist()), ranges[narrow].tolist(), strict=True))


def _of_arrays(cells: pa.Array, wanted: Array | None) -> tuple[Array, Array] | None:
    """Return the wanted positions that every row has, and a table of their values. A scalar's is 0."""
    offsets = np.arange(len(cells) + 1)
    while is_list(cells.type):
        offsets = np.concatenate([[0], np.cumsum(list_lengths(cells))])[offsets]
        cells = storage_array(cells.flatten())
    lengths = np.diff(offsets)
    if not lengths.any():
        return None
    width = lengths[lengths > 0].min()
    positions = np.arange(width) if wanted is None else wanted[wanted < width]
    return positions, doubles(cells)[offsets[:-1][lengths > 0, None] + positions]


def _of_vectors(cells: pa.Array, wanted: Array | None) -> tuple[Array, Array] | None:
    """A position that a sparse row leaves out is 0 there, and so has a spread as large as its size."""
    cells = cells.drop_null()
    if not is_sparse(cells.field("type")).any():
        return _of_arrays(cells.field("values"), wanted)
    rows, places, values = vector_entries(cells)
    present, counts = np.unique(places, return_counts=True)
    positions = present[counts == len(cells)]
    positions = positions if wanted is None else np.intersect1d(positions, wanted)
    table, chosen = np.zeros((len(cells), len(positions))), np.isin(places, positions)
    table[rows[chosen], np.searchsorted(positions, places[chosen])] = doubles(values)[chosen]
    return positions, table


def doubles(elements: pa.Array) -> Array:
    """Return numbers or decimals as float64, with NaN for a null."""
    values = as_numpy(elements.cast(pa.float64(), safe=False))
    return np.where(null_mask(elements), np.nan, values) if elements.null_count else values
