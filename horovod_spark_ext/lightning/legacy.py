"""Wraps a plain module, its optimizer and its losses in a LightningModule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from horovod_spark_ext.lightning.packages import (
    CallbackBase,
    ModuleBase,
    default_package,
    derived,
    overriding,
)
from horovod_spark_ext.torch.inputs import Inputs, float_type
from horovod_spark_ext.torch.metrics import VALIDATION_PREFIX, EpochMetrics
from horovod_spark_ext.torch.objective import Evaluation, Objective, Targets, autocast_suspended
from horovod_spark_ext.torch.optimizers import check_optimizer
from horovod_spark_ext.training.torch_worker import Worker
from horovod_spark_ext.training.weighting import Weighting

__all__ = ["to_lightning_module"]


def to_lightning_module(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fns: Any,
    loss_weights: Sequence[float] | None,
    feature_cols: Sequence[str],
    label_cols: Sequence[str],
    sample_weights_col: str | None = None,
    validation: Any = None,
) -> Any:
    """Build a LightningModule that trains ``model`` on dicts of columns.

    Args:
        model: The module. ``forward`` gets the features by keyword if it has their names, else in order.
        optimizer: An optimizer on the module's parameters.
        loss_fns: A function of ``(output, label)`` for all labels, or one for each.
        loss_weights: The weight of each label's loss. None gives each 1 / labels.
        feature_cols: The columns that are passed to ``forward``.
        label_cols: The columns that the outputs are compared with.
        sample_weights_col: The column that multiplies each row's loss.
        validation: Accepted as in ``horovod.spark``. The module validates whenever it gets validation data.

    Returns:
        The LightningModule, which logs ``train_loss`` and ``val_loss``.

    Raises:
        ValueError: The optimizer is not the module's, or the losses or weights do not match the labels.
    """
    check_optimizer(optimizer, model)
    targets = Targets(tuple(label_cols), loss_weights, None, sample_weights_col)
    objective = Objective(model, Inputs(tuple(feature_cols), by_name=True), targets, loss_fns)
    return wrap(default_package(), objective, optimizer)


def wrap(package: str, objective: Objective, optimizer: torch.optim.Optimizer) -> Any:
    return derived(PlainModule, package, "LightningModule")(objective, optimizer)


class PlainModule(ModuleBase):
    """The wrapper. Saved models hold pickles of this class, so its attributes must keep their names."""

    # Only an estimator's worker sets this. It weights each step's loss, and logs the epoch's metrics.
    metrics_callback: PlainModuleMetrics | None = None

    def __init__(self, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.model = objective.module
        self._objective, self._optimizer = objective, optimizer

    @property
    def objective(self) -> Objective:
        return self._objective

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._objective.inputs
        is_positional = len(args) == len(inputs.columns) and not kwargs
        return (
            inputs.for_module(self.model).call(self.model, args)
            if is_positional
            else self.model(*args, **kwargs)
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self._loss(batch, training=True)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._loss(batch, training=False)

    def _loss(self, batch: Any, *, training: bool) -> torch.Tensor:
        objective, metrics = self._objective, self.metrics_callback
        columns = objective.columns(batch, self.device)
        with autocast_suspended(self.device) as dtype:
            if not objective.is_settled:
                objective.move_to(self.device)
                objective.settle(columns)
            result = objective.evaluate(columns, dtype, metrics.weighting if metrics and training else None)
            if metrics is not None:
                metrics.add(result, objective.rows_in(columns), training=training)
            else:
                self.log("train_loss" if training else "val_loss", result.loss, on_step=False, on_epoch=True)
        return result.loss


class PlainModuleMetrics(CallbackBase):
    """Logs a ``PlainModule``'s loss and metrics over all ranks, as ``torch.TorchEstimator`` computes them.

    It runs at the end of each phase, before the user's callbacks, and leaves other modules alone.

    Args:
        worker: This rank.
        module: The LightningModule of the fit or the evaluation.
        metrics: The result of ``metric_groups``.
        on_filler: Tells whether the validation batch is a stand-in.
        reduce: Reduces what has been logged.
    """

    def __init__(
        self,
        worker: Worker,
        module: Any,
        metrics: Sequence[Sequence[Any]],
        on_filler: Callable[[], bool],
        reduce: Callable[[], None],
    ) -> None:
        self.weighting = Weighting.of(worker.job, worker.collectives)
        self._collectives, self._on_filler, self._reduce = worker.collectives, on_filler, reduce
        self._module = module if isinstance(module, PlainModule) else None
        labels = () if self._module is None else self._module.objective.targets.columns
        self.training = EpochMetrics(metrics, labels, worker.device)
        self._validation = EpochMetrics(metrics, labels, worker.device, worker.context.size)

    def attached(self) -> AbstractContextManager[None]:
        return nullcontext() if self._module is None else overriding(self._module, {"metrics_callback": self})

    def __deepcopy__(self, memo: Any) -> None:
        """Return None, so that a copy of the module, as for weight averaging, records nothing."""

    def add(self, result: Evaluation, rows: int, *, training: bool) -> None:
        phase = self.training if training else self._validation
        phase.add(result, 0 if not training and self._on_filler() else rows)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(self.training, lambda name: "train_loss" if name == "loss" else name)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(self._validation, lambda name: VALIDATION_PREFIX + name)

    def _log(self, phase: EpochMetrics, named: Callable[[str], str]) -> None:
        if self._module is not None:
            dtype = torch.promote_types(float_type(self._module), torch.float32)
            for name, value in phase.finish(self._collectives).items():
                self._module.log(named(name), torch.tensor(value, dtype=dtype))
            self._reduce()
