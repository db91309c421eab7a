"""Provides the hooks and Trainer arguments that Lightning 2 removed and older programs still use."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from horovod_spark_ext.lightning.metric_reducer import combines_ranks, counts_own_batches, from_all_ranks
from horovod_spark_ext.lightning.packages import CallbackBase, overriding
from horovod_spark_ext.training.fit_state import DivergedError
from horovod_spark_ext.training.torch_worker import Worker

_EPOCH_ENDS = ("training_epoch_end", "validation_epoch_end")
_REMOVED_HOOKS = (
    "on_init_start",
    "on_init_end",
    "on_epoch_start",
    "on_epoch_end",
    "on_batch_start",
    "on_batch_end",
    "on_keyboard_interrupt",
    "on_pretrain_routine_start",
    "on_pretrain_routine_end",
    "on_configure_sharded_model",
    "on_before_accelerator_backend_setup",
    "training_step_end",
    "validation_step_end",
    "get_progress_bar_dict",
)


def deprecated(what: str, instead: str) -> None:
    # Python hides a DeprecationWarning unless it points at the main script, which is many frames up.
    warnings.warn(f"{what} is from Lightning 1, and deprecated. {instead}", FutureWarning, stacklevel=2)


def warn_of_old_hooks(module: Any, callbacks: Iterable[Any]) -> None:
    for name in epoch_ends(module):
        deprecated(f"{type(module).__name__}.{name}", "It is still called; prefer the on_*_epoch_end hooks.")
    for owner in (module, *callbacks):
        if names := [name for name in _REMOVED_HOOKS if callable(getattr(owner, name, None))]:
            warnings.warn(
                f"Lightning 2 no longer calls these hooks of {type(owner).__name__}: {', '.join(names)}.",
                stacklevel=2,
            )


def epoch_ends(module: Any) -> dict[str, Callable[[list[Any]], Any]]:
    return {name: getattr(module, name) for name in _EPOCH_ENDS if callable(getattr(module, name, None))}


def hiding_epoch_ends(module: Any) -> AbstractContextManager[None]:
    """Hide the ``*_epoch_end`` hooks of Lightning 1, because Lightning 2 refuses a module that has them."""
    return overriding(module, dict.fromkeys(epoch_ends(module)))


class EpochEnds(CallbackBase):
    """Collects all ranks' step outputs for ``training_epoch_end`` and ``validation_epoch_end``."""

    is_internal = True

    def __init__(
        self, worker: Worker, module: Any, on_filler: Callable[[], bool], reduce: Callable[[], None]
    ) -> None:
        self._worker, self._module, self._on_filler, self._reduce = worker, module, on_filler, reduce
        self._hooks = epoch_ends(module)
        self._outputs: dict[str, list[Any]] = {name: [] for name in self._hooks}
        self._fillers: list[Any] = []

    def rank_state_dict(self) -> dict[str, list[Any]]:
        return self._outputs

    def load_rank_state_dict(self, state: dict[str, list[Any]]) -> None:
        self._outputs.update(state)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if outputs and "training_epoch_end" in self._hooks:
            self._outputs["training_epoch_end"].append(
                apply_to_collection(outputs, torch.Tensor, torch.detach)
            )

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if outputs is not None and "validation_epoch_end" in self._hooks:
            (self._fillers if self._on_filler() else self._outputs["validation_epoch_end"]).append(outputs)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._call("training_epoch_end", [])

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        # A rank with no outputs gets a stand-in, since these hooks fail on an empty list. It has no weight.
        self._call("validation_epoch_end", self._fillers[:1])
        self._fillers = []

    def _call(self, name: str, otherwise: list[Any]) -> None:
        if name in self._hooks:
            outputs, self._outputs[name] = self._outputs[name], []
            module, step = self._module, name.replace("epoch_end", "step")
            if not (combines_ranks(module, [name], [step]) or counts_own_batches(module, name)):
                outputs = [each for share in from_all_ranks(self._worker, outputs) for each in share]
            self._hooks[name](outputs or otherwise)
            self._reduce()


class TerminateOnNaN(CallbackBase):
    """Implements ``terminate_on_nan``: raises as soon as the loss or a parameter is not finite."""

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        named = [
            ("The loss", loss),
            *((f"Parameter {name!r}", each) for name, each in module.named_parameters()),
        ]
        for name, tensor in named:
            if not torch.isfinite(tensor).all():
                raise DivergedError(
                    f"{name} is NaN or infinite at step {trainer.global_step}, and terminate_on_nan is set."
                )


class CurrentRates(CallbackBase):
    """Copies the optimizer's rates to ``rates``, the default of Lightning 1's weight averaging."""

    def __init__(self) -> None:
        self.rates = [1.0]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.rates[:] = [group["lr"] for group in trainer.optimizers[0].param_groups]
