"""Explains why a network does not take a batch."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from horovod_spark_ext.training.shapes import batch_shape, describe

_SIGNS = re.compile(r"\b(shapes?|sizes?|dtype|dimensions?|scalar types?|channels|index out of range)\b", re.I)


def is_mismatch(error: Exception) -> bool:
    """Whether torch is complaining of a tensor's shape or type, which it has no exception class for."""
    is_explained = "does not fit" in str(error)
    is_signed = isinstance(error, RuntimeError | ValueError | IndexError) and _SIGNS.search(str(error))
    return bool(is_signed) and not is_explained


def mismatch_error(error: Exception, batch: Mapping[str, Any], columns: Sequence[str]) -> ValueError:
    layer = _failing_layer(error)
    where = "It raised"
    if layer is not None:
        width = getattr(layer, "in_features", None)
        where = f"Its layer {layer!r}{f', which takes {batch_shape([width])},' if width else ''} raised"
    return ValueError(
        f"The model does not fit the columns {describe(batch, columns)}. {where} {type(error).__name__}: "
        f"{str(error).rstrip('.')}. Check the columns and their order, input_shapes and column_dtypes."
    )


def _failing_layer(error: Exception) -> nn.Module | None:
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [caller for caller in callers if isinstance(caller, nn.Module)]
    return modules[-1] if modules and not list(modules[-1].children()) else None
