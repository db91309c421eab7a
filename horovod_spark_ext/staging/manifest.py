"""The record that makes a folder of Parquet files a dataset. It is written last."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from data_loaders.parquet.opening import KnownFile
from data_loaders.storage import files, urls
from data_loaders.storage.files import Listing
from horovod_spark_ext.staging.request import ColumnStats
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

# Version 2 added fields to `ColumnStats`.
FORMAT_VERSION = 2
FILE_NAME = "_manifest.json"
SPLITS = ("train", "val")


class NewerFormatError(ValueError):
    """A later release wrote this dataset."""


@dataclass(frozen=True)
class StagedFile:
    split: str
    name: str
    size: int
    row_group_rows: list[int]
    row_group_bytes: list[int]  # In memory, whatever the compression.


@dataclass(frozen=True)
class Manifest:
    """A dataset's files and column statistics. It holds no path, option or row of the source."""

    created: float
    files: list[StagedFile]
    columns: dict[str, ColumnStats]
    dropped_rows: int = 0
    reusable: bool = True  # False if the sources changed while they were read.

    def files_of(self, split: str) -> list[StagedFile]:
        return [file for file in self.files if file.split == split]

    def rows(self, split: str) -> int:
        return sum(sum(file.row_group_rows) for file in self.files_of(split))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def is_intact(self, store: Store, folder: str) -> bool:
        """Return whether the dataset's folder has exactly the manifest's files, at their sizes."""
        fs, path = access.locate(store, folder)
        if not fs.async_impl:
            return all(self.matches(split, files.children(fs, urls.join(path, split))) for split in SPLITS)
        # An object store lists both splits in one request.
        listings: dict[str, Listing] = {split: {} for split in SPLITS}
        for name, entry in files.tree(fs, path).items():
            parent, _, child = name.rpartition("/")
            if parent in listings:
                listings[parent][child] = entry
        return all(self.matches(split, listed) for split, listed in listings.items())

    def matches(self, split: str, listed: Listing) -> bool:
        """Return whether a folder's listing has exactly this split's files, at their sizes."""
        sizes = {name: entry["size"] for name, entry in listed.items() if not name.startswith(("_", "."))}
        return sizes == {file.name: file.size for file in self.files_of(split)}

    def known_files(self, split: str) -> list[KnownFile]:
        """Describe a split's files to a reader, which then need not list them or read their footers."""
        return [
            KnownFile(file.name, file.size, tuple(file.row_group_rows), tuple(file.row_group_bytes))
            for file in self.files_of(split)
        ]

    def write(self, store: Store, folder: str) -> None:
        store.write_text(
            urls.join(folder, FILE_NAME), json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})
        )


def read_manifest(store: Store, folder: str) -> Manifest | None:
    """Return a dataset's manifest, or None if the dataset is unfinished, deleted or damaged.

    Raises:
        NewerFormatError: A later release wrote it.
    """
    try:
        fields = json.loads(store.read(urls.join(folder, FILE_NAME)))
        version = fields.pop("format_version")
        if version <= FORMAT_VERSION:
            fields["files"] = [StagedFile(**file) for file in fields["files"]]
            fields["columns"] = {name: ColumnStats(**stats) for name, stats in fields["columns"].items()}
            return Manifest(**fields)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None
    raise NewerFormatError(
        f"The dataset at {urls.redact(folder)} has format version {version}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade horovod-spark-ext, or delete that folder."
    )
