"""PNG and JPEG files to and from grey `(H, W)` or RGB `(H, W, 3)` arrays, at their own bit depth.

Pillow cuts 16-bit colour to 8 bits without a word, so that one kind of image goes through OpenCV.
"""

import importlib
import struct
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_loaders.petastorm_format import limits

_FORMATS = {"png": "PNG", "jpeg": "JPEG", "jpg": "JPEG"}
_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_RGB_16_BITS = b"\x10\x02"  # bit depth and colour type, in the PNG header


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
        _, encoded = _opencv().imencode(".png", np.ascontiguousarray(image[:, :, ::-1]))
        return bytes(encoded)
    stream = BytesIO()
    _pillow().fromarray(image).save(stream, file_format, quality=quality)
    return stream.getvalue()


def decode_image(data: bytes) -> NDArray[Any]:
    if data[:16] == _PNG_START:
        _check_pixels(*struct.unpack(">II", data[16:24]))
        if data[24:26] == _RGB_16_BITS:
            cv2 = _opencv()
            bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            if bgr is None:
                raise ValueError("it is a damaged PNG file")
            return np.ascontiguousarray(bgr[:, :, 2::-1])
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
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and the limit is {limits.MAX_IMAGE_PIXELS:,}"
        )


def _pillow() -> Any:
    return _library("PIL.Image", "Image columns need Pillow: pip install pillow")


def _opencv() -> Any:
    return _library("cv2", "16-bit colour images need OpenCV: pip install opencv-python-headless")


def _library(module: str, advice: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(advice) from error
