"""How a worker's failure or stall is recorded, told from its consequences, and raised on the driver."""

from __future__ import annotations

import contextlib
import pickle
import re
import signal
import socket
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import cloudpickle

from horovod_spark_ext.runtime.pauses import Left
from horovod_spark_ext.runtime.progress import Phase, Position
from horovod_spark_ext.stores.redaction import Redactor

# What Gloo, the TCPStore, NCCL, Horovod, TensorFlow and our own exchange say when the other side has gone.
_PEER_LOST = re.compile(
    r"PeerLostError|DistNetworkError|ncclRemoteError|Horovod has been shut down"
    r"|(?is:gloo.*(connection (closed|reset|refused)|broken pipe|socket closed|(read|write) error))"
    r"|(?s:(Unavailable|Aborted|Cancelled)Error.*(Collective|/job:))"
    # NCCL also reports a dead link as a system or an internal error, and a silent one as a timeout.
    r"|(?s:nccl(System|Internal)Error.*(Connection (closed|reset|refused|timed out)|Broken pipe"
    r"|No route to host|Network is unreachable|Got completion))"
    r"|Watchdog caught collective operation timeout|dump signal due to a collective timeout"
)
# The C++ runtime writes this before it aborts a process for an exception in a native thread.
_TERMINATE = "terminate called"
_WHAT = re.compile(r"what\(\): +(.+)")
# These signals come from outside. A crash, such as SIGSEGV, would only happen again.
_KILLS = ("SIGKILL", "SIGTERM", "SIGHUP")
# Lightning turns SIGTERM into the first, and the second is a store that stayed down. They are found by name,
# because TensorFlow passes on a reader's error only as text.
_LOSSES = re.compile(r"\bSIGTERMException\b|\bdata_loaders\.[\w.]*ReadError\b")
# A peer may trip over a death, in words that are not known here, before its supervisor has recorded it.
_NOTICE_SECONDS = 2.0
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
# Where a rank waits for the others. TensorFlow's collectives are inside a compiled step.
_WAITING = re.compile(
    r"horovod_spark_ext/(collectives/(?!gradients)|runtime/worker_context)|/torch/distributed/"
    r"|/horovod/\w+/mpi_ops|/tensorflow/python/eager/execute"
)


class WorkerError(RuntimeError):
    """A worker raised an exception or died.

    ``rank`` is the worker that failed first and ``traceback`` its traceback as text, empty if it died
    without one. ``__cause__`` is the original exception where that can be unpickled.
    """

    def __init__(self, message: str, rank: int = 0, traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback


class WorkerLostError(WorkerError):
    """A worker was killed or frozen, or its task, host or data went away. Another try may succeed."""


@dataclass(frozen=True)
class Problem:
    """What went wrong with a task or a supervisor, and not with the worker under it."""

    text: str
    is_loss: bool = False  # It died or vanished, so another try may succeed.
    is_of_store: bool = False  # A trial before the fit found that its host cannot use the store.
    is_posted: bool = False  # The driver has been told through the channel.


class PeerLostError(RuntimeError):
    """Another worker ended while this one was waiting for it."""


@dataclass(frozen=True)
class Failure:
    """What went wrong on one rank."""

    rank: int
    summary: str
    traceback: str = ""
    is_consequence: bool = False
    cause: bytes | None = None
    quotes_secret: bool = False
    is_loss: bool = False
    is_orphan: bool = False  # Its task was killed, which is also how Spark cancels a job.
    has_left: bool = False  # It was asked to, and all ranks have saved.
    is_announced: bool = False  # It died of SIGTERM, which came before it could take one as a notice.
    host: str = field(default_factory=socket.gethostname)
    when: float = field(default_factory=time.time)

    @classmethod
    def from_exception(cls, rank: int, error: BaseException, redact: Redactor) -> Failure:
        if isinstance(error, Left):
            return cls(rank, "was asked to leave, and took a checkpoint.", is_consequence=True, has_left=True)
        when = time.time()
        text = "".join(traceback.format_exception(error))
        headline = "".join(traceback.format_exception_only(error)).strip()
        cause, quotes_secret = None, redact(text) != text
        if not quotes_secret:  # Printing the cause would show it.
            with contextlib.suppress(Exception):
                cause = cloudpickle.dumps(error)
        summary = "raised " + redact(headline).partition("\n")[0]
        is_consequence = bool(_PEER_LOST.search(headline))
        is_loss = bool(_LOSSES.search(headline))
        return cls(rank, summary, redact(text), is_consequence, cause, quotes_secret, is_loss, when=when)

    @classmethod
    def from_exit_code(cls, rank: int, code: int, stderr: str = "") -> Failure:
        """``stderr`` is the end of what the worker wrote there, which alone tells why it aborted."""
        if code >= 0:
            return cls(rank, f"exited with code {code} before it returned a result.")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        if name == "SIGABRT":
            # Torch's NCCL watchdog raises in a thread of its own, so no Python code sees a network fault.
            last_words = stderr.rpartition(_TERMINATE)[2]
            is_consequence = bool(_PEER_LOST.search(last_words))
            cause = " after it lost its connection to another worker" if is_consequence else ""
            reason = f" {what[1].strip()}" if (what := _WHAT.search(last_words)) else ""
            return cls(rank, f"was killed by SIGABRT{cause}.{reason}", is_consequence=is_consequence)
        hint = " The usual reason is too little memory." if name == "SIGKILL" else ""
        return cls(
            rank, f"was killed by {name}.{hint}", is_loss=name in _KILLS, is_announced=name == "SIGTERM"
        )

    def to_error(self) -> WorkerError:
        message = f"Worker rank {self.rank} on {self.host} {self.summary}\n\n{self.traceback}".rstrip()
        error = (WorkerLostError if self.is_loss else WorkerError)(message, self.rank, self.traceback)
        if self.cause is not None:
            with contextlib.suppress(Exception):
                error.__cause__ = pickle.loads(self.cause)
        return error


def launch_error(
    failures: Sequence[Failure], problems: Sequence[Problem], *, any_result: bool
) -> Exception | None:
    """What to raise for a launch, given its workers' failures and its tasks' problems."""
    # The cause is the earliest failure that is not just the loss of a peer.
    failure = min(
        failures,
        key=lambda each: (each.is_consequence, each.when - _NOTICE_SECONDS * each.is_loss),
        default=None,
    )
    losses = [each for each in problems if each.is_loss]
    if problems and (failure is None or failure.is_consequence or (failure.is_orphan and not losses)):
        return WorkerLostError(losses[0].text) if losses else RuntimeError(problems[0].text)
    if failure is None:
        return None
    if losses and not (failure.traceback or failure.is_loss):  # NCCL aborts a rank whose peer has gone.
        return WorkerLostError(losses[0].text)
    # If all ranks only lost a peer, a host or the network has gone, unless a rank returned too early.
    is_unexplained = failure.is_consequence and not any_result
    return replace(failure, is_loss=failure.is_loss or is_unexplained).to_error()


@dataclass(frozen=True)
class StallReport:
    """One worker's position and the stacks of its threads."""

    rank: int
    host: str
    position: Position
    stacks: tuple[str, ...]  # The main thread's is the first.

    @classmethod
    def of(cls, rank: int, position: Position, dump: str) -> StallReport:
        """``dump`` is faulthandler's, which has the newest thread first, and in each the newest call."""
        threads = [_FRAME.findall(text)[::-1] for text in reversed(dump.split("\n\n"))]
        stacks = (
            "".join(traceback.format_list([(file, int(line), name, None) for file, line, name in frames]))
            for frames in threads
            if frames
        )
        return cls(rank, socket.gethostname(), position, tuple(dict.fromkeys(stacks)))

    @property
    def is_waiting(self) -> bool:
        return bool(self.stacks and _WAITING.search(self.stacks[0]))

    @property
    def place(self) -> str:
        epoch, step = self.position.epoch, self.position.step
        if not epoch:
            return "before its first step"
        return f"after step {step} of epoch {epoch}" if step else f"before step 1 of epoch {epoch}"


def stall_error(reports: Sequence[StallReport], idle_limit: Callable[[int], float]) -> WorkerError:
    """Names the rank that is not waiting for others or, where that does not tell, is furthest behind.

    ``idle_limit`` gives the seconds for which a worker in a phase may show no progress.
    """
    stuck, *others = sorted(reports, key=lambda each: (each.is_waiting, each.position[:4], each.rank))
    limit = idle_limit(stuck.position.phase)
    if stuck.position.phase == Phase.MEETING:
        what = f"did not meet the others within start_timeout={limit:g} s"
        advice = "If it is only slow, raise start_timeout. Otherwise check that the hosts reach each other."
    else:
        what = f"is stuck {stuck.place}: no worker has made progress for {limit:g} s"
        parameter = "stall_timeout" if limit == idle_limit(Phase.TRAINING) else "start_timeout"
        advice = f"If it is only slow, raise {parameter}."
    lines = [f"Worker rank {stuck.rank} on {stuck.host} {what}. {advice}"]
    lines += [
        f"Rank {each.rank} is {'waiting' if each.is_waiting else 'also stuck'} {each.place}."
        for each in others[:3]
    ]
    stacks = "".join(
        f"{'Another' if number else 'Its main'} thread (most recent call last):\n{stack}"
        for number, stack in enumerate(stuck.stacks)
    )
    message = "\n".join([*lines, "", stacks or "It did not answer the request for its stack."])
    return WorkerError(message.rstrip(), stuck.rank, stacks)
