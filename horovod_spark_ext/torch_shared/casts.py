"""Columns as tensors of the type that a network or a loss takes. No value changes unannounced."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn


def float_type(module: nn.Module) -> torch.dtype:
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)


def is_integer(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and not (column.is_floating_point() or column.is_complex())


def would_round(column: torch.Tensor, dtype: torch.dtype) -> bool:
    return not torch.equal(column.to(dtype).to(column.dtype), column)


def cast(name: str, column: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if column.dtype == dtype:
        return column
    if not dtype.is_floating_point and column.is_floating_point() and would_round(column, dtype):
        raise ValueError(f"Column {name!r} is used as whole numbers, such as classes, but holds fractions.")
    if dtype.is_floating_point and column.dtype in (torch.int32, torch.int64) and would_round(column, dtype):
        warnings.warn(
            f"Column {name!r} holds integers too large for {dtype}, in which the model takes it, so they are "
            f"rounded. If they are ids, pass column_dtypes={{{name!r}: 'int64'}}; if amounts, scale them.",
            stacklevel=1,
        )
    return column.to(dtype)
