"""Mixed precision for a plain module: ``forward`` in 16 bits; weights, loss and updates in 32."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer


class Precision:
    """``name`` is "bfloat16", "float16", or None, with which nothing here changes a value."""

    def __init__(self, name: str | None, device: torch.device) -> None:
        self._device = device
        self._dtype: torch.dtype | None = None if name is None else getattr(torch, name)
        # Small gradients underflow in float16. bfloat16 has the range of float32.
        self._scaler = torch.amp.GradScaler(device.type, enabled=name == "float16")

    def forward(self, function: Callable[[], Any]) -> Any:
        """The function's outputs. Some losses, such as ``BCELoss``, refuse to run under autocast."""
        return _autocast(self._device, self._dtype, function)

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, optimizer: Optimizer) -> None:
        """Call it with averaged gradients, so that an overflow on one rank makes all skip the update."""
        self._scaler.step(optimizer)
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that was trained in another precision has no state, and starts from the default scale."""
        if state:
            self._scaler.load_state_dict(state)


@contextmanager
def autocast_for_forward_only(device: torch.device) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Lifts the caller's autocast, if any, and gives a ``Precision.forward`` that puts it back."""
    kind = device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    forward = partial(_autocast, device, torch.get_autocast_dtype(kind) if is_on else None)
    with torch.autocast(kind, enabled=False) if is_on else nullcontext():
        yield forward


def _autocast(device: torch.device, dtype: torch.dtype | None, function: Callable[[], Any]) -> Any:
    if dtype is None:
        return function()
    with torch.autocast(device.type, dtype):
        return _widened(function(), dtype)


def _widened(outputs: Any, narrow: torch.dtype) -> Any:
    if isinstance(outputs, Mapping):
        return {name: _widened(each, narrow) for name, each in outputs.items()}
    if isinstance(outputs, list | tuple):
        return [_widened(each, narrow) for each in outputs]
    return outputs.float() if isinstance(outputs, torch.Tensor) and outputs.dtype == narrow else outputs
