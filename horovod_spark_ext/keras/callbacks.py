"""Horovod's Keras callbacks, for Keras 3 on any back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from horovod_spark_ext.keras.optimizers import inner_optimizers, scale_velocity
from horovod_spark_ext.keras.replicas import Replicas
from horovod_spark_ext.runtime import worker_context

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """As an estimator's ``checkpoint_callback``, makes ``fit`` return the epoch with the best ``monitor``.

    The arguments are ``keras.callbacks.ModelCheckpoint``'s. The estimator sets ``filepath``.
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
    # The estimator sets it. In a plain `model.fit` there is no other worker.
    _replicas: Replicas | None = None


class BroadcastGlobalVariablesCallback(_AcrossWorkers):
    """Gives every worker ``root_rank``'s weights when training begins.

    Workers start alike without it, so it is needed only after a callback that changes one worker's weights.
    ``device`` is accepted for Horovod's sake; the weights travel through the CPU.
    """

    def __init__(self, root_rank: int = 0, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank

    def on_train_begin(self, logs: Any = None) -> None:
        if self._replicas is not None:
            if not 0 <= self.root_rank < self._replicas.size:
                raise ValueError(
                    f"root_rank is {self.root_rank}, but there are {self._replicas.size} workers."
                )
            self._replicas.broadcast_weights(self.root_rank)


class MetricAverageCallback(_AcrossWorkers):
    """Averages an epoch's logs over the workers.

    The model's metrics already cover all workers, so it is needed only after a callback that adds to the
    logs. ``device`` is accepted for Horovod's sake; the values travel through the CPU.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._replicas is not None and logs is not None:
            logs.update({name: mean.tolist() for name, mean in self._replicas.average_logs(logs).items()})


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Sets the learning rate to ``initial_lr * multiplier(epoch)`` from ``start_epoch`` up to ``end_epoch``.

    Args:
        initial_lr: An estimator uses the optimizer's rate, scaled as the fit's is, and refuses another.
        multiplier: A function of the epoch, or a number that stands for ``multiplier ** epoch``.
        staircase: Change the rate once an epoch. Otherwise at each step, with a fractional epoch.
        momentum_correction: Scale the velocity of SGD and RMSprop along with the rate.
        steps_per_epoch: By default the fit's.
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

    The other arguments are :class:`LearningRateScheduleCallback`'s. ``verbose`` reports its end.
    """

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
        self._batches: int | None = None  # The user's batches in one step. An estimator sets it.

    def _share(self, epoch: float) -> float:
        # Counting the step under way makes the warm-up's last step the first at the full rate.
        progress = min(1.0, (epoch + 1 / (self.steps_per_epoch or 1)) / self.warmup_epochs)
        return progress + (1 - progress) / (self._batches or worker_context.size())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.warmup_epochs and worker_context.rank() == 0:
            print(f"Warm-up is over, at a learning rate of {float(self.model.optimizer.learning_rate):g}.")
