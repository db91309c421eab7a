"""The state of a fit that every framework shares: its epoch, its position in the data and its metrics.

It also holds the one rule by which a fit has diverged, and applies that of early stopping.
"""

from __future__ import annotations

import copy
import math
import multiprocessing
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from data_loaders.plan import finite_position, finite_steps
from data_loaders.stored_paths import public
from data_loaders.user_warnings import warn
from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.runs.history import History
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.runtime import progress, timing
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.checkpoint_timer import CheckpointTimer
from horovod_spark_ext.training.early_stopping import BestEpoch, EarlyStoppingState, check_monitor
from horovod_spark_ext.training.feed import Cursor, LoaderPosition, replays_rows, resume_position, rows_read
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.throughput import LossReader, ThroughputMeter

# Version 4 added "earlier_metrics". Since then "epoch_metrics" has only the last few epochs.
# Version 5 added "early_stopping".
# Version 6 added "length_group_rows". A PyTorch rank's state has "logs" in place of "tally".
# Version 7 added "global_batch_size".
FORMAT_VERSION = 7
# Under this name each framework's checkpoint carries `FitState.state_dict()`.
STATE_KEY = "horovod_spark_ext"
# An epoch's mean loss may be this many times the larger of 1 and the first step's.
_MAX_GROWTH = 1e6
# Batches differ, so a loss that has stopped growing may still be this many times the first batch's.
_BATCH_SPREAD = 2


@public("horovod_spark_ext")
class DivergedError(RuntimeError):
    """A loss or a weight is not finite, or the loss has grown a millionfold.

    It is checked before each checkpoint, so the run keeps its last good one and can go on with a lower rate.
    That checkpoint's loss may be high already: if the next fit ends above the limit, give it more epochs or
    another `run_id`. Steps that float16 skips do not count. A tuner scores a trial that diverges as the
    untrained network, with a warning, but its final fit raises.
    """


@dataclass(frozen=True)
class LossRecord:
    """What one rank has seen. It is kept on the device, and read only before a checkpoint or an epoch's end.

    Attributes:
        first: The loss of the first step since the worker started. None if no step has given a loss.
        mean: The mean loss of the epoch so far, or None likewise.
        bad_step: The epoch's first step, counted from 1, whose loss was not finite.
        weights_are_finite: Whether every weight is finite now, apart from those that never were.
    """

    first: float | None
    mean: float | None
    bad_step: int | None
    weights_are_finite: bool


# The fields of these two classes are keys in stored checkpoints. Older ones lack some, and get the defaults.
@dataclass(frozen=True)
class _Setup:
    """The settings of a fit that may differ when its checkpoint is resumed."""

    fit_number: int
    dataset_rows: int
    workers: int
    lr_scale: int = 1
    epoch_steps: int = 0
    is_mixed: bool = False  # Whether the rows came from a shuffled copy of the data.
    global_batch_size: int | None = None  # None if each rank had an order of its own.


@dataclass(eq=False)
class _Progress:
    first_epoch: int = 0  # The epochs of the run's earlier fits.
    epoch: int = 0  # The epoch under way, or the next, counted from 0 over all the fits of the run.
    step: int = 0  # The steps done in `epoch`: 0, unless the state was advanced or resumed mid-epoch.
    steps_trained: int = 0  # In all the run's fits.
    first_row: int = 0
    rows_trained: int = 0
    # Each is a row and the world size up to it, or with a global batch its size up to that row.
    resizes: list[list[int]] = field(default_factory=list)
    # The order of grouped rows depends on it, so it stays when the rows of a step change.
    length_group_rows: int | None = None
    stopped: bool = False  # Whether the fit has ended before its last epoch.
    first_loss: float | None = None  # Of this fit's first step.
    cursors: list[dict[str, Any]] = field(default_factory=list)  # By rank.
    loading: list[Any] = field(default_factory=list)  # The settings under which the cursors are valid.


class FitState(_Progress):
    """Counts one rank's epochs, steps and rows. Every rank computes the same from the same checkpoint.

    Args:
        job: The fit.
        collectives: They gather the ranks' cursors, so every rank must call ``advance_to`` and ``end_epoch``.
        saved: The ``state_dict()`` in the run's checkpoint, or None for a new run.

    Attributes:
        reader_options: The job's options, set to this rank and to the row at which it resumes.
        cursor: Tracks the user's loader. None if the number of steps gives the position in the rows.
        last_epoch: The fit ends when ``epoch`` reaches this.
        is_new_fit: Whether the checkpoint is from an earlier fit of the run, and not from this one.
        lr_factor: What the current learning rate, the user's or the checkpoint's, must be multiplied by.
        epoch_length_changed: Whether the checkpoint's epochs had another number of steps.
    """

    def __init__(self, job: Job, collectives: Collectives, saved: Mapping[str, Any] | None = None) -> None:
        self._job, self._collectives = job, collectives
        self.timer = CheckpointTimer(job, collectives)
        options, size = job.reader_options, collectives.size
        rows, steps = options.train.num_rows, options.train_steps
        is_mixed, whole = options.train.is_shuffled_copy, options.global_batch_size
        self._setup = _Setup(job.run.fit_number, rows, size, job.lr_scale, steps, is_mixed, whole)
        # A new run has the user's rates, which are not scaled yet.
        new_run = {"format_version": FORMAT_VERSION, **asdict(self._setup), "lr_scale": 1}
        self.load_state_dict(new_run if saved is None else saved)
        self._epoch_row = self.rows_trained
        self._meter: ThroughputMeter | None = None
        if collectives.rank == 0:
            self._meter = ThroughputMeter(job.verbose, options.step_rows, steps, self.last_epoch)
            if self.epoch_metrics:  # Their first reports may have been lost with a host or the driver.
                progress.send(progress.Report(epochs=list(self.epoch_metrics)))

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain data that JSON can hold."""
        history = {"epoch_metrics": self._history.recent, "earlier_metrics": self._history.earlier}
        state = {"format_version": FORMAT_VERSION, **asdict(self._setup), **asdict(self), **history}
        return state | {"early_stopping": self._stopping and self._stopping.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resume from ``saved``, which may come from other data or another number of workers.

        After a finished fit this one trains ``job.epochs`` more. After an interrupted one it trains the rest.

        Raises:
            ValueError: If a later release or another program wrote ``saved``, or its history is damaged.
        """
        job, options, values = self._job, self._job.reader_options, copy.deepcopy(dict(saved))
        version = values.pop("format_version", None)
        check_version(f"The checkpoint of run {job.run.run_id!r}", version, FORMAT_VERSION)
        earlier = _Setup(**{name: values.pop(name) for name in vars(self._setup) if name in values})
        history = values.pop("epoch_metrics", ()), values.pop("earlier_metrics", None)
        stopping = values.pop("early_stopping", None)
        super().__init__(**values)
        rows, rank, size = options.train.num_rows, self._collectives.rank, self._collectives.size
        self.is_new_fit = earlier.fit_number != job.run.fit_number
        self.lr_factor = job.lr_scale / earlier.lr_scale
        origin = self._loader_origin()
        has_other_order = (earlier.global_batch_size is None) != (options.global_batch_size is None)
        if earlier.dataset_rows != rows or earlier.is_mixed != self._setup.is_mixed or has_other_order:
            # The rows left in the old pass mean nothing in another stream, so start the next pass.
            self.first_row = self.first_row // earlier.dataset_rows * rows
            self.rows_trained, self.resizes = -(-self.rows_trained // earlier.dataset_rows) * rows, []
        elif earlier.global_batch_size is not None:
            if earlier.global_batch_size != options.global_batch_size:
                self.resizes.append([self.rows_trained, earlier.global_batch_size])
        elif earlier.workers != size:
            self.resizes.append([self.rows_trained, earlier.workers])
        self.epoch_length_changed = earlier.epoch_steps not in (0, options.train_steps)
        if self.epoch_length_changed:
            # Resume at the same fraction of the epoch, rounded down to a whole optimizer update.
            self.step = self.step * options.train_steps // earlier.epoch_steps
            self.step -= self.step % job.backward_passes_per_step
        self._resume_early_stopping(stopping)
        if self.is_new_fit:
            self.first_epoch, self.first_row = self.epoch, self.rows_trained
            self.stopped, self.first_loss, history = False, None, ((), None)
        self._history = History(job.run, *history, writes=rank == 0)

        resizes = tuple((row, workers) for row, workers in self.resizes)
        if options.group_by_length:
            self.length_group_rows = self.length_group_rows or options.step_rows
        self.reader_options = replace(
            options,
            rank=rank,
            size=size,
            start_row=self.rows_trained,
            resizes=resizes,
            length_group_rows=self.length_group_rows,
        )
        self.last_epoch = self.epoch if self.stopped else max(self.epoch, self.first_epoch + job.epochs)
        self._steps_left: int | None = None  # Only a finite stream has an end, in steps and in rows.
        self._last_row = 0
        if options.passes is not None:
            self._limit_to_passes(self.first_row // rows + options.passes)
        self.cursor = None if self.is_done else self._cursor_from(origin)
        self.reader_options = replace(self.reader_options, cursor=self.cursor)

    def _resume_early_stopping(self, saved: Mapping[str, Any] | None) -> None:
        """Keep the best epoch so far, also in a later fit, while the rows and the rule are the same."""
        run, rule = self._job.run, self._job.early_stopping
        sample = run.row_samples[-1] if run.row_samples else {}
        rows = [sample.get("fit_number"), sample.get("val_digest")]
        self._stopping = stopping = None if rule is None else EarlyStoppingState(rule, rows)
        is_comparable = stopping is not None and stopping.load_state_dict(saved)
        if stopping is not None and self.is_new_fit:
            stopping.begin_fit(has_stopped=self.stopped)
        if self._collectives.rank != 0:
            return
        if self.is_new_fit and saved and saved["best"] and (best := saved["best"][0] + 1) != self.epoch:
            line = f"The fit goes on from the run's last epoch, {self.epoch}, and not from its best, {best}."
            progress.send(progress.Report(line + " That stays the best until it is beaten." * is_comparable))
        if stopping is not None and not (is_comparable or self.is_new_fit) and self.epoch > self.first_epoch:
            warn(
                f"Run {run.run_id!r} was interrupted under another monitor, mode, objective or validation "
                f"set, so its best epoch is chosen among those after epoch {self.epoch}."
            )

    def _loader_origin(self) -> LoaderPosition:
        """Find where this rank's loader starts. After a change of its settings, only the row count holds."""
        options = self._job.reader_options
        classes = self._job.data_module, options.data_loader_class
        loading: list[Any] = [self._setup.workers, options.batch_size, options.train.num_rows, options.passes]
        loading += [getattr(each, "__qualname__", None) for each in classes]
        loading += [
            options.transformation.has_user_steps,
            options.seed,
            options.shuffle,
            self._setup.is_mixed,
        ]
        loading += filter(None, [options.global_batch_size])
        # With a global batch, a loader that replays its first rows does so alike on any number of workers.
        is_portable = bool(options.global_batch_size) and all(map(replays_rows, self.cursors))
        is_same = self.loading[2:] == loading[2:] if is_portable else self.loading == loading
        self.loading = loading
        if self.cursors and is_same and not (self.is_new_fit and options.passes is not None):
            own = self.cursors[0 if is_portable else self._collectives.rank]
            return resume_position(own, self.steps_trained, is_new_fit=self.is_new_fit)
        rows = [row for row in map(rows_read, self.cursors) if row is not None]
        if self.cursors and len(rows) == len(self.cursors) and options.passes is None:
            self.rows_trained = min(rows)  # The rank that has read least decides, so that no row is lost.
        self.cursors = []
        return LoaderPosition(self.steps_trained)

    def _cursor_from(self, origin: LoaderPosition) -> Cursor | None:
        job, options = self._job, self.reader_options
        is_ours = job.data_module is None and options.data_loader_class is None
        # The rows that a transformation drops from a global batch are not replaced by later ones.
        if is_ours and (options.global_batch_size is not None or not options.transformation.has_user_steps):
            return None
        epoch_start, every = self.steps_trained - self.step, job.checkpoint_every_n_steps

        def is_saved(batch: int) -> bool:
            step = (batch - epoch_start) % options.train_steps
            return job.run.store.saving_runs() and step % (every or options.train_steps) == 0

        hooks = (getattr(job.data_module, name, None) for name in ("train_data", "train_dataloader"))
        is_direct = all(hook is None or hook.__module__.startswith("horovod_spark_ext.") for hook in hooks)
        seed = (job.run.seed, self._collectives.rank) if job.has_custom_batches else None
        is_old = job.run.resumes_old_format
        return Cursor(origin, self.steps_trained, seed, is_saved, is_direct=is_direct, is_pickled=is_old)

    def renew_loader(self) -> None:
        """Note that this epoch's batches come from a new loader, with readers of its own."""
        if self.cursor is not None:
            self.cursor.restart_at(self.steps_trained - self.step)

    def _limit_to_passes(self, end_pass: int) -> None:
        """End the fit with the step that finishes pass ``end_pass`` over the rows."""
        options = self.reader_options
        rows, start = options.train.num_rows, self.rows_trained
        self._last_row, self._steps_left = end_pass * rows, 0
        if (passes := end_pass - start // rows) > 0:
            self.reader_options = replace(options, passes=passes)
            self._steps_left = finite_steps(rows, passes, *self._dealing, start)
        epochs_left = -(-(self.step + self._steps_left) // options.train_steps) if self._steps_left else 0
        self.last_epoch = min(self.last_epoch, self.epoch + epochs_left)

    @property
    def _dealing(self) -> tuple[int, int]:
        """The batch size and the ranks that a finite stream's steps follow from."""
        options = self.reader_options
        return (options.step_rows, 1) if options.global_batch_size else (options.batch_size, options.size)

    @property
    def total_steps(self) -> int:
        """The steps of the run by the end of this fit, if every epoch is run."""
        left = max(0, (self.last_epoch - self.epoch) * self.reader_options.train_steps - self.step)
        return self.steps_trained + (left if self._steps_left is None else min(left, self._steps_left))

    @property
    def epoch_metrics(self) -> list[dict[str, float]]:
        """The number and the metrics of each epoch that this fit has ended."""
        return self._history.epochs

    @property
    def chooses_best(self) -> bool:
        """Whether the user has asked for the best epoch, in place of the last."""
        return self._stopping is not None

    @property
    def best(self) -> BestEpoch | None:
        """The epoch whose weights the fit must return. None stands for the last weights."""
        return None if self._stopping is None else self._stopping.best

    @property
    def is_best(self) -> bool:
        """Whether the epoch that has just ended is the best so far, so that its weights must be kept."""
        return self.best is not None and self.best.epoch == self.epoch - 1 and not self.step

    def lost_best_error(self) -> ValueError:
        """The error for a checkpoint that names a best epoch, and does not have its weights."""
        assert self.best is not None
        return ValueError(
            f"Run {self._job.run.run_id!r} goes on from the copy of a damaged checkpoint, which lacks the "
            f"weights of its best epoch, {self.best.epoch + 1}. Fit once without monitor and patience, or "
            "choose another run_id."
        )

    @property
    def is_done(self) -> bool:
        return self.stopped or self.epoch >= self.last_epoch

    @property
    def epoch_steps(self) -> int:
        """This epoch's steps. Only the last epoch of a finite ``loader_num_epochs`` can be short."""
        steps = self.reader_options.train_steps
        return steps if self._steps_left is None else min(steps, self.step + self._steps_left)

    def ends_with(self, step: int) -> bool:
        """Whether ``step`` of this epoch, counted from 1, is the fit's last."""
        return self.epoch + 1 >= self.last_epoch and step >= self.epoch_steps

    def begin_epoch(self) -> int:
        """Seed Python and NumPy for this epoch and rank, and return the seed for the framework.

        A seed for each epoch makes a resumed run draw the same dropout masks as an unbroken one. One that
        resumes mid-epoch also needs the generators' states, which its checkpoint holds for each rank.
        """
        self._epoch_row = self.rows_trained
        if self._meter is not None:
            self._meter.begin_epoch(self.epoch, self.step)
        timing.begin_training()
        self.timer.begin()
        progress.reach(self.epoch + 1, self.step)
        key = (self._job.run.seed, self.epoch, self._collectives.rank)
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        return seed

    def is_checkpoint_due(self, step: int, passes: int | None = None) -> bool:
        """Whether a mid-epoch checkpoint follows ``step``, from 1. An update takes ``passes`` steps.

        All ranks must ask after the same steps, and write the checkpoint under ``checkpointing``.
        """
        every, passes = self._job.checkpoint_every_n_steps, passes or self._job.backward_passes_per_step
        if step % passes or step >= self.epoch_steps or not self._job.run.store.saving_runs():
            return False
        is_counted = every is not None and step // every > (step - passes) // every
        return is_counted or self.timer.is_due(self._steps_after(step))

    def is_due_before_validation(self, step: int) -> bool:
        """Whether a checkpoint follows ``step``, the last before a validation. All ranks must ask."""
        # A finite stream that has no step left could not resume this epoch.
        if step <= self.step or (self._steps_left is not None and step - self.step >= self._steps_left):
            return False
        return self.timer.is_due_before_validation(self._steps_after(step))

    def checkpointing(self, wait: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        """Cover a checkpoint of this state, after which the workers may leave. See ``CheckpointTimer``."""
        return self.timer.saving(0 if self.is_done else max(1, self._steps_after(self.step)), wait)

    def _steps_after(self, step: int) -> int:
        return (self.last_epoch - self.epoch) * self.reader_options.train_steps - step

    def check_divergence(self, records: Sequence[LossRecord], step: int) -> None:
        """Raise if the fit has diverged. Every rank passes all ranks' records, so all of them raise together.

        Raises:
            DivergedError: If a loss or a weight is not finite by ``step``, or the loss has grown too much.
        """
        if bad_steps := [each.bad_step for each in records if each.bad_step is not None]:
            raise DivergedError(f"The loss is not finite at step {min(bad_steps)} of epoch {self.epoch + 1}.")
        where = f"by step {step} of epoch {self.epoch + 1}"
        if not all(each.weights_are_finite for each in records):
            raise DivergedError(f"A weight is no longer finite {where}.")
        first, mean = _mean(each.first for each in records), _mean(each.mean for each in records)
        if mean is not None and not math.isfinite(mean):
            raise DivergedError(f"The mean loss is not finite {where}.")
        if first is None or mean is None:
            return
        self.first_loss = baseline = first if self.first_loss is None else self.first_loss
        if self._job.run.is_interrupted and not self.ends_with(step):
            # The last checkpoint of a diverged fit may be past the limit already. At a lower rate its loss
            # needs time to come down, so until the fit ends it only must not grow any further.
            baseline = max(baseline, first * _BATCH_SPREAD / _MAX_GROWTH)
        if mean > _MAX_GROWTH * max(1.0, baseline):
            raise DivergedError(
                f"The loss has grown from {baseline:.3g} at the first step to a mean of {mean:.3g} {where}."
            )

    def advance_to(self, step: int) -> None:
        """Move the state to the end of ``step`` of this epoch. Call it before a checkpoint."""
        steps, self.step = step - self.step, step
        self.steps_trained += steps
        self.cursors = []
        if self.cursor is not None and self._job.run.store.saving_runs():
            self.cursors = self._collectives.allgather_object(self.cursor.state_dict(self.steps_trained))
        if self._steps_left is None:
            self.rows_trained += steps * self.reader_options.step_rows
        else:
            self._steps_left -= steps
            row = finite_position(self.rows_trained, self._last_row, steps, *self._dealing)
            self.rows_trained = row if self._steps_left else self._last_row

    def end_epoch(
        self,
        steps: int,
        metrics: Mapping[str, float],
        *,
        stop: bool = False,
        may_stop: bool = True,
        skipped_validation: bool = False,
        is_cut_short: bool = False,
    ) -> None:
        """Record an epoch, and apply early stopping. Then read ``is_best``, and write the checkpoint.

        Args:
            steps: The epoch's steps, those before a resume included.
            metrics: Its values over all ranks.
            stop: Whether the ranks have agreed to end the fit here.
            may_stop: False while the fit must go on whatever its patience, as for a least number of epochs.
            skipped_validation: Whether there are validation rows that this epoch did not use. The monitored
                metric may then be one that only later epochs have.
            is_cut_short: Whether a limit on the steps has ended the fit before this epoch's validation.

        Raises:
            DivergedError: If ``val_loss`` is not finite, since early stopping and tuners would misread it.
            ValueError: If there is no metric with the name in ``monitor``.
        """
        if not math.isfinite(metrics.get("val_loss", 0.0)):
            raise DivergedError(
                f"The validation loss is not finite after step {steps} of epoch {self.epoch + 1}."
            )
        self.timer.end_validation()
        is_last = stop or self.epoch + 1 >= self.last_epoch
        may_be_absent = is_cut_short or (skipped_validation and not is_last)
        is_spent = self._compare(metrics, may_be_absent=may_be_absent) and may_stop
        self.advance_to(steps)
        self._history.append({"epoch": self.epoch, **metrics})
        self.epoch, self.step, self.stopped = self.epoch + 1, 0, stop or (is_spent and not is_last)
        if self._meter is not None:
            self._meter.end_epoch(steps, self.rows_trained - self._epoch_row, metrics, is_last=self.is_done)

    def _compare(self, metrics: Mapping[str, float], *, may_be_absent: bool) -> bool:
        """Hold the epoch against the best one, and tell whether patience has run out."""
        if (stopping := self._stopping) is None:
            return False
        # A callback may add a value on one rank, or another on each. Rank 0's decide, as in the history.
        metrics = self._collectives.broadcast_object(dict(metrics))
        if (monitor := stopping.rule.monitor) in metrics:
            stopping.record(self.epoch, float(metrics[monitor]))
        elif not (stopping.is_measured or may_be_absent):
            check_monitor(monitor, metrics)
        return stopping.is_out_of_patience

    def report_step(self, step: int, steps: int, loss: LossReader | None = None) -> None:
        """Tell the stall monitor and the driver that ``step``, from 1, is done."""
        progress.reach(self.epoch + 1, step)
        progress.enter(progress.Phase.TRAINING)
        if self._meter is not None:
            self._meter.step(step, steps, loss)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return sum(known) / len(known) if known else None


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
    state = random_state()
    start_method = multiprocessing.get_start_method(allow_none=True)
    if job.mp_start_method is not None:
        multiprocessing.set_start_method(job.mp_start_method, force=True)
    try:
        random.seed(job.run.seed)
        np.random.seed(job.run.seed % 2**32)
        yield
    finally:
        if context.in_driver:
            set_random_state(state)
            if job.mp_start_method is not None:
                multiprocessing.set_start_method(start_method, force=True)
