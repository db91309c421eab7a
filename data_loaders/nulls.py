"""Finding nulls at any depth of a column."""

import numpy as np
import pyarrow as pa

from data_loaders.arrow_buffers import Array, as_numpy, null_mask
from data_loaders.column_types import is_list, is_vector, storage_array


def list_lengths(lists: pa.Array) -> Array:
    """The length of each list. A null list has none, as in `lists.flatten()`."""
    if pa.types.is_fixed_size_list(lists.type):
        lengths = np.full(len(lists), lists.type.list_size, np.int64)
    elif len(lists):
        lengths = np.diff(as_numpy(lists.offsets)).astype(np.int64)
    else:
        lengths = np.zeros(0, np.int64)
    if lists.null_count:
        lengths[null_mask(lists)] = 0
    return lengths


def count_nulls(array: pa.Array) -> int:
    """Null rows plus nulls inside rows."""
    array = storage_array(array)
    if is_vector(array.type):
        # The other fields are null in every dense vector.
        return count_nulls(array.flatten()[-1])
    return int(array.null_count) + (count_nulls(array.flatten()) if is_list(array.type) else 0)


def rows_with_nulls(array: pa.Array) -> Array:
    array = storage_array(array)
    if is_vector(array.type):
        return rows_with_nulls(array.flatten()[-1])
    rows = null_mask(array)
    if is_list(array.type) and count_nulls(inner := array.flatten()):
        owners = np.repeat(np.arange(len(array)), list_lengths(array))
        rows[owners[rows_with_nulls(inner)]] = True
    return rows


def null_error(name: str, count: int, rows: int, *, exact: bool = True, can_drop: bool = True) -> ValueError:
    policy = 'on_null="drop" or a fill value' if can_drop else "a fill value as on_null"
    return ValueError(
        f"Column {name!r} has {'' if exact else 'at least '}{count:,} null value{'s' * (count != 1)} in "
        f"{rows:,} rows, and a tensor cannot hold nulls. Fill them (df.fillna) or pass {policy}."
    )
