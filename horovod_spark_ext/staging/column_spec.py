"""How one column is stored, and what was seen in it. Both travel between the driver and its tasks."""

from __future__ import annotations

import decimal
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from horovod_spark_ext.staging import rounding

FillValue = str | float | int | bool | decimal.Decimal


class NonFinite(NamedTuple):
    """How many of a column's values are NaN, and how many infinite."""

    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, values: rounding.Array) -> NonFinite:
        if np.isfinite(values).all():
            return cls()
        return cls(int(np.isnan(values).sum()), int(np.isinf(values).sum()))


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    element: pa.DataType
    depth: int  # List levels around each element; 1 for a vector.
    is_vector: bool = False
    pad_to: int | None = None
    fill: FillValue | None = None  # What replaces a null element, if the policy is to fill.
    keeps_nulls: bool = False
    dense: bool = False  # Whether a sparse vector is written out in full.
    # It changes nothing that is stored, so it stays out of the repr, which is part of the cache's key.
    is_float32_asked_for: bool = field(default=False, repr=False)

    @property
    def refuses_nulls(self) -> bool:
        return self.fill is None and not self.keeps_nulls

    def stored_type(self, sparse: bool) -> pa.DataType:
        stored = self.element
        for _ in range(self.depth):
            stored = pa.list_(stored)
        if not sparse:
            return stored
        fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": stored}
        return pa.struct(fields)


@dataclass
class ColumnStats:
    """`nulls` counts all rows; the rest count the rows that were kept, before filling and padding."""

    lengths: list[list[int]] = field(default_factory=list)  # [shortest, longest] for each list level.
    nulls: int = 0
    nans: int = 0
    infinities: int = 0
    changed_by_cast: int = 0
    sparse_rows: int = 0
    dense_rows: int = 0
    most_entries: int = 0
    is_measured: bool = False  # Whether the fields below were counted. Format version 1 lacks them.
    negatives: int = 0  # Counted in scalar columns only, as is the next.
    beyond_float32: int = 0  # Doubles that would be infinite as float32.
    narrow_ranges: rounding.Ranges | None = None

    def see_lengths(self, level: int, shortest: int, longest: int) -> None:
        if level == len(self.lengths):
            self.lengths.append([shortest, longest])
        else:
            self.lengths[level] = [
                min(shortest, self.lengths[level][0]),
                max(longest, self.lengths[level][1]),
            ]

    def add(self, other: ColumnStats) -> None:
        for level, (shortest, longest) in enumerate(other.lengths):
            self.see_lengths(level, shortest, longest)
        self.nulls += other.nulls
        self.nans += other.nans
        self.infinities += other.infinities
        self.changed_by_cast += other.changed_by_cast
        self.sparse_rows += other.sparse_rows
        self.dense_rows += other.dense_rows
        self.most_entries = max(self.most_entries, other.most_entries)
        self.is_measured |= other.is_measured
        self.negatives += other.negatives
        self.beyond_float32 += other.beyond_float32
        self.narrow_ranges = rounding.merged(self.narrow_ranges, other.narrow_ranges)

    def stored_lengths(self, spec: ColumnSpec) -> list[list[int]]:
        """`lengths` as they are once padded."""
        if spec.pad_to is None:
            return self.lengths
        return [[spec.pad_to, spec.pad_to], *self.lengths[1:]]
