"""The signs of life between a launch's driver and its supervisors, and how long each may be missed.

A pulse is an empty message whose name says it all, so one listing brings every rank's. Each side counts
seconds on its own clock, so hosts need not agree on the time.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import NamedTuple

from horovod_spark_ext.launch.mailbox import Mailbox
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime.progress import Phase

_LONGEST_TICK_SECONDS = 3.0


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    start: float
    stall: float
    silence: float  # Of a supervisor or the driver, and also how long a worker may be frozen.
    interval: float  # Between pulses.

    @classmethod
    def of(cls, ticket: Ticket) -> Limits:
        # Ahead of the collectives' timeout, whose error would come from a rank that is only waiting.
        latest = ticket.timeout - min(60.0, ticket.timeout / 5)
        stall = ticket.stall_timeout or latest
        soonest = min(stall, latest, 120.0)
        interval = max(ticket.mailbox.interval, soonest / 20)
        return cls(ticket.start_timeout, stall, max(soonest, 15.0), interval)

    def idle(self, phase: int) -> float:
        """How long a worker in this phase may show no progress."""
        return {
            Phase.MEETING: self.start,
            Phase.UNWATCHED: float("inf"),
            Phase.PREPARING: max(self.start, self.stall),
            Phase.TRAINING: self.stall,
        }[Phase(phase)]


class Pulse(NamedTuple):
    """The numbers in the name of a supervisor's pulse."""

    rank: int
    is_overdue: int  # Whether the worker has been idle for longer than its phase allows.
    number: int


class Pulser:
    """Keeps one message in the mailbox, under a name that ends in a rising number."""

    def __init__(self, mailbox: Mailbox, interval: float) -> None:
        self._mailbox = mailbox
        self._interval = interval
        self._name: str | None = None
        self._number = 0
        self._due = 0.0

    def send(self, prefix: str) -> None:
        """Replace the pulse, if that is due or it has something new to say."""
        if time.monotonic() < self._due and self._name == f"{prefix}{self._number}":
            return
        name = f"{prefix}{self._number + 1}"
        self._mailbox.write(name)
        self._number += 1
        self._due = time.monotonic() + self._interval
        earlier, self._name = self._name, name
        if earlier is not None:
            self._mailbox.delete(earlier)


class Unchanged:
    """Counts the seconds for which a value has been seen to stay the same.

    A long gap between looks hardly counts: the one who looks was then suspended, or cut off from the store.
    """

    def __init__(self) -> None:
        self._value: object = None
        self._seconds = 0.0
        self._looked_at = time.monotonic()

    def seconds(self, value: object) -> float:
        now = time.monotonic()
        tick, self._looked_at = min(now - self._looked_at, _LONGEST_TICK_SECONDS), now
        self._seconds = self._seconds + tick if value == self._value else 0.0
        self._value = value
        return self._seconds
