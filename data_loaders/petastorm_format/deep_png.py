"""RGB PNG files of 16 bits, which Pillow would cut to 8 without a word.

PNG's filters never mix the high and low bytes of a sample. The filtered high bytes are therefore an 8-bit
image of their own, and so are the low ones, and Pillow can decode each.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_RGB = 2
_SUBTRACT_LEFT = 1


def is_deep_rgb(png: bytes) -> bool:
    return png[24:26] == bytes([16, _RGB])


def halves(png: bytes, width: int, height: int) -> list[bytes]:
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


def encode(image: NDArray[Any]) -> bytes:
    height, width, _ = image.shape
    samples = image.astype(">u2", order="C").view(np.uint8).reshape(height, -1)
    filters = np.full((height, 1), _SUBTRACT_LEFT, np.uint8)
    return _file(np.hstack([filters, samples[:, :6], samples[:, 6:] - samples[:, :-6]]), width, 16, level=6)


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    position, kind = len(SIGNATURE), b""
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
    return SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b"")


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(body, zlib.crc32(kind)))
