"""Brings Spark's Arrow columns to their stored form: counted, cast, filled and padded, a batch at a time."""

# MERGED Writes sparse vectors out in full, for readers such as Petastorm that know only lists.

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from horovod_spark_ext.staging import rounding
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats, FillValue, NonFinite

Mask = npt.NDArray[np.bool_]
Lengths = npt.NDArray[np.int64]

# The `type` field of Spark's vector struct.
_SPARSE, _DENSE = 0, 1


def find_nulls(array: pa.Array) -> tuple[int, Mask | None]:
    """The number of nulls at any depth, and the rows that have one (None if no row does)."""
    count = array.null_count
    rows: Mask | None = _null_mask(array) if count else None
    if _is_list(array):
        inner_count, inner_rows = find_nulls(array.flatten())
        if inner_rows is not None:
            owners = np.repeat(np.arange(len(array)), _lengths(array))
            rows = _null_mask(array).copy()
            rows[owners[inner_rows]] = True
            count += inner_count
    return count, rows


def measure_and_cast(array: pa.Array, spec: ColumnSpec, stats: ColumnStats) -> pa.Array:
    """The column with its stored element type. A vector stays a struct."""
    stats.is_measured = True
    if stats.narrow_ranges != {} and rounding.is_finer_than_float32(array.type):
        stats.narrow_ranges = rounding.follow(stats.narrow_ranges, array)
    if not spec.depth:
        _measure_scalars(array, spec, stats)
    if not spec.is_vector:
        return _measure_level(array, 0, spec, stats)
    sparse, sizes, indices, values = _vector_parts(array)
    present = ~_null_mask(array)
    entries = _lengths(values)
    if present.any():
        lengths = np.where(sparse, sizes, entries)[present]
        stats.see_lengths(0, int(lengths.min()), int(lengths.max()))
        stats.most_entries = max(stats.most_entries, int(entries.max()))
    stats.sparse_rows += int(sparse.sum())
    stats.dense_rows += int((present & ~sparse).sum())
    values = _with_elements(values, _cast(values.flatten(), spec.element, stats))
    return _vectors(sparse, sizes, indices, values, absent=~present)


def complete(array: pa.Array, spec: ColumnSpec, seen: ColumnStats) -> tuple[pa.Array, bool]:
    """Fills and pads, and stores vectors as structs if `seen` has a sparse row. Safe to repeat.

    A null or padded list takes its length from other rows. While `seen` lacks that length, the column is
    returned unfilled, with False. Where the other rows disagree, a null list becomes empty, as in the reader.
    """
    ranges = seen.stored_lengths(spec)
    lengths = [
        longest if spec.pad_to or all(low == high for low, high in ranges[level:]) else 0
        for level, (_, longest) in enumerate(ranges)
    ]
    if spec.is_vector:
        return _complete_vectors(array, spec, lengths, seen.sparse_rows > 0)
    if spec.fill is None and spec.pad_to is None:
        return array, True
    if len(lengths) < spec.depth:
        return array, False
    if spec.fill is not None:
        array = _fill(array, lengths, spec.fill)
    if spec.pad_to is not None:
        array = _pad(array, np.full(len(array), spec.pad_to), lengths[1:], spec)
    return array, True


def _complete_vectors(
    array: pa.Array, spec: ColumnSpec, lengths: Sequence[int], as_struct: bool
) -> tuple[pa.Array, bool]:
    sparse, sizes, indices, values = _vector_parts(array)
    absent = _null_mask(array)
    done = bool(lengths) or not absent.any()
    if done and absent.any():
        # A million zeros need not be written out.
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
    """Which rows are sparse, their sizes and indices, and every row's values. A list is all dense."""
    rows = len(array)
    if _is_list(array):
        return np.zeros(rows, bool), np.zeros(rows, np.int64), pa.nulls(rows, pa.list_(pa.int32())), array
    kinds, sizes, indices, values = array.flatten()
    sparse = kinds.fill_null(_DENSE).to_numpy() == _SPARSE
    return sparse, sizes.fill_null(0).to_numpy().astype(np.int64), indices, values


def _vectors(sparse: Mask, sizes: Lengths, indices: pa.Array, values: pa.Array, absent: Mask) -> pa.Array:
    fields = {
        "type": pa.array(np.where(sparse, _SPARSE, _DENSE).astype(np.int8)),
        "size": pa.array(sizes.astype(np.int32), mask=~sparse),
        "indices": _lists(_lengths(indices), indices.flatten(), ~sparse),
        "values": values,
    }
    mask = pa.array(absent) if absent.any() else None
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=mask)


def _measure_scalars(array: pa.Array, spec: ColumnSpec, stats: ColumnStats) -> None:
    """Any of them may be a later fit's sample weight, or be read as float32."""
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.float64(), safe=False)
    elif not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return
    values = array.drop_null().to_numpy()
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
    if cast is not elements and not (source_is_float and target_is_float) and _is_number(target):
        # Widened, because a wrapped sign survives the way there and back.
        wide = pa.float64() if source_is_float else pa.int64()
        same = pc.equal(cast.cast(wide, safe=False), elements.cast(wide, safe=False))
        stats.changed_by_cast += same.false_count
    if target_is_float:
        found = NonFinite.of(cast.drop_null().to_numpy())
        stats.nans += found.nans
        stats.infinities += found.infinities
    return cast


def _fill(array: pa.Array, lengths: Sequence[int], value: FillValue) -> pa.Array:
    if not _is_list(array):
        return array.fill_null(_scalar(value, array.type)) if array.null_count else array
    wanted = np.where(_null_mask(array), lengths[0], _lengths(array))
    return _lists(wanted, _fill(_spread(array, wanted), lengths[1:], value), None)


def _pad(array: pa.Array, at_least: Lengths, inner_lengths: Sequence[int], spec: ColumnSpec) -> pa.Array:
    wanted = np.maximum(_lengths(array), at_least)
    is_text = pa.types.is_string(spec.element) or pa.types.is_binary(spec.element)
    return _lists(wanted, _fill(_spread(array, wanted), inner_lengths, "" if is_text else 0), None)


def _spread(array: pa.Array, wanted: Lengths) -> pa.Array:
    """The lists' elements, each list followed by nulls up to its wanted length."""
    lengths, elements = _lengths(array), array.flatten()
    if np.array_equal(lengths, wanted):
        return elements
    extra = wanted - lengths
    kept = np.arange(len(elements))
    sources = np.full(wanted.sum(), -1)
    sources[kept + np.repeat(np.cumsum(extra) - extra, lengths)] = kept
    return elements.take(pa.array(sources, mask=sources < 0))


def _scalar(value: FillValue, data_type: pa.DataType) -> pa.Scalar:
    return pa.scalar(value).cast(data_type) if pa.types.is_boolean(data_type) else pa.scalar(value, data_type)


def _with_elements(array: pa.Array, elements: pa.Array) -> pa.Array:
    return _lists(_lengths(array), elements, _null_mask(array))


def _lists(lengths: Lengths, elements: pa.Array, absent: Mask | None) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    mask = pa.array(absent) if absent is not None and absent.any() else None
    return pa.ListArray.from_arrays(offsets, elements, mask=mask)


def _lengths(array: pa.Array) -> Lengths:
    return np.asarray(pc.list_value_length(array).fill_null(0).to_numpy(), np.int64)


def _null_mask(array: pa.Array) -> Mask:
    if not array.null_count:
        return np.zeros(len(array), bool)
    return np.asarray(array.is_null().to_numpy(zero_copy_only=False))


def _is_list(array: pa.Array) -> bool:
    return bool(pa.types.is_list(array.type) or pa.types.is_large_list(array.type))


def _is_number(data_type: pa.DataType) -> bool:
    return any(test(data_type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))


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
