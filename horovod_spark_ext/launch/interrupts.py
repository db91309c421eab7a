"""Holds back the driver's Ctrl-C or SIGTERM until its workers have saved, and then lets it take effect."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType


class Interrupts:
    """The driver's signals during one launch.

    Attributes:
        held: The signal that has been held back, if any.
    """

    def __init__(self) -> None:
        self.held: signal.Signals | None = None

    @contextlib.contextmanager
    def holding(self, numbers: Sequence[signal.Signals], ask_to_leave: Callable[[], bool]) -> Iterator[None]:
        """Hold back these signals in the block, if ``ask_to_leave`` finds workers to tell."""
        is_main, pid = threading.current_thread() is threading.main_thread(), os.getpid()
        found = {number: signal.getsignal(number) for number in numbers if is_main}
        previous = {number: each for number, each in found.items() if each not in (None, signal.SIG_IGN)}

        def handle(number: int, frame: FrameType | None) -> None:
            # A SIGTERM often comes twice, to a process and then to its group.
            is_second = self.held is not None and number == signal.SIGINT
            if os.getpid() == pid and not is_second and ask_to_leave():
                self.held = signal.Signals(number)
            else:
                _deliver(number, previous[signal.Signals(number)], frame)

        for number in previous:
            signal.signal(number, handle)
        try:
            yield
        finally:
            for number, handler in previous.items():
                if signal.getsignal(number) is handle:  # Otherwise the program has set another meanwhile.
                    signal.signal(number, handler)

    def release(self) -> None:
        """Deliver the held signal. This returns only if the program's own handler lets the program go on."""
        if self.held is None:
            return
        handler = signal.getsignal(self.held)
        if str(getattr(handler, "__module__", "")).startswith("pyspark."):
            # That handler would first cancel every job, which fails if the session has been stopped.
            raise KeyboardInterrupt
        _deliver(self.held, handler)


def _deliver(number: int, handler: object, frame: FrameType | None = None) -> None:
    if callable(handler):
        handler(number, frame)
    else:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
