"""Where a fit stands: its epochs, its data cursor and its history."""

from __future__ import annotations

import copy
import multiprocessing
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from data_loaders.plan.read_plan import finite_position, finite_steps
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.runtime import progress, reports, timing
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training import divergence
from horovod_spark_ext.training.feed import Cursor, Mark, origin_in, row_in
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.throughput import LossReader, ThroughputMeter

FORMAT_VERSION = 3
# Under this name each framework's checkpoint carries `FitState.state_dict()`.
STATE_KEY = "horovod_spark_ext"
# Batches differ, so a loss that has stopped growing may still be this many times the first batch's.
_BATCH_SPREAD = 2

T = TypeVar("T")


@dataclass
class _Position:
    fit_number: int
    dataset_rows: int
    workers: int
    lr_scale: int = 1
    first_epoch: int = 0
    epoch: int = 0
    first_row: int = 0
    rows_trained: int = 0
    stopped: bool = False
    epoch_metrics: list[dict[str, float]] = field(default_factory=list)
    # Since version 2.
    step: int = 0  # Inside `epoch`, which has `epoch_steps` of them.
    epoch_steps: int = 0
    resizes: list[list[int]] = field(default_factory=list)  # Each a row, and the workers there were till it.
    # Since version 3.
    first_loss: float | None = None  # Of this fit's first step.
    steps_trained: int = 0  # In all the run's fits.
    is_mixed: bool = False  # Whether the rows came from a shuffled copy of the data.
    cursors: list[dict[str, Any]] = field(default_factory=list)  # By rank.
    loading: list[Any] = field(default_factory=list)  # The settings under which the cursors hold.


class FitState:
    """One rank's record of a fit. Every rank computes the same epochs and steps from the same checkpoint.

    ``saved`` is the ``state()`` in the run's checkpoint, if there is one. After a finished fit this one
    trains ``job.epochs`` more; after an interrupted one it trains what is left.
    """

    def __init__(self, job: Job, context: WorkerContext, saved: Mapping[str, Any] | None) -> None:
        self._job, self._rank = job, context.rank
        rows = job.reader_options.train.num_rows
        self._at = at = _restore(job, saved) if saved else _Position(job.run.fit_number, rows, context.size)
        # What the learning rate in hand, the user's or the checkpoint's, must be multiplied by.
        self.lr_factor = job.lr_scale / at.lr_scale
        is_new_fit = at.fit_number != job.run.fit_number
        origin = self._origin(context.size, is_new_fit=is_new_fit)
        if at.dataset_rows != rows or at.is_mixed != job.reader_options.is_mixed:
            # The rows left in the old pass mean nothing in another stream, so start the next pass.
            at.first_row = at.first_row // at.dataset_rows * rows
            at.rows_trained, at.resizes = -(-at.rows_trained // at.dataset_rows) * rows, []
        elif at.workers != context.size:
            at.resizes.append([at.rows_trained, at.workers])
        self.epoch_length_changed = at.epoch_steps not in (0, job.reader_options.train_steps)
        if self.epoch_length_changed:
            # The same share of an epoch of another length, back to a whole update.
            at.step = at.step * job.reader_options.train_steps // at.epoch_steps
            at.step -= at.step % job.backward_passes_per_step
        at.epoch_steps = job.reader_options.train_steps
        if is_new_fit:
            at.first_epoch, at.first_row, at.stopped, at.epoch_metrics = at.epoch, at.rows_trained, False, []
            at.first_loss = None
        at.fit_number, at.lr_scale = job.run.fit_number, job.lr_scale
        at.dataset_rows, at.workers, at.is_mixed = rows, context.size, job.reader_options.is_mixed

        resizes = tuple((row, size) for row, size in at.resizes)
        self.reader_options = replace(
            job.reader_options,
            rank=context.rank,
            size=context.size,
            start_row=at.rows_trained,
            resizes=resizes,
        )
        self.last_epoch = at.epoch if at.stopped else max(at.epoch, at.first_epoch + job.epochs)
        self._steps_left: int | None = None
        self._last_row: int | None = None
        if job.reader_options.passes is not None:
            self._limit_to_passes(at.first_row // rows + job.reader_options.passes)
        self._allgather: Callable[[Any], list[Any]] | None = None
        self.cursor = None if self.is_done else self._cursor_from(origin)
        self.reader_options = replace(self.reader_options, cursor=self.cursor)
        self._meter: ThroughputMeter | None = None
        if context.rank == 0:
            step_rows = self.reader_options.batch_size * context.size
            self._meter = ThroughputMeter(
                job.verbose, step_rows, self.reader_options.train_steps, self.last_epoch
            )
            if at.epoch_metrics:  # Their reports may have gone with a lost host or driver.
                reports.send(reports.Report(epochs=list(at.epoch_metrics)))
        self._epoch_row = at.rows_trained

    def _origin(self, workers: int, *, is_new_fit: bool) -> Mark:
        """Where this rank's loader starts. Cursors that no longer hold leave only the place in the rows."""
        at, job, reader_options = self._at, self._job, self._job.reader_options
        classes = (
            getattr(each, "__qualname__", None) for each in (job.data_module, reader_options.loader_class)
        )
        loading = [
            workers,
            reader_options.batch_size,
            reader_options.train.num_rows,
            reader_options.passes,
            *classes,
        ]
        loading += [
            reader_options.transformation is not None,
            reader_options.seed,
            reader_options.shuffle,
            reader_options.is_mixed,
        ]
        cursors, is_same, at.loading = at.cursors, at.loading == loading, loading
        if cursors and is_same and not (is_new_fit and reader_options.passes is not None):
            return origin_in(cursors[self._rank], at.steps_trained, is_new_fit=is_new_fit)
        rows = [row for row in map(row_in, cursors) if row is not None]
        if cursors and len(rows) == len(cursors) and reader_options.passes is None:
            at.rows_trained = min(rows)  # The rank that has read least decides, so that no row is lost.
        at.cursors = []
        return Mark(at.steps_trained)

    def _cursor_from(self, origin: Mark) -> Cursor | None:
        """None where the number of steps alone gives the place in the rows."""
        job, reader_options = self._job, self.reader_options
        if (
            job.data_module is None
            and reader_options.loader_class is None
            and reader_options.transformation is None
        ):
            return None
        epoch_start, every = self._at.steps_trained - self.step, job.checkpoint_every_n_steps

        def is_saved(batch: int) -> bool:
            step = (batch - epoch_start) % reader_options.train_steps
            return job.run.store.saving_runs() and step % (every or reader_options.train_steps) == 0

        hooks = (getattr(job.data_module, name, None) for name in ("train_data", "train_dataloader"))
        is_direct = all(hook is None or hook.__module__.startswith("horovod_spark_ext.") for hook in hooks)
        seed = (job.run.seed, self._rank) if job.has_custom_batches else None
        return Cursor(origin, self._at.steps_trained, seed, is_saved, is_direct=is_direct)

    def connect(self, allgather_object: Callable[[Any], list[Any]]) -> None:
        """Give ``pause`` and ``end_epoch`` a way to gather the ranks' cursors. All ranks must call those."""
        self._allgather = allgather_object

    def renew_loader(self) -> None:
        """Note that this epoch's batches come from a new loader, with readers of its own."""
        if self.cursor is not None:
            self.cursor.restart_at(self._at.steps_trained - self.step)

    def _limit_to_passes(self, end_pass: int) -> None:
        at, reader_options = self._at, self.reader_options
        passes = end_pass - at.rows_trained // at.dataset_rows
        self._last_row, self._steps_left = end_pass * at.dataset_rows, 0
        if passes > 0:
            self.reader_options = replace(reader_options, passes=passes)
            self._steps_left = finite_steps(
                at.dataset_rows, passes, reader_options.batch_size, reader_options.size, at.rows_trained
            )
        epochs_left = (
            -(-(at.step + self._steps_left) // reader_options.train_steps) if self._steps_left else 0
        )
        self.last_epoch = min(self.last_epoch, at.epoch + epochs_left)

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next; counted from 0 over all the fits of the run."""
        return self._at.epoch

    @property
    def first_epoch(self) -> int:
        """The epochs of the run's earlier fits."""
        return self._at.first_epoch

    @property
    def is_done(self) -> bool:
        return self._at.stopped or self.epoch >= self.last_epoch

    @property
    def epoch_steps(self) -> int:
        """This epoch's steps. Only the last epoch of a finite ``loader_num_epochs`` can be short."""
        steps = self.reader_options.train_steps
        return steps if self._steps_left is None else min(steps, self.step + self._steps_left)

    @property
    def step(self) -> int:
        """The steps of this epoch that the cursor has passed: 0, unless paused or resumed inside it."""
        return self._at.step

    @property
    def epoch_metrics(self) -> list[dict[str, float]]:
        return self._at.epoch_metrics

    def begin_epoch(self) -> int:
        """Seed Python and NumPy for this epoch and rank, and return the seed for the framework.

        A seed for each epoch makes a resumed run draw the same dropout masks as an unbroken one. Inside an
        epoch that takes ``own_part`` too.
        """
        self._epoch_row = self._at.rows_trained
        if self._meter is not None:
            self._meter.begin_epoch(self.epoch, self.step)
        timing.begin_training()
        progress.reach(self.epoch + 1, self.step)
        key = (self._job.run.seed, self.epoch, self._rank)
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        return seed

    def is_checkpoint_due(self, step: int, passes: int | None = None) -> bool:
        """Whether one follows ``step``, counted from 1, in the epoch. An update has ``passes`` steps."""
        every, passes = self._job.checkpoint_every_n_steps, passes or self._job.backward_passes_per_step
        if every is None or step >= self.epoch_steps or not self._job.run.store.saving_runs():
            return False
        return step % passes == 0 and step // every > (step - passes) // every

    def check_divergence(self, records: Sequence[divergence.LossRecord], step: int) -> None:
        """Raise ``DivergedError`` if all ranks' ``records``, after ``step`` of this epoch, call for it."""
        at, first_since_start = self._at, divergence.first_loss_of(records)
        if at.first_loss is None:
            at.first_loss = first_since_start
        measure = at.first_loss
        is_last = self.epoch + 1 >= self.last_epoch and step >= self.epoch_steps
        if self._job.run.is_interrupted and not is_last and measure is not None and first_since_start:
            # The last checkpoint of a diverged fit may be past the limit already. At a lower rate its loss
            # needs time to come down, so until the fit ends it only must not grow any further.
            measure = max(measure, first_since_start * _BATCH_SPREAD / divergence.MAX_GROWTH)
        divergence.check(records, first_loss=measure, epoch=self.epoch, step=step)

    def advance_to(self, step: int) -> None:
        """Move the cursor to the end of ``step`` of this epoch. Call it before a checkpoint."""
        at = self._at
        steps, at.step = step - at.step, step
        at.steps_trained += steps
        at.cursors = []
        if self.cursor is not None and self._allgather is not None and self._job.run.store.saving_runs():
            at.cursors = self._allgather(self.cursor.state_dict(at.steps_trained))
        batch_size, size = self.reader_options.batch_size, self.reader_options.size
        if self._steps_left is None or self._last_row is None:
            at.rows_trained += steps * batch_size * size
        else:
            self._steps_left -= steps
            row = finite_position(at.rows_trained, self._last_row, steps, batch_size, size)
            at.rows_trained = row if self._steps_left else self._last_row

    def rank_part(self, parts: Sequence[T] | None) -> T | None:
        """This rank's entry in what a checkpoint inside an epoch gathered from the ranks, if it has one."""
        return parts[self._rank] if self.step and parts and self._rank < len(parts) else None

    def end_epoch(self, steps: int, metrics: Mapping[str, float], *, stop: bool = False) -> None:
        """Record an epoch of ``steps``, those before a resume included. Call it before the checkpoint."""
        at = self._at
        divergence.check_validation(metrics, epoch=at.epoch, step=steps)
        self.advance_to(steps)
        at.step = 0
        at.epoch_metrics.append({"epoch": at.epoch, **metrics})
        at.epoch += 1
        at.stopped = stop
        if self._meter is not None:
            self._meter.end_epoch(steps, at.rows_trained - self._epoch_row, metrics, is_last=self.is_done)

    def stop(self) -> None:
        """Record that the fit ends here, where that is only known after ``end_epoch``."""
        self._at.stopped = True

    def report_step(self, step: int, steps: int, loss: LossReader | None = None) -> None:
        """Tell the watchdog and the driver that ``step``, from 1, is done."""
        progress.reach(self.epoch + 1, step)
        progress.enter(progress.Phase.TRAINING)
        if self._meter is not None:
            self._meter.step(step, steps, loss)

    def state_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {"format_version": FORMAT_VERSION, **asdict(self._at)}


def fit_state_in(checkpoint: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The ``saved`` of a checkpoint. One that another program wrote has no version, and is refused."""
    return None if checkpoint is None else checkpoint.get(STATE_KEY, {"format_version": None})


def _restore(job: Job, saved: Mapping[str, Any]) -> _Position:
    values = copy.deepcopy(dict(saved))
    version = values.pop("format_version", None)
    check_version(f"The checkpoint of run {job.run.run_id!r}", version, FORMAT_VERSION)
    return _Position(**values)


def random_state() -> dict[str, Any]:
    """That of Python and NumPy, fit for JSON."""
    numpy_state: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "python": [version, list(words), gauss],
        "numpy": [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
    }


def set_random_state(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))


@contextmanager
def process_settings(job: Job, context: WorkerContext) -> Iterator[None]:
    """Apply the job's process-wide settings, and put them back, since the process may be the driver."""
    states = random.getstate(), np.random.get_state()
    start_method = multiprocessing.get_start_method(allow_none=True)
    if job.mp_start_method is not None:
        multiprocessing.set_start_method(job.mp_start_method, force=True)
    try:
        random.seed(job.run.seed)
        np.random.seed(job.run.seed % 2**32)
        yield
    finally:
        if context.in_driver:
            random.setstate(states[0])
            np.random.set_state(states[1])
            if job.mp_start_method is not None:
                multiprocessing.set_start_method(start_method, force=True)
