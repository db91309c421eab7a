"""Loads and dumps a dataset's stored Unischema, which is a pickle under Petastorm's own class names.

Both go through `inert_pickle`. Loading has an exact allow-list, and never runs anything.
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from data_loaders.petastorm_format.cell_files import MAX_DIMENSIONS
from data_loaders.petastorm_format.inert_pickle import Global, Instance, assemble, expect, parse
from data_loaders.petastorm_format.schema import (
    PARAMETERS,
    CompressedImageCodec,
    CompressedNdarrayCodec,
    DataframeColumnCodec,
    NdarrayCodec,
    ScalarCodec,
    SparkType,
    Unischema,
    UnischemaField,
    name_of,
)

UNISCHEMA_KEY = b"dataset-toolkit.unischema.v1"

_NUMPY_TYPES = (
    "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 longlong ulonglong float16 float32 float64 "
    "complex64 complex128 bytes_ str_ object_ datetime64 timedelta64"
)
# A type is written under the first of its names, which every NumPy knows.
VALUE_TYPES: dict[str, type] = {
    **{f"numpy.{name}": getattr(np, name) for name in _NUMPY_TYPES.split()},
    "numpy.bool": np.bool_,
    "numpy.string_": np.bytes_,
    "numpy.unicode_": np.str_,
    "decimal.Decimal": Decimal,
    **{f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str, bytes, object)},
}
_ALLOWED = frozenset(
    {
        *VALUE_TYPES,
        *(f"pyspark.sql.types.{name}" for name in PARAMETERS),
        "builtins.tuple",
        "collections.OrderedDict",
        "copyreg._reconstructor",
        "numpy.dtype",
        "petastorm.codecs.CompressedImageCodec",
        "petastorm.codecs.CompressedNdarrayCodec",
        "petastorm.codecs.NdarrayCodec",
        "petastorm.codecs.ScalarCodec",
        "petastorm.unischema.Unischema",
        "petastorm.unischema.UnischemaField",
        "pyspark.serializers._restore",
    }
)
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    **{
        f"av.{team}.dataset_toolkit.{module}": f"petastorm.{module}"
        for team in ("ml", "experimental.deepdrive")
        for module in ("codecs", "unischema")
    },
}
_PYTHON_2_TYPES = {"builtins.unicode": "builtins.str", "builtins.long": "builtins.int"}


class PetastormMetadataError(ValueError):
    """A dataset's stored schema is missing, damaged, over a limit, or names something not allowed."""


def load_unischema(footer_metadata: Mapping[bytes, bytes]) -> Unischema | None:
    """The schema in the footer of a `_common_metadata` file, or None. Raises `PetastormMetadataError`."""
    data = footer_metadata.get(UNISCHEMA_KEY)
    if data is None:
        for key in footer_metadata:
            if key.startswith(UNISCHEMA_KEY[:-1]):
                raise PetastormMetadataError(
                    f"The dataset's Petastorm schema is stored as {key!r}, and only {UNISCHEMA_KEY!r} is "
                    "known. Upgrade this package."
                )
        return None
    try:
        return _schema(parse(data, _allowed_name))
    except ValueError as error:
        raise PetastormMetadataError(
            f"The dataset's stored Petastorm schema is refused: {str(error)[:300]}. Write the dataset again "
            "with the four standard codecs, or remove its _common_metadata file to read the raw columns."
        ) from error


def _allowed_name(module: str, name: str) -> str:
    full_name = f"{_RENAMED_MODULES.get(module, module)}.{name}"
    full_name = _PYTHON_2_TYPES.get(full_name, full_name)
    if full_name not in _ALLOWED:
        raise ValueError(f"it names {full_name[:100]!r}, which is not on the allow-list")
    return full_name


def _unpack(value: Any) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """An object's class, constructor arguments and attributes, whichever protocol pickled it."""
    instance = expect(value, Instance)
    name, arguments = instance.maker.name, instance.arguments
    if name == "copyreg._reconstructor":
        kind, _, content = arguments
        name, arguments = expect(kind, Global).name, () if content is None else expect(content, tuple)
    elif name == "pyspark.serializers._restore":  # Old pyspark took over the pickling of every namedtuple.
        kind, _, content = arguments
        name, arguments = f"petastorm.unischema.{expect(kind, str)}", expect(content, tuple)
    return name, arguments, {} if instance.state is None else expect(instance.state, dict)


def _misplaced(name: str, wanted: str) -> ValueError:
    return ValueError(f"it has {name[:100]!r} where {wanted} belongs")


def _schema(value: Any) -> Unischema:
    name, _, state = _unpack(value)
    if name != "petastorm.unischema.Unischema":
        raise _misplaced(name, "a Unischema")
    stored = state.get("_fields")
    if isinstance(stored, dict):
        fields = list(stored.values())
    else:
        name, arguments, _ = _unpack(stored)
        if name != "collections.OrderedDict":
            raise _misplaced(name, "the fields")
        # Python 2 gave the pairs to the constructor, and Python 3 sets them one by one.
        pairs = _sequence(arguments[0]) if arguments else expect(stored, Instance).items.items()
        fields = [field for _, field in map(_sequence, pairs)]
    return Unischema(expect(state.get("_name"), str), map(_field, fields))


def _field(value: Any) -> UnischemaField:
    kind, arguments, _ = _unpack(value)
    if kind != "petastorm.unischema.UnischemaField":
        raise _misplaced(kind, "a UnischemaField")
    name, dtype, shape, codec, nullable = arguments
    sizes = () if shape is None else _sequence(shape)
    if len(sizes) > MAX_DIMENSIONS:
        raise ValueError(f"a shape has {len(sizes):,} dimensions, and the limit is {MAX_DIMENSIONS}")
    # Some schemas mark a dimension that varies with -1.
    shape = tuple(None if size in (None, -1) else _size(size) for size in sizes)
    return UnischemaField(expect(name, str), _value_type(dtype), shape, _codec(codec), bool(nullable))


def _value_type(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, Instance) and value.maker.name == "numpy.dtype" and value.arguments:
        code = expect(value.arguments[0], str)
        if not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16|[Mm]8|[SU][0-9]{1,6}", code):
            raise _misplaced(code, "a NumPy type")
        return np.dtype(code).type
    name = expect(value, Global).name
    if name not in VALUE_TYPES:
        raise _misplaced(name, "a NumPy type")
    return VALUE_TYPES[name]


def _codec(value: Any) -> DataframeColumnCodec | None:
    if value is None:
        return None
    name, _, state = _unpack(value)
    match name.removeprefix("petastorm.codecs."):
        case "NdarrayCodec":
            return NdarrayCodec()
        case "CompressedNdarrayCodec":
            return CompressedNdarrayCodec()
        case "CompressedImageCodec":
            extension = expect(state.get("_image_codec", ".png"), str)
            return CompressedImageCodec(extension[1:16], _size(state.get("_quality", 80)))
        case "ScalarCodec":
            return ScalarCodec(_spark_type(state.get("_spark_type")))
    raise _misplaced(name, "a codec")


def _spark_type(value: Any) -> SparkType:
    full_name, arguments, state = _unpack(value)
    name = full_name.removeprefix("pyspark.sql.types.")
    if name not in PARAMETERS:
        raise _misplaced(full_name, "a Spark type")
    values = dict(zip(PARAMETERS[name], arguments, strict=False))
    values.update((key, state[key]) for key in PARAMETERS[name] if key in state)
    read = {"elementType": _spark_type}
    return SparkType(name, tuple(read.get(key, _size)(values.get(key)) for key in PARAMETERS[name]))


def _sequence(value: Any) -> Any:
    return value if isinstance(value, list) else expect(value, tuple)


def _size(value: Any) -> int:
    size: int = expect(value, int)
    if not 0 <= size < 2**31:
        raise ValueError("it has a size that is negative or above 2**31")
    return size


def dump_unischema(schema: Unischema) -> bytes:
    """The value for `UNISCHEMA_KEY`. A schema that could not be loaded again is refused."""
    fields = {name: _dump_field(field) for name, field in schema.fields.items()}
    state: dict[str, Any] = {name: field for name, field in fields.items() if not hasattr(Unischema, name)}
    state.update(_name=name_of(schema), _fields=Instance(Global("collections.OrderedDict"), (), fields))
    data = assemble(Instance(Global("petastorm.unischema.Unischema"), (), state=state))
    load_unischema({UNISCHEMA_KEY: data})
    return data


def _dump_field(field: UnischemaField) -> Instance:
    shape, codec = tuple(field.shape or ()), _dump_codec(field)
    arguments = (field.name, _dump_value_type(field), shape, codec, bool(field.nullable))
    return Instance(Global("petastorm.unischema.UnischemaField"), arguments)


def _dump_value_type(field: UnischemaField) -> Global:
    kind = field.numpy_dtype.type if isinstance(field.numpy_dtype, np.dtype) else field.numpy_dtype
    for name, known in VALUE_TYPES.items():
        if kind is known:
            return Global(name)
    raise ValueError(
        f"Field {field.name!r} has the numpy_dtype {kind!r}, which cannot be stored. "
        "Use a NumPy scalar type, such as np.float32, or Decimal."
    )


def _dump_codec(field: UnischemaField) -> Instance | None:
    codec = field.codec
    if codec is None:
        return None
    if type(codec) not in (ScalarCodec, NdarrayCodec, CompressedNdarrayCodec, CompressedImageCodec):
        raise ValueError(
            f"Field {field.name!r} has the codec {type(codec).__name__}, and a stored schema may name only "
            "ScalarCodec, NdarrayCodec, CompressedNdarrayCodec and CompressedImageCodec. "
            "Store the bytes, and decode them in a TransformSpec."
        )
    state: dict[str, Any] = {}
    if isinstance(codec, ScalarCodec):
        state = {"_spark_type": _dump_spark_type(codec.stored_type)}
    elif isinstance(codec, CompressedImageCodec):
        state = {"_image_codec": f".{codec.image_codec}", "_quality": codec.quality}
    return Instance(Global(f"petastorm.codecs.{type(codec).__name__}"), (), state=state)


def _dump_spark_type(kind: SparkType) -> Instance:
    # A constructor call suits every pyspark, whereas the attributes differ between versions.
    arguments = (_dump_spark_type(part) if isinstance(part, SparkType) else part for part in kind.arguments)
    return Instance(Global(f"pyspark.sql.types.{kind.name}"), tuple(arguments))
