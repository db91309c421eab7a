"""What the footers of a dataset's files say, and whether they agree."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array, element_type, is_nested, is_vector, plain_type, readable_type
from data_loaders.decode.columns import unquoted
from data_loaders.parquet.discovery import DataFile
from data_loaders.parquet.fields import is_field, leaf_ranges, stored_fields, with_fields
from data_loaders.parquet.row_groups import (
    RowGroups,
    is_about_encryption,
    opened_file,
    parquet_reader,
)
from data_loaders.storage.files import Storage
from data_loaders.storage.retries import is_mount_fault, retried

_REMOTE_THREADS = 16
_FILES_AT_ONCE = 256
_PROBE_BYTES = 4096
UNKNOWN = -1


@dataclass(frozen=True)
class Footer:
    """A file's row groups. `nulls` and `widths` have a row for each, and a column for each of `names`."""

    schema: pa.Schema
    row_group_rows: list[int]
    row_group_bytes: list[int]
    names: tuple[str, ...]
    nulls: Array  # The count is exact for scalars. For lists only 0 is exact.
    widths: Array  # The mean number of values in a row.
    encrypted: tuple[str, ...]  # All such columns, wanted or not. Nothing is known of their values.
    stored_as: Mapping[str, str]  # In a table's file, the name there of each of the table's columns.


@dataclass(frozen=True)
class KnownFile:
    """A file that its writer has already described and checked. `name` is relative to the dataset."""

    name: str
    size: int
    row_group_rows: Sequence[int]
    row_group_bytes: Sequence[int]


class NoFilesError(ValueError):
    """Every file that was found is one to leave out."""


class StoredFooter(NamedTuple):
    """A footer as pyarrow reads it. Never ask `metadata` for a chunk of one of the `encrypted` columns."""

    schema: pa.Schema
    metadata: Any
    encrypted: tuple[str, ...]


def read_footers(
    storage: Storage,
    files: Sequence[DataFile],
    wanted: Sequence[str] | None,
    statistics: bool,
    locate: Callable[[pa.Schema, str], Mapping[str, str]] | None = None,
) -> Iterator[Footer]:
    """Each file's footer, for the columns whose names match `wanted` when case is ignored.

    For a table, `locate` takes a file's schema and path and gives `Footer.stored_as`. Columns then go by
    the table's names.
    """
    lowered = None if wanted is None else {unquoted(name).lower() for name in wanted}
    layouts: list[_Layout] = []

    def summarize(file: DataFile, loaded: StoredFooter) -> Footer:
        schema, metadata, encrypted = loaded
        # A table's field ids are in the metadata.
        if not layouts or not layouts[0].schema.equals(schema, check_metadata=locate is not None):
            stored_as = locate(schema, file.path) if locate else None
            layouts[:] = [_Layout(schema, metadata.schema, lowered, stored_as)]
        return layouts[0].summarize(metadata, statistics, encrypted)

    if storage.is_local:
        yield from (summarize(file, read_footer(storage, file)) for file in files)
        return
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        for start in range(0, len(files), _FILES_AT_ONCE):
            some = files[start : start + _FILES_AT_ONCE]
            yield from map(summarize, some, pool.map(lambda file: read_footer(storage, file), some))


def row_groups(
    storage: Storage,
    files: Sequence[DataFile],
    footers: Sequence[Footer | KnownFile],
    schema: pa.Schema,
    partitions: Mapping[str, pa.Array],
) -> RowGroups:
    """The files' row groups. A column of `schema` takes precedence over a partition of its name."""
    columns = {
        field.name: pa.field(
            field.name, readable_type(field.type), metadata=field.metadata if is_field(field) else None
        )
        for field in schema
        if not (is_field(field) and field.name in partitions)
    }
    partitions = {name: values for name, values in partitions.items() if name not in columns}
    columns |= {name: pa.field(name, values.type) for name, values in partitions.items()}
    return RowGroups(
        storage=storage,
        paths=tuple(file.path for file in files),
        file_sizes=np.array([file.size for file in files], np.int64),
        versions=tuple(file.version for file in files),
        first_groups=np.cumsum([0, *(len(footer.row_group_rows) for footer in footers)]),
        stored_rows=np.array([rows for footer in footers for rows in footer.row_group_rows], np.int64),
        stored_bytes=np.array([size for footer in footers for size in footer.row_group_bytes], np.int64),
        schema=pa.schema(columns.values()),
        partitions=partitions,
        encrypted={
            name: file.path
            for file, footer in zip(files, footers, strict=True)
            if isinstance(footer, Footer) and any(footer.row_group_rows)
            for name in footer.encrypted
        },
    )


def common_schema(
    files: Sequence[DataFile], footers: Sequence[Footer], also: Collection[str] = ()
) -> pa.Schema:
    """Types that hold every file's values. Files with no rows, and columns with no type, are ignored.

    The files must agree on the columns that their footers were read for, and on those in `also`.
    """

    def compared(footer: Footer) -> dict[str, None]:
        return dict.fromkeys([*footer.names, *(name for name in footer.schema.names if name in also)])

    pairs = [
        (file, footer) for file, footer in zip(files, footers, strict=True) if sum(footer.row_group_rows)
    ]
    pairs = pairs or [(files[0], footers[0])]
    first_file, first = pairs[0]
    types = {field.name: field.type for field in first.schema}
    sources = dict.fromkeys(types, first_file)
    previous = first
    for file, footer in pairs[1:]:
        if footer.schema is previous.schema:
            continue
        previous = footer
        for name in sorted(compared(first).keys() ^ compared(footer).keys()):
            has, lacks = (first_file, file) if name in compared(first) else (file, first_file)
            raise _schema_error(f"Column {name!r} is in {has.path} but not in {lacks.path}")
        for name in compared(footer):
            found = footer.schema.field(name).type
            if _is_untyped(types[name], found):
                types[name], sources[name] = found, file
            elif found != types[name] and not _is_untyped(found, types[name]):
                if plain_type(found) != plain_type(types[name]):
                    raise _schema_error(
                        f"Column {name!r} is {types[name]} in {sources[name].path} but {found} in {file.path}"
                    )
                types[name] = plain_type(found)
    return pa.schema({field.name: field.with_type(types[field.name]) for field in first.schema}.values())


def _is_untyped(data_type: pa.DataType, other: pa.DataType) -> bool:
    """pandas gives the null type to a column, or to its lists, where a file has no value for it."""
    element, depth = element_type(data_type)
    return pa.types.is_null(element) and depth <= element_type(other)[1]


def _schema_error(difference: str) -> ValueError:
    return ValueError(
        f"{difference}. The files of a dataset need one schema: rewrite them, or load them with Spark "
        "and use fit(df)."
    )


def read_footer(storage: Storage, file: DataFile) -> StoredFooter:
    """A file's columns, and its Parquet metadata."""

    def load() -> StoredFooter:
        with opened_file(storage, file.path, file.size) as stream:
            parquet = parquet_reader(stream, buffer_size=_PROBE_BYTES)
            schema, metadata = parquet.schema_arrow, parquet.metadata
            # A file with encrypted columns has a signature after its plaintext footer, which the length
            # before the closing magic bytes includes (parquet-format, Encryption.md, section 5.5).
            length = int.from_bytes(stream.read_at(4, file.size - 8), "little")
            suspects = schema.names if length != metadata.serialized_size and metadata.num_row_groups else []
            return StoredFooter(schema, metadata, tuple(n for n in suspects if _is_encrypted(parquet, n)))

    return retried(load, file.path, is_mount_fault)


def _is_encrypted(parquet: Any, name: str) -> bool:
    """Try to read a row, because `RowGroupMetaData.column` lets a C++ exception abort the process."""
    try:
        next(parquet.iter_batches(1, [0], [name], use_threads=False), None)
    except OSError as error:
        if not is_about_encryption(error):
            raise
        return True
    return False


class _Layout:
    """Which of a file's Parquet columns belong to each wanted Arrow column."""

    def __init__(
        self,
        schema: pa.Schema,
        parquet_schema: Any,
        wanted: set[str] | None,
        stored_as: Mapping[str, str] | None,
    ) -> None:
        self.schema, self._stored_as = schema, stored_as or {}
        self._with_fields, self._fields = with_fields(schema), stored_fields(schema)
        names = self._with_fields.names
        pairs = zip(names, names, strict=True) if stored_as is None else stored_as.items()
        self._known_as = {there: name for name, there in pairs}
        stored = [(field.name, field.type, leaves) for field, leaves in leaf_ranges(schema)]
        stored += [
            (name, each.type, each.leaves) for name, each in self._fields.items() if wanted is not None
        ]
        self._uncounted: set[str] = set()
        # By name: the Parquet columns, the type, and whether it can hold nulls.
        self._columns: dict[str, tuple[range, pa.DataType, bool]] = {}
        for there, data_type, leaves in stored:
            name = self._known_as.get(there)
            if name is not None and (wanted is None or unquoted(name).lower() in wanted):
                if name in self._columns:
                    raise ValueError(f"The dataset has two columns named {name!r}. Rename one.")
                optional = any(parquet_schema.column(leaf).max_definition_level for leaf in leaves)
                self._columns[name] = leaves, data_type, optional
                # pyarrow 14 writes a null count of 0 where a list of structs is null.
                in_lists = any(parquet_schema.column(leaf).max_repetition_level for leaf in leaves)
                if in_lists and (is_nested(data_type) or there in self._fields):
                    self._uncounted.add(name)
        self._vectors = {name for name, (_, kind, _) in self._columns.items() if is_vector(kind)}
        self._nested = {name for name, (_, kind, _) in self._columns.items() if is_nested(kind)}
        self._names = tuple(self._columns)

    def summarize(self, metadata: Any, statistics: bool, encrypted: tuple[str, ...]) -> Footer:
        encrypted += tuple(name for name, each in self._fields.items() if each.path[0] in encrypted)
        encrypted = tuple(self._known_as[name] for name in encrypted if name in self._known_as)
        rows, sizes = [], []
        nulls = np.full((metadata.num_row_groups, len(self._names)), UNKNOWN, np.int64)
        widths = np.full(nulls.shape, np.nan)
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            rows.append(group.num_rows)
            size = 0
            for position, (name, (leaves, _, optional)) in enumerate(self._columns.items()):
                if name in encrypted:
                    continue
                chunks = [group.column(leaf) for leaf in leaves]
                size += sum(chunk.total_uncompressed_size for chunk in chunks)
                if statistics and rows[-1]:
                    # A vector is null where its `type` field is.
                    nulls[index, position] = _null_count(chunks[0]) if optional else 0
                    if name in self._uncounted or (name in self._nested and any(map(_null_count, chunks))):
                        nulls[index, position] = UNKNOWN
                    width = _sparse_size(chunks[1]) if name in self._vectors else None
                    widths[index, position] = chunks[-1].num_values / rows[-1] if width is None else width
            sizes.append(size)
        return Footer(self._with_fields, rows, sizes, self._names, nulls, widths, encrypted, self._stored_as)


def _null_count(chunk: Any) -> int:
    statistics = chunk.statistics
    return int(statistics.null_count) if statistics is not None and statistics.has_null_count else UNKNOWN


def _sparse_size(chunk: Any) -> float | None:
    statistics = chunk.statistics
    if statistics is None or not statistics.has_min_max:
        return None
    return float(statistics.min_raw + statistics.max_raw) / 2
