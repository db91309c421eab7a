"""Files of known content, wherever they lie: in memory, on this host's disk, or in a store.

A network is made of such files, so that no process has to hold it in order to pass it on.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from data_loaders.storage import urls
from horovod_spark_ext.runtime.progress import beat, persist
from horovod_spark_ext.stores import access, scratch
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

_BLOCK_BYTES = 1 << 20

# While a launch pickles its job, this gives the blob that its workers can read in place of another.
for_workers: ContextVar[Callable[[Blob], Blob] | None] = ContextVar("for_workers", default=None)


@dataclass(frozen=True)
class Blob(ABC):
    """A file that never changes."""

    sha256: str
    size: int

    @abstractmethod
    def as_file(self) -> contextlib.AbstractContextManager[Path]:
        """Give a local file with this content, which must only be read, and may be gone after the block."""

    def read(self) -> bytes:
        with self.as_file() as path:
            return path.read_bytes()

    def copy_to(self, target: Path) -> None:
        """Make a local file with this content. It may be a link, and so must only be read."""
        with self.as_file() as path:
            _link_or_copy(path, target)


class Folder(Protocol):
    """A place for new blobs."""

    def add(self, name: str, write: Callable[[Path], object]) -> Blob:
        """Keep the local file that ``write`` makes at the path that it is given."""


@dataclass(frozen=True)
class MemoryBlob(Blob):
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, data: bytes) -> MemoryBlob:
        return cls(hashlib.sha256(data).hexdigest(), len(data), data)

    @contextlib.contextmanager
    def as_file(self) -> Iterator[Path]:
        with temporary_path() as path:
            path.write_bytes(self.data)
            yield path

    def read(self) -> bytes:
        return self.data

    def copy_to(self, target: Path) -> None:
        target.write_bytes(self.data)


@dataclass(frozen=True)
class LocalBlob(Blob):
    """A file on this host. Its pickle holds its content, unless a launch can send that through the store."""

    path: Path
    owner: object = field(default=None, repr=False, compare=False)  # The file lasts as long as this does.

    def as_file(self) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self.path)

    def __reduce__(self) -> Any:
        send = for_workers.get()
        return (
            (MemoryBlob, (self.sha256, self.size, self.read())) if send is None else send(self).__reduce__()
        )


@dataclass(frozen=True)
class StoredBlob(Blob):
    """A file in a store, which is checked whenever it is read. Its pickle holds the store's credentials."""

    store: Store
    url: str

    @contextlib.contextmanager
    def as_file(self) -> Iterator[Path]:
        if urls.is_local(self.url):
            with self._explaining_errors():
                self._check(path := Path(urls.localize(self.url)))
            yield path
        else:
            with temporary_path() as path:
                self.copy_to(path)
                yield path

    def copy_to(self, target: Path) -> None:
        with self._explaining_errors():
            fs, path = access.locate(self.store, self.url)
            if urls.is_local(self.url):
                _link_or_copy(Path(path), target)
            else:
                persist(lambda: fs.get_file(path, str(target)))
            self._check(target)

    def __reduce__(self) -> Any:
        send = for_workers.get()
        sent = self if send is None else send(self)
        assert isinstance(sent, StoredBlob)
        return StoredBlob, (sent.sha256, sent.size, sent.store, sent.url)

    def _check(self, path: Path) -> None:
        if checksum(path) != self.sha256:
            raise ValueError(
                f"{urls.redact(self.url)} has changed since the fit wrote the network there: it does not "
                "match its checksum. Restore the file, load a saved copy of the model, or fit again."
            )

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        with without_secrets(self.store):
            try:
                yield
            except FileNotFoundError:
                raise missing_error(self.url) from None


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def missing_error(url: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"The model's network was in {urls.redact(url)}, which has been deleted or cannot be seen from this "
        "host. A model from model_fn or train_fn needs its store until you call save or getModel(). Restore "
        "the files, load a saved copy of the model, or fit again."
    )


class LocalFolder:
    """A temporary folder that lasts as long as one of its blobs does."""

    def __init__(self) -> None:
        self._path: Path | None = None

    def add(self, name: str, write: Callable[[Path], object]) -> LocalBlob:
        write(path := self._new_path())
        return LocalBlob(checksum(path), path.stat().st_size, path, self)

    def copy(self, blob: Blob) -> LocalBlob:
        blob.copy_to(path := self._new_path())
        return LocalBlob(blob.sha256, blob.size, path, self)

    def _new_path(self) -> Path:
        if self._path is None:
            scratch.remove_abandoned()
            self._path = scratch.folder_of(self)
        return self._path / uuid.uuid4().hex


@contextlib.contextmanager
def temporary_path() -> Iterator[Path]:
    """Yield a path for a local file, which is deleted after the block."""
    folder = scratch.new_folder()
    with folder:
        yield Path(folder.name, "file")


def checksum(path: Path) -> str:
    """Compute a file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            beat()
    return digest.hexdigest()
