"""Runs a tracker beside the fit. A slow or failing one must neither stall the workers nor cost the model."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

logger = logging.getLogger(__name__)

Epochs = Sequence[Mapping[str, float]]

_END_SECONDS = 60.0
_INTERRUPTED_SECONDS = 2.0


class Tracker(Protocol):
    """All its methods are called on one thread of its own."""

    name: str

    def begin(self) -> None: ...

    def add(self, epochs: Epochs) -> None:
        """Each has ``epoch`` and its metrics, and comes once."""

    def end(self, *, has_failed: bool) -> None: ...


@contextmanager
def tracking(tracker: Tracker, redact: Callable[[str], str]) -> Iterator[Callable[[Epochs], None]]:
    """Yields a function that hands epochs over without waiting."""
    waiting: queue.SimpleQueue[Epochs | None] = queue.SimpleQueue()
    has_failed, has_warned = True, False

    def tolerated(call: Callable[[], None]) -> bool:
        nonlocal has_warned
        try:
            call()
        except Exception as error:
            level, has_warned = logging.DEBUG if has_warned else logging.WARNING, True
            reason = redact(f"{type(error).__name__}: {error}")
            logger.log(level, "Could not write to %s. The fit goes on. %s", tracker.name, reason)
            return False
        return True

    def work() -> None:
        if not tolerated(tracker.begin):
            return
        due: list[Mapping[str, float]] = []
        while True:
            news = waiting.get()
            due += news or ()
            # What could not be written is tried again with the next.
            if due and waiting.empty() and tolerated(lambda: tracker.add(due)):  # noqa: B023
                due.clear()
            if news is None:
                tolerated(lambda: tracker.end(has_failed=has_failed))
                return

    thread = threading.Thread(target=work, name="tracking", daemon=True)
    thread.start()
    patience = _END_SECONDS
    try:
        yield waiting.put
        has_failed = False
    except KeyboardInterrupt:
        patience = _INTERRUPTED_SECONDS
        raise
    finally:
        waiting.put(None)
        thread.join(patience)
        if thread.is_alive():
            logger.warning("The last epochs have not reached %s after %g s.", tracker.name, patience)
