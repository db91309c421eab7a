"""Gets batches from the host to a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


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
