"""Ties the life of a worker, and of all that it starts, to its supervisor."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    """On Linux, have the kernel kill this process when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def wake_when_parent_dies() -> None:
    """On Linux, have the kernel continue this process, in case it is stopped, when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """On Linux, keep descendants as descendants even when their parents die or they detach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """Kill and reap every process below this one."""
    import psutil

    deadline = time.monotonic() + 5
    # More than one round, because a process may fork between being listed and being killed.
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
