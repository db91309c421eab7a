"""Shows how many rows a staging job has read. Tasks say so in the names of empty files."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from horovod_spark_ext.screen import Screen, duration
from horovod_spark_ext.stores import Store, files, urls

_FOLDER = "_progress"
_SECONDS = 1.0


class Counter:
    """A task's side. It writes less often as time passes, since a job may have thousands of tasks."""

    def __init__(self, store: Store, folder: str, partition: int, is_awaited: Callable[[], bool]) -> None:
        self._store, self._stem = store, urls.join(folder, _FOLDER, str(partition))
        self._is_awaited = is_awaited
        self._began = time.monotonic()
        self._due = self._began + _SECONDS

    def reach(self, rows: int, *, is_last: bool = False) -> None:
        now = time.monotonic()
        if is_last or now >= self._due:
            self._due = now + max(_SECONDS, (now - self._began) / 10)
            with contextlib.suppress(OSError):
                if self._is_awaited():
                    self._store.write_bytes(f"{self._stem}-{rows}", b"")


@contextlib.contextmanager
def showing_rows(screen: Screen, store: Store, folder: str) -> Iterator[None]:
    """The driver's side, for as long as the job runs."""
    done, began, url = threading.Event(), time.monotonic(), urls.join(folder, _FOLDER)

    def show() -> None:
        while not done.wait(_SECONDS / 2 if urls.is_local(url) else 2 * _SECONDS):
            with contextlib.suppress(Exception):  # The job reports a failing store.
                rows, seconds = _rows_in(store, url), time.monotonic() - began
                screen.update("Staging", f"{rows:,} rows  {rows / seconds:,.0f} rows/s  {duration(seconds)}")
        screen.clear()

    thread = threading.Thread(target=show, name="staging-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(5 * _SECONDS)
        with contextlib.suppress(OSError):
            store.delete(url)


def _rows_in(store: Store, url: str) -> int:
    """A partition counts once, however many attempts it has had."""
    most: dict[str, int] = {}
    for name in files.children(*store.locate(url)):
        partition, _, rows = name.partition("-")
        if rows.isdecimal():
            most[partition] = max(most.get(partition, 0), int(rows))
    return sum(most.values())
