"""BatchNorm across ranks: statistics over all their rows, and a last step that leaves a rank one row.

torch's ``SyncBatchNorm`` runs only on GPUs and only over ``torch.distributed``, so it is not used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch.inputs import evaluating

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _ReplacedBatchNorm(TorchFunctionMode):
    """Calls ``replacement`` in place of ``functional.batch_norm`` in training."""

    def __init__(self, replacement: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_replaced = func is functional.batch_norm and kwargs["training"]
        return (self._replacement if is_replaced else func)(*args, **kwargs or {})


@contextmanager
def tolerating_one_row(module: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics where it would raise for a single value.

    A short last step may leave this rank one row, although one process would have had several.
    """
    with _ReplacedBatchNorm(_over_own_rows), ExitStack() as scripted:
        for layer in module.modules():
            # TorchScript does not call back into Python, so its layers are found by name instead.
            if getattr(layer, "original_name", None) == nn.BatchNorm1d.__name__:
                scripted.enter_context(evaluating(layer))
        yield


def _over_own_rows(values: torch.Tensor, mean: Any, variance: Any, **options: Any) -> torch.Tensor:
    if values.numel() == values.shape[1]:
        if mean is None:  # The layer keeps no statistics. Its one value is then its own mean.
            values = values - values
            mean, variance = values.new_zeros(values.shape[1]), values.new_ones(values.shape[1])
        # Under autocast the values are narrower than the weights, which the statistics must match.
        like = mean if options["weight"] is None else options["weight"]
        with torch.no_grad():
            mean, variance = mean.to(like.dtype), variance.to(like.dtype)
        options["training"] = False
    return functional.batch_norm(values, mean, variance, **options)


def check_synchronizable(module: nn.Module) -> None:
    """Refuse TorchScript BatchNorm layers, whose calls cannot be intercepted."""
    for name, layer in module.named_modules():
        if getattr(layer, "original_name", None) in {each.__name__ for each in _LAYERS}:
            raise ValueError(
                f"sync_batchnorm cannot reach the layer {name!r}, because it is TorchScript. Give the module "
                "as it was before scripting, or leave sync_batchnorm out."
            )


@contextmanager
def synchronizing(
    module: nn.Module, collectives: Collectives, on_filler: Callable[[], bool] = bool
) -> Iterator[None]:
    """Make the module's training BatchNorm layers take their statistics from all ranks' real rows."""
    check_synchronizable(module)
    mode = _ReplacedBatchNorm(partial(_over_ranks, collectives, on_filler))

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


def _over_ranks(
    collectives: Collectives,
    on_filler: Callable[[], bool],
    values: torch.Tensor,
    running_mean: Any,
    running_var: Any,
    **options: Any,
) -> torch.Tensor:
    """Compute ``functional.batch_norm`` with sums over all ranks."""
    weight, bias, momentum, eps = (options[name] for name in ("weight", "bias", "momentum", "eps"))
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    axes, shape = [0, *range(2, wide.ndim)], (-1, *[1] * (wide.ndim - 2))
    own = torch.cat([wide.sum(axes), wide.new_tensor([wide.numel() // wide.shape[1]])])
    weighs = 0 if on_filler() else 1
    sums: torch.Tensor = _Sum.apply(own * weighs, collectives)  # type: ignore[no-untyped-call]
    count = sums[-1].detach()
    mean = sums[:-1] / count
    # Use a second allreduce, because a plain sum of squares loses precision around a large mean.
    centered = wide - mean.view(shape)
    squares = _Sum.apply(centered.square().sum(axes) * weighs, collectives)  # type: ignore[no-untyped-call]
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((squares / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
    result = centered * torch.rsqrt(squares / count + eps).view(shape)
    result = result if weight is None else result * weight.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(values.dtype)


class _Sum(torch.autograd.Function):
    """Sums over ranks. Every rank's loss depends on the result, so the gradient is such a sum too."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, collectives: Collectives) -> Any:
        context.collectives = collectives
        return collectives.allreduce(tensor.detach().clone())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return context.collectives.allreduce(gradients[0].clone(memory_format=torch.contiguous_format)), None
