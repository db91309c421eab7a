"""NumPy columns as torch tensors."""

import contextlib
from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from data_loaders.decode.ragged import Ragged, is_mask
from data_loaders.decode.structs import Struct

_NATIVE = frozenset(np.dtype(code) for code in ("u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"))
# torch can store the wider unsigned types, but has almost no operations for them.
_WIDENED = {"bool": "uint8", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_FORM = attrgetter("__class__", "dtype", "flags.carray")
_READY = frozenset((np.ndarray, dtype, True) for dtype in _NATIVE)


def to_tensors(columns: Mapping[str, Any]) -> dict[str, Any]:
    """`to_tensor` of each column. The usual batch takes no Python step for each."""
    with contextlib.suppress(AttributeError, ValueError):
        if _READY.issuperset(map(_FORM, columns.values())):
            return dict(zip(columns, map(torch.from_numpy, columns.values()), strict=True))
    return {name: to_tensor(name, column) for name, column in columns.items()}


def to_tensor(name: str, column: Any) -> Any:
    """A tensor, on the column's own memory where torch allows that.

    Text, bytes and whatever else no tensor can hold come back as a list with one item for each row.
    """
    if type(column) is not np.ndarray or column.dtype not in _NATIVE:
        if isinstance(column, torch.Tensor):
            return column
        if isinstance(column, Struct):
            return {field: to_tensor(f"{name}.{field}", values) for field, values in column.items()}
        if isinstance(column, Ragged) and column.dtype != np.dtype(object):
            return column.map_arrays(partial(to_tensor, name))
        try:
            column = np.asarray(column)
        except (ValueError, TypeError):
            # A loader has made these rows a list already. They differ in shape, or are on a GPU.
            if not isinstance(column, list | tuple):
                raise
            return [to_tensor(name, row) for row in column]
        if column.dtype.kind in "OSU":
            cells = column.tolist()
            return [to_tensor(name, cell) if isinstance(cell, np.ndarray) else cell for cell in cells]
        column = column if is_mask(column) else torch_compatible(name, column)
    try:
        return torch.from_numpy(column if column.flags.carray else column.copy())
    except ValueError:  # A reversed axis of length 1 counts as contiguous.
        return torch.from_numpy(column.copy())


def torch_compatible(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """The same numbers, in a type that torch can compute with."""
    dtype = array.dtype
    if dtype.kind in "Mm":
        unit = "D" if np.datetime_data(dtype)[0] == "D" else "us"
        return array.astype(f"{dtype.kind}8[{unit}]").astype(np.int64)
    if dtype.name == "uint64" and array.size and int(array.max()) >= 2**63:
        raise ValueError(
            f"Column {name!r} holds the uint64 value {array.max()}, and torch computes with int64 at most. "
            "Map such values to smaller ones in a transformation."
        )
    return array.astype(_WIDENED.get(dtype.name, dtype.name), copy=False)
