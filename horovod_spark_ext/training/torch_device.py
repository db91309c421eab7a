"""The device of a process that computes with torch, whether through Keras, Lightning or neither."""

from __future__ import annotations

import torch

from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.worker_context import WorkerContext, choose_gpu, require_gpu


def device_of(context: WorkerContext, *, use_gpu: bool) -> torch.device:
    """The GPU that this process takes, or the CPU. A fit's worker that was assigned a GPU must use it."""
    count = torch.cuda.device_count() if use_gpu and torch.cuda.is_available() else 0
    # A task that scores is no worker. It holds a GPU whether or not it needs one, and may do without.
    if use_gpu and worker_context.find() is context:
        require_gpu(context, count, "torch", is_cpu_build=not torch.backends.cuda.is_built())
    index = choose_gpu(context, count)
    return torch.device("cpu") if index is None else torch.device("cuda", index)
