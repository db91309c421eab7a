"""Gives ranks to processes that start one by one: ordinary Spark tasks, and those of a user's backend.

Each posts its host. The driver waits for all, and then names them in rank order in its control message.

Spark may repeat a task. Only the first try ever runs a worker, so no rank can exist twice. A retry or a
speculative copy stands by, and ends the launch if the first try is gone.
"""

from __future__ import annotations

import math
import pickle
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from horovod_spark_ext.launch.channel import ENDED, MEMBER, PROBLEM, Channel
from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.runtime.placement import Placement

_LATE_SECONDS = 60.0  # How long a speculative copy waits for the first try to appear.


@dataclass(frozen=True)
class Member:
    """What a process knows before it has met the others. A Spark task knows its rank already."""

    host: str
    rank: int | None = None
    cores: int | None = None
    gpus: tuple[str, ...] = ()
    is_first_try: bool = True
    may_be_speculative: bool = False  # Otherwise a second try proves that the first has ended.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def name(self) -> str:
        """What ends the names of its messages while it has no worker."""
        return self.token if self.rank is None else str(self.rank)

    def announce(self, channel: Channel) -> None:
        channel.write(f"{MEMBER}{self.name}", pickle.dumps(self))

    def placement(self, ranked: Sequence[tuple[str, str]]) -> Placement | None:
        """This process's place among the names and hosts from ``assign_ranks``, if it is one of them."""
        names, hosts = [name for name, _ in ranked], tuple(host for _, host in ranked)
        return Placement(names.index(self.name), hosts, self.cores, self.gpus) if self.name in names else None

    def stand_by(self, channel: Channel, is_cut: Callable[[], bool]) -> None:
        """Wait as a later try of a task. Spark kills the other tries when one ends, so outlast the first."""
        assert self.rank is not None
        has_come = False
        for waited in channel.polls(math.inf):
            if channel.read(f"{ENDED}{self.rank}") is not None or not channel.is_open() or is_cut():
                return
            # Once it has come, the driver notices if it falls silent.
            has_come = has_come or channel.read(f"{MEMBER}{self.rank}") is not None
            if not self.may_be_speculative or (not has_come and waited > _LATE_SECONDS):
                text = f"The Spark task of rank {self.rank} failed or lost its executor. See Spark's log."
                give_up(channel, self, Problem(text, is_loss=True))
                return


def assign_ranks(members: Iterable[Member]) -> tuple[tuple[str, str], ...]:
    """The members' names and hosts in rank order. Those that bring no rank are numbered host by host."""
    ranked = sorted(members, key=lambda member: (member.rank or 0, member.host, member.name))
    return tuple((member.name, member.host) for member in ranked)


def give_up(channel: Channel, place: Member | Placement, problem: Problem) -> bool:
    """Post why this process has no running supervisor, which ends the launch. False if there is no launch."""
    if not channel.is_open():
        return False
    name = place.name if isinstance(place, Member) else place.rank
    channel.write(f"{PROBLEM}{name}", pickle.dumps(problem))
    if place.rank is not None:
        channel.write(f"{ENDED}{place.rank}")
    return True
