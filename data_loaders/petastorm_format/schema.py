"""A Petastorm schema, its fields, and the codecs that keep their values in Parquet columns.

Spark's types are held as plain data, so that a schema can be read where pyspark is not installed. Only the
functions that return pyspark's objects import it.
"""

import re
from abc import ABC, abstractmethod
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from io import BytesIO
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_loaders.decode.arrow import (
    element_type,
    is_bytes,
    is_instant,
    is_number,
    is_text,
    numpy_dtype,
    objects,
)
from data_loaders.decode.rows import make_batch, stack_cells
from data_loaders.petastorm_format.cell_files import (
    MAX_CELL_BYTES,
    decode_image,
    encode_image,
    read_npy,
    read_npz,
)
from data_loaders.user_warnings import warn

MAX_COLUMN_BYTES = 4 * 2**30  # Of the cells that are decoded together.

_PLAIN = "Binary Boolean Byte Date Double Float Integer Long Null Short String Timestamp TimestampNTZ"

# The attributes that are also each type's constructor arguments.
PARAMETERS: dict[str, tuple[str, ...]] = {
    **{f"{name}Type": () for name in _PLAIN.split()},
    "ArrayType": ("elementType", "containsNull"),
    "CharType": ("length",),
    "DecimalType": ("precision", "scale"),
    "VarcharType": ("length",),
}

_PYTHON_TYPES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("ByteType", "ShortType", "IntegerType", "LongType"), int),
    **dict.fromkeys(("FloatType", "DoubleType"), float),
    "BooleanType": bool,
}

_SPARK_TYPES = {
    "bool": "BooleanType",
    "int8": "ByteType",
    "uint8": "ShortType",
    "int16": "ShortType",
    "uint16": "IntegerType",
    "int32": "IntegerType",
    "uint32": "LongType",
    "int64": "LongType",
    "float32": "FloatType",
    "float64": "DoubleType",
    "str": "StringType",
    "bytes": "StringType",
}
_IDENTITY = attrgetter("name", "numpy_dtype", "shape", "nullable")  # What makes two fields equal.


class DecodeFieldError(ValueError, RuntimeError):
    """A cell is damaged or over a limit. Also a `RuntimeError`, because Petastorm's is."""


class UnischemaField(NamedTuple):
    """One column. The shape `()` is a scalar, and a `None` dimension varies. Equality ignores the codec."""

    name: str
    numpy_dtype: Any
    shape: tuple[int | None, ...]
    codec: "DataframeColumnCodec | None" = None
    nullable: bool = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnischemaField) and _IDENTITY(self) == _IDENTITY(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name)


class Unischema:
    """An ordered set of fields, each of which is also an attribute: `schema.image`.

    Args:
        name: The schema's name.
        fields: Its `UnischemaField` objects.

    Raises:
        ValueError: Two fields have one name.
    """

    def __init__(self, name: str, fields: Iterable[UnischemaField]) -> None:
        self._name = name
        self._fields: OrderedDict[str, UnischemaField] = OrderedDict()
        for field in fields:
            if field.name in self._fields:
                raise ValueError(f"Schema {name!r} has two fields named {field.name!r}. Rename one.")
            self._fields[field.name] = field

    @classmethod
    def from_arrow_schema(cls, parquet_dataset: Any, omit_unsupported_fields: bool = True) -> "Unischema":
        """Infer the fields of plain Parquet, with no codecs, as `make_batch_reader` does.

        Args:
            parquet_dataset: A `pyarrow.parquet.ParquetDataset`, a `reader.dataset`, or a pyarrow schema.
            omit_unsupported_fields: Leave out structs and maps with a warning, rather than refuse them.

        Raises:
            TypeError: The argument has no Arrow schema.
            ValueError: A column's type is unsupported, and may not be omitted.
        """
        found = (getattr(parquet_dataset, name, None) for name in ("arrow_schema", "schema"))
        stored = next((each for each in (parquet_dataset, *found) if isinstance(each, pa.Schema)), None)
        if stored is None:
            raise TypeError(
                f"Expected a pyarrow ParquetDataset or Schema, but got {type(parquet_dataset).__name__}."
            )
        fields = list(map(inferred_field, stored))
        if unsupported := [field.name for field in fields if field.numpy_dtype is object]:
            problem = f"No NumPy type holds the columns {unsupported}"
            if not omit_unsupported_fields:
                raise ValueError(f"{problem}. Pass omit_unsupported_fields=True to leave them out.")
            warn(f"{problem}, so the schema leaves them out.")
        return cls("inferred_schema", [field for field in fields if field.name not in unsupported])

    @property
    def fields(self) -> OrderedDict[str, UnischemaField]:
        return self._fields

    def __getattr__(self, name: str) -> UnischemaField:
        # Unpickling asks for attributes before there are any.
        fields: dict[str, UnischemaField] = self.__dict__.get("_fields", {})
        if name not in fields:
            raise AttributeError(f"The schema has no field {name!r}. Its fields are {list(fields)}.")
        return fields[name]

    def create_schema_view(self, fields: Iterable[UnischemaField | str]) -> "Unischema":
        """Return a schema of some of the fields.

        Args:
            fields: Fields, which come first in the result, or regular expressions that match whole names.

        Raises:
            ValueError: An entry is neither one of this schema's fields nor a regular expression.
        """
        exact, patterns = [], []
        for field in fields:
            if isinstance(field, str):
                patterns.append(field)
            elif isinstance(field, tuple) and getattr(field, "name", None) in self._fields:
                exact.append(field.name)
            else:
                raise ValueError(
                    f"Expected a regular expression or one of the fields {list(self._fields)}, "
                    f"but got {field!r}."
                )
        names = dict.fromkeys(exact + [field.name for field in match_unischema_fields(self, patterns)])
        return Unischema(f"{self._name}_view", [self._fields[name] for name in names])

    def as_spark_schema(self) -> Any:
        """The `StructType` of the rows that `dict_to_spark_row` makes."""
        from pyspark.sql.types import StructField, StructType

        return StructType(
            [StructField(f.name, _spark_type(f), bool(f.nullable)) for f in self._fields.values()]
        )

    def make_namedtuple(self, **values: Any) -> Any:
        """One row, of the type that a reader with this schema yields.

        Raises:
            TypeError: `values` does not have exactly the schema's fields.
        """
        if values.keys() != self._fields.keys():
            raise TypeError(f"Expected a value for each of {list(self._fields)}, but got {list(values)}.")
        return _row(tuple(self._fields), [values[name] for name in self._fields])

    def make_namedtuple_tf(self, *args: Any, **values: Any) -> Any:
        """One row, from a value or a tensor for each field, by position or by name."""
        return self._get_namedtuple()(*args, **values)

    def _get_namedtuple(self) -> Any:
        """Programs written for Petastorm call this, despite its name."""
        return row_type(tuple(self._fields))

    def __repr__(self) -> str:
        return f"Unischema({self._name!r}, [\n" + "".join(f"  {f},\n" for f in self._fields.values()) + "])"


def inferred_field(stored: pa.Field) -> UnischemaField:
    """A column's field where no Unischema declares one. Structs and maps have the type `object`."""
    element, depth = element_type(stored.type)
    kind: type = object
    if is_number(element):
        kind = numpy_dtype(element).type
    elif pa.types.is_decimal(element):
        kind = Decimal
    elif is_instant(element):
        kind = np.datetime64
    elif is_text(element):
        kind = np.str_
    elif is_bytes(element):
        kind = np.bytes_
    return UnischemaField(stored.name, kind, (None,) * depth, None, stored.nullable)


def name_of(schema: Unischema) -> str:
    """A schema's name. It cannot be `schema.name`, which means a field called "name"."""
    return schema._name  # noqa: SLF001


def match_unischema_fields(schema: Unischema, field_regex: Iterable[str] | None) -> list[UnischemaField]:
    """The fields whose whole name matches a pattern, in the schema's order.

    A pattern that is exactly a field's name, such as "a+b" or "a.b", means that field alone.

    Raises:
        ValueError: An entry of `field_regex` is neither a field's name nor a regular expression.
    """
    names: set[str] = set()
    for pattern in field_regex or ():
        if pattern in schema.fields:
            names.add(pattern)
            continue
        try:
            names.update(filter(re.compile(pattern).fullmatch, schema.fields))
        except re.error as error:
            raise ValueError(f"{pattern!r} is neither a field nor a regular expression: {error}.") from None
    return [field for name, field in schema.fields.items() if name in names]


def _row(names: tuple[str, ...], values: Iterable[Any]) -> Any:
    return row_type(names)(*values)


@cache
def row_type(names: tuple[str, ...]) -> Any:
    """The picklable namedtuple class of rows with these fields."""
    try:
        base = namedtuple("Row", names)  # type: ignore[misc]
    except ValueError:  # A name that is no identifier.
        return type(make_batch(dict.fromkeys(names, np.empty(0))))
    # No module holds the class, so pickle could not find it by name.
    return type("Row", (base,), {"__slots__": (), "__reduce__": lambda row: (_row, (names, tuple(row)))})


def _spark_type(field: UnischemaField) -> Any:
    if field.codec is not None:
        return field.codec.spark_dtype()
    name = _SPARK_TYPES.get(np.dtype(field.numpy_dtype).name)
    if field.shape or name is None:
        raise ValueError(
            f"Field {field.name!r} has no codec, and no Spark type holds {field.numpy_dtype} of shape "
            f"{field.shape}. Give it NdarrayCodec() for an array, or ScalarCodec(spark_type)."
        )
    return SparkType(name).to_pyspark()


class DataframeColumnCodec(ABC):
    """The base of the four codecs."""

    @abstractmethod
    def encode(self, unischema_field: UnischemaField, value: Any) -> Any:
        """Return the cell that Spark stores for `value`.

        Raises:
            ValueError: The value has another type or shape than `unischema_field` declares.
        """

    @abstractmethod
    def decode(self, unischema_field: UnischemaField, value: Any) -> Any:
        """Return the value that a stored cell of `unischema_field` holds.

        Raises:
            DecodeFieldError: The cell is damaged, or over a limit.
        """

    def spark_dtype(self) -> Any:
        """The column's pyspark type."""
        return SparkType("BinaryType").to_pyspark()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class NdarrayCodec(DataframeColumnCodec):
    """An array as a `.npy` file."""

    def encode(self, unischema_field: UnischemaField, value: NDArray[Any]) -> bytearray:
        stream = BytesIO()
        np.save(stream, _checked_array(unischema_field, value), allow_pickle=False)
        return bytearray(stream.getbuffer())

    def decode(self, unischema_field: UnischemaField, value: bytes) -> Any:
        return _decoded(unischema_field, read_npy, value)


class CompressedNdarrayCodec(DataframeColumnCodec):
    """An array as a deflated `.npz` file."""

    def encode(self, unischema_field: UnischemaField, value: NDArray[Any]) -> bytearray:
        stream = BytesIO()
        np.savez_compressed(stream, arr=_checked_array(unischema_field, value))
        return bytearray(stream.getbuffer())

    def decode(self, unischema_field: UnischemaField, value: bytes) -> Any:
        return _decoded(unischema_field, read_npz, value)


class CompressedImageCodec(DataframeColumnCodec):
    """A grey `(H, W)` or RGB `(H, W, 3)` image, as "png" (8 or 16 bits) or "jpeg" (8 bits, at `quality`)."""

    def __init__(self, image_codec: str = "png", quality: int = 80) -> None:
        self._image_codec = f".{image_codec}"
        self._quality = quality

    @property
    def image_codec(self) -> str:
        return self._image_codec[1:]

    @property
    def quality(self) -> int:
        return self._quality

    def encode(self, unischema_field: UnischemaField, value: NDArray[Any]) -> bytearray:
        image = _checked_array(unischema_field, value)
        try:
            return bytearray(encode_image(image, self.image_codec, self._quality))
        except ValueError as error:
            raise ValueError(f"Field {unischema_field.name!r} cannot be encoded: {error}.") from error

    def decode(self, unischema_field: UnischemaField, value: bytes) -> Any:
        return _decoded(unischema_field, decode_image, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.image_codec!r}, {self._quality})"


class ScalarCodec(DataframeColumnCodec):
    """A single value in a native column of `spark_type`, read back as the field's `numpy_dtype`."""

    def __init__(self, spark_type: Any) -> None:
        self.stored_type = SparkType.of(spark_type)

    def encode(self, unischema_field: UnischemaField, value: Any) -> Any:
        name, kind = unischema_field.name, self.stored_type.name
        if unischema_field.shape:
            raise ValueError(
                f"Field {name!r} has the shape {unischema_field.shape}, but ScalarCodec needs (). "
                "Use NdarrayCodec for arrays."
            )
        if not isinstance(value, (str, bytes, bytearray)) and np.ndim(value):
            raise TypeError(f"Field {name!r} holds a single value, but got a {type(value).__name__}.")
        if isinstance(value, (np.generic, np.ndarray)):
            value = python_scalar(value)
        if kind == "StringType" and not isinstance(value, str):
            raise ValueError(f"Field {name!r} is stored as a string, but got a {type(value).__name__}.")
        return _PYTHON_TYPES[kind](value) if kind in _PYTHON_TYPES else value

    def decode(self, unischema_field: UnischemaField, value: Any) -> Any:
        return decode_native(unischema_field, value)

    def spark_dtype(self) -> Any:
        return self.stored_type.to_pyspark()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stored_type})"


def python_scalar(value: np.generic | NDArray[Any]) -> Any:
    # item() of a nanosecond time is an integer, which Spark would not take for a timestamp.
    return (value.astype("M8[us]") if value.dtype == "M8[ns]" else value).item()


def is_native(field: UnischemaField) -> bool:
    """Whether the field is stored as an ordinary Parquet column, and not as encoded bytes."""
    return field.codec is None or isinstance(field.codec, ScalarCodec)


def decode_native(field: UnischemaField, value: Any) -> Any:
    """A native Parquet value as the field's `numpy_dtype`."""
    return _decoded(field, lambda cell: _cast(cell, field.numpy_dtype), value)


def _cast(value: Any, numpy_dtype: Any) -> Any:
    if numpy_dtype is None:
        return value
    if isinstance(value, list):
        return np.array(value, dtype=object if None in value else numpy_dtype)
    if numpy_dtype is Decimal:
        return Decimal(value)
    dtype = np.dtype(numpy_dtype)
    if dtype.kind == "S":
        # np.bytes_(n) would be n zero bytes.
        return np.bytes_(value if isinstance(value, (bytes, bytearray)) else str(value).encode())
    if dtype.kind == "U" and isinstance(value, bytes):
        value = value.decode()
    elif dtype.kind == "b" and isinstance(value, str):  # from a partition folder's name
        value = {"true": True, "false": False}[value.lower()]
    elif dtype.kind in "iu" and not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
        raise ValueError(f"{value} is out of range for {dtype}")
    return value if dtype.kind in "OV" else dtype.type(value)


def _decoded(field: UnischemaField, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except ImportError:
        raise
    except Exception as error:  # The decoders underneath raise a dozen kinds on damaged input.
        raise DecodeFieldError(
            f"A cell of column {field.name!r} cannot be decoded: {str(error)[:300].rstrip('.')}. "
            "Rewrite the dataset, or leave the column out."
        ) from error


def _checked_array(field: UnischemaField, value: Any) -> NDArray[Any]:
    expected = np.dtype(field.numpy_dtype)
    if not isinstance(value, np.ndarray) or value.dtype.type is not expected.type:
        found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise ValueError(f"Field {field.name!r} holds arrays of {expected.name}, but got {found}.")
    if value.dtype.hasobject:
        raise ValueError(f"Field {field.name!r} holds Python objects, which could be stored only as pickles.")
    sizes = zip(value.shape, field.shape, strict=False)
    if value.ndim != len(field.shape) or any(wanted and size and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"Field {field.name!r} has the shape {field.shape}, but got {value.shape}. "
            "Declare a dimension that varies as None."
        )
    return value


def decode_cells(field: UnischemaField, cells: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """One writable array with a row for each cell.

    Numbers, and arrays of one shape, are stacked. Anything else is an object array: text, decimals, arrays
    of different shapes, and any column with nulls, which decode to None. Raises `DecodeFieldError`.
    """
    dtype = np.dtype(object if field.numpy_dtype is None else field.numpy_dtype)
    if not len(cells):
        dense = dtype.kind in "biufc" and None not in field.shape
        return np.empty((0, *(size or 0 for size in field.shape)), dtype) if dense else objects([])
    if is_native(field) and not cells.null_count and _casts_whole(cells.type, dtype):
        try:
            numbers = cells.cast(pa.from_numpy_dtype(dtype), safe=dtype.kind != "f")
        except pa.ArrowException as error:
            raise DecodeFieldError(f"Column {field.name!r} is declared as {dtype}, but {error}.") from error
        return np.asarray(numbers, dtype=dtype).copy()  # Arrow's own memory is read-only.

    decode = decode_native if field.codec is None else field.codec.decode
    values = []
    size = 0
    for cell in cells.to_pylist():
        value = None if cell is None else decode(field, cell)
        values.append(value)
        size += getattr(value, "nbytes", 0)
        _check_size(field, size, len(cells))
        if len(values) == 1 and not cells.null_count and getattr(value, "shape", None) == field.shape != ():
            _check_size(field, size * len(cells), len(cells))
    return _stacked(field, values)


def _casts_whole(stored: pa.DataType, dtype: np.dtype[Any]) -> bool:
    if pa.types.is_integer(stored):
        return dtype.kind in "iu" or dtype in (np.float32, np.float64)
    if pa.types.is_floating(stored):
        return dtype in (np.float32, np.float64) and not pa.types.is_float16(stored)
    return bool(pa.types.is_boolean(stored)) and dtype.kind == "b"


def _stacked(field: UnischemaField, values: list[Any]) -> NDArray[Any]:
    dtypes = {value.dtype for value in values if isinstance(value, np.ndarray)}
    if len(dtypes) > 1:
        # Stacking text pads it to the longest, and stacking other mixed types would change values.
        widest = max(dtype.itemsize for dtype in dtypes)
        padded = widest * sum(np.size(value) for value in values)
        if {dtype.kind for dtype in dtypes} not in ({"S"}, {"U"}) or padded > MAX_CELL_BYTES:
            return objects(values)
    try:
        return stack_cells(values)
    except (ValueError, TypeError, OverflowError) as error:
        raise DecodeFieldError(
            f"The cells of column {field.name!r} do not make an array: {error}."
        ) from error


def _check_size(field: UnischemaField, size: int, rows: int) -> None:
    if size > MAX_COLUMN_BYTES:
        raise DecodeFieldError(
            f"{rows:,} cells of column {field.name!r} decode to {size:,} bytes or more, and the limit is "
            f"{MAX_COLUMN_BYTES:,}. Read fewer rows at a time."
        )


@dataclass(frozen=True)
class SparkType:
    """Stands in for `pyspark.sql.types.<name>(*arguments)`."""

    name: str
    arguments: tuple["int | SparkType", ...] = ()

    @classmethod
    def of(cls, spark_type: Any) -> "SparkType":
        if isinstance(spark_type, SparkType):
            return spark_type
        name = type(spark_type).__name__
        if name not in PARAMETERS:
            raise ValueError(
                f"spark_type must be an instance of one of {', '.join(sorted(PARAMETERS))}, such as "
                f"IntegerType(), but got {spark_type!r}."
            )
        values = [getattr(spark_type, parameter) for parameter in PARAMETERS[name]]
        return cls(name, tuple(value if isinstance(value, int) else cls.of(value) for value in values))

    def to_pyspark(self) -> Any:
        from pyspark.sql import types

        arguments = [value if isinstance(value, int) else value.to_pyspark() for value in self.arguments]
        return getattr(types, self.name)(*arguments)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.arguments))})"
