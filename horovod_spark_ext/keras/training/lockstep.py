"""Runs Keras's ``fit`` so that every rank takes the same steps and the same decisions."""

# MERGED Keeps one rank's record of its losses and weights, for the check that a fit has not diverged.

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from horovod_spark_ext.keras.archive import unpack_arrays
from horovod_spark_ext.keras.callbacks import UserCallbacks, check_monitors
from horovod_spark_ext.keras.optimizers import Accumulation
from horovod_spark_ext.keras.training.checkpoints import Checkpoints
from horovod_spark_ext.keras.training.replicas import Replicas, WeightedSteps
from horovod_spark_ext.keras.training.resume import RankState
from horovod_spark_ext.keras.training.steps import Batches, Engine, Steps
from horovod_spark_ext.keras.training.validation import Validation
from horovod_spark_ext.training.divergence import LossRecord
from horovod_spark_ext.training.fit_state import FitState, random_state, set_random_state
from horovod_spark_ext.training.job import Job


class LossWatch:
    """Make it once the model has the weights that training starts from."""

    def __init__(self, model: Any) -> None:
        floating = [each for each in model.weights if keras.backend.is_float_dtype(each.dtype)]
        # A mask may hold infinities by design.
        self._weights = [
            each for each, is_finite in zip(floating, _finite(floating), strict=True) if is_finite
        ]
        self._first: float | None = None
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._mean: float | None = None
        self._bad_step: int | None = None

    def observe(self, logs: Any, step: int) -> None:
        """Note the logs of ``step``. Keras reads each step's for its callbacks, so this adds no wait."""
        if (loss := loss_in(logs)) is None:
            return
        self._mean = loss  # Keras logs the mean of the epoch so far.
        if self._first is None:
            self._first = loss
        if self._bad_step is None and not math.isfinite(loss):
            self._bad_step = step

    def record(self) -> LossRecord:
        return LossRecord(self._first, self._mean, self._bad_step, all(_finite(self._weights)))


def loss_in(logs: Any) -> float | None:
    """A step's loss. A custom step may log none, or several under other names, such as ``d_loss``."""
    if not isinstance(logs, Mapping):
        return None
    names = ["loss"] if "loss" in logs else [name for name in logs if name.endswith("loss")]
    values = [logs[name] for name in names if not isinstance(logs[name], Mapping | str | None)]
    return sum(float(ops.convert_to_numpy(each).mean()) for each in values) if values else None


def _finite(weights: Sequence[Any]) -> list[bool]:
    flags = [ops.all(ops.isfinite(each)) for each in weights]
    return list(ops.convert_to_numpy(ops.stack(flags))) if flags else []


class Lockstep(keras.callbacks.Callback):  # type: ignore[misc]
    """The last of the fit's callbacks, and the model's train and test functions.

    Keras's iterators peek, prefetch and restart, which would lose rows and repeat others. So ``fit`` loops
    over one stand-in batch, and each step runs on the batch that is really next.
    """

    def __init__(
        self,
        job: Job,
        engine: Engine,
        replicas: Replicas,
        weighted: WeightedSteps,
        accumulation: Accumulation,
        fit_state: FitState,
        checkpoints: Checkpoints,
        callbacks: UserCallbacks,
        train: Batches,
        val: Batches | None,
    ) -> None:
        super().__init__()
        self._job, self._engine, self._replicas, self._fit_state = job, engine, replicas, fit_state
        self._weighted, self._accumulation = weighted, accumulation
        self._checkpoints, self._callbacks = checkpoints, callbacks
        self._train, self._val = train, val
        self._steps = self._seed = 0
        self._steps_of_fit = checkpoints.saved.steps_of_fit
        self._parts = checkpoints.saved.parts  # Until the epoch in which they were taken goes on.
        self._step_logs: Any = None
        self._is_seeded = self._is_validating = self._stop_agreed = self._stop_wished = False

    def fit(self, model: Any) -> None:
        first, reader_options = self._train.peek(), self._fit_state.reader_options
        self._train_steps = Steps(model, self._engine, "train", first)
        self._plain_test_function = Steps(model, self._engine, "test", first).stock
        self._validation: Validation | None = None
        if self._val is not None:
            self._validation = Validation(
                model, self._engine, self._replicas, self._val, averages_sums=self._job.averages_sums
            )
        self._watch = LossWatch(model)
        model.train_function, model.test_function = self._train_function, self._test_function
        self._own = RankState(model, self._engine, self._replicas)
        if self._checkpoints.saved.is_this_fit:
            self._checkpoints.progress.go_on(self._steps_of_fit, self._fit_state.step)
        self._all = _Callbacks(
            [_Opening(self._begin_epoch, self._after_step), *self._callbacks.on_this_rank, self],
            add_history=True,
            model=model,
            verbose=0,
            epochs=self._fit_state.last_epoch,
            steps=reader_options.train_steps,
        )
        self._all.recall(self._checkpoints.history)
        model.fit(
            self._engine.stand_ins(first),
            steps_per_epoch=reader_options.train_steps,
            validation_data=None if self._val is None else self._engine.stand_ins(first),
            validation_steps=reader_options.val_steps or None,
            initial_epoch=self._fit_state.epoch,
            epochs=self._fit_state.last_epoch,
            callbacks=self._all,
            shuffle=False,
            verbose=0,
        )

    def _train_function(self, _: Any) -> Any:
        if not self._is_seeded:
            # Not sooner, since Keras's iterator draws from torch's generator when a fit begins.
            self._own.seed(self._seed)
            self._take_up_parts()
            self._is_seeded = True
        if self._all.is_idling:
            return {}
        batch = self._train.draw()
        with self._checkpoints.freezing.stepping(), self._weighted.step(batch):
            self._step_logs = logs = self._train_steps(batch)
        self._steps += 1
        self._steps_of_fit += 1
        if self._is_last_step:
            self._finish_group()
        if self._callbacks.saves_at(self._steps_of_fit):
            self._replicas.average_statistics()
        if self._callbacks.watch_training or self._is_last_step:
            return self._replicas.reduce_metrics(logs)
        return logs

    def _test_function(self, data: Any) -> Any:
        validation = self._validation
        if validation is None or not self._is_validating:  # A callback is evaluating data of its own.
            return self._plain_test_function(data)
        validation.step()
        if validation.is_done:
            return validation.finish(self._replicas.reduce_metrics(validation.logs))
        if self._callbacks.watch_validation:
            return self._replicas.reduce_metrics(validation.logs)
        return validation.logs or {}

    @property
    def _is_last_epoch(self) -> bool:
        return self._stop_agreed or self._fit_state.epoch + 1 == self._fit_state.last_epoch

    @property
    def _is_last_step(self) -> bool:
        return self._stop_agreed or self._steps == self._fit_state.epoch_steps

    def _begin_epoch(self) -> None:
        self._seed = self._fit_state.begin_epoch()
        self._steps = self._all.first_batch = self._fit_state.step
        self._is_seeded = False
        self._watch.begin_epoch()

    def _after_step(self) -> None:
        """It comes before the user's callbacks, so that none saves a diverged model over a good one."""
        self._watch.observe(self._step_logs, self._steps)
        if self._callbacks.saves_at(self._steps_of_fit):
            self._check_training()

    def _check_training(self) -> None:
        reader_options, steps, collectives = (
            self._fit_state.reader_options,
            self._train.feed.drawn,
            self._engine.collectives,
        )
        is_whole_fit = self._is_last_step and self._is_last_epoch and steps == self._steps_of_fit
        is_whole_pass = (
            steps * reader_options.batch_size * reader_options.size >= reader_options.train.num_rows
        )
        self._train.check_weights(collectives, has_seen_all=is_whole_fit or is_whole_pass)
        self._fit_state.check_divergence(collectives.allgather_object(self._watch.record()), self._steps)

    def _finish_group(self) -> None:
        # The optimizer's own gradient_accumulation_steps runs on from epoch to epoch, as in Keras's fit.
        if self._job.backward_passes_per_step > 1 or self._is_last_epoch:
            self._accumulation.finish_group()

    def _take_up_parts(self) -> None:
        parts, self._parts = self._parts, []
        if len(parts) == self._replicas.size:
            self._own.take_up(unpack_arrays(parts[self._replicas.rank]))
        elif parts:
            self._own.take_over([unpack_arrays(each) for each in parts])

    def _write_checkpoint(self, parts: Sequence[bytes] = ()) -> None:
        state = random_state()  # A layer's get_config may draw, and only rank 0 would call it.
        self._checkpoints.write(self._fit_state, self._steps_of_fit, parts)
        set_random_state(state)

    def _agree_on_stop(self) -> None:
        self._stop_agreed = self._replicas.any(self._stop_wished or bool(self.model.stop_training))
        self.model.stop_training = self._stop_agreed

    def on_train_begin(self, logs: Any = None) -> None:
        self._checkpoints.undo_repeated_hooks(for_good=not self._parts)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._parts:
            self._checkpoints.undo_repeated_hooks(for_good=True)
        self._agree_on_stop()
        if self._steps:  # Keras would stop after a step in which it only idled.
            self._stop_wished, self.model.stop_training = self._stop_agreed, False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._callbacks.watch_training or self._is_last_step:
            self._agree_on_stop()
        else:
            # No callback runs between steps, so ranks do not talk. A wish to stop waits for the epoch's end.
            self._stop_wished |= bool(self.model.stop_training)
            self.model.stop_training = False
        self._fit_state.report_step(self._steps, self._fit_state.epoch_steps, partial(loss_in, logs))
        if self._is_last_step:
            self._finish_group()
            self._replicas.average_statistics()
            self._check_training()
            # The last epoch of a finite loader may be short, and this is the only way to end it.
            self.model.stop_training |= self._steps < self._fit_state.reader_options.train_steps
            return
        if self._callbacks.watch_training:
            self._replicas.resume_metrics()
        if self._fit_state.is_checkpoint_due(self._steps):
            self._check_training()
            self._fit_state.advance_to(self._steps)
            self._write_checkpoint(self._own.gather())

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
        elif self._callbacks.watch_validation:
            self._replicas.resume_metrics()

    def _agree_on_validation(self) -> None:
        watched = self._callbacks.watch_validation
        self.model.stop_evaluating = watched and self._replicas.any(bool(self.model.stop_evaluating))

    def on_test_end(self, logs: Any = None) -> None:
        self._is_validating = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_wished |= self._stop_agreed
        self._agree_on_stop()
        values = _plain(logs or {})
        scalars = {name: value for name, value in values.items() if isinstance(value, float)}
        self._fit_state.end_epoch(self._steps, scalars, stop=self._stop_agreed)
        self._checkpoints.record(values)
        self._write_checkpoint()
        check_monitors(self._callbacks.all, values, validates=self._val is not None)


class _Opening(keras.callbacks.Callback):  # type: ignore[misc]
    """The first of the fit's callbacks."""

    def __init__(self, begin_epoch: Callable[[], None], after_step: Callable[[], None]) -> None:
        super().__init__()
        self._begin_epoch, self._after_step = begin_epoch, after_step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_step()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._begin_epoch()


class _Callbacks(keras.callbacks.CallbackList):  # type: ignore[misc]
    """Keras's ``fit`` cannot begin inside an epoch, so it idles through the steps that are done, unseen."""

    first_batch = 0
    is_idling = False
    _last_logs: dict[str, Any] | None = None

    def recall(self, history: Mapping[str, list[Any]]) -> None:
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
        self.is_idling = batch < self.first_batch
        if not self.is_idling:
            super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.is_idling:
            super().on_train_batch_end(batch, logs)


def _plain(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Floats, and lists for metrics with a value for each class."""
    arrays = {
        name: keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
        for name, value in logs.items()
    }
    return {name: each.astype(float).tolist() for name, each in arrays.items() if each.dtype.kind in "biuf"}
