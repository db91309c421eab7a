"""The file system that a dataset is read from, with reads that are retried when they fail."""

import contextlib
import errno
import io
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from time import sleep
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from data_loaders.storage.retries import retry

logger = logging.getLogger(__name__)

T = TypeVar("T")

READ_ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.2
REMOTE_BLOCK_BYTES = 1 << 20

_LASTING = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ValueError,
    TypeError,
    ImportError,
    MemoryError,
    NotImplementedError,
)
_MOUNT_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN)


class ReadError(OSError):
    """A read failed every time it was tried."""


def normalize_url(url: str | os.PathLike[str]) -> str:
    """Hadoop's names for S3 become `s3`, and a local path becomes absolute."""
    text = unescaped(url)
    scheme, separator, rest = text.partition("://")
    if separator:
        return f"s3://{rest}" if scheme.lower() in ("s3a", "s3n") else text
    return os.path.abspath(os.path.expanduser(text.removeprefix("file:")))


def unescaped(url: str | os.PathLike[str]) -> str:
    """Decode the `%` escapes that `Path.as_uri` and Spark's `inputFiles` put into a `file:` URL.

    To fsspec and to Hadoop a `%` is plain text, so a file that has the literal name takes precedence.
    """
    text = re.sub(r"^file://localhost(?=/)", "file://", os.fspath(url))
    path = re.sub(r"^file:(//)?", "", text)
    is_escaped = path != text and not os.path.lexists(path) and os.path.exists(unquote(path))
    return unquote(text) if is_escaped else text


def is_mount_fault(error: BaseException) -> bool:
    """Whether a local read failed in a way that a network mount recovers from."""
    return isinstance(error, OSError) and error.errno in _MOUNT_FAULTS


def _is_worth_rereading(error: BaseException) -> bool:
    # Remote clients raise their own classes, which are not all OSErrors, so any unknown error is retried.
    return isinstance(error, Exception) and not isinstance(error, (*_LASTING, ReadError))


def retried(
    action: Callable[[], T], path: str, when: Callable[[BaseException], bool] = _is_worth_rereading
) -> T:
    """The result of `action`, which reads `path`. After `READ_ATTEMPTS` failures it raises a ReadError."""
    try:
        return retry(
            action,
            when=when,
            attempts=READ_ATTEMPTS,
            first_pause=FIRST_PAUSE_SECONDS,
            longest_pause=math.inf,
            jitter=FIRST_PAUSE_SECONDS,
            before_pause=lambda error: logger.warning("Reading %s failed (%r). Trying again.", path, error),
            sleep=sleep,
        )
    except Exception as error:
        if not when(error):
            raise
        raise ReadError(f"Reading {path} failed {READ_ATTEMPTS} times, last with {error!r}.") from error


class Storage:
    """The file system of a URL. It is connected on first use, so that it can be pickled."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url = url
        self._options = dict(options or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._url, self._options)

    @cached_property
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

    def open(self, path: str, size: int, span: range = range(0)) -> pa.NativeFile:
        """The bytes of `span` will be read, so a remote file fetches them in one request."""
        if self.is_local:
            return pa.OSFile(path)
        return pa.PythonFile(_RetryingFile(self.fs, path, size, span), mode="r")


class _RetryingFile(io.RawIOBase):
    """Repeats a failed read on a new connection, so the decoder above it never loses its place."""

    def __init__(self, fs: Any, path: str, size: int, span: range) -> None:
        self._fs = fs
        self._path = path
        self._size = size
        self._position = 0
        self._file: Any = None
        self._span = span
        self._fetched: bytes | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        data = retried(lambda: self._read(left if size < 0 else min(size, left)), self._path)
        self._position += len(data)
        return data

    def close(self) -> None:
        self._disconnect()
        self._fetched = None
        super().close()

    def _read(self, size: int) -> bytes:
        start, stop = self._span.start, self._span.stop
        if start <= self._position < self._position + size <= stop:
            if self._fetched is None:
                data = self._fs.cat_file(self._path, start=start, end=stop)
                self._fetched = _whole(data, start, stop - start)
            return self._fetched[self._position - start : self._position - start + size]
        try:
            if self._file is None:
                self._file = self._fs.open(self._path, "rb", block_size=REMOTE_BLOCK_BYTES)
            self._file.seek(self._position)
            return _whole(self._file.read(size), self._position, size)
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
