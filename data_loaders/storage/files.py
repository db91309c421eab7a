"""The fsspec layer: reads that survive a failed connection, and writes that leave whole files.

No path is read as a glob. Each operation makes as few requests as the file system allows, because an object
store charges for every one. Supervisors use this module, so importing it loads neither NumPy nor pyarrow.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import io
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

import fsspec
import tenacity
from fsspec.dircache import DirCache
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from data_loaders.storage import clouds, hdfs, urls
from data_loaders.storage.retries import request, retried, retry

T = TypeVar("T")

# fsspec's details of files and folders, such as "size" and "type", by name.
Listing = dict[str, dict[str, Any]]

REMOTE_BLOCK_BYTES = 1 << 20
# A smaller file is written sooner than a server copies it, and so costs little as a true second copy.
_LEAST_DUPLICATE_BYTES = 1 << 20
# No client sends a smaller file in parts.
_ONE_REQUEST_BYTES = 5 << 20

_STREAM_BYTES = 8 << 20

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
        return url_to_fs(self._url, self._options)[0]

    @property
    def is_local(self) -> bool:
        return type(self.fs) is LocalFileSystem

    def path(self, url: str) -> str:
        if self.is_local:
            return os.path.abspath(url.removeprefix("file://"))
        return url_to_fs(url, self._options)[1].rstrip("/")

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


def url_to_fs(url: str, storage_options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """As fsspec's function of this name, for Hadoop's spellings of a URL too."""
    fs, path = fsspec.core.url_to_fs(urls.for_fsspec(url), **(storage_options or {}))
    clouds.shorten_pauses(fs)
    return fs, path


def connect(url: str, storage_options: Mapping[str, Any] | None) -> fsspec.AbstractFileSystem:
    """Make a new file system object that caches no listing, since other processes write there too."""
    if urls.is_local(url):
        # url_to_fs would take a "::" in the path for a chain of file systems.
        return LocalFileSystem()
    fs, _ = url_to_fs(url, {**(storage_options or {}), "skip_instance_cache": True})
    fs.dircache = DirCache(use_listings_cache=False)
    return fs


def file_info(fs: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
    """As `fs.info`, also for a folder to which the keys are limited, so that they may only list it."""
    try:
        return dict(fs.info(path))
    except PermissionError:
        if not (clouds.is_object_store(fs) and fs.ls(path)):
            raise
        return {"name": path, "type": "directory", "size": 0}


def exists(fs: fsspec.AbstractFileSystem, path: str) -> bool:
    """Whether there is a file or a folder. fsspec's `exists` may take a failing store for an empty one."""
    try:
        _request(fs, path, lambda: file_info(fs, path))
    except (FileNotFoundError, NotADirectoryError):
        return hdfs.is_hdfs(fs) and posixpath.basename(path) in children(fs, posixpath.dirname(path))
    return True


def is_file(fs: fsspec.AbstractFileSystem, path: str) -> bool:
    """As `fs.isfile`, which may take a failing server for an absent file."""
    if not has_server(fs):
        return bool(fs.isfile(path))
    try:
        return bool(_request(fs, path, lambda: file_info(fs, path))["type"] == "file")
    except (FileNotFoundError, NotADirectoryError):
        return False


def read(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
    """Read a whole file, even one that is being replaced."""
    folder, name = posixpath.split(path)
    source = path
    for _ in range(3):  # The successor that a listing shows may have been moved by the time it is read.
        try:
            return _request(fs, path, functools.partial(fetch, fs, source))
        except FileNotFoundError:
            entry = children(fs, folder).get(name) if hdfs.is_hdfs(fs) else None
            if entry is None or entry["type"] != "file":
                raise
            source = entry["name"]
    return _request(fs, path, functools.partial(fetch, fs, source))


def fetch(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
    """Read a whole file in one request, without retries. For a large one `fs.cat_file` can be faster."""
    # Unless it is told to use one connection, s3fs first asks for the size, to fetch parts in parallel.
    options = {"max_concurrency": 1} if _takes(fs.__class__, "cat_file", "max_concurrency") else {}
    return bytes(fs.cat_file(path, **options))


def read_blocks(fs: fsspec.AbstractFileSystem, path: str) -> Iterator[bytes]:
    """Yield a file's content a few megabytes at a time, without retries."""
    with fs.open(path, "rb") as file:
        while block := file.read(_STREAM_BYTES):
            yield block


def children(fs: fsspec.AbstractFileSystem, folder: str) -> Listing:
    """List the entries directly inside a folder. An absent folder is empty."""
    listing = _list(fs, folder)
    return hdfs.with_successors(listing) if hdfs.is_hdfs(fs) else listing


def _list(fs: fsspec.AbstractFileSystem, folder: str) -> Listing:
    try:
        entries = _request(fs, folder, lambda: fs.ls(folder, detail=True))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    named = {entry["name"].rstrip("/"): entry for entry in entries}
    return {posixpath.basename(name): entry for name, entry in named.items() if name != folder.rstrip("/")}


def tree(fs: fsspec.AbstractFileSystem, folder: str) -> Listing:
    """List the files and folders at any depth, by relative path. Links are not followed."""
    prefix = folder.rstrip("/") + "/"
    entries = _request(fs, folder, lambda: fs.find(folder, withdirs=True, detail=True))
    # For a file adlfs returns a list, whatever `detail` says.
    found = {path.rstrip("/"): entries[path] for path in entries if path != folder}
    return {path.removeprefix(prefix): entry for path, entry in found.items() if path.startswith(prefix)}


def make_parents(fs: fsspec.AbstractFileSystem, path: str) -> None:
    """Create the folders above `path`, on a file system that has folders."""
    # Object stores have no folders, and their clients would create a mistyped bucket or container.
    if not clouds.is_object_store(fs):
        fs.makedirs(posixpath.dirname(path), exist_ok=True)


def write_bytes(
    fs: fsspec.AbstractFileSystem,
    path: str,
    data: bytes,
    guard: Callable[[], None] = lambda: None,
    same_as: str | None = None,
) -> None:
    """Create or replace a file and its parent folders. Readers see all of it or none of it.

    `guard` cancels the write by raising. It runs as late as the file system allows. `same_as` is a file that
    holds `data` already. A large one is linked, or copied by the server, where the file system can.
    """
    source = same_as if len(data) >= _LEAST_DUPLICATE_BYTES else None
    if source is not None and is_link_to(fs, source, path):  # A rename onto it would leave the draft.
        guard()
        return
    with _whole_file(fs, path) as target:

        def write() -> None:
            if target == path:
                guard()
            if source is None or not _duplicate(fs, source, target):
                fs.pipe_file(target, data)

        _write_request(fs, path, write, len(data))
        if target != path:
            guard()


def write_stream(
    fs: fsspec.AbstractFileSystem,
    path: str,
    write: Callable[[IO[bytes]], object],
    guard: Callable[[], None] = lambda: None,
    same_as: str | None = None,
) -> None:
    """As `write_bytes`, without retries, for a file that `write` makes piece by piece. It may not seek."""
    if same_as is not None and is_link_to(fs, same_as, path):
        guard()
        return
    with _whole_file(fs, path) as target:
        if target == path:
            guard()
        if same_as is not None and _duplicate(fs, same_as, target):
            guard()
            return
        file = fs.open(target, "wb")
        try:
            write(file)
            guard()
        except BaseException:
            with contextlib.suppress(Exception):
                if isinstance(file, AbstractBufferedFile):  # Closing it would publish what there is.
                    file.closed = True
                    file.discard()
                else:
                    file.close()
            raise
        file.close()


def _duplicate(fs: fsspec.AbstractFileSystem, source: str, target: str) -> bool:
    """Make `target` without sending its bytes, and tell whether that worked."""
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    # Some mounts have no links, and some keys may not copy. If the store itself fails, so will the write.
    with contextlib.suppress(Exception):
        if type(fs) is LocalFileSystem:
            os.link(source, target)
            return True
        # adlfs returns before Azure has finished a copy, and other clients copy through this process.
        if not {"s3", "gs"}.isdisjoint(protocols):
            fs.cp_file(source, target)
            return True
    return False


def is_link_to(fs: fsspec.AbstractFileSystem, source: str, path: str) -> bool:
    """Whether these are two names of one local file, so that writing to either changes both."""
    with contextlib.suppress(OSError):
        return type(fs) is LocalFileSystem and os.path.samefile(source, path)
    return False


def upload(fs: fsspec.AbstractFileSystem, local_file: str, path: str) -> None:
    """Copy a local file to `path`. Readers see all of it or none of it."""
    with _whole_file(fs, path) as target:
        if _renames(fs):
            with open(local_file, "rb") as source, fs.open(target, "wb") as sink:
                shutil.copyfileobj(source, sink)
        else:
            size = os.path.getsize(local_file)
            _write_request(fs, path, lambda: fs.put_file(local_file, target), size, local_file)


def create(fs: fsspec.AbstractFileSystem, path: str) -> IO[bytes]:
    """Open a new file for sequential writing. On an object store it is held in memory until it is closed."""
    if clouds.is_object_store(fs):
        return _NewObject(fs, path)
    make_parents(fs, path)
    stream: IO[bytes] = fs.open(path, "wb")
    return stream


class _NewObject(io.BytesIO):
    """Is sent whole when it is closed, since a client's stream cannot go on after a failed request."""

    def __init__(self, fs: fsspec.AbstractFileSystem, path: str) -> None:
        self._fs, self._path = fs, path

    def __del__(self) -> None:
        """Send nothing, where the base class would close a file that an error has left unfinished."""

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            write_bytes(self._fs, self._path, data)


def delete(fs: fsspec.AbstractFileSystem, path: str) -> None:
    """Remove one file, if it exists."""
    if hdfs.is_hdfs(fs):  # A successor that a killed writer left would bring the file back.
        folder, name = posixpath.split(path)
        for match in map(hdfs.SUCCESSOR.fullmatch, _list(fs, folder)):
            if match and match["name"] == name:
                _delete(fs, posixpath.join(folder, match[0]))
    _delete(fs, path)


def _delete(fs: fsspec.AbstractFileSystem, path: str) -> None:
    if clouds.is_object_store(fs) and fs.async_impl:
        with contextlib.suppress(FileNotFoundError):
            _request(fs, path, lambda: fs.rm_file(path))
        return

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
        # adlfs would otherwise ask whether each file exists, one after the other.
        options = {"expand_path": False} if _takes(fs.__class__, "rm", "expand_path") else {}
        with contextlib.suppress(FileNotFoundError):
            _request(fs, paths[0], lambda: fs.rm(list(paths), **options))
            return
    for path in paths:
        _delete(fs, path)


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
    own = {
        name for name in names if is_own(hdfs.final_name(name)) or _DRAFT.fullmatch(posixpath.basename(name))
    }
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
        if hdfs.is_hdfs(fs):
            hdfs.replace(fs, draft, path)
        else:
            fs.mv(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            fs.rm_file(draft)
        raise


def has_server(fs: fsspec.AbstractFileSystem) -> bool:
    """Whether this is an object store or HDFS, whose passing errors can be told from lasting ones."""
    return clouds.is_object_store(fs) or hdfs.is_hdfs(fs)


def _request(fs: fsspec.AbstractFileSystem, path: str, action: Callable[[], T]) -> T:
    """Run `action`, and repeat it while a server is busy or out of reach."""
    if not has_server(fs):
        return action()
    try:
        return request(action)
    except PermissionError as error:  # The servers' own text names neither the file nor the bucket.
        raise PermissionError(
            f"Access to {path} was denied ({error}). Check the spelling of the path, and that the "
            "credentials may list, read, write and delete below the store's folder."
        ) from error


def _write_request(
    fs: fsspec.AbstractFileSystem,
    path: str,
    write: Callable[[], object],
    size: int,
    source: str | None = None,
) -> None:
    """As `_request`. Unless the local file `source` is gone, all that a write can miss is its bucket."""
    if size >= _ONE_REQUEST_BYTES and clouds.is_object_store(fs):
        # A client repeats a part whose reply was lost, and a server may refuse that with any error. The
        # upload must then begin again.
        with contextlib.suppress(Exception):
            _request(fs, path, write)
            return
    try:
        _request(fs, path, write)
    except FileNotFoundError as error:
        if not clouds.is_object_store(fs) or (source is not None and not os.path.exists(source)):
            raise
        raise FileNotFoundError(
            f"Cannot write {path}: there is no bucket or container {path.partition('/')[0]!r}. Check its "
            "spelling, or create it first."
        ) from error


def _renames(fs: fsspec.AbstractFileSystem) -> bool:
    """False for object stores, where a file appears at once and fsspec's mv() is a copy."""
    return not fs.async_impl and type(fs).mv is not fsspec.AbstractFileSystem.mv


@functools.cache
def _takes(fs_class: type, method: str, option: str) -> bool:
    # fsspec documents that the coroutine behind an async file system's method has its name with a "_".
    coroutine = getattr(fs_class, f"_{method}", None)
    return coroutine is not None and option in inspect.signature(coroutine).parameters
