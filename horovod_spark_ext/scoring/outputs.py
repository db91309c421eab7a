"""The columns that ``transform`` adds: their Spark types, and how a network's outputs become Arrow arrays.

pyspark.ml is imported where it is used, since it would cost each scoring process seconds.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types

from data_loaders.decode.arrow import Array

_SCALARS: dict[type[types.DataType], str] = {
    types.BooleanType: "bool",
    types.ByteType: "int8",
    types.ShortType: "int16",
    types.IntegerType: "int32",
    types.LongType: "int64",
    types.FloatType: "float32",
    types.DoubleType: "float64",
}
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
    """One output column. ``kind`` is a NumPy type's name, "dense" or "sparse"."""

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

    @property
    def is_rounded(self) -> bool:
        return self.kind == "bool" or self.kind.startswith("int")

    @property
    def spark_type(self) -> types.DataType:
        from pyspark.ml.linalg import VectorUDT

        return next((kind() for kind, name in _SCALARS.items() if name == self.kind), VectorUDT())

    def array(self, values: Array) -> pa.Array:
        rows = values.reshape(len(values), math.prod(values.shape[1:]))
        if self.kind in (_DENSE, _SPARSE):
            return _vectors(rows.astype(np.float64, copy=False), sparse=self.kind == _SPARSE)
        if len(rows) and rows.shape[1] != 1 and not self.keeps_first:
            raise ValueError(
                f"The output column {self.name!r} is a scalar, because the network gave one value a row "
                f"when it was tried, but it now gave {rows.shape[1]}. Its output size must not vary."
            )
        rows = np.abs(rows) if self.ignores_sign else rows
        return _scalars(rows[:, :1].reshape(-1), np.dtype(self.kind), is_logit=self.is_logit)

    def cell(self, value: Array) -> Any:
        """Return one row's value as a Python UDF returns it."""
        from pyspark.ml.linalg import DenseVector, SparseVector

        cell = self.array(value[None])[0].as_py()
        if self.kind == _SPARSE:
            return SparseVector(cell["size"], cell["indices"], cell["values"])
        return DenseVector(cell["values"]) if self.kind == _DENSE else cell


def _scalars(values: Array, dtype: np.dtype[Any], *, is_logit: bool) -> pa.Array:
    if dtype.kind == "f":
        return pa.array(values.astype(dtype, copy=False))
    if is_logit or dtype.kind == "b":
        return pa.array((values > (0 if is_logit else 0.5)).astype(dtype), mask=np.isnan(values))
    if values.dtype.kind == "f":
        values = np.rint(values.astype(np.float64))
    # NaN, or a number out of the type's range, would otherwise turn into some other number.
    fits = (values >= np.iinfo(dtype).min) & (values < float(np.iinfo(dtype).max + 1))
    return pa.array(np.where(fits, values, 0).astype(dtype), mask=~fits)


def _vectors(rows: Array, *, sparse: bool) -> pa.Array:
    count, size = rows.shape
    kind_type, size_type, indices_type, values_type = (each.type for each in VECTOR)
    if sparse:
        row_numbers, positions = np.nonzero(rows)
        offsets = pa.array(np.searchsorted(row_numbers, np.arange(count + 1)), pa.int32())
        sizes, stored = pa.array(np.full(count, size, np.int32)), rows[row_numbers, positions]
        indices = pa.ListArray.from_arrays(offsets, pa.array(positions, pa.int32()), indices_type)
    else:
        offsets = pa.array(np.arange(count + 1) * size, pa.int32())
        sizes, stored, indices = pa.nulls(count, size_type), rows.reshape(-1), pa.nulls(count, indices_type)
    kinds = pa.array(np.full(count, 0 if sparse else 1, np.int8), kind_type)
    values = pa.ListArray.from_arrays(offsets, pa.array(stored), values_type)
    return pa.StructArray.from_arrays([kinds, sizes, indices, values], fields=list(VECTOR))
