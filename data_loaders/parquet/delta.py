"""Asks `deltalake` which files, columns and deleted rows make up a version of a Delta table."""

import json
import posixpath
from collections.abc import Mapping
from datetime import timedelta
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

import fsspec.config
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import Array, as_numpy
from data_loaders.parquet.filters import Bounds
from data_loaders.parquet.row_groups import TableVersion
from data_loaders.parquet.snapshot import Snapshot, TableColumn, TableFile, refusal, table_schema
from data_loaders.storage import urls
from data_loaders.storage.files import Storage, children

_MILLISECOND = timedelta(milliseconds=1)
_LATEST_READER_VERSION = 3
# A variant column cannot become a tensor, but does not affect the others.
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
# deltalake's names for the options of s3fs, adlfs and gcsfs.
_S3_OPTIONS = {
    **dict.fromkeys(("key", "username", "aws_access_key_id"), "aws_access_key_id"),
    **dict.fromkeys(("secret", "password", "aws_secret_access_key"), "aws_secret_access_key"),
    **dict.fromkeys(("token", "aws_session_token"), "aws_session_token"),
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}
_AZURE_OPTIONS = {
    name: f"azure_storage_{name}"
    for name in ("account_name", "account_key", "sas_token", "client_id", "client_secret", "tenant_id")
}
_OPTIONS = {
    "s3": _S3_OPTIONS,
    **dict.fromkeys(("abfs", "abfss", "az"), _AZURE_OPTIONS),
    "gs": {"token": "google_application_credentials"},
}
# These affect neither where requests go nor who signs them.
_TUNING = {
    "config_kwargs",
    "default_block_size",
    "max_concurrency",
    "project",
    "skip_instance_cache",
    "use_listings_cache",
}


def url_of(table: Any) -> str:
    return urls.dataset_url(unquote(table.table_uri)).rstrip("/")


def is_table(storage: Storage, url: str) -> bool:
    try:
        return bool(children(storage.fs, posixpath.join(storage.path(url), "_delta_log")))
    except PermissionError:  # Keys may be limited to reading one file.
        return False


def open_folder(url: str, storage_options: Mapping[str, Any] | None) -> Any:
    """The latest version of the table in a folder, as a `DeltaTable`."""
    try:
        import deltalake
    except ImportError as error:
        raise ImportError(
            f"{urls.redact(url)} is a Delta table, and reading one needs deltalake. Run: pip install "
            '"horovod-spark-ext[delta]". Or load it with Spark and use fit(df).'
        ) from error
    try:
        if urls.is_local(url):
            return deltalake.DeltaTable(urls.localize(url))
        return deltalake.DeltaTable(url, storage_options=_translated(url, storage_options or {}))
    except deltalake.exceptions.DeltaError as error:
        raise _unreadable(url, error) from error


def snapshot(table: Any, pinned: TableVersion | None) -> Snapshot:
    """The version that `table` has loaded, or else `pinned` if that is a version of the same table."""
    from deltalake.exceptions import DeltaError

    loaded = table.version()
    if pinned is None or pinned.table_id != table.metadata().id or pinned.number == loaded:
        return _loaded_snapshot(table)
    # A DeltaTable does not give out its storage options, so no second one can be made from it.
    try:
        table.load_as_version(pinned.number)
    except (DeltaError, FileNotFoundError) as error:
        raise pinned.gone_error(f"The log at {urls.redact(url_of(table))}/_delta_log") from error
    try:
        return _loaded_snapshot(table)
    finally:
        table.load_as_version(loaded)


def _loaded_snapshot(table: Any) -> Snapshot:
    from deltalake.exceptions import DeltaError

    url, protocol, metadata = url_of(table), table.protocol(), table.metadata()
    version = TableVersion("Delta", metadata.id, table.version())
    mode = metadata.configuration.get("delta.columnMapping.mode", "none")
    if protocol.min_reader_version > _LATEST_READER_VERSION:
        raise refusal(url, "Delta", f"reader version {protocol.min_reader_version}")
    if unknown := sorted(set(protocol.reader_features or ()) - _READER_FEATURES):
        raise refusal(url, "Delta", f"the reader features {unknown}")
    if mode not in ("none", "name", "id"):
        raise refusal(url, "Delta", f"the column mapping mode {mode!r}")
    schema = table_schema(pa.schema(table.schema().to_arrow()))
    columns = [_column(each, mode) for each in json.loads(table.schema().to_json())["fields"]]
    try:
        actions = pa.table(table.get_add_actions())
        deleted = _deleted_rows(table) if "deletionVectors" in (protocol.reader_features or ()) else {}
    except (DeltaError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError) or "not found" in str(error).lower():
            raise version.gone_error(f"A file of deleted rows ({error})") from error
        raise _unreadable(url, error) from error

    @cache
    def listed(kind: str, name: str) -> list[Any]:
        if kind not in actions.schema.names or actions.schema.field(kind).type.get_field_index(name) < 0:
            return [None] * len(actions)
        return list(pc.struct_field(actions[kind], [name]).to_pylist())

    def limits(index: int, name: str) -> Bounds | None:
        # The log cuts text short and holds floats as decimals, so those are left to the files' footers.
        data_type = schema.field(name).type
        is_time = pa.types.is_timestamp(data_type)
        if not (is_time or pa.types.is_integer(data_type) or pa.types.is_date(data_type)):
            return None
        # deltalake lists statistics by the names in the files, and partition values by the table's names.
        (stored,) = columns[schema.get_field_index(name)].stored_names
        try:
            low, high = listed("min", stored)[index], listed("max", stored)[index]
            if low is None or high is None:
                return None
            # Timestamps are cut to milliseconds.
            return Bounds(low - _MILLISECOND, high + _MILLISECOND) if is_time else Bounds(low, high)
        except OverflowError:
            return None

    files, sizes = [], actions["size_bytes"].to_pylist()
    for index, path in enumerate(map(unquote, actions["path"].to_pylist())):
        # A shallow clone lists another table's files by their URLs.
        file_url = urls.dataset_url(path) if urls.scheme_of(path) or path[0] == "/" else urls.join(url, path)
        positions = deleted.pop(file_url, None)
        files.append(
            TableFile(
                file_url,
                sizes[index],
                {name: listed("partition", name)[index] for name in metadata.partition_columns},
                partial(limits, index),
                None if positions is None else partial(np.asarray, positions),
            )
        )
    if deleted:
        raise refusal(url, "Delta", f"a deletion vector for a file that it does not list, {min(deleted)}")
    return Snapshot(
        url, version, schema, columns, files, metadata.partition_columns, ignores_case=mode == "none"
    )


def _column(described: Mapping[str, Any], mode: str) -> TableColumn:
    name, data_type, metadata = described["name"], described["type"], described.get("metadata") or {}
    while isinstance(data_type, dict) and data_type["type"] in ("array", "map"):
        data_type = data_type.get("elementType") or data_type["valueType"]
    return TableColumn(
        name,
        [name if mode == "none" else metadata["delta.columnMapping.physicalName"]],
        int(metadata["delta.columnMapping.id"]) if mode == "id" else None,
        [_column(each, mode) for each in data_type.get("fields", ())] if isinstance(data_type, dict) else (),
    )


def _deleted_rows(table: Any) -> dict[str, Array]:
    """The positions in each deletion vector, by its data file's URL."""
    return {
        urls.dataset_url(unquote(path.as_py())): np.flatnonzero(~as_numpy(kept.values))
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for path, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }


def _translated(url: str, storage_options: Mapping[str, Any]) -> dict[str, str]:
    """fsspec's options as deltalake's. One that is left out could send it to another place or account."""
    names = _OPTIONS.get(urls.scheme_of(url) or "", {})
    # fsspec takes defaults from its configuration files and from variables such as FSSPEC_S3_ENDPOINT_URL.
    storage_options = {**fsspec.config.conf.get(urls.kind_of(url), {}), **storage_options}
    given = {**storage_options, **(storage_options.get("client_kwargs") or {}), "client_kwargs": None}
    given = {name: value for name, value in given.items() if value and name not in _TUNING}
    is_key_file = names is not _OPTIONS["gs"] or str(given.get("token", ".json")).endswith(".json")
    if unknown := sorted(given.keys() - names.keys()) or ([] if is_key_file else ["token"]):
        raise ValueError(
            f"{urls.redact(url)} is a Delta table, and deltalake, which reads its log, has nothing like the "
            f"storage options {unknown}. Open it with deltalake.DeltaTable(url, storage_options=...), and "
            "pass that in place of the path."
        )
    options = {names[name]: "true" if value is True else str(value) for name, value in given.items()}
    if options.get("aws_endpoint_url", "").startswith("http://"):
        options["allow_http"] = "true"
    return options


def _unreadable(url: str, error: Exception) -> ValueError:
    return ValueError(
        f"{urls.redact(url)} is a Delta table that deltalake cannot read ({' '.join(str(error).split())}). "
        "Load it with spark.read.format('delta') and use fit(df)."
    )
