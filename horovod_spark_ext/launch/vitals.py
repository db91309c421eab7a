"""The supervisor's half of the watchdog: it looks at one worker, and listens for the driver."""

from __future__ import annotations

import os
import pickle
import time

import psutil

from horovod_spark_ext.launch.failure import Failure
from horovod_spark_ext.launch.mailbox import DRIVER_PULSE, PULSE, STALL, STANDING, ranks_in
from horovod_spark_ext.launch.pulse import Limits, Pulser, Unchanged
from horovod_spark_ext.launch.standing import Standing
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime.progress import STACK_SIGNAL, Gauge

_STACK_SECONDS = 3.0


class Vitals:
    def __init__(self, ticket: Ticket, rank: int, pid: int, gauge: Gauge) -> None:
        self._mailbox, self._rank, self._gauge = ticket.mailbox, rank, gauge
        self._worker = psutil.Process(pid)
        self._limits = Limits.of(ticket)
        self._pulser = Pulser(ticket.mailbox, self._limits.interval)
        self._position, self._is_frozen, self._driver = Unchanged(), Unchanged(), Unchanged()
        self._driver_pulse = 0

    def check(self, names: set[str]) -> Failure | None:
        """Answer the mailbox's ``names``. Returns why the worker must be given up, if it must."""
        limits, position = self._limits, self._gauge.position()
        is_frozen = self._worker.status() == psutil.STATUS_STOPPED
        if self._is_frozen.seconds(is_frozen) > min(limits.silence, limits.stall) and is_frozen:
            return Failure(self._rank, "was frozen by a signal such as SIGSTOP.", is_loss=True)
        # A driver that sends no pulse is this process's parent, or cannot reach this mailbox.
        self._driver_pulse = max({self._driver_pulse, *ranks_in(names, DRIVER_PULSE)})
        if self._driver.seconds(self._driver_pulse) > limits.silence and self._driver_pulse:
            summary = f"was stopped, because the driver had been silent for {limits.silence:g} s."
            return Failure(self._rank, summary, is_loss=True)

        # A frozen worker is lost, not stuck, so it must not be the reason for a stall.
        is_overdue = self._position.seconds(position) > limits.idle(position.phase) and not is_frozen
        self._pulser.send(f"{PULSE}{self._rank}.{is_overdue:d}.")
        if STALL in names and f"{STANDING}{self._rank}" not in names:
            standing = Standing.of(self._rank, position, self._dump_stacks())
            self._mailbox.write(f"{STANDING}{self._rank}", pickle.dumps(standing))
        return None

    def _dump_stacks(self) -> str:
        earlier = dump = self._gauge.stacks()
        os.kill(self._worker.pid, STACK_SIGNAL)
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.2)
            before, dump = dump, self._gauge.stacks()
            if dump == before != earlier:
                break
        return dump.removeprefix(earlier)
