"""Reads a task's part of a Parquet scan with pyarrow, and gives the rows that Spark would have sent.

Spark has listed the files and divided them into partitions. What is left to prove is that both readers
decode a file alike, which holds for a closed list of types and values. Anything else raises `DoubtError`.
"""

from __future__ import annotations

import os
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_loaders.compat import HAS_CHECKSUMS, VERIFY_CHECKSUMS
from data_loaders.decode.arrow import as_arrow, is_list
from horovod_spark_ext.staging.sources.batches import BATCH_BYTES, BATCH_ROWS

# monotonically_increasing_id() keeps the partition above this many bits of row number.
ROW_BITS = 33
# Spark's old and new calendars agree in every time zone from 1900-01-02 on (SPARK-31404).
_FIRST_SAFE_DAY = -25_566
_MICROSECONDS_A_DAY = 86_400_000_000
_WIDE_OFFSETS = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}
_BUFFER_BYTES = 1 << 20
_CRC_HEADER_BYTES = 8


class DoubtError(Exception):
    """Spark might give other rows than pyarrow does, or fail. The message says why."""


class Split(NamedTuple):
    """A range of a file's bytes. It stands for the row groups whose middle lies in it."""

    path: str
    start: int
    stop: int
    file_size: int  # As Spark listed it.
    partition_values: Mapping[str, Any]


# The splits of each of Spark's partitions that one task reads, by the partition's index.
Share = dict[int, list[Split]]


@dataclass(frozen=True)
class ScanColumns:
    """The columns that staging's tasks expect, under the names that they have in the files."""

    schema: pa.Schema
    ends_with_flag: bool  # Whether the last is the validation column, which tasks expect as doubles.
    adds_row_ids: bool


def read_share(columns: ScanColumns, share: Share) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `StagingPlan.select` for one task.

    Raises:
        DoubtError: A file cannot be read, or Spark might read it differently.
    """
    try:
        for partition, splits in share.items():
            row_id = partition << ROW_BITS
            for arrays in (arrays for split in splits for arrays in _read_split(columns.schema, split)):
                rows = len(arrays[0])
                if columns.ends_with_flag:
                    arrays[-1] = arrays[-1].cast(pa.float64(), safe=False)
                elif columns.adds_row_ids:
                    arrays.append(as_arrow(np.arange(row_id, row_id + rows)))
                row_id += rows
                yield pa.RecordBatch.from_arrays(arrays, [str(number) for number in range(len(arrays))])
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DoubtError(f"pyarrow cannot read a file: {error}") from error


def open_split(schema: pa.Schema, split: Split) -> pq.ParquetFile:
    """Open a split's file, or raise `DoubtError` if it has changed or Spark would convert a column."""
    if os.path.getsize(split.path) != split.file_size:
        raise DoubtError("a file has changed since Spark listed it")
    # Without a buffer size, pyarrow holds a row group's whole column in memory.
    options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, **VERIFY_CHECKSUMS}
    file = pq.ParquetFile(split.path, coerce_int96_timestamp_unit="us", **options)
    stored, leaves = file.schema_arrow, {leaf.path: leaf for leaf in file.schema}
    if len({name.lower() for name in stored.names}) < len(stored) or len(leaves) < len(file.schema):
        raise DoubtError("a file has columns of the same name")
    leaves = {re.sub(r"\.list\.item\b", ".list.element", path): leaf for path, leaf in leaves.items()}
    for field in (field for field in schema if field.name not in split.partition_values):
        at = stored.get_field_index(field.name)
        if at < 0 or not _is_read_alike(stored.field(at).type, field.type, field.name, leaves):
            raise DoubtError(f"a file lacks column {field.name!r}, or has it in a form that Spark converts")
    return file


def _is_read_alike(stored: pa.DataType, wanted: pa.DataType, path: str, leaves: Mapping[str, Any]) -> bool:
    if pa.types.is_struct(wanted):
        return (
            pa.types.is_struct(stored)
            and [field.name for field in stored] == [field.name for field in wanted]
            and all(
                _is_read_alike(one.type, other.type, f"{path}.{one.name}", leaves)
                for one, other in zip(stored, wanted, strict=True)
            )
        )
    if pa.types.is_list(wanted):
        # Readers disagree on the older layouts of lists, whose leaves have other paths.
        inner = f"{path}.list.element"
        return is_list(stored) and _is_read_alike(stored.value_type, wanted.value_type, inner, leaves)
    if path not in leaves:
        return False
    if pa.types.is_timestamp(wanted) and pa.types.is_timestamp(stored):
        is_instant = stored.tz is not None or leaves[path].physical_type == "INT96"
        return stored.unit in ("ms", "us") and is_instant == (wanted.tz is not None)
    is_plain = not pa.types.is_temporal(wanted) or pa.types.is_date32(wanted)
    return bool(is_plain and _WIDE_OFFSETS.get(stored, stored) == wanted)


def _read_split(schema: pa.Schema, split: Split) -> Iterator[list[pa.Array]]:
    names = [name for name in dict.fromkeys(schema.names) if name not in split.partition_values]
    with open_split(schema, split) as file:
        if not HAS_CHECKSUMS:
            _verify_hadoop_checksums(split)
        prefixes = tuple(f"{name}." for name in names)
        read = [at for at, leaf in enumerate(file.schema) if f"{leaf.path}.".startswith(prefixes)]
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if not group.num_rows or not split.start <= _middle(group) < split.stop:
                continue
            # Encoded values may take far less room than decoded ones, and long texts far more than 8 bytes.
            size = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in map(group.column, read))
            rows = min(max(4 * BATCH_BYTES * group.num_rows // max(size, 1), 1), BATCH_ROWS)
            for batch in file.iter_batches(rows, [number], names, use_threads=False):
                yield [_column(batch, field, split) for field in schema]


def _middle(group: pq.RowGroupMetaData) -> int:
    """Return the offset by which parquet-java's `filterFileMetaDataByMidpoint` gives a group to a split."""
    first = group.column(0)
    start = first.data_page_offset
    if first.has_dictionary_page:
        start = min(start, first.dictionary_page_offset)
    return int(start + sum(group.column(at).total_compressed_size for at in range(group.num_columns)) // 2)


def _column(batch: pa.RecordBatch, field: pa.Field, split: Split) -> pa.Array:
    if field.name in split.partition_values:
        return pa.repeat(pa.scalar(split.partition_values[field.name], field.type), batch.num_rows)
    array = batch.column(field.name).cast(field.type)
    for times in _times(array):
        is_date = pa.types.is_date32(times.type)
        earliest = pc.min(times.view(pa.int32() if is_date else pa.int64())).as_py() or 0
        if earliest < _FIRST_SAFE_DAY * (1 if is_date else _MICROSECONDS_A_DAY):
            raise DoubtError(f"column {field.name!r} has a time before 1900, which Spark may rebase")
    return array


def _times(array: pa.Array) -> Iterable[pa.Array]:
    if pa.types.is_struct(array.type):
        return [times for child in array.flatten() for times in _times(child)]
    if pa.types.is_list(array.type):
        return _times(array.flatten())
    return [array] if pa.types.is_temporal(array.type) else []


def _verify_hadoop_checksums(split: Split) -> None:
    """Check a split against the `.crc` file that Spark checks, where pyarrow cannot check the pages."""
    folder, name = posixpath.split(split.path)
    if not os.path.exists(path := f"{folder}/.{name}.crc"):
        return
    with open(path, "rb") as sums, open(split.path, "rb") as data:
        chunk = int.from_bytes(sums.read(_CRC_HEADER_BYTES)[4:], "big") or 1
        first, last = split.start // chunk, -(-split.stop // chunk)
        data.seek(first * chunk)
        sums.seek(4 * first, os.SEEK_CUR)
        expected = np.frombuffer(sums.read(4 * (last - first)), ">u4").tolist()
        if expected != [zlib.crc32(data.read(chunk)) for _ in range(first, last)]:
            raise DoubtError("a file does not match its checksums")
