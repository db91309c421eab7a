"""A folder through which the driver and its workers talk, so that nobody opens a port."""

from __future__ import annotations

import contextlib
import copy
import os
import posixpath
import struct
import time
from collections.abc import Iterator, Mapping
from typing import Any

from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.outages import RUN_SECONDS, persist
from horovod_spark_ext.stores import written
from horovod_spark_ext.stores.redaction import Redactor

# The messages of a launch. Those that end in a dot are followed by a rank.
JOB = "job"
STOP = "stop"
MEMBER = "member."
STARTED = "started."
OUTPUT = "output."
EXCHANGE = "exchange."
RESULT = "result."
FAILURE = "failure."
UPLOADING = "uploading."  # The worker is to be stopped as soon as its checkpoints have reached the store.
ENDED = "ended."
# The watchdog's. A pulse's name ends in more numbers.
DRIVER_PULSE = "driver."
PULSE = "pulse."
STALL = "stall"
STANDING = "standing."

INNER_PREFIX = "mail-"  # Of a launch's own folder, beside its logs.

UPLOAD_SECONDS = 300.0  # How long a launch that has failed waits for them.

_VERSION = 1
_HEADER = struct.Struct("<HQ")
_BRIEF_SECONDS = 6.0


class Mailbox:
    """Named messages in one folder of any fsspec file system. Picklable; its repr holds no option.

    A message is whole or absent. It starts with its own length, so the file system needs neither
    append nor rename.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        import fsspec

        options = dict(storage_options or {})
        self.redact = Redactor(url, options)
        self._is_local = url.startswith("file://") or "://" not in url
        if self._is_local:
            # fsspec would read "::" in a folder's name as a chain of file systems.
            self._fs, self._path = fsspec.filesystem("file"), os.path.abspath(url.removeprefix("file://"))
        else:
            self._fs, self._path = fsspec.core.url_to_fs(url, **options)
        self.location = self._path if self._is_local else self.redact(url.rstrip("/"))
        # The object travels, not its URL: workers then need no registration of a custom file system.
        self._packed_fs = pickling.dump_payload(self._fs)
        self._patience = _BRIEF_SECONDS  # With a failing store, in one call.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fs": None}

    def __repr__(self) -> str:
        return f"Mailbox({self.location!r})"

    @property
    def fs(self) -> Any:
        if self._fs is None:
            self._fs = pickling.load_payload(self._packed_fs)
        return self._fs

    @property
    def interval(self) -> float:
        """Seconds between looks at an idle mailbox. Object stores charge for each."""
        return 0.1 if self._is_local else 1.0

    def patient(self) -> Mailbox:
        """The same mailbox, for calls that nobody repeats: each rides out as long an outage as a run does."""
        same = copy.copy(self)
        same._fs, same._patience = self._fs, RUN_SECONDS
        return same

    def create(self, name: str) -> Mailbox:
        """Make a mailbox inside this one."""
        inner = copy.copy(self)
        inner._fs, inner._path, inner.location = self.fs, self._file(name), f"{self.location}/{name}"
        persist(lambda: self.fs.makedirs(inner._path, exist_ok=True), self._patience)
        return inner

    def write(self, name: str, data: bytes = b"") -> None:
        data = self.redact.withhold(data)

        def write_whole() -> None:
            with self.open_plain_file(name) as file:
                file.write(_HEADER.pack(_VERSION, len(data)))
                file.write(data)

        persist(write_whole, self._patience)

    def open_plain_file(self, name: str) -> Any:
        """Open a file for writing that is meant for people, and so has no header."""
        return self.fs.open(self._file(name), "wb")

    def read(self, name: str) -> bytes | None:
        """The message, or None while it is absent or still being written."""
        self.fs.invalidate_cache(self._path)
        try:
            data: bytes = persist(lambda: self.fs.cat_file(self._file(name)), self._patience)
        except FileNotFoundError:
            return None
        if len(data) < _HEADER.size:
            return None
        version, length = _HEADER.unpack_from(data)
        if version > _VERSION:
            raise ValueError(
                f"The message '{name}' in {self.location} has format version {version}, and this "
                f"horovod_spark_ext reads up to {_VERSION}. Install the same version on every host."
            )
        return self.redact.put_back(data[_HEADER.size :]) if len(data) == _HEADER.size + length else None

    def names(self) -> set[str]:
        """The messages that exist or are being written."""
        self.fs.invalidate_cache(self._path)
        try:
            paths = persist(lambda: self.fs.ls(self._path, detail=False), self._patience)
        except FileNotFoundError:
            # The folder is gone, or a message was deleted under a listing that examines each entry.
            paths = self._list_again()
        return {posixpath.basename(path) for path in paths} - {""}

    def _list_again(self) -> list[str]:
        for _ in range(5):
            with contextlib.suppress(FileNotFoundError):
                return list(self.fs.ls(self._path, detail=False))
        return [JOB] if self.fs.exists(self._file(JOB)) else []

    def delete(self, name: str) -> None:
        # Not fs.rm, which reads its argument as a glob.
        with contextlib.suppress(FileNotFoundError):
            persist(lambda: self.fs.rm_file(self._file(name)), self._patience)

    def remove(self) -> None:
        """Delete every message and the folder. The job goes first: its absence stops a straggler."""
        self.delete(JOB)
        for name in filter(written.MESSAGE_NAME.fullmatch, self.names()):
            self.delete(name)
        # Object stores have no folder to remove, and pyarrow's rmdir takes a folder's contents with it.
        with contextlib.suppress(OSError, ValueError):
            if not self.fs.async_impl and not self.names():
                self.fs.rmdir(self._path)

    def polls(self, seconds: float) -> Iterator[None]:
        """Yield at once, then less and less often, until ``seconds`` have passed."""
        deadline = time.monotonic() + seconds
        pause = self.interval / 50
        yield
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = min(pause * 1.3, self.interval / 2)
            yield

    def _file(self, name: str) -> str:
        return posixpath.join(self._path, name)


def ranks_in(names: set[str], kind: str) -> set[int]:
    """The ranks that have sent a message of this kind."""
    return {int(name.removeprefix(kind)) for name in names if name.startswith(kind)}
