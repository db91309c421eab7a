"""PNG and JPEG files to and from grey `(H, W)` or RGB `(H, W, 3)` arrays, at their own bit depth."""

import importlib
import struct
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_loaders.petastorm_format import deep_png, errors

_FORMATS = {"png": "PNG", "jpeg": "JPEG", "jpg": "JPEG"}
_PNG_START = deep_png.SIGNATURE + b"\x00\x00\x00\rIHDR"


def encode_image(image: NDArray[Any], image_codec: str, quality: int) -> bytes:
    file_format = _FORMATS.get(image_codec.lower())
    if file_format is None:
        raise ValueError(f"image_codec must be 'png' or 'jpeg', but got {image_codec!r}")
    if image.ndim < 2 or image.shape[2:] not in ((), (3,)) or not image.size:
        raise ValueError(f"an image has the shape (H, W) or (H, W, 3), but got {image.shape}")
    depths = ("uint8", "uint16") if file_format == "PNG" else ("uint8",)
    if image.dtype.name not in depths:
        raise ValueError(
            f"{file_format} holds {' or '.join(depths)}, but got {image.dtype}; use NdarrayCodec"
        )
    _check_pixels(image.shape[1], image.shape[0])
    image = np.ascontiguousarray(image, image.dtype.name)
    if image.dtype == np.uint16 and image.ndim == 3:
        return deep_png.encode(image)
    stream = BytesIO()
    _pillow().fromarray(image).save(stream, file_format, quality=quality)
    return stream.getvalue()


def decode_image(data: bytes) -> NDArray[Any]:
    if data[:16] == _PNG_START:
        width, height = struct.unpack(">II", data[16:24])
        _check_pixels(width, height)
        if deep_png.is_deep_rgb(data):
            high, low = map(decode_image, deep_png.halves(data, width, height))
            return np.asarray(high.astype(np.uint16) << 8 | low)
    pillow = _pillow()
    try:
        image = pillow.open(BytesIO(data), formats=("PNG", "JPEG"))
    except pillow.UnidentifiedImageError:
        raise ValueError("it is not a PNG or JPEG file") from None
    with image:
        _check_pixels(*image.size)
        if "A" in image.getbands():
            raise ValueError("it has an alpha channel, and only grey and RGB images are read")
        if image.mode.startswith("I"):
            return np.array(image).astype(np.uint16, copy=False)
        mode = "L" if image.mode in ("1", "L") else "RGB"
        return np.array(image if image.mode == mode else image.convert(mode))


def _check_pixels(width: int, height: int) -> None:
    if width * height > errors.MAX_IMAGE_PIXELS:
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and the limit is {errors.MAX_IMAGE_PIXELS:,}"
        )


def _pillow() -> Any:
    try:
        return importlib.import_module("PIL.Image")
    except ImportError as error:
        raise ImportError(
            'Image columns need Pillow. Run: pip install "horovod-spark-ext[images]"'
        ) from error
