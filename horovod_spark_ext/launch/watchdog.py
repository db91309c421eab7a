"""The driver's half of the watchdog: it finds a launch that is stuck, or a rank that has gone silent."""

from __future__ import annotations

import pickle
from collections import defaultdict

from horovod_spark_ext.launch.failure import WorkerError, WorkerLostError
from horovod_spark_ext.launch.mailbox import DRIVER_PULSE, ENDED, PULSE, STALL, STANDING, STARTED, ranks_in
from horovod_spark_ext.launch.pulse import Limits, Pulse, Pulser, Unchanged
from horovod_spark_ext.launch.standing import stall_error
from horovod_spark_ext.launch.ticket import Ticket

_ANSWER_SECONDS = 10.0


class Watchdog:
    """``is_parent`` says that the supervisors are this process's children, and so see its death."""

    def __init__(self, ticket: Ticket, *, is_parent: bool = False) -> None:
        self.silent: set[int] = set()
        self._mailbox, self._size = ticket.mailbox, ticket.size
        self._limits = Limits.of(ticket)
        self._pulser = None if is_parent else Pulser(ticket.mailbox, self._limits.interval)
        self._latest: dict[int, Pulse] = {}
        self._silences: dict[int, Unchanged] = defaultdict(Unchanged)

    def check(self, names: set[str]) -> WorkerError | None:
        """Why the launch must end, if it must, given the mailbox's ``names``."""
        # First, so that a store that takes no writes is not mistaken for silent hosts.
        if self._pulser is not None:
            self._pulser.send(DRIVER_PULSE)
        for name in names:
            if name.startswith(PULSE):
                pulse = Pulse(*map(int, name.removeprefix(PULSE).split(".")))
                if pulse.number > self._pulse(pulse.rank).number:
                    self._latest[pulse.rank] = pulse
        started = ranks_in(names, STARTED)
        running = started - ranks_in(names, ENDED)
        limit = self._limits.silence
        self.silent = {rank for rank in running if self._silences[rank].seconds(self._pulse(rank)) > limit}
        if self.silent:
            rank = min(self.silent)
            host = (self._mailbox.read(f"{STARTED}{rank}") or b"an unknown host").decode()
            return WorkerLostError(
                f"Worker rank {rank} on {host} has been silent for {limit:g} s. Its host is gone, frozen or "
                "cut off from the store.",
                rank,
            )
        if len(started) == self._size and running and all(self._pulse(rank).is_overdue for rank in running):
            return self._explain_stall(running)
        return None

    def _pulse(self, rank: int) -> Pulse:
        return self._latest.get(rank, Pulse(rank, False, 0))

    def _explain_stall(self, running: set[int]) -> WorkerError | None:
        self._mailbox.write(STALL)
        answers: dict[int, bytes] = {}
        for _ in self._mailbox.polls(_ANSWER_SECONDS):
            names = self._mailbox.names()
            for rank in ranks_in(names, STANDING) - answers.keys():
                if (data := self._mailbox.read(f"{STANDING}{rank}")) is not None:
                    answers[rank] = data
            if running <= answers.keys() | ranks_in(names, ENDED):
                break
        if not answers:  # They have ended or gone silent meanwhile, which the next check will see.
            return None
        return stall_error([pickle.loads(data) for data in answers.values()], self._limits)
