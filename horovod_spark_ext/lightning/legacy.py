"""Wraps a plain module, its optimizer and its losses in a LightningModule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod_spark_ext.lightning.packages import CallbackBase, ModuleBase, default_package, derived
from horovod_spark_ext.torch.inputs import Inputs, float_type
from horovod_spark_ext.torch.metrics import VALIDATION_PREFIX
from horovod_spark_ext.torch.objective import Objective, Targets, autocast_suspended
from horovod_spark_ext.torch.optimizers import OtherParameters, check_optimizer, listed
from horovod_spark_ext.torch.training.measures import EpochMetrics, Measures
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
        if len(args) == len(inputs.columns) and not kwargs:
            return inputs.for_module(self.model).call(self.model, args)
        return self.model(*args, **kwargs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (others := OtherParameters(self, listed(self._optimizer))).tensors:
            checkpoint[others.KEY] = others.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (saved := checkpoint.get(OtherParameters.KEY)) is not None:
            OtherParameters(self, listed(self._optimizer)).load_state_dict(saved)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self._loss(batch, training=True)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._loss(batch, training=False)

    def settled_columns(self, batch: Any) -> dict[str, Any]:
        """Return the batch's columns. The first batch decides how the module and the losses take them."""
        columns = self._objective.columns(batch, self.device)
        if not self._objective.is_settled:
            with autocast_suspended(self.device):
                self._objective.move_to(self.device)
                self._objective.settle(columns)
        return columns

    def _loss(self, batch: Any, *, training: bool) -> torch.Tensor:
        objective, metrics, columns = self._objective, self.metrics_callback, self.settled_columns(batch)
        with autocast_suspended(self.device) as dtype:
            result = objective.evaluate(columns, dtype, metrics.weighting if metrics and training else None)
            if metrics is None:
                self.log("train_loss" if training else "val_loss", result.loss, on_step=False, on_epoch=True)
            elif training:
                metrics.training.add(result, metrics.rows)
            else:
                metrics.validation.add(result, 0 if metrics.on_filler() else objective.rows_in(columns))
        return result.loss


class PlainModuleMetrics(CallbackBase):
    """Logs a ``PlainModule``'s loss and metrics over all ranks, as ``torch.TorchEstimator`` computes them.

    It runs at the end of each phase, before the user's callbacks. Its arguments are those of ``Lockstep``.
    """

    def __init__(
        self, worker: Worker, module: PlainModule, metrics: Sequence[Any], on_filler: Callable[[], bool]
    ) -> None:
        self.weighting, self.on_filler = Weighting(worker.job, worker.collectives), on_filler
        self.rows = 0  # Of the piece that is being trained on, which also has the `weighting`.
        self.training, self.validation = (
            EpochMetrics(Measures(worker, module.objective, metrics, validates=validates), worker.collectives)
            for validates in (False, True)
        )

    def __deepcopy__(self, memo: Any) -> None:
        """Return None, so that a copy of the module, as for weight averaging, records nothing."""

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(module, self.training, lambda name: "train_loss" if name == "loss" else name)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(module, self.validation, lambda name: VALIDATION_PREFIX + name)

    def _log(self, module: Any, phase: EpochMetrics, named: Callable[[str], str]) -> None:
        dtype = torch.promote_types(float_type(module), torch.float32)
        for name, value in phase.finish().items():
            module.log(named(name), torch.tensor(value, dtype=dtype))
        module.trainer.lockstep.end_phase()
