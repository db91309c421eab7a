"""The user's functions over rows and batches, and the built-in steps around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from data_loaders.decode.arrow import Array, objects
from data_loaders.decode.ragged import Ragged
from data_loaders.decode.rows import between, row_count
from data_loaders.decode.sequences import ShapeSequences
from data_loaders.decode.structs import Struct, StructRow, cells_of
from data_loaders.stored_paths import public

Step = Callable[[dict[str, Any]], dict[str, Any]]


@public("data_loaders")
@dataclass(frozen=True)
class Transformation:
    """Applies `before`, `row_fn`, `batch_fn`, `removed_fields`, `edit_fields` and `after`, in that order.

    Attributes:
        row_fn: Takes one row as a dict and returns a dict, or None to drop the row.
        batch_fn: Takes and returns a dict of arrays, with any number of rows. None drops them all.
        edit_fields: `(name, numpy_dtype, shape, nullable)` of columns that the functions add or change. They
            are cast to that type and must have that shape, in which None allows any length.
        removed_fields: Columns to leave out of the result.
        before, after: Steps such as an estimator's own preprocessing, each from a dict of arrays to another.
            They are trusted to keep every row in its place and to write into no array, so they cost no copy.

    Raises:
        ValueError: An attribute is not of this form.
    """

    row_fn: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None
    batch_fn: Callable[[dict[str, Array]], Mapping[str, Any] | None] | None = None
    edit_fields: Sequence[Sequence[Any]] | None = None
    removed_fields: Sequence[str] | None = None
    _: KW_ONLY
    before: Sequence[Step] = ()
    after: Sequence[Step] = ()

    def __post_init__(self) -> None:
        for argument, function in (("row_fn", self.row_fn), ("batch_fn", self.batch_fn)):
            if function is not None and not callable(function):
                raise ValueError(f"{argument} must be a function or None; got {function!r}.")
        for edit in self.edit_fields or ():
            if isinstance(edit, str) or len(edit) not in (4, 5):
                raise ValueError(f"edit_fields must hold (name, numpy_dtype, shape, nullable); got {edit!r}.")
        if isinstance(self.removed_fields, str):
            raise ValueError(f"removed_fields must be a list of names; got the text {self.removed_fields!r}.")

    def __bool__(self) -> bool:
        return bool(self.has_user_steps or self.before or self.after)

    @property
    def has_user_steps(self) -> bool:
        """Whether there is more than `before` and `after`, so that rows may be ragged, dropped or moved."""
        return bool(self.row_fn or self.batch_fn or self.edit_fields or self.removed_fields)

    @property
    def sequences(self) -> ShapeSequences:
        """The step of `after` that pads and truncates columns, or one that does nothing."""
        return next((step for step in self.after if isinstance(step, ShapeSequences)), ShapeSequences({}))

    def built_in(self) -> "Transformation":
        """Return `before` and `after` alone."""
        return Transformation(before=self.before, after=self.after)

    def split(self) -> tuple["Transformation", "Transformation"]:
        """Return `before` alone, and all that follows it."""
        return Transformation(before=self.before), replace(self, before=())

    def __call__(self, batch: dict[str, Array]) -> dict[str, Array]:
        """The transformed batch. If every row is dropped its arrays are empty."""
        for step in self.before:
            batch = step(batch)
        if self.row_fn is not None:
            batch = _map_rows(self.row_fn, batch)
        if self.batch_fn is not None and row_count(batch):
            result = self.batch_fn(dict(batch))
            batch = between(batch, 0, 0) if result is None else checked_batch(result)
        batch = {name: values for name, values in batch.items() if name not in (self.removed_fields or ())}
        if row_count(batch):
            for name, dtype, shape, *_ in self.edit_fields or ():
                batch[name] = _edited(batch, name, dtype, tuple(shape))
            for step in self.after:
                batch = step(batch)
        return batch


def stack(cells: Sequence[Any]) -> Array:
    """A dense array if the cells are numbers of one shape, else an object array."""
    if isinstance(cells[0], StructRow):
        return _restacked(cells)  # type: ignore[return-value]
    if isinstance(cells[0], str | bytes):
        return objects(cells)
    try:
        values = np.array(cells)
    except ValueError:
        return objects(cells)
    return np.array(cells, object) if values.dtype.kind in "SU" else values


def _restacked(rows: Sequence[StructRow]) -> Struct:
    """Join the rows of a struct column again. A field that was a `Ragged` and still has arrays stays one."""
    fields = Struct()
    for name, first in rows[0].items():
        is_ragged = isinstance(rows[0].column.get(name), Ragged) and isinstance(first, np.ndarray | list)
        fields[name] = (Ragged.from_rows if is_ragged else stack)([row[name] for row in rows])
    return fields


def _map_rows(row_fn: Callable[[dict[str, Any]], Any], batch: dict[str, Array]) -> dict[str, Array]:
    rows: list[Mapping[str, Any]] = []
    for cells in zip(*map(cells_of, batch.values()), strict=True):
        row = row_fn(dict(zip(batch, cells, strict=True)))
        if row is None:
            continue
        if not isinstance(row, Mapping):
            raise ValueError(
                f"The row transformation returned {type(row).__name__}. Return a dict of values by column, "
                "or None to drop the row."
            )
        if rows and row.keys() != rows[0].keys():
            raise ValueError(
                f"The row transformation returned the columns {list(rows[0])} for one row and {list(row)} "
                "for another. Return the same columns for every row."
            )
        rows.append(row)
    return {name: stack([row[name] for row in rows]) for name in rows[0]} if rows else between(batch, 0, 0)


def checked_batch(result: Any, source: str = "The batch transformation") -> dict[str, Array]:
    """Turn what a user's function returned into arrays of one length. `source` names the function."""
    if not isinstance(result, Mapping):
        raise ValueError(f"{source} returned {type(result).__name__}. Return a dict of arrays by column.")
    batch: dict[str, Any] = {}
    for name, values in result.items():
        if isinstance(values, Ragged | Mapping):
            batch[name] = values if isinstance(values, Ragged) else Struct(checked_batch(values, source))
            continue
        array = stack(values) if isinstance(values, list | tuple) and values else np.asarray(values)
        batch[name] = array.astype(object) if array.dtype.kind in "SU" else array
    lengths = {name: values.shape[0] if values.ndim else None for name, values in batch.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise ValueError(
            f"{source} returned columns with these numbers of rows: {lengths}. "
            "Return arrays that all have the same first dimension."
        )
    return batch


def _edited(batch: Mapping[str, Array], name: str, dtype: Any, shape: tuple[int | None, ...]) -> Array:
    if name not in batch:
        raise ValueError(
            f"edit_fields names {name!r}, but the transformed rows have only {list(batch)}. "
            "Return that column from the transformation, or take it out of edit_fields."
        )
    values = batch[name]
    if values.dtype.kind == "O" or isinstance(values, Struct):
        return values
    found = values.shape[1:]
    if len(found) != len(shape) or any(
        want not in (None, got) for want, got in zip(shape, found, strict=True)
    ):
        raise ValueError(
            f"edit_fields gives column {name!r} the shape {shape}, but the transformed rows have {found}."
        )
    return values.astype(dtype, copy=False) if np.dtype(dtype).kind in "biufc" else values
