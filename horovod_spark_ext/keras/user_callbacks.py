"""The user's callbacks: which are allowed, which run on a rank, and which look at single steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import keras

from horovod_spark_ext.keras import callbacks as ours
from horovod_spark_ext.keras.custom_objects import is_users
from horovod_spark_ext.keras.replicas import Replicas

_Callback, _Checkpoint = keras.callbacks.Callback, keras.callbacks.ModelCheckpoint
_WRITERS = (
    _Checkpoint,
    keras.callbacks.CSVLogger,
    keras.callbacks.OrbaxCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_RATE_SETTERS = (
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    ours.LearningRateScheduleCallback,
)
_TRAINING_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_VALIDATION_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
_CHECKPOINT_ARGUMENTS = ("monitor", "verbose", "save_weights_only", "mode", "save_freq")


def sort_callbacks(callbacks: Sequence[Any], checkpoint_callback: Any) -> tuple[list[Any], Any]:
    """The plain callbacks, and the one that chooses the model to return, or None. Raises for unfit ones."""
    pathless = [each for each in callbacks if getattr(each, "filepath", "") is None]
    choosers = [*pathless, *([] if checkpoint_callback is None else [checkpoint_callback])]
    if len({id(each) for each in choosers}) > 1:
        raise ValueError(
            "Only one callback can choose the model that fit returns, but there are several among "
            "checkpoint_callback and the BestModelCheckpoints in callbacks. Keep one."
        )
    plain = [each for each in callbacks if not any(each is chooser for chooser in choosers)]
    for each in plain:
        if not isinstance(each, _Callback):
            raise ValueError(f"Each entry of callbacks must be a keras.callbacks.Callback, but got {each!r}.")
        if isinstance(each, keras.callbacks.BackupAndRestore):
            raise ValueError(
                "BackupAndRestore would restore each worker from its own disk, to different epochs. Leave it "
                "out: a fit with the same run_id goes on from the run's checkpoint."
            )
    return plain, _as_checkpoint(choosers[0]) if choosers else None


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
        return ours.BestModelCheckpoint(**arguments)
    raise ValueError(
        f"checkpoint_callback must be a BestModelCheckpoint or a ModelCheckpoint, but got {callback!r}."
    )


def start_schedules(callbacks: Sequence[Any], model: Any, lr_scale: int, batches: int) -> None:
    """Give our learning-rate callbacks the optimizer's first rate, scaled. A step has ``batches`` batches."""
    for each in callbacks:
        if isinstance(each, ours.LearningRateScheduleCallback):
            each.initial_lr = _first_rate(each, model) * lr_scale
        if isinstance(each, ours.LearningRateWarmupCallback):
            each._batches = batches


def check_schedules(callbacks: Sequence[Any], model: Any, factors: Collection[int]) -> None:
    """Refuse an ``initial_lr`` that is not the optimizer's rate times one of ``factors``."""
    for each in callbacks:
        if isinstance(each, ours.LearningRateScheduleCallback):
            rate, given = _first_rate(each, model), each.initial_lr
            if given and not any(math.isclose(given, rate * factor, rel_tol=1e-6) for factor in factors):
                raise ValueError(
                    f"initial_lr={given:g} would have no effect: {type(each).__name__} starts from the "
                    f"optimizer's rate, {rate:g}, scaled as the fit's is. Pass initial_lr=None, and give the "
                    "optimizer the rate that you want."
                )


def _first_rate(callback: Any, model: Any) -> float:
    rate = getattr(model.optimizer, "learning_rate", None)
    if not isinstance(rate, keras.Variable):
        raise ValueError(
            f"{type(callback).__name__} sets the learning rate, so the optimizer must have a single number "
            "as its rate, not a schedule. Drop one of the two."
        )
    return float(rate)


def may_set_rates(callbacks: Sequence[Any]) -> bool:
    return any(isinstance(each, _RATE_SETTERS) or _is_users(each) for each in callbacks)


def check_monitors(callbacks: Sequence[Any], logs: Collection[str] | None, *, validates: bool) -> None:
    """Refuse a callback that would wait in vain for its ``monitor``, of which Keras only warns.

    ``logs`` has an epoch's names, or is None before the first. A user's callback may add any name later.
    """
    for each in () if any(map(_is_users, callbacks)) else callbacks:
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


def _is_users(callback: Any) -> bool:
    is_ours = type(callback).__module__ == ours.__name__
    return isinstance(callback, keras.callbacks.LambdaCallback) or (is_users(type(callback)) and not is_ours)


class UserCallbacks:
    """All but ``on_this_rank`` is the same on every rank, since it decides when they talk."""

    def __init__(self, callbacks: Sequence[Any], replicas: Replicas) -> None:
        for each in callbacks:
            if isinstance(each, ours._AcrossWorkers):
                each._replicas = replicas
        self.all = callbacks
        self.on_this_rank = [
            each for each in callbacks if replicas.rank == 0 or not isinstance(each, _WRITERS)
        ]
        self.watch_training = any(_has_hook(each, hook) for each in callbacks for hook in _TRAINING_HOOKS)
        self.watch_validation = any(_has_hook(each, hook) for each in callbacks for hook in _VALIDATION_HOOKS)
        periods = [each.save_freq for each in callbacks if isinstance(each, _Checkpoint)]
        self._save_periods = [period for period in periods if isinstance(period, int)]

    def saves_at(self, step: int) -> bool:
        return any(step % period == 0 for period in self._save_periods)


def _has_hook(callback: Any, hook: str) -> bool:
    """Whether it may read a step's logs or stop there, which costs two more messages a step."""
    idle = [_Callback, ours.LearningRateScheduleCallback]
    if getattr(callback, "save_freq", None) == "epoch":
        idle.append(_Checkpoint)
    method = getattr(callback, hook)
    return all(getattr(method, "__func__", method) is not getattr(kind, hook) for kind in idle)
