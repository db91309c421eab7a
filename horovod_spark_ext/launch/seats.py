"""How ordinary Spark tasks, which start one by one and may be repeated, become the ranks of one launch.

Only the first try of a partition ever runs a worker, so no rank can exist twice. A retry or a speculative
copy stands by, and ends the launch if the first try is gone.
"""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass

from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.launch.mailbox import ENDED, JOB, MEMBER, STARTED, STOP, Mailbox, ranks_in
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime.placement import Placement

_PROBLEM = "problem."
_LATE_SECONDS = 60.0  # How long a copy waits for a step that the first try owes.


@dataclass(frozen=True)
class Seat:
    """What one try of a task knows before it has met the others."""

    rank: int
    host: str
    cores: int
    gpus: tuple[str, ...] = ()
    is_first: bool = True
    may_be_speculative: bool = False  # Otherwise a second try proves that the first has ended.

    def take(self, ticket: Ticket, is_cut: Callable[[], bool]) -> Placement | None:
        """This rank's place, once every rank has come. None if there is no worker to run."""
        if not self.is_first:
            self._stand_by(ticket, is_cut)
            return None
        mailbox = ticket.mailbox
        mailbox.write(f"{MEMBER}{self.rank}", self.host.encode())
        hosts: dict[int, str] = {}
        for _ in mailbox.polls(math.inf):  # The driver keeps the time: it knows whether this one is queued.
            names = mailbox.names()
            if STOP in names or JOB not in names or is_cut():
                break
            for rank in ranks_in(names, MEMBER) - hosts.keys():
                if (host := mailbox.read(f"{MEMBER}{rank}")) is not None:
                    hosts[rank] = host.decode()
            if len(hosts) == ticket.size:
                in_order = tuple(hosts[rank] for rank in range(ticket.size))
                return Placement(self.rank, in_order, self.cores, self.gpus)
        return None

    def _stand_by(self, ticket: Ticket, is_cut: Callable[[], bool]) -> None:
        # Spark kills the other tries as soon as one succeeds, so this one must outlast the worker.
        mailbox = ticket.mailbox
        owed_since = time.monotonic()
        for _ in mailbox.polls(math.inf):
            names = mailbox.names()
            if f"{ENDED}{self.rank}" in names or JOB not in names or is_cut():
                return
            members = ranks_in(names, MEMBER)
            is_waiting_for_others = self.rank in members and len(members) < ticket.size
            if is_waiting_for_others or f"{STARTED}{self.rank}" in names:
                owed_since = time.monotonic()
            if not self.may_be_speculative or time.monotonic() - owed_since > _LATE_SECONDS:
                text = f"The Spark task of rank {self.rank} failed or lost its executor. See Spark's log."
                give_up(mailbox, self.rank, Problem(text, is_loss=True))
                return


def give_up(mailbox: Mailbox, rank: int, problem: Problem) -> bool:
    """End the launch for this reason. False if the mailbox is not there."""
    if JOB not in mailbox.names():
        return False
    mailbox.write(f"{_PROBLEM}{rank}", pickle.dumps((str(problem), problem.is_loss)))
    mailbox.write(f"{ENDED}{rank}")
    mailbox.write(STOP)
    return True


def problems_in(mailbox: Mailbox) -> list[Problem]:
    """Why tasks gave up, the reasons that another launch would meet again first."""
    names = mailbox.names()
    records = [mailbox.read(f"{_PROBLEM}{rank}") for rank in sorted(ranks_in(names, _PROBLEM))]
    problems = [Problem(*pickle.loads(record)) for record in records if record is not None]
    return sorted(problems, key=lambda problem: problem.is_loss)
