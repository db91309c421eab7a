"""Progress on the driver: a bar in a terminal or a notebook, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import time
from typing import Any, TextIO

_PLAIN_SECONDS = 30.0  # Between the lines that stand in for a bar.
_WITH_TOTAL = "{desc} |{bar:16}| {n}/{total} {unit}"
_WITHOUT_TOTAL = "{desc}  {unit}"

# Fits may run side by side, and a notebook cannot redraw two bars.
_bar_slot = threading.Lock()


class Screen:
    """One task's progress. ``stream`` is by default whatever ``sys.stdout`` is at the time."""

    def __init__(
        self, logger: logging.Logger, verbose: int, stream: TextIO | None = None, timestamps: bool = False
    ) -> None:
        self._logger, self._verbose, self._given, self._timestamps = logger, verbose, stream, timestamps
        self._bar: Any = None
        self._said_at = time.monotonic()

    def say(self, line: str) -> None:
        """Log a line, and print it too unless the program's own logging already shows it on the screen."""
        self._said_at = time.monotonic()
        with _above_bar(self._stream):
            self._logger.log(logging.INFO if self._verbose else logging.DEBUG, "%s", line)
        if self._verbose and not (self._stream in (sys.stdout, sys.stderr) and _logs_to_screen(self._logger)):
            stamp = f"{time.ctime()}  " if self._timestamps else ""
            # Spark draws its own bar on the same line, and leaves the cursor at its start.
            write(self._stream, "\x1b[K" * _is_terminal(self._stream) + stamp + line + "\n")

    def detail(self, line: str) -> None:
        """Say a line that few need, such as a path, if ``verbose`` is 2. Otherwise log it at DEBUG."""
        if self._verbose > 1:
            self.say(line)
        else:
            self._logger.debug("%s", line)

    def update(self, title: str, details: str, done: int = 0, total: int | None = None) -> None:
        """Show how far the task has come. The next call replaces it."""
        if not self._verbose:
            return
        with contextlib.suppress(OSError, ValueError):
            can_redraw = _is_terminal(self._stream) or _is_notebook(self._stream)
            if self._bar is None and can_redraw and _bar_slot.acquire(blocking=False):
                self._open_bar()
            if self._bar is not None:
                self._bar.bar_format = _WITHOUT_TOTAL if total is None else _WITH_TOTAL
                self._bar.desc, self._bar.unit, self._bar.n, self._bar.total = title, details, done, total
                self._bar.refresh()
            elif time.monotonic() - self._said_at >= _PLAIN_SECONDS:
                self.say(f"{title}  {details}" if total is None else f"{title}  {done}/{total} {details}")

    def clear(self) -> None:
        """Take the bar away."""
        bar, self._bar = self._bar, None
        if bar is not None:
            _bar_slot.release()
            with contextlib.suppress(OSError, ValueError):
                bar.close()

    def _open_bar(self) -> None:
        stream = self._stream
        try:
            self._bar = _bar_class()(
                file=stream, leave=False, bar_format="{desc}", dynamic_ncols=_is_terminal(stream)
            )
        finally:
            if self._bar is None:
                _bar_slot.release()

    @property
    def _stream(self) -> TextIO:
        return self._given or sys.stdout


def write(stream: TextIO, text: str) -> None:
    """Write above the bar, if there is one."""
    # A closed screen is no reason to lose a fit.
    with contextlib.suppress(OSError, ValueError), _above_bar(stream):
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()


def duration(seconds: float) -> str:
    """As a clock shows it: 0:07, or 1:02:03."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def _above_bar(stream: TextIO) -> contextlib.AbstractContextManager[None]:
    return _bar_class().external_write_mode(stream) if _bar_slot.locked() else contextlib.nullcontext()


@functools.cache
def _bar_class() -> Any:
    # Imported late: executors import this module, and need not have tqdm.
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0

    # tqdm's own lock would fix the start method of the program's multiprocessing.
    Bar.set_lock(threading.RLock())
    return Bar


def _is_terminal(stream: TextIO) -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return stream.isatty() and not _is_notebook(stream)
    return False


def _is_notebook(stream: TextIO) -> bool:
    return any(base.__module__.startswith("ipykernel.") for base in type(stream).__mro__)


def _logs_to_screen(logger: logging.Logger) -> bool:
    each: logging.Logger | None = logger if logger.isEnabledFor(logging.INFO) else None
    while each is not None:
        for handler in each.handlers:
            if handler.level <= logging.INFO and getattr(handler, "stream", ()) in (sys.stdout, sys.stderr):
                return True
        each = each.parent if each.propagate else None
    return False
