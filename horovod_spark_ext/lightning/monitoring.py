"""Ends a fit that has diverged, or whose sample weights do nothing, before a checkpoint holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from horovod_spark_ext.lightning.sample_weights import WeightColumn
from horovod_spark_ext.torch.inspection import mentions
from horovod_spark_ext.torch.monitors import LossMonitor, SampleWeightMonitor
from horovod_spark_ext.torch.worker import Worker
from horovod_spark_ext.training.divergence import DivergedError
from horovod_spark_ext.training.fit_state import FitState

if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object


class Monitoring(_Callback):
    """Watches the steps on the device. Every rank calls ``check`` before any checkpoint, also a user's.

    Args:
        worker: This rank.
        fit_state: The fit, before its first step on this worker.
        column: Tells whether the module has read the sample weights.
        during_fit: It is left when ``Trainer.fit`` returns or raises.
    """

    is_internal = True

    def __init__(
        self, worker: Worker, fit_state: FitState, column: WeightColumn, during_fit: ExitStack
    ) -> None:
        self._collectives, self._fit_state, self._column = worker.collectives, fit_state, column
        self._during_fit, self._weight_name = during_fit, worker.job.sample_weight_col
        self._weights = SampleWeightMonitor(self._weight_name, fit_state)
        self._losses: LossMonitor | None = None
        self._step = 0
        self._is_unchecked = self._has_trained = self._has_raised = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._module = module
        self._losses = LossMonitor(module, trainer.optimizers)
        self._during_fit.enter_context(self._losses.explaining_errors(self._fit_state))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        assert self._losses is not None
        self._losses.begin_epoch()
        self._step = self._fit_state.step

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        assert self._losses is not None
        self._step += 1
        self._is_unchecked = self._has_trained = True
        if (loss := trainer.strategy.loss_of(outputs)) is not None:
            self._losses.add(loss, self._step)
        self._weights.add(_column_of(batch, self._weight_name))

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.check()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.check()
        if self._column.name is None or not self._has_trained:
            return
        self._column.is_read = any(self._collectives.allgather_object(self._column.is_read))
        # A module that names the column may read it only from some later epoch on.
        is_last = self._fit_state.epoch + 1 >= self._fit_state.last_epoch
        if not self._column.is_read and (is_last or not mentions(module, self._column.name)):
            raise self._column.error(module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        # A fit that stopped early had no last epoch.
        if self._has_trained and not any(self._collectives.allgather_object(self._column.is_read)):
            raise self._column.error(module)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._has_raised = isinstance(exception, DivergedError)

    def check(self) -> None:
        """Raise on every rank or on none. It does nothing unless there has been a step since the last."""
        if self._is_unchecked and self._losses is not None:
            self._is_unchecked = False
            self._weights.check(self._collectives, self._step)
            self._losses.check(self._fit_state, self._collectives, self._step)

    def has_diverged(self) -> bool:
        """As far as this rank knows. It is for a rank that has failed, and can ask no other."""
        return self._has_raised or (self._losses is not None and not self._losses.record().weights_are_finite)


class ValidationWeights(_Callback):
    """Refuses a validation whose sample weights are negative or all 0."""

    is_internal = True

    def __init__(self, worker: Worker, on_filler: Callable[[], bool]) -> None:
        self._collectives, self._name = worker.collectives, worker.job.sample_weight_col
        self._on_filler = on_filler

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._weights = SampleWeightMonitor(None if trainer.sanity_checking else self._name)

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        if not self._on_filler():
            self._weights.add(_column_of(batch, self._name))

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._weights.check(self._collectives)


def _column_of(batch: Any, name: str | None) -> torch.Tensor | None:
    column = batch.get(name) if isinstance(batch, Mapping) else None
    return column if isinstance(column, torch.Tensor) and column.ndim else None
