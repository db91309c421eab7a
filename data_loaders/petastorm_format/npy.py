"""Arrays from `.npy` and `.npz` bytes. Sizes are checked before memory is taken, and pickles are refused."""

import math
import zipfile
from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from data_loaders.petastorm_format import errors

_MAX_HEADER_BYTES = 10_000  # NumPy's own bound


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
    if len(shape) > errors.MAX_DIMENSIONS or min(shape, default=0) < 0:
        raise ValueError(f"its shape is negative or has more than {errors.MAX_DIMENSIONS} dimensions")
    return shape, fortran_order, dtype


def _check_size(size: int) -> None:
    if size > errors.MAX_CELL_BYTES:
        raise ValueError(f"it would decode to {size:,} bytes, and the limit is {errors.MAX_CELL_BYTES:,}")
