"""Decides which layers train: frozen ones stay frozen, and BatchNorm survives a share of one row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from horovod_spark_ext.torch.inputs import evaluating


def frozen_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that the user put in eval mode, in a module that is otherwise training.

    A module that is in eval mode as a whole, as a trained or a loaded one is, has none: all of it trains.
    """
    return [layer for layer in module.modules() if not layer.training] if module.training else []


def start_training(module: nn.Module, frozen: Sequence[nn.Module]) -> None:
    """``module.train()``, except for the ``frozen_layers`` that it had when it was given."""
    module.train()
    for layer in frozen:
        layer.training = False


@contextmanager
def tolerating_one_row(module: nn.Module) -> Iterator[None]:
    """For a short last step that leaves this rank one row of the several that one process would have.

    BatchNorm cannot take statistics from a single value. Where it would raise, it uses its running ones.
    """
    with _RunningStatistics(), ExitStack() as scripted:
        for layer in module.modules():
            # TorchScript does not call back into Python, so its layers can only be told by their name.
            if getattr(layer, "original_name", None) == nn.BatchNorm1d.__name__:
                scripted.enter_context(evaluating(layer))
        yield


class _RunningStatistics(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs["training"] and args[0].numel() == args[0].shape[1]:
            values, mean, variance = args
            if mean is None:  # The layer keeps no statistics. Its one value is then its own mean.
                values = values - values
                mean, variance = values.new_zeros(values.shape[1]), values.new_ones(values.shape[1])
            # Under autocast the values are narrower than the weights, which the statistics must match.
            like = mean if kwargs["weight"] is None else kwargs["weight"]
            with torch.no_grad():
                mean, variance = mean.to(like.dtype), variance.to(like.dtype)
            return func(values, mean, variance, **kwargs | {"training": False})
        return func(*args, **kwargs)
