"""Columns as tensors of the type that a network or a loss takes. Only rounding may change a value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from data_loaders import Dataset
from horovod_spark_ext.staging import rounding

_FIRST_ROWS = 8


def float_type(module: nn.Module) -> torch.dtype:
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)


def is_integer(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and not (column.is_floating_point() or column.is_complex())


def would_round(column: torch.Tensor, dtype: torch.dtype) -> bool:
    return not torch.equal(column.to(dtype).to(column.dtype), column)


def cast(name: str, column: torch.Tensor, dtype: torch.dtype, *, may_round: bool = True) -> torch.Tensor:
    """``may_round`` is false for integers that lie so close together that rounding would blur them."""
    if column.dtype == dtype:
        return column
    if not dtype.is_floating_point and column.is_floating_point() and would_round(column, dtype):
        raise ValueError(f"Column {name!r} is used as whole numbers, such as classes, but holds fractions.")
    if not may_round and is_integer(column) and would_round(column, dtype):
        raise ValueError(
            f"Column {name!r} holds integers too large for {dtype}, in which the model takes it: rounding "
            "moves them by over a thousandth of their spread. If they are amounts, subtract an offset. If "
            f"they are ids, let the model take them as they are, with column_dtypes={{{name!r}: 'int64'}}."
        )
    return column.to(dtype)


def blurred_by_float32(dataset: Dataset, names: Iterable[str]) -> frozenset[str]:
    """The integer columns whose rounding error would be over a thousandth of their spread."""
    wide = [name for name in names if dataset.columns[name].dtype.kind in "iu"]
    first = dataset.head(_FIRST_ROWS) if wide else {}
    large = [name for name in wide if first[name].dtype.kind != "O" and (abs(first[name]) >= 2**24).any()]
    return frozenset(name for name in large if rounding.first_loss(_ranges(dataset, name)) is not None)


def _ranges(dataset: Dataset, name: str) -> rounding.Ranges | None:
    """Reads the column only until its spread is seen to be large enough."""
    ranges = None
    for group in range(len(dataset.row_group_rows)):
        for chunk in dataset._chunks(group, [name]):
            values = dataset._decoder.decode(name, chunk[name], lenient=True)
            if (
                values.dtype.kind != "O"
                and (ranges := rounding.follow(ranges, pa.array(values.ravel()))) == {}
            ):
                return ranges
    return ranges
