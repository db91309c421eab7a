"""Time on a worker: the clock by which a launch waits, and where a fit's time goes."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from horovod_spark_ext.runtime.worker_context import bound


class Clock:
    """The time behind every limit of a launch. It travels with the launch, so a test can replace it."""

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Whether ``event`` is set within ``seconds``."""
        return event.wait(seconds)


CLOCK = Clock()
launch_clock = ContextVar("launch_clock", default=CLOCK)  # The clock that new channels take.


@dataclass
class Spent:
    """The seconds of a worker's fit. ``training`` includes ``data`` and ``checkpoints``."""

    training: float = 0.0
    data: float = 0.0
    checkpoints: float = 0.0
    began: float | None = None  # When training did, by `perf_counter`.
    is_counting: bool = False  # A block of `spending` is open.


# Other threads have none, so what a prefetching thread waits for does not count.
_spent: ContextVar[Spent | None] = ContextVar("time_spent", default=None)


@contextmanager
def timed() -> Iterator[Spent]:
    """Yield where the time of a block that trains goes. It is complete once the block has ended."""
    spent = Spent()
    with bound(_spent, spent):
        yield spent
    if spent.began is not None:
        spent.training = perf_counter() - spent.began


def begin_training() -> None:
    """Record that the first epoch begins. Later calls do nothing."""
    if (spent := _spent.get()) is not None and spent.began is None:
        spent.began = perf_counter()


@contextmanager
def spending(purpose: Literal["start", "data", "checkpoints"]) -> Iterator[None]:
    """Count the block, unless it lies in another. A start is left out, as if it had run before training."""
    spent = _spent.get()
    if spent is None or spent.began is None or spent.is_counting:
        yield
        return
    spent.is_counting, began = True, perf_counter()
    try:
        yield
    finally:
        total = "began" if purpose == "start" else purpose  # A later beginning shortens the training time.
        setattr(spent, total, getattr(spent, total) + perf_counter() - began)
        spent.is_counting = False
