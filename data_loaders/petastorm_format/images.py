"""PNG and JPEG files to and from grey `(H, W)` or RGB `(H, W, 3)` arrays, at their own bit depth.

Pillow would silently cut a 16-bit RGB PNG to 8 bits, so those "deep" files are handled here. PNG's filters
never mix the high and low bytes of a sample. The filtered high bytes are therefore an 8-bit image of their
own, and so are the low ones, and Pillow can decode each.
"""

import importlib
import struct
import zlib
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_loaders.petastorm_format import errors

_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_RGB = 2
_SUBTRACT_LEFT = 1


_FORMATS = {"png": "PNG", "jpeg": "JPEG", "jpg": "JPEG"}
_PNG_START = _SIGNATURE + b"\x00\x00\x00\rIHDR"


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
        return _encode_deep(image)
    stream = BytesIO()
    _pillow().fromarray(image).save(stream, file_format, quality=quality)
    return stream.getvalue()


def decode_image(data: bytes) -> NDArray[Any]:
    if data[:16] == _PNG_START:
        width, height = struct.unpack(">II", data[16:24])
        _check_pixels(width, height)
        if _is_deep_rgb(data):
            high, low = map(decode_image, _halves(data, width, height))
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


def _is_deep_rgb(png: bytes) -> bool:
    return png[24:26] == bytes([16, _RGB])


def _halves(png: bytes, width: int, height: int) -> list[bytes]:
    """The 8-bit PNG files of the high bytes and of the low bytes."""
    if png[26:29] != bytes(3):
        raise ValueError("it is an interlaced or damaged 16-bit colour PNG file, which is not read")
    size = height * (1 + 6 * width)
    pixels = b"".join(body for kind, body in _chunks(png) if kind == b"IDAT")
    filtered = zlib.decompressobj().decompress(pixels, size + 1)
    if len(filtered) != size or not width * height:
        raise ValueError("it is a damaged PNG file")
    lines = np.frombuffer(filtered, np.uint8).reshape(height, -1)
    return [_file(np.hstack([lines[:, :1], lines[:, first::2]]), width, 8, level=0) for first in (1, 2)]


def _encode_deep(image: NDArray[Any]) -> bytes:
    height, width, _ = image.shape
    samples = image.astype(">u2", order="C").view(np.uint8).reshape(height, -1)
    filters = np.full((height, 1), _SUBTRACT_LEFT, np.uint8)
    return _file(np.hstack([filters, samples[:, :6], samples[:, 6:] - samples[:, :-6]]), width, 16, level=6)


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    position, kind = len(_SIGNATURE), b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", png, position)
        body = png[position + 8 : position + 8 + length]
        if png[position : position + 12 + length] != _chunk(kind, body):
            raise ValueError("it is a damaged PNG file")
        yield kind, body
        position += 12 + length


def _file(lines: NDArray[Any], width: int, bits: int, level: int) -> bytes:
    header = struct.pack(">IIBB3x", width, len(lines), bits, _RGB)
    pixels = zlib.compress(lines.tobytes(), level)
    return _SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b"")


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(body, zlib.crc32(kind)))
