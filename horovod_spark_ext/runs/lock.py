"""The run lock, which admits one live fit. It is a renewed lease, so a killed driver's lock soon ends."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import random
import re
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from data_loaders.storage import urls
from horovod_spark_ext.stores import access, leases
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

RENEWAL_SECONDS = 4.0
# A lease that stays the same for this long is dead. Watching it needs no agreement between clocks.
SILENCE_SECONDS = 20.0
LEASE_NAME = re.compile(r"lease\.[0-9a-f]{32}")


class InUseError(RuntimeError):
    """A live fit holds the run's lock."""


def seems_held(store: Store, run_id: str) -> bool:
    """Whether a fit holds the lock. This never waits, so a killed driver on another host may still count."""
    holders = (_read(store, path) for path in _leases(store, run_id))
    return any(holder is not None and not _is_surely_dead(holder) for holder in holders)


def check_free(store: Store, run_id: str) -> None:
    """Raise ``InUseError`` if a live fit holds the lock. The leases of dead holders are removed."""
    for path in _leases(store, run_id):
        if (holder := _live_holder(store, path)) is not None:
            raise InUseError(
                f"run_id {run_id!r} is in use by another fit, in process {holder.get('pid')} on "
                f"{holder.get('host')}. Wait for it to end, or choose another run_id."
            )
        access.delete(store, path)


@contextlib.contextmanager
def hold(store: Store, run_id: str) -> Iterator[None]:
    """Hold the run's lock within the block. Raises ``InUseError`` if a live fit holds it."""
    if not store.saving_runs():
        yield
        return
    path = urls.join(store.get_run_path(run_id), f"lease.{uuid.uuid4().hex}")
    pid = os.getpid()
    details = {"host": socket.gethostname(), "pid": pid, "began": _start_time(pid), "pid_space": _pid_space()}
    while True:
        # Each contender writes before it lists, so of two that come at once at least one sees the other.
        with leases.renewed(store, path, RENEWAL_SECONDS, details):
            if set(_leases(store, run_id)) <= {path}:
                yield
                return
        # Both may have stepped back, so a random pause lets one of them go first.
        time.sleep(random.SystemRandom().uniform(0, 0.5))
        check_free(store, run_id)


def _leases(store: Store, run_id: str) -> list[str]:
    folder = store.get_run_path(run_id)
    names = access.children(store, folder) if store.saving_runs() else ()
    return [urls.join(folder, name) for name in names if LEASE_NAME.fullmatch(name)]


def _live_holder(store: Store, path: str) -> dict[str, Any] | None:
    if (first := _read(store, path)) is None or _is_surely_dead(first):
        return None
    logger.info("Waiting up to %g s to see whether the fit that holds the run is alive.", SILENCE_SECONDS)
    deadline = time.monotonic() + SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 8)
        if (latest := _read(store, path)) != first:
            return latest
    return None


def _is_surely_dead(holder: dict[str, Any]) -> bool:
    if holder.get("pid_space") is not None and holder["pid_space"] == _pid_space():
        return bool(_start_time(holder["pid"]) != holder["began"])
    return bool(holder.get("expires", math.inf) < time.time())


def _read(store: Store, path: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(store.read(path)))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):  # Being written, or torn.
        return {}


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
