"""What a column becomes in a batch, and the decoding of Arrow scalars, lists and Spark vectors to that.

No cast changes an integer, and dense results are built without a Python step for each row.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import (
    Array,
    as_arrow,
    as_numpy,
    element_type,
    is_list,
    is_nested,
    is_struct,
    is_vector,
    natural_dtype,
    null_mask,
    objects,
    one_chunk,
    storage_array,
    tensor_axes,
)
from data_loaders.decode.arrow import list_lengths as list_lengths
from data_loaders.decode.hashing import check_hash_size, hashed
from data_loaders.decode.nested import as_lists, fields_of, leaf_types
from data_loaders.decode.nulls import KEEP, OnNull, check_entry, checked_on_null, filled, policy_of
from data_loaders.decode.nulls import blank as blank
from data_loaders.decode.nulls import fill_value as fill_value
from data_loaders.decode.nulls import null_error as null_error
from data_loaders.decode.ragged import Ragged
from data_loaders.decode.sequences import PadTo, SequenceForm, TruncateTo, sequence_forms
from data_loaders.decode.structs import Struct, struct_error
from data_loaders.stored_paths import public

T = TypeVar("T")
Shape = tuple[int | None, ...]

MAX_BATCH_BYTES = 4 << 30

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MILLISECONDS_A_DAY = 86_400_000
_QUOTED_PART = re.compile(r"(?<![^.])`((?:[^`]|``)+)`(?![^.])")


@public("data_loaders")
@dataclass(frozen=True)
class ColumnOptions:
    """How stored columns become arrays.

    Dates become int64 days since 1970. Timestamps, in UTC, times of day and durations become int64
    microseconds, whatever their stored unit. Text and bytes become object arrays. An Arrow tensor keeps its
    shape, and a sparse vector is made dense for each batch.

    Attributes:
        float_dtype: The type of floating, decimal and vector columns. None keeps the stored type.
        column_dtypes: A type for single columns, which wins. A cast that changes an integer is an error.
        on_null: "error", "drop", or a number or bool to fill with. Filled text is empty. Or a dict of
            those by column, in which other text fills a text column, and a column left out has "error".
        pad_to: A length for single array columns. Shorter arrays get zeros; longer ones are an error. Or
            "longest", for the length of each batch's longest array, with a boolean column `<name>_mask`.
        truncate_to: The most items that an array keeps: `100` for its first, or `(100, "last")`.
        ragged_cols: The array columns that a batch has as a `Ragged`.
        mask_cols: The columns with a length in `pad_to` that get a `<name>_mask` too.
        hash_cols: A number of rows for single columns of integers or text, or arrays of those. A value is
            hashed to one of the rows from 1 up. Nulls and padding are row 0.
        categorical_cols, continuous_cols: The columns that a `Preprocessing` encodes, nulls included.

    Raises:
        ValueError: A type, a length or `on_null` is not one of the above.
    """

    float_dtype: str | None = None
    column_dtypes: Mapping[str, str] = field(default_factory=dict)
    on_null: OnNull = "error"
    pad_to: Mapping[str, PadTo] = field(default_factory=dict)
    truncate_to: Mapping[str, TruncateTo] = field(default_factory=dict, kw_only=True)
    ragged_cols: Sequence[str] = field(default=(), kw_only=True)
    mask_cols: Sequence[str] = field(default=(), kw_only=True)
    hash_cols: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    categorical_cols: Sequence[str] = field(default=(), kw_only=True)
    continuous_cols: Sequence[str] = field(default=(), kw_only=True)
    # Not part of the public API: the columns that a built-in step takes as Arrow arrays, with their nulls.
    undecoded: frozenset[str] = field(default=frozenset(), repr=False, kw_only=True)
    # Nor is this: those of them that a batch also has as they are, so that `on_null` applies as to any other.
    also_decoded: frozenset[str] = field(default=frozenset(), repr=False, kw_only=True)
    # Nor this: the labels that `float_dtype` leaves alone, since rounding would change their classes.
    unrounded: frozenset[str] = field(default=frozenset(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.float_dtype is not None:
            _check_dtype("float_dtype", self.float_dtype, "f", "'float16', 'float32' or 'float64'")
        for name, dtype in self.column_dtypes.items():
            _check_dtype(f"column_dtypes[{name!r}]", dtype, "biuf", "a NumPy number type such as 'int64'")
        checked_on_null("on_null", self.on_null)
        for argument, names in self.encoded_by_argument.items():
            if isinstance(names, str) or len(set(names)) < len(names):
                raise ValueError(f"{argument} must be a list of different names; got {names!r}.")
            object.__setattr__(self, "undecoded", self.undecoded.union(names))
        for name, size in self.hash_cols.items():
            check_hash_size(f"hash_cols[{name!r}]", size)
            if name in self.undecoded:
                raise ValueError(f"Column {name!r} cannot be both hashed and encoded. Name it only once.")
            if setting(self.null_entries, name) not in (None, "error", "drop"):
                raise ValueError(f"on_null cannot fill column {name!r}: hash_cols gives a null row 0.")
        _ = self.forms  # Finding them checks the options.

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # An earlier release's pickle lacks these, and the class has no default for a dict.
        vars(self).update({"truncate_to": {}, "hash_cols": {}, **state})

    @cached_property
    def forms(self) -> Mapping[str, SequenceForm]:
        """The columns that are decoded as a `Ragged`, or that a transformation makes, by exact name."""
        return sequence_forms(self.pad_to, self.truncate_to, self.ragged_cols, self.mask_cols)

    @cached_property
    def plain_pads(self) -> Mapping[str, int]:
        """The entries of `pad_to` for the other columns, which staging may pad once and for all."""
        pads = {name: int(length) for name, length in self.pad_to.items() if name not in self.forms}
        return _ByExactName(pads) if isinstance(self.pad_to, _ByExactName) else pads

    def with_plain_pads(self, entries: Mapping[str, int]) -> "ColumnOptions":
        """The options with `plain_pads` under other names."""
        pads = {**entries, **{name: each for name, each in self.pad_to.items() if name in self.forms}}
        return replace(self, pad_to=_ByExactName(pads) if isinstance(entries, _ByExactName) else pads)

    @property
    def encoded_by_argument(self) -> dict[str, Sequence[str]]:
        return {"categorical_cols": self.categorical_cols, "continuous_cols": self.continuous_cols}

    @property
    def null_entries(self) -> Mapping[str, Any]:
        """`on_null` if it is a dict, else nothing."""
        return self.on_null if isinstance(self.on_null, Mapping) else {}

    def with_null_entries(self, entries: Mapping[str, Any]) -> "ColumnOptions":
        """The options with `null_entries` under other names."""
        return replace(self, on_null=entries) if isinstance(self.on_null, Mapping) else self

    def null_policy(self, name: str) -> Any:
        """What a null in this column does, in the terms of `decode.nulls`."""
        if (entry := setting(self.null_entries, name)) is not None:
            return policy_of(entry)
        if name in self.hash_cols:
            return 0
        if name in self.undecoded and name not in self.also_decoded:
            return KEEP
        return "error" if isinstance(self.on_null, Mapping) else self.on_null


@public("data_loaders")
@dataclass(frozen=True)
class Column:
    """What a batch holds for one column.

    `shape` is per row, with None where arrays differ in length. Text and bytes have the object dtype.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    stored_type: pa.DataType
    # The fields from here on say how to decode the column, and are not part of the public API.
    pad_to: int | None = field(default=None, repr=False, compare=False)
    on_null: Any = field(default="error", repr=False, compare=False)
    encoded: Any = field(default=None, repr=False, compare=False)  # Its Petastorm field, if cells are files.
    undecoded: bool = field(default=False, repr=False, compare=False)  # Whether it stays an Arrow array.
    form: SequenceForm | None = field(default=None, repr=False, compare=False)  # Then it decodes as a Ragged.
    hash_size: int | None = field(default=None, repr=False, compare=False)
    # What a reader makes of an undecoded column's Arrow array, in place of the step that would.
    encode: Callable[[pa.Array], Array] | None = field(default=None, repr=False, compare=False)

    @property
    def row_bytes(self) -> int:
        """The decoded size of a row, without what its objects or ragged dimensions hold."""
        return math.prod(1 if size is None else size for size in self.shape) * self.dtype.itemsize


def decode_batch(
    batch: pa.RecordBatch | pa.Table,
    options: ColumnOptions,
    shapes: Mapping[str, Shape] | None = None,
    ragged: bool = False,
) -> dict[str, Array]:
    """One dense, writable array for each column, with every row kept: nulls are filled or are an error.

    Dates become int64 days since 1970, and timestamps int64 microseconds since 1970 UTC. A column of more
    than 4 GiB is refused before it is allocated.

    Args:
        shapes: Row shapes that columns must have. They also give the length to fill where all rows are null.
        ragged: Give arrays of different lengths as an object array instead of refusing them.
    """
    arrays = {}
    for name, cells in zip(batch.schema.names, batch.columns, strict=True):
        column = describe(name, cells.type, options, (shapes or {}).get(name))
        values = decode_column(cells, column, lenient=ragged)
        arrays[name] = writable(values)
    return arrays


def writable(values: Any) -> Any:
    """The values, or a copy if they are a read-only NumPy array."""
    if isinstance(values, Ragged):
        return values.map_arrays(writable)
    if isinstance(values, Struct):
        return values.map_fields(writable)
    return values.copy() if isinstance(values, np.ndarray) and not values.flags.writeable else values


def describe(
    name: str,
    stored_type: pa.DataType,
    options: ColumnOptions,
    shape: Shape | None = None,
    declared_dtype: np.dtype[Any] | None = None,
) -> Column:
    """A column as far as its type and the options tell. `declared_dtype` comes from a Petastorm schema."""
    if is_nested(stored_type):
        return _describe_nested(name, stored_type, options)
    dtype = natural_dtype(stored_type) if declared_dtype is None else declared_dtype
    if dtype is None:
        raise ValueError(
            f"Column {name!r} has the type {stored_type}, which no tensor can hold. Expected numbers, "
            "booleans, dates, text, bytes, vectors, or arrays, structs or maps of those. Leave it out."
        )
    check_entry(name, setting(options.null_entries, name), stored_type)
    undecoded = name in options.undecoded
    if hash_size := options.hash_cols.get(name):
        dtype = np.dtype(np.int64)
    if (wanted := setting(options.column_dtypes, name)) is not None:
        if dtype.kind == "O" or undecoded:
            raise ValueError(
                f"column_dtypes asks for {wanted} in column {name!r}, which holds {stored_type}"
                f"{' and is encoded' * undecoded}. Convert it in the DataFrame or in a transformation."
            )
        dtype = np.dtype(wanted)
    elif (
        dtype.kind == "f" and options.float_dtype is not None and not (undecoded or name in options.unrounded)
    ):
        dtype = np.dtype(options.float_dtype)

    if shape is None and isinstance(stored_type, pa.FixedShapeTensorType):
        shape = tuple(stored_type.shape[axis] for axis in tensor_axes(stored_type))
    if shape is None:
        shape = (None,) * element_type(stored_type)[1]
    if (form := options.forms.get(name)) is not None:
        if not shape or undecoded:
            raise ValueError(
                f"Column {name!r} is to be padded, truncated or ragged, but holds {stored_type} and not "
                "arrays. If a transformation makes arrays of it, return them under another name."
            )
        shape = (form.length, *shape[1:])
    if (length := None if form else setting(options.plain_pads, name)) is not None:
        if not shape:
            raise ValueError(f"pad_to names column {name!r}, which holds {stored_type} and not arrays.")
        shape = (int(length), *shape[1:])
    return Column(
        name,
        dtype,
        shape,
        stored_type,
        length,
        options.null_policy(name),
        undecoded=undecoded,
        form=form,
        hash_size=hash_size,
    )


def _describe_nested(name: str, stored_type: pa.DataType, options: ColumnOptions) -> Column:
    """A column of structs or maps. Its fields keep their stored types, so that nothing is rounded unseen."""
    shaping = (options.column_dtypes, options.pad_to, options.forms, options.hash_cols)
    if name in options.undecoded or any(setting(each, name) is not None for each in shaping):
        raise struct_error(name, stored_type)
    for leaf, element in leaf_types(name, stored_type).items():
        describe(leaf, element, ColumnOptions())
    return Column(name, np.dtype(object), (), stored_type, on_null=options.null_policy(name))


def decode_column(
    cells: pa.Array | pa.ChunkedArray, column: Column, *, lenient: bool = False, ragged: bool = False
) -> Array:
    """The cells as `column` describes them, perhaps as a read-only view.

    The result is an object array with an array for each row if `ragged` is set, or if `lenient` is set and
    the rows differ in length.
    """
    array = one_chunk(cells)
    if column.undecoded:
        array = _undecoded(storage_array(array), column)
        return column.encode(array) if column.encode else array
    if column.hash_size:
        array = hashed(column.name, array, column.hash_size)
    if isinstance(array, pa.NumericArray) and not array.null_count:
        # With many scalar columns, the general path below would cost as much as reading them.
        return decode_scalars(column.name, array, column.dtype, None)
    if isinstance(column.on_null, str) and (nulls := count_nulls(array)):
        raise null_error(column.name, nulls, len(array), can_drop=column.on_null != "drop")
    if is_nested(array.type):
        return _decode_nested(column.name, array, column.on_null)  # type: ignore[no-any-return]
    if column.form is not None:
        return column.form.truncated(_decode_sequences(array, column))  # type: ignore[return-value]
    if isinstance(array.type, pa.FixedShapeTensorType):
        flat = replace(column, shape=(array.type.storage_type.list_size,), pad_to=None)
        values = _decode_dense(array, flat).reshape(len(array), *array.type.shape)
        return np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in tensor_axes(array.type))))
    if not ragged:
        try:
            return _decode_dense(array, column)
        except RaggedError:
            if not lenient:
                raise
    return _decode_ragged(array, column)


def _decode_nested(name: str, array: pa.Array, on_null: Any) -> Any:
    """A `Struct` of the fields. Arrays in it are always a `Ragged`, so that no batch differs in form."""
    if is_nested(array.type):
        fields = fields_of(array).items()
        return Struct({key: _decode_nested(f"{name}.{key}", cells, on_null) for key, cells in fields})
    if is_list(array.type):
        # Inner arrays become objects, one each. A dense array would give a null one items that it never had.
        items = np.asarray(writable(_decode_nested(name, array.flatten(), on_null)))
        return Ragged.from_lengths(items, list_lengths(array))
    column = replace(describe(name, array.type, ColumnOptions()), on_null=on_null)
    return decode_column(array, column, lenient=True)


def _decode_sequences(array: pa.Array, column: Column) -> Ragged:
    """Each row at its own length. A null row that is to be filled has no items."""
    if not is_list(array.type):
        whole = replace(column, form=None, shape=(None, *column.shape[1:]))
        return Ragged.from_rows(decode_column(array, whole, lenient=True))
    items = replace(column, shape=column.shape[1:])
    try:
        return Ragged.from_lengths(_decode_dense(array.flatten(), items), list_lengths(array))
    except RaggedError:
        raise uneven_items_error(column.name) from None


def uneven_items_error(name: str) -> ValueError:
    return ValueError(
        f"The inner arrays of column {name!r} differ in length, and only the outer ones can be padded, "
        "truncated or ragged. Give the inner arrays one length."
    )


def _undecoded(array: pa.Array, column: Column) -> pa.Array:
    if column.on_null == KEEP or not (nulls := count_nulls(array)):
        return array
    if isinstance(column.on_null, str):
        raise null_error(column.name, nulls, len(array), can_drop=column.on_null != "drop")
    # The fill is a stored value, and with `encode` the column's dtype is that of the result.
    dtype = np.dtype(natural_dtype(column.stored_type)) if column.encode else column.dtype
    return filled(column.name, array, column.on_null, dtype)


def decode_scalars(name: str, array: pa.Array, dtype: np.dtype[Any], fill: Any) -> Array:
    """One dimension of `dtype`, with `fill` for nulls. It may be a read-only view of `array`."""
    if array.null_count:
        values = np.full(len(array), fill_value(name, fill, array.type, dtype), dtype)
        if array.null_count < len(array):
            values[~null_mask(array)] = decode_scalars(name, array.drop_null(), dtype, fill)
        return values
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "O":
        return objects(array.to_pylist())
    if pa.types.is_decimal(array.type):
        return cast(name, _decimals(name, array, dtype), dtype)
    return cast(name, _times(array) if pa.types.is_temporal(array.type) else as_numpy(array), dtype)


def cast(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats may be rounded to other floats. Any other cast must keep every value."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f" or values.dtype.kind == "b":
            return result
        changed = result.astype(values.dtype) != values
    if {values.dtype.kind, dtype.kind} == {"i", "u"}:
        # Wrapping around survives the trip there and back.
        changed |= (values < 0) != (result < 0)
    if changed.any():
        raise ValueError(
            f"Column {name!r} holds {values[changed][0]}, which would become {result[changed][0]} as "
            f"{dtype}. Pass a type that holds it, such as column_dtypes={{{name!r}: '{values.dtype}'}}."
        )
    return result


def _decimals(name: str, array: pa.Array, dtype: np.dtype[Any]) -> Array:
    # A decimal with no fraction is often an id, so it is held to the rule for integers.
    if dtype.kind == "f" and array.type.scale > 0:
        return as_numpy(array.cast(pa.float64()))
    try:
        return as_numpy(array.cast(pa.int64()))
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"Column {name!r} holds decimals that {dtype} would change ({error}). "
            "Cast it to double, or to text, before it is stored."
        ) from None


def _times(array: pa.Array) -> Array:
    """Days for dates, and microseconds for timestamps, times of day and durations."""
    counts = as_numpy(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()))
    counts = counts.astype(np.int64, copy=False)
    if pa.types.is_date(array.type):
        return counts if pa.types.is_date32(array.type) else counts // _MILLISECONDS_A_DAY
    nanoseconds = _NANOSECONDS[array.type.unit]
    return counts // 1000 if nanoseconds == 1 else counts * (nanoseconds // 1000)


def count_nulls(array: pa.Array) -> int:
    """Null rows plus nulls inside rows."""
    array = as_lists(array)
    if is_struct(array.type):
        return int(array.null_count) + sum(map(count_nulls, array.drop_null().flatten()))
    if is_vector(array.type):
        # The other fields are null in every dense vector.
        return count_nulls(array.flatten()[-1])
    return int(array.null_count) + (count_nulls(array.flatten()) if is_list(array.type) else 0)


def rows_with_nulls(array: pa.Array) -> Array:
    """A mask of the rows that are null, or hold a null at any depth."""
    array = as_lists(array)
    if is_struct(array.type):
        return np.logical_or.reduce(list(map(rows_with_nulls, array.flatten())))  # type: ignore[no-any-return]
    if is_vector(array.type):
        return rows_with_nulls(array.flatten()[-1])
    rows = null_mask(array)
    if is_list(array.type) and count_nulls(inner := array.flatten()):
        owners = np.repeat(np.arange(len(array)), list_lengths(array))
        rows[owners[rows_with_nulls(inner)]] = True
    return rows


class RaggedError(ValueError):
    """A column's arrays differ in length."""


def check_size(names: str, rows: int, size: int) -> None:
    if size > MAX_BATCH_BYTES:
        raise ValueError(
            f"A batch of {rows:,} rows of {names} would take {size / 2**30:,.1f} GiB once decoded, and the "
            f"limit is {MAX_BATCH_BYTES / 2**30:g} GiB. Use a smaller batch, a narrower type or fewer values."
        )


def ragged_error(name: str, one: int, other: int, *, outermost: bool = True) -> RaggedError:
    short, long = sorted((one, other))
    fix = (
        f"Pass pad_to={{{name!r}: {long}}} (or the greatest length, or 'longest'), or pad"
        if outermost
        else "Pad"
    )
    return RaggedError(
        f"Column {name!r} has {'' if outermost else 'inner '}arrays of length {short} and of length {long}, "
        f"and a tensor needs one length. {fix} them in a transformation."
    )


def _decode_dense(array: pa.Array, column: Column) -> Array:
    """An array of shape (rows, ...), which may be a read-only view. Raises `RaggedError`."""
    array = storage_array(array)
    return _vectors(array, column) if is_vector(array.type) else _lists(array, column)


def _decode_ragged(array: pa.Array, column: Column) -> Array:
    """An object array that holds each row's own writable array."""
    array = storage_array(array)
    if is_vector(array.type):
        free = replace(column, shape=(None,))
        sizes = vector_sizes(array)
        check_size(f"column {column.name!r}", len(array), int(sizes.sum()) * column.dtype.itemsize)
        empty = np.empty(0, column.dtype)
        return objects(
            [_vectors(array[i : i + 1], free)[0].copy() if n else empty for i, n in enumerate(sizes)]
        )
    inner = replace(column, shape=(None,) * (len(column.shape) - 1), pad_to=None)
    try:
        values = _decode_dense(array.flatten(), inner).copy()
    except RaggedError:
        values = _decode_ragged(array.flatten(), inner)
    edges = np.concatenate([[0], np.cumsum(list_lengths(array))]).tolist()
    return objects([values[start:stop] for start, stop in pairwise(edges)])


def vector_sizes(vectors: pa.Array) -> Array:
    """Each Spark vector's length, whether it is dense or sparse."""
    kinds, sizes, _, values = vectors.flatten()
    return np.where(is_sparse(kinds), as_numpy(sizes), list_lengths(values))


def is_sparse(kinds: pa.Array) -> Array:
    """Which vectors are sparse, given the `type` field of Spark's struct."""
    sparse: Array = (as_numpy(kinds) == 0) & ~null_mask(kinds)
    return sparse


def list_width(column: Column, lengths: Array, depth: int) -> int:
    """The one length at this depth, given those of the lists that are not null."""
    if depth == 0 and column.pad_to is not None:
        check_padding(column, int(lengths.max(initial=0)))
        return column.pad_to
    expected = column.shape[depth]
    if expected is None:
        expected = int(lengths[0]) if len(lengths) else 0
    others = lengths[lengths != expected]
    if len(others):
        raise ragged_error(column.name, expected, int(others.max()), outermost=depth == 0)
    return expected


def check_padding(column: Column, length: int) -> None:
    if column.pad_to is not None and length > column.pad_to:
        raise ValueError(
            f"Column {column.name!r} has an array of length {length}, but pad_to gives it {column.pad_to}. "
            "Nothing is cut off: pass the greatest length, or set truncate_to."
        )


def positions_in_lists(lengths: Array) -> Array:
    """Each element's position in its own list."""
    positions: Array = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return positions


def _check_fillable(array: pa.Array, column: Column) -> None:
    unknown = column.shape[:1] == (None,) and column.pad_to is None
    if unknown and 0 < array.null_count == len(array):
        raise ValueError(
            f"Column {column.name!r} is null in all of these {len(array):,} rows, so the length to fill is "
            f"unknown. Pass pad_to={{{column.name!r}: length}}."
        )


def _lists(array: pa.Array, column: Column) -> Array:
    """Scalars, or lists of any depth, as one dense array. Short lists are padded and null ones filled."""
    _check_fillable(array, column)
    shape = [len(array)]
    # Where each item of the current level goes in the flat result; None while none is missing.
    slots: Array | None = None
    null_lists: list[tuple[int, Array]] = []
    while is_list(array.type):
        lengths = list_lengths(array)
        nulls = null_mask(array)
        width = list_width(column, lengths[~nulls], len(shape) - 1)
        check_size(f"column {column.name!r}", shape[0], math.prod(shape) * width * column.dtype.itemsize)
        if slots is not None or (lengths != width).any():
            slots = np.arange(len(array)) if slots is None else slots
            if array.null_count:
                null_lists.append((len(shape), slots[nulls]))
            slots = np.repeat(slots * width, lengths) + positions_in_lists(lengths)
        shape.append(width)
        array = storage_array(array.flatten())
    if is_vector(array.type):
        inner = replace(column, shape=column.shape[len(shape) - 1 :], pad_to=None)
        values = _vectors(array, inner)
    else:
        values = decode_scalars(column.name, array, column.dtype, column.on_null)
    if slots is None:
        return values.reshape(*shape, *values.shape[1:])
    element, _ = element_type(array.type)
    result = np.full((math.prod(shape), *values.shape[1:]), blank(element), column.dtype)
    result[slots] = values
    for depth, where in null_lists if result.size else ():
        fill = fill_value(column.name, column.on_null, element, column.dtype)
        result.reshape(math.prod(shape[:depth]), -1)[where] = fill
    return result.reshape(*shape, *values.shape[1:])


def _vectors(array: pa.Array, column: Column) -> Array:
    kinds, _, indices, lists = array.flatten()
    sparse = is_sparse(kinds)
    if not sparse.any():
        return _lists(lists, column)
    nulls = null_mask(lists)
    sizes = vector_sizes(array)
    width = list_width(column, sizes[~nulls], 0)
    check_size(f"column {column.name!r}", len(array), len(array) * width * column.dtype.itemsize)

    counts = list_lengths(lists)
    indices = indices.filter(as_arrow(sparse))
    given = as_numpy(indices.flatten())
    if (list_lengths(indices) != counts[sparse]).any() or (
        (given < 0) | (given >= np.repeat(sizes[sparse], counts[sparse]))
    ).any():
        raise ValueError(
            f"Column {column.name!r} has a sparse vector whose indices do not match its values or lie "
            f"outside its size ({width:,}). Repair the job that wrote it."
        )
    positions = given
    if not sparse.all():
        positions = positions_in_lists(counts)
        positions[np.repeat(sparse, counts)] = given
    result = np.zeros((len(array), width), column.dtype)
    values = decode_scalars(column.name, lists.flatten(), column.dtype, column.on_null)
    result.reshape(-1)[np.repeat(np.arange(len(array)) * width, counts) + positions] = values
    if lists.null_count:
        result[nulls] = fill_value(column.name, column.on_null, pa.float64(), column.dtype)
    return result


class _ByExactName(dict[str, T]):
    """An option whose keys have been matched to the columns already."""


def by_exact_name(
    by_column: Mapping[str, T], stored_names: Mapping[str, str], available: Sequence[str]
) -> Mapping[str, T]:
    """Rekey a per-column option by the typed names of the columns that are read.

    Where both `x` and `X` are `available`, an entry for one does not apply to the other.
    """
    meant = {key: matching_names(key, available) for key in by_column}
    entries = _ByExactName[T]()
    for name, stored in stored_names.items():
        own = {key: value for key, value in by_column.items() if stored in meant[key]}
        if (value := setting(own, name)) is not None:
            entries[name] = value
    return entries


def setting(by_column: Mapping[str, T], name: str) -> T | None:
    """A column's entry in an option, matched as Spark matches names."""
    if isinstance(by_column, _ByExactName):
        return by_column.get(name)
    matches = matching_names(name, list(by_column))
    return by_column[matches[0]] if matches else None


def matching_names(name: str, names: Sequence[str]) -> list[str]:
    """The exact name if it is there, else those that differ only in backticks, else in case too."""
    if name in names:
        return [other for other in names if other == name]
    bare = unquoted(name)
    alike = [other for other in names if unquoted(other).lower() == bare.lower()]
    return [other for other in alike if unquoted(other) == bare] or alike


def unquoted(name: str) -> str:
    """A name without the backticks that Spark wants around it, or around a field's part of it."""
    if len(name) > 2 and name[0] == name[-1] == "`" and "`.`" not in name:
        return name[1:-1].replace("``", "`")
    return _QUOTED_PART.sub(lambda part: part[1].replace("``", "`"), name) if "`" in name else name


def _check_dtype(argument: str, value: Any, kinds: str, expected: str) -> None:
    try:
        accepted = value is not None and np.dtype(value).kind in kinds
    except TypeError:
        accepted = False
    if not accepted:
        raise ValueError(f"{argument} must be {expected}; got {value!r}.")
