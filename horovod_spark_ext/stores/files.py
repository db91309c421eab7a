"""Operations on an fsspec file system that write whole files and never read a path as a glob."""

from __future__ import annotations

import contextlib
import glob
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import fsspec
from fsspec.dircache import DirCache
from fsspec.implementations.local import LocalFileSystem

from data_loaders.storage import urls
from horovod_spark_ext import extras

_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")


def connect(url: str, storage_options: Mapping[str, Any] | None) -> fsspec.AbstractFileSystem:
    """A file system of our own that remembers no listing, since other processes write to it too."""
    if urls.is_local(url):
        return LocalFileSystem()
    with extras.needing("s3"):
        fs, _ = fsspec.core.url_to_fs(url, **{**(storage_options or {}), "skip_instance_cache": True})
    fs.dircache = DirCache(use_listings_cache=False)
    return fs


def make_parents(fs: fsspec.AbstractFileSystem, path: str) -> None:
    # Object stores have no folders, and s3fs would create a mistyped bucket.
    if not {"s3", "gs"} & _protocols(fs):
        fs.makedirs(posixpath.dirname(path), exist_ok=True)


def write_bytes(
    fs: fsspec.AbstractFileSystem, path: str, data: bytes, guard: Callable[[], None] = lambda: None
) -> None:
    """`guard` may raise to call the write off. It runs as late as the file system allows."""
    with _whole_file(fs, path) as target:
        if target == path:
            guard()
        fs.pipe_file(target, data)
        if target != path:
            guard()


def delete_drafts(fs: fsspec.AbstractFileSystem, folder: str) -> None:
    """Removes what killed writers left half written."""
    for name in filter(_DRAFT.fullmatch, children(fs, folder)):
        delete(fs, posixpath.join(folder, name))


def upload(fs: fsspec.AbstractFileSystem, local_file: str, path: str) -> None:
    with _whole_file(fs, path) as target:
        if _renames(fs):
            with open(local_file, "rb") as source, fs.open(target, "wb") as sink:
                shutil.copyfileobj(source, sink)
        else:
            fs.put_file(local_file, target)


def create(fs: fsspec.AbstractFileSystem, path: str) -> IO[bytes]:
    """A new file for sequential writing. Others may see it before it is complete."""
    make_parents(fs, path)
    stream: IO[bytes] = fs.open(path, "wb")
    return stream


def children(fs: fsspec.AbstractFileSystem, path: str) -> dict[str, dict[str, Any]]:
    """fsspec's details of each entry in a folder, by name. An absent folder is empty."""
    try:
        entries = fs.ls(path, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    named = {entry["name"].rstrip("/"): entry for entry in entries}
    return {posixpath.basename(name): entry for name, entry in named.items() if name != path.rstrip("/")}


def delete(fs: fsspec.AbstractFileSystem, path: str) -> None:
    # A second try covers entries that another process removed or added under us.
    for last_try in (False, False, True):
        try:
            _delete_tree(fs, path)
        except OSError:
            if not fs.exists(path):
                return
            if last_try:
                raise
        else:
            return


def delete_own(fs: fsspec.AbstractFileSystem, folder: str, is_own: Callable[[str], object]) -> list[str]:
    """Removes the files below `folder` that we wrote, and then the folders that are empty.

    Args:
        fs: The file system.
        folder: It goes too, if nothing is left in it.
        is_own: Takes a file's path relative to `folder`. A killed writer's drafts are always ours.

    Returns:
        The relative paths of the files that are left.
    """
    entries = tree(fs, folder)
    names = [name for name, entry in entries.items() if entry["type"] != "directory"]
    own = {name for name in names if is_own(name) or _DRAFT.fullmatch(posixpath.basename(name))}
    paths = [posixpath.join(folder, name) for name in sorted(own)]
    if fs.async_impl and paths and not any(map(glob.has_magic, paths)):
        with contextlib.suppress(FileNotFoundError):
            fs.rm(paths)  # An object store takes many in one request.
            paths = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            fs.rm_file(path)
    folders = [posixpath.join(folder, name) for name in sorted(entries.keys() - names, reverse=True)]
    for path in [*folders, folder]:
        remove_if_empty(fs, path)
    return sorted(set(names) - own)


def tree(fs: fsspec.AbstractFileSystem, folder: str) -> dict[str, dict[str, Any]]:
    """fsspec's details of each file and folder at any depth, by relative path. Links are not followed."""
    prefix = folder.rstrip("/") + "/"
    found = {path.rstrip("/"): entry for path, entry in fs.find(folder, withdirs=True, detail=True).items()}
    return {path.removeprefix(prefix): entry for path, entry in found.items() if path.startswith(prefix)}


def remove_if_empty(fs: fsspec.AbstractFileSystem, folder: str) -> None:
    # Object stores have no folders, and pyarrow's rmdir takes a folder's contents with it.
    with contextlib.suppress(OSError, ValueError):
        if not fs.async_impl and not children(fs, folder):
            fs.rmdir(folder)


def _delete_tree(fs: fsspec.AbstractFileSystem, path: str) -> None:
    if isinstance(fs, LocalFileSystem):
        fs.rm(path, recursive=True)
        return
    # Most file systems expand wildcards in rm(), which could then remove a neighbour.
    entries = fs.find(path, withdirs=True, detail=True)
    if not any(glob.has_magic(name) for name in [path, *entries]):
        fs.rm(path, recursive=True)
        return
    for name in sorted(entries, reverse=True):
        if entries[name]["type"] != "directory":
            fs.rm_file(name)
        elif fs.exists(name):
            fs.rmdir(name)


@contextlib.contextmanager
def _whole_file(fs: fsspec.AbstractFileSystem, path: str) -> Iterator[str]:
    """Yields the path to write so that `path` is never seen half written."""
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


def _protocols(fs: fsspec.AbstractFileSystem) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
