"""Brings Spark's Arrow columns to their stored form: measured, cast, filled and padded, a batch at a time.

The readers in `data_loaders.decode` follow the same rules and share the code that finds nulls and lengths.
They raise at the first fault and give NumPy, whereas staging counts faults for the driver and writes Arrow.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import (
    as_arrow,
    as_numpy,
    is_list,
    is_nested,
    is_number,
    natural_dtype,
    null_mask,
    one_chunk,
)
from data_loaders.decode.columns import blank, is_sparse, list_lengths, vector_sizes
from data_loaders.decode.nested import fill_fields, recast
from data_loaders.decode.nulls import filled
from data_loaders.parquet.dataset import non_finite
from horovod_spark_ext.staging import rounding
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats, FillValue

Mask = npt.NDArray[np.bool_]
Lengths = npt.NDArray[np.int64]

# The `type` field of Spark's vector struct.
_SPARSE, _DENSE = 0, 1
# The most values that sparse vectors are expanded to at once.
_MOST_VALUES = 4 << 20


def with_filled_fields(array: pa.Array, spec: ColumnSpec) -> pa.Array:
    """Fill a column of structs or maps. A field that cannot hold the value keeps its nulls, to be counted."""

    def fill(values: pa.Array) -> pa.Array:
        try:
            return filled(spec.name, values, spec.fill, np.dtype(natural_dtype(values.type)))
        except ValueError:
            return values

    return fill_fields(array, fill) if spec.fill is not None and is_nested(spec.element) else array


def measure_and_cast(array: pa.Array, spec: ColumnSpec, stats: ColumnStats) -> pa.Array:
    """Add the column's rows to `stats`, and return it with its stored element type."""
    if is_nested(spec.element):
        return recast(array, spec.element)
    stats.is_measured = True
    if stats.narrow_ranges != {} and rounding.is_finer_than_float32(array.type):
        stats.narrow_ranges = rounding.follow(stats.narrow_ranges, array)
    if not spec.depth:
        _measure_scalars(array, spec, stats)
    if not spec.is_vector:
        return _measure_level(array, 0, spec, stats)
    sparse, sizes, indices, values = _vector_parts(array)
    present = ~null_mask(array)
    entries = list_lengths(values)
    if present.any():
        lengths = np.where(sparse, sizes, entries)[present]
        stats.see_lengths(0, int(lengths.min()), int(lengths.max()))
        stats.most_entries = max(stats.most_entries, int(entries.max()))
    stats.sparse_rows += int(sparse.sum())
    stats.dense_rows += int((present & ~sparse).sum())
    values = _with_elements(values, _cast(values.flatten(), spec.element, stats))
    if not sparse.any() and not values.null_count:
        return values
    return _vectors(sparse, sizes, indices, values, absent=~present)


def complete(array: pa.Array, spec: ColumnSpec, seen: ColumnStats) -> tuple[pa.Array, bool]:
    """Fill and pad a column. It is safe to do so twice.

    A null or padded list takes its length from other rows. Where those disagree, a null list becomes empty,
    as in the reader.

    Args:
        array: The result of `measure_and_cast`.
        spec: How the column is stored.
        seen: What is known of other rows. Vectors are stored as structs if any of those was sparse.

    Returns:
        The column, and whether it is complete. It is left unfilled while `seen` lacks a length that it needs.
    """
    if spec.is_hashed:
        return array, True
    ranges = seen.stored_lengths(spec)
    lengths = [
        longest if spec.pad_to or all(low == high for low, high in ranges[level:]) else 0
        for level, (_, longest) in enumerate(ranges)
    ]
    lengths = [0, *lengths[1:]] if spec.is_uneven else lengths
    if spec.is_vector:
        return _complete_vectors(array, spec, lengths, seen.sparse_rows > 0)
    if (spec.fill is None and spec.pad_to is None) or is_nested(spec.element):
        return array, True
    if len(lengths) < spec.depth:
        return array, False
    if spec.fill is not None:
        array = _fill(array, lengths, spec.fill)
    if spec.pad_to is not None:
        array = _pad(array, np.full(len(array), spec.pad_to), lengths[1:], spec)
    return array, True


def chosen_rows(table: pa.Table, mask: Mask) -> pa.Table:
    """Filter a table of one batch. Arrow copies a list's values one by one, and NumPy a row at a time."""
    columns, arrow_mask = [], as_arrow(mask)
    for array in map(one_chunk, table.columns):
        if is_list(array.type) and is_number(array.type.value_type) and len(array) and not array.null_count:
            lengths, values = list_lengths(array), array.flatten()
            if not values.null_count and (lengths == lengths[0]).all():
                rows = as_numpy(values).reshape(len(array), lengths[0])[mask]
                columns.append(_lists(lengths[mask], as_arrow(rows.ravel()), None))
                continue
        columns.append(array.filter(arrow_mask))
    return pa.Table.from_arrays(columns, schema=table.schema)


def with_dense_vectors(
    batches: Iterable[pa.RecordBatch], specs: Sequence[ColumnSpec]
) -> Iterator[pa.RecordBatch]:
    """Turn the vectors of each `dense` spec into plain lists, cutting the batches so that they stay small."""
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
    sizes = vector_sizes(vectors)
    owners, places, values = rounding.vector_entries(vectors)
    if ((places < 0) | (places >= sizes[owners])).any():
        raise ValueError("A sparse vector has an index that is negative, or not below its size.")
    flat = np.zeros(sizes.sum())
    flat[(np.cumsum(sizes) - sizes)[owners] + places] = values.to_numpy()
    return _lists(sizes, pa.array(flat), null_mask(vectors))


def _complete_vectors(
    array: pa.Array, spec: ColumnSpec, lengths: Sequence[int], as_struct: bool
) -> tuple[pa.Array, bool]:
    sparse, sizes, indices, values = _vector_parts(array)
    absent = null_mask(array)
    done = bool(lengths) or not absent.any()
    if done and absent.any():
        # A vector of zeros is stored as an empty sparse one, since its size may be in the millions.
        stays_empty = as_struct and not spec.fill
        values = _fill(values, [0 if stays_empty else lengths[0]], spec.fill or 0)
        sparse = sparse | (absent & stays_empty)
        sizes = np.where(absent, lengths[0], sizes)
        absent = np.zeros_like(absent)
    if spec.pad_to is not None:
        values = _pad(values, np.where(sparse, 0, spec.pad_to), [], spec)
        sizes = np.full(len(array), spec.pad_to)
    return _vectors(sparse, sizes, indices, values, absent) if as_struct else values, done


def _vector_parts(array: pa.Array) -> tuple[Mask, Lengths, pa.Array, pa.Array]:
    """Return which rows are sparse, and every row's size, indices and values. A list counts as dense."""
    rows = len(array)
    if is_list(array.type):
        return np.zeros(rows, bool), np.zeros(rows, np.int64), pa.nulls(rows, pa.list_(pa.int32())), array
    kinds, sizes, indices, values = array.flatten()
    return is_sparse(kinds), np.where(null_mask(sizes), 0, as_numpy(sizes)).astype(np.int64), indices, values


def _vectors(sparse: Mask, sizes: Lengths, indices: pa.Array, values: pa.Array, absent: Mask) -> pa.Array:
    fields = {
        "type": pa.array(np.where(sparse, _SPARSE, _DENSE).astype(np.int8)),
        "size": pa.array(sizes.astype(np.int32), mask=~sparse),
        "indices": _lists(list_lengths(indices), indices.flatten(), ~sparse),
        "values": values,
    }
    mask = pa.array(absent) if absent.any() else None
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=mask)


def _measure_scalars(array: pa.Array, spec: ColumnSpec, stats: ColumnStats) -> None:
    """Count what matters if a later fit uses this column as its sample weight, or reads it as float32."""
    if not (is_number(array.type) or pa.types.is_decimal(array.type)):
        return
    values = rounding.doubles(array)
    stats.negatives += int(np.count_nonzero(values < 0))
    if spec.element == pa.float64():
        sizes = np.abs(values)
        stats.beyond_float32 += int(np.count_nonzero(np.isfinite(sizes[sizes > np.finfo(np.float32).max])))


def _measure_level(array: pa.Array, level: int, spec: ColumnSpec, stats: ColumnStats) -> pa.Array:
    if level == spec.depth:
        return _cast(array, spec.element, stats)
    if array.null_count < len(array):
        extremes = pc.min_max(pc.list_value_length(array)).as_py()
        stats.see_lengths(level, extremes["min"], extremes["max"])
    return _with_elements(array, _measure_level(array.flatten(), level + 1, spec, stats))


def _cast(elements: pa.Array, target: pa.DataType, stats: ColumnStats) -> pa.Array:
    cast = elements if elements.type == target else elements.cast(target, safe=False)
    source_is_float, target_is_float = pa.types.is_floating(elements.type), pa.types.is_floating(target)
    if cast is not elements and is_number(target) and not (source_is_float and target_is_float):
        # Both are compared in a wide type, because a sign that wrapped around would survive a cast back.
        wide = pa.float64() if source_is_float else pa.int64()
        same = pc.equal(cast.cast(wide, safe=False), elements.cast(wide, safe=False))
        stats.changed_by_cast += same.false_count
    if target_is_float:
        nans, infinities = non_finite(as_numpy(cast.drop_null()))
        stats.nans += nans
        stats.infinities += infinities
    return cast


def _fill(array: pa.Array, lengths: Sequence[int], value: FillValue | bytes) -> pa.Array:
    if not is_list(array.type):
        if not array.null_count:
            return array
        is_boolean = pa.types.is_boolean(array.type)
        return array.fill_null(pa.scalar(bool(value) if is_boolean else value, array.type))
    wanted = np.where(null_mask(array), lengths[0], list_lengths(array))
    return _lists(wanted, _fill(_spread(array, wanted), lengths[1:], value), None)


def _pad(array: pa.Array, at_least: Lengths, inner_lengths: Sequence[int], spec: ColumnSpec) -> pa.Array:
    wanted = np.maximum(list_lengths(array), at_least)
    return _lists(wanted, _fill(_spread(array, wanted), inner_lengths, blank(spec.element)), None)


def _spread(array: pa.Array, wanted: Lengths) -> pa.Array:
    """Return the lists' elements, each list followed by nulls up to its wanted length."""
    lengths, elements = list_lengths(array), array.flatten()
    if np.array_equal(lengths, wanted):
        return elements
    extra = wanted - lengths
    kept = np.arange(len(elements))
    sources = np.full(wanted.sum(), -1)
    sources[kept + np.repeat(np.cumsum(extra) - extra, lengths)] = kept
    return elements.take(pa.array(sources, mask=sources < 0))


def _with_elements(array: pa.Array, elements: pa.Array) -> pa.Array:
    return _lists(list_lengths(array), elements, null_mask(array))


def _lists(lengths: Lengths, elements: pa.Array, absent: Mask | None) -> pa.Array:
    offsets = as_arrow(np.concatenate([[0], np.cumsum(lengths)])).cast(pa.int32())
    mask = as_arrow(absent) if absent is not None and absent.any() else None
    return pa.ListArray.from_arrays(offsets, elements, mask=mask)
