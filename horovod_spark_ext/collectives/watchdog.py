"""A time limit for operations whose library has none that can be relied on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Watchdog:
    """Calls ``abort``, which must make the blocked operation raise, once a wait has passed ``timeout``."""

    def __init__(self, rank: int, timeout: float, abort: Callable[[], None]) -> None:
        self._rank, self._timeout, self._abort = rank, timeout, abort
        self._waiting_since: float | None = None
        self._timed_out = False
        self._closed = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="collectives-watch", daemon=True).start()

    @contextmanager
    def limit(self) -> Iterator[None]:
        outer, self._waiting_since = self._waiting_since, time.monotonic()
        try:
            yield
        except Exception as error:
            if self._timed_out and not isinstance(error, TimeoutError):
                raise TimeoutError(
                    f"Rank {self._rank} waited {self._timeout:g} s for the other workers. If they "
                    "are only slow, raise the backend's timeout."
                ) from error
            raise
        finally:
            self._waiting_since = outer

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(1.0):
            since = self._waiting_since
            if since is not None and time.monotonic() - since > self._timeout:
                self._timed_out = True
                self._abort()
                return
