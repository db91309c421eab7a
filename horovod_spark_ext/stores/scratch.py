"""Local temporary folders that a later process removes if their own is killed."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
import weakref
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def kernel_id() -> str:
    """Name this kernel. Where hosts share a temporary folder, one may not see the locks of another."""
    try:
        name = _BOOT_ID.read_text()
    except OSError:
        name = socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def _prefix() -> str:
    return f"horovod-spark-ext-scratch-{kernel_id()}-"


def new_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder, which is locked for as long as the returned object lives."""
    folder = tempfile.TemporaryDirectory(prefix=_prefix())
    weakref.finalize(folder, os.close, _lock(folder.name))
    return folder


def folder_of(owner: object) -> Path:
    """Make a temporary folder that lasts, and is locked, as long as ``owner``. A fork does not delete it."""
    folder = tempfile.mkdtemp(prefix=_prefix())
    weakref.finalize(owner, _remove, folder, _lock(folder), os.getpid())
    return Path(folder)


def _lock(folder: str) -> int:
    """Lock a folder until the returned descriptor is closed."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Where it cannot be locked, `remove_abandoned` cannot lock it either.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _remove(folder: str, descriptor: int, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)


def remove_abandoned() -> None:
    """Delete this user's folders that nobody has locked. An empty one may be about to be, and stays."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid() and os.listdir(descriptor):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
