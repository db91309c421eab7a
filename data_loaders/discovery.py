"""Finding the data files under a path."""

import logging
import posixpath
from dataclasses import dataclass
from functools import partial

from data_loaders.storage import Storage, retried

logger = logging.getLogger(__name__)

_TABLE_FOLDERS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_SCHEMA_FILES = ("_common_metadata", "_metadata")
_LEFTOVERS = (".crc", "_$folder$", "._COPYING_")


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    folders: tuple[str, ...] = ()  # between the dataset's root and the file


def discover(storage: Storage, url: str) -> tuple[list[DataFile], DataFile | None]:
    """The data files in name order, and the file that may hold a Petastorm schema."""
    fs, root = storage.fs, storage.path(url)
    fs.invalidate_cache()
    try:
        info = retried(lambda: fs.info(root), root)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no file or folder at {url}. Check the path, and that this machine can see it."
        ) from None
    _refuse_enclosing_table(storage, root, url)
    if info["type"] != "directory":
        return [DataFile(root, fs.size(root))], _schema_file_in(storage, posixpath.dirname(root))

    listing = _sizes_under(storage, root)
    files, empty = [], []
    for path, size in sorted(listing.items()):
        parts = path[len(root) :].strip("/").split("/")
        _refuse_table_file(parts, url)
        if path.endswith(("/", *_LEFTOVERS)) or any(map(_is_hidden, parts)):
            continue
        if size:
            files.append(DataFile(path, size, tuple(parts[:-1])))
        else:
            empty.append(path)
    if empty:
        logger.warning("Skipping %d file(s) of 0 bytes, such as %s.", len(empty), empty[0])
    if not files:
        raise ValueError(
            f"There are no data files under {url}. Names that start with '_' or '.' do not count. "
            "Check the path, and that the job that writes it has finished."
        )
    for name in _SCHEMA_FILES:
        if (path := posixpath.join(root, name)) in listing:
            return files, DataFile(path, listing[path])
    return files, _schema_file_in(storage, root) if "=" in posixpath.basename(root) else None


def _sizes_under(storage: Storage, folder: str) -> dict[str, int]:
    """Every file's size by its path. A hidden folder may stand for what is in it."""
    fs = storage.fs
    if fs.async_impl:
        # Object stores list a whole tree in one call.
        found = retried(lambda: fs.find(folder, detail=True), folder)
        return {path: entry["size"] for path, entry in found.items()}
    # Elsewhere `find` leaves out, without a word, a folder that it fails to list. Nor does it follow links.
    sizes = {}
    for entry in retried(lambda: fs.ls(folder, detail=True), folder):
        path = entry["name"].rstrip("/")
        if _is_hidden(posixpath.basename(path)) and posixpath.basename(path) not in _SCHEMA_FILES:
            sizes[path] = 0
            continue
        if entry.get("islink") or entry["type"] == "link":
            entry = retried(partial(fs.info, path), path)
        if entry["type"] != "directory":
            sizes[path] = entry["size"]
        elif path != folder:
            sizes.update(_sizes_under(storage, path))
    return sizes


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _schema_file_in(storage: Storage, folder: str) -> DataFile | None:
    """The schema that Petastorm keeps beside a file, or above the file's partition folders."""
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    path = posixpath.join(folder, _SCHEMA_FILES[0])
    try:
        return DataFile(path, retried(lambda: storage.fs.size(path), path))
    except (FileNotFoundError, PermissionError):
        return None


def _is_iceberg_metadata(name: str) -> bool:
    return name.endswith((".metadata.json", ".metadata.json.gz")) or name == "version-hint.text"


def _refuse_table_file(parts: list[str], url: str) -> None:
    for folder in parts:
        if folder in _TABLE_FOLDERS:
            raise _table_error(url, "holds", _TABLE_FOLDERS[folder])
    if parts[-2:-1] == ["metadata"] and _is_iceberg_metadata(parts[-1]):
        raise _table_error(url, "holds", "Iceberg")


def _refuse_enclosing_table(storage: Storage, root: str, url: str) -> None:
    folder = root
    while True:
        for marker, table_format in _TABLE_FOLDERS.items():
            if _is_folder(storage, posixpath.join(folder, marker)):
                raise _table_error(url, "is" if folder == root else "is part of", table_format)
        metadata = posixpath.join(folder, "metadata")
        if _is_folder(storage, metadata) and any(map(_is_iceberg_metadata, _names(storage, metadata))):
            raise _table_error(url, "is" if folder == root else "is part of", "Iceberg")
        parent = posixpath.dirname(folder)
        if parent in ("", folder):
            return
        folder = parent


def _is_folder(storage: Storage, path: str) -> bool:
    try:
        return bool(retried(lambda: storage.fs.info(path), path)["type"] == "directory")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # Access is often limited to the dataset's own prefix.
        return False


def _names(storage: Storage, folder: str) -> list[str]:
    try:
        return [
            posixpath.basename(path) for path in retried(lambda: storage.fs.ls(folder, detail=False), folder)
        ]
    except PermissionError:
        return []


def _table_error(url: str, relation: str, table_format: str) -> ValueError:
    article = "an" if table_format == "Iceberg" else "a"
    return ValueError(
        f"{url} {relation} {article} {table_format} table. Its loose Parquet files include deleted and "
        f"outdated rows. Load it with spark.read.format({table_format.lower()!r}) and use fit(df)."
    )
