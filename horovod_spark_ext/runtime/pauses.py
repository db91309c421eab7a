"""A worker's side of a pause: a point between two steps at which all ranks save, and perhaps leave.

Steps pay for no message. A worker only counts the points that it passes, in memory that it shares with its
supervisor, and the supervisors agree on a point when there is a reason to (``launch/agreement.py``).
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fcntl
import math
import os
import signal
import time
from collections.abc import Iterator
from contextvars import ContextVar

GRACE_SECONDS = 30.0  # The default of `grace_period`.

# How long a worker that wants to leave waits for the agreement, before it trains another step.
_AGREEMENT_SECONDS = 2.0


class Wish(enum.IntFlag):
    SAVE = 1
    LEAVE = 2


_NO_WISH = Wish(0)


class Left(BaseException):
    """All ranks have saved their state, and end the launch early. ``except Exception`` must not catch it."""


class Notice(ctypes.Structure):
    """What a worker and its supervisor tell each other about pauses."""

    _fields_ = (
        # Written by the supervisor, or by the worker's handler of SIGTERM.
        ("must_leave", ctypes.c_bool),
        ("is_connected", ctypes.c_bool),  # The supervisors can come to an agreement.
        ("pause_at", ctypes.c_int64),
        ("agreed", ctypes.c_int64),  # The `Wish` for that point.
        # Written by the worker.
        ("is_heeded", ctypes.c_bool),  # It polls, so a notice is worth waiting for.
        ("is_saving", ctypes.c_bool),
        ("has_saved", ctypes.c_bool),  # The run has got further in this launch.
        ("passed", ctypes.c_int64),  # Its calls of `poll`.
        ("save_at", ctypes.c_double),  # By `time.monotonic`, which a host's processes share. 0 is never.
        ("seconds_left", ctypes.c_double),  # Of its training, as an estimate.
    )

    descriptor: int | None = None  # Of the shared file, if there are other ranks to agree with.

    @property
    def wish(self) -> Wish:
        """What this rank alone would do at its next point."""
        if self.must_leave:
            return Wish.SAVE | Wish.LEAVE
        return Wish.SAVE if 0 < self.save_at <= time.monotonic() else _NO_WISH

    @property
    def is_pending(self) -> bool:
        """Whether a pause has been agreed that this rank has not reached yet."""
        return bool(self.pause_at > self.passed)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep the other process out. While the supervisor has the lock, its worker passes no point."""
        assert self.descriptor is not None
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)


# That of the worker in this thread. The driver may run several fits, one a thread.
own_notice: ContextVar[Notice | None] = ContextVar("own_notice", default=None)


class Pauses:
    """One rank's points. Once this exists, a notice gives the worker its grace period to reach the next."""

    def __init__(self) -> None:
        self.notice = own_notice.get() or Notice()
        self.notice.seconds_left, self.notice.is_heeded = math.inf, True

    def poll(self) -> Wish:
        """Pass a point, and return what to do there. All ranks must call it alike, and get the same."""
        notice = self.notice
        if notice.descriptor is None:
            notice.passed += 1
            return notice.wish
        if notice.must_leave:
            deadline = time.monotonic() + _AGREEMENT_SECONDS
            while notice.is_connected and not notice.is_pending and time.monotonic() < deadline:
                time.sleep(0.002)
        with notice.locked():
            notice.passed += 1
            if notice.passed != notice.pause_at:
                return _NO_WISH
            notice.save_at = 0
            return Wish(notice.agreed)


def take_sigterm(notice: Notice, log: int) -> None:
    """Make SIGTERM a notice for this process. Its forks still die of it, as ``Pool.terminate`` expects.

    Python runs a handler only once the main thread has left native code. But it writes the signal's number
    to the descriptor ``log`` at once, and the supervisor reads it there.
    """

    def handle(*_: object) -> None:
        notice.must_leave = True
        os.write(log, bytes([signal.SIGTERM]))  # asyncio replaces the descriptor for wake-ups.

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def reset() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        unblock()

    os.set_blocking(log, False)
    signal.signal(signal.SIGTERM, handle)
    signal.set_wakeup_fd(log)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=reset,
    )
