"""Leases: files that say that something is in use. Their holder renews them, so a killed driver's expire.

Any number of fits may lease a dataset. A run's lock is a lease that admits one live fit.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from data_loaders.storage import urls
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A lease lasts for several renewals, which also covers clocks that differ between drivers by a minute.
LIFETIME_SECONDS = 120.0
RENEWAL_SECONDS = 20.0
LOCK_RENEWAL_SECONDS = 4.0
# A lock that stays the same for this long is dead. Watching it needs no agreement between clocks.
SILENCE_SECONDS = 20.0

LOCK_NAME = re.compile(r"lease\.[0-9a-f]{32}")
_LEASE_NAME = re.compile(r".+\.[0-9a-f]{32}")


class InUseError(RuntimeError):
    """A live fit holds the run's lock."""


@contextlib.contextmanager
def lease(
    store: Store, folder: str, name: str, seconds: float | None = None, **details: Any
) -> Iterator[str]:
    """Hold `name` while the block is open. Any number of holders may share a name, and none ever waits.

    Args:
        store, folder: Where the lease is written.
        name: What is leased.
        seconds: The time between renewals, if it is not `RENEWAL_SECONDS`.
        **details: More fields for the lease's file.

    Yields:
        The URL of that file.
    """
    path, released = urls.join(folder, f"{name}.{uuid.uuid4().hex}"), threading.Event()
    shown = urls.redact(path)

    def write() -> None:
        access.write_record(
            store, path, FORMAT_VERSION, {"expires": time.time() + LIFETIME_SECONDS, **details}
        )

    def renew() -> None:
        while not released.wait(seconds or RENEWAL_SECONDS):
            try:
                write()
            except Exception as error:
                logger.warning("Could not renew the lease %s, and will try again: %s", shown, error)

    write()
    renewer = threading.Thread(target=renew, name="horovod-spark-lease", daemon=True)
    renewer.start()
    try:
        yield path
    finally:
        released.set()
        renewer.join(RENEWAL_SECONDS)
        try:
            access.delete(store, path)
        except Exception as error:
            logger.warning("Could not release the lease %s, so it will expire instead: %s", shown, error)


def held_names(store: Store, folder: str) -> set[str]:
    """Return the names that have a live holder. Expired leases are removed."""
    held = set()
    for entry in filter(_LEASE_NAME.fullmatch, access.children(store, folder)):
        if _may_be_alive(holder := access.read_record(store, urls.join(folder, entry))):
            held.add(entry.rpartition(".")[0])
        elif holder is not None:
            with contextlib.suppress(OSError):
                access.delete(store, urls.join(folder, entry))
    return held


@contextlib.contextmanager
def run_lock(store: Store, run_id: str) -> Iterator[None]:
    """Hold the run's lock within the block, or raise `InUseError` if a live fit holds it."""
    if not store.saving_runs():
        yield
        return
    details = this_process()
    while True:
        # Each contender writes before it lists, so of two that come at once at least one sees the other.
        with lease(store, store.get_run_path(run_id), "lease", LOCK_RENEWAL_SECONDS, **details) as path:
            if set(_locks(store, run_id)) <= {path}:
                yield
                return
        # Both may have stepped back, so a random pause lets one of them go first.
        time.sleep(random.SystemRandom().uniform(0, 0.5))
        check_unlocked(store, run_id)


def this_process() -> dict[str, Any]:
    """Return the fields by which a process on the same host sees at once that a lease's holder has ended."""
    pid = os.getpid()
    return {"host": socket.gethostname(), "pid": pid, "began": _start_time(pid), "pid_space": _pid_space()}


def seems_locked(store: Store, run_id: str) -> bool:
    """Whether a fit holds the lock. This never waits, so a killed driver on another host may still count."""
    return any(_may_be_alive(access.read_record(store, path)) for path in _locks(store, run_id))


def check_unlocked(store: Store, run_id: str) -> None:
    """Raise `InUseError` if a live fit holds the run's lock. The locks of dead holders are removed."""
    for path in _locks(store, run_id):
        if (holder := _watch(store, path)) is not None:
            raise InUseError(
                f"run_id {run_id!r} is in use by another fit, in process {holder.get('pid')} on "
                f"{holder.get('host')}. Wait for it to end, or choose another run_id."
            )
        access.delete(store, path)


def _locks(store: Store, run_id: str) -> list[str]:
    folder = store.get_run_path(run_id)
    names = access.children(store, folder) if store.saving_runs() else ()
    return [urls.join(folder, name) for name in names if LOCK_NAME.fullmatch(name)]


def _watch(store: Store, path: str) -> dict[str, Any] | None:
    """Return the lock's fields once its holder renews it, or None if it is released or stays the same."""
    if not _may_be_alive(first := access.read_record(store, path)):
        return None
    logger.info("Waiting up to %g s to see whether the fit that holds the run is alive.", SILENCE_SECONDS)
    deadline = time.monotonic() + SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(LOCK_RENEWAL_SECONDS / 8)
        if (latest := access.read_record(store, path)) != first:
            return latest
    return None


def _may_be_alive(holder: dict[str, Any] | None) -> bool:
    if holder is None:
        return False
    if holder.get("pid_space") is not None and holder["pid_space"] == _pid_space():
        return bool(_start_time(holder["pid"]) == holder["began"])
    # What cannot be understood may still be in use.
    return holder.get("format_version") != FORMAT_VERSION or holder.get("expires", math.inf) > time.time()


def _pid_space() -> str | None:
    """Equal for two processes only if a pid means the same to both, which a host name does not show."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _start_time(pid: int) -> int | None:
    """The start time, which tells a process from a later one with its pid. None if it has ended."""
    try:
        process = psutil.Process(pid)
        is_dead = process.status() == psutil.STATUS_ZOMBIE
        return None if is_dead else round((process.create_time() - psutil.boot_time()) * 100)
    except psutil.Error:
        return None
