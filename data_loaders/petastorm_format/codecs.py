"""How a field's values are kept in a Parquet column."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from decimal import Decimal
from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from data_loaders.petastorm_format.errors import DecodeFieldError
from data_loaders.petastorm_format.images import decode_image, encode_image
from data_loaders.petastorm_format.npy import read_npy, read_npz
from data_loaders.petastorm_format.spark_types import SparkType

if TYPE_CHECKING:
    from data_loaders.petastorm_format.unischema import UnischemaField

_PYTHON_TYPES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("ByteType", "ShortType", "IntegerType", "LongType"), int),
    **dict.fromkeys(("FloatType", "DoubleType"), float),
    "BooleanType": bool,
}


class DataframeColumnCodec(ABC):
    """The base of the four codecs. `decode` gives a value or raises `DecodeFieldError`."""

    @abstractmethod
    def encode(self, unischema_field: "UnischemaField", value: Any) -> Any:
        """The cell that Spark stores for `value`."""

    @abstractmethod
    def decode(self, unischema_field: "UnischemaField", value: Any) -> Any:
        """The value that a stored cell holds."""

    def spark_dtype(self) -> Any:
        """The column's pyspark type."""
        return SparkType("BinaryType").to_pyspark()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class NdarrayCodec(DataframeColumnCodec):
    """An array as a `.npy` file."""

    def encode(self, unischema_field: "UnischemaField", value: NDArray[Any]) -> bytearray:
        stream = BytesIO()
        np.save(stream, _checked_array(unischema_field, value), allow_pickle=False)
        return bytearray(stream.getbuffer())

    def decode(self, unischema_field: "UnischemaField", value: bytes) -> Any:
        return _decoded(unischema_field, read_npy, value)


class CompressedNdarrayCodec(DataframeColumnCodec):
    """An array as a deflated `.npz` file."""

    def encode(self, unischema_field: "UnischemaField", value: NDArray[Any]) -> bytearray:
        stream = BytesIO()
        np.savez_compressed(stream, arr=_checked_array(unischema_field, value))
        return bytearray(stream.getbuffer())

    def decode(self, unischema_field: "UnischemaField", value: bytes) -> Any:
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

    def encode(self, unischema_field: "UnischemaField", value: NDArray[Any]) -> bytearray:
        image = _checked_array(unischema_field, value)
        try:
            return bytearray(encode_image(image, self.image_codec, self._quality))
        except ValueError as error:
            raise ValueError(f"Field {unischema_field.name!r} cannot be encoded: {error}.") from error

    def decode(self, unischema_field: "UnischemaField", value: bytes) -> Any:
        return _decoded(unischema_field, decode_image, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.image_codec!r}, {self._quality})"


class ScalarCodec(DataframeColumnCodec):
    """A single value in a native column of `spark_type`, read back as the field's `numpy_dtype`."""

    def __init__(self, spark_type: Any) -> None:
        self.stored_type = SparkType.of(spark_type)

    def encode(self, unischema_field: "UnischemaField", value: Any) -> Any:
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

    def decode(self, unischema_field: "UnischemaField", value: Any) -> Any:
        return decode_native(unischema_field, value)

    def spark_dtype(self) -> Any:
        return self.stored_type.to_pyspark()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stored_type})"


def python_scalar(value: np.generic | NDArray[Any]) -> Any:
    # item() of a nanosecond time is an integer, which Spark would not take for a timestamp.
    return (value.astype("M8[us]") if value.dtype == "M8[ns]" else value).item()


def decode_native(field: "UnischemaField", value: Any) -> Any:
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


def _decoded(field: "UnischemaField", read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return read(value)
    except ImportError:
        raise
    except Exception as error:  # The decoders underneath raise a dozen kinds on damaged input.
        raise DecodeFieldError(
            f"A cell of column {field.name!r} cannot be decoded: {str(error)[:300].rstrip('.')}. "
            "Rewrite the dataset, or leave the column out."
        ) from error


def _checked_array(field: "UnischemaField", value: Any) -> NDArray[Any]:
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
