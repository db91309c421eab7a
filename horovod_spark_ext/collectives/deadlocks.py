"""Ends a fit in which some ranks wait at a roll call, and all the others in a collective of the user's own.

A rank inside such a call can say nothing, so a thread watches it. Each rank that has waited long counts
itself in the launch's key-value store. While any rank still computes the count is short, however slow it is.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any

from torch.distributed import Store  # type: ignore[attr-defined]

_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.5
_LIBRARIES = {"torch.distributed.distributed_c10d": "torch.distributed", "horovod.torch.mpi_ops": "horovod"}
_COUNT, _CALL = f"{__name__}.count", f"{__name__}.call"


class Deadlocks:
    """One rank's watch. Build it in the thread that runs the user's loop."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._watched, self._is_closed = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="deadlocks", daemon=True)
        self._thread.start()

    def wait(self, work: Any) -> str | None:
        """Wait for an operation to end. If it never can, say where another rank is stuck."""
        if _ends_within(work, _PATIENCE_SECONDS):
            return None
        with self._counted():
            while not _ends_within(work, _POLL_SECONDS):
                if self._store.add(_COUNT, 0) == self._size and self._store.check([_CALL]):
                    return self._store.get(_CALL).decode()
        return None

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(_PATIENCE_SECONDS)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._store.add(_COUNT, 1)
        try:
            yield
        finally:
            self._store.add(_COUNT, -1)

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The store goes with rank 0, whose loss is reported elsewhere.
            while not self._is_closed.wait(_POLL_SECONDS):
                if (call := self._call()) and self._stays_in(call, _PATIENCE_SECONDS):
                    name = f"{_LIBRARIES[call.f_globals['__name__']]}.{call.f_code.co_name}"
                    self._store.set(_CALL, f"rank {self._rank} waits in {name}")
                    with self._counted():
                        self._stays_in(call, float("inf"))

    def _call(self) -> FrameType | None:
        frame = sys._current_frames().get(self._watched)  # noqa: SLF001  # It is documented.
        return frame if frame and frame.f_globals.get("__name__") in _LIBRARIES else None

    def _stays_in(self, call: FrameType, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_closed.wait(_POLL_SECONDS) and self._call() is call:
            if time.monotonic() > deadline:
                return True
        return False


def _ends_within(work: Any, seconds: float) -> bool:
    with suppress(RuntimeError):  # An operation that has failed has ended too, and raises again.
        work.wait(timedelta(seconds=seconds))
    return bool(work.is_completed())
