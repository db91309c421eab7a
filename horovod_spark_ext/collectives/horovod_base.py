"""What the collectives on Horovod's two libraries share."""

# MERGED Horovod, initialised for the length of a fit.
# MERGED A time limit for operations whose library has none that can be relied on.

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any, TypeVar

from horovod_spark_ext.collectives.base import Collectives
from horovod_spark_ext.launch.rendezvous import rendezvous
from horovod_spark_ext.runtime.worker_context import WorkerContext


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


T = TypeVar("T")


class HorovodBase(Collectives):
    """On a Horovod that is initialised, which whoever did that shuts down."""

    name = "Horovod"

    def __init__(self, hvd: Any, timeout: float) -> None:
        self.hvd = hvd
        self.rank, self.size, self.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()
        # Over Gloo, Horovod 0.28.1 waits for a missing rank for ever, whatever its stall settings say.
        self._watchdog = Watchdog(self.rank, timeout, hvd.shutdown)
        if self.size > 1:
            self._watchdog.start()

    def time_limit(self) -> AbstractContextManager[None]:
        return self._watchdog.limit()

    def allgather_object(self, obj: T) -> list[T]:
        if self.size == 1:
            return [obj]
        with self.time_limit():
            gathered: list[T] = self.hvd.allgather_object(obj, name="horovod_spark_ext_object")
        return gathered

    def close(self) -> None:
        self._watchdog.close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.barrier()  # One rank's shutdown fails whatever the others still have in flight.
        self.close()


# The driver may run several lone workers at once, and a process has one Horovod.
_users: Counter[str] = Counter()
_changing = threading.Lock()


@contextmanager
def horovod_session(hvd: Any, context: WorkerContext) -> Iterator[None]:
    if context.in_driver:
        with _in_driver(hvd):
            yield
        return
    with rendezvous(context) as variables:
        os.environ.update(variables)
        hvd.init()
        yield
        # Not after an error: the peers would fail for that reason before this rank has told its own.
        hvd.shutdown()


@contextmanager
def _in_driver(hvd: Any) -> Iterator[None]:
    name = hvd.__name__
    with _changing:
        is_ours = bool(_users[name]) or not hvd.is_initialized()
        if is_ours and not _users[name]:
            hvd.init()
        _users[name] += is_ours
    try:
        yield
    finally:
        with _changing:
            _users[name] -= is_ours
            if is_ours and not _users[name]:
                hvd.shutdown()
