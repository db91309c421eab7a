"""Time on a worker: the clock by which a launch waits, and where a fit's time goes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")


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


@dataclass
class Spent:
    """Seconds. ``training`` includes the other two."""

    training: float = 0.0
    data: float = 0.0
    checkpoints: float = 0.0


@dataclass
class _Stopwatch:
    spent: Spent
    began: float | None = None
    is_busy: bool = False


# Other threads have none, so what a prefetching thread waits for does not count.
_stopwatch: ContextVar[_Stopwatch | None] = ContextVar("training_clock", default=None)


def timed(function: Callable[..., T], *args: Any) -> tuple[T, Spent]:
    stopwatch = _Stopwatch(Spent())
    token = _stopwatch.set(stopwatch)
    try:
        result = function(*args)
    finally:
        _stopwatch.reset(token)
    if stopwatch.began is not None:
        stopwatch.spent.training = time.perf_counter() - stopwatch.began
    return result, stopwatch.spent


def begin_training() -> None:
    if (stopwatch := _stopwatch.get()) is not None and stopwatch.began is None:
        stopwatch.began = time.perf_counter()


@contextmanager
def starting() -> Iterator[None]:
    """Leave the block out, as if it had run before the first epoch."""
    stopwatch = _stopwatch.get()
    if stopwatch is None or stopwatch.began is None:
        yield
        return
    elapsed = time.perf_counter() - stopwatch.began
    try:
        yield
    finally:
        stopwatch.began = time.perf_counter() - elapsed


@contextmanager
def spending(purpose: Literal["data", "checkpoints"]) -> Iterator[None]:
    """Count the block, unless it lies in another."""
    stopwatch = _stopwatch.get()
    if stopwatch is None or stopwatch.began is None or stopwatch.is_busy:
        yield
        return
    stopwatch.is_busy, began = True, time.perf_counter()
    try:
        yield
    finally:
        stopwatch.is_busy = False
        setattr(stopwatch.spent, purpose, getattr(stopwatch.spent, purpose) + time.perf_counter() - began)
