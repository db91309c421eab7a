"""What the collectives on Horovod's two libraries share."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, TypeVar

from horovod_spark_ext.collectives.base import Collectives
from horovod_spark_ext.collectives.watchdog import Watchdog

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
