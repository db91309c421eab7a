"""One rank's device, collectives and random state in a torch fit."""

# MERGED What differs between ranks inside an epoch, and so must be in a checkpoint taken there.

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.collectives.base import Compression
from horovod_spark_ext.collectives.gradients import GradientAverager, sparse_parameters
from horovod_spark_ext.collectives.torch_engines import (
    HorovodCollectives,
    OverlappingAverager,
    open_collectives,
)
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.fit_state import STATE_KEY, process_settings, random_state, set_random_state
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.torch_device import device_of


@dataclass(frozen=True)
class Worker:
    job: Job
    context: WorkerContext
    device: torch.device
    collectives: Collectives

    def averager(self, module: nn.Module, regular: Sequence[torch.Tensor] = ()) -> GradientAverager:
        """``regular`` are parameters that get one ``backward`` a batch, and so can be sent during it."""
        half, sparse = self.job.compression is Compression.fp16, sparse_parameters(module)
        # Horovod fuses gradients as they happen to arrive, and a process's first update goes the plain way.
        # A CPU must resume bit for bit, and only a mean of two whole floats is the same whatever the way.
        size = self.context.size
        # Horovod's own compression does not scale, and so overflows.
        may_overlap = not half and (size > 1 if self.device.type == "cuda" else size == 2)
        if regular and may_overlap and isinstance(self.collectives, HorovodCollectives):
            passes = self.job.backward_passes_per_step
            return OverlappingAverager(self.collectives, regular, passes, sparse=sparse)
        return GradientAverager(self.collectives, half=half, sparse=sparse)

    def share(self, tensors: Iterable[torch.Tensor]) -> None:
        share(self.collectives, tensors)

    def read_checkpoint(self) -> dict[str, Any] | None:
        data = self.job.run.read_checkpoint()
        return None if data is None else from_bytes(data)


@contextmanager
def start_worker(job: Job) -> Iterator[Worker]:
    context = worker_context.current()
    device = device_of(context, use_gpu=job.use_gpu)
    gpus = [device] if device.type == "cuda" else []
    # The process may be the driver, whose random state is the user's.
    with process_settings(job, context), torch.random.fork_rng(gpus):
        torch.manual_seed(job.run.seed)
        with open_collectives(job.collective, context, device) as collectives:
            yield Worker(job, context, device, collectives)


def share(collectives: Collectives, tensors: Iterable[torch.Tensor]) -> None:
    """Give every rank the values that rank 0 has."""
    if collectives.size > 1:
        with torch.no_grad():
            for tensor in tensors:
                if not tensor.is_inference():  # Those were made by an earlier validation, and never trained.
                    tensor.copy_(collectives.broadcast(tensor.detach().clone()))


def to_bytes(checkpoint: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    # Hyperparameters may hold classes from the user's script, which plain pickle cannot name on a worker.
    torch.save(checkpoint, buffer, pickle_module=pickling)
    return buffer.getvalue()


def from_bytes(data: bytes, device: torch.device | str = "cpu") -> dict[str, Any]:
    checkpoint: dict[str, Any] = torch.load(io.BytesIO(data), map_location=device, weights_only=False)
    return checkpoint


def check_resumable(module: nn.Module, saved: dict[str, Any], run_id: str) -> None:
    """Refuse a checkpoint of another network, naming the first difference."""
    own, theirs = (
        {name: tuple(getattr(value, "shape", ())) for name, value in state.items()}
        for state in (module.state_dict(), saved)
    )
    for name in (*own, *theirs):
        if own.get(name) != theirs.get(name):
            raise ValueError(
                f"run_id {run_id!r} holds the checkpoint of another network: {name!r} is "
                f"{theirs.get(name, 'absent')} there and {own.get(name, 'absent')} in this model. Choose "
                "another run_id."
            )


RANKS_KEY = f"{STATE_KEY}_ranks"


def gather(worker: Worker, module: nn.Module, metrics: Any) -> list[bytes]:
    """Every rank's random state, buffers (BatchNorm's statistics) and ``metrics``. All must call it."""
    is_on_gpu = worker.device.type == "cuda"
    own = {
        "random": random_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(worker.device) if is_on_gpu else None,
        "buffers": dict(module.named_buffers()),
        "metrics": metrics,
    }
    return worker.collectives.allgather_object(to_bytes(own))


def restore(worker: Worker, module: nn.Module, packed: bytes) -> Any:
    """Undo ``gather`` for one rank, and return its ``metrics``."""
    own: Mapping[str, Any] = from_bytes(packed, worker.device)
    set_random_state(own["random"])
    torch.set_rng_state(own["torch"].cpu())
    if worker.device.type == "cuda" and own["cuda"] is not None:
        torch.cuda.set_rng_state(own["cuda"].cpu(), worker.device)
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if name in own["buffers"] and buffer.shape == own["buffers"][name].shape:
                buffer.copy_(own["buffers"][name])
    return own["metrics"]
