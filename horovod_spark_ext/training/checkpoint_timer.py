"""Checkpoints that no step's number asks for: after some time, on a notice, and before a long validation."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runtime.pauses import Left, Pauses, Wish
from horovod_spark_ext.training.job import Job

DEFAULT_SECONDS = 300.0

# By default a fit trains this many times as long as its last checkpoint took. That leaves room, under 2%,
# for an upload that goes on in the background.
_TRAINING_PER_CHECKPOINT = 100
# Until one has been timed: a rank's speed, a checkpoint's size over the weights', and the longest wait.
_BYTES_A_SECOND = 100e6
_STATE_PER_WEIGHT = 3
_LONGEST_GUESS_SECONDS = 3600.0
_LONG_VALIDATION = 1 / 3  # Of the grace period.


class CheckpointTimer:
    """One rank's part in agreeing on such checkpoints. All ranks must make the same calls.

    Attributes:
        weight_bytes: The weights that one rank writes. Set it before ``begin``.
    """

    def __init__(self, job: Job, collectives: Collectives) -> None:
        self._job, self._collectives = job, collectives
        self._pauses: Pauses | None = None  # None if there is no run to save in.
        self._must_leave, self._can_resume = False, True
        self._first: tuple[float, int] | None = None  # The time of the first step, and the steps then left.
        self._step_seconds = self._cost = self._saved_at = 0.0
        self._validating_since: float | None = None
        self._validation_seconds: float | None = None
        self.weight_bytes = 0

    def begin(self) -> None:
        """Note that training begins. Later calls do nothing."""
        if self._pauses is None and self._job.run.store.saving_runs():
            self._pauses = Pauses()
            self._pauses.notice.seconds_left = 0  # The fit must not grow before that is known.
            guess = self.weight_bytes * _STATE_PER_WEIGHT / _BYTES_A_SECOND
            self._wind(min(guess, _LONGEST_GUESS_SECONDS / _TRAINING_PER_CHECKPOINT))
            self._pauses.notice.is_heeded = self._can_resume

    def stand_down(self) -> None:
        """Note that the run could not go on from a checkpoint. One rank alone may call this.

        A growth would then end the fit, and a checkpoint in its first epoch would bar a fresh start.
        """
        self._can_resume = False
        if self._pauses is not None:
            notice = self._pauses.notice
            notice.is_heeded, notice.save_at, notice.seconds_left = False, 0, 0

    def is_due(self, steps_left: int) -> bool:
        """Pass a point at which a checkpoint is possible, and say whether to take one."""
        if self._pauses is None or (not self._can_resume and self._collectives.size == 1):
            return False
        now = time.monotonic()
        began, steps = self._first = self._first or (now, steps_left)
        if steps > steps_left and self._can_resume:
            self._step_seconds = (now - began) / (steps - steps_left)
            self._pauses.notice.seconds_left = self._step_seconds * steps_left
        wish = self._pauses.poll()
        self._must_leave = bool(wish) and Wish.LEAVE in wish
        return bool(wish)

    def is_due_before_validation(self, steps_left: int) -> bool:
        """Whether to save now, because a notice could not wait for the end of the coming validation.

        No checkpoint can be taken inside one, where metrics are half added up and weights may be swapped.
        """
        if self._pauses is None:
            return False
        job, now = self._job, time.monotonic()
        unsaved, self._validating_since = now - self._saved_at, now
        if (seconds := self._validation_seconds) is None:
            seconds = max(unsaved, self._step_seconds * job.reader_options.val_steps)
        is_long = self._can_resume and seconds > job.grace_period * _LONG_VALIDATION
        is_cheap = unsaved + seconds > _TRAINING_PER_CHECKPOINT * self._cost
        is_wanted = job.checkpoint_every_seconds != 0 and (is_cheap or bool(job.checkpoint_every_seconds))
        is_long, is_wanted = self._collectives.broadcast_object((is_long, is_wanted))
        return is_long and (is_wanted or self.is_due(steps_left))

    def end_validation(self) -> None:
        if self._validating_since is not None:
            self._validation_seconds, self._validating_since = time.monotonic() - self._validating_since, None

    @contextmanager
    def saving(self, steps_left: int, wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Cover any checkpoint. ``wait`` returns once it is whole, if that takes more than the uploads.

        Raises:
            Left: If the ranks have agreed to leave. A fit with no steps left finishes instead.
        """
        if self._pauses is None:
            yield
            return
        notice, began = self._pauses.notice, time.monotonic()
        notice.is_saving, notice.save_at = True, 0
        yield
        notice.has_saved = True
        if not steps_left:
            notice.seconds_left = 0
            return
        if not self._must_leave:  # A notice that came meanwhile needs no second checkpoint.
            self.is_due(steps_left)
        if self._must_leave:
            wait()
            uploads.finish()
            self._collectives.barrier()  # The driver may stop all workers once the first has left.
            raise Left
        notice.is_saving = False
        self._wind(time.monotonic() - began)

    def _wind(self, cost: float) -> None:
        self._cost, self._saved_at, seconds = cost, time.monotonic(), self._job.checkpoint_every_seconds
        self._validating_since = self._validating_since and self._saved_at
        if seconds is None:
            seconds = max(DEFAULT_SECONDS, _TRAINING_PER_CHECKPOINT * cost)
        if seconds and self._can_resume and self._pauses is not None and self._collectives.rank == 0:
            self._pauses.notice.save_at = time.monotonic() + seconds
