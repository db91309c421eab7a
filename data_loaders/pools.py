"""Running a reader's tasks on threads or on the spot. Results come in the order of the tasks."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Stopped(Exception):
    """The reader was stopped."""


class StopSignal:
    """Ends every wait of one reader."""

    def __init__(self) -> None:
        self._future: Future[None] = Future()
        self._lock = threading.Lock()

    def set(self) -> None:
        with self._lock:
            if not self._future.done():
                self._future.set_result(None)

    def is_set(self) -> bool:
        return self._future.done()

    def check(self) -> None:
        if self._future.done():
            raise Stopped

    def result(self, future: "Future[R]") -> R:
        if not future.done():
            futures: list[Future[Any]] = [future, self._future]
            wait(futures, return_when=FIRST_COMPLETED)
        self.check()
        return future.result()


class Pool:
    """With no threads, each task runs when its result is asked for. Idle threads end with their pool."""

    def __init__(self, threads: int, stop: StopSignal, name: str) -> None:
        self._executor = ThreadPoolExecutor(threads, f"reader-{name}") if threads else None
        self._stop = stop

    def map(self, function: Callable[[T], R], tasks: Iterable[T], ahead: int) -> Iterator[R]:
        """Like `map`, with up to `ahead` tasks started beyond the result last handed out."""
        if self._executor is None:
            for task in tasks:
                self._stop.check()
                yield function(task)
            return
        running: deque[Future[R]] = deque()
        for task in tasks:
            self._stop.check()
            running.append(self._executor.submit(function, task))
            if len(running) > ahead:
                yield self._stop.result(running.popleft())
        while running:
            yield self._stop.result(running.popleft())

    def close(self, wait: bool) -> None:
        if self._executor is not None:
            # A reader may be stopped or collected on one of its own threads, which cannot wait for itself.
            with contextlib.suppress(RuntimeError):
                self._executor.shutdown(wait, cancel_futures=True)
