"""What each worker runs: an evaluation, or Keras's own ``fit`` with the same steps on every rank."""

from __future__ import annotations

import importlib
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.callbacks import LambdaCallback

from horovod_spark_ext.keras import archive, configs, internals
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.callbacks import UserCallbacks, check_monitors, plain_logs, start_schedules
from horovod_spark_ext.keras.datamodule import Datasets, PetastormDataModule
from horovod_spark_ext.keras.inputs import Layout
from horovod_spark_ext.keras.optimizers import Accumulation
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.scorer import Settings
from horovod_spark_ext.keras.training.checkpoints import Checkpoints, SavedFiles
from horovod_spark_ext.keras.training.pieces import train_steps
from horovod_spark_ext.keras.training.replicas import Replicas, flattened
from horovod_spark_ext.keras.training.steps import Batches, TrainingBatches
from horovod_spark_ext.keras.training.validation import Validation
from horovod_spark_ext.runs.signature import record_built
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.fit_state import FitState, LossRecord, process_settings
from horovod_spark_ext.training.job import Job, Outcome


def engine_module(backend: str) -> str:
    """The module with a back end's ``open_engine``. A worker imports only that one, and so one library."""
    return f"{__package__}.{backend}_engine"


@dataclass(frozen=True)
class _Worker:
    """The set-up that training and evaluation share.

    The user's objects stay pickled until the device is chosen, since TensorFlow must not run an op before.
    """

    settings: Settings
    recipe: bytes = field(repr=False)

    def _start(self, job: Job, opened: ExitStack) -> tuple[Recipe, Callable[[Any], Replicas]]:
        context = worker_context.current()
        opened.enter_context(self.settings.applied())
        opened.enter_context(process_settings(job, context))
        engine = importlib.import_module(engine_module(self.settings.backend))
        replicate = opened.enter_context(engine.open_engine(job, context))
        recipe: Recipe = pickling.load_payload(self.recipe)
        if not context.in_driver:
            configs.register(recipe.archive.objects)
        opened.enter_context(recipe.archive.scope())
        return recipe, replicate

    def _batches(
        self, job: Job, fit_state: FitState, replicas: Replicas, opened: ExitStack, prefetch: int = 0
    ) -> list[Any]:
        """Open the training ``Batches`` and the validation ones, which may be None."""
        datasets = Datasets(Layout(replicas.model, job))
        # tf.data costs a step about a millisecond, and the loader prefetches without it.
        make_dataset = datasets if job.data_module is not None or prefetch else None
        extra = {"make_dataset": make_dataset, "tensorflow_dataset_prefetch_buffer_size": prefetch}
        train, val = opened.enter_context(
            open_feeds(job, fit_state.reader_options, PetastormDataModule, **extra)
        )
        batches = (
            TrainingBatches(train, datasets, job, replicas.collectives),
            None if val is None else Batches(val, datasets, job),
        )
        # A share that is cut into pieces may not fit on the GPU, and an empty one has no layout.
        is_plain = batches[0].shares.has_one_pass and job.reader_options.step_rows >= replicas.size
        if replicas.is_on_gpu and make_dataset is None and is_plain:
            batches[0].send_ahead(replicas)
        return [each and opened.enter_context(closing(each)) for each in batches]


class Evaluator(_Worker):
    def __call__(self, job: Job) -> Outcome:
        with ExitStack() as opened:
            recipe, replicate = self._start(job, opened)
            replicas = replicate(model := recipe.compiled())
            if self.settings.backend == "torch":
                model.eval()  # For torch's own layers.
            _, val = self._batches(job, FitState(job, replicas.collectives), replicas, opened)
            val.require_weights()
            validation = Validation(replicas, val, averages_sums=job.averages_sums)
            return Outcome(None, plain_logs(flattened(validation.finish(validation.run()))))


@dataclass(frozen=True)
class Trainer(_Worker):
    """Its outcome's ``trained`` is the network's ``Archive``, and the ``SavedFiles`` to ``fetch``."""

    callbacks: bytes = field(repr=False)  # What `split_callbacks` returned.
    prefetch: int
    saved_files: Mapping[int, SavedFiles]
    signature: Mapping[str, str] | None = None  # Of a network from `model_fn`, which the run's record lacks.

    def __call__(self, job: Job) -> Outcome | None:
        with ExitStack() as opened:
            recipe, replicate = self._start(job, opened)
            if self.signature is not None and worker_context.current().rank == 0:
                record_built(job.run, self.signature)
            _seed_global_generator(job.run.seed, opened)
            return self._train(job, recipe, replicate(recipe.compiled()), opened)

    def _train(self, job: Job, recipe: Recipe, replicas: Replicas, opened: ExitStack) -> Outcome | None:
        model, checkpoints = replicas.model, Checkpoints(job, replicas)
        # Callbacks refer to layers by their index, which building the model may shift.
        others, selector = archive.loads(self.callbacks, model)
        # Even with no epoch to train, a data module must give the batch that builds the model.
        feeding = replace(job, epochs=job.epochs or 1)
        train, val = self._batches(feeding, checkpoints.fit_state, replicas, opened, self.prefetch)
        train.require_weights()
        first = train.peek()
        if not model.built:
            model(first[0])
        recipe.build_optimizer(model)
        if not job.epochs:
            return Outcome((Archive.of(model, recipe.archive.objects, check=False), []), {})

        start_schedules(others, model, job.lr_scale, job.batches_per_step)
        callbacks = UserCallbacks(others, selector, replicas)
        checkpoints.load_weights(callbacks, first)
        if replicas.rank == 0:
            checkpoints.follow_files(self.saved_files, opened.enter_context(job.run.local_folder())[0])
        _Lockstep(job, replicas, checkpoints, callbacks, train, val).fit()
        if replicas.rank != 0:
            return None
        trained = checkpoints.result(recipe.archive.objects), list(self.saved_files.values())
        fit_state = checkpoints.fit_state
        return Outcome(trained, checkpoints.history, fit_state.epoch_metrics, fit_state.best)


def _seed_global_generator(seed: int, undo: ExitStack) -> None:
    """Seed ``keras.random`` until ``undo`` closes, since the process may be the driver."""
    python = random.getstate()  # Keras makes the generator at its first use, with a draw from this.
    state = internals.global_seed_state()
    random.setstate(python)
    undo.callback(configs.snapshot([state]))
    state.assign(np.array([seed % 2**30, 0], state.dtype))


class _Lockstep(keras.callbacks.Callback):  # type: ignore[misc]
    """The last of the fit's callbacks, and the model's train and test functions.

    Keras's iterators peek, prefetch and restart, which would lose rows and repeat others. So ``fit`` loops
    over a placeholder, and each step runs on the batch that is really next.
    """

    def __init__(
        self,
        job: Job,
        replicas: Replicas,
        checkpoints: Checkpoints,
        callbacks: UserCallbacks,
        train: TrainingBatches,
        val: Batches | None,
    ) -> None:
        super().__init__()
        self._replicas, self._fit_state = replicas, checkpoints.fit_state
        self._checkpoints, self._callbacks, self._train = checkpoints, callbacks, train
        self._accumulation = Accumulation(replicas.model, checkpoints.rates, job.backward_passes_per_step)
        self._train_steps = train_steps(job, replicas, train)
        self._update_steps = job.steps_weighted_together
        self._validation: Any = Validation(replicas, val, averages_sums=job.averages_sums) if val else None
        self._monitor = _LossMonitor(replicas.model)
        self._steps = 0
        self._seed: int | None = None  # The epoch's, until its first step has used it.
        self._step_logs: Any = None
        self._skipped_logs: dict[str, Any] = {}
        self._stop_agreed = self._stop_requested = False

    def fit(self) -> None:
        model, options, first = self._replicas.model, self._fit_state.reader_options, self._train.peek()
        model.train_function = self._train_function
        if self._checkpoints.this_fit:
            self._callbacks.resume_writers(self._checkpoints.steps_of_fit, self._fit_state.step)
        before_users = LambdaCallback(
            on_epoch_begin=self._begin_epoch,
            on_train_batch_end=self._after_step,
            on_train_end=lambda logs: self._checkpoints.best_weights.restore(),
        )
        self._callback_list = _CallbackList(
            [before_users, *self._callbacks.on_this_rank, self],
            self._checkpoints.history,
            model=model,
            verbose=0,
            epochs=self._fit_state.last_epoch,
            steps=options.train_steps,
        )
        model.fit(
            self._replicas.placeholders(first),
            steps_per_epoch=options.train_steps,
            validation_data=self._validation and self._replicas.placeholders(first),
            validation_steps=options.val_steps or None,
            initial_epoch=self._fit_state.epoch,
            epochs=self._fit_state.last_epoch,
            callbacks=self._callback_list,
            shuffle=False,
            verbose=0,
        )

    def _train_function(self, _: Any) -> Any:
        if self._seed is not None:
            # Not sooner, since Keras's iterator draws from torch's generator when a fit begins.
            self._replicas.seed(self._seed)
            self._checkpoints.load_rank_state()
            self._seed, self._skipped_logs = None, {}
            if self._steps == self._fit_state.epoch_steps:  # Only the validation is left.
                self._replicas.reduce_metrics(None)
                self._skipped_logs = self._checkpoints.this_fit.get("step_logs") or {}
        if self._callback_list.is_skipping:
            return self._skipped_logs
        place = self._steps % self._update_steps
        steps = min(self._update_steps, self._fit_state.epoch_steps - (self._steps - place))
        share = self._train.draw_share(is_kept=steps > 1 and not place)
        with self._callbacks.stepping():
            logs = self._train_steps.train(share, self._train.upcoming(steps - 1), place, steps)
        # A step that has no rows leaves the metrics as they were.
        self._step_logs = logs = logs if share.piece_count else self._step_logs
        self._steps += 1
        self._checkpoints.steps_of_fit += 1
        if self._is_last_step:
            self._accumulation.end_epoch(is_last=self._is_last_epoch)
        if self._callbacks.saves_at(self._checkpoints.steps_of_fit):
            self._replicas.average_statistics()
        if logs is None and not share.piece_count:
            return {}
        if self._callbacks.has_train_batch_hooks or self._is_last_step:
            return self._replicas.reduce_metrics(logs)
        return logs

    def _test_function(self, _: Any) -> Any:
        validation = self._validation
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
        self._monitor.begin_epoch()

    def _after_step(self, batch: int, logs: Any = None) -> None:
        """Check the loss before the user's callbacks run, so that none saves a diverged model."""
        self._monitor.observe(self._step_logs, self._steps)
        if self._callbacks.saves_at(self._checkpoints.steps_of_fit):
            self._check_training()

    def _check_training(self) -> None:
        options, steps = self._fit_state.reader_options, self._train.feed.drawn
        is_whole_fit = self._is_last_step and self._is_last_epoch and steps == self._checkpoints.steps_of_fit
        is_whole_pass = steps * options.step_rows >= options.train.num_rows
        self._train.check_weights(self._replicas.collectives, has_seen_all=is_whole_fit or is_whole_pass)
        records = self._replicas.collectives.allgather_object(self._monitor.record())
        self._fit_state.check_divergence(records, self._steps)

    def _agree_on_stop(self) -> None:
        self._stop_agreed = self._replicas.any(self._stop_requested or bool(self.model.stop_training))
        self.model.stop_training = self._stop_agreed

    def on_train_begin(self, logs: Any = None) -> None:
        self._checkpoints.undo_repeated_hooks()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._checkpoints.rank_states:
            self._checkpoints.undo_repeated_hooks()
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
            self._accumulation.end_epoch(is_last=self._is_last_epoch)
            self._replicas.average_statistics()
            self._check_training()
            # The last epoch of a finite loader may be short, and this is the only way to end it.
            self.model.stop_training |= self._steps < self._fit_state.reader_options.train_steps
            if self._validation and not self._stop_agreed:
                self._save_before_validation(logs)
            return
        if self._callbacks.has_train_batch_hooks:
            self._replicas.restore_local_metrics()
        if self._fit_state.is_checkpoint_due(self._steps):
            self._check_training()
            self._fit_state.advance_to(self._steps)
            self._checkpoints.write(ends_epoch=False)

    def _save_before_validation(self, logs: Any) -> None:
        if self._fit_state.is_due_before_validation(self._steps):
            self._replicas.restore_local_metrics()
            self._fit_state.advance_to(self._steps)
            self._checkpoints.write(ends_epoch=False, step_logs=plain_logs(flattened(logs or {})))
            self._replicas.reduce_metrics(self._step_logs)

    def on_test_begin(self, logs: Any = None) -> None:
        # Outside the fit's validation the model keeps Keras's function, for callbacks that call `evaluate`.
        self._keras_test_function, self.model.test_function = self.model.test_function, self._test_function
        self._checkpoints.best_weights.begin_validation()
        self._validation.begin()
        self._agree_on_validation()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._validation.is_done:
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
        self.model.test_function = self._keras_test_function

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_requested |= self._stop_agreed
        self._agree_on_stop()
        values = plain_logs(logs or {})
        scalars = {name: value for name, value in values.items() if isinstance(value, float)}
        self._fit_state.end_epoch(self._steps, scalars, stop=self._stop_agreed)
        self.model.stop_training |= self._fit_state.stopped
        self._checkpoints.best_weights.end_epoch()
        self._checkpoints.add_logs(values)
        self._checkpoints.write(ends_epoch=True)
        check_monitors(self._callbacks.all, values, validates=self._validation is not None)


class _CallbackList(keras.callbacks.CallbackList):  # type: ignore[misc]
    """Hides from callbacks the steps that a resumed fit skips, since Keras cannot begin inside an epoch."""

    first_batch = 0
    is_skipping = False

    def __init__(self, callbacks: list[Any], history: Mapping[str, list[Any]], **params: Any) -> None:
        """Callbacks see the ``history`` from before an interruption, which may be all that the fit has."""
        super().__init__(callbacks, add_history=True, **params)
        self._last_logs = {name: values[-1] for name, values in history.items()}
        for each in self.callbacks:
            if history and isinstance(each, keras.callbacks.History):
                each.history = {name: list(values) for name, values in history.items()}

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
