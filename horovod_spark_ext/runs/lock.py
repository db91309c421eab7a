"""One live fit for each run. A killed driver's hold must not keep the next one waiting long."""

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
PREFIX = "lease."
_NAME = re.compile(rf"{re.escape(PREFIX)}[0-9a-f]{{32}}")


class InUseError(RuntimeError):
    """A live fit holds the run."""


def seems_held(store: Store, run_id: str) -> bool:
    """Answers at once, so the hold of a driver killed on another host counts until its lease expires."""
    holders = (_read(store, path) for path in _leases(store, run_id))
    return any(holder is not None and not _is_surely_dead(holder) for holder in holders)


def check_free(store: Store, run_id: str) -> None:
    """Raise if a live fit holds the run. Dead holders' leases are removed."""
    for path in _leases(store, run_id):
        if (holder := _live_holder(store, path)) is not None:
            raise InUseError(
                f"run_id {run_id!r} is in use by another fit, in process {holder.get('pid')} on "
                f"{holder.get('host')}. Wait for it to end, or choose another run_id."
            )
        access.delete(store, path)


@contextlib.contextmanager
def hold(store: Store, run_id: str) -> Iterator[None]:
    """Hold the run while open."""
    if not store.saving_runs():
        yield
        return
    path = urls.join(store.get_run_path(run_id), f"{PREFIX}{uuid.uuid4().hex}")
    details = {"host": socket.gethostname(), "pid": os.getpid(), "began": _began(os.getpid())}
    while True:
        check_free(store, run_id)
        with leases.renewed(store, path, RENEWAL_SECONDS, {**details, "pid_space": _pid_space()}):
            if set(_leases(store, run_id)) <= {path}:
                yield
                return
        # Two came at once, and both have stepped back.
        time.sleep(random.SystemRandom().uniform(0, 0.5))


def _leases(store: Store, run_id: str) -> list[str]:
    folder = store.get_run_path(run_id)
    names = access.children(store, folder) if store.saving_runs() else ()
    return [urls.join(folder, name) for name in names if _NAME.fullmatch(name)]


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
        return bool(_began(holder["pid"]) != holder["began"])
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


def _began(pid: int) -> int | None:
    """Tells a process from a later one with its pid. None if it has ended."""
    try:
        process = psutil.Process(pid)
        is_dead = process.status() == psutil.STATUS_ZOMBIE
        return None if is_dead else round((process.create_time() - psutil.boot_time()) * 100)
    except psutil.Error:
        return None
