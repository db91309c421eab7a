"""Gets batches from the host to a GPU."""

# MERGED Mixed precision for a plain module: ``forward`` in 16 bits; weights, loss and updates in 32.

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer


def moved(batch: Any, device: torch.device) -> Any:
    return _each_tensor(batch, lambda tensor: tensor.to(device))


def sent_ahead(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """The batches on a GPU. Each is pinned and copied while the caller computes with the one before.

    Only the copying is done in another thread, so the loader is used as it would be without a GPU.
    """
    if device.type != "cuda":
        return iter(batches)
    return _overlapped(batches, device)


class _Copier:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def send(self, batch: Any) -> tuple[Any, Any]:
        """The batch on the device, and the event after which its values are there."""
        with torch.cuda.stream(self._stream):
            return _each_tensor(batch, self._copy), self._stream.record_event()

    def receive(self, batch: Any, arrival: Any) -> Any:
        computing = torch.cuda.current_stream(self._device)
        computing.wait_event(arrival)

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            # Otherwise its memory could go to the next copy while kernels still read it.
            if tensor.is_cuda:
                tensor.record_stream(computing)
            return tensor

        return _each_tensor(batch, keep)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # The others are rare, and the trainer moves them itself.
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad:
            return tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
        return tensor


def _overlapped(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    copier = _Copier(device)
    # A new thread is on GPU 0, and would take memory there each time it leaves the stream's block.
    with ThreadPoolExecutor(1, "copy-to-gpu", torch.cuda.set_device, (device,)) as thread:
        copies = (thread.submit(copier.send, batch) for batch in batches)
        copy = next(copies, None)
        while copy is not None:
            # In this order, because a loader may fill the same memory with its next batch.
            sent = copy.result()
            copy = next(copies, None)
            yield copier.receive(*sent)


def _each_tensor(item: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Containers of other types are left whole, since only their owner knows how to build one."""
    if isinstance(item, torch.Tensor):
        return change(item)
    if type(item) is dict:
        return {key: _each_tensor(each, change) for key, each in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_each_tensor(each, change) for each in item)
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(_each_tensor(each, change) for each in item)
    return item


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
