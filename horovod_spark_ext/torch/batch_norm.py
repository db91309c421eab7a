"""BatchNorm across ranks: statistics over all their rows, and a last step that leaves a rank one row.

torch's ``SyncBatchNorm`` runs only on GPUs and only over ``torch.distributed``, so it is not used.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch.inputs import evaluating

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def tolerating_one_row(module: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics where it would raise for a single value.

    A short last step may leave this rank one row, although one process would have had several.
    """
    with _RunningStatistics(), ExitStack() as scripted:
        for layer in module.modules():
            # TorchScript does not call back into Python, so its layers are found by name instead.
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


def check_synchronizable(module: nn.Module) -> None:
    """Refuse TorchScript BatchNorm layers, whose calls cannot be intercepted."""
    for name, layer in module.named_modules():
        if getattr(layer, "original_name", None) in {each.__name__ for each in _LAYERS}:
            raise ValueError(
                f"sync_batchnorm cannot reach the layer {name!r}, because it is TorchScript. Give the module "
                "as it was before scripting, or leave sync_batchnorm out."
            )


@contextmanager
def synchronizing(module: nn.Module, collectives: Collectives) -> Iterator[None]:
    """Make the module's training BatchNorm layers take their statistics from the rows of all ranks."""
    check_synchronizable(module)
    mode = _OverRanks(collectives)

    def enter(layer: nn.Module, inputs: Any) -> None:
        mode.__enter__()  # type: ignore[no-untyped-call]

    def leave(layer: nn.Module, inputs: Any, outputs: Any) -> None:
        mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    # With hooks the layers keep their classes, so the fitted module scores without any collectives.
    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, _LAYERS):
                hooks.enter_context(layer.register_forward_pre_hook(torch.compiler.disable(enter)))
                hooks.enter_context(
                    layer.register_forward_hook(torch.compiler.disable(leave), always_call=True)
                )
        yield


class _OverRanks(TorchFunctionMode):
    """Replaces ``functional.batch_norm`` in training with a version that sums over all ranks."""

    def __init__(self, collectives: Collectives) -> None:
        super().__init__()
        self._collectives = collectives

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs["training"]:
            return self._normalized(*args, **{name: kwargs[name] for name in kwargs if name != "training"})
        return func(*args, **kwargs)

    def _normalized(
        self,
        values: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        axes, shape = [0, *range(2, wide.ndim)], (-1, *[1] * (wide.ndim - 2))
        sums = self._total(torch.cat([wide.sum(axes), wide.new_tensor([wide.numel() // wide.shape[1]])]))
        count = sums[-1].detach()
        mean = sums[:-1] / count
        # Use a second allreduce, because a plain sum of squares loses precision around a large mean.
        centered = wide - mean.view(shape)
        squares = self._total(centered.square().sum(axes))
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((squares / (count - 1)).to(running_var.dtype), momentum)
        result = centered * torch.rsqrt(squares / count + eps).view(shape)
        result = result if weight is None else result * weight.view(shape)
        return (result if bias is None else result + bias.view(shape)).to(values.dtype)

    def _total(self, tensor: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = _Sum.apply(tensor, self._collectives)  # type: ignore[no-untyped-call]
        return total


class _Sum(torch.autograd.Function):
    """Sums over ranks. Every rank's loss depends on the result, so the gradient is such a sum too."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, collectives: Collectives) -> Any:
        context.collectives = collectives
        return collectives.allreduce(tensor.detach().clone())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return context.collectives.allreduce(gradients[0].clone(memory_format=torch.contiguous_format)), None
