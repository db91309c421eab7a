"""The folders in which a host keeps decoded rows: where they lie, how large they may be and when they go.

A private index in the temporary folder has a link to each, so that all of a user's processes find them,
whichever executor made them. A reader holds a shared lock on the folder that it uses, which the kernel
drops if the reader is killed. A folder that nobody has locked may be removed at any time.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

# The id of the process that launches workers here. While that lives, their folders wait for later fits.
KEEPER_VARIABLE = "HOROVOD_SPARK_EXT_KEEPER"
IDLE_SECONDS = 15 * 60

_NAME = "horovod-spark-ext-rows"
_LOCK_SECONDS = 2.0
# Between two measurements of the disk, a reader may take this part of the room that is left, up to this size.
_UNMEASURED_SHARE, _UNMEASURED_BYTES = 1 / 256, 64 << 20
_IN_MEMORY = {"tmpfs", "ramfs"}
# These may report a full disk only after a write has returned, or lose a mapped file: a SIGBUS either way.
_REMOTE = {"nfs", "nfs4", "cifs", "smb3", "9p", "ceph", "lustre", "gpfs", "beegfs", "fuse", "virtiofs"}


class CacheFolder:
    """This host's folder for `key`, which stays for as long as it is in use.

    Args:
        share: The part of the disk's free space that all such folders together may take.
        prepare: Makes the files of a new folder. No other reader sees the folder before that has returned.

    Raises:
        OSError: There is no local disk, or the folder cannot be made or trusted.
    """

    def __init__(self, key: str, share: float, prepare: Callable[[Path], None]) -> None:
        self._share, self._index = share, _index_path()
        self._allowance = 0.0
        with _locked_index(self._index):
            link = self._index / key
            _remove_idle(self._index, but=link)
            if not _is_ours(link):
                _create(link, self._index, prepare)
            self.path = link.readlink()
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            self.release = weakref.finalize(self, _release, descriptor, self._index, os.getpid())
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if keeper := os.environ.get(KEEPER_VARIABLE):
                (self.path / f"keeper-{keeper}").touch(0o600)

    def has_room(self, size: float) -> bool:
        """Whether `size` more bytes stay within the share. Idle folders make way, the oldest first."""
        # Measuring takes dozens of system calls, and after each the thread has to win the GIL back.
        self._allowance -= size
        if self._allowance >= 0:
            return True
        if (left := self._room() - size) >= 0:
            self._allowance = min(left * _UNMEASURED_SHARE, _UNMEASURED_BYTES)
            return True
        with _locked_index(self._index):
            for link in sorted(self._on_this_disk(), key=lambda each: each.stat().st_mtime):
                if _remove_if_unused(link) and self._room() >= size:
                    return True
        return False

    def _on_this_disk(self) -> list[Path]:
        device = self.path.stat().st_dev
        return [link for link in _links(self._index) if _is_ours(link) and link.stat().st_dev == device]

    def _room(self) -> float:
        used = 0
        for link in self._on_this_disk():
            with contextlib.suppress(FileNotFoundError):  # Another reader is removing it.
                used += sum(file.stat().st_blocks * 512 for file in link.iterdir())
        return self._share * (shutil.disk_usage(self.path).free + used) - used


def remove_idle(ending: int | None = None) -> None:
    """Delete the folders that no reader uses and no keeper wants. `ending` is a keeper that exits."""
    with contextlib.suppress(OSError):
        if (index := _index_path()).exists():
            with _locked_index(index):
                _remove_idle(index, ending=ending)


@contextlib.contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Hold a file's lock. Raises `TimeoutError` rather than wait for a process that has been paused."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if time.monotonic() > deadline:
            raise TimeoutError("another process holds the lock")
        time.sleep(0.001)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _index_path() -> Path:
    # Hosts may share a temporary folder without seeing each other's locks, and a reboot loses unsynced rows.
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        kernel = socket.gethostname()
    name = f"{_NAME}-{os.getuid()}-{hashlib.sha256(kernel.encode()).hexdigest()[:8]}"
    return Path(tempfile.gettempdir(), name).absolute()


@contextlib.contextmanager
def _locked_index(index: Path) -> Iterator[None]:
    """Make and lock the index, and remove it afterwards if it is empty."""
    while True:
        index.mkdir(mode=0o700, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(index, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                if not _is_private(status := os.fstat(descriptor)):
                    raise PermissionError(f"{index} is not private to this user")
                stack.enter_context(locked(descriptor))
                if not os.path.samestat(status, index.lstat()):
                    continue
            except FileNotFoundError:  # The reader that had the lock has removed it.
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    index.rmdir()
            return


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _is_ours(link: Path) -> bool:
    """Whether the link leads to a private folder. Once Spark has deleted one, anybody can take its name."""
    try:
        return _is_private(link.readlink().lstat())
    except OSError:
        return False


def _links(index: Path) -> list[Path]:
    return [each for each in index.iterdir() if each.is_symlink()]


def _create(link: Path, index: Path, prepare: Callable[[Path], None]) -> None:
    folder = _roomiest_disk(index) / f"{_NAME}-{uuid.uuid4().hex}"
    # The link comes first, so that whatever a killed process leaves can be found. It gets its name last.
    draft = index / f"draft-{folder.name}"
    draft.symlink_to(folder)
    try:
        folder.mkdir(mode=0o700)
        prepare(folder)
        draft.replace(link)
    except OSError:
        _remove_if_unused(draft)
        raise


def _roomiest_disk(index: Path) -> Path:
    """One of the executor's local folders, which go when it ends. Outside Spark, the index itself."""
    # Spark sets this for each Python worker. Anywhere else it is the user's setting, which nothing cleans.
    local = map(Path, os.environ.get("SPARK_LOCAL_DIRS", "").split(","))
    folders = [each for each in local if each.name.startswith("blockmgr-")]
    disks = [each.absolute() for each in folders or [index] if each.is_dir() and _is_local_disk(each)]
    if not disks:
        raise OSError(f"none of {list(map(str, folders or [index.parent]))} is on a local disk")
    return max(disks, key=lambda each: shutil.disk_usage(each).free)


def _is_local_disk(folder: Path) -> bool:
    device = folder.stat().st_dev
    with contextlib.suppress(OSError):  # Only Linux has this table.
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0].partition(".")[0] not in _IN_MEMORY | _REMOTE
    return True


def _release(descriptor: int, index: Path, owner: int) -> None:
    # A forked child shares the lock with its parent, which goes on using the folder.
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.utime(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            with _locked_index(index):
                _remove_idle(index)
    os.close(descriptor)


def _remove_idle(index: Path, but: Path | None = None, ending: int | None = None) -> None:
    for link in _links(index):
        with contextlib.suppress(OSError):
            if not _is_ours(link):
                link.unlink()
            elif link != but and not _is_wanted(link, ending):
                _remove_if_unused(link)


def _is_wanted(link: Path, ending: int | None) -> bool:
    if link.name.startswith("draft-") or time.time() - link.stat().st_mtime > IDLE_SECONDS:
        return False
    for file in link.glob("keeper-*"):
        with contextlib.suppress(OSError, ValueError):
            if (keeper := int(file.name.removeprefix("keeper-"))) != ending:
                os.kill(keeper, 0)  # It sends nothing, and fails if there is no such process of ours.
                return True
    return False


def _remove_if_unused(link: Path) -> bool:
    """Call this with the index locked."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
        descriptor = os.open(link, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        # Under another name, a folder that is half deleted is never taken for a whole one.
        link = link.replace(link.with_name(f"draft-{link.readlink().name}"))
        shutil.rmtree(link.readlink())
    link.unlink()
    return True
