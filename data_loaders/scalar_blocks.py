"""Scalar columns of one type as the lines of one array, so that one call serves them all."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.arrow_buffers import Array
from data_loaders.compat import column_lines
from data_loaders.dataset import Dataset
from data_loaders.decoding import non_finite

_FEWEST_COLUMNS = 4


def alike_scalars(dataset: Dataset) -> list[list[str]]:
    """Groups of columns that are stored in the same number type, and delivered in it."""
    groups: dict[np.dtype[Any], list[str]] = defaultdict(list)
    for name, column in dataset.columns.items():
        is_number = column.dtype.kind in "iuf" and not column.shape
        if is_number and column.stored_type == pa.from_numpy_dtype(column.dtype):
            groups[column.dtype].append(name)
    return [names for names in groups.values() if len(names) >= _FEWEST_COLUMNS]


def as_block(chunk: pa.RecordBatch, names: list[str]) -> Array | None:
    """A line for each column. None if they hold a null, NaN or infinity, which are reported by column."""
    block = column_lines(chunk.select(names))
    return None if block is None or any(non_finite(block)) else block
