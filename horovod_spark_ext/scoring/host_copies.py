"""Fetches a network from its store once on each host, however many tasks and executors score with it.

The copy lies in the executor's scratch folder, which Spark deletes when the executor ends. The host's other
executors find it by a link in the temporary folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

from horovod_spark_ext.runs.blobs import Blob, LocalBlob, LocalFolder
from horovod_spark_ext.stores import scratch

_NAME = "horovod-spark-ext-weights"
# After so long, a task stops waiting for another's download and makes a copy of its own.
_WAIT_SECONDS = 1800.0


class _Use:
    """A shared lock on a copy, which lasts as long as this object."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def on_this_host(files: Mapping[str, Blob], key: str) -> dict[str, Blob]:
    """Return local files with the same content. ``key`` is a name that only this content has."""
    links = Path(tempfile.gettempdir(), f"{_NAME}-{os.getuid()}-{scratch.kernel_id()}")
    with _locked(links) as is_locked:
        if is_locked:
            # Spark sets this for each Python worker, to folders that belong to its executor.
            folder = Path(os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or links, _NAME, key)
            if not all((folder / name).exists() for name in files):
                _fetch(files, folder, links / key)
            use = _Use(folder)
            return {
                name: LocalBlob(each.sha256, each.size, folder / name, use) for name, each in files.items()
            }
    own = LocalFolder()
    return {name: own.copy(each) for name, each in files.items()}


def _fetch(files: Mapping[str, Blob], folder: Path, link: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _remove_unused(folder.parent, link.parent)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        for name, blob in files.items():
            try:
                LocalBlob(blob.sha256, blob.size, link / name).copy_to(draft / name)
            except FileNotFoundError:
                blob.copy_to(draft / name)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    link.unlink(missing_ok=True)
    link.symlink_to(folder.absolute())


def _remove_unused(copies: Path, links: Path) -> None:
    """Delete the copies that no process has loaded, and the links that lead nowhere."""
    for folder in copies.iterdir():
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    for link in links.iterdir():
        if link.is_symlink() and not link.exists():
            link.unlink()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Lock the host's folder, and tell whether that worked. One that others can write to is not trusted."""
    with contextlib.ExitStack() as stack:
        is_locked = False
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            descriptor = stack.enter_context(_opened(folder))
            status = os.fstat(descriptor)
            if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                is_locked = _wait_for_lock(descriptor)
        yield is_locked


def _wait_for_lock(descriptor: int) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.05)
    return False


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
