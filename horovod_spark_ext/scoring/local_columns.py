"""Turns the columns of a pandas frame or an Arrow table into those that Spark would send to a scoring task.

pandas loses types: a null is NaN, integers with a null are floats, and a date is a timestamp. An empty list
or a lone None has no type at all. So each column is converted with the type that it had in the fit as a hint.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, ValuesView
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import (
    as_numpy,
    element_type,
    is_list,
    is_struct,
    is_vector,
    list_lengths,
    null_mask,
    objects,
    one_chunk,
    storage_array,
)
from horovod_spark_ext.scoring.outputs import VECTOR

_LARGEST_EXACT_FLOAT = 2.0**53


def from_pandas(name: str, series: Any, hint: pa.DataType | None, *, keeps_nan: bool) -> pa.Array:
    """Convert a Series. NaN becomes a null, unless ``keeps_nan`` says that the network was trained on it."""
    try:
        if series.dtype != object:
            is_float = isinstance(series.dtype, np.dtype) and series.dtype.kind == "f"
            return one_chunk(pa.array(series, from_pandas=not (keeps_nan and is_float)))
        cells, is_null, kind = series.to_numpy(), series.isna().to_numpy(), None
        first = None if is_null.all() else cells[is_null.argmin()]
        if hasattr(first, "toArray"):
            cells, kind = objects([_vector(cell) for cell in cells]), VECTOR
        elif getattr(first, "ndim", 0) > 1 or hasattr(_first_inside(cells[~is_null]), "asDict"):
            cells = objects([_plain(cell) for cell in cells])
        # Arrow would take a map's dicts for structs.
        kind = hint if hint is not None and _has_map(hint) else kind
        return one_chunk(pa.array(cells, kind, mask=is_null, from_pandas=not keeps_nan))
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(
            f"Column {name!r} cannot be converted to Arrow: {error}. Give all its values one type."
        ) from error


def _vector(cell: Any) -> dict[str, Any] | None:
    if hasattr(cell, "indices"):
        return {"type": 0, "size": cell.size, "indices": cell.indices, "values": cell.values}
    return {"type": 1, "values": cell.toArray()} if hasattr(cell, "toArray") else None


def _first_inside(cells: Iterable[Any]) -> Any:
    """Return the first value inside any lists and dicts, or None if they are all empty."""
    items = (cell.values() if isinstance(cell, dict) else cell for cell in cells)
    found = (_first_inside(each) if isinstance(each, list | ValuesView) else each for each in items)
    return next((each for each in found if each is not None), None)


def _plain(cell: Any) -> Any:
    """Arrow takes neither Spark's Row nor an array of several dimensions."""
    if hasattr(cell, "asDict"):
        return cell.asDict(recursive=True)
    if isinstance(cell, dict):
        return {key: _plain(each) for key, each in cell.items()}
    is_nested = isinstance(cell, list) or getattr(cell, "ndim", 0) > 1
    return [_plain(each) for each in cell] if is_nested else cell


def _has_map(kind: pa.DataType) -> bool:
    return pa.types.is_map(kind) or any(_has_map(kind.field(at).type) for at in range(kind.num_fields))


def _inside_lists(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply ``change`` to the values inside any lists, or to the array itself if it has none."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return array
    array = storage_array(array)
    if not is_list(array.type):
        return change(array)
    offsets = pa.array(np.concatenate([[0], np.cumsum(list_lengths(array), dtype=np.int64)]))
    items = _inside_lists(array.flatten(), change)
    return pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null() if array.null_count else None)


@dataclass(frozen=True)
class Conformer:
    """Gives a column the type that it had in the fit, where that changes no value's meaning.

    Attributes:
        name: The column's, for errors.
        zone: Returns the time zone of a timestamp that has none.
        is_local_time: Whether the fit's timestamps without a zone were known to be times on a wall clock.
    """

    name: str
    zone: Callable[[], str]
    is_local_time: bool

    def __call__(self, array: pa.Array, hint: pa.DataType | None) -> pa.Array:
        if hint is None:
            return _inside_lists(array, lambda values: values)
        element, depth = element_type(hint)
        if array.null_count == len(array):
            return pa.nulls(len(array), hint)
        if pa.types.is_null(element_type(array.type)[0]):  # The lists are empty, and may lack levels.
            for _ in range(depth - element_type(array.type)[1]):
                element = pa.large_list(element)
        return _inside_lists(array, lambda values: self._values(values, element))

    def _values(self, values: pa.Array, hint: pa.DataType) -> pa.Array:
        given = values.type
        if pa.types.is_null(given):
            return pa.nulls(len(values), hint)
        if is_struct(given) and is_struct(hint):
            hints = {field.name: field.type for field in hint}
            names = [field.name for field in given]
            fields = [self(each, hints.get(name)) for name, each in zip(names, values.flatten(), strict=True)]
            return pa.StructArray.from_arrays(fields, names, mask=values.is_null())
        if pa.types.is_floating(given) and (pa.types.is_integer(hint) or pa.types.is_boolean(hint)):
            return self._integers(values)
        if pa.types.is_integer(given) and pa.types.is_floating(hint):
            return values.cast(pa.float64(), safe=False)
        if all(pa.types.is_timestamp(each) or pa.types.is_date(each) for each in (given, hint)):
            return self._times(values, hint)
        return values

    def _integers(self, values: pa.Array) -> pa.Array:
        numbers = np.where(null_mask(values), np.nan, as_numpy(values))
        if (np.isfinite(numbers) & (np.abs(numbers) >= _LARGEST_EXACT_FLOAT)).any():
            raise ValueError(
                f"Column {self.name!r} held integers in the fit, and now holds floats so large that they "
                "have lost digits. In pandas, read it with the nullable type 'Int64'."
            )
        with suppress(pa.ArrowInvalid):  # Fractions stay, as they do in a Spark frame.
            return pa.array(numbers, from_pandas=True).cast(pa.int64())
        return values

    def _times(self, values: pa.Array, hint: pa.DataType) -> pa.Array:
        """Convert between dates and the two kinds of timestamp, as Spark's casts do."""
        if pa.types.is_date(values.type) and pa.types.is_date(hint):
            return values
        if pa.types.is_date(values.type):
            values = values.cast(pa.timestamp("us"))
        wants_zone = getattr(hint, "tz", None) is not None
        if wants_zone and values.type.tz is None:
            return pc.assume_timezone(values, self.zone(), ambiguous="earliest", nonexistent="latest")
        if values.type.tz is not None and not wants_zone and (self.is_local_time or pa.types.is_date(hint)):
            values = pc.local_timestamp(values.cast(pa.timestamp(values.type.unit, self.zone())))
        if not pa.types.is_date(hint):
            return values
        if pc.any(pc.not_equal(pc.floor_temporal(values, unit="day"), values)).as_py():
            raise ValueError(
                f"Column {self.name!r} has a timestamp with a time of day, but the model was trained on a "
                "date. Cut the time off."
            )
        return values.cast(pa.date32())


def as_lists(array: pa.Array) -> pa.Array:
    """Replace Spark's vectors, which mean nothing outside Spark, by lists of all their values."""
    if not is_vector(array.type):
        return array
    _, sizes, indices, values = array.flatten()
    if sizes.null_count == len(array):
        return values
    lengths = np.where(null_mask(sizes), 0, as_numpy(sizes))
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    dense = np.zeros(offsets[-1])
    dense[np.repeat(offsets[:-1], list_lengths(indices)) + as_numpy(indices.flatten())] = values.flatten()
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(dense), mask=array.is_null())
