"""The columns that ``transform`` adds: their Spark types, and how a network's outputs become Arrow arrays.

pyspark.ml is imported where it is used, since it would cost each scoring process seconds.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pyspark.sql import types

from data_loaders import Ragged
from data_loaders.decode.arrow import Array, as_arrow
from data_loaders.decode.columns import cast as cast_column
from data_loaders.decode.columns import list_lengths
from data_loaders.decode.sequences import SequenceForm
from horovod_spark_ext.scoring.layouts import Layout, element_of, mask_of, size_of

_SCALARS: dict[type[types.DataType], str] = {
    types.BooleanType: "bool",
    types.ByteType: "int8",
    types.ShortType: "int16",
    types.IntegerType: "int32",
    types.LongType: "int64",
    types.FloatType: "float32",
    types.DoubleType: "float64",
}
STRING = "string"
_DENSE, _SPARSE = "dense", "sparse"
VECTOR = pa.struct(
    [
        pa.field("type", pa.int8(), nullable=False),
        pa.field("size", pa.int32()),
        pa.field("indices", pa.list_(pa.field("element", pa.int32(), nullable=False))),
        pa.field("values", pa.list_(pa.field("element", pa.float64(), nullable=False))),
    ]
)


@dataclass(frozen=True)
class Output:
    """One output column. ``kind`` is a NumPy type's name, "string", "dense" or "sparse"."""

    name: str
    kind: str
    is_logit: bool = False  # Then it rounds to 1 if it is positive, and else to 0.
    ignores_sign: bool = False  # To `horovod.spark`, whatever did not round to 0 was True.
    keeps_first: bool = False  # Of a Keras network's values for a scalar label, `horovod.spark` kept one.

    @classmethod
    def for_label(cls, name: str, label_type: Any, size: int | None, *, raw: bool) -> Output:
        """``size`` is the output's values a row. If it is unknown, only a vector is sure to lose none."""
        from pyspark.ml.linalg import DenseVector, SparseVector, VectorUDT

        if label_type is SparseVector:
            return cls(name, _SPARSE)
        if size != 1 or label_type in (DenseVector, VectorUDT, types.ArrayType):
            return cls(name, _DENSE)
        return cls(name, "float64" if raw else _SCALARS.get(label_type, "float64"))

    def for_layout(self, layout: Layout) -> Output:
        """Return the column that holds such an output: text or arrays, and for plain numbers this one."""
        element, shape = layout["element"], tuple(layout["shape"])
        if "follows" in layout:
            raise ValueError(
                f"The shape of the output for {self.name!r} changes with the padding of "
                f"{layout['follows']!r}, but it has not just one axis with a value for each item, so a row's "
                "result would depend on its batch. Pool over the items, or return a data_loaders.Ragged."
            )
        is_single = size_of(layout) == 1
        if element == STRING and is_single:
            return Output(self.name, STRING)
        is_scalar = is_single and not (shape and self.kind in (_DENSE, _SPARSE))
        if None in shape or (element != "float64" and not is_scalar):
            return ArrayOutput(self.name, element, shape=shape, items_of=layout.get("items_of"))
        return self

    @property
    def is_rounded(self) -> bool:
        return self.kind == "bool" or self.kind.startswith("int")

    @property
    def spark_type(self) -> types.DataType:
        from pyspark.ml.linalg import VectorUDT

        if self.kind == STRING:
            return types.StringType()
        return next((kind() for kind, name in _SCALARS.items() if name == self.kind), VectorUDT())

    def array(self, values: Array) -> pa.Array:
        if isinstance(values, Ragged) or (
            len(values) and (element_of(values) == STRING) != (self.kind == STRING)
        ):
            raise ValueError(
                f"The network gave {values.dtype} of shape {values.shape} for the output column "
                f"{self.name!r}, which is {self.spark_type.simpleString()}. It gave something else when it "
                "was tried, or could not be tried on the driver. Its kind of output must not vary."
            )
        rows = values.reshape(len(values), math.prod(values.shape[1:]))
        if self.kind in (_DENSE, _SPARSE):
            return _vectors(rows.astype(np.float64, copy=False), sparse=self.kind == _SPARSE)
        if len(rows) and rows.shape[1] != 1 and not self.keeps_first:
            raise ValueError(
                f"The output column {self.name!r} is a scalar, because the network gave one value a row "
                f"when it was tried, but it now gave {rows.shape[1]}. Its output size must not vary."
            )
        if self.kind == STRING:
            return _texts(rows.reshape(-1))
        rows = np.abs(rows) if self.ignores_sign else rows
        return _scalars(rows[:, :1].reshape(-1), np.dtype(self.kind), is_logit=self.is_logit)

    def of_batch(self, values: Any, batch: Mapping[str, Any]) -> pa.Array:
        """Return the column for an output of the network, which got ``batch``."""
        return self.array(values)

    def cell(self, value: Array) -> Any:
        """Return one row's value as a Python UDF returns it."""
        from pyspark.ml.linalg import DenseVector, SparseVector

        cell = self.array(value[None])[0].as_py()
        if self.kind == _SPARSE:
            return SparseVector(cell["size"], cell["indices"], cell["values"])
        return DenseVector(cell["values"]) if self.kind == _DENSE else cell


@dataclass(frozen=True)
class ArrayOutput(Output):
    """A column of Spark arrays, whose elements are of ``kind``."""

    shape: tuple[int | None, ...] = ()  # As in a `Layout`.
    items_of: str | None = None

    @property
    def is_rounded(self) -> bool:
        return False

    @property
    def _item_shape(self) -> tuple[int, ...]:
        """The shape of an element of the outermost array. One value needs no array around it."""
        shape = [each for each in self.shape if each is not None] if None in self.shape else self.shape[1:]
        return () if math.prod(cast(list[int], shape)) == 1 else tuple(cast(list[int], shape))

    @property
    def spark_type(self) -> types.DataType:
        found = super().spark_type
        for _ in range(1 + len(self._item_shape)):
            found = types.ArrayType(found)
        return found

    def of_batch(self, values: Any, batch: Mapping[str, Any]) -> pa.Array:
        if self.items_of is None or isinstance(values, Ragged):
            return self.array(values)
        mask = mask_of(batch, self.items_of)
        # A network that squeezes its output loses the axis of a single item.
        values = values.reshape(len(mask), *(mask.shape[1] if each is None else each for each in self.shape))
        values = np.moveaxis(values, 1 + self.shape.index(None), 1)
        return self.array(Ragged.from_lengths(values[mask], mask.sum(1)))

    def array(self, values: Any) -> pa.Array:
        inner = self._item_shape
        if not isinstance(values, Ragged):
            items = values.size // max(len(values), 1) // math.prod(inner)
            values = Ragged.from_rows(values.reshape(len(values), items, *inner))
        flat = values.values.reshape(-1)
        array = (
            _texts(flat)
            if self.kind == STRING
            else pa.array(cast_column(self.name, flat, np.dtype(self.kind)))
        )
        for length in reversed(inner):
            array = _lists(np.full(len(array) // length, length), array)
        return _lists(values.lengths, array)


def with_cut_items(results: pa.Array, cells: pa.Array, form: SequenceForm) -> pa.Array:
    """Give each result that has a value for each kept item of ``cells`` a null for each truncated one."""
    kept, whole = list_lengths(results), list_lengths(cells)
    cut = np.where(kept == form.limit, np.maximum(whole - kept, 0), 0)
    if not cut.any():
        return results
    sources = np.full((kept + cut).sum(), -1)
    cut_before = np.cumsum(cut) - cut * (not form.keeps_last)
    sources[np.arange(kept.sum()) + np.repeat(cut_before, kept)] = np.arange(kept.sum())
    return _lists(kept + cut, results.flatten().take(pa.array(sources, mask=sources < 0)), results.is_null())


def _lists(lengths: Array, elements: pa.Array, nulls: pa.Array | None = None) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, elements, mask=nulls)


def _texts(values: Array) -> pa.Array:
    """TensorFlow's text is bytes in UTF-8, which Arrow takes too."""
    return pa.array(values.astype(object, copy=False), pa.string())


def _scalars(values: Array, dtype: np.dtype[Any], *, is_logit: bool) -> pa.Array:
    if dtype.kind == "f":
        return as_arrow(values.astype(dtype, copy=False))  # pa.array would import pandas.
    if is_logit or dtype.kind == "b":
        return pa.array((values > (0 if is_logit else 0.5)).astype(dtype), mask=np.isnan(values))
    if values.dtype.kind == "f":
        values = np.rint(values.astype(np.float64))
    # NaN, or a number out of the type's range, would otherwise turn into some other number.
    fits = (values >= np.iinfo(dtype).min) & (values < float(np.iinfo(dtype).max + 1))
    return pa.array(np.where(fits, values, 0).astype(dtype), mask=~fits)


def _vectors(rows: Array, *, sparse: bool) -> pa.Array:
    count, size = rows.shape
    _, size_type, indices_type, values_type = (each.type for each in VECTOR)
    if sparse:
        row_numbers, positions = np.nonzero(rows)
        offsets = pa.array(np.searchsorted(row_numbers, np.arange(count + 1)), pa.int32())
        sizes, stored = pa.array(np.full(count, size, np.int32)), rows[row_numbers, positions]
        indices = pa.ListArray.from_arrays(offsets, pa.array(positions, pa.int32()), indices_type)
    else:
        offsets = as_arrow(np.arange(count + 1) * size).cast(pa.int32())
        sizes, stored, indices = pa.nulls(count, size_type), rows.reshape(-1), pa.nulls(count, indices_type)
    kinds = as_arrow(np.full(count, 0 if sparse else 1, np.int8))
    values = pa.ListArray.from_arrays(offsets, as_arrow(stored), values_type)
    return pa.StructArray.from_arrays([kinds, sizes, indices, values], fields=list(VECTOR))
