"""What differs between ranks inside an epoch, and so must be in a checkpoint taken there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.torch_shared.worker import Worker, from_bytes, to_bytes
from horovod_spark_ext.training.course import STATE_KEY, random_state, set_random_state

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
