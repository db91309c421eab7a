"""The folders in which networks lie in a store, and the leases that keep them there for live models.

Each has a random name and is written once, so no fit changes another's. It lies in its run, or beside the
runs if the store keeps none.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import re
import secrets
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_loaders.storage import files, urls
from horovod_spark_ext.runs import blobs
from horovod_spark_ext.runs.blobs import Blob, StoredBlob
from horovod_spark_ext.runtime.progress import persist
from horovod_spark_ext.runtime.worker_context import bound
from horovod_spark_ext.stores import access, leases
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

_FOLDER = re.compile(r"weights_(\d+)_[0-9a-f]{16}")
_FILE = re.compile(r"objects\.pickle|[a-z]+(-\d+){0,2}\.safetensors|[0-9a-f]{64}|lease\.[0-9a-f]{32}")
# The paths of these files within a run.
MODEL_FILE = re.compile(rf"{_FOLDER.pattern}/({_FILE.pattern})")

# A model may live for weeks, so its lease is renewed rarely, and outlasts a long outage of the store.
_RENEWAL_SECONDS, _LEASE_SECONDS = 300.0, 3600.0
# Outside a run there is no lock, so a folder without a lease may be one that a fit is still writing.
_ABANDONED_SECONDS = 24 * 3600
_EXIT_SECONDS = 30.0

_renewers: dict[threading.Thread, threading.Event] = {}
_kept_until_exit: set[Lease] = set()


@dataclass(frozen=True)
class ModelFolder:
    """One network's folder in a store."""

    store: Store
    url: str

    @classmethod
    def new(cls, store: Store, run_id: str) -> ModelFolder:
        """Name a folder. Nothing is written."""
        name = f"weights_{int(time.time())}_{secrets.token_hex(8)}"
        return cls(store, urls.join(_parent(store, run_id), name))

    def add(self, name: str, write: Callable[[Path], object]) -> StoredBlob:
        with blobs.temporary_path() as path:
            write(path)
            url = self._upload(path, name + (".pickle" if name == "objects" else ".safetensors"))
            return StoredBlob(blobs.checksum(path), path.stat().st_size, self.store, url)

    def copy(self, blob: Blob) -> StoredBlob:
        with blob.as_file() as path:
            return StoredBlob(blob.sha256, blob.size, self.store, self._upload(path, blob.sha256))

    def exists(self) -> bool:
        return any(not name.startswith("lease.") for name in access.children(self.store, self.url))

    def delete(self) -> None:
        """Remove the files. A failure only leaves them for a later fit to remove."""
        try:
            access.delete_own(self.store, self.url, _FILE.fullmatch)
        except Exception as error:
            logger.warning("Could not remove %s: %s", urls.redact(self.url), type(error).__name__)

    def _upload(self, path: Path, name: str) -> str:
        access.make_root(self.store, url := urls.join(self.url, name))
        fs, target = access.locate(self.store, url)
        persist(partial(files.upload, fs, str(path), target))
        return url


class Lease:
    """Marks a folder as in use for as long as this object lives.

    Afterwards a run's folder stays, like its checkpoints. Any other is deleted.
    """

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        path, released = urls.join(folder.url, f"lease.{uuid.uuid4().hex}"), threading.Event()
        with contextlib.suppress(OSError):  # An outage must not cost the model. The renewal tries again.
            persist(partial(_write_lease, folder, path))
        # The thread also ends the lease, since the garbage collector may run where no request can be made.
        thread = threading.Thread(
            target=_renew, args=(folder, path, released), name="horovod-spark-model-lease", daemon=True
        )
        _renewers[thread] = released
        thread.start()
        weakref.finalize(self, released.set)

    def keep_until_exit(self) -> None:
        """Outlive the model, as the lazy frames of its ``transform`` may."""
        _kept_until_exit.add(self)


def _write_lease(folder: ModelFolder, path: str) -> None:
    fields = {"expires": time.time() + _LEASE_SECONDS, **leases.this_process()}
    access.write_record(folder.store, path, leases.FORMAT_VERSION, fields)


def _renew(folder: ModelFolder, path: str, released: threading.Event) -> None:
    shown = urls.redact(folder.url)
    while not released.wait(_RENEWAL_SECONDS):
        try:
            if folder.exists():  # A write would bring back a store that the user has deleted.
                _write_lease(folder, path)
        except Exception as error:
            logger.warning("Could not renew the lease on %s: %s", shown, type(error).__name__)
    if folder.store.saving_runs():
        with contextlib.suppress(Exception):  # It then expires.
            access.delete(folder.store, path)
    else:
        folder.delete()
    del _renewers[threading.current_thread()]


@atexit.register
def _end_leases() -> None:
    deadline, renewers = time.monotonic() + _EXIT_SECONDS, dict(_renewers)
    for released in renewers.values():
        released.set()
    for thread in renewers:
        thread.join(max(0.0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_renewers.clear)


def is_in_use(store: Store, run_id: str) -> bool:
    """Tell whether a live model refers to weights in the run."""
    return any(leases.held_names(store, folder.url) for folder, _ in _folders(store, run_id))


def remove_unused(store: Store, run_id: str) -> None:
    """Delete the weights of earlier fits that no live model refers to. The caller holds the run's lock."""
    with contextlib.suppress(OSError):  # It must not cost the trained model.
        for folder, age in _folders(store, run_id):
            if (store.saving_runs() or age > _ABANDONED_SECONDS) and not leases.held_names(store, folder.url):
                logger.info("Deleting %s, to which no live model refers.", urls.redact(folder.url))
                folder.delete()


@contextlib.contextmanager
def sending(store: Store, run_id: str) -> Iterator[None]:
    """Let the blobs that are pickled in the block go through the store, where they stay until it ends."""
    folder = ModelFolder.new(store, run_id)
    sent: dict[str, Blob] = {}

    def send(blob: Blob) -> Blob:
        # The credentials of another store must not be written into this one.
        if isinstance(blob, StoredBlob) and _reach(blob.store) == _reach(store):
            return blob
        if not sent:
            stack.callback(folder.delete)
            stack.enter_context(leases.lease(store, folder.url, "lease", **leases.this_process()))
        if blob.sha256 not in sent:
            sent[blob.sha256] = folder.copy(blob)
        return sent[blob.sha256]

    with contextlib.ExitStack() as stack, bound(blobs.for_workers, send):
        yield


def _reach(store: Store) -> tuple[object, ...]:
    return store.prefix_path, store.storage_options


def _parent(store: Store, run_id: str) -> str:
    return store.get_run_path(run_id) if store.saving_runs() else store.prefix_path


def _folders(store: Store, run_id: str) -> list[tuple[ModelFolder, float]]:
    """List the folders with their ages in seconds."""
    parent = _parent(store, run_id)
    found = filter(None, map(_FOLDER.fullmatch, access.children(store, parent)))
    return [(ModelFolder(store, urls.join(parent, each[0])), time.time() - int(each[1])) for each in found]
