"""What a reader's workers do to a piece of a row group: select rows, decode them and transform them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.arrow_buffers import Array
from data_loaders.petastorm._selection import Selection
from data_loaders.petastorm._values import as_frame, cell_values, column_values
from data_loaders.petastorm.transform import TransformSpec
from data_loaders.petastorm_format import Unischema
from data_loaders.transformation import stack

Item = tuple[Any, ...]


@dataclass(frozen=True)
class Conversion(ABC):
    """Picklable, so that it can run in a process. Each item has a value for each field of `result`."""

    source: Unischema
    result: Unischema
    selection: Selection
    spec: TransformSpec

    def __call__(self, piece: pa.Table) -> tuple[list[Item], int]:
        """The items, and the number of rows that they were made from."""
        kept = self.selection.apply(piece).select(list(self.source.fields))
        return self._items(kept) if kept.num_rows else [], piece.num_rows

    @abstractmethod
    def _items(self, piece: pa.Table) -> list[Item]: ...

    def _check_columns(self, names: Iterable[str]) -> None:
        returned = list(names)
        missing = [name for name in self.result.fields if name not in returned]
        if missing:
            raise ValueError(
                f"The TransformSpec's result lacks {missing}; it has {returned}. Return those columns from "
                "func, or declare that they are gone with removed_fields or selected_fields."
            )
        extra = [name for name in returned if name not in self.result.fields]
        extra = [name for name in extra if name not in self.spec.removed_fields]
        if extra and self.spec.selected_fields is None:
            raise ValueError(
                f"The TransformSpec's func returned the new columns {extra}. Declare each in edit_fields "
                "as (name, numpy_dtype, shape, nullable)."
            )


class ToRows(Conversion):
    def _items(self, piece: pa.Table) -> list[Item]:
        columns = {name: cell_values(field, piece[name]) for name, field in self.source.fields.items()}
        if self.spec.func is None:
            self._check_columns(columns)
            return list(zip(*(columns[name] for name in self.result.fields), strict=True))
        items = []
        checked = set(self.result.fields)
        for cells in zip(*columns.values(), strict=True):
            row = self.spec.func(dict(zip(columns, cells, strict=True)))
            if row is None:
                continue
            if not isinstance(row, Mapping):
                raise _wrong_result(row, "a dict")
            if checked != row.keys():
                self._check_columns(row)
                checked = set(row)
            items.append(tuple(row[name] for name in self.result.fields))
        return items


class ToBatches(Conversion):
    def _items(self, piece: pa.Table) -> list[Item]:
        if self.spec.func is None:
            self._check_columns(piece.schema.names)
            return [tuple(column_values(name, piece[name]) for name in self.result.fields)]
        frame = self.spec.func(as_frame(piece))
        if frame is None:
            return []
        if not hasattr(frame, "columns"):
            raise _wrong_result(frame, "a pandas DataFrame")
        if not len(frame):
            return []
        self._check_columns(frame.columns)
        return [tuple(_from_series(frame[name], kind) for name, kind, *_ in self.result.fields.values())]


def _from_series(series: Any, numpy_dtype: Any) -> Array:
    # Unlike to_numpy(), `values` gives times that have a zone as datetime64.
    values = np.array(series.values)
    if values.dtype.kind != "O":
        return values
    if numpy_dtype is np.datetime64 and all(isinstance(cell, date | None) for cell in values):
        return values.astype("M8")
    stacked = stack(list(values))
    # pandas holds a nested list as arrays of arrays.
    while stacked.dtype.kind == "O" and stacked.ndim > 1 and stacked.size:
        inner = stack(list(stacked.flat))
        if inner.ndim == 1:
            break
        stacked = inner.reshape(*stacked.shape, *inner.shape[1:])
    return stacked


def _wrong_result(result: Any, expected: str) -> ValueError:
    return ValueError(
        f"The TransformSpec's func returned {type(result).__name__}. With this reader it must return "
        f"{expected}, or None to drop the rows."
    )
