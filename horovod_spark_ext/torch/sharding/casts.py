"""Keeps autocast's 16-bit copies of a unit's weights from outliving the unit's call.

Autograd would save each copy for the backward pass, and so hold the whole network by the end of ``forward``.
FSDP's own remedy rounds every weight, also those of layers that autocast runs in 32 bits. Here a copy is made
again when the backward pass needs it, so the result is that of a fit without sharding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from horovod_spark_ext.torch.sharding import internals


@contextmanager
def recasting(unit: nn.Module) -> Iterator[None]:
    """Cover one call of the unit."""

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        source = internals.cast_from(tensor)
        if source is None or not any(source is each for each in unit.parameters()):
            return _kept(tensor)
        dtype, geometry = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: source.detach().to(dtype).as_strided(*geometry)

    # Only the innermost hooks run, and those of activation checkpointing save less than these.
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())
    try:
        with nullcontext() if internals.has_saving_hooks() else hooks:
            yield
    finally:
        torch.clear_autocast_cache()


def _kept(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Save a tensor as autograd would, with the check that it leaves out under hooks."""
    saved, version = tensor.detach(), internals.version_of(tensor)

    def restore() -> torch.Tensor:
        if internals.version_of(saved) != version:
            raise RuntimeError(
                f"A tensor of shape {list(saved.shape)} that the backward pass needs has been modified by an "
                "in-place operation. Use the operation's other form, or clone the tensor first."
            )
        return saved

    return restore
