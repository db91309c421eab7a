"""The device of a process that computes with torch, whether through Keras, Lightning or neither."""

from __future__ import annotations

import torch

from horovod_spark_ext.launch.gpus import choose_gpu
from horovod_spark_ext.launch.worker_context import WorkerContext


def device_of(context: WorkerContext, *, use_gpu: bool) -> torch.device:
    index = choose_gpu(context, torch.cuda.device_count() if use_gpu and torch.cuda.is_available() else 0)
    return torch.device("cpu") if index is None else torch.device("cuda", index)
