"""Where a worker's time goes, from its first epoch on."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")


@dataclass
class Spent:
    """Seconds. ``training`` includes the other two."""

    training: float = 0.0
    data: float = 0.0
    checkpoints: float = 0.0


@dataclass
class _Clock:
    spent: Spent
    began: float | None = None
    is_busy: bool = False


# Other threads have none, so what a prefetching thread waits for does not count.
_clock: ContextVar[_Clock | None] = ContextVar("training_clock", default=None)


def timed(function: Callable[..., T], *args: Any) -> tuple[T, Spent]:
    clock = _Clock(Spent())
    token = _clock.set(clock)
    try:
        result = function(*args)
    finally:
        _clock.reset(token)
    if clock.began is not None:
        clock.spent.training = time.perf_counter() - clock.began
    return result, clock.spent


def begin_training() -> None:
    if (clock := _clock.get()) is not None and clock.began is None:
        clock.began = time.perf_counter()


@contextmanager
def starting() -> Iterator[None]:
    """Leave the block out, as if it had run before the first epoch."""
    clock = _clock.get()
    if clock is None or clock.began is None:
        yield
        return
    elapsed = time.perf_counter() - clock.began
    try:
        yield
    finally:
        clock.began = time.perf_counter() - elapsed


@contextmanager
def spending(purpose: Literal["data", "checkpoints"]) -> Iterator[None]:
    """Count the block, unless it lies in another."""
    clock = _clock.get()
    if clock is None or clock.began is None or clock.is_busy:
        yield
        return
    clock.is_busy, began = True, time.perf_counter()
    try:
        yield
    finally:
        clock.is_busy = False
        setattr(clock.spent, purpose, getattr(clock.spent, purpose) + time.perf_counter() - began)
