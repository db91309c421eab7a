"""Resolves a Delta or Iceberg table to row groups. Only this step needs the table's library."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from types import ModuleType
from typing import Any

import pyarrow as pa

from data_loaders.decode.arrow import Array
from data_loaders.parquet import delta, iceberg
from data_loaders.parquet.discovery import DataFile, real_paths
from data_loaders.parquet.fields import with_fields
from data_loaders.parquet.filters import Condition, Filters, has_filters
from data_loaders.parquet.footers import Footer, read_footers, row_groups
from data_loaders.parquet.row_groups import RowGroups, TableLayout, TableVersion
from data_loaders.parquet.snapshot import refusal
from data_loaders.storage import urls
from data_loaders.storage.files import Storage

# A `deltalake.DeltaTable` or a `pyiceberg.table.Table`. Neither library needs to be installed.
Table = Any

_CLASSES = {("deltalake", "DeltaTable"): delta, ("pyiceberg.table", "Table"): iceberg}


def table_url(source: object) -> str | None:
    """Where a table object's table is, or None for anything else."""
    return None if (adapter := _adapter(source)) is None else str(adapter.url_of(source))


def open_table(
    table: Table,
    columns: Sequence[str] | None,
    storage_options: Mapping[str, Any] | None,
    filters: Filters,
    pinned: TableVersion | None,
    without: Collection[str],
) -> tuple[RowGroups, list[Footer], dict[int, Array]]:
    """The row groups and footers of the files that `filters` may match, and their deleted rows by file.

    The other arguments are those of `open_files`.
    """
    adapter = _adapter(table)
    assert adapter is not None
    snapshot = adapter.snapshot(table, pinned)
    url, version, schema = snapshot.url, snapshot.version, with_fields(snapshot.schema)
    # The order in which a library lists files changes when the log is compacted.
    files = sorted(snapshot.files, key=lambda file: file.url)
    if not files:
        raise ValueError(f"There are no rows in {version} at {urls.redact(url)}.")
    if len(schemes := {urls.scheme_of(urls.normalize(file.url)) or "" for file in files}) > 1:
        raise refusal(url, version.format, f"files on several file systems, {sorted(schemes)}")
    storage = Storage(files[0].url, storage_options)
    if without:
        paths = real_paths(storage, (storage.path(file.url) for file in files))
        # Leaving the file out could lose rows: a clone may keep those that its source has deleted.
        if shared := [path for path in paths if path in without]:
            raise ValueError(
                f"The table at {urls.redact(url)} shares {urls.redact(shared[0])} with the fit's other set, "
                "as a shallow clone does, so the fit might validate on its training rows. Give train_path "
                "and val_path separate files, or mark the rows in a column and pass its name as validation."
            )
    if has_filters(filters):
        condition = Condition(filters, schema)
        whole = [name for name in condition.columns if name in snapshot.schema.names]
        is_possible = condition.may_pass([file.bounds(whole) for file in files])
        files = list(compress(files, is_possible)) or files[:1]

    # A file never changes, but which columns it holds depends on the version.
    data_files = [DataFile(storage.path(file.url), file.size, version=repr(version)) for file in files]
    try:
        footers = list(read_footers(storage, data_files, columns, True, snapshot.locate))
    except FileNotFoundError as error:
        raise version.gone_error(f"A data file ({error})") from error
    defaults = {column.name: column.default for column in snapshot.columns}
    constants = {
        each.name: pa.array(
            [file.values.get(each.name, defaults.get(each.name)) for file in files], each.type
        )
        for each in schema
        if any(each.name not in footer.stored_as for footer in footers)
    }
    partitions = {name: constants.pop(name) for name in snapshot.partition_columns}
    groups = row_groups(storage, data_files, footers, schema, {})
    layout = TableLayout(version, tuple(footer.stored_as for footer in footers), constants, snapshot.refused)
    deleted = {index: file.deleted() for index, file in enumerate(files) if file.deleted is not None}
    return replace(groups, partitions=partitions, table=layout), footers, deleted


def _adapter(source: object) -> ModuleType | None:
    for (module, name), adapter in _CLASSES.items():
        if isinstance(source, getattr(sys.modules.get(module), name, ())):
            return adapter
    return None
