"""The `_common_metadata` file that makes a folder of Parquet a Petastorm dataset."""

import contextlib
import json
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.arrow import ArrowFSWrapper

from data_loaders.arguments import whole_number
from data_loaders.parquet.dataset import Dataset
from data_loaders.parquet.discovery import discover, partition_texts
from data_loaders.parquet.footers import common_schema, read_footers
from data_loaders.parquet.opening import Urls
from data_loaders.petastorm.errors import PetastormMetadataError
from data_loaders.petastorm.reader import open_stored, warn_if_set
from data_loaders.petastorm_format.schema import Unischema
from data_loaders.petastorm_format.stored_schema import UNISCHEMA_KEY, dump_unischema
from data_loaders.storage import urls
from data_loaders.storage.files import Storage

__all__ = [
    "ROW_GROUPS_PER_FILE_KEY",
    "UNISCHEMA_KEY",
    "PetastormMetadataError",
    "get_schema",
    "get_schema_from_dataset_url",
    "materialize_dataset",
]

ROW_GROUPS_PER_FILE_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"


@contextlib.contextmanager
def materialize_dataset(
    spark: Any,
    dataset_url: str | os.PathLike[str],
    schema: Unischema,
    row_group_size_mb: int | None = None,
    use_summary_metadata: bool = False,
    filesystem_factory: Callable[[], Any] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Surrounds a Spark write of Parquet to `dataset_url`, and then stores `schema` beside the files.

    If the block raises, no schema is stored. Either way the session's settings are put back.

    Args:
        spark: The session that writes.
        dataset_url: The folder that the block writes to.
        schema: The fields of the rows.
        row_group_size_mb: The size of the row groups that Spark writes inside the block.
        use_summary_metadata: Have Spark also write a `_metadata` file with every footer.
        filesystem_factory: Returns the fsspec or pyarrow file system on which to store the schema.
        storage_options: For the URL's own fsspec file system, where there is no factory.

    Raises:
        ValueError: The schema cannot be stored. This is checked before the block runs.
        PetastormMetadataError: The written files lack a field of the schema.
    """
    if not isinstance(schema, Unischema):
        raise ValueError(f"schema must be a Unischema; got a {type(schema).__name__}.")
    stored_schema = dump_unischema(schema)  # One that cannot be stored is refused before the job.
    settings = {"parquet.summary.metadata.level": "ALL" if use_summary_metadata else "NONE"}
    if row_group_size_mb is not None:
        settings["parquet.block.size"] = str(whole_number("row_group_size_mb", row_group_size_mb, 1) << 20)
        # By default the writer first looks at a row group's size after 100 rows, too late for images.
        settings["parquet.page.size.row.check.min"] = "3"
    with _configured(spark, settings):
        yield
    url = urls.dataset_url(dataset_url)
    storage = (
        _GivenStorage(url, filesystem_factory()) if filesystem_factory else Storage(url, storage_options)
    )
    _write_common_metadata(storage, url, schema, stored_schema)


def get_schema(dataset: Dataset) -> Unischema:
    """Return the Unischema that is stored with a dataset.

    Args:
        dataset: A reader's `dataset`.

    Raises:
        PetastormMetadataError: The dataset has none.
    """
    if dataset.unischema is None:
        raise PetastormMetadataError(
            f"{dataset.url} has no Petastorm schema in a _common_metadata file. Write it inside "
            "materialize_dataset, or read it as plain Parquet."
        )
    return dataset.unischema


def get_schema_from_dataset_url(
    dataset_url_or_urls: Urls,
    hdfs_driver: str = "libhdfs",
    storage_options: Mapping[str, Any] | None = None,
    filesystem: Any = None,
) -> Unischema:
    """Return the Unischema that is stored at a URL.

    Args:
        dataset_url_or_urls, storage_options, filesystem: As for `make_reader`.
        hdfs_driver: It has no effect, and any other value warns.

    Raises:
        PetastormMetadataError: The dataset has none, or it is damaged or refused.
    """
    warn_if_set("hdfs_driver", hdfs_driver)
    return get_schema(open_stored(dataset_url_or_urls, storage_options, filesystem))


@contextlib.contextmanager
def _configured(spark: Any, settings: Mapping[str, str]) -> Iterator[None]:
    """Spark copies the session's settings into a write's Hadoop configuration, also under Connect."""
    before = {key: spark.conf.get(key, None) for key in settings}
    try:
        for key, value in settings.items():
            spark.conf.set(key, value)
        yield
    finally:
        for key, value in before.items():
            if value is None:
                spark.conf.unset(key)
            else:
                spark.conf.set(key, value)


class _GivenStorage(Storage):
    def __init__(self, url: str, filesystem: Any) -> None:
        super().__init__(url, None)
        is_fsspec = isinstance(filesystem, fsspec.AbstractFileSystem)
        self.fs = filesystem if is_fsspec else ArrowFSWrapper(filesystem)

    def path(self, url: str) -> str:
        scheme, _, rest = url.partition("://")
        # A bucket is part of the path, and a name node is not.
        return (urlsplit(url).path if scheme in ("hdfs", "viewfs") else rest or url).rstrip("/")


def _write_common_metadata(storage: Storage, url: str, schema: Unischema, stored_schema: bytes) -> None:
    root = storage.path(url)
    files, _ = discover(storage, url)
    footers = list(read_footers(storage, files, None, statistics=False))
    columns = common_schema(files, footers)
    written = [*columns.names, *partition_texts(files)]
    if missing := [name for name in schema.fields if name not in written]:
        raise PetastormMetadataError(
            f"The schema has the fields {missing}, but the files at {url} have only {written}. "
            "Write a DataFrame made with schema.as_spark_schema() inside the block."
        )
    keys = {UNISCHEMA_KEY: stored_schema}
    if not storage.fs.exists(posixpath.join(root, "_metadata")):
        counts = {
            posixpath.relpath(file.path, root): len(footer.row_group_rows)
            for file, footer in zip(files, footers, strict=True)
        }
        keys[ROW_GROUPS_PER_FILE_KEY] = json.dumps(counts).encode()
    content = pa.BufferOutputStream()
    pq.write_metadata(columns.with_metadata(keys), content)
    storage.fs.pipe_file(posixpath.join(root, "_common_metadata"), content.getvalue().to_pybytes())
    # Hadoop's checksum of the file that Spark wrote there would now fail every read by Spark.
    if storage.fs.exists(checksum := posixpath.join(root, "._common_metadata.crc")):
        storage.fs.rm(checksum)
