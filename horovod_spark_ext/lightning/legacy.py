"""A plain module, its optimizer and its losses as a LightningModule."""

# MERGED A plain module's loss and metrics over the rows of all ranks, as ``torch.TorchEstimator`` has them.

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from horovod_spark_ext.lightning.packages import default_package, derived
from horovod_spark_ext.torch.inputs import Inputs, float_type
from horovod_spark_ext.torch.metrics import VALIDATION_PREFIX, Tally
from horovod_spark_ext.torch.objective import Evaluation, Objective, Targets
from horovod_spark_ext.torch.optimizers import check_optimizer
from horovod_spark_ext.torch.steps import autocast_for_forward_only
from horovod_spark_ext.torch.worker import Worker
from horovod_spark_ext.training.weighting import Weighting

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as _Module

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


if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object


class Tallies(_Callback):
    """Logs them at the end of each phase, before the user's callbacks. It leaves other modules alone.

    Args:
        worker: This rank.
        module: The LightningModule of the fit or the evaluation.
        metrics: The result of ``metric_groups``.
        on_filler: Says whether the validation batch is a stand-in.
        then: Reduces what has been logged.
    """

    is_internal = True

    def __init__(
        self,
        worker: Worker,
        module: Any,
        metrics: Sequence[Sequence[Any]],
        on_filler: Callable[[], bool],
        then: Callable[[], None],
    ) -> None:
        self.weighting = Weighting.of(worker.job, worker.collectives)
        self._collectives, self._on_filler, self._then = worker.collectives, on_filler, then
        self._module = module if isinstance(module, PlainModule) else None
        labels = () if self._module is None else self._module.objective.targets.columns
        self._training = Tally(metrics, labels, worker.device)
        self._validation = Tally(metrics, labels, worker.device, worker.context.size)

    @contextmanager
    def attached(self) -> Iterator[None]:
        if self._module is None:
            yield
            return
        self._module.tallies = self
        try:
            yield
        finally:
            del self._module.tallies

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the module, for weight averaging say, counts in nothing."""

    def add(self, result: Evaluation, rows: int, *, training: bool) -> None:
        tally = self._training if training else self._validation
        tally.add(
            result.terms, result.outputs, result.labels, 0 if not training and self._on_filler() else rows
        )

    def epoch_state(self) -> dict[str, Any]:
        return self._training.state()

    def load_epoch_state(self, state: dict[str, Any]) -> None:
        self._training.load(state)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(self._training, lambda name: "train_loss" if name == "loss" else name)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(self._validation, lambda name: VALIDATION_PREFIX + name)

    def _log(self, tally: Tally, named: Callable[[str], str]) -> None:
        if self._module is not None:
            dtype = torch.promote_types(float_type(self._module), torch.float32)
            for name, value in tally.finish(self._collectives).items():
                self._module.log(named(name), torch.tensor(value, dtype=dtype))
            self._then()
