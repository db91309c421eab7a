"""A set of Parquet files seen as numbered rows, with its validation splits and its columns' decoding."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.arguments import whole_number
from data_loaders.decode.arrow import (
    Array,
    element_type,
    is_bytes,
    is_number,
    natural_dtype,
    null_mask,
    objects,
    one_chunk,
    storage_type,
)
from data_loaders.decode.columns import (
    Column,
    ColumnOptions,
    RaggedError,
    cast,
    check_padding,
    check_size,
    decode_column,
    decode_scalars,
    describe,
    fill_value,
    matching_names,
    null_error,
    ragged_error,
    writable,
)
from data_loaders.decode.ragged import Ragged
from data_loaders.decode.sequences import SequenceForm
from data_loaders.parquet.row_groups import Footers, RowFilter, RowGroups
from data_loaders.petastorm_format.schema import Unischema, decode_cells, is_native
from data_loaders.stored_paths import public

_CHUNK_BYTES = 2 << 20
_CHUNK_BYTES_PER_COLUMN = 64 << 10
_MAX_CHUNK_BYTES = 8 << 20
_SCALAR_CHUNK_ROWS = 1 << 17
_SPLIT_BLOCK_ROWS = 16_384


@public("data_loaders")
@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Chosen columns of Parquet files, from `open_dataset`. It is immutable and picklable, and holds no rows.

    Counts are exact, and leave out the rows that `on_null="drop"` or `split` removed.
    """

    url: str | tuple[str, ...]
    unischema: Unischema | None
    # The fields from here on serve the readers and staging, and are not part of the public API.
    groups: RowGroups
    stored_names: Mapping[str, str]  # Each column's name in the files, by the name that was typed.
    columns_by_name: Mapping[str, Column]  # `columns` is a read-only view of it, which cannot be pickled.
    group_rows: Array  # The rows of each row group that pass the filters.
    filters: tuple[RowFilter, ...] = ()
    ragged: Mapping[str, str] = field(default_factory=dict)  # The error message for each ragged column.
    cell_bytes: Mapping[str, float] = field(default_factory=dict)  # Bytes a row in Arrow, from a sample.
    is_mixed: bool = False  # Whether the rows are known to be stored in no order.
    is_shuffled_copy: bool = False
    options: ColumnOptions = field(default_factory=ColumnOptions)

    @property
    def forms(self) -> Mapping[str, SequenceForm]:
        """The forms of uneven arrays, also of those that a transformation makes."""
        return self.options.forms

    @property
    def paths(self) -> tuple[str, ...]:
        return self.groups.paths

    @property
    def columns(self) -> Mapping[str, Column]:
        return MappingProxyType(self.columns_by_name)

    @cached_property
    def num_rows(self) -> int:
        return int(self.group_rows.sum())

    @cached_property
    def row_group_rows(self) -> tuple[int, ...]:
        return tuple(self.group_rows.tolist())

    @cached_property
    def avg_row_size(self) -> float:
        """Stored bytes a row, before compression."""
        return float(self.groups.stored_bytes.sum() / max(self.groups.stored_rows.sum(), 1))

    @property
    def row_bytes(self) -> int:
        """The decoded size of a row, as `Column.row_bytes` counts it."""
        return sum(column.row_bytes for column in self.columns.values())

    @property
    def arrow_schema(self) -> pa.Schema:
        """The stored types of the chosen columns, partition columns included."""
        types = {name: self.groups.schema.field(stored).type for name, stored in self.stored_names.items()}
        return pa.schema(types.items())

    def head(self, rows: int) -> dict[str, Array]:
        """Read the first rows.

        Args:
            rows: The most rows to read.

        Returns:
            A decoded array for each column. A ragged column comes as an object array, or as a `Ragged` if
            it has a mask, is truncated or is in `ragged_cols`.
        """
        whole_number("rows", rows, 0)
        table = pa.Table.from_batches(list(self._first_chunks(rows)), self.arrow_schema).slice(0, rows)
        return {
            name: writable(decode(each, table[name], lenient=True)) for name, each in self.columns.items()
        }

    def split(self, validation: float | str, seed: int) -> tuple["Dataset", "Dataset"]:
        """Split the rows for validation. No file is rewritten.

        Args:
            validation: The fraction of rows to set aside, rounded to a whole row. Or any boolean or numeric
                column of the files: true or positive marks validation, and false or 0 training.
            seed: Decides which rows a fraction takes.

        Returns:
            The training rows and the validation rows. Either may be empty.

        Raises:
            ValueError: The fraction is outside [0, 1), or the column is missing or has other values.
        """
        if isinstance(validation, str):
            return self._split_by_column(validation)
        if isinstance(validation, bool) or not isinstance(validation, Real) or not 0 <= validation < 1:
            raise ValueError(f"validation must be a column name or a fraction in [0, 1); got {validation!r}.")
        if not self.num_rows:
            return self, self
        chosen = round(validation * self.num_rows)
        train, val = (ByFraction(self.group_rows, chosen, seed % 2**64, side) for side in (False, True))
        return filtered(self, train, train.group_rows()), filtered(self, val, val.group_rows())

    def __repr__(self) -> str:
        size = f"{self.num_rows:,} rows in {len(self.paths):,} files"
        return f"Dataset({self.url!r}, {size}, {list(self.columns)})"

    def _split_by_column(self, typed_name: str) -> tuple["Dataset", "Dataset"]:
        name = resolve_name(typed_name, self.groups.schema.names, self.url)
        stored_type = self.groups.schema.field(name).type
        values_type = storage_type(stored_type)
        if not (is_number(values_type) or pa.types.is_decimal(values_type) or pa.types.is_null(values_type)):
            raise ValueError(
                f"The validation column {typed_name!r} is {stored_type}. Expected a boolean or a number."
            )
        chosen = np.zeros_like(self.group_rows)
        invalid = 0
        footers: Footers = {}
        needs_wide_columns = any(rule.columns for rule in self.filters)
        chunk_rows = self.chunk_rows if needs_wide_columns else _SCALAR_CHUNK_ROWS
        for group in np.flatnonzero(self.group_rows).tolist():
            for chunk in self.groups.chunks(group, [name], self.filters, chunk_rows, footers):
                values = _flags(chunk.column(name))
                chosen[group] += np.count_nonzero(values > 0)
                invalid += len(values) - int(np.count_nonzero(values >= 0))
        if invalid:
            raise ValueError(
                f"The validation column {typed_name!r} is null, NaN or negative in {invalid:,} of "
                f"{self.num_rows:,} rows. Use true or a positive number for validation, and false or 0 for "
                "training."
            )
        train = filtered(self, ByFlag((name,), False), self.group_rows - chosen)
        return train, filtered(self, ByFlag((name,), True), chosen)

    @cached_property
    def chunk_rows(self) -> int:
        # Each column of a chunk costs a few Python calls, so many columns get larger chunks.
        size = min(max(_CHUNK_BYTES, _CHUNK_BYTES_PER_COLUMN * len(self.stored_names)), _MAX_CHUNK_BYTES)
        return max(1, int(size / max(sum(self.cell_bytes.values()), self.avg_row_size, 32)))

    def _first_chunks(self, rows: int) -> Iterator[pa.RecordBatch]:
        for group in np.flatnonzero(self.group_rows).tolist():
            for chunk in read_chunks(self, group, chunk_rows=min(self.chunk_rows, max(rows, 64))):
                yield chunk
                rows -= chunk.num_rows
                if rows <= 0:
                    return


def read_chunks(
    dataset: Dataset,
    group: int,
    columns: Sequence[str] | None = None,
    footers: Footers | None = None,
    chunk_rows: int | None = None,
) -> Generator[pa.RecordBatch, None, None]:
    """A row group's rows that pass the dataset's filters, undecoded, under the names that were typed."""
    names = list(dataset.stored_names if columns is None else columns)
    stored = [dataset.stored_names[name] for name in names]
    chunk_rows = chunk_rows or dataset.chunk_rows
    for chunk in dataset.groups.chunks(group, stored, dataset.filters, chunk_rows, footers):
        is_ready = chunk.schema.names == stored == names
        yield chunk if is_ready else pa.RecordBatch.from_arrays(list(map(chunk.column, stored)), names)


def filtered(dataset: Dataset, rule: RowFilter, group_rows: Array) -> Dataset:
    """The rows that also pass `rule`, of which each row group has `group_rows`."""
    return replace(dataset, filters=(*dataset.filters, rule), group_rows=group_rows)


def require_rectangular(dataset: Dataset) -> None:
    """Raise a `RaggedError` if a column is known to have arrays of different lengths."""
    for message in dataset.ragged.values():
        raise RaggedError(message)


def resolve_name(name: str, names: Sequence[str], url: object) -> str:
    """The one of `names` that `name` means, as Spark matches names."""
    matches = matching_names(name, names)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"Column {name!r} could mean any of {matches} in {url}. Type its exact name.")
    raise ValueError(f"There is no column {name!r} in {url}. Its columns are {list(names)}.")


@dataclass(frozen=True)
class ByFlag:
    """The rows where a column is positive or true, or else the others."""

    columns: tuple[str]
    validation: bool

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        values = _flags(chunk.column(self.columns[0]))
        return values > 0 if self.validation else values == 0


def _flags(array: pa.Array) -> Array:
    """A validation column as floats, with NaN for nulls."""
    if pa.types.is_integer(array.type):
        array = array.cast(pa.float64(), safe=False)
    return decode_scalars("validation", array, np.dtype(np.float64), np.nan)


@dataclass(eq=False)
class ByFraction:
    """A seeded choice of exactly `chosen` rows, or else the others.

    Each block of a row group holds its share of the choice, so counts need no reading and no large mask.
    """

    sizes: Array  # The rows of each row group before the choice.
    chosen: int
    seed: int
    validation: bool
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._total = int(self.sizes.sum())
        # Shares are rounded along a shuffled order, or one-row files would be chosen at regular intervals.
        order = np.random.default_rng((self.seed, 0)).permutation(len(self.sizes))
        self._origins = np.empty_like(self.sizes)
        self._origins[order] = np.cumsum(self.sizes[order]) - self.sizes[order]

    def __repr__(self) -> str:
        return f"ByFraction({self.chosen} of {self._total}, {self.seed}, {self.validation})"

    def group_rows(self) -> Array:
        origins = self._origins.astype(object)  # The products can pass 64 bits.
        chosen: Array = self._share(origins, origins + self.sizes.astype(object)).astype(np.int64)
        return chosen if self.validation else self.sizes - chosen

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        blocks = range(start // _SPLIT_BLOCK_ROWS, (start + chunk.num_rows - 1) // _SPLIT_BLOCK_ROWS + 1)
        chosen = np.concatenate([self._block(group, block) for block in blocks])
        kept: Array = chosen[start % _SPLIT_BLOCK_ROWS :][: chunk.num_rows] == self.validation
        return kept

    def _share(self, start: Any, stop: Any) -> Any:
        return stop * self.chosen // self._total - start * self.chosen // self._total

    def _block(self, group: int, block: int) -> Array:
        rows = min(_SPLIT_BLOCK_ROWS, int(self.sizes[group]) - block * _SPLIT_BLOCK_ROWS)
        start = int(self._origins[group]) + block * _SPLIT_BLOCK_ROWS
        generator = np.random.default_rng((self.seed, 1, group, block))
        chosen = np.zeros(rows, bool)
        chosen[generator.choice(rows, self._share(start, start + rows), replace=False, shuffle=False)] = True
        return chosen


def decode(column: Column, cells: pa.Array | pa.ChunkedArray, lenient: bool = False) -> Array:
    """A dataset column's values, perhaps read-only. If `lenient`, ragged arrays come as an object array."""
    ragged = lenient and None in column.shape
    if column.encoded is not None and column.form is not None:
        rows = Ragged.from_rows(
            _decode_encoded(one_chunk(cells), replace(column, shape=(None, *column.shape[1:])), True)
        )
        return column.form.truncated(rows)  # type: ignore[return-value]
    if column.encoded is not None:
        return _decode_encoded(one_chunk(cells), column, ragged)
    return decode_column(cells, column, lenient=lenient, ragged=ragged)


def _decode_encoded(cells: pa.Array, column: Column, ragged: bool) -> Array:
    if cells.null_count and isinstance(column.on_null, str):
        raise null_error(column.name, cells.null_count, len(cells))
    check_size(f"column {column.name!r}", len(cells), len(cells) * column.row_bytes)
    values = decode_cells(column.encoded, cells.drop_null())
    if values.dtype.kind != "O" and not cells.null_count and column.pad_to is None and not ragged:
        return _converted(values, column)

    rows = [_padded(_converted(np.asarray(row), column), column) for row in values]
    if cells.null_count:
        shape = tuple(size or 0 for size in column.shape)
        fill = fill_value(column.name, column.on_null, pa.string(), column.dtype)
        present = iter(rows)
        rows = [np.full(shape, fill, column.dtype) if null else next(present) for null in null_mask(cells)]
    if ragged:
        return objects(rows)
    for row in rows:
        for depth, (one, other) in enumerate(zip(rows[0].shape, row.shape, strict=True)):
            if one != other:
                raise ragged_error(column.name, one, other, outermost=depth == 0)
    return np.stack(rows) if rows else values


def describe_field(name: str, stored_type: pa.DataType, options: ColumnOptions, declared: Any) -> Column:
    """A column, with the type and shape of its Petastorm field if it has one."""
    if declared is None:
        return describe(name, stored_type, options)
    dtype = np.dtype(np.float64 if declared.numpy_dtype is Decimal else declared.numpy_dtype or object)
    dtype = dtype if dtype.kind in "biuf" else np.dtype(object)
    if is_bytes(stored_type) and not is_native(declared):
        return replace(describe(name, stored_type, options, tuple(declared.shape), dtype), encoded=declared)
    natural = natural_dtype(stored_type)
    numeric = natural is not None and "O" not in (natural.kind, dtype.kind)
    column = describe(name, stored_type, options, None, dtype if numeric else None)
    if len(declared.shape) == element_type(stored_type)[1] and column.pad_to is None and column.form is None:
        return replace(column, shape=tuple(declared.shape))
    return column


def non_finite(values: Array) -> tuple[int, int]:
    """The numbers of NaNs and of infinities."""
    if isinstance(values, Ragged):
        return non_finite(values.values)
    if not isinstance(values, np.ndarray):
        return 0, 0
    if values.dtype.kind == "O" and values.size and isinstance(values.flat[0], np.ndarray):
        counts = [non_finite(row) for row in values.flat]
        return sum(nans for nans, _ in counts), sum(infinities for _, infinities in counts)
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return 0, 0
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())


def _converted(values: Array, column: Column) -> Array:
    return values.astype(object) if column.dtype.kind == "O" else cast(column.name, values, column.dtype)


def _padded(row: Array, column: Column) -> Array:
    if column.pad_to is None or len(row) == column.pad_to:
        return row
    check_padding(column, len(row))
    padded = np.full((column.pad_to, *row.shape[1:]), "" if row.dtype.kind == "O" else 0, row.dtype)
    padded[: len(row)] = row
    return padded
