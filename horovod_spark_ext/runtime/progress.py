"""How a worker tells of its progress: a position for its supervisor, and reports for the driver.

The position is in shared memory, so the supervisor can read it even while the worker holds the GIL. A report
is a marked line of standard output, so it keeps its place among the other lines and never waits for a store.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import faulthandler
import json
import mmap
import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, TypeVar

from data_loaders.storage.retries import retry
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.pauses import Notice
from horovod_spark_ext.runtime.timing import CLOCK, Clock

T = TypeVar("T")

# How long a store may fail. Waiting is cheap beside the training that an error would cost.
OUTAGE_SECONDS = 60.0

# Lightning and batch schedulers use SIGUSR1.
STACK_SIGNAL = signal.SIGUSR2

_REPORT_MARK = "\x1ehorovod_spark_ext "


class Phase(enum.IntEnum):
    MEETING = 0  # The ranks have not yet found each other.
    UNWATCHED = 1  # In a function that reports no progress.
    PREPARING = 2  # Before the end of the first step, or after the last: loading, compiling, saving.
    TRAINING = 3


class Position(NamedTuple):
    phase: int = Phase.MEETING
    epoch: int = 0  # From 1, over all the fits of the run.
    step: int = 0  # Those finished in the epoch.
    batches: int = 0  # Drawn by this process, for training or validation.
    beats: int = 0
    # Two counts, because two threads write them.
    uploads_queued: int = 0
    uploads_ended: int = 0
    has_reported: int = 0  # The worker's result or failure is in the channel.

    @property
    def is_uploading(self) -> bool:
        return self.uploads_ended < self.uploads_queued


_PHASE, _EPOCH, _STEP, _BATCHES, _BEATS, _UPLOADS_QUEUED, _UPLOADS_ENDED, _HAS_REPORTED = range(
    len(Position._fields)
)
_POSITION_BYTES = 8 * len(Position._fields)
_BYTES = _POSITION_BYTES + ctypes.sizeof(Notice)

# Until `attach`, as in the driver, the position goes to memory that nobody reads.
_own = memoryview(bytearray(_POSITION_BYTES)).cast("q")


class Gauge:
    """The supervisor's end: a file that holds the position and the notice, and then any stacks."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._file.write(bytes(_BYTES))
        self.descriptor = self._file.fileno()
        self._values, self.notice = _map(self.descriptor), notice_in(self.descriptor)

    def position(self) -> Position:
        return Position(*self._values)

    def stacks(self) -> str:
        return os.pread(self.descriptor, 1 << 20, _BYTES).decode(errors="replace")


def attach(descriptor: int) -> None:
    """Report to the gauge that this process has inherited."""
    global _own
    _own = _map(descriptor)
    os.set_inheritable(descriptor, False)
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)


def beat() -> None:
    """Record that some work has been done, so that the time since the last step is not a stall."""
    _own[_BEATS] += 1


def enter(phase: Phase) -> None:
    """Record the phase, which decides how long the worker may be idle."""
    # A function of the user's may borrow parts of a fit, and still not report every step.
    if _own[_PHASE] != Phase.UNWATCHED:
        _own[_PHASE] = phase


def count_batch() -> None:
    """Record that a batch has been drawn."""
    _own[_BATCHES] += 1


def queue_upload() -> None:
    """Until the matching ``end_upload``, the supervisor puts off stopping this worker."""
    _own[_UPLOADS_QUEUED] += 1


def end_upload() -> None:
    _own[_UPLOADS_ENDED] += 1


def reach(epoch: int, step: int) -> None:
    """Record the step that has just finished."""
    _own[_EPOCH], _own[_STEP] = epoch, step


def mark_reported() -> None:
    """Tell the supervisor that this worker's end needs no explanation."""
    _own[_HAS_REPORTED] = 1


def _map(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, _POSITION_BYTES)).cast("q")


def notice_in(descriptor: int) -> Notice:
    """The notice that the two ends of a gauge share."""
    return Notice.from_buffer(mmap.mmap(descriptor, _BYTES), _POSITION_BYTES)


def persist(action: Callable[[], T], seconds: float = OUTAGE_SECONDS, clock: Clock = CLOCK) -> T:
    """The result of a store operation, which is repeated for up to ``seconds`` while its error may pass.

    The wait counts as progress, because it has its own limit and a better error than a stall's.
    """
    return retry(
        action, seconds=seconds, before_pause=lambda _: beat(), now=clock.monotonic, sleep=clock.sleep
    )


@dataclass(frozen=True)
class Report:
    """What a worker tells the driver about its fit."""

    line: str = ""  # For the screen and the rank's log.
    epochs: list[dict[str, float]] = field(default_factory=list)  # The metrics of those that have ended.
    # For the bar. It is drawn if there are steps.
    title: str = ""
    details: str = ""
    step: int = 0
    steps: int = 0
    is_detail: bool = False  # Whether the screen gets the line only with `verbose=2`.


Listener = Callable[[Report], None]


def send(report: Report) -> None:
    """Send a report to the driver. Outside a worker this does nothing."""
    context = worker_context.find()
    if context is None:
        return
    if context.on_report is not None:
        context.on_report(report)
    elif not context.in_driver:
        # Not sys.stdout, which the user's code may have replaced.
        data = f"{_REPORT_MARK}{json.dumps(asdict(report))}\n".encode()
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(1, data) :]


def split_report(line: str) -> tuple[str, Report | None]:
    """What the worker itself printed in a line of its output, and the report that follows, if any."""
    text, mark, encoded = line.partition(_REPORT_MARK)
    if not mark:
        return line, None
    text += "\n" if text else ""
    try:
        return text, Report(**json.loads(encoded))
    except (ValueError, TypeError):  # Another thread's output has come between its bytes.
        return text, None
