"""The heartbeats between the driver and the supervisors, and the monitor that acts on them on each side.

The driver overwrites one control message, which every supervisor reads. Each supervisor posts numbered status
messages, which the driver finds with one listing. Both sides do this on threads that touch no output, no
checkpoint and none of the user's code. Each counts seconds on its own clock, so hosts need not agree on the
time.

The control message also gives ranks to processes that start one by one, as ordinary Spark tasks and those of
a user's backend do. Each posts itself as a member, and the driver names them in order once all have come.
"""

from __future__ import annotations

import contextlib
import logging
import math
import pickle
import socket
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from horovod_spark_ext.launch.channel import (
    CONTROL,
    ENDED,
    FAILURE,
    JOB,
    MEMBER,
    OUTPUT,
    PROBLEM,
    STATUS,
    Channel,
    Inbox,
    in_parallel,
    ranks_in,
)
from horovod_spark_ext.launch.failure import Failure, Problem, StallReport, WorkerLostError, stall_error
from horovod_spark_ext.launch.notices import GOT_SIGTERM, Executor, Grace
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime.placement import Placement
from horovod_spark_ext.runtime.progress import STACK_SIGNAL, Gauge
from horovod_spark_ext.runtime.signing import SignatureError
from horovod_spark_ext.runtime.timing import Clock

logger = logging.getLogger(__name__)

_RECORDS = (MEMBER, FAILURE, PROBLEM)
_LONGEST_TICK_SECONDS = 3.0
_OUTAGE_SECONDS = 120.0  # How long the channel may keep failing before a worker is given up.
_CAUSE_SECONDS = 10.0  # How long the driver waits for a rank whose peers have lost it to say why.
_ANSWER_SECONDS = 10.0  # How long it waits for stall reports.
_STACK_SECONDS = 3.0  # How long a worker may take to write its stacks.
_LATE_SECONDS = 60.0  # How long a speculative copy of a task waits for the first try to appear.


@dataclass(frozen=True)
class Member:
    """What a process knows of its place in a launch. The driver tells it the rest.

    Spark may repeat a task. Only the first try ever runs a worker, so no rank can exist twice.
    """

    host: str = field(default_factory=socket.gethostname)
    rank: int | None = None
    cores: int | None = None
    gpus: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # Every rank's, where all start together.
    is_first_try: bool = True
    may_be_speculative: bool = False  # Otherwise a second try proves that the first has ended.
    is_trial: bool = False  # It has no worker, and only tries the channel as a worker would find it.
    executor: Executor | None = None  # That of a Spark task.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def name(self) -> str:
        """What ends the names of its messages while it has no worker."""
        return self.token if self.rank is None else str(self.rank)

    @property
    def placement(self) -> Placement | None:
        """Its worker's place, if that is known without the driver."""
        return Placement(self.rank or 0, self.hosts, self.cores, self.gpus) if self.hosts else None

    def announce(self, channel: Channel) -> None:
        channel.write(f"{MEMBER}{self.name}", pickle.dumps(self))

    def give_up(self, channel: Channel, problem: Problem, *, has_ended: bool = True) -> None:
        """Post why this process has no running supervisor, which ends the launch."""
        channel.write(f"{PROBLEM}{self.name}", pickle.dumps(problem))
        if self.rank is not None and has_ended:
            channel.write(f"{ENDED}{self.rank}")

    def stand_by(self, channel: Channel, is_cut: Callable[[], bool], *, has_grace: bool = False) -> None:
        """Wait as a later try of a task. Spark kills the other tries when one ends, so outlast the first.

        With ``has_grace``, the worker of a first try that has failed may still be saving.
        """
        has_come = False
        for waited in channel.polls(math.inf):
            if channel.read(f"{ENDED}{self.rank}") is not None or not channel.is_open() or is_cut():
                return
            # Once it has come, the driver notices if it falls silent.
            has_come = has_come or channel.read(f"{MEMBER}{self.rank}") is not None
            if not self.may_be_speculative or (not has_come and waited > _LATE_SECONDS):
                text = f"The Spark task of rank {self.rank} failed or lost its executor. See Spark's log."
                self.give_up(channel, Problem(text, is_loss=True), has_ended=not has_grace)
                return


@dataclass(frozen=True)
class Control:
    """The driver's heartbeat, with its orders to every supervisor."""

    number: int = 0
    ranked: dict[str, str] = field(default_factory=dict)  # Each member's host, in rank order.
    holds_output: bool = False  # The driver is behind, and more output would only lengthen its listings.
    wants_stall_reports: bool = False
    leaves: bool = False  # The workers are to save and leave.
    is_urgent: bool = False  # They have only the grace period for that.
    stops: bool = False


@dataclass(frozen=True)
class Status:
    """A supervisor's heartbeat. The first one says that its worker has started."""

    host: str
    is_overdue: bool = False  # The worker has been idle for longer than its phase allows.
    is_uploading: bool = False  # It will be stopped as soon as its checkpoints have reached the store.
    stall_report: StallReport | None = None
    executor: str = ""
    notice: str = ""  # What has announced the loss of this worker.
    has_stepped: bool = False
    has_saved: bool = False
    is_saving: bool = False  # It is told only once the workers are to leave.
    seconds_left: float = field(default=math.inf, compare=False)  # A change is not worth a message.


class WatchedWorker:
    """What a supervisor can learn about its worker without the worker's help."""

    def __init__(self, pid: int, gauge: Gauge) -> None:
        self._process, self.gauge = psutil.Process(pid), gauge

    def is_frozen(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(self._process.status() == psutil.STATUS_STOPPED)
        return False

    def dump_stacks(self) -> str:
        earlier = dump = self.gauge.stacks()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(STACK_SIGNAL)
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.2)
            before, dump = dump, self.gauge.stacks()
            if dump == before != earlier:
                break
        return dump.removeprefix(earlier)


class _Unchanged:
    """Counts the seconds for which a value has been seen to stay the same.

    A long gap between looks hardly counts: this process was then suspended, or cut off from the store.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._value: object = None
        self._seconds = 0.0
        self._looked_at = clock.monotonic()

    def seconds(self, value: object) -> float:
        now = self._clock.monotonic()
        tick, self._looked_at = min(now - self._looked_at, _LONGEST_TICK_SECONDS), now
        self._seconds = self._seconds + tick if value == self._value else 0.0
        self._value = value
        return self._seconds


class _Monitor:
    """Repeats actions, each on a thread of its own, until it is closed."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._clock = spec.channel.clock
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def close(self) -> None:
        """End the threads. Nothing is written after this."""
        self._closed.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, action: Callable[[], object], pause: Callable[[], float], name: str) -> None:
        def repeat() -> None:
            while not self._clock.wait(self._closed, pause()):
                action()

        self._threads.append(threading.Thread(target=repeat, name=name, daemon=True))
        self._threads[-1].start()


class WorkerMonitor(_Monitor):
    """A supervisor's side: follows the driver's orders, watches one worker, and posts its status."""

    def __init__(self, spec: Spec, grace: Grace | None = None, executor: str = "") -> None:
        super().__init__(spec)
        self._grace = grace
        self.control = Control()
        self.is_removed = False  # The driver has deleted the launch's messages.
        self._is_driver_silent = False
        self.failure: Failure | None = None  # Why the worker must be given up.
        self.error: Exception | None = None  # Why the channel must be.
        self._driver, self._position, self._frozen = (_Unchanged(self._clock) for _ in range(3))
        self._status = Status(socket.gethostname(), executor=executor)
        self._sent = 0
        self._sent_at = self._worked_at = self._clock.monotonic()

    @property
    def must_stop(self) -> bool:
        return self.control.stops or bool(self.failure or self.error)

    def wait_for_rank(self, member: Member, is_cut: Callable[[], bool]) -> Placement | None:
        """The member's place, once the driver has assigned it. None if the launch ends first."""
        member.announce(self.spec.channel)
        # The driver keeps the time, since it knows whether tasks are queued.
        for _ in self.spec.channel.polls(math.inf):
            self._read_control()
            if self.must_stop or self._is_driver_silent or is_cut():
                break
            if member.name in (ranked := self.control.ranked):
                rank = list(ranked).index(member.name)
                return Placement(rank, tuple(ranked.values()), member.cores, member.gpus)
        return None

    def start(self, rank: int, worker: WatchedWorker) -> None:
        """Post the first status, and go on from a thread."""
        self._post(rank, self._status)
        self._repeat(lambda: self._try_check(rank, worker), lambda: self.spec.channel.interval, "heartbeat")

    def finish(self, rank: int) -> None:
        """End the thread, and post what the driver must know of a worker that has not finished."""
        self.close()
        if (status := self._with_notice(self._status)) != self._status and not self.is_removed:
            self._post(rank, status)

    def _with_notice(self, status: Status) -> Status:
        if self._grace is None:
            return status
        notice, is_saving = self._grace.notice, self._grace.is_saving and self.control.leaves
        return replace(
            status,
            notice=self._grace.cause,
            has_stepped=bool(notice.passed),
            has_saved=notice.has_saved,
            is_saving=is_saving,
            seconds_left=notice.seconds_left,
        )

    def _read_control(self) -> None:
        """Take the driver's latest orders."""
        channel = self.spec.channel
        if (data := channel.read(CONTROL)) is not None:
            self.control = max(self.control, pickle.loads(data), key=lambda control: control.number)
        elif not channel.is_open():
            self.control, self.is_removed = replace(self.control, stops=True), True
        if self._grace is not None and self.control.is_urgent:
            self._grace.begin()
        elif self._grace is not None and self.control.leaves:
            self._grace.notice.must_leave = True
        is_silent = self._driver.seconds(self.control.number) > self.spec.silence_limit
        self._is_driver_silent = is_silent and not self.spec.is_driver_parent

    def _try_check(self, rank: int, worker: WatchedWorker) -> None:
        try:
            self._read_control()
            self._check(rank, worker)
            self._worked_at = self._clock.monotonic()
        except Exception as error:
            is_long = self._clock.monotonic() - self._worked_at > _OUTAGE_SECONDS
            if is_long or isinstance(error, SignatureError):
                self.error = error

    def _check(self, rank: int, worker: WatchedWorker) -> None:
        spec, position, is_frozen = self.spec, worker.gauge.position(), worker.is_frozen()
        if self._frozen.seconds(is_frozen) > min(spec.silence_limit, spec.stall_limit) and is_frozen:
            self.failure = Failure(rank, "was frozen by a signal such as SIGSTOP.", is_loss=True)
        if self._is_driver_silent:
            summary = f"was stopped, because the driver had been silent for {spec.silence_limit:g} s."
            self.failure = Failure(rank, summary, is_loss=True)
        # A frozen worker is lost, not stuck, so it must not be the reason for a stall.
        is_overdue = self._position.seconds(position) > spec.idle_limit(position.phase) and not is_frozen
        report = self._status.stall_report
        if self.control.wants_stall_reports and report is None:
            report = StallReport.of(rank, position, worker.dump_stacks())
        is_uploading = self.control.stops and position.is_uploading
        status = replace(self._status, is_overdue=is_overdue, is_uploading=is_uploading, stall_report=report)
        status = self._with_notice(status)
        is_due = self._clock.monotonic() - self._sent_at >= spec.heartbeat_interval
        if (is_due or status != self._status) and not self.is_removed:
            self._post(rank, status)

    def _post(self, rank: int, status: Status) -> None:
        began = self._clock.monotonic()
        self.spec.channel.write(f"{STATUS}{rank}.{self._sent}", pickle.dumps(status))
        self._status, self._sent, self._sent_at = status, self._sent + 1, began


class DriverMonitor(_Monitor):
    """The driver's side: posts its heartbeat, assigns ranks, and stops a launch that has failed or stalled.

    Other threads read its attributes, so they are replaced and never changed in place.

    Args:
        spec: The launch.
        has_reader: Whether somebody takes the workers' output out of the channel while they run.
    """

    def __init__(self, spec: Spec, *, has_reader: bool = True) -> None:
        super().__init__(spec)
        self.control = Control()
        self.names: set[str] = set()  # The latest listing.
        self.statuses: dict[int, Status] = {}
        self.ended: set[int] = set()
        self.silent: set[int] = set()
        self.verdict: Exception | None = None  # What this monitor has itself found wrong.
        self._has_reader = has_reader
        self._records: dict[str, Any] = {}  # The members, failures and problems, by their message's name.
        self._hosts: dict[int, str] = {}  # Of every rank that owes heartbeats.
        self._inbox = Inbox(spec.channel, STATUS)
        self._heartbeats: Counter[int] = Counter()
        self._silences: dict[int, _Unchanged] = defaultdict(lambda: _Unchanged(self._clock))
        self._gathering, self._failing, self._asking = (_Unchanged(self._clock) for _ in range(3))
        self._can_write = True
        self._writing, self._checking = threading.Lock(), threading.Lock()

    def records(self, kind: str) -> list[Any]:
        """The members, failures or problems that have been posted so far."""
        return [record for name, record in self._records.items() if name.startswith(kind)]

    @property
    def notice(self) -> str:
        """Says what has announced the loss of a worker. It is empty if nothing has."""
        causes = [(rank, each.host, each.notice) for rank, each in self.statuses.items() if each.notice]
        causes += [(each.rank, each.host, GOT_SIGTERM) for each in self.records(FAILURE) if each.is_announced]
        return "Worker rank {} on {} {}.".format(*min(causes)) if causes else ""

    @property
    def is_leaving(self) -> bool:
        return self.control.leaves or bool(self.notice)

    def leave(self, *, is_urgent: bool) -> None:
        """Tell the workers to save and leave."""
        if not (self.control.is_urgent or self.control.stops):
            self._post(leaves=True, is_urgent=is_urgent)

    def start(self) -> None:
        """Post the first heartbeat, and go on from two threads: a slow listing must not delay the next."""
        self._post()
        self._repeat(self._post, lambda: self.spec.heartbeat_interval, "heartbeat")
        self._repeat(self.check, lambda: self.spec.channel.interval, "driver-monitor")

    def stop(self, verdict: Exception | None = None) -> None:
        """Tell the supervisors to stop their workers."""
        self.verdict = self.verdict or verdict
        if not self.control.stops and not self._post(stops=True):
            self._tolerate(lambda: self.spec.channel.delete([JOB, CONTROL]))  # This works on a full disk.

    def check(self) -> None:
        """Read the supervisors' news, and act on it. A failing store only delays that."""
        with self._checking:
            if self._tolerate(lambda: self._read(self.spec.channel)) and not self.control.stops:
                self._judge()

    def read_last_messages(self) -> None:
        """Wait for a failing store, so that the launch is not judged by an old listing."""
        with self._checking:
            self._tolerate(lambda: self._read(self.spec.channel.patient()))

    def _read(self, channel: Channel) -> None:
        names, statuses = channel.names(), dict(self.statuses)
        try:
            for rank, data in self._inbox.take(names):
                statuses[rank] = pickle.loads(data)
                self._hosts[rank] = statuses[rank].host
                self._heartbeats[rank] += 1
            new = [name for name in sorted(names - set(self._records)) if name.startswith(_RECORDS)]
            found = zip(new, in_parallel(channel.read, new), strict=True)
            self._records = self._records | {name: pickle.loads(data) for name, data in found if data}
        finally:  # One unreadable message must not hide which ranks have ended.
            self.statuses, self.names, self.ended = statuses, names, self.ended | ranks_in(names, ENDED)

    def _judge(self) -> None:
        if (verdict := self._assign_ranks() or self._find_silence() or self._find_stall()) is not None:
            self.stop(verdict)
        # The rank that caused a lost connection may still be unwinding, and a stop would lose its traceback.
        failures = self.records(FAILURE)
        is_overdue = self._failing.seconds(bool(failures)) > _CAUSE_SECONDS
        problems = self.records(PROBLEM)
        # A worker outlives its Spark task by the grace period, so the ranks may still save.
        may_save = self.spec.grace_period is not None and len(self.statuses) == self.spec.size
        is_fatal = any(not (may_save and problem.is_loss) for problem in problems)
        if is_fatal or any(is_overdue or not failure.is_consequence for failure in failures):
            self.stop()
        elif problems or self.notice:
            self.leave(is_urgent=True)
        backlog = sum(name.startswith(OUTPUT) for name in self.names)
        if (is_behind := self._has_reader and backlog > 64 + 4 * self.spec.size) != self.control.holds_output:
            self._post(holds_output=is_behind)

    def _assign_ranks(self) -> Exception | None:
        spec, members = self.spec, self.records(MEMBER)
        # Spark's tasks may be queued behind other jobs, so their backend keeps the time for them.
        is_late = self._gathering.seconds(bool(members)) > spec.start_limit
        lack_ranks = any(member.rank is None for member in members)
        if len(members) > spec.size or (len(members) < spec.size and is_late and lack_ranks):
            return RuntimeError(
                f"The backend's num_processes() is {spec.size}, but {len(members)} of its processes came "
                f"within {spec.start_limit:g} s. Its run() must call the function once in each, all at the "
                "same time."
            )
        is_needed = len(members) == spec.size and len(self.statuses) < spec.size
        # Members that bring no rank are numbered host by host.
        members.sort(key=lambda member: (member.rank or 0, member.host, member.name))
        ranked = {member.name: member.host for member in members if is_needed}
        if ranked != self.control.ranked:
            self._hosts = dict(enumerate(ranked.values())) | self._hosts
            self._post(ranked=ranked)
        return None

    def _find_silence(self) -> Exception | None:
        if not self._can_write:  # A store that takes no writes must not be mistaken for silent hosts.
            return None
        limit, running = self.spec.silence_limit, self._hosts.keys() - self.ended
        self.silent = {
            rank for rank in running if self._silences[rank].seconds(self._heartbeats[rank]) > limit
        }
        if not self.silent:
            return None
        rank = min(self.silent)
        return WorkerLostError(
            f"Worker rank {rank} on {self._hosts[rank]} has been silent for {limit:g} s. Its host is gone, "
            "frozen or cut off from the store.",
            rank,
        )

    def _find_stall(self) -> Exception | None:
        running = [status for rank, status in self.statuses.items() if rank not in self.ended]
        is_late = self._asking.seconds(self.control.wants_stall_reports) > _ANSWER_SECONDS
        if self.control.wants_stall_reports:
            reports = [status.stall_report for status in running if status.stall_report is not None]
            if reports and (is_late or len(reports) == len(running)):
                return stall_error(reports, self.spec.idle_limit)
        elif len(self.statuses) == self.spec.size and running and all(each.is_overdue for each in running):
            self._post(wants_stall_reports=True)
        return None

    def _post(self, **orders: Any) -> bool:
        """Write the control message. Orders that the store refuses go with the next heartbeat."""
        with self._writing:
            self.control = replace(self.control, number=self.control.number + 1, **orders)
            data = pickle.dumps(self.control)
            self._can_write = self._tolerate(lambda: self.spec.channel.write(CONTROL, data))
            return self._can_write

    def _tolerate(self, action: Callable[[], None]) -> bool:
        """Whether ``action`` succeeded. Only a forged message ends the launch."""
        channel = self.spec.channel
        try:
            action()
        except SignatureError as error:
            self.stop(error)
        except Exception as error:
            logger.debug("Could not use %s: %s", channel.location, channel.redact(repr(error)))
        else:
            return True
        return False
