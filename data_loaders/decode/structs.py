"""A column of structs or maps in a batch: a dict with an array for each field."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_loaders.stored_paths import public


@public("data_loaders")
class Struct(dict[str, Any]):
    """A column of structs or maps: a dict with an array, a `Ragged` or a `Struct` for each field.

    `len` counts the fields, as for any dict, and `shape` the rows. A slice or an array of numbers picks rows.

    A map has the fields `key` and `value`. An array inside is always a `Ragged`, and a vector is dense.
    Fields keep their stored types, dates and times become integers, and NaN is neither counted nor replaced.
    To give one field a type or a null policy, read it by its dotted name. In a fit, a struct that the
    transformations hand on becomes a column for each field, named with dots.
    """

    dtype = np.dtype(np.void)
    ndim = 1

    @property
    def shape(self) -> tuple[int]:
        return (length_of(next(iter(self.values()), ())),)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.values())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice | np.ndarray):
            return self.map_fields(lambda values: values[key])
        return super().__getitem__(key)

    def copy(self) -> "Struct":
        """Copy the arrays too, as the `copy` of any other column does."""
        return self.map_fields(lambda values: values.copy())

    def map_fields(self, change: Callable[[Any], Any]) -> "Struct":
        """Apply a function to each field."""
        return Struct({name: change(values) for name, values in self.items()})


class StructRow(dict[str, Any]):
    """One row of `column`. It remembers that, so that rows which a function hands on are joined as before."""

    column: Struct


def length_of(values: Any) -> int:
    """A column's number of rows."""
    return values.shape[0] if isinstance(values, Struct) else len(values)


def cells_of(values: Any) -> Iterator[Any]:
    """A column's value in each row."""
    if not isinstance(values, Struct):
        yield from values
        return
    for cells in zip(*map(cells_of, values.values()), strict=True):
        row = StructRow(zip(values, cells, strict=True))
        row.column = values
        yield row


def flattened(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each struct with its fields, under dotted names. A column that has such a name wins."""
    columns: dict[str, Any] = {}
    for name, values in batch.items():
        if isinstance(values, Struct):
            columns = {f"{name}.{field}": each for field, each in flattened(values).items()} | columns
        else:
            columns[name] = values
    return columns


class StructError(ValueError):
    """A struct or a map would reach a network."""


def struct_error(name: str, kind: object = "struct or map") -> StructError:
    return StructError(
        f"Column {name!r} has type {kind}, which cannot become a tensor. Name a struct's fields with a dot, "
        f"as in '{name}.<field>'. Or read the column with source_cols, and make arrays of it in a "
        "transformation, which gets it as a dict of arrays."
    )


@dataclass(frozen=True)
class FlattenStructs:
    """The step that leaves a fit only arrays. None of `refused`, which the network takes, may be a struct."""

    refused: Sequence[str]

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        for name in self.refused:
            if isinstance(batch.get(name), Struct):
                raise struct_error(name)
        return flattened(batch)
