"""The store and the run name of a fit that was given none."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyspark.sql import SparkSession

from data_loaders.storage import urls
from horovod_spark_ext.launch.backend import SparkBackend
from horovod_spark_ext.runs import inventory
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.stores import access, scratch
from horovod_spark_ext.stores.store import Store

_NAME = "horovod-spark-ext"
_DATASET_LEASE = re.compile(r"staged_datasets/_leases/[0-9a-f-]+\.[0-9a-f]{32}")
# A temporary store's process locks this file. The kernel ends the lock however that process ends.
_LOCK = f".{_NAME}.lock"

_temporary: list[Store] = []  # Holds this process's temporary store, once a fit has needed it.
_making_store = threading.Lock()


def session_for(spark: SparkSession | None, backend: Any) -> SparkSession | None:
    """The frame's session. A fit without a frame has the active one, if its workers run on Spark."""
    return SparkSession.active() if spark is None and isinstance(backend, SparkBackend) else spark


def store_for(spark: SparkSession | None, backend: Any, run_id: str | None, *, must_last: bool) -> Store:
    """The default store. Unless it ``must_last``, this process's fits share one, which is deleted at exit."""
    spark = session_for(spark, backend)
    master = "local" if spark is None else str(spark.conf.get("spark.master", "remote"))
    if not master.startswith("local"):
        raise ValueError(
            f"store is required, because Spark's master is {master!r} and executors cannot see the driver's "
            "disk. Pass store=Store.create(path), with a path that the driver and every executor can reach."
        )
    with _making_store:
        _remove_abandoned()
        scratch.remove_abandoned()
        if must_last:
            return _lasting_store(run_id)
        if not _temporary:
            _temporary.append(Store.create(_locked_folder()))
            atexit.register(_remove_at_exit, _temporary[0], os.getpid())
        return _temporary[0]


def forbids_disk_cache(spark: SparkSession | None) -> bool:
    """Whether decoded rows must stay off the executors' disks, unless the user asks for them there.

    Our files would be in the clear beside Spark's encrypted ones. A pod sees its node's free space, and is
    evicted when it passes a limit of its own.
    """
    if spark is None:
        return False
    is_encrypted = str(spark.conf.get("spark.io.encryption.enabled", "false")).strip().lower() == "true"
    return is_encrypted or str(spark.conf.get("spark.master", "")).startswith("k8s:")


def is_temporary(store: Store) -> bool:
    return any(store.prefix_path == each.prefix_path for each in _temporary)


def is_lasting(store: Store) -> bool:
    """Whether this is the default store of the fits whose checkpoints must outlive the process."""
    return (
        urls.is_local(store.prefix_path) and Path(urls.localize(store.prefix_path)).parent == _state_folder()
    )


def _state_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), _NAME)


def adopt(store: Store) -> None:
    """Keep a temporary store that the user has named, as to resume a run there, from passing as abandoned."""
    if urls.is_local(store.prefix_path) and not is_temporary(store):
        with contextlib.suppress(OSError):
            os.remove(os.path.join(urls.localize(store.prefix_path), _LOCK))


def _signature(folder: str | Path) -> bytes:
    """The lock file's content. It fits neither on another host nor in a folder that was copied or renamed."""
    return os.fsencode(f"{scratch.kernel_id()} {os.path.basename(folder)}")


def _locked_folder() -> str:
    """Make a temporary folder that is locked until this process ends."""
    folder = tempfile.mkdtemp(prefix=f"{_NAME}-")
    descriptor, draft = tempfile.mkstemp(dir=folder)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, _signature(folder))
    except OSError:  # Where files cannot be locked, nobody may take the folder for abandoned.
        os.close(descriptor)
        os.remove(draft)
    else:
        os.rename(draft, os.path.join(folder, _LOCK))  # Only now, so that nobody finds it unlocked.
    return folder


def _remove_abandoned() -> None:
    """Delete this user's temporary stores whose processes were killed, as by SIGTERM, and so could not."""
    own = {store.prefix_path for store in _temporary}
    for lock in Path(tempfile.gettempdir()).glob(f"{_NAME}-*/{_LOCK}"):
        # A live owner's lock raises BlockingIOError, and a later release's store a ValueError.
        with contextlib.suppress(OSError, ValueError):
            store, folder = Store.create(lock.parent), lock.parent
            if (
                store.prefix_path not in own
                and folder.lstat().st_uid == os.getuid()
                and not folder.is_symlink()
            ):
                with lock.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if file.read() == _signature(folder):
                        _remove(store)


def _lasting_store(run_id: str | None) -> Store:
    """The store of a fit whose checkpoints must outlive the process. Each working folder has its own.

    Only an unfinished run's rows stay in it once the process has ended.
    """
    working = Path.cwd()
    name = f"{working.name[:40]}-{hashlib.sha256(os.fsencode(working)).hexdigest()[:8]}"
    folder = _state_folder() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"This fit's checkpoints must last, and their default folder cannot be made ({error}). "
            "Pass store=Store.create(path), or set XDG_STATE_HOME."
        ) from None
    store = _lasting_store_at(str(folder))
    if run_id is not None and _temporary and not store.exists(store.get_run_path(run_id)):
        _copy_run(run_id, _temporary[0], store)
    return store


def _remove_at_exit(store: Store, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits its parent's exit handlers.
        _remove(store)


def _remove(store: Store) -> None:
    """Delete the temporary store. A fit prints its run's path, so files that the user put there stay."""
    # No lease is taken, because Python starts no thread to renew one while it exits.
    with contextlib.suppress(OSError):
        for run_id in map(unquote, access.children(store, store.get_runs_path())):
            own, _ = inventory.files_of(store, run_id)
            access.delete_own(store, store.get_run_path(run_id), own.__contains__)
        for name in access.children(store, catalog.root(store)):
            catalog.delete_files(store, name)
        access.delete_own(
            store, store.prefix_path, lambda name: name == _LOCK or _DATASET_LEASE.fullmatch(name)
        )


@functools.cache
def _lasting_store_at(folder: str) -> Store:
    atexit.register(catalog.trim, Store.create(folder, max_cached_datasets=0))
    return Store.create(folder)


def _copy_run(run_id: str, source: Store, target: Store) -> None:
    """Copy a run out of the temporary store, for a fit that resumes it by its generated name."""
    if (run := inventory.find_run(source, run_id)) is None:
        return
    paths = [(run.path, target.get_run_path(run_id))]
    if run.dataset is not None:
        paths.append((catalog.folder_of(source, run.dataset), catalog.folder_of(target, run.dataset)))
    for old, new in paths:
        if source.exists(old):
            shutil.copytree(urls.localize(old), urls.localize(new), dirs_exist_ok=True)


def unique_name(stem: str) -> str:
    return f"{stem}_{int(time.time())}_{secrets.token_hex(4)}"
