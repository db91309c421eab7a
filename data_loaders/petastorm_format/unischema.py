"""A schema that gives each column a NumPy type, a shape and a codec."""

import re
from collections import OrderedDict, namedtuple
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from data_loaders.decode.rows import make_batch
from data_loaders.petastorm_format.codecs import SparkType, UnischemaField, struct_type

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


class Unischema:
    """An ordered set of fields, each of which is also an attribute: `schema.image`."""

    def __init__(self, name: str, fields: Iterable[UnischemaField]) -> None:
        self._name = name
        self._fields: OrderedDict[str, UnischemaField] = OrderedDict()
        for field in fields:
            if field.name in self._fields:
                raise ValueError(f"Schema {name!r} has two fields named {field.name!r}. Rename one.")
            self._fields[field.name] = field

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
        return struct_type({f.name: (_spark_type(f), bool(f.nullable)) for f in self._fields.values()})

    def make_namedtuple(self, **values: Any) -> Any:
        """One row, of the type that a reader with this schema yields."""
        if values.keys() != self._fields.keys():
            raise TypeError(f"Expected a value for each of {list(self._fields)}, but got {list(values)}.")
        return _row(tuple(self._fields), [values[name] for name in self._fields])

    def _get_namedtuple(self) -> Any:
        """Programs written for Petastorm call this, despite its name."""
        return row_type(tuple(self._fields))

    def __repr__(self) -> str:
        return f"Unischema({self._name!r}, [\n" + "".join(f"  {f},\n" for f in self._fields.values()) + "])"


def name_of(schema: Unischema) -> str:
    """A schema's name. It cannot be `schema.name`, which means a field called "name"."""
    return schema._name


def match_unischema_fields(schema: Unischema, field_regex: Iterable[str] | None) -> list[UnischemaField]:
    """The fields whose whole name matches a pattern, in the schema's order.

    A pattern that is exactly a field's name, such as "a+b" or "a.b", means that field alone.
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
