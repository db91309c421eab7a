"""A LightningModule in ``transform``, with the hooks that ``Trainer.predict`` runs around its batches."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from data_loaders.tensors import to_tensor
from horovod_spark_ext.lightning.packages import find, package_of
from horovod_spark_ext.scoring.scorer import Array
from horovod_spark_ext.torch.inputs import Batch, Inputs, float_type
from horovod_spark_ext.torch.scorer import TorchScorer

_START_HOOKS = ("on_predict_model_eval", "on_predict_start", "on_predict_epoch_start")
_BATCH_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_predict_batch_start",
    "predict_step",
    "on_predict_batch_end",
)


def overrides(module: nn.Module, hook: str) -> bool:
    package = package_of(module)
    if package is None:
        return False
    return getattr(type(module), hook) is not getattr(find(package, "LightningModule"), hook)


def has_hooks(module: nn.Module) -> bool:
    """Whether ``Trainer.predict`` would do more with the module than call ``forward``."""
    return any(overrides(module, hook) for hook in (*_START_HOOKS, *_BATCH_HOOKS))


class HookedScorer(TorchScorer):
    """Runs the hooks itself: a ``Trainer.predict`` for each batch would set the module up anew each time."""

    takes_other_columns = True

    def __init__(
        self, module: nn.Module, inputs: Inputs, labels: Sequence[str], *, drops_extras: bool, runs_step: bool
    ) -> None:
        super().__init__(module, inputs, labels, drops_extras=drops_extras)
        self._runs_step = runs_step
        self._batches = 0

    @cached_property
    def module(self) -> nn.Module:
        module: Any = self._bundle.open()["model"].to(self._device).eval()
        module.trainer = idle_trainer(module)
        module.trainer.strategy.connect(module)
        module.trainer.state.fn, module.trainer.predicting = "predict", True
        with torch.no_grad():
            for hook in _START_HOOKS:
                getattr(module, hook)()
        return module  # type: ignore[no-any-return]

    def _on_device(self, columns: Mapping[str, Array]) -> list[Array]:
        batch = {name: to_tensor(name, column) for name, column in columns.items()}
        forward = None if self._runs_step else self._forward
        index, self._batches = self._batches, self._batches + 1
        return self.arrays(predict_batch(self.module, batch, index, self._given.columns, forward))


def idle_trainer(module: Any) -> Any:
    """A Trainer of the module's package, since hooks ask ``self.trainer`` which stage is running."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))  # It would announce the machine's devices.
    try:
        return find(package_of(module) or "", "Trainer")(
            accelerator="cpu",
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    finally:
        logging.disable(disabled)


def predict_batch(
    module: Any, batch: Any, index: int, features: Sequence[str], forward: Callable[[Batch], Any] | None
) -> Any:
    """The outputs for a batch that is still on the host. ``forward`` stands in for ``predict_step``."""
    floats, given = float_type(module), list(batch)
    if floats.itemsize == 2:  # Lightning narrows a batch for weights of 16 bits.
        batch = {name: each.to(floats) if _is_float(each) else each for name, each in batch.items()}
    try:
        with torch.no_grad():
            batch = module.on_before_batch_transfer(batch, 0)
            batch = module.transfer_batch_to_device(batch, module.device, 0)
            batch = module.on_after_batch_transfer(batch, 0)
            module.on_predict_batch_start(batch, index)
            if forward is not None and isinstance(batch, Mapping) and set(features) <= set(batch):
                outputs = forward({name: batch[name] for name in features})
            else:
                outputs = call_step(module, "predict_step", batch, index)
            module.on_predict_batch_end(outputs, batch, index)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"transform runs the batch hooks and predict_step of {type(module).__name__} on a dict of the "
            f"columns {given}, and they raised {error!r}. Let them take such a dict, as training_step does, "
            "and do without the labels where the frame has none."
        ) from error
    return outputs


def call_step(module: Any, name: str, batch: Any, index: int) -> Any:
    """A step may leave ``batch_idx`` out."""
    step = getattr(module, name)
    takes = find(package_of(module) or "", "utilities.signature_utils.is_param_in_hook_signature")
    return step(batch, index) if takes(step, "batch_idx", min_args=2) else step(batch)


def _is_float(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and column.is_floating_point()
