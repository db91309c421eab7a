"""Decides when a launch that runs on too few workers should end, so that a larger one can follow."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from typing import Any, Protocol

from horovod_spark_ext.launch.heartbeat import Status

STEADY_SECONDS = 10.0  # How long slots must have stayed free, unless an earlier growth did not last.
LONGEST_STEADY_SECONDS = 1800.0

_LONGEST_PAUSE_SECONDS = 30.0  # Between two counts. Dynamic allocation takes an executor back after 60.
_PAYBACK = 2  # The training that is left must take this many times as long as a start.


class SpareSlots(Protocol):
    """Counts the slots that are free beside those of the running launch. No call blocks."""

    def count(self, most: int) -> int | None:
        """Up to ``most``, or None while the count is under way."""

    def close(self) -> None: ...


class DeclaredSlots:
    """The spare slots of a backend that has an ``available_slots`` method."""

    def __init__(self, backend: Any, workers: int) -> None:
        self._backend, self._workers = backend, workers

    def count(self, most: int) -> int:
        return max(0, min(most, int(self._backend.available_slots()) - self._workers))

    def close(self) -> None:
        """It holds nothing."""


class Growth:
    """Watches one launch.

    Args:
        workers: The launch's.
        most: Gives the most workers that there may be.
        workers_for: Gives the workers that can be used on so many slots.
        spare: Counts the free slots.
        steady_seconds: How long they must stay free.

    Attributes:
        size: The workers to go on with, once that is decided.
    """

    def __init__(
        self,
        workers: int,
        most: Callable[[], int],
        workers_for: Callable[[int], int],
        spare: SpareSlots,
        steady_seconds: float,
    ) -> None:
        self._workers, self._most, self._workers_for = workers, most, workers_for
        self._spare, self._steady_seconds = spare, steady_seconds
        self._began = self._look_at = self._steady_since = time.monotonic()
        self._start_seconds: float | None = None
        self._highest = self._lowest = workers  # The sizes that were possible since `_steady_since`.
        self.size: int | None = None

    def is_due(self, statuses: Collection[Status]) -> bool:
        """Whether to grow now. Call it often, with each rank's latest status."""
        now = time.monotonic()
        if len(statuses) < self._workers or not all(each.has_stepped for each in statuses):
            return False
        self._start_seconds = self._start_seconds or now - self._began
        if self.size is not None or now < self._look_at:
            return self.size is not None
        self._look_at = now + min(self._steady_seconds / 10, _LONGEST_PAUSE_SECONDS)
        is_worthwhile = min(each.seconds_left for each in statuses) > _PAYBACK * self._start_seconds
        if not is_worthwhile or self._workers_for(most := self._most()) <= self._workers:
            self._highest = self._workers
            self.close()
        elif (spare := self._spare.count(most - self._workers)) is not None:
            self._note(self._workers_for(self._workers + spare), now)
        return self.size is not None

    def close(self) -> None:
        """Give back the slots that a count is using or waiting for."""
        self._spare.close()

    def _note(self, size: int, now: float) -> None:
        # Executors often return one by one, and the fit should not start again for each.
        if size > self._highest or size <= self._workers:
            self._highest, self._lowest, self._steady_since = size, size, now
        self._lowest = min(self._lowest, size)
        if self._lowest > self._workers and now - self._steady_since >= self._steady_seconds:
            self.size = self._lowest
