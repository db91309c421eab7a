"""Scores batches with a LightningModule, through the hooks that ``Trainer.predict`` would run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from horovod_spark_ext.lightning.packages import SILENT, TRANSFER_HOOKS, find, package_of
from horovod_spark_ext.runtime import edited_code
from horovod_spark_ext.scoring.scorer import Array, PackedScorer
from horovod_spark_ext.torch.inputs import Batch, Inputs, float_type, infer_inputs, to_tensors
from horovod_spark_ext.torch.scorer import TorchScorer

_START_HOOKS = ("on_predict_model_eval", "on_predict_start", "on_predict_epoch_start")
_BATCH_HOOKS = (*TRANSFER_HOOKS, "on_predict_batch_start", "predict_step", "on_predict_batch_end")


def overrides(module: nn.Module, hook: str) -> bool:
    package = package_of(module)
    if package is None:
        return False
    return getattr(type(module), hook) is not getattr(find(package, "LightningModule"), hook)


def has_hooks(module: nn.Module) -> bool:
    """Whether ``Trainer.predict`` would do more with the module than call ``forward``."""
    return any(overrides(module, hook) for hook in (*_START_HOOKS, *_BATCH_HOOKS))


class HookedScorer(TorchScorer):
    """Runs the hooks itself, because ``Trainer.predict`` would set the module up anew for each batch."""

    takes_other_columns = True

    def __init__(self, *args: Any, runs_step: bool) -> None:
        super().__init__(*args)
        self._runs_step = runs_step
        self._batches = 0

    @cached_property
    def module(self) -> Any:
        module = self._open()
        module.trainer = idle_trainer(module)
        module.trainer.strategy.connect(module)
        module.trainer.state.fn, module.trainer.predicting = "predict", True
        with torch.no_grad():
            for hook in _START_HOOKS:
                getattr(module, hook)()
        return module

    def _outputs(self, batch: Batch) -> Any:
        forward = None if self._runs_step else self._forward
        wanted = [*self.features, *(name for name in self._given.masks if name in batch)]
        index, self._batches = self._batches, self._batches + 1
        return _predict_batch(self.module, batch, index, wanted, forward)


def idle_trainer(module: Any) -> Any:
    """Build a Trainer that never runs, because hooks ask ``self.trainer`` for the current stage."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))  # It would announce the machine's devices.
    try:
        trainer = find(package_of(module) or "", "Trainer")
        return trainer(accelerator="cpu", devices=1, enable_model_summary=False, **SILENT)
    finally:
        logging.disable(disabled)


def _predict_batch(
    module: Any, batch: Any, index: int, features: Sequence[str], forward: Callable[[Batch], Any] | None
) -> Any:
    """Score a batch that is still on the host. If given, ``forward`` replaces ``predict_step``."""
    floats, given = float_type(module), list(batch)
    if floats.itemsize == 2:  # Lightning narrows a batch for weights of 16 bits.
        batch = _with_floats(batch, floats)
    try:
        with torch.no_grad():
            batch = transfer_batch(module, batch, module.device)
            module.on_predict_batch_start(batch, index)
            if forward is not None and isinstance(batch, Mapping) and set(features) <= set(batch):
                outputs = forward({name: batch[name] for name in features})
            else:
                outputs = _call_step(module, "predict_step", batch, index)
            module.on_predict_batch_end(outputs, batch, index)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"transform runs the batch hooks and predict_step of {type(module).__name__} on a dict of the "
            f"columns {given}, and they raised {error!r}. Let them take such a dict, as training_step does, "
            "and do without the labels where the frame has none."
        ) from error
    return outputs


def transfer_batch(owner: Any, batch: Any, device: torch.device) -> Any:
    """Move a batch to ``device`` through the three transfer hooks of a module or a data module."""
    batch = owner.on_before_batch_transfer(batch, 0)
    batch = owner.transfer_batch_to_device(batch, device, 0)
    return owner.on_after_batch_transfer(batch, 0)


def _call_step(module: Any, name: str, batch: Any, index: int) -> Any:
    """Call a step, with ``batch_idx`` only if its signature takes that."""
    step = getattr(module, name)
    takes = find(package_of(module) or "", "utilities.signature_utils.is_param_in_hook_signature")
    return step(batch, index) if takes(step, "batch_idx", min_args=2) else step(batch)


@dataclass(frozen=True)
class RowScoring:
    """Scores each Row with the function from a subclass's ``get_prediction_fn``."""

    scorer: PackedScorer
    function: Callable[[nn.Module, Any], Any]
    modules: dict[str, str]  # The digests of the user's modules on the driver, until they have been checked.

    def __call__(self, row: Any) -> Sequence[Array]:
        scorer = self.scorer.shared()
        assert isinstance(scorer, TorchScorer)
        with torch.no_grad():
            outputs = scorer.arrays(self.function(scorer.module, row))
        edited_code.check_same(self.modules)
        self.modules.clear()
        return outputs


def predict_row(model: nn.Module, row: Any, *, inputs: Inputs, labels: Sequence[str], runs_step: bool) -> Any:
    """Score one Spark Row as a batch of one. This is the default of ``get_prediction_fn``."""
    features = inputs.columns

    def forward(batch: Batch) -> Any:
        return infer_inputs(model, inputs, batch).predict(model, batch)

    if has_hooks(model):
        names = [*features, *(name for name in labels if row.asDict().get(name) is not None)]
        batch = _with_floats({name: _as_batch(row[name]) for name in names}, float_type(model))
        return _predict_batch(model, batch, 0, features, None if runs_step else forward)
    return forward_row(model, row, inputs=inputs)


def forward_row(model: nn.Module, row: Any, *, inputs: Inputs) -> Any:
    device = next((each.device for each in (*model.parameters(), *model.buffers())), None)
    batch = {name: _as_batch(row[name], device) for name in inputs.columns}
    return infer_inputs(model, inputs, batch).predict(model, batch)


def _as_batch(cell: Any, device: torch.device | None = None) -> torch.Tensor:
    values = np.array(cell.toArray() if hasattr(cell, "toArray") else cell)
    return torch.as_tensor(values, device=device)[None]


def _with_floats(batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
    floats = (name for name, each in batch.items() if torch.is_tensor(each) and each.is_floating_point())
    return {**batch, **{name: batch[name].to(dtype) for name in floats}}


def loss_for_output(scorer: TorchScorer, columns: Mapping[str, Array], scored: Array, output: float) -> float:
    """Return the ``training_step`` loss as if the output ``scored`` were ``output``. It alters the scorer."""
    # The step need not call forward, so the value is substituted in whichever layer makes that output.
    module = scorer.module
    for layer in module.modules():
        if hasattr(layer, "forward"):  # A container in TorchScript has none.
            vars(layer)["forward"] = partial(_replacing, layer.forward, torch.tensor(scored), output)
    module.log = module.log_dict = lambda *args, **kwargs: None  # No loop is running.
    tensors = to_tensors({name: values.copy() for name, values in columns.items()})
    result = _call_step(module, "training_step", transfer_batch(module, tensors, torch.device("cpu")), 0)
    return float(result["loss"] if isinstance(result, Mapping) else result)


def _replacing(
    forward: Callable[..., Any], scored: torch.Tensor, value: float, /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``forward``, and fill its result with ``value`` if that result is the ``scored`` output."""
    output = forward(*args, **kwargs)
    if not isinstance(output, torch.Tensor) or output.numel() != scored.numel():
        return output
    is_scored = torch.allclose(output.double().flatten(), scored.double().flatten(), atol=0)
    return torch.full_like(output, value) if is_scored else output
