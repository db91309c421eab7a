"""The fsspec layer: reads that survive a failed connection, and writes that leave whole files.

No path is read as a glob. Each operation makes as few requests as the file system allows, because an object
store charges for every one. Supervisors use this module, so importing it loads neither NumPy nor pyarrow.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import fsspec
import tenacity
from fsspec.dircache import DirCache
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from data_loaders.storage import urls
from data_loaders.storage.retries import retried, retry

# fsspec's details of files and folders, such as "size" and "type", by name.
Listing = dict[str, dict[str, Any]]

REMOTE_BLOCK_BYTES = 1 << 20

_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")


class Storage:
    """The file system that a dataset is read from. It connects on first use, so that it can be pickled."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url = url
        self._options = dict(options or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._url, self._options)

    @functools.cached_property
    def fs(self) -> Any:
        if "://" not in self._url or self._url.startswith("file://"):
            # url_to_fs would take a "::" in the path for a chain of file systems.
            return LocalFileSystem()
        return fsspec.core.url_to_fs(self._url, **self._options)[0]

    @property
    def is_local(self) -> bool:
        return type(self.fs) is LocalFileSystem

    def path(self, url: str) -> str:
        if self.is_local:
            return os.path.abspath(url.removeprefix("file://"))
        return str(fsspec.core.url_to_fs(url, **self._options)[1]).rstrip("/")

    def open(self, path: str, size: int, span: range = range(0)) -> Any:
        """Open a pyarrow file. The bytes of `span` will be read, so a remote one fetches them at once."""
        import pyarrow as pa

        if self.is_local:
            return pa.OSFile(path)
        return pa.PythonFile(_RetryingFile(self.fs, path, size, span), mode="r")


class _RetryingFile(AbstractBufferedFile):  # type: ignore[misc]
    """Repeats a failed read on a new connection, so the decoder above it never loses its place."""

    def __init__(self, fs: Any, path: str, size: int, span: range) -> None:
        self._file: Any = None
        self._span = span
        self._fetched: bytes | None = None
        super().__init__(fs, path, cache_type="none", size=size)

    def close(self) -> None:
        self._disconnect()
        self._fetched = None
        super().close()

    def _fetch_range(self, start: int, end: int) -> bytes:
        """fsspec's hook for every read."""
        return retried(lambda: self._read(start, min(end, self.size)), self.path)

    def _read(self, start: int, stop: int) -> bytes:
        span = self._span
        if span.start <= start < stop <= span.stop:
            if self._fetched is None:
                data = self.fs.cat_file(self.path, start=span.start, end=span.stop)
                self._fetched = _whole(data, span.start, len(span))
            return self._fetched[start - span.start : stop - span.start]
        try:
            if self._file is None:
                self._file = self.fs.open(self.path, "rb", block_size=REMOTE_BLOCK_BYTES)
            self._file.seek(start)
            return _whole(self._file.read(stop - start), start, stop - start)
        except Exception:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):
                file.close()


def _whole(data: bytes, offset: int, size: int) -> bytes:
    if len(data) != size:
        raise OSError(f"got {len(data):,} of {size:,} bytes at offset {offset:,}")
    return data


def connect(url: str, storage_options: Mapping[str, Any] | None) -> fsspec.AbstractFileSystem:
    """Make a new file system object that caches no listing, since other processes write there too."""
    if urls.is_local(url):
        # url_to_fs would take a "::" in the path for a chain of file systems.
        return LocalFileSystem()
    fs, _ = fsspec.core.url_to_fs(url, **{**(storage_options or {}), "skip_instance_cache": True})
    fs.dircache = DirCache(use_listings_cache=False)
    return fs


def read(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
    """Read a whole file in one request. For a large file `fs.cat_file` can be faster."""
    # Unless it is told to use one connection, s3fs first asks for the size, to fetch parts in parallel.
    options = {"max_concurrency": 1} if _reads_in_parts(fs.__class__) else {}
    return bytes(fs.cat_file(path, **options))


def children(fs: fsspec.AbstractFileSystem, folder: str) -> Listing:
    """List the entries directly inside a folder. An absent folder is empty."""
    try:
        entries = fs.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    named = {entry["name"].rstrip("/"): entry for entry in entries}
    return {posixpath.basename(name): entry for name, entry in named.items() if name != folder.rstrip("/")}


def tree(fs: fsspec.AbstractFileSystem, folder: str) -> Listing:
    """List the files and folders at any depth, by relative path. Links are not followed."""
    prefix = folder.rstrip("/") + "/"
    found = {path.rstrip("/"): entry for path, entry in fs.find(folder, withdirs=True, detail=True).items()}
    return {path.removeprefix(prefix): entry for path, entry in found.items() if path.startswith(prefix)}


def make_parents(fs: fsspec.AbstractFileSystem, path: str) -> None:
    """Create the folders above `path`, on a file system that has folders."""
    # Object stores have no folders, and s3fs would create a mistyped bucket.
    if {"s3", "gs"}.isdisjoint([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol):
        fs.makedirs(posixpath.dirname(path), exist_ok=True)


def write_bytes(
    fs: fsspec.AbstractFileSystem, path: str, data: bytes, guard: Callable[[], None] = lambda: None
) -> None:
    """Create or replace a file and its parent folders. Readers see all of it or none of it.

    `guard` cancels the write by raising. It runs as late as the file system allows.
    """
    with _whole_file(fs, path) as target:
        if target == path:
            guard()
        fs.pipe_file(target, data)
        if target != path:
            guard()


def upload(fs: fsspec.AbstractFileSystem, local_file: str, path: str) -> None:
    """Copy a local file to `path`. Readers see all of it or none of it."""
    with _whole_file(fs, path) as target:
        if _renames(fs):
            with open(local_file, "rb") as source, fs.open(target, "wb") as sink:
                shutil.copyfileobj(source, sink)
        else:
            fs.put_file(local_file, target)


def create(fs: fsspec.AbstractFileSystem, path: str) -> IO[bytes]:
    """Open a new file for sequential writing. Others may see it before it is complete."""
    make_parents(fs, path)
    stream: IO[bytes] = fs.open(path, "wb")
    return stream


def delete(fs: fsspec.AbstractFileSystem, path: str) -> None:
    """Remove one file, if it exists."""

    def remove() -> None:
        # Not fs.rm, which expands wildcards and could then remove a neighbour.
        with contextlib.suppress(FileNotFoundError):
            fs.rm_file(path)

    try:
        retry(remove, attempts=3, pauses=tenacity.wait_none())
    except OSError:
        if fs.exists(path):
            raise


def delete_many(fs: fsspec.AbstractFileSystem, paths: Sequence[str]) -> None:
    """Remove those of the files that exist. An object store takes many in one request."""
    if fs.async_impl and paths and not any(map(glob.has_magic, paths)):
        with contextlib.suppress(FileNotFoundError):
            fs.rm(list(paths))
            return
    for path in paths:
        delete(fs, path)


def delete_drafts(fs: fsspec.AbstractFileSystem, folder: str) -> None:
    """Remove the temporary files that killed writers left in a folder."""
    if _renames(fs):  # Other file systems are written to directly.
        names = filter(_DRAFT.fullmatch, children(fs, folder))
        delete_many(fs, [posixpath.join(folder, name) for name in names])


def delete_own(fs: fsspec.AbstractFileSystem, folder: str, is_own: Callable[[str], object]) -> None:
    """Remove the files below `folder` that we wrote, and then the folders that are empty.

    Args:
        fs: The file system.
        folder: It is removed too, if nothing is left in it.
        is_own: Takes a file's path relative to `folder`. A killed writer's temporary files are always ours.
    """
    entries = tree(fs, folder)
    names = [name for name, entry in entries.items() if entry["type"] != "directory"]
    own = {name for name in names if is_own(name) or _DRAFT.fullmatch(posixpath.basename(name))}
    delete_many(fs, [posixpath.join(folder, name) for name in sorted(own)])
    folders = [posixpath.join(folder, name) for name in sorted(entries.keys() - names, reverse=True)]
    for path in [*folders, folder]:
        remove_if_empty(fs, path)


def remove_if_empty(fs: fsspec.AbstractFileSystem, folder: str) -> None:
    """Remove a folder that holds nothing. A failure is ignored."""
    # Object stores have no folders, and pyarrow's rmdir takes a folder's contents with it.
    with contextlib.suppress(OSError, ValueError):
        if not fs.async_impl and not children(fs, folder):
            fs.rmdir(folder)


@contextlib.contextmanager
def _whole_file(fs: fsspec.AbstractFileSystem, path: str) -> Iterator[str]:
    """Yield the path to write to, so that `path` is never seen half written."""
    make_parents(fs, path)
    if not _renames(fs):
        yield path
        return
    draft = posixpath.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        fs.mv(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            fs.rm_file(draft)
        raise


def _renames(fs: fsspec.AbstractFileSystem) -> bool:
    """False for object stores, where a file appears at once and fsspec's mv() is a copy."""
    return not fs.async_impl and type(fs).mv is not fsspec.AbstractFileSystem.mv


@functools.cache
def _reads_in_parts(fs_class: type) -> bool:
    # `_cat_file` is fsspec's documented name for the coroutine behind an async file system's cat_file.
    coroutine = getattr(fs_class, "_cat_file", None)
    return coroutine is not None and "max_concurrency" in inspect.signature(coroutine).parameters
