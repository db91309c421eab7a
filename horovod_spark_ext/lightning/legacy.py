"""A plain module, its optimizer and its losses as a LightningModule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from horovod_spark_ext.lightning.packages import default_package, derived
from horovod_spark_ext.torch.devices import autocast_for_forward_only
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.optimizers import check_optimizer

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as _Module

    from horovod_spark_ext.lightning.tallies import Tallies
else:
    _Module = object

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
    """A LightningModule that trains ``model`` on dicts of columns, and logs ``train_loss`` and ``val_loss``.

    ``forward`` gets the features by keyword if it has their names, else in order. ``validation`` is accepted
    for ``horovod.spark``'s sake: the module validates whenever it is given validation data.
    """
    check_optimizer(optimizer, model)
    targets = Targets(tuple(label_cols), loss_weights, None, sample_weights_col)
    objective = Objective(model, Inputs(tuple(feature_cols), by_name=True), targets, loss_fns)
    return wrap(default_package(), objective, optimizer)


def wrap(package: str, objective: Objective, optimizer: torch.optim.Optimizer) -> Any:
    return derived(PlainModule, package, "LightningModule")(objective, optimizer)


class PlainModule(_Module):
    """Saved models hold pickles of this class, so its attributes must keep their names."""

    # On an estimator's worker, it weights each step's loss and logs those of whole epochs.
    tallies: Tallies | None = None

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
        objective, tallies = self._objective, self.tallies
        columns = objective.columns(batch, self.device)
        with autocast_for_forward_only(self.device) as forward:
            if not objective.is_settled:
                objective.move_to(self.device)
                objective.settle(columns)
            result = objective.evaluate(columns, forward, tallies.weighting if tallies and training else None)
            if tallies is not None:
                tallies.add(result, objective.rows_in(columns), training=training)
            else:
                self.log("train_loss" if training else "val_loss", result.loss, on_step=False, on_epoch=True)
        return result.loss
