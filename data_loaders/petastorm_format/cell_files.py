"""The files that Petastorm keeps in a cell: `.npy` and `.npz` arrays, and grey or RGB PNG and JPEG images.

Sizes are checked before memory is taken, so that a small damaged or hostile file cannot use up a worker's
memory. Pickles are refused.

Pillow would silently cut a 16-bit RGB PNG to 8 bits, so those "deep" files are handled here. PNG's filters
never mix the high and low bytes of a sample. The filtered high bytes are therefore an 8-bit image of their
own, and so are the low ones, and Pillow can decode each.
"""

import contextlib
import importlib
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import cache, lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

MAX_DIMENSIONS = 31  # NumPy 1 allows 32, and a batch adds one.
MAX_IMAGE_PIXELS = 8192 * 8192
MAX_CELL_BYTES = 2**30

_MAX_HEADER_BYTES = 10_000  # NumPy's own bound.
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB = 2
_DEEP_RGB = bytes([16, _RGB])  # The bit depth and the colour type in a PNG's header.
_SUBTRACT_LEFT = 1
_FORMATS = {"png": "PNG", "jpeg": "JPEG", "jpg": "JPEG"}
_JPEG_START = b"\xff\xd8\xff"
_PNG_START = _SIGNATURE + b"\x00\x00\x00\rIHDR"


def read_npy(data: bytes) -> NDArray[Any]:
    if data[:6] != npy_format.MAGIC_PREFIX:
        raise ValueError("it is not a .npy file")
    length_end = 10 if data[6:7] == b"\x01" else 12
    header_bytes = int.from_bytes(data[8:length_end], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError(f"its header has {header_bytes:,} bytes, and the limit is {_MAX_HEADER_BYTES:,}")
    start = length_end + header_bytes
    shape, fortran_order, dtype = _parse_header(bytes(data[:start]))
    count = math.prod(shape)
    _check_size(count * max(dtype.itemsize, 1))
    if count * dtype.itemsize > len(data) - start:
        raise ValueError(
            f"its header promises {count * dtype.itemsize:,} bytes, but {len(data) - start:,} follow"
        )
    if count * dtype.itemsize == 0:
        return np.zeros(shape, dtype)
    stored = np.frombuffer(data, dtype, count, start).reshape(shape, order="F" if fortran_order else "C")
    return stored.astype(dtype.newbyteorder("="), order="C")


def read_npz(data: bytes) -> NDArray[Any]:
    with zipfile.ZipFile(BytesIO(data)) as archive:
        member = archive.getinfo("arr.npy")
        # zipfile bounds the output of deflate as it goes, but not that of bzip2 or LZMA.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed with a method other than deflate")
        _check_size(member.file_size)
        with archive.open(member) as stream:
            return read_npy(stream.read(member.file_size))


# Parsing costs more than copying a small array, and a column's cells mostly share one header.
@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = BytesIO(header)
    version = npy_format.read_magic(stream)
    if version not in ((1, 0), (2, 0)):
        raise ValueError(f"it has .npy version {version[0]}.{version[1]}, and only 1.0 and 2.0 are read")
    read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
        raise ValueError(f"its shape is negative or has more than {MAX_DIMENSIONS} dimensions")
    return shape, fortran_order, dtype


def _check_size(size: int) -> None:
    if size > MAX_CELL_BYTES:
        raise ValueError(f"it would decode to {size:,} bytes, and the limit is {MAX_CELL_BYTES:,}")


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
        if data[24:26] == _DEEP_RGB:
            high, low = map(decode_image, _halves(data, width, height))
            return np.asarray(high.astype(np.uint16) << 8 | low)
    if data[:3] == _JPEG_START and (pixels := _fast_jpeg(data)) is not None:
        return pixels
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


def _fast_jpeg(data: bytes) -> NDArray[Any] | None:
    """Decode an ordinary, undamaged file with simplejpeg. Any other is left to Pillow.

    Both run libjpeg-turbo's exact transform and upsampling, so a model gets the same pixels from either.
    """
    if (simplejpeg := _simplejpeg()) is not None:
        with contextlib.suppress(ValueError, KeyError):  # The second is for a sampling that it cannot name.
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in ("Gray", "YCbCr") and width * height <= MAX_IMAGE_PIXELS:
                wanted = "GRAY" if colours == "Gray" else "RGB"
                pixels: NDArray[Any] = simplejpeg.decode_jpeg(data, wanted, fastdct=False, fastupsample=False)
                return pixels[:, :, 0] if colours == "Gray" else pixels
    return None


@cache
def _simplejpeg() -> Any:
    try:
        return importlib.import_module("simplejpeg")
    except ImportError:
        return None


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"it has {width:,} x {height:,} pixels, and the limit is {MAX_IMAGE_PIXELS:,}")


def _pillow() -> Any:
    try:
        return importlib.import_module("PIL.Image")
    except ImportError as error:
        raise ImportError(
            'Image columns need Pillow. Run: pip install "horovod-spark-ext[images]"'
        ) from error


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
