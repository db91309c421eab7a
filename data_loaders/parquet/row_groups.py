"""Streaming the row groups of a set of Parquet files.

Page checksums are verified here for pyarrow 14 and for Petastorm, neither of which can do it.
"""

import contextlib
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_loaders.compat import HAS_CHECKSUMS, VERIFY_CHECKSUMS
from data_loaders.decode.arrow import Array, as_arrow
from data_loaders.decode.nested import field_at, recast
from data_loaders.parquet.fields import leaf_ranges, stored_fields
from data_loaders.storage.files import REMOTE_BLOCK_BYTES, Storage
from data_loaders.storage.retries import ReadError, is_mount_fault, retried

_HEADER_BYTES = 4096
_MOST_HEADER_BYTES = 16 << 20
# The fields of `PageHeader` in parquet.thrift, and the types of Thrift's compact protocol that it uses.
_COMPRESSED_SIZE, _CRC = 3, 4
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12

Footers = dict[str, Any]  # A cache of Parquet metadata by path, which its caller owns.

_WHOLE_GROUP_BYTES = 4 << 20
_MOST_SPAN_BYTES = 8 << 20
_LOCAL_BUFFER_BYTES = 256 << 10
_KEPT_FOOTERS = 64
_DECRYPT_WITH_SPARK = "Load the files with a Spark session that has the keys, and use fit(df)."


class RowFilter(Protocol):
    """Leaves rows out as they are read. It gives the same rows however a row group is cut into chunks."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The stored columns that `keep` looks at."""

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        """A mask for the chunk, which begins at row `start` of what earlier filters left of the group."""


def parquet_reader(file: pa.NativeFile, footer: Any = None, buffer_size: int = 0) -> pq.ParquetFile:
    # Pre-buffering would hold a whole row group, whatever its size; see `_span`.
    # Timestamps in nanoseconds would overflow outside the years 1677 to 2262.
    return pq.ParquetFile(
        file,
        metadata=footer,
        buffer_size=buffer_size,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        **VERIFY_CHECKSUMS,
    )


@contextlib.contextmanager
def opened_file(storage: Storage, path: str, size: int, span: range = range(0)) -> Iterator[pa.NativeFile]:
    """The file's bytes. A decoding error inside the block is raised again with the file's name."""
    try:
        with storage.open(path, size, span) as file:
            if file.size() != size:
                raise changed_error(path)
            yield file
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        is_system_error = getattr(error, "errno", None) is not None
        if is_system_error or isinstance(error, ReadError | FileNotFoundError | PermissionError):
            raise
        if is_about_encryption(error):
            raise ValueError(
                f"{path} is encrypted, and this reader takes no keys. {_DECRYPT_WITH_SPARK}"
            ) from error
        raise damaged_error(path, str(error).strip()) from error


def is_about_encryption(error: Exception) -> bool:
    """pyarrow raises a plain OSError for a missing key, so only its words tell that from damage."""
    return isinstance(error, OSError) and "crypt" in str(error)


@dataclass(frozen=True)
class TableVersion:
    """Which version of which table is read. A run's record stores these fields by name."""

    format: str
    table_id: str
    number: int  # Delta's version, or the id of Iceberg's snapshot.
    schema_id: int | None = None

    def __str__(self) -> str:
        return (
            f"{'version' if self.format == 'Delta' else 'snapshot'} {self.number} of the {self.format} table"
        )

    def gone_error(self, what: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{what} no longer exists, and {self} needs it. That version was probably "
            f"{'vacuumed' if self.format == 'Delta' else 'expired'}. Keep old versions for as long as a run "
            "may last. To train on the table as it is now, load it again and choose another run_id."
        )


@dataclass(frozen=True, eq=False)
class TableLayout:
    """Where a table's columns are in its files, which were written under different schemas."""

    version: TableVersion
    stored_as: tuple[
        Mapping[str, str], ...
    ]  # For each file, the columns that it holds and their names there.
    defaults: Mapping[str, pa.Array]  # Each column that some file lacks, with a value for each file.
    refused: Mapping[str, str]  # The error message for each column that cannot be read.


@dataclass(frozen=True, eq=False)
class RowGroups:
    """Where each row group is stored. Row groups are numbered across files."""

    storage: Storage
    paths: tuple[str, ...]
    file_sizes: Array
    versions: tuple[str | None, ...]  # Each file's, as in `DataFile`.
    first_groups: Array  # Each file's first row group, and then the number of row groups.
    stored_rows: Array
    stored_bytes: Array  # Each row group's size before compression.
    schema: pa.Schema  # Every column, then their structs' fields, and the partition columns last.
    partitions: Mapping[str, pa.Array]  # Each partition column, with a value for each file.
    encrypted: Mapping[str, str] = field(default_factory=dict)  # Each such column, with one of its files.
    table: TableLayout | None = None

    @cached_property
    def constants(self) -> Mapping[str, pa.Array]:
        """By column, each file's value, which counts where the file does not hold the column."""
        return {**self.partitions, **(self.table.defaults if self.table else {})}

    def names_in(self, file: int, names: Sequence[str]) -> dict[str, str]:
        """Those of the columns that a file holds, with their names there. Raises for a refused one."""
        if self.table is None:
            return {name: name for name in names if name not in self.partitions}
        stored_as, refused = self.table.stored_as[file], self.table.refused
        for name in refused.keys() & names:
            raise ValueError(refused[name])
        return {name: stored_as[name] for name in names if name in stored_as}

    def only(self, is_kept: Array) -> "RowGroups":
        """The row groups of the files that a mask marks."""
        mask, groups, table = as_arrow(is_kept), is_kept[self.files], self.table
        if table is not None:
            defaults = {name: values.filter(mask) for name, values in table.defaults.items()}
            table = replace(table, stored_as=tuple(compress(table.stored_as, is_kept)), defaults=defaults)
        return replace(
            self,
            paths=tuple(compress(self.paths, is_kept)),
            file_sizes=self.file_sizes[is_kept],
            versions=tuple(compress(self.versions, is_kept)),
            first_groups=np.cumsum([0, *np.diff(self.first_groups)[is_kept]]),
            stored_rows=self.stored_rows[groups],
            stored_bytes=self.stored_bytes[groups],
            partitions={name: values.filter(mask) for name, values in self.partitions.items()},
            table=table,
        )

    @property
    def files(self) -> Array:
        """The file of each row group, as an index into `paths`."""
        return np.repeat(np.arange(len(self.paths)), np.diff(self.first_groups))

    def file_of(self, group: int) -> int:
        return int(np.searchsorted(self.first_groups, group, side="right")) - 1

    def path_of(self, group: int) -> str:
        return self.paths[self.file_of(group)]

    def refuse_encrypted(self, names: Iterable[str]) -> None:
        """Raise if a named column is encrypted. Asking for its metadata would abort the process."""
        if found := [name for name in names if name in self.encrypted]:
            plain = [name for name in self.schema.names if name not in self.encrypted]
            raise ValueError(
                f"Column {found[0]!r} is encrypted in {self.encrypted[found[0]]}, and this reader takes no "
                f"keys. {_DECRYPT_WITH_SPARK} Or read only the plain columns: {plain}."
            )

    def chunks(
        self,
        group: int,
        names: Sequence[str],
        filters: Sequence[RowFilter],
        chunk_rows: int,
        footers: Footers | None = None,
    ) -> Generator[pa.RecordBatch, None, None]:
        """The rows that pass the filters, in order, with no more than `chunk_rows` in memory.

        The chunks have the named columns, and those that the filters need. `footers` is a cache.
        """
        names = list(dict.fromkeys([*names, *(name for rule in filters for name in rule.columns)]))
        self.refuse_encrypted(names)
        positions = [0] * len(filters)
        for chunk in self._resuming(group, names, chunk_rows, {} if footers is None else footers):
            for index, rule in enumerate(filters):
                if chunk.num_rows:
                    kept = rule.keep(chunk, group, positions[index])
                    positions[index] += chunk.num_rows
                    chunk = chunk if kept.all() else chunk.filter(as_arrow(kept))
            if chunk.num_rows:
                yield chunk

    def _resuming(
        self, group: int, names: list[str], chunk_rows: int, footers: Footers
    ) -> Iterator[pa.RecordBatch]:
        """Reopens a file on a mount that failed. Remote files retry by themselves, beneath the decoder."""
        path = self.path_of(group)
        delivered = 0
        stream: Iterator[pa.RecordBatch] | None = None

        def read() -> pa.RecordBatch | None:
            nonlocal stream
            current, stream = stream, None
            current = current or self._decode(group, names, chunk_rows, footers, delivered)
            chunk = next(current, None)
            stream = current
            return chunk

        while delivered < self.stored_rows[group]:
            try:
                chunk = retried(read, path, is_mount_fault)
            except FileNotFoundError as error:
                if self.table is None:
                    raise
                raise self.table.version.gone_error(path) from error
            if chunk is None:
                raise changed_error(path)
            delivered += chunk.num_rows
            yield chunk

    def _decode(
        self, group: int, names: list[str], chunk_rows: int, footers: Footers, skip: int
    ) -> Iterator[pa.RecordBatch]:
        file = self.file_of(group)
        path, index = self.paths[file], group - int(self.first_groups[file])
        stored_as = self.names_in(file, names)
        stored = list(stored_as.values())
        size, footer = int(self.file_sizes[file]), self.footer(file, footers)
        if index >= footer.num_row_groups or footer.row_group(index).num_rows != self.stored_rows[group]:
            raise changed_error(path)
        span = range(0) if self.storage.is_local else _span(column_chunks(footer, index, stored))
        buffer_size = _LOCAL_BUFFER_BYTES if self.storage.is_local else REMOTE_BLOCK_BYTES
        if span or self.stored_bytes[group] <= _WHOLE_GROUP_BYTES:
            buffer_size = 0
        with contextlib.ExitStack() as opened:
            source = opened.enter_context(opened_file(self.storage, path, size, span))
            parquet = parquet_reader(source, footer, buffer_size)
            checksums, rows = None, 0
            if not HAS_CHECKSUMS:
                # A span is fetched once for both. Without one, each keeps its own place in the file.
                second = source if span else opened.enter_context(self.storage.open(path, size))
                checksums = PageChecksums(path, second, column_chunks(footer, index, stored))
            fields = stored_fields(parquet.schema_arrow) if any("." in name for name in stored) else {}
            paths = {
                name: fields[each].path if each in fields else (each,) for name, each in stored_as.items()
            }
            # pyarrow takes a field by its Parquet path, in which each list has two more levels.
            leaves = [leaf for name in stored if name in fields for leaf in fields[name].leaves]
            asked = [name for name in stored if name not in fields]
            asked += [footer.schema.column(leaf).path for leaf in leaves]
            wanted = pa.schema([(name, self.schema.field(name).type) for name in names])
            for chunk in parquet.iter_batches(chunk_rows, [index], asked, use_threads=False):
                rows += chunk.num_rows
                if checksums is not None:
                    checksums.verify(rows / self.stored_rows[group])
                if skip < chunk.num_rows:
                    yield self._conformed(chunk, wanted, paths, file).slice(skip)
                skip = max(skip - chunk.num_rows, 0)

    def footer(self, file: int, footers: Footers) -> pq.FileMetaData:
        """A file's footer. It is cached in `footers` if another row group will need it."""
        path = self.paths[file]
        if (footer := footers.get(path)) is None:
            with opened_file(self.storage, path, int(self.file_sizes[file])) as source:
                footer = parquet_reader(source).metadata
            if footer.num_row_groups > 1:
                if len(footers) >= _KEPT_FOOTERS:
                    footers.clear()
                footers[path] = footer
        return footer

    def _conformed(
        self, chunk: pa.RecordBatch, wanted: pa.Schema, paths: Mapping[str, tuple[str, ...]], file: int
    ) -> pa.RecordBatch:
        names, chunk = wanted.names, chunk.replace_schema_metadata()
        if paths == {name: (name,) for name in names} and chunk.schema.equals(wanted, check_metadata=True):
            return chunk  # With many columns, making it anew would hold the GIL for long.
        found = dict(zip(chunk.schema.names, chunk.columns, strict=True))
        arrays = []
        for name in names:
            if name not in paths:
                array = self.constants[name].take(as_arrow(np.full(chunk.num_rows, file, np.int32)))
            elif paths[name][0] in found:
                array = field_at(found[paths[name][0]], paths[name][1:])
            else:
                raise ValueError(f"{self.paths[file]} has no column {name!r}, which other files have.")
            arrays.append(recast(array, self.schema.field(name).type))
        return pa.RecordBatch.from_arrays(arrays, names)


def column_chunks(footer: pq.FileMetaData, index: int, names: Iterable[str]) -> list[pq.ColumnChunkMetaData]:
    """The chunks of the named columns in a file's row group. Others may be encrypted, so are not touched."""
    wanted, group, schema = set(names), footer.row_group(index), footer.schema.to_arrow_schema()
    leaves = {leaf for column, some in leaf_ranges(schema) if column.name in wanted for leaf in some}
    if fields := wanted.difference(schema.names):
        leaves.update(*(each.leaves for name, each in stored_fields(schema).items() if name in fields))
    return [group.column(leaf) for leaf in sorted(leaves)]


def _span(columns: Iterable[pq.ColumnChunkMetaData]) -> range:
    """The bytes from the first of these columns to the last, if one request for them all is best.

    pyarrow's `pre_buffer` cannot do this: `ParquetFile` joins only ranges that are 8 KiB apart at most,
    so each run of skipped columns would cost another request.
    """
    chunks = [(start_of(each), each) for each in columns]
    start = min((offset for offset, _ in chunks), default=0)
    stop = max((offset + each.total_compressed_size for offset, each in chunks), default=0)
    needed = sum(each.total_compressed_size for _, each in chunks)
    is_best = stop - start <= min(max(2 * needed, REMOTE_BLOCK_BYTES), _MOST_SPAN_BYTES)
    return range(start, stop) if is_best else range(0)


def changed_error(path: str) -> ValueError:
    return ValueError(f"{path} has changed since the dataset was opened. Do not rewrite it while it is read.")


class PageChecksums:
    """Verifies the pages of some columns of one row group, from first to last."""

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
        "Write it again, or move it out of the dataset. A name that starts with '_' is skipped."
    )


def _struct(data: bytes, position: int) -> tuple[dict[int, int], int]:
    """A struct's own integer fields, and where it ends. Raises IndexError for what it cannot read."""
    fields, number = {}, 0
    while head := data[position]:
        step, kind, position = head >> 4, head & 15, position + 1
        number += step
        if not step:
            number, position = _signed(data, position)
        if kind in _INTEGERS:
            fields[number], position = _signed(data, position)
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
