"""Cuts a task's rows into batches that depend on the rows alone, whoever read them.

Row groups, files and floating-point sums follow the batches, and the order of training follows the row
groups. Spark and pyarrow cut differently and keep different validity bitmaps, so neither their batches nor
`nbytes` may decide anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import as_numpy, list_lengths, null_mask

# This is the default of spark.sql.execution.arrow.maxRecordsPerBatch, so narrow rows need no copy.
BATCH_ROWS = 10_000
# A batch of this size stays in the processor's cache while it is measured, cast and split.
BATCH_BYTES = 4_000_000
_OFFSET_BITS = 32


def even_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in batches of about `BATCH_BYTES`, and of `BATCH_ROWS` rows at most."""
    pending: list[pa.RecordBatch] = []
    filled = 0
    for batch in filter(len, batches):
        # A batch of many scalar columns would otherwise hold too few rows to repay its cost for each column.
        most_bits = 8 * BATCH_BYTES * min(-(-batch.num_columns // 16), 16)
        bits = np.maximum(sum(map(_row_bits, batch.columns)), most_bits // BATCH_ROWS)
        ends = filled + np.cumsum(np.broadcast_to(bits, len(batch)))
        start = 0
        for stop in (np.flatnonzero(np.diff(ends // most_bits, prepend=0)) + 1).tolist():
            yield _joined([*pending, batch.slice(start, stop - start)])
            pending, start = [], stop
        if start < len(batch):
            pending.append(batch.slice(start))
        filled = ends[-1] % most_bits
    if pending:
        yield _joined(pending)


def value_bytes(table: pa.Table) -> int:
    """Return the size of a table's values and offsets in memory."""
    return sum(_column_bits(column) for column in table.columns) // 8


def _column_bits(column: pa.ChunkedArray) -> int:
    if pa.types.is_primitive(column.type) and not pa.types.is_null(column.type):
        return len(column) * int(column.type.bit_width)
    return sum(int(np.broadcast_to(_row_bits(chunk), len(chunk)).sum()) for chunk in column.chunks)


def _row_bits(array: pa.Array) -> Any:
    """Return the size of each row, or one number if the type gives all rows one size."""
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(_row_bits, array.flatten()))
    if pa.types.is_map(kind):
        return _row_bits(array.view(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        lengths, inner = list_lengths(array), _row_bits(array.flatten())
        if isinstance(inner, int):
            return _OFFSET_BITS + lengths * inner
        return _OFFSET_BITS + np.diff(np.append(0, np.cumsum(inner))[np.append(0, np.cumsum(lengths))])
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        lengths = as_numpy(pc.binary_length(array)).astype(np.int64)
        return _OFFSET_BITS + 8 * np.where(null_mask(array), 0, lengths)
    return 0 if pa.types.is_null(kind) else int(kind.bit_width)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    columns = [pa.concat_arrays(parts) for parts in zip(*(batch.columns for batch in batches), strict=True)]
    return pa.RecordBatch.from_arrays(columns, batches[0].schema.names)
