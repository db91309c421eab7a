"""Checks the values that a fit is about to read: lengths, units, sample weights, rounding, NaN, infinity.

Staging has counted every row. Other Parquet is sampled, and read whole only to prove a fault.
"""

from __future__ import annotations

import logging
import math
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from data_loaders import Column, Dataset
from data_loaders.decode.arrow import Array, element_type, is_list, is_nested, is_vector, storage_array
from data_loaders.decode.columns import count_nulls, matching_names
from data_loaders.decode.nested import nested_unit
from data_loaders.decode.nulls import KEEP
from data_loaders.parquet.dataset import non_finite, read_chunks
from data_loaders.parquet.row_groups import Footers
from data_loaders.petastorm_format.schema import decode_cells
from data_loaders.user_warnings import warn
from horovod_spark_ext.staging import rounding
from horovod_spark_ext.staging.cache.catalog import Manifest
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats, DataRequest, NonFinite, PreparedData

logger = logging.getLogger(__name__)

# The row groups in a sample. A remote one costs a round trip or two.
_LOCAL_GROUPS, _REMOTE_GROUPS = 256, 16
_SAMPLE_BYTES = 64 << 20

Staged = dict[str, tuple[ColumnSpec, ColumnStats]]


def checked(
    data: PreparedData, request: DataRequest, specs: Sequence[ColumnSpec], stats: Mapping[str, ColumnStats]
) -> PreparedData:
    """Check the values, and return `data` with its `non_finite` set if staging has counted them.

    Args:
        data: The opened datasets.
        request: What they were opened for.
        specs, stats: Those of the staged dataset that holds the training rows. Empty if none does.

    Raises:
        ValueError: The sample weights are unusable, or float32 would blur a column.
    """
    by_name, staged = {spec.name: spec for spec in specs}, {}
    if specs:
        for name in data.train.columns:
            stored = matching_names(name, list(by_name))[0]
            staged[name] = by_name[stored], stats[stored]
    is_val_staged = posixpath.dirname(data.val_url or data.train_url) == posixpath.dirname(data.train_url)
    # A transformation or a data module may make other weights, which the workers then check.
    if request.sample_weight_col is not None and not request.allow_ragged:
        _check_weights(data, request, request.sample_weight_col, staged, is_val_staged)
    # The rows to evaluate may well be a narrow slice of a column that trained soundly.
    if not request.for_evaluation:
        _check_rounding(data.train, request, staged)
    if not staged or not is_val_staged:
        return data
    plain = {name for name in staged if request.options.null_policy(name) != KEEP}
    counts = {name: _staged_counts(data.train, name, *pair) for name, pair in staged.items() if name in plain}
    return replace(data, non_finite={name: each for name, each in counts.items() if any(each)})


def check_lengths(
    specs: Iterable[ColumnSpec], columns: Mapping[str, ColumnStats], request: DataRequest
) -> None:
    """Raise `ValueError` if a column's arrays differ in length and the request cannot take that."""
    if request.allow_ragged and not (request.compress_sparse or request.for_petastorm):
        return
    for spec in specs:
        for level, (shortest, longest) in enumerate(columns[spec.name].stored_lengths(spec)):
            if shortest != longest and (level or not spec.is_uneven):
                kind = "vectors" if spec.is_vector else "inner arrays" if level else "arrays"
                fix = "Give them one length" if level else f"Pass pad_to={{{spec.name!r}: {longest}}}"
                if not request.for_petastorm:
                    fix += "" if level else " or 'longest', name it in ragged_cols"
                    fix += ", or even them out in a transformation function"
                raise ValueError(
                    f"Column {spec.name!r} has {kind} of length {shortest} and of length {longest}, and a "
                    f"tensor needs one length. {fix}."
                )


def report_values(manifest: Manifest, request: DataRequest) -> None:
    """Warn of dropped rows, NaN and infinity, which may be a mistake. Cache hits warn too."""
    if manifest.dropped_rows:
        total = manifest.dropped_rows + manifest.rows("train") + manifest.rows("val")
        logger.warning('on_null="drop" left out %s of %s rows.', f"{manifest.dropped_rows:,}", f"{total:,}")
    found = [
        f"Column {name!r} has {counted(stats.nans, 'NaN value')} and "
        f"{counted(stats.infinities, 'infinite value')}."
        for name, stats in manifest.columns.items()
        if (stats.nans or stats.infinities) and name not in request.options.undecoded
    ]
    if found:
        warn(
            f"{' '.join(found)} They reach the model as they are and can make the loss NaN. Replace them "
            "(df.fillna, df.replace) or filter those rows out. A value too large for float32 counts as "
            "infinite.",
            RuntimeWarning,
        )


def like_training(train: Dataset, val: Dataset, request: DataRequest) -> Dataset:
    """Convert `val`'s dates and timestamps to `train`'s where that is exact, and refuse other differences."""
    for name, column in train.columns.items():
        other = val.columns[name]
        if (units := (_unit(column), _unit(other)))[0] != units[1]:
            is_convertible = set(units) == {"date", "timestamp"} and not request.reads_folders
            if not is_convertible or not _holds_dates(train if units[0] == "timestamp" else val, name):
                reason = ", and not every timestamp is a midnight in UTC" if is_convertible else ""
                raise ValueError(
                    f"Column {name!r} is {column.stored_type} in the training data and {other.stored_type} "
                    f"in the validation data{reason}. Write both with one type."
                )
            val = _read_as(val, name, column.stored_type)
        shapes = column.shape, other.shape
        known = [(a, b) for a, b in zip(*shapes, strict=False) if None not in (a, b)]
        # A transformation may even out lengths, but a length of 1 would be broadcast without an error.
        differs = any(a != b and (b == 1 or not request.allow_ragged) for a, b in known)
        if len(shapes[0]) != len(shapes[1]) or differs:
            raise ValueError(
                f"Column {name!r} has the shape {shapes[0]} in the training data and {shapes[1]} in the "
                "validation data. Write both with one shape, or pass pad_to."
            )
    return val


def scan_non_finite(data: PreparedData, most_bytes: float = math.inf) -> dict[str, NonFinite]:
    """Return the columns that hold NaN or infinity. This reads the rows, unless staging has counted them.

    Args:
        data: The datasets. The `with` block that gave them must still be open.
        most_bytes: About how much of each set to read. It limits the row groups in proportion.
    """
    if data.non_finite is not None:
        return dict(data.non_finite)
    found = dict[str, NonFinite]()
    for dataset in (each for each in (data.train, data.val) if each is not None):
        names = [name for name, column in dataset.columns.items() if column.dtype.kind == "f"]
        names = [name for name in names if dataset.columns[name].on_null != KEEP]
        for name, cells in _read(dataset, names, _sample(dataset, most_bytes) if names else [], most_bytes):
            column = dataset.columns[name]
            with np.errstate(over="ignore"):
                numbers = _numbers(cells).astype(column.dtype, copy=False)
            counts = _with_fill(NonFinite(*non_finite(numbers)), count_nulls(cells), column.on_null)
            if any(counts):
                before = found.get(name, NonFinite())
                found[name] = NonFinite(before.nans + counts.nans, before.infinities + counts.infinities)
    return found


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _staged_counts(dataset: Dataset, name: str, spec: ColumnSpec, stats: ColumnStats) -> NonFinite:
    overflows = stats.beyond_float32 if _is_rounded(dataset, name) else 0
    return _with_fill(NonFinite(stats.nans, stats.infinities + overflows), stats.nulls, spec.fill)


def _with_fill(counts: NonFinite, nulls: int, fill: object) -> NonFinite:
    """A null counts as the value that fills it."""
    if not isinstance(fill, float):
        return counts
    return NonFinite(counts.nans + nulls * math.isnan(fill), counts.infinities + nulls * math.isinf(fill))


def _check_weights(
    data: PreparedData, request: DataRequest, name: str, staged: Staged, is_val_staged: bool
) -> None:
    """Refuse negative, non-finite and all-zero weights. Workers refuse any that a sample misses."""
    if data.train.columns[name].dtype.kind == "O":
        raise ValueError(
            f"sample_weight_col {name!r} holds {data.train.columns[name].stored_type}. Cast it to a number."
        )
    is_counted = False
    if name in staged:
        spec, stats = staged[name]
        is_counted = stats.is_measured and not spec.depth and (spec.fill is None or not stats.nulls)
        _refuse_weights(name, stats.negatives, stats.nans + stats.infinities, "")
    sets = [("evaluated" if request.for_evaluation else "training", data.train, is_counted)]
    sets += [] if data.val is None else [("validation", data.val, is_counted and is_val_staged)]
    for role, dataset, is_known in sets:
        for weights in () if is_known else _weights(dataset, name, _sample(dataset), _SAMPLE_BYTES):
            _refuse_weights(name, int((weights < 0).sum()), sum(non_finite(weights)), "at least ")
        if not any(weights.any() for weights in _weights(dataset, name, _groups(dataset), math.inf)):
            raise ValueError(
                f"sample_weight_col {name!r} is 0 in all {dataset.num_rows:,} {role} rows, so their loss is "
                "0 whatever the network does. Give some of them a positive weight."
            )


def _refuse_weights(name: str, negative: int, non_finite: int, bound: str) -> None:
    for count, kind, effect in (
        (negative, "negative", "on which training makes the loss worse"),
        (non_finite, "NaN or infinite", "which the loss would become too"),
    ):
        if count:
            raise ValueError(
                f"sample_weight_col {name!r} has {bound}{counted(count, f'{kind} weight')}, "
                f"{effect}. Give finite weights of 0 or more, or filter those rows out."
            )


def _weights(dataset: Dataset, name: str, groups: Iterable[int], most_bytes: float) -> Iterator[Array]:
    fill = dataset.columns[name].on_null
    for _, cells in _read(dataset, [name], groups, most_bytes):
        is_filled = not isinstance(fill, str) and count_nulls(cells)
        yield np.append(_numbers(cells), fill) if is_filled else _numbers(cells)


def _check_rounding(dataset: Dataset, request: DataRequest, staged: Staged) -> None:
    found: dict[str, rounding.Ranges | None] = {}
    unknown = []
    for name in dict.fromkeys([*request.feature_cols, *request.label_cols]):
        spec, stats = staged.get(name, (None, ColumnStats()))
        if _has_dtype(dataset, name, request) or (spec is not None and spec.is_float32_asked_for):
            continue
        if not stats.is_measured:
            unknown += [name] if _is_rounded(dataset, name) and _is_fine(dataset, name) else []
        elif _is_rounded(dataset, name) or (spec is not None and spec.element == pa.float32()):
            found[name] = stats.narrow_ranges
    for name, ranges in (found | _scan_ranges(dataset, unknown)).items():
        remedy = f"accept the rounding with column_dtypes={{{name!r}: 'float32'}}"
        rounding.refuse_loss(dataset.columns[name], ranges, dataset.num_rows, remedy)


def _scan_ranges(dataset: Dataset, names: list[str]) -> dict[str, rounding.Ranges | None]:
    """Read until every column is known to be safe. Beyond the sample, only those at fault are read."""
    found: dict[str, rounding.Ranges | None] = dict.fromkeys(names)
    sample, size = _sample(dataset), 0
    for number, group in enumerate(dict.fromkeys([*sample, *_groups(dataset)])):
        if number >= len(sample) or size > _SAMPLE_BYTES:
            names = [name for name in names if rounding.first_loss(found[name]) is not None]
        if not names:
            break
        for name, cells in _read(dataset, names, [group]):
            found[name], size = rounding.follow(found[name], cells), size + cells.nbytes
            if found[name] == {} and all(found[each] == {} for each in names):
                break
        names = [name for name in names if found[name] != {}]
    return found


def _has_dtype(dataset: Dataset, name: str, request: DataRequest) -> bool:
    """Whether `column_dtypes` names this column, and not another that differs from it in case."""
    available, stored = dataset.groups.schema.names, dataset.stored_names[name]
    return any(stored in matching_names(key, available) for key in request.options.column_dtypes)


def _is_rounded(dataset: Dataset, name: str) -> bool:
    return dataset.columns[name].dtype in (np.float32, np.float16)


def _is_fine(dataset: Dataset, name: str) -> bool:
    if (field := dataset.columns[name].encoded) is not None:
        return bool(np.dtype(field.numpy_dtype) == np.float64)
    return rounding.is_finer_than_float32(dataset.columns[name].stored_type)


def _unit(column: Column) -> str:
    """Name the unit of the column's values once they are decoded."""
    if is_nested(column.stored_type):
        return nested_unit(column.stored_type)
    if column.dtype.kind == "O":
        return "text"
    element = element_type(column.stored_type)[0]
    if pa.types.is_date(element):
        return "date"
    if pa.types.is_timestamp(element):
        return "timestamp"
    return "microseconds" if pa.types.is_temporal(element) else "number"


def _holds_dates(dataset: Dataset, name: str) -> bool:
    """Whether every timestamp is a midnight in UTC. Parquet does not tell in which zone dates were meant."""
    element = element_type(dataset.columns[name].stored_type)[0]
    chunks = _read(dataset, [name], _groups(dataset))
    day = np.timedelta64(1, "D") // np.timedelta64(1, element.unit)
    return element.tz in (None, "UTC") and not any((_numbers(cells) % day).any() for _, cells in chunks)


def _read_as(dataset: Dataset, name: str, stored_type: pa.DataType) -> Dataset:
    """Change a column's stored type. Both readers then cast what the files hold to that type."""
    schema, stored = dataset.groups.schema, dataset.stored_names[name]
    schema = schema.set(schema.get_field_index(stored), pa.field(stored, stored_type))
    partitions = {
        key: cells.cast(stored_type) if key == stored else cells
        for key, cells in dataset.groups.partitions.items()
    }
    columns = {**dataset.columns, name: replace(dataset.columns[name], stored_type=stored_type)}
    return replace(
        dataset,
        groups=replace(dataset.groups, schema=schema, partitions=partitions),
        columns_by_name=columns,
    )


def _groups(dataset: Dataset) -> list[int]:
    return [group for group, rows in enumerate(dataset.row_group_rows) if rows]


def _sample(dataset: Dataset, most_bytes: float = _SAMPLE_BYTES) -> list[int]:
    """Return row groups in a fixed random order, as many as suit a sample of this size."""
    groups = _groups(dataset)
    usual = _LOCAL_GROUPS if dataset.groups.storage.is_local else _REMOTE_GROUPS
    count = math.ceil(min(most_bytes / _SAMPLE_BYTES * usual, len(groups)))
    return [groups[index] for index in np.random.default_rng(0).permutation(len(groups))[:count]]


def _read(
    dataset: Dataset, names: list[str], groups: Iterable[int], most_bytes: float = math.inf
) -> Iterator[tuple[str, pa.Array]]:
    """Yield each column's stored cells, a chunk at a time. Petastorm's encoded arrays come as flat lists."""
    footers: Footers = {}
    for group in groups:
        for chunk in read_chunks(dataset, group, names, footers):
            for name, cells in zip(names, chunk.columns, strict=True):
                if (field := dataset.columns[name].encoded) is not None:
                    cells = pa.array([np.ravel(row) for row in decode_cells(field, cells.drop_null())])
                most_bytes -= cells.nbytes
                yield name, cells
            if most_bytes < 0:
                return


def _numbers(cells: pa.Array) -> Array:
    """Return the innermost values that are not null. A sparse vector stays sparse."""
    cells = storage_array(cells)
    if is_vector(cells.type):
        return _numbers(cells.flatten()[-1])
    if is_list(cells.type):
        return _numbers(cells.flatten())
    if pa.types.is_temporal(cells.type):
        cells = cells.view(pa.int32() if cells.type.bit_width == 32 else pa.int64())
    elif pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.float64())
    return np.asarray(cells.drop_null().to_numpy(zero_copy_only=False))
