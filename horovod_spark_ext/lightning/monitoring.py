"""Ends a Lightning fit that has diverged, or that ignores its sample weights, before any checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from horovod_spark_ext.lightning.packages import TRANSFER_HOOKS, CallbackBase, dry_run, is_users, overriding
from horovod_spark_ext.torch.inspection import mentions
from horovod_spark_ext.torch.monitors import LossMonitor, SampleWeightMonitor
from horovod_spark_ext.training.fit_state import DivergedError, FitState
from horovod_spark_ext.training.torch_worker import Worker

# These hooks get a batch before the step does, and may fold the weights into something else.
_BATCH_HOOKS = (*TRANSFER_HOOKS, "on_train_batch_start")


class Monitoring(CallbackBase):
    """Watches the steps on the device. Every rank calls ``check`` before any checkpoint, also a user's.

    Args:
        worker: This rank.
        fit_state: The fit, before its first step on this worker.
        column: Tells whether the module has read the sample weights.
        during_fit: The caller closes it when ``Trainer.fit`` returns or raises.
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
        """Raise on every rank or on none. It does nothing if no step has run since the last check."""
        if self._is_unchecked and self._losses is not None:
            self._is_unchecked = False
            self._weights.check(self._collectives, self._step)
            self._losses.check(self._fit_state, self._collectives, self._step)

    def has_diverged(self) -> bool:
        """Tell from this rank's data alone, since a rank that has failed cannot ask the others."""
        return self._has_raised or (self._losses is not None and not self._losses.record().weights_are_finite)


class ValidationWeights(CallbackBase):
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


class WeightColumn:
    """Detects whether the user's code reads ``sample_weight_col`` from a batch.

    Only a LightningModule itself can weight its loss, so one that never reads the column is refused. After
    the first read, batches are passed on untouched.
    """

    def __init__(self, name: str | None) -> None:
        self.name, self.is_read = name, name is None

    def call(self, function: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call ``function`` on the batch, and watch it. A batch without the column counts as weighted."""
        self.is_read = self.is_read or type(batch) is not dict or self.name not in batch
        if self.is_read:
            return function(batch, *args, **kwargs)
        watched = _WatchedBatch(batch, self)
        result = function(watched, *args, **kwargs)
        batch.clear()  # A hook may have changed the batch in place.
        batch.update(dict.items(watched))
        return batch if result is watched else result

    @contextmanager
    def watching_hooks(self, owners: Sequence[Any]) -> Iterator[None]:
        """Also watch what the batch hooks of ``owners``, a module and its data module, read."""
        with ExitStack() as stack:
            for owner in () if self.is_read else owners:
                hooks = {name: getattr(owner, name, None) for name in _BATCH_HOOKS}
                watched = {name: self._watching(hook) for name, hook in hooks.items() if is_users(hook)}
                stack.enter_context(overriding(owner, watched))
            yield

    def is_ignored_by(self, module: Any, batch: dict[str, Any], validates: bool) -> bool:
        """Run the steps of a copy of the module, and tell whether it surely ignores the column."""
        if self.name is None or mentions(module, self.name):
            return False
        steps = [module.training_step, *([module.validation_step] if validates else [])]
        try:
            with dry_run():
                for step in steps:
                    self.call(step, dict(batch), 0)
        except Exception:
            return False
        return not self.is_read

    def error(self, module: Any) -> ValueError:
        return ValueError(
            f"sample_weight_col is {self.name!r}, but {type(module).__name__} never reads that column, so "
            "all rows would weigh the same. A LightningModule weights its own loss: multiply each row's loss "
            f"by batch[{self.name!r}] in training_step. If a transformation or a loader has applied the "
            "weights, let it remove the column from the batch."
        )

    def _watching(self, hook: Any) -> Callable[..., Any]:
        @functools.wraps(hook)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return self.call(hook, *args, **kwargs)

        return watched


class _WatchedBatch(dict[str, Any]):
    """A batch that notes reads of the column. Taking all the values at once counts as a read."""

    def __init__(self, batch: Any, column: WeightColumn | None = None) -> None:
        super().__init__(batch)
        self._column = column or WeightColumn(None)

    def _note(self, key: Any) -> None:
        if key == self._column.name:
            self._column.is_read = True

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        # With this method overridden, `**batch`, `dict(batch)` and `|` go through __getitem__.
        return super().__iter__()

    def items(self) -> Any:
        self._column.is_read = True
        return super().items()

    def values(self) -> Any:
        self._column.is_read = True
        return super().values()
