"""Pickles a Unischema under Petastorm's own class names, so that Petastorm reads it too.

`pickle.Pickler` writes only names that it can import, so the instructions are put together here.
"""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from data_loaders.petastorm_format.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
)
from data_loaders.petastorm_format.schema_reading import UNISCHEMA_KEY, VALUE_TYPES, load_unischema
from data_loaders.petastorm_format.spark_types import SparkType
from data_loaders.petastorm_format.unischema import Unischema, UnischemaField


def dump_unischema(schema: Unischema) -> bytes:
    """The value for `UNISCHEMA_KEY`. A schema that could not be loaded again is refused."""
    fields = {name: _field(field) for name, field in schema.fields.items()}
    state = {name: field for name, field in fields.items() if not hasattr(Unischema, name)}
    state["_name"] = _text(schema._name)
    state["_fields"] = _call("collections.OrderedDict") + _set_items(fields)
    data = pickle.PROTO + b"\x02" + _object("petastorm.unischema.Unischema", state) + pickle.STOP
    load_unischema({UNISCHEMA_KEY: data})
    return data


def _field(field: UnischemaField) -> bytes:
    return _call(
        "petastorm.unischema.UnischemaField",
        _text(field.name),
        _value_type(field),
        _tuple(*map(_number, field.shape or ())),
        _codec(field),
        _number(bool(field.nullable)),
    )


def _value_type(field: UnischemaField) -> bytes:
    kind = field.numpy_dtype.type if isinstance(field.numpy_dtype, np.dtype) else field.numpy_dtype
    for name, known in VALUE_TYPES.items():
        if kind is known:
            return _global(name)
    raise ValueError(
        f"Field {field.name!r} has the numpy_dtype {kind!r}, which cannot be stored. "
        "Use a NumPy scalar type, such as np.float32, or Decimal."
    )


def _codec(field: UnischemaField) -> bytes:
    codec = field.codec
    if codec is None:
        return pickle.NONE
    if type(codec) not in (ScalarCodec, NdarrayCodec, CompressedNdarrayCodec, CompressedImageCodec):
        raise ValueError(
            f"Field {field.name!r} has the codec {type(codec).__name__}, and a stored schema may name only "
            "ScalarCodec, NdarrayCodec, CompressedNdarrayCodec and CompressedImageCodec. "
            "Store the bytes, and decode them in a TransformSpec."
        )
    state = {}
    if isinstance(codec, ScalarCodec):
        state = {"_spark_type": _spark_type(codec.stored_type)}
    elif isinstance(codec, CompressedImageCodec):
        state = {"_image_codec": _text(f".{codec.image_codec}"), "_quality": _number(codec.quality)}
    return _object(f"petastorm.codecs.{type(codec).__name__}", state)


def _spark_type(kind: SparkType) -> bytes:
    # A constructor call suits every pyspark, whereas the attributes differ between versions.
    arguments = (
        _spark_type(part) if isinstance(part, SparkType) else _number(part) for part in kind.arguments
    )
    return _call(f"pyspark.sql.types.{kind.name}", *arguments)


def _object(name: str, state: Mapping[str, bytes]) -> bytes:
    return _global(name) + _tuple() + pickle.NEWOBJ + pickle.EMPTY_DICT + _set_items(state) + pickle.BUILD


def _call(name: str, *arguments: bytes) -> bytes:
    return _global(name) + _tuple(*arguments) + pickle.REDUCE


def _global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def _set_items(items: Mapping[str, bytes]) -> bytes:
    return pickle.MARK + b"".join(_text(key) + value for key, value in items.items()) + pickle.SETITEMS


def _tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _text(text: str) -> bytes:
    encoded = text.encode()
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


def _number(value: Any) -> bytes:
    if value is None:
        return pickle.NONE
    if isinstance(value, bool):
        return pickle.NEWTRUE if value else pickle.NEWFALSE
    return pickle.INT + f"{int(value)}\n".encode()
