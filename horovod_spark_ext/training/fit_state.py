"""The state of a fit that every framework shares: its epoch, its position in the data and its metrics."""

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
from horovod_spark_ext.training.feed import Cursor, LoaderPosition, resume_position, rows_read
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.throughput import LossReader, ThroughputMeter

FORMAT_VERSION = 3
# Under this name each framework's checkpoint carries `FitState.state_dict()`.
STATE_KEY = "horovod_spark_ext"
# Batches differ, so a loss that has stopped growing may still be this many times the first batch's.
_BATCH_SPREAD = 2

T = TypeVar("T")


@dataclass
class _State:
    """The names of these fields are keys in stored checkpoints."""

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
    step: int = 0  # The steps done in `epoch`, which has `epoch_steps` of them.
    epoch_steps: int = 0
    resizes: list[list[int]] = field(default_factory=list)  # Each is a row and the world size up to it.
    # Since version 3.
    first_loss: float | None = None  # Of this fit's first step.
    steps_trained: int = 0  # In all the run's fits.
    is_mixed: bool = False  # Whether the rows came from a shuffled copy of the data.
    cursors: list[dict[str, Any]] = field(default_factory=list)  # By rank.
    loading: list[Any] = field(default_factory=list)  # The settings under which the cursors are valid.


class FitState:
    """Counts one rank's epochs, steps and rows. Every rank computes the same from the same checkpoint.

    Args:
        job: The fit.
        context: This worker.
        saved: The ``state_dict()`` in the run's checkpoint, or None for a new run.

    Attributes:
        reader_options: The job's options, set to this rank and to the row at which it resumes.
        cursor: Tracks the user's loader. None if the number of steps gives the position in the rows.
        last_epoch: The fit ends when ``epoch`` reaches this.
        lr_factor: What the current learning rate, the user's or the checkpoint's, must be multiplied by.
        epoch_length_changed: Whether the checkpoint's epochs had another number of steps.
    """

    def __init__(self, job: Job, context: WorkerContext, saved: Mapping[str, Any] | None) -> None:
        self._job, self._rank, self._size = job, context.rank, context.size
        self._allgather: Callable[[Any], list[Any]] | None = None
        self._state = _State(job.run.fit_number, job.reader_options.train.num_rows, context.size)
        self.load_state_dict(saved or self.state_dict())
        self._epoch_row = self._state.rows_trained
        self._meter: ThroughputMeter | None = None
        if context.rank == 0:
            step_rows, steps = job.reader_options.batch_size * context.size, job.reader_options.train_steps
            self._meter = ThroughputMeter(job.verbose, step_rows, steps, self.last_epoch)
            if self.epoch_metrics:  # Their first reports may have been lost with a host or the driver.
                reports.send(reports.Report(epochs=list(self.epoch_metrics)))

    def state_dict(self) -> dict[str, Any]:
        """Plain data that JSON can hold."""
        return {"format_version": FORMAT_VERSION, **asdict(self._state)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resume from ``saved``, which may come from other data or another number of workers.

        After a finished fit this one trains ``job.epochs`` more. After an interrupted one it trains the rest.

        Raises:
            ValueError: If a later release or another program wrote ``saved``.
        """
        job, options, values = self._job, self._job.reader_options, copy.deepcopy(dict(saved))
        version = values.pop("format_version", None)
        check_version(f"The checkpoint of run {job.run.run_id!r}", version, FORMAT_VERSION)
        self._state = state = _State(**values)
        rows, is_new_fit = options.train.num_rows, state.fit_number != job.run.fit_number
        self.lr_factor = job.lr_scale / state.lr_scale
        origin = self._loader_origin(is_new_fit=is_new_fit)
        if state.dataset_rows != rows or state.is_mixed != options.is_mixed:
            # The rows left in the old pass mean nothing in another stream, so start the next pass.
            state.first_row = state.first_row // state.dataset_rows * rows
            state.rows_trained, state.resizes = -(-state.rows_trained // state.dataset_rows) * rows, []
        elif state.workers != self._size:
            state.resizes.append([state.rows_trained, state.workers])
        self.epoch_length_changed = state.epoch_steps not in (0, options.train_steps)
        if self.epoch_length_changed:
            # Resume at the same fraction of the epoch, rounded down to a whole optimizer update.
            state.step = state.step * options.train_steps // state.epoch_steps
            state.step -= state.step % job.backward_passes_per_step
        if is_new_fit:
            state.first_epoch, state.first_row = state.epoch, state.rows_trained
            state.stopped, state.epoch_metrics, state.first_loss = False, [], None
        state.fit_number, state.lr_scale, state.workers = job.run.fit_number, job.lr_scale, self._size
        state.dataset_rows, state.epoch_steps, state.is_mixed = rows, options.train_steps, options.is_mixed

        resizes = tuple((row, size) for row, size in state.resizes)
        self.reader_options = replace(
            options, rank=self._rank, size=self._size, start_row=state.rows_trained, resizes=resizes
        )
        self.last_epoch = state.epoch if state.stopped else max(state.epoch, state.first_epoch + job.epochs)
        self._steps_left: int | None = None
        self._last_row: int | None = None
        if options.passes is not None:
            self._limit_to_passes(state.first_row // rows + options.passes)
        self.cursor = None if self.is_done else self._cursor_from(origin)
        self.reader_options = replace(self.reader_options, cursor=self.cursor)

    def _loader_origin(self, *, is_new_fit: bool) -> LoaderPosition:
        """Where this rank's loader starts. If its settings have changed, only the row count carries over."""
        state, options = self._state, self._job.reader_options
        classes = self._job.data_module, options.data_loader_class
        loading: list[Any] = [self._size, options.batch_size, options.train.num_rows, options.passes]
        loading += [getattr(each, "__qualname__", None) for each in classes]
        loading += [options.transformation is not None, options.seed, options.shuffle, options.is_mixed]
        cursors, is_same, state.loading = state.cursors, state.loading == loading, loading
        if cursors and is_same and not (is_new_fit and options.passes is not None):
            return resume_position(cursors[self._rank], state.steps_trained, is_new_fit=is_new_fit)
        rows = [row for row in map(rows_read, cursors) if row is not None]
        if cursors and len(rows) == len(cursors) and options.passes is None:
            state.rows_trained = min(rows)  # The rank that has read least decides, so that no row is lost.
        state.cursors = []
        return LoaderPosition(state.steps_trained)

    def _cursor_from(self, origin: LoaderPosition) -> Cursor | None:
        job, options = self._job, self.reader_options
        if job.data_module is None and options.data_loader_class is None and options.transformation is None:
            return None
        epoch_start, every = self._state.steps_trained - self.step, job.checkpoint_every_n_steps

        def is_saved(batch: int) -> bool:
            step = (batch - epoch_start) % options.train_steps
            return job.run.store.saving_runs() and step % (every or options.train_steps) == 0

        hooks = (getattr(job.data_module, name, None) for name in ("train_data", "train_dataloader"))
        is_direct = all(hook is None or hook.__module__.startswith("horovod_spark_ext.") for hook in hooks)
        seed = (job.run.seed, self._rank) if job.has_custom_batches else None
        return Cursor(origin, self._state.steps_trained, seed, is_saved, is_direct=is_direct)

    def connect(self, allgather_object: Callable[[Any], list[Any]]) -> None:
        """Let ``advance_to`` and ``end_epoch`` gather the ranks' cursors. Every rank must then call those."""
        self._allgather = allgather_object

    def renew_loader(self) -> None:
        """Note that this epoch's batches come from a new loader, with readers of its own."""
        if self.cursor is not None:
            self.cursor.restart_at(self._state.steps_trained - self.step)

    def _limit_to_passes(self, end_pass: int) -> None:
        """End the fit with the step that finishes pass ``end_pass`` over the rows."""
        state, options = self._state, self.reader_options
        rows, start = state.dataset_rows, state.rows_trained
        self._last_row, self._steps_left = end_pass * rows, 0
        if (passes := end_pass - start // rows) > 0:
            self.reader_options = replace(options, passes=passes)
            self._steps_left = finite_steps(rows, passes, options.batch_size, options.size, start)
        epochs_left = -(-(state.step + self._steps_left) // options.train_steps) if self._steps_left else 0
        self.last_epoch = min(self.last_epoch, state.epoch + epochs_left)

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next; counted from 0 over all the fits of the run."""
        return self._state.epoch

    @property
    def first_epoch(self) -> int:
        """The epochs of the run's earlier fits."""
        return self._state.first_epoch

    @property
    def is_done(self) -> bool:
        return self._state.stopped or self.epoch >= self.last_epoch

    @property
    def epoch_steps(self) -> int:
        """This epoch's steps. Only the last epoch of a finite ``loader_num_epochs`` can be short."""
        steps = self.reader_options.train_steps
        return steps if self._steps_left is None else min(steps, self.step + self._steps_left)

    @property
    def step(self) -> int:
        """The steps of this epoch that the state covers: 0, unless it was advanced or resumed mid-epoch."""
        return self._state.step

    @property
    def epoch_metrics(self) -> list[dict[str, float]]:
        return self._state.epoch_metrics

    def begin_epoch(self) -> int:
        """Seed Python and NumPy for this epoch and rank, and return the seed for the framework.

        A seed for each epoch makes a resumed run draw the same dropout masks as an unbroken one. One that
        resumes mid-epoch also needs the generators' states, from ``rank_part``.
        """
        self._epoch_row = self._state.rows_trained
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
        """Whether a mid-epoch checkpoint follows ``step``, from 1. An update takes ``passes`` steps."""
        every, passes = self._job.checkpoint_every_n_steps, passes or self._job.backward_passes_per_step
        if every is None or step >= self.epoch_steps or not self._job.run.store.saving_runs():
            return False
        return step % passes == 0 and step // every > (step - passes) // every

    def check_divergence(self, records: Sequence[divergence.LossRecord], step: int) -> None:
        """Raise ``DivergedError`` if all ranks' ``records``, after ``step`` of this epoch, call for it."""
        state, first_since_start = self._state, divergence.first_loss_of(records)
        if state.first_loss is None:
            state.first_loss = first_since_start
        baseline = state.first_loss
        is_last = self.epoch + 1 >= self.last_epoch and step >= self.epoch_steps
        if self._job.run.is_interrupted and not is_last and baseline is not None and first_since_start:
            # The last checkpoint of a diverged fit may be past the limit already. At a lower rate its loss
            # needs time to come down, so until the fit ends it only must not grow any further.
            baseline = max(baseline, first_since_start * _BATCH_SPREAD / divergence.MAX_GROWTH)
        divergence.check(records, first_loss=baseline, epoch=self.epoch, step=step)

    def advance_to(self, step: int) -> None:
        """Move the state to the end of ``step`` of this epoch. Call it before a checkpoint."""
        state = self._state
        steps, state.step = step - state.step, step
        state.steps_trained += steps
        state.cursors = []
        if self.cursor is not None and self._allgather is not None and self._job.run.store.saving_runs():
            state.cursors = self._allgather(self.cursor.state_dict(state.steps_trained))
        batch_size, size = self.reader_options.batch_size, self.reader_options.size
        if self._steps_left is None or self._last_row is None:
            state.rows_trained += steps * batch_size * size
        else:
            self._steps_left -= steps
            row = finite_position(state.rows_trained, self._last_row, steps, batch_size, size)
            state.rows_trained = row if self._steps_left else self._last_row

    def rank_part(self, parts: Sequence[T] | None) -> T | None:
        """This rank's entry in the per-rank state of a mid-epoch checkpoint, or None if it has none."""
        return parts[self._rank] if self.step and parts and self._rank < len(parts) else None

    def end_epoch(self, steps: int, metrics: Mapping[str, float], *, stop: bool = False) -> None:
        """Record an epoch of ``steps``, those before a resume included. Call it before the checkpoint."""
        state = self._state
        divergence.check_validation(metrics, epoch=state.epoch, step=steps)
        self.advance_to(steps)
        state.step = 0
        state.epoch_metrics.append({"epoch": state.epoch, **metrics})
        state.epoch += 1
        state.stopped = stop
        if self._meter is not None:
            self._meter.end_epoch(steps, state.rows_trained - self._epoch_row, metrics, is_last=self.is_done)

    def stop(self) -> None:
        """Record that the fit ends here, where that is only known after ``end_epoch``."""
        self._state.stopped = True

    def report_step(self, step: int, steps: int, loss: LossReader | None = None) -> None:
        """Tell the stall monitor and the driver that ``step``, from 1, is done."""
        progress.reach(self.epoch + 1, step)
        progress.enter(progress.Phase.TRAINING)
        if self._meter is not None:
            self._meter.step(step, steps, loss)


def fit_state_in(checkpoint: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The fit state in a checkpoint. Another program's checkpoint gets no version, so loading refuses it."""
    return None if checkpoint is None else checkpoint.get(STATE_KEY, {"format_version": None})


def random_state() -> dict[str, Any]:
    """The states of Python's and NumPy's global generators, as data that JSON can hold."""
    numpy_state: Any = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "python": [version, list(words), gauss],
        "numpy": [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
    }


def set_random_state(state: Mapping[str, Any]) -> None:
    """Restore what ``random_state`` returned."""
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
