"""Writes sparse vectors out in full, for readers such as Petastorm that know only lists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from horovod_spark_ext.staging.column_spec import ColumnSpec

_MOST_VALUES = 4 << 20


def with_dense_vectors(
    batches: Iterable[pa.RecordBatch], specs: Sequence[ColumnSpec]
) -> Iterator[pa.RecordBatch]:
    """The batches with lists for the vectors of each ``dense`` spec, cut so that they stay small."""
    positions = [position for position, spec in enumerate(specs) if spec.dense]
    for batch in batches:
        sizes = (pc.max(batch.column(position).flatten()[1]).as_py() or 0 for position in positions)
        width = sum(sizes)
        if not width:
            yield batch
            continue
        rows = max(_MOST_VALUES // width, 1)
        for start in range(0, batch.num_rows, rows):
            columns = batch.slice(start, rows).columns
            for position in positions:
                columns[position] = _as_lists(columns[position])
            yield pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _as_lists(vectors: pa.Array) -> pa.Array:
    kinds, sizes, indices, values = vectors.flatten()
    is_sparse = kinds.fill_null(1).to_numpy() == 0
    entries = pc.list_value_length(values).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(np.where(is_sparse, sizes.fill_null(0).to_numpy(), entries))])
    owners = np.repeat(np.arange(len(vectors)), entries)
    places = np.arange(len(owners)) - (np.cumsum(entries) - entries)[owners]
    places[is_sparse[owners]] = indices.filter(pa.array(is_sparse)).flatten().to_numpy()
    if ((places < 0) | (places >= np.diff(offsets)[owners])).any():
        raise ValueError("A sparse vector has an index that is negative, or not below its size.")
    flat = np.zeros(offsets[-1])
    flat[offsets[owners] + places] = values.flatten().to_numpy()
    mask = vectors.is_null() if vectors.null_count else None
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, mask=mask)
