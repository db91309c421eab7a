"""Verifies the checksums of Parquet pages, for pyarrow 14 and for Petastorm, neither of which can."""

import zlib
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

_HEADER_BYTES = 4096
_MOST_HEADER_BYTES = 16 << 20
# The fields of `PageHeader` in parquet.thrift, and the types of Thrift's compact protocol that it uses.
_COMPRESSED_SIZE, _CRC = 3, 4
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12


class PageChecksums:
    """Goes forwards through the pages of some columns of one row group."""

    def __init__(self, path: str, file: pa.NativeFile, chunks: Iterable[pq.ColumnChunkMetaData]) -> None:
        self._path, self._file = path, file
        self._spans = [range(start_of(each), start_of(each) + each.total_compressed_size) for each in chunks]
        self._offsets = [span.start for span in self._spans]

    def verify(self, fraction: float = 1.0) -> None:
        """Raises if a page in this first part of any column differs from its checksum."""
        for index, span in enumerate(self._spans):
            while self._offsets[index] < span.start + fraction * len(span):
                self._offsets[index] = self._after_page(self._offsets[index], span.stop)

    def _after_page(self, offset: int, stop: int) -> int:
        fields: dict[int, int] = {}
        for size in (_HEADER_BYTES, _MOST_HEADER_BYTES):  # A header may hold a page's longest text.
            try:
                fields, length = _struct(self._file.read_at(min(size, stop - offset), offset), 0)
                break
            except (IndexError, RecursionError):
                continue
        size = fields.get(_COMPRESSED_SIZE, -1)
        # A writer gives a checksum to all its pages or to none. The decoder reports a damaged header.
        if _CRC not in fields or not 0 <= size <= stop - offset:
            return stop
        if zlib.crc32(self._file.read_at(size, offset + length)) != fields[_CRC] % 2**32:
            raise damaged_error(self._path, f"the page at byte {offset:,} does not match its checksum")
        return offset + length + size


def start_of(chunk: pq.ColumnChunkMetaData) -> int:
    """The offset of a column chunk's first page, or 0 if it has none."""
    return int(min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0))


def damaged_error(path: str, reason: str) -> ValueError:
    return ValueError(
        f"{path} is truncated, damaged or not Parquet ({reason}). "
        "Write it again, or move it out of the dataset."
    )


def _struct(data: bytes, position: int) -> tuple[dict[int, int], int]:
    """A struct's own integer fields, and where it ends. Raises IndexError for what it cannot read."""
    fields, field = {}, 0
    while head := data[position]:
        step, kind, position = head >> 4, head & 15, position + 1
        field += step
        if not step:
            field, position = _signed(data, position)
        if kind in _INTEGERS:
            fields[field], position = _signed(data, position)
        elif kind == _BINARY:
            position = sum(_unsigned(data, position))
        elif kind == _STRUCT:
            _, position = _struct(data, position)
        elif kind not in _BOOLEANS:
            raise IndexError(kind)
    return fields, position + 1


def _unsigned(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value, position + index + 1
    raise IndexError(position)


def _signed(data: bytes, position: int) -> tuple[int, int]:
    value, position = _unsigned(data, position)
    return (value >> 1) ^ -(value & 1), position
