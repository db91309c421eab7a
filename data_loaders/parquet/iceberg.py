"""Asks `pyiceberg` which files, columns and deleted rows make up a snapshot of an Iceberg table."""

import struct
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_loaders.decode.arrow import Array, as_numpy, one_chunk
from data_loaders.parquet.filters import Bounds
from data_loaders.parquet.row_groups import TableVersion
from data_loaders.parquet.snapshot import Snapshot, TableColumn, TableFile, refusal, table_schema
from data_loaders.storage import urls

_LATEST_FORMAT_VERSION = 3
_WITH_LIMITS = ("int", "long", "float", "double", "date", "timestamp", "timestamptz", "string")


def url_of(table: Any) -> str:
    return urls.dataset_url(table.location()).rstrip("/")


def snapshot(table: Any, pinned: TableVersion | None) -> Snapshot:
    """The snapshot and schema that `table` has loaded, or else `pinned` if that is of the same table."""
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    url, metadata = url_of(table), table.metadata
    if metadata.format_version > _LATEST_FORMAT_VERSION:
        raise refusal(url, "Iceberg", f"format version {metadata.format_version}")
    if "encryption.key-id" in table.properties:
        raise refusal(url, "Iceberg", "encryption")
    if (current := table.current_snapshot()) is None:
        raise ValueError(f"The Iceberg table at {urls.redact(url)} has no rows: nothing was written to it.")
    # A change of schema makes no snapshot, so the schema is pinned too.
    version = TableVersion("Iceberg", str(metadata.table_uuid), current.snapshot_id, table.schema().schema_id)
    if pinned is not None and pinned.table_id == version.table_id:
        version = pinned
    if table.snapshot_by_id(version.number) is None or version.schema_id not in table.schemas():
        raise version.gone_error(f"The snapshot's entry in {urls.redact(table.metadata_location)}")
    try:
        tasks = list(table.scan(snapshot_id=version.number).plan_files())
    except FileNotFoundError as error:
        raise version.gone_error(f"A manifest ({error})") from error
    except (ValueError, NotImplementedError) as error:
        if "equality delete" not in str(error).lower():
            raise
        raise refusal(url, "Iceberg", "equality deletes") from error

    schema, mapping = table.schemas()[version.schema_id], table.name_mapping()
    columns = _columns(schema.fields, () if mapping is None else mapping.root)
    read_deletes = cache(partial(_read_deletes, table.io, version))
    files = []
    for task in tasks:
        file, deletes = task.file, list(task.delete_files)
        _check_supported(url, file, "data", ["PARQUET"])
        for each in deletes:
            _check_supported(url, each, "delete", ["PARQUET", "PUFFIN"])
        files.append(
            TableFile(
                urls.dataset_url(file.file_path),
                file.file_size_in_bytes,
                _partition_values(table.specs()[file.spec_id], file, schema),
                partial(_limits, schema, file),
                partial(_deleted_rows, read_deletes, deletes, file.file_path) if deletes else None,
            )
        )
    arrow_schema = table_schema(schema_to_pyarrow(schema, include_field_ids=False))
    return Snapshot(url, version, arrow_schema, columns, files, needs_ids=mapping is None)


def _check_supported(url: str, file: Any, role: str, formats: Sequence[str]) -> None:
    from pyiceberg.manifest import DataFileContent

    if file.file_format.name not in formats:
        raise refusal(url, "Iceberg", f"{file.file_format.name} {role} files")
    if file.key_metadata:
        raise refusal(url, "Iceberg", "encryption")
    content = DataFileContent(file.content).name  # In format version 1, pyiceberg gives a plain number.
    if content not in ("DATA", "POSITION_DELETES"):
        raise refusal(url, "Iceberg", content.lower().replace("_", " "))


def _columns(fields: Sequence[Any], mapped: Sequence[Any]) -> list[TableColumn]:
    """`mapped` is the table's name mapping, which names the columns in files that have no field ids."""
    by_id, columns = {each.field_id: each for each in mapped}, []
    for field in fields:
        entry = by_id.get(field.field_id)
        names, mapped_inner = ((), ()) if entry is None else (entry.names, entry.fields)
        kind = field.field_type
        while item := getattr(kind, "element_field", None) or getattr(kind, "value_field", None):
            kind = item.field_type
            mapped_inner = next((each.fields for each in mapped_inner if each.field_id == item.field_id), ())
        nested = _columns(kind.fields if kind.is_struct else (), mapped_inner)
        columns.append(TableColumn(field.name, names, field.field_id, nested, _plain(field.initial_default)))
    return columns


def _partition_values(spec: Any, file: Any, schema: Any) -> dict[str, Any]:
    """Only an identity partition tells a column's value. A file that was imported may lack that column."""
    names = {field.field_id: field.name for field in schema.fields}
    return {
        names[field.source_id]: _plain(file.partition[position])
        for position, field in enumerate(spec.fields)
        if str(field.transform) == "identity" and field.source_id in names
    }


def _plain(value: Any) -> Any:
    return value.bytes if isinstance(value, uuid.UUID) else value


def _limits(schema: Any, file: Any, name: str) -> Bounds | None:
    from pyiceberg.conversions import from_bytes

    field = next(each for each in schema.fields if each.name == name)
    limits: list[Any] = [(each or {}).get(field.field_id) for each in (file.lower_bounds, file.upper_bounds)]
    if None in limits or str(field.field_type) not in _WITH_LIMITS:
        return None
    try:
        low, high = (from_bytes(field.field_type, each) for each in limits)
    except (struct.error, UnicodeDecodeError):  # The file is from before the column's type was widened.
        return None
    return Bounds(low, high) if low <= high else None


def _deleted_rows(
    read: Callable[[str, str], Mapping[str, Array]], deletes: Sequence[Any], path: str
) -> Array:
    found = (read(each.file_path, each.file_format.name).get(path) for each in deletes)
    return np.unique(np.concatenate([np.empty(0, np.int64), *(each for each in found if each is not None)]))


def _read_deletes(io: Any, version: TableVersion, path: str, file_format: str) -> dict[str, Array]:
    """The positions in a file of positional deletes or of deletion vectors, by their data file's URL."""
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile

    try:
        with io.new_input(path).open() as stream:
            content = stream.read()
    except FileNotFoundError as error:
        raise version.gone_error(urls.redact(path)) from error
    if file_format == "PUFFIN":
        vectors = deletion_vectors_from_puffin_file(PuffinFile(content))
        return {each.referenced_data_file: as_numpy(one_chunk(each.to_vector())) for each in vectors}
    rows = pq.ParquetFile(pa.BufferReader(content)).read(["file_path", "pos"])
    grouped = rows.group_by("file_path").aggregate([("pos", "list")])
    return {
        file.as_py(): as_numpy(positions.values)
        for file, positions in zip(grouped["file_path"], grouped["pos_list"], strict=True)
    }
