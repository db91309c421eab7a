"""Writes to a store from a background thread, in order, while the worker goes on training."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar

from horovod_spark_ext.runtime import progress
from horovod_spark_ext.runtime.timing import spending

# These bound the writes that are lost with a worker, and the memory that waiting writes hold.
_MOST_WRITES = 4
_MOST_BYTES = 64 << 20


class _Backlog:
    def __init__(self, executor: ThreadPoolExecutor, only_long: bool) -> None:
        self._executor, self._only_long = executor, only_long
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._has_failed = False

    def add(self, write: Callable[[], None], size: int, is_long: bool) -> None:
        self._wait_while(self._is_due)
        if self._only_long and not is_long and not self._writes:
            write()
            return
        progress.queue_upload()
        future = self._executor.submit(self._run, write)
        future.add_done_callback(lambda _: progress.end_upload())
        self._writes.append((future, size))

    def finish(self) -> None:
        self._wait_while(lambda: True)

    def _is_due(self) -> bool:
        held = sum(size for _, size in self._writes)
        return self._writes[0][0].done() or len(self._writes) >= _MOST_WRITES or held > _MOST_BYTES

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        with spending("checkpoints"):
            while self._writes and condition():
                self._writes[0][0].result()  # A failed one stays, and so is raised to every later caller.
                self._writes.popleft()

    def _run(self, write: Callable[[], None]) -> None:
        # Nothing is written after a failure, because a checkpoint may name a file that came before it.
        if not self._has_failed:
            self._has_failed = True
            write()
            self._has_failed = False


# The uploading thread sees no backlog, so a write that is submitted by another write runs at once.
_backlog: ContextVar[_Backlog | None] = ContextVar("upload_backlog", default=None)


@contextlib.contextmanager
def in_background(*, only_long: bool = False) -> Iterator[None]:
    """Within the block, ``submit`` does not wait. The block's end does, even after an error.

    With ``only_long``, a short write is made at once unless it has to follow a long one.
    """
    executor = ThreadPoolExecutor(1, "upload")
    token = _backlog.set(_Backlog(executor, only_long))
    try:
        with finishing():
            yield
    finally:
        _backlog.reset(token)
        executor.shutdown(wait=False, cancel_futures=True)


def submit(write: Callable[[], None], size: int = 0, *, is_long: bool = False) -> None:
    """Run or queue ``write``, which holds ``size`` bytes. Raises the error of an earlier write."""
    if (backlog := _backlog.get()) is None:
        write()
    else:
        backlog.add(write, size, is_long)


def finish() -> None:
    """Wait for the queued writes, and raise the error of one that failed."""
    if (backlog := _backlog.get()) is not None:
        backlog.finish()


@contextlib.contextmanager
def finishing() -> Iterator[None]:
    """Call ``finish`` at the end of the block. The block's own error takes precedence over a write's."""
    try:
        yield
    except (Exception, SystemExit):  # Lightning turns SIGTERM into the second.
        with contextlib.suppress(Exception):
            finish()
        raise
    finish()
