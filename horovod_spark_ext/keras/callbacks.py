"""Horovod's callbacks for Keras 3, and how a fit checks, sets up and resumes the callbacks it is given."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import freeze, is_users, layers_in
from horovod_spark_ext.keras.inputs import as_array
from horovod_spark_ext.keras.optimizers import inner_optimizers, scale_velocity
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.training.early_stopping import mode_of
from horovod_spark_ext.training.feed import has_state_dict

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """As an estimator's ``checkpoint_callback``, makes ``fit`` return the epoch with the best ``monitor``.

    Args:
        monitor: The name in the logs to compare.
        verbose: With 1, print a line at each comparison.
        save_weights_only: Save only the weights, without the model's config.
        mode: ``"min"`` or ``"max"``, or ``"auto"`` to go by the metric.
        save_freq: ``"epoch"``, or the number of batches between comparisons.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "best.weights.h5" if save_weights_only else "best.keras",
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath: str | None = None


class _AcrossWorkers(keras.callbacks.Callback):  # type: ignore[misc]
    replicas: Any = None  # An estimator sets it. In a plain `model.fit` there is no other worker.


class BroadcastGlobalVariablesCallback(_AcrossWorkers):
    """Gives every worker one worker's weights when training begins.

    Workers start alike without it, so it is needed only after a callback that changes one worker's weights.

    Args:
        root_rank: The rank whose weights all get. The fit raises ``ValueError`` if there is no such rank.
        device: Accepted for Horovod's sake. The weights travel through the CPU.
    """

    def __init__(self, root_rank: int = 0, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank

    def on_train_begin(self, logs: Any = None) -> None:
        if self.replicas is not None:
            if not 0 <= self.root_rank < self.replicas.size:
                raise ValueError(
                    f"root_rank is {self.root_rank}, but there are {self.replicas.size} workers."
                )
            self.replicas.broadcast_weights(self.root_rank)


class MetricAverageCallback(_AcrossWorkers):
    """Averages an epoch's logs over the workers, which only values that a callback added need.

    Args:
        device: Accepted for Horovod's sake. The values travel through the CPU.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.replicas is not None and logs is not None:
            every = self.replicas.collectives.allgather_object(plain_logs(logs))
            for name in set(logs).intersection(*every):
                logs[name] = np.mean([each[name] for each in every], axis=0).tolist()


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Sets the learning rate to ``initial_lr * multiplier(epoch)``.

    Args:
        initial_lr: An estimator uses the optimizer's rate, scaled as the fit's is, and refuses another.
        multiplier: A function of the epoch, or a number that stands for ``multiplier ** epoch``.
        start_epoch: The first epoch in which the rate is set, counted from 0.
        end_epoch: The first epoch in which it no longer is. With None there is no end.
        staircase: Change the rate once an epoch. Otherwise at each step, with a fractional epoch.
        momentum_correction: Scale the velocity of SGD and RMSprop along with the rate.
        steps_per_epoch: By default the fit's. Without ``staircase``, having neither is a ``ValueError``.
    """

    def __init__(
        self,
        initial_lr: float | None,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = initial_lr
        self.multiplier = multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        if self.initial_lr is None:
            self.initial_lr = float(self.model.optimizer.learning_rate)
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self.steps_per_epoch:
            raise ValueError(f"{type(self).__name__} needs steps_per_epoch, since the fit does not know it.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch):
            return
        epoch = self._epoch + batch / (self.steps_per_epoch or 1) if batch else self._epoch
        factor = self.multiplier(epoch) if callable(self.multiplier) else self.multiplier**epoch
        rate = float((self.initial_lr or 0.0) * factor)
        for optimizer in inner_optimizers(self.model.optimizer):
            if self.momentum_correction and (before := float(optimizer.learning_rate)):
                scale_velocity(optimizer, rate / before)
            optimizer.learning_rate = rate

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate step by step from one worker's share of ``initial_lr`` to all of it.

    Args:
        initial_lr, momentum_correction, steps_per_epoch: As in ``LearningRateScheduleCallback``.
        warmup_epochs: The epochs until the full rate.
        verbose: With 1, print a line when the warm-up ends.
    """

    batches_per_step: int | None = None  # A step's rows as a multiple of batch_size. An estimator sets it.

    def __init__(
        self,
        initial_lr: float | None = None,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            initial_lr, self._share, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.warmup_epochs = warmup_epochs
        self.verbose = verbose

    def _share(self, epoch: float) -> float:
        # Counting the step under way makes the warm-up's last step the first at the full rate.
        progress = min(1.0, (epoch + 1 / (self.steps_per_epoch or 1)) / self.warmup_epochs)
        return progress + (1 - progress) / (self.batches_per_step or worker_context.size())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.warmup_epochs and worker_context.rank() == 0:
            print(f"Warm-up is over, at a learning rate of {float(self.model.optimizer.learning_rate):g}.")


_Callback, _Checkpoint = keras.callbacks.Callback, keras.callbacks.ModelCheckpoint
_WRITERS = (
    _Checkpoint,
    keras.callbacks.CSVLogger,
    keras.callbacks.OrbaxCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_MONITORS = (keras.callbacks.EarlyStopping, _Checkpoint, keras.callbacks.ReduceLROnPlateau)
_STATEFUL = (*_MONITORS, keras.callbacks.SwapEMAWeights)
# Those callbacks reset these attributes in on_train_begin.
_STATE = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch", internals.EMA_SWAP_FLAG)
_RATE_SETTERS = (
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    LearningRateScheduleCallback,
)
_TRAINING_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_VALIDATION_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
_CHECKPOINT_ARGUMENTS = ("monitor", "verbose", "save_weights_only", "mode", "save_freq")


def plain_logs(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The logs' numbers as floats, and as lists for metrics that have a value for each class."""
    arrays = {name: as_array(value) for name, value in logs.items()}
    return {name: each.astype(float).tolist() for name, each in arrays.items() if each.dtype.kind in "biuf"}


def split_callbacks(callbacks: Sequence[Any], checkpoint_callback: Any) -> tuple[list[Any], Any]:
    """Check the callbacks. Returns the ordinary ones, and the one that selects the fit's model or None."""
    pathless = [each for each in callbacks if getattr(each, "filepath", "") is None]
    selecting = [*pathless, *([] if checkpoint_callback is None else [checkpoint_callback])]
    if len({id(each) for each in selecting}) > 1:
        raise ValueError(
            "Only one callback can choose the model that fit returns, but there are several among "
            "checkpoint_callback and the BestModelCheckpoints in callbacks. Keep one."
        )
    others = [each for each in callbacks if not any(each is selector for selector in selecting)]
    for each in others:
        if not isinstance(each, _Callback):
            raise ValueError(f"Each entry of callbacks must be a keras.callbacks.Callback, but got {each!r}.")
        if isinstance(each, keras.callbacks.BackupAndRestore):
            raise ValueError(
                "BackupAndRestore would restore each worker from its own disk, to different epochs. Leave it "
                "out: a fit with the same run_id goes on from the run's checkpoint."
            )
    return others, _as_checkpoint(selecting[0]) if selecting else None


def _as_checkpoint(callback: Any) -> Any:
    if isinstance(callback, _Checkpoint) or (
        isinstance(callback, _Callback) and hasattr(callback, "filepath")
    ):
        return callback
    # Horovod's own class is built on Keras 2.
    if getattr(callback, "save_best_only", False) and hasattr(callback, "monitor"):
        arguments = {
            name: getattr(callback, name) for name in _CHECKPOINT_ARGUMENTS if hasattr(callback, name)
        }
        direction = getattr(getattr(callback, "monitor_op", None), "__name__", None)
        arguments.setdefault("mode", {"less": "min", "greater": "max"}.get(direction or "", "auto"))
        return BestModelCheckpoint(**arguments)
    raise ValueError(
        f"checkpoint_callback must be a BestModelCheckpoint or a ModelCheckpoint, but got {callback!r}."
    )


def start_schedules(callbacks: Sequence[Any], model: Any, lr_scale: int, batches: int) -> None:
    """Give our learning-rate callbacks the optimizer's first rate, scaled. A step has ``batches`` batches."""
    for each in callbacks:
        if isinstance(each, LearningRateScheduleCallback):
            each.initial_lr = _first_rate(each, model) * lr_scale
        if isinstance(each, LearningRateWarmupCallback):
            each.batches_per_step = batches


def check_schedules(callbacks: Sequence[Any], model: Any, factors: Collection[int]) -> None:
    """Refuse an ``initial_lr`` that is not the optimizer's rate times one of ``factors``."""
    for each in callbacks:
        if isinstance(each, LearningRateScheduleCallback):
            rate, given = _first_rate(each, model), each.initial_lr
            if given and not any(math.isclose(given, rate * factor, rel_tol=1e-6) for factor in factors):
                raise ValueError(
                    f"initial_lr={given:g} would have no effect: {type(each).__name__} starts from the "
                    f"optimizer's rate, {rate:g}, scaled as the fit's is. Pass initial_lr=None, and give the "
                    "optimizer the rate that you want."
                )


def check_rate_is_used(callbacks: Sequence[Any], rate: float) -> None:
    """Refuse a ``LearningRateScheduler`` that would replace ``learning_rate`` before the first step."""
    for each in callbacks:
        if isinstance(each, keras.callbacks.LearningRateScheduler):
            try:
                is_used = each.schedule(0, rate) != each.schedule(0, rate / 2)
            except TypeError:  # Keras then calls it with the epoch alone.
                is_used = False
            if not is_used:
                raise ValueError(
                    "learning_rate would have no effect, since the LearningRateScheduler sets the first "
                    "epoch's rate without regard to it. Compute that from the schedule's second argument, or "
                    "leave learning_rate out."
                )


def check_best_epoch(callbacks: Sequence[Any], selector: Any, model: Any) -> None:
    """Refuse whatever else would decide the weights that a fit with ``monitor`` or ``patience`` returns."""
    for each in (*filter(None, [selector]), *callbacks):
        if each is selector or getattr(each, "restore_best_weights", False):
            remedy = "Leave the callback out" if each is selector else "Leave restore_best_weights out"
            raise ValueError(
                f"{type(each).__name__} chooses the weights that fit returns, and so do monitor and "
                f"patience. {remedy}, or those."
            )
    is_swapped = any(isinstance(each, keras.callbacks.SwapEMAWeights) for each in callbacks)
    for optimizer in () if is_swapped else inner_optimizers(getattr(model, "optimizer", None)):
        if optimizer.use_ema and not optimizer.ema_overwrite_frequency:
            raise ValueError(
                "The optimizer's use_ema would have no effect, since fit returns the weights that the best "
                "epoch was judged with. Add the callback SwapEMAWeights, so that those are the averages."
            )


def may_add_logs(callbacks: Sequence[Any]) -> bool:
    """Whether a callback is the user's own, which may add any name to an epoch's logs."""
    return any(map(_is_users, callbacks))


def _first_rate(callback: Any, model: Any) -> float:
    rate = getattr(model.optimizer, "learning_rate", None)
    if not isinstance(rate, keras.Variable):
        raise ValueError(
            f"{type(callback).__name__} sets the learning rate, so the optimizer must have a single number "
            "as its rate, not a schedule. Drop one of the two."
        )
    return float(rate)


def check_monitors(callbacks: Sequence[Any], logs: Collection[str] | None, *, validates: bool) -> None:
    """Refuse a callback that would wait in vain for its ``monitor``, of which Keras only warns.

    ``logs`` has an epoch's names, or is None before the first. A user's callback may add any name later.
    """
    for each in () if may_add_logs(callbacks) else callbacks:
        is_monitor = isinstance(each, keras.callbacks.EarlyStopping | keras.callbacks.ReduceLROnPlateau)
        if not (is_monitor or getattr(each, "save_best_only", False)):
            continue
        if each.monitor.startswith("val_") and not validates:
            reason = "there is no validation data. Set validation, or monitor 'loss'"
        elif each.monitor.startswith("val_") and getattr(each, "save_freq", "epoch") != "epoch":
            reason = "only the end of an epoch has that. Leave save_freq out, or monitor 'loss'"
        elif logs is not None and each.monitor not in logs:
            reason = f"an epoch's logs are {sorted(logs)}. Monitor one of those"
        else:
            continue
        raise ValueError(f"{type(each).__name__} monitors {each.monitor!r}, but {reason}.")


def modes_of(callbacks: Sequence[Any], model: Any) -> list[tuple[Any, str]]:
    """Pair each callback whose ``mode`` is "auto" with "min" or "max".

    Keras 3 knows this only for its own metrics, and fails on any other after an epoch. Keras 2 went by the
    name, and minimized whatever did not look like an accuracy. That is kept where the name bears it out.

    Raises:
        ValueError: If neither the metric nor its name tells, or if Keras 2 took the wrong direction.
    """
    kinds = (*_MONITORS, keras.callbacks.OrbaxCheckpoint)
    undecided = [
        each for each in callbacks if isinstance(each, kinds) and each.mode == "auto" and not each.monitor_op
    ]
    known = internals.metric_modes(model) if undecided else {}
    return [(each, known.get(each.monitor.removeprefix("val_")) or _mode_by_name(each)) for each in undecided]


def _mode_by_name(callback: Any) -> str:
    name = callback.monitor
    if isinstance(callback, keras.callbacks.EarlyStopping):
        mode = "max" if name.endswith(("acc", "accuracy", "auc")) else "min"
    else:
        mode = "max" if "acc" in name else "min"
    # A checkpoint callback that saves every epoch compares nothing.
    if mode == mode_of(name) or not getattr(callback, "save_best_only", True):
        return mode
    raise ValueError(
        f"{type(callback).__name__} monitors {name!r}, and Keras cannot tell whether that should fall or "
        "rise. Check the name, and give the callback mode='min' or mode='max'."
    )


def _is_users(callback: Any) -> bool:
    is_ours = type(callback).__module__.startswith("horovod_spark_ext.")
    return isinstance(callback, keras.callbacks.LambdaCallback) or (is_users(type(callback)) and not is_ours)


class UserCallbacks:
    """The user's callbacks on a worker, and what they build up: best scores, patience and frozen layers.

    All ranks have the same ``has_*_hooks`` and ``saves_at``, since those decide when ranks communicate.
    """

    def __init__(self, others: Sequence[Any], selector: Any, replicas: Any) -> None:
        callbacks = [*others, *filter(None, [selector])]
        self.may_set_rates = any(isinstance(each, _RATE_SETTERS) or _is_users(each) for each in others)
        for each in callbacks:
            if isinstance(each, _AcrossWorkers):
                each.replicas = replicas
        self.all, self._model = callbacks, replicas.model
        self.on_this_rank = [each for each in callbacks if not (replicas.rank and isinstance(each, _WRITERS))]
        self.has_train_batch_hooks = any(_has_hook(each, _TRAINING_HOOKS) for each in callbacks)
        self.has_test_batch_hooks = any(_has_hook(each, _VALIDATION_HOOKS) for each in callbacks)
        periods = [each.save_freq for each in callbacks if isinstance(each, _Checkpoint)]
        self._save_periods = [period for period in periods if isinstance(period, int)]
        self.by_key: dict[str, Any] = {}  # A later fit finds a callback by its key, even if others are added.
        for each in self.on_this_rank:
            if isinstance(each, _STATEFUL) or has_state_dict(each) or hasattr(each, "filepath"):
                key = type(each).__name__
                key += f" {each.monitor} {each.mode}" if isinstance(each, _MONITORS) else ""
                while key in self.by_key:
                    key += "+"
                self.by_key[key] = each
        for each, mode in modes_of(callbacks, replicas.model):  # The keys have the mode that the user gave.
            each.mode = mode
        self._at_first_step: list[bool] | None = None  # Which layers were trainable then.
        self._has_stepped = False

    def saves_at(self, step: int) -> bool:
        """Whether a ``ModelCheckpoint`` saves after this step of the fit, counted from 1."""
        return any(step % period == 0 for period in self._save_periods)

    def state_dict(self) -> dict[str, Any]:
        """The state, which JSON can hold except for the arrays in "best_weights"."""
        return {
            "callbacks": {key: _state_of(each) for key, each in self.by_key.items()},
            "freezing": {"now": self._trainable_layers(), "at_first_step": self._at_first_step},
            "best_weights": {
                f"{key} {index}": weights
                for key, each in self.by_key.items()
                if getattr(each, "restore_best_weights", False)
                for index, weights in enumerate(each.best_weights or ())
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the parts of a ``state_dict`` that ``state`` has."""
        best = state.get("best_weights", {})
        for key, callback in self.by_key.items():
            for name, value in state.get("callbacks", {}).get(key, {}).items():
                if name != "state_dict":
                    setattr(callback, name, value)
                elif has_state_dict(callback):
                    callback.load_state_dict(value)
            if getattr(callback, "restore_best_weights", False) and f"{key} 0" in best:
                callback.best_weights = [best[f"{key} {index}"] for index in range(len(self._model.weights))]
        if freezing := state.get("freezing"):
            freeze(self._model, freezing["now"])
            self._at_first_step = freezing["at_first_step"]

    def resume_writers(self, steps_of_fit: int, step: int) -> None:
        """Make the callbacks that write files continue an interrupted fit, ``step`` steps into an epoch."""
        for each in self.on_this_rank:
            if isinstance(each, keras.callbacks.CSVLogger):
                each.append = True
            if isinstance(each, _Checkpoint) and isinstance(each.save_freq, int):
                internals.set_batch_count(each, steps_of_fit, step)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a training step. Its graph is traced with the layers frozen as at the fit's first step."""
        if self._has_stepped:
            yield
            return
        self._has_stepped, now = True, self._trainable_layers()
        self._at_first_step = self._at_first_step or now
        if keras.config.backend() == "tensorflow" and not self._model.run_eagerly:
            freeze(self._model, self._at_first_step)
        yield
        freeze(self._model, now)

    def _trainable_layers(self) -> list[bool]:
        return [bool(each.trainable) for each in layers_in(self._model)]


def _state_of(callback: Any) -> dict[str, Any]:
    values = {name: getattr(callback, name, None) for name in _STATE if isinstance(callback, _STATEFUL)}
    state = {name: np.asarray(value).item() for name, value in values.items() if value is not None}
    if has_state_dict(callback):

        def as_plain(value: Any) -> Any:
            if isinstance(value, np.ndarray | np.generic):
                return value.tolist()
            raise ValueError(
                f"{type(callback).__name__}.state_dict() holds a {type(value).__name__}, and a checkpoint "
                "keeps it as JSON. Return numbers, text, lists and dicts."
            )

        state["state_dict"] = json.loads(json.dumps(callback.state_dict(), default=as_plain))
    return state


def _has_hook(callback: Any, hooks: Sequence[str]) -> bool:
    """Whether it may read a step's logs or stop there, which costs two more messages a step."""
    hookless = [_Callback, LearningRateScheduleCallback]
    if getattr(callback, "save_freq", None) == "epoch":
        hookless.append(_Checkpoint)
    for hook in hooks:
        method = getattr(callback, hook)
        if all(getattr(method, "__func__", method) is not getattr(kind, hook) for kind in hookless):
            return True
    return False
