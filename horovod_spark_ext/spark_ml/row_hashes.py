"""Recognises rows again after the user's code has passed them on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np


def row_hashes(columns: Iterable[Any]) -> list[int]:
    """A hash of each row, which is the same for arrays, tensors and lists, and for any type of number."""
    arrays = (each.numpy() if hasattr(each, "numpy") else each for each in columns)
    return [hash(tuple(map(_cell, cells))) for cells in zip(*arrays, strict=True)]


def _cell(cell: Any) -> Any:
    values = np.asarray(cell)
    if values.dtype.kind in "biuf":
        return values.astype(np.float32).tobytes()
    if values.ndim:
        return tuple(map(_cell, cell))
    return cell.encode() if isinstance(cell, str) else bytes(cell)
