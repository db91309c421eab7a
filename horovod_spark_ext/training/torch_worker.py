"""Sets up a process that computes with torch: its device, seed and collectives, and its batches' transfer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from data_loaders import Ragged
from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.collectives.torch_engines import (
    open_collectives,
)
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.worker_context import WorkerContext, choose_gpu, require_gpu
from horovod_spark_ext.training.feed import one_ahead
from horovod_spark_ext.training.fit_state import process_settings
from horovod_spark_ext.training.job import Job


@dataclass(frozen=True)
class Worker:
    """What one rank needs throughout a fit or an evaluation."""

    job: Job
    context: WorkerContext
    device: torch.device
    collectives: Collectives


@contextmanager
def start_worker(job: Job) -> Iterator[Worker]:
    """Seed this process and connect it to the other ranks, and undo both when the block ends."""
    context = worker_context.current()
    device = device_of(context, use_gpu=job.use_gpu)
    gpus = [device] if device.type == "cuda" else []
    # The process may be the driver, whose random state is the user's.
    with process_settings(job, context), torch.random.fork_rng(gpus):
        torch.manual_seed(job.run.seed)
        with open_collectives(job.collective, context, device) as collectives:
            yield Worker(job, context, device, collectives)


def device_of(context: WorkerContext, *, use_gpu: bool) -> torch.device:
    """The GPU that this process takes, or the CPU. A fit's worker that was assigned a GPU must use it."""
    count = torch.cuda.device_count() if use_gpu and torch.cuda.is_available() else 0
    # A task that scores is no worker. It holds a GPU whether or not it needs one, and may do without.
    if use_gpu and worker_context.find() is context:
        require_gpu(context, count, "torch", is_cpu_build=not torch.backends.cuda.is_built())
    index = choose_gpu(context, count)
    return torch.device("cpu") if index is None else torch.device("cuda", index)


def broadcast_tensors(collectives: Collectives, tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite the tensors on every rank with rank 0's values."""
    if collectives.size > 1:
        with torch.no_grad():
            for tensor in tensors:
                if not tensor.is_inference():  # Those were made by an earlier validation, and never trained.
                    tensor.copy_(collectives.broadcast(tensor))  # It copies nothing if that worked in place.


def to_device(batch: Any, device: torch.device) -> Any:
    return _each_tensor(batch, lambda tensor: tensor.to(device))


def to_numpy(tensor: torch.Tensor) -> Any:
    """Return a tensor's values as an array. NumPy has no bfloat16, so that type becomes float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def sent_ahead(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Yield the batches on a GPU, copying each one while the caller computes with the one before.

    Only the copying is done in another thread, so the loader is used as it would be without a GPU.
    """
    return _overlapped(batches, device) if device.type == "cuda" else iter(batches)


def _overlapped(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    stream = torch.cuda.Stream(device)

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        # Sparse tensors and those with gradients are rare, and the trainer moves them itself.
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad:
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor

    def send(batch: Any) -> tuple[Any, Any]:
        with torch.cuda.stream(stream):
            return _each_tensor(batch, copy_tensor), stream.record_event()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        # Otherwise its memory could go to the next copy while kernels still read it.
        if tensor.is_cuda:
            tensor.record_stream(computing)
        return tensor

    # A new thread is on GPU 0, and would take memory there each time it leaves the stream's block.
    with ThreadPoolExecutor(1, "copy-to-gpu", torch.cuda.set_device, (device,)) as thread:
        for batch, arrival in one_ahead(send, batches, thread):
            computing = torch.cuda.current_stream(device)
            computing.wait_event(arrival)
            yield _each_tensor(batch, keep)


def _each_tensor(item: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply ``change`` inside dicts, lists and tuples. Other containers cannot safely be rebuilt."""
    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, Ragged):
        return item.map_arrays(partial(_each_tensor, change=change))
    if type(item) is dict:
        return {key: _each_tensor(each, change) for key, each in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_each_tensor(each, change) for each in item)
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(_each_tensor(each, change) for each in item)
    return item
