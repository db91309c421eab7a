"""Checks that all ranks are at the same point of a user's training loop, and names those that are not.

The ranks meet in process groups of their own, so a rank that has strayed never pairs its message with
another rank's gradients. A rank that is about to wait elsewhere announces that, without waiting here.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum, auto
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from horovod_spark_ext.collectives.deadlocks import Deadlocks
from horovod_spark_ext.collectives.torch_engines import TorchCollectives
from horovod_spark_ext.runtime.worker_context import WorkerContext

# A rank that has left a loop gives the others this long, and twice its slowest step, to leave it too.
_GRACE_SECONDS = 10.0
# The driver reports the first failure, so the ranks that are not at fault raise this much later.
_HEAD_START_SECONDS = 3.0
_POLL_SECONDS = 0.002
_REMEDY = (
    "All ranks must run the same steps. To end the fit from one rank, call ctx.stop() and let the loop go on."
)


class Point(IntEnum):
    """Where a rank can be. Of two that disagree, the later one has skipped something."""

    METRICS = auto()
    CALL = auto()
    COUNTED_BACKWARD = auto()
    BACKWARD = auto()
    NEXT_BATCH = auto()
    PREPARE = auto()
    TRACK = auto()
    EPOCHS = auto()
    TRAINING = auto()
    VALIDATION = auto()
    VALIDATED = auto()
    NEXT_EPOCH = auto()
    LEFT_TRAINING = auto()
    LEFT_VALIDATION = auto()
    LEFT_EPOCHS = auto()
    RETURN = auto()


# A break closes a loop only on the ranks that do not keep it in a variable, as a progress bar on rank 0 does.
# The others cannot tell it from a validation inside the loop, until they hear of the break.
_HELD_LOOPS = ({Point.VALIDATION, Point.LEFT_TRAINING}, {Point.VALIDATION, Point.LEFT_EPOCHS})

_DEEDS = {
    Point.METRICS: "called ctx.metrics()",
    Point.CALL: "called a sharded network",
    Point.COUNTED_BACKWARD: "called ctx.backward() with a count",
    Point.BACKWARD: "began a backward pass",
    Point.NEXT_BATCH: "asked for the next batch",
    Point.PREPARE: "called ctx.prepare()",
    Point.TRACK: "called ctx.track()",
    Point.EPOCHS: "began ctx.epochs()",
    Point.TRAINING: "began ctx.train_batches()",
    Point.VALIDATION: "began ctx.val_batches()",
    Point.VALIDATED: "ended ctx.val_batches()",
    Point.NEXT_EPOCH: "asked for the next epoch",
    Point.LEFT_TRAINING: "left the loop over ctx.train_batches()",
    Point.LEFT_VALIDATION: "left the loop over ctx.val_batches()",
    Point.LEFT_EPOCHS: "left the loop over ctx.epochs()",
    Point.RETURN: "returned from train_fn",
}


class _Message(NamedTuple):
    point: Point
    work: Any
    answers: torch.Tensor  # A row for each rank: its point, and whether it wants to stop.
    place: str


class RollCall:
    """One rank's part in the roll calls. All ranks must build it together.

    Args:
        context: This rank.
        place: Describes the current epoch and step, for an error.
        on_metrics: Runs on all ranks when any of them is at ``Point.METRICS``.
        leave_loop: Ends the loop around this rank's validation, and makes the call for that.
        is_needed: False if the ranks are known to be in step. Each then answers alone, and nothing is sent.

    Attributes:
        wants_stop: Whether this rank asks to end the fit.
    """

    def __init__(
        self,
        context: WorkerContext,
        place: Callable[[], str],
        on_metrics: Callable[[], None],
        leave_loop: Callable[[], None],
        *,
        is_needed: bool,
    ) -> None:
        self._rank, self._size, self._place = context.rank, context.size if is_needed else 1, place
        self._on_metrics, self._leave_loop, self.wants_stop = on_metrics, leave_loop, False
        self._announced: list[_Message] = []
        self._departure: _Message | None = None
        self._slowest_step, self._called_at = 0.0, time.monotonic()
        if self._size > 1:
            timeout = timedelta(seconds=context.timeout)
            self._calls, self._departures = (dist.new_group(timeout=timeout, backend="gloo") for _ in "12")
            assert TorchCollectives.store is not None
            self._deadlocks = Deadlocks(TorchCollectives.store, context.rank, context.size)

    def close(self) -> None:
        if self._size > 1:
            self._deadlocks.close()

    def call(self, point: Point) -> bool:
        """Wait until all ranks are at ``point``, and return whether any of them wants to stop.

        Raises:
            RuntimeError: If some rank is somewhere else.
        """
        if self._size == 1:
            if point is Point.METRICS:
                self._on_metrics()
            return self.wants_stop
        self.confirm()
        while True:
            message = self._send(point, self._calls)
            self._watch_departure(message)
            points, place = self._received(message)
            if set(points) in _HELD_LOOPS:
                if point is Point.VALIDATION:
                    self._leave_loop()
                continue
            if Point.METRICS not in points or Point.CALL in points or Point.BACKWARD in points:
                break
            self._on_metrics()
            if point is Point.METRICS:
                return False
        self._check(points, place)
        before, self._called_at = self._called_at, time.monotonic()
        if point is Point.NEXT_BATCH:
            self._slowest_step = max(self._slowest_step, self._called_at - before)
        return bool(message.answers[:, 1].any())

    def announce(self, point: Point) -> None:
        """Say that this rank is at ``point``, where it may wait for the others in another group."""
        if self._size > 1:
            self._announced.append(self._send(point, self._calls))

    def confirm(self) -> None:
        """Wait until all ranks have been at the points that this one has announced, or raise as ``call``."""
        while self._announced:
            self._check(*self._received(self._announced.pop(0)))

    def depart(self, point: Point, *, is_timed: bool) -> None:
        """Say that this rank has left a loop early. Its next ``call`` must be for the same point.

        The others may be waiting in an operation that nothing announces, such as the user's own. So with
        ``is_timed`` that call raises unless they soon leave the loop too.
        """
        if self._size > 1:
            message = self._send(point, self._departures)
            self._departure = message if is_timed else None

    def _send(self, point: Point, group: Any) -> _Message:
        # Gloo writes from a thread of its own, which may not touch tensors made in inference mode.
        with torch.inference_mode(False):
            own = torch.tensor([point, self.wants_stop], device="cpu")
            answers = own.new_zeros(self._size, len(own))
            work = dist.all_gather(list(answers), own, group, async_op=True)
            return _Message(point, work, answers, self._place())

    def _received(self, message: _Message) -> tuple[list[Point], str]:
        if stuck := self._deadlocks.wait(message.work):
            raise RuntimeError(
                f"Rank {self._rank} {_DEEDS[message.point]} {message.place}, while {stuck}, which it never "
                "called. All ranks must make such a call, as torchmetrics' compute() does too. Keep it out "
                "of the loop over ctx.val_batches(), where ranks may get unequal numbers of batches."
            )
        message.work.wait()
        return [Point(each) for each in message.answers[:, 0].tolist()], message.place

    def _watch_departure(self, message: _Message) -> None:
        departure, self._departure = self._departure, None
        seconds = _GRACE_SECONDS + 2 * self._slowest_step
        deadline = time.monotonic() + seconds
        while departure is not None and not (message.work.is_completed() or departure.work.is_completed()):
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"Rank {self._rank} {_DEEDS[message.point]} {message.place}, and {seconds:.0f} s later "
                    f"another rank is still in it. {_REMEDY}"
                )
            time.sleep(_POLL_SECONDS)

    def _check(self, points: Sequence[Point], place: str) -> None:
        if len(set(points)) == 1:
            return
        ranks = {point: [rank for rank, each in enumerate(points) if each is point] for point in set(points)}
        stray, *others = sorted(ranks, key=lambda each: (each < Point.LEFT_TRAINING, len(ranks[each]), -each))
        rest = " and ".join(f"{_named(ranks[each])} {_DEEDS[each]}" for each in others)
        self.blame(ranks[stray], f"{_DEEDS[stray]} {place}, while {rest}")

    def blame(self, ranks: Sequence[int], deed: str) -> NoReturn:
        """Raise an error that says what ``ranks`` did alone."""
        if self._rank not in ranks:
            time.sleep(_HEAD_START_SECONDS)
        raise RuntimeError(f"{_named(ranks).capitalize()} {deed}. {_REMEDY}")


def _named(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
