"""Runs Keras's ``fit`` so that every rank takes the same steps and the same decisions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops
from keras.callbacks import LambdaCallback

from horovod_spark_ext.keras.archive import pack_arrays, unpack_arrays
from horovod_spark_ext.keras.callbacks import UserCallbacks, check_monitors
from horovod_spark_ext.keras.inputs import as_array
from horovod_spark_ext.keras.optimizers import Accumulation, LearningRates
from horovod_spark_ext.keras.training.checkpoints import Checkpoints
from horovod_spark_ext.keras.training.replicas import Replicas, WeightedSteps
from horovod_spark_ext.keras.training.resume import RankState
from horovod_spark_ext.keras.training.steps import Batches, Steps
from horovod_spark_ext.keras.training.validation import Validation
from horovod_spark_ext.training.fit_state import FitState, LossRecord, random_state, set_random_state
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.weighting import Weighting


class Lockstep(keras.callbacks.Callback):  # type: ignore[misc]
    """The last of the fit's callbacks, and the model's train and test functions.

    Keras's iterators peek, prefetch and restart, which would lose rows and repeat others. So ``fit`` loops
    over a placeholder, and each step runs on the batch that is really next.
    """

    def __init__(
        self,
        job: Job,
        replicas: Replicas,
        rates: LearningRates,
        fit_state: FitState,
        checkpoints: Checkpoints,
        callbacks: UserCallbacks,
        train: Batches,
        val: Batches | None,
    ) -> None:
        super().__init__()
        self._job, self._replicas, self._fit_state = job, replicas, fit_state
        self._checkpoints, self._callbacks, self._train = checkpoints, callbacks, train
        model, first = replicas.model, train.peek()
        self._accumulation = Accumulation(model, rates, job.backward_passes_per_step)
        self._weighted = WeightedSteps(model, Weighting.of(job, replicas.collectives))
        replicas.average_gradients(self._weighted.gradient_factor)
        self._train_steps = Steps(model, replicas.engine, "train", first)
        self._plain_test_function = Steps(model, replicas.engine, "test", first).for_any_size
        self._validation = Validation(replicas, val, averages_sums=job.averages_sums) if val else None
        self._monitor, self._rank_state = _LossMonitor(model), RankState(replicas)
        self._steps = self._seed = 0
        self._steps_of_fit: int = checkpoints.saved.this_fit.get("steps_of_fit", 0)
        self._rank_states = checkpoints.saved.rank_states  # Emptied when their epoch resumes.
        self._step_logs: Any = None
        self._is_seeded = self._is_validating = self._stop_agreed = self._stop_requested = False

    def fit(self) -> None:
        model, options, first = self._replicas.model, self._fit_state.reader_options, self._train.peek()
        model.train_function, model.test_function = self._train_function, self._test_function
        if self._checkpoints.saved.this_fit:
            self._checkpoints.callback_state.resume_writers(self._steps_of_fit, self._fit_state.step)
        before_users = LambdaCallback(on_epoch_begin=self._begin_epoch, on_train_batch_end=self._after_step)
        self._callback_list = _CallbackList(
            [before_users, *self._callbacks.on_this_rank, self],
            add_history=True,
            model=model,
            verbose=0,
            epochs=self._fit_state.last_epoch,
            steps=options.train_steps,
        )
        self._callback_list.load_history(self._checkpoints.history)
        model.fit(
            self._replicas.engine.placeholders(first),
            steps_per_epoch=options.train_steps,
            validation_data=self._validation and self._replicas.engine.placeholders(first),
            validation_steps=options.val_steps or None,
            initial_epoch=self._fit_state.epoch,
            epochs=self._fit_state.last_epoch,
            callbacks=self._callback_list,
            shuffle=False,
            verbose=0,
        )

    def _train_function(self, _: Any) -> Any:
        if not self._is_seeded:
            # Not sooner, since Keras's iterator draws from torch's generator when a fit begins.
            self._rank_state.seed(self._seed)
            self._load_rank_state()
            self._is_seeded = True
        if self._callback_list.is_skipping:
            return {}
        batch = self._train.draw()
        with self._checkpoints.callback_state.stepping(), self._weighted.step(batch):
            self._step_logs = logs = self._train_steps(batch)
        self._steps += 1
        self._steps_of_fit += 1
        if self._is_last_step:
            self._finish_group()
        if self._callbacks.saves_at(self._steps_of_fit):
            self._replicas.average_statistics()
        if self._callbacks.has_train_batch_hooks or self._is_last_step:
            return self._replicas.reduce_metrics(logs)
        return logs

    def _test_function(self, data: Any) -> Any:
        validation = self._validation
        if validation is None or not self._is_validating:  # A callback is evaluating data of its own.
            return self._plain_test_function(data)
        validation.step()
        if validation.is_done:
            return validation.finish(self._replicas.reduce_metrics(validation.logs))
        if self._callbacks.has_test_batch_hooks:
            return self._replicas.reduce_metrics(validation.logs)
        return validation.logs or {}

    @property
    def _is_last_epoch(self) -> bool:
        return self._stop_agreed or self._fit_state.epoch + 1 == self._fit_state.last_epoch

    @property
    def _is_last_step(self) -> bool:
        return self._stop_agreed or self._steps == self._fit_state.epoch_steps

    def _begin_epoch(self, epoch: int, logs: Any = None) -> None:
        self._seed = self._fit_state.begin_epoch()
        self._steps = self._callback_list.first_batch = self._fit_state.step
        self._is_seeded = False
        self._monitor.begin_epoch()

    def _after_step(self, batch: int, logs: Any = None) -> None:
        """Check the loss before the user's callbacks run, so that none saves a diverged model."""
        self._monitor.observe(self._step_logs, self._steps)
        if self._callbacks.saves_at(self._steps_of_fit):
            self._check_training()

    def _check_training(self) -> None:
        options, steps = self._fit_state.reader_options, self._train.feed.drawn
        is_whole_fit = self._is_last_step and self._is_last_epoch and steps == self._steps_of_fit
        is_whole_pass = steps * options.batch_size * options.size >= options.train.num_rows
        self._train.check_weights(self._replicas.collectives, has_seen_all=is_whole_fit or is_whole_pass)
        records = self._replicas.collectives.allgather_object(self._monitor.record())
        self._fit_state.check_divergence(records, self._steps)

    def _finish_group(self) -> None:
        # The optimizer's own gradient_accumulation_steps runs on from epoch to epoch, as in Keras's fit.
        if self._job.backward_passes_per_step > 1 or self._is_last_epoch:
            self._accumulation.finish_group()

    def _load_rank_state(self) -> None:
        states, self._rank_states = self._rank_states, []
        if len(states) == self._replicas.size:
            self._rank_state.load_state_dict(unpack_arrays(states[self._replicas.rank]))
        elif states:
            self._rank_state.load_resized_state([unpack_arrays(each) for each in states])

    def _write_checkpoint(self, rank_states: Sequence[bytes] = ()) -> None:
        state = random_state()  # A layer's get_config may draw, and only rank 0 would call it.
        self._checkpoints.write(self._fit_state, self._steps_of_fit, rank_states)
        set_random_state(state)

    def _agree_on_stop(self) -> None:
        self._stop_agreed = self._replicas.any(self._stop_requested or bool(self.model.stop_training))
        self.model.stop_training = self._stop_agreed

    def on_train_begin(self, logs: Any = None) -> None:
        self._checkpoints.callback_state.undo_repeated_hooks(is_last_time=not self._rank_states)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._rank_states:
            self._checkpoints.callback_state.undo_repeated_hooks(is_last_time=True)
        self._agree_on_stop()
        if self._steps:  # Keras would stop after the first of the steps that it skips.
            self._stop_requested, self.model.stop_training = self._stop_agreed, False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._callbacks.has_train_batch_hooks or self._is_last_step:
            self._agree_on_stop()
        else:
            # No callback has batch hooks, so ranks do not communicate. A stop waits for the epoch's end.
            self._stop_requested |= bool(self.model.stop_training)
            self.model.stop_training = False
        self._fit_state.report_step(self._steps, self._fit_state.epoch_steps, partial(_loss_in, logs))
        if self._is_last_step:
            self._finish_group()
            self._replicas.average_statistics()
            self._check_training()
            # The last epoch of a finite loader may be short, and this is the only way to end it.
            self.model.stop_training |= self._steps < self._fit_state.reader_options.train_steps
            return
        if self._callbacks.has_train_batch_hooks:
            self._replicas.restore_local_metrics()
        if self._fit_state.is_checkpoint_due(self._steps):
            self._check_training()
            self._fit_state.advance_to(self._steps)
            own = pack_arrays(self._rank_state.state_dict())
            self._write_checkpoint(self._replicas.collectives.allgather_object(own))

    def on_test_begin(self, logs: Any = None) -> None:
        if self._validation is not None:
            self._validation.begin()
        self._is_validating = True
        self._agree_on_validation()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._validation is None or self._validation.is_done:
            return
        self._agree_on_validation()
        if self.model.stop_evaluating:
            self._validation.finish({})  # Keras then reads the metrics.
        elif self._callbacks.has_test_batch_hooks:
            self._replicas.restore_local_metrics()

    def _agree_on_validation(self) -> None:
        watched = self._callbacks.has_test_batch_hooks
        self.model.stop_evaluating = watched and self._replicas.any(bool(self.model.stop_evaluating))

    def on_test_end(self, logs: Any = None) -> None:
        self._is_validating = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_requested |= self._stop_agreed
        self._agree_on_stop()
        values = _plain(logs or {})
        scalars = {name: value for name, value in values.items() if isinstance(value, float)}
        self._fit_state.end_epoch(self._steps, scalars, stop=self._stop_agreed)
        self._checkpoints.record(values)
        self._write_checkpoint()
        check_monitors(self._callbacks.all, values, validates=self._validation is not None)


class _CallbackList(keras.callbacks.CallbackList):  # type: ignore[misc]
    """Hides from callbacks the steps that a resumed fit skips, since Keras cannot begin inside an epoch."""

    first_batch = 0
    is_skipping = False
    _last_logs: dict[str, Any] | None = None

    def load_history(self, history: Mapping[str, list[Any]]) -> None:
        """Show callbacks the epochs before an interruption, which may be all that the fit has."""
        if history:
            self._last_logs = {name: values[-1] for name, values in history.items()}
            for each in self.callbacks:
                if isinstance(each, keras.callbacks.History):
                    each.history = {name: list(values) for name, values in history.items()}
                    self.model.history = each

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs or self._last_logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.is_skipping = batch < self.first_batch
        if not self.is_skipping:
            super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.is_skipping:
            super().on_train_batch_end(batch, logs)


class _LossMonitor:
    """Keeps one rank's record for the divergence check. Make it once the model has its first weights."""

    def __init__(self, model: Any) -> None:
        floating = [each for each in model.weights if keras.backend.is_float_dtype(each.dtype)]
        # A mask may hold infinities by design.
        self._weights = list(itertools.compress(floating, _finite(floating)))
        self._first: float | None = None
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._mean: float | None = None
        self._bad_step: int | None = None

    def observe(self, logs: Any, step: int) -> None:
        """Note the logs of ``step``. Keras reads each step's for its callbacks, so this adds no wait."""
        if (loss := _loss_in(logs)) is None:
            return
        self._mean = loss  # Keras logs the mean of the epoch so far.
        if self._first is None:
            self._first = loss
        if self._bad_step is None and not math.isfinite(loss):
            self._bad_step = step

    def record(self) -> LossRecord:
        return LossRecord(self._first, self._mean, self._bad_step, all(_finite(self._weights)))


def _loss_in(logs: Any) -> float | None:
    """A step's loss. A custom step may log none, or several under other names, such as ``d_loss``."""
    if not isinstance(logs, Mapping):
        return None
    names = ["loss"] if "loss" in logs else [name for name in logs if name.endswith("loss")]
    values = [logs[name] for name in names if not isinstance(logs[name], Mapping | str | None)]
    return sum(float(ops.convert_to_numpy(each).mean()) for each in values) if values else None


def _finite(weights: Sequence[Any]) -> list[bool]:
    flags = [ops.all(ops.isfinite(each)) for each in weights]
    return list(ops.convert_to_numpy(ops.stack(flags))) if flags else []


def _plain(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The logs as floats, and as lists for metrics that have a value for each class."""
    arrays = {name: as_array(value) for name, value in logs.items()}
    return {name: each.astype(float).tolist() for name, each in arrays.items() if each.dtype.kind in "biuf"}
