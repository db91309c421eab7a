"""From a URL to a `Dataset`: its files and footers, and then its columns' sizes, nulls and shapes.

The footers show which row groups are worth sampling. A fault that they hide is raised when its rows are read.
"""

import contextlib
import math
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import (
    Array,
    as_arrow,
    element_type,
    is_list,
    is_vector,
    natural_dtype,
    null_mask,
    storage_array,
)
from data_loaders.decode.columns import (
    Column,
    ColumnOptions,
    RaggedError,
    by_exact_name,
    count_nulls,
    fill_value,
    list_lengths,
    list_width,
    matching_names,
    null_error,
    rows_with_nulls,
    uneven_items_error,
    vector_sizes,
)
from data_loaders.decode.kinds import check_columns
from data_loaders.decode.nested import check_field_options
from data_loaders.parquet import delta
from data_loaders.parquet.dataset import (
    Dataset,
    describe_field,
    filtered,
    read_chunks,
    resolve_name,
)
from data_loaders.parquet.discovery import (
    DataFile,
    discover,
    partition_texts,
    real_paths,
    typed,
)
from data_loaders.parquet.fields import is_field
from data_loaders.parquet.filters import Bounds, Condition, Filters, KeptRows, choose_rows, has_filters
from data_loaders.parquet.footers import (
    UNKNOWN,
    Footer,
    KnownFile,
    NoFilesError,
    common_schema,
    read_footer,
    read_footers,
    row_groups,
)
from data_loaders.parquet.row_groups import Footers, RowGroups, TableVersion
from data_loaders.parquet.tables import Table, open_table, table_url
from data_loaders.petastorm_format.schema import Unischema
from data_loaders.petastorm_format.stored_schema import load_unischema
from data_loaders.storage.files import Storage
from data_loaders.storage.urls import dataset_url
from data_loaders.stored_paths import public

Urls = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SAMPLE_ROWS = 256
_SAMPLE_BYTES = 4 << 20
_SCAN_BYTES = 256 << 20
_SCAN_GROUPS = 256
_DEFAULT_OPTIONS = ColumnOptions()


@public("data_loaders")
def open_dataset(
    url: Urls | Table,
    *,
    columns: Sequence[str] | None = None,
    options: ColumnOptions = _DEFAULT_OPTIONS,
    storage_options: Mapping[str, Any] | None = None,
    filters: Filters = None,
) -> Dataset:
    """Open a Parquet file, a tree of them, several of either on one file system, or a Delta or Iceberg table.

    It reads every footer and a sample of rows. With `on_null="drop"` it also reads the columns that may have
    nulls, to count the rows that remain.

    Filters come before the split and `on_null`. A row whose condition is null is left out, so `!=` drops a
    null and `not in` keeps it. A table's renamed, added and widened columns, deletion vectors and positional
    deletes are honoured. Refused are Iceberg's equality deletes, ORC, Avro and encryption, Delta reader
    features that are not known here, a whole struct whose fields have changed, Hudi, and an Iceberg table's
    bare folder.

    A table object's credentials serve only its log. Data files are read with `storage_options`, whose keys,
    tokens, endpoint and region also open a Delta folder's log. With others, pass a `DeltaTable`.

    - `key=value` folders become columns. Links are followed, and each file is read once. A Structured
      Streaming sink is read by its `_spark_metadata`.
    - Names that start with `_` or `.`, `.crc` files, and descriptions such as `README.md` are skipped. So
      are empty files and backups such as `a.parquet.bak`, with a warning. Any other file that is not Parquet
      is an error.
    - Files may differ in column order, dictionary encoding, list type and timestamp unit. Plain columns can
      be read beside encrypted ones.
    - An Iceberg or Hudi table's folder, or one inside or above a table, is refused, since loose files
      include deleted rows.
    - Nulls and uneven lengths are sought in up to 256 row groups or 256 MiB. What that misses is raised
      when it is read, and so is a file that has changed or a batch of over 4 GiB.
    - A read that fails is tried six times in all, and goes on where it stopped. Set timeouts in
      `storage_options`.

    Args:
        url: A path or an fsspec URL, or a list of them. It is never a glob pattern. A table is a Delta
            table's folder, a `deltalake.DeltaTable` or a `pyiceberg` table, and its version is fixed now.
        columns: The columns to read, by exact name or else ignoring case. Batches use the names as typed.
            A struct's field is named with a dot, and only that field is read.
        options: Types, padding and the treatment of nulls.
        storage_options: Passed to the fsspec file system.
        filters: The rows to keep, as pyarrow takes them: (column, operator, value) tuples, a list of such
            lists, or an Expression. Its columns are read now, where statistics leave the outcome open.

    Returns:
        The dataset, to give to a `BatchReader` or a `ValidationReader`.

    Raises:
        FileNotFoundError: There is nothing at `url`, or a table's version has lost files.
        ValueError: The files are damaged or differ in schema, or a column is missing, is encrypted, has a
            type that no tensor can hold, or has nulls that `options` does not deal with. Or `filters` does
            not suit the columns, or a table uses a feature that cannot be honoured.
    """
    return open_files(url, columns, options, storage_options, filters=filters)


def open_files(
    url: Urls | Table,
    columns: Sequence[str] | None = None,
    options: ColumnOptions = _DEFAULT_OPTIONS,
    storage_options: Mapping[str, Any] | None = None,
    files: Sequence[KnownFile] | None = None,
    *,
    raw: bool = False,
    without: Collection[str] = (),
    filters: Filters = None,
    pinned: TableVersion | None = None,
) -> Dataset:
    """`open_dataset`, with the choices that staging and the Petastorm readers need.

    Args:
        files: The dataset's files, free of nulls. Nothing is listed, and only one file is opened.
        raw: Open the files as Petastorm does. Nulls and types that no tensor can hold are accepted, and a
            file is read once for each of the URLs that lead to it.
        without: The `real_paths` of files to leave out. `NoFilesError` is raised if none remains. A table
            that has one of them is refused.
        pinned: The version to read, if it is one of this table's.
    """
    table = None if raw or table_url(url) is None else url
    given = url if table is None else table_url(table)
    if not isinstance(given, str | os.PathLike | Iterable):
        kinds = "a path or a list of paths" + ("" if raw else ", a deltalake.DeltaTable or a pyiceberg table")
        raise TypeError(f"url must be {kinds}; got a {type(url).__name__}.")
    urls = [dataset_url(one) for one in ([given] if isinstance(given, str | os.PathLike) else given)]
    if len({one.partition("://")[0] if "://" in one else "file" for one in urls}) != 1:
        raise ValueError(f"url must be one or more locations on one file system; got {urls}.")
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise ValueError(f"columns must be a list of one or more names, or None; got {columns!r}.")
    if columns is not None:
        columns = list(dict.fromkeys([*columns, *options.categorical_cols, *options.continuous_cols]))
    storage = Storage(urls[0], storage_options)
    location = urls[0] if len(urls) == 1 else tuple(urls)
    if files is not None:
        groups = _known_groups(storage, urls[0], files)
        return _with_shapes(_assemble(location, None, groups, columns, options, raw), {})

    if table is None:
        try:
            data_files, unischema = _found_files(storage, urls, raw, without)
        except ValueError:
            # A table's folder is refused as loose files. Looking only now saves plain Parquet a request.
            if raw or len(urls) > 1 or not delta.is_table(storage, urls[0]):
                raise
            table = delta.open_folder(urls[0], storage_options)
    if table is None:
        groups, footers = _loose_groups(storage, data_files, unischema, columns, filters, raw)
        deleted: dict[int, Array] = {}
    else:
        groups, footers, deleted = open_table(table, columns, storage_options, filters, pinned, without)
        unischema = None
    chosen = None
    if has_filters(filters) or deleted:
        condition = Condition(filters, groups.schema) if has_filters(filters) else None
        rows, masks = choose_rows(groups, condition, deleted)
        # Files with no chosen row are left out, so that adding more of them does not disturb a resumed run.
        has_rows = np.isin(np.arange(len(footers)), groups.files[rows > 0] if rows.any() else 0)
        is_kept = has_rows[groups.files]
        chosen = rows[is_kept], KeptRows(tuple(compress(masks, is_kept)))
        groups, footers = groups.only(has_rows), list(compress(footers, has_rows))
    dataset = _assemble(location, unischema, groups, columns, options, raw, chosen)
    if raw:
        return dataset

    nulls, widths = _statistics(dataset, footers)
    policies = {name: column.on_null for name, column in dataset.columns.items()}
    all_rows = dataset.group_rows
    dataset = _without_nulls(dataset, {name: nulls[name] for name in nulls if policies[name] == "drop"})
    for counts in nulls.values():  # Another column's nulls may all be in the rows that were dropped.
        counts[(dataset.group_rows != all_rows) & (counts != 0)] = UNKNOWN
    _refuse_nulls(dataset, {name: nulls[name] for name in nulls if policies[name] == "error"})
    _check_fill(dataset, nulls)
    return _with_shapes(dataset, widths)


def _found_files(
    storage: Storage, urls: Sequence[str], raw: bool, without: Collection[str]
) -> tuple[list[DataFile], Unischema | None]:
    found = [discover(storage, one) for one in urls]
    files = [file for some, _ in found for file in some]
    if without or (len(urls) > 1 and not raw):
        kept: dict[str, DataFile] = {}
        for path, file in zip(real_paths(storage, (each.path for each in files)), files, strict=True):
            if path not in without:
                kept.setdefault(path, file)
        if not (files := list(kept.values())):
            raise NoFilesError(f"No data file is left under {', '.join(urls)}.")
    _, schema_file = found[0]
    if schema_file is None or not schema_file.size:
        return files, None
    return files, load_unischema(read_footer(storage, schema_file).metadata.metadata or {})


def _loose_groups(
    storage: Storage,
    files: Sequence[DataFile],
    unischema: Unischema | None,
    columns: Sequence[str] | None,
    filters: Filters,
    raw: bool,
) -> tuple[RowGroups, list[Footer]]:
    """The row groups and footers of the files whose partition folders `filters` may match."""
    partitions = {}
    for name, texts in partition_texts(files).items():
        declared = unischema.fields.get(name) if unischema else None
        is_text = declared is not None and np.dtype(declared.numpy_dtype or object).kind in "SU"
        partitions[name] = typed(texts, keep_text=is_text)
    if partitions and has_filters(filters):
        # One footer gives the types. If that file lacks a column, the filters are checked on all the files.
        known = row_groups(storage, [], [], read_footer(storage, files[-1]).schema, partitions)
        with contextlib.suppress(ValueError):
            condition = Condition(filters, known.schema)
            values = {
                name: partitions[name].to_pylist() for name in condition.columns if name in known.partitions
            }
            parts = [{name: Bounds.of(values[name][file]) for name in values} for file in range(len(files))]
            is_possible = condition.may_pass(parts)
            is_possible[-1] |= not is_possible.any()
            files = list(compress(files, is_possible))
            partitions = {name: each.filter(as_arrow(is_possible)) for name, each in partitions.items()}
    footers = list(read_footers(storage, files, columns, statistics=not raw))
    schema = common_schema(files, footers)
    if has_filters(filters):
        # Cast to the first file's type, another file's values could pass or fail wrongly.
        condition = Condition(filters, row_groups(storage, [], [], schema, partitions).schema)
        schema = common_schema(files, footers, condition.columns)
    return row_groups(storage, files, footers, schema, partitions), footers


def shuffled_copy(
    dataset: Dataset, url: str, files: Sequence[KnownFile], storage_options: Mapping[str, Any] | None
) -> Dataset:
    """The dataset, read from files that hold just its rows, with their stored names and types."""
    url = dataset_url(url)
    groups = _known_groups(Storage(url, storage_options), url, files, dataset.groups.schema)
    return replace(
        dataset, url=url, groups=groups, group_rows=groups.stored_rows, filters=(), is_shuffled_copy=True
    )


def _known_groups(
    storage: Storage, url: str, known: Sequence[KnownFile], schema: pa.Schema | None = None
) -> RowGroups:
    root = storage.path(url)
    # Staged files are never rewritten, so a constant version identifies them.
    files = [DataFile(posixpath.join(root, file.name), file.size, version="") for file in known]
    if schema is None:
        first = next((index for index, file in enumerate(known) if sum(file.row_group_rows)), 0)
        schema = read_footer(storage, files[first]).schema
    return row_groups(storage, files, known, schema, {})


def _assemble(
    url: str | tuple[str, ...],
    unischema: Unischema | None,
    groups: RowGroups,
    names: Sequence[str] | None,
    options: ColumnOptions,
    raw: bool,
    chosen: tuple[Array, KeptRows] | None = None,
) -> Dataset:
    available = groups.schema.names
    names = names or [column.name for column in groups.schema if not is_field(column)]
    stored_names = {name: resolve_name(name, available, url) for name in names}
    if not raw:
        groups.refuse_encrypted(stored_names.values())
    for argument, entries in (
        ("column_dtypes", options.column_dtypes),
        ("pad_to", options.plain_pads),
        ("on_null", options.null_entries),
    ):
        for name in entries:
            if not matching_names(name, available):
                raise ValueError(f"{argument} names {name!r}, but the columns of {url} are {available}.")
        meant = [groups.schema.field(each) for name in entries for each in matching_names(name, available)]
        check_field_options(argument, [each.name for each in meant if is_field(each)], stored_names.values())
    options = replace(
        options.with_null_entries(by_exact_name(options.null_entries, stored_names, available)),
        column_dtypes=by_exact_name(options.column_dtypes, stored_names, available),
    ).with_plain_pads(by_exact_name(options.plain_pads, stored_names, available))
    columns = {}
    for name, stored in stored_names.items():
        stored_type = groups.schema.field(stored).type
        declared = unischema.fields.get(stored) if unischema else None
        if raw and natural_dtype(stored_type) is None:
            columns[name] = Column(name, np.dtype(object), (), stored_type)
        else:
            columns[name] = describe_field(name, stored_type, options, declared)
    check_columns(
        options, {name: None if each.encoded else each.stored_type for name, each in columns.items()}
    )
    dataset = Dataset(url, unischema, groups, stored_names, columns, groups.stored_rows, options=options)
    if chosen is not None and (chosen[0] != groups.stored_rows).any():
        dataset = filtered(dataset, chosen[1], chosen[0])
    return replace(dataset, cell_bytes=_cell_bytes(dataset)) if dataset.num_rows else dataset


def _statistics(dataset: Dataset, footers: Sequence[Footer]) -> tuple[dict[str, Array], dict[str, Array]]:
    """For each column, every row group's nulls and mean values in a row, as far as the footers tell."""
    groups = dataset.groups
    nulls = np.full((len(groups.stored_rows), len(dataset.columns)), UNKNOWN, np.int64)
    widths = np.full(nulls.shape, np.nan)
    stored_names = list(dataset.stored_names.values())
    places: dict[tuple[str, ...], tuple[list[int], list[int]]] = {}
    for footer, (start, stop) in zip(footers, pairwise(groups.first_groups), strict=True):
        if footer.names not in places:
            ours = [index for index, name in enumerate(stored_names) if name in footer.names]
            places[footer.names] = ours, [footer.names.index(stored_names[index]) for index in ours]
        ours, theirs = places[footer.names]
        nulls[start:stop, ours], widths[start:stop, ours] = footer.nulls[:, theirs], footer.widths[:, theirs]
    for index, name in enumerate(stored_names):
        if name in groups.constants:
            is_absent = np.array([not groups.names_in(file, [name]) for file in range(len(footers))])[
                groups.files
            ]
            is_null = null_mask(groups.constants[name])[groups.files]
            nulls[is_absent, index] = (groups.stored_rows * is_null)[is_absent]
    # A row group's nulls may all be in the rows that were filtered out or deleted.
    nulls[(dataset.group_rows != groups.stored_rows)[:, None] & (nulls != 0)] = UNKNOWN
    nulls[dataset.group_rows == 0] = 0
    return dict(zip(dataset.columns, nulls.T, strict=True)), dict(zip(dataset.columns, widths.T, strict=True))


def _cell_bytes(dataset: Dataset) -> dict[str, float]:
    """Measure a sample, since dictionary encoding can make a stored row far smaller than one in memory."""
    group = int(np.flatnonzero(dataset.group_rows)[0])
    names = [name for name, stored in dataset.stored_names.items() if stored not in dataset.groups.encrypted]
    if not names:
        return {}
    dataset = replace(dataset, filters=())  # A chosen row may lie far into the row group.
    row = next(read_chunks(dataset, group, names, chunk_rows=1))
    rows = int(np.clip(_SAMPLE_BYTES / max(row.nbytes, dataset.avg_row_size, 1), 1, _SAMPLE_ROWS))
    sample = next(read_chunks(dataset, group, names, chunk_rows=rows))
    return {name: sample.column(name).nbytes / sample.num_rows for name in sample.schema.names}


@dataclass(frozen=True)
class WithoutNulls:
    """The rows that have no null in any of `columns`."""

    columns: tuple[str, ...]

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        nulls: Array = np.any([rows_with_nulls(chunk.column(name)) for name in self.columns], axis=0)
        return ~nulls


def _without_nulls(dataset: Dataset, nulls: Mapping[str, Array]) -> Dataset:
    """Leaves out the rows with a null, and counts the rest exactly."""
    suspects = {name: counts != 0 for name, counts in nulls.items() if counts.any()}
    if not suspects:
        return dataset
    rule = WithoutNulls(tuple(dataset.stored_names[name] for name in suspects))
    rows = dataset.group_rows.copy()
    footers: Footers = {}
    for group in np.flatnonzero(np.any(list(suspects.values()), axis=0)).tolist():
        chunks = dataset.groups.chunks(group, [], [*dataset.filters, rule], dataset.chunk_rows, footers)
        rows[group] = sum(chunk.num_rows for chunk in chunks)
    return filtered(dataset, rule, rows)


def _refuse_nulls(dataset: Dataset, nulls: Mapping[str, Array]) -> None:
    """Raise if a column has nulls. Row groups whose footers leave that open are scanned, up to a limit."""
    unsure, found, unread = {}, {}, {}
    for name, counts in nulls.items():
        nested = element_type(dataset.columns[name].stored_type)[1] > 0
        unsure[name] = counts != 0 if nested else counts == UNKNOWN
        found[name] = int(counts[~unsure[name]].sum())
        unread[name] = int(dataset.group_rows[unsure[name]].sum())
    for name, cells in _scan(dataset, unsure):
        found[name] += count_nulls(cells)
        unread[name] -= len(cells)
    for name, count in found.items():
        if count:
            raise null_error(name, count, dataset.num_rows, exact=not unread[name])


def _check_fill(dataset: Dataset, nulls: Mapping[str, Array]) -> None:
    """Raises now, rather than in the middle of training, if a column with nulls cannot hold the fill."""
    for name, column in dataset.columns.items():
        if not isinstance(column.on_null, str) and not column.shape and (nulls[name] > 0).any():
            fill_value(name, column.on_null, column.stored_type, column.dtype)


def _with_shapes(dataset: Dataset, widths: Mapping[str, Array]) -> Dataset:
    """Takes each array column's shape from its first rows, and tests it where the footers disagree."""
    columns, ragged = dict(dataset.columns), {}
    for name, column in dataset.columns.items():
        is_declared = column.encoded is not None or isinstance(column.stored_type, pa.FixedShapeTensorType)
        if is_declared or column.undecoded or not column.shape:
            continue
        lengths = _Lengths(column)
        for _, cells in _scan(dataset, {name: dataset.group_rows > 0}):
            lengths.add(cells)
            if lengths.complete:
                break
        if lengths.complete and name in widths and lengths.error is None and not column.form:
            expected = math.prod(size or 0 for size in lengths.shape)
            odd = widths[name] > expected if column.pad_to else widths[name] != expected
            for _, cells in _scan(dataset, {name: odd & (dataset.group_rows > 0)}):
                lengths.add(cells)
                if lengths.error:
                    break
        columns[name] = replace(column, shape=lengths.shape)
        if lengths.error and column.form:
            raise uneven_items_error(name)
        if lengths.error:
            ragged[name] = lengths.error
    return replace(dataset, columns_by_name=columns, ragged=ragged)


def _scan(dataset: Dataset, wanted: Mapping[str, Array]) -> Iterator[tuple[str, pa.Array]]:
    """Each column in the row groups that its mask marks, until a bounded amount has been read."""
    footers: Footers = {}
    size = 0
    for group in np.flatnonzero(np.any(list(wanted.values()), axis=0))[:_SCAN_GROUPS].tolist():
        names = [name for name, mask in wanted.items() if mask[group]]
        for chunk in read_chunks(dataset, group, names, footers):
            yield from zip(names, chunk.columns, strict=True)
            size += chunk.nbytes
            if size > _SCAN_BYTES:
                return


class _Lengths:
    """The lengths seen so far at each depth of a column. Nothing is made dense to find them."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._sizes = list(column.shape)
        self._varying: set[int] = set()
        self.error: str | None = None

    @property
    def complete(self) -> bool:
        return None not in self._sizes[bool(self._column.form) :] or self.error is not None

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(None if depth in self._varying else size for depth, size in enumerate(self._sizes))

    def add(self, cells: pa.Array) -> None:
        for depth in range(len(self._sizes)):
            cells = storage_array(cells)
            lengths = vector_sizes(cells) if is_vector(cells.type) else list_lengths(cells)
            if cells.null_count < len(cells) and (depth or not self._column.form):
                try:
                    so_far = replace(self._column, shape=tuple(self._sizes))
                    self._sizes[depth] = list_width(so_far, lengths[~null_mask(cells)], depth)
                except RaggedError as error:
                    self._varying.add(depth)
                    self.error = self.error or str(error)
            if is_list(cells.type):
                cells = cells.flatten()
