"""What a column becomes in a batch, and the decoding of Arrow batches to NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from data_loaders.arguments import is_whole_number
from data_loaders.decode.arrow import Array, element_type, natural_dtype, one_chunk, tensor_axes
from data_loaders.decode.values import (
    Column,
    RaggedError,
    Shape,
    count_nulls,
    decode_dense,
    decode_ragged,
    decode_scalars,
    null_error,
)
from data_loaders.stored_paths import public

T = TypeVar("T")


@public("data_loaders")
@dataclass(frozen=True)
class ColumnOptions:
    """How stored columns become arrays.

    Attributes:
        float_dtype: The type of floating, decimal and vector columns. None keeps the stored type.
        column_dtypes: A type for single columns, which wins. A cast that changes an integer is an error.
        on_null: "error", "drop", or a number or bool to fill with. Filled text is empty.
        pad_to: A length for single array columns. Shorter arrays get zeros; longer ones are an error.

    Raises:
        ValueError: A type, a length or `on_null` is not one of the above.
    """

    float_dtype: str | None = None
    column_dtypes: Mapping[str, str] = field(default_factory=dict)
    on_null: str | float | int | bool = "error"
    pad_to: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.float_dtype is not None:
            _check_dtype("float_dtype", self.float_dtype, "f", "'float16', 'float32' or 'float64'")
        for name, dtype in self.column_dtypes.items():
            _check_dtype(f"column_dtypes[{name!r}]", dtype, "biuf", "a NumPy number type such as 'int64'")
        if not isinstance(self.on_null, Real | np.bool_) and self.on_null not in ("error", "drop"):
            raise ValueError(
                f'on_null must be "error", "drop", or a number or bool to fill with; got {self.on_null!r}.'
            )
        for name, length in self.pad_to.items():
            if not is_whole_number(length, 1):
                raise ValueError(f"pad_to[{name!r}] must be a length of 1 or more; got {length!r}.")

    @property
    def fills_nulls(self) -> bool:
        return not isinstance(self.on_null, str)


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
        arrays[name] = values if values.flags.writeable else values.copy()
    return arrays


def describe(
    name: str,
    stored_type: pa.DataType,
    options: ColumnOptions,
    shape: Shape | None = None,
    declared_dtype: np.dtype[Any] | None = None,
) -> Column:
    """A column as far as its type and the options tell. `declared_dtype` comes from a Petastorm schema."""
    dtype = natural_dtype(stored_type) if declared_dtype is None else declared_dtype
    if dtype is None:
        raise ValueError(
            f"Column {name!r} has the type {stored_type}, which no tensor can hold. Expected numbers, "
            "booleans, dates, text, bytes, arrays of those, or a vector. Leave it out, or select its fields."
        )
    if (wanted := setting(options.column_dtypes, name)) is not None:
        if dtype.kind == "O":
            raise ValueError(
                f"column_dtypes asks for {wanted} in column {name!r}, which holds {stored_type}. "
                "Convert it in the DataFrame or in a transformation."
            )
        dtype = np.dtype(wanted)
    elif dtype.kind == "f" and options.float_dtype is not None:
        dtype = np.dtype(options.float_dtype)

    if shape is None and isinstance(stored_type, pa.FixedShapeTensorType):
        shape = tuple(stored_type.shape[axis] for axis in tensor_axes(stored_type))
    if shape is None:
        shape = (None,) * element_type(stored_type)[1]
    if (length := setting(options.pad_to, name)) is not None:
        if not shape:
            raise ValueError(f"pad_to names column {name!r}, which holds {stored_type} and not arrays.")
        shape = (int(length), *shape[1:])
    return Column(name, dtype, shape, stored_type, length, options.on_null)


def decode_column(
    cells: pa.Array | pa.ChunkedArray, column: Column, *, lenient: bool = False, ragged: bool = False
) -> Array:
    """The cells as `column` describes them, perhaps as a read-only view.

    The result is an object array with an array for each row if `ragged` is set, or if `lenient` is set and
    the rows differ in length.
    """
    array = one_chunk(cells)
    if isinstance(array, pa.NumericArray) and not array.null_count:
        # With many scalar columns, the general path below would cost as much as reading them.
        return decode_scalars(column.name, array, column.dtype, None)
    if isinstance(column.on_null, str) and (nulls := count_nulls(array)):
        raise null_error(column.name, nulls, len(array), can_drop=column.on_null != "drop")
    if isinstance(array.type, pa.FixedShapeTensorType):
        flat = replace(column, shape=(array.type.storage_type.list_size,), pad_to=None)
        values = decode_dense(array, flat).reshape(len(array), *array.type.shape)
        return np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in tensor_axes(array.type))))
    if not ragged:
        try:
            return decode_dense(array, column)
        except RaggedError:
            if not lenient:
                raise
    return decode_ragged(array, column)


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
    """A name without the backticks that Spark wants around one with a dot."""
    return name[1:-1].replace("``", "`") if len(name) > 2 and name[0] == name[-1] == "`" else name


def _check_dtype(argument: str, value: Any, kinds: str, expected: str) -> None:
    try:
        accepted = value is not None and np.dtype(value).kind in kinds
    except TypeError:
        accepted = False
    if not accepted:
        raise ValueError(f"{argument} must be {expected}; got {value!r}.")
