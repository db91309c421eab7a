"""Which GPU a process takes. Every framework follows this one rule, in training and in ``transform``."""

from __future__ import annotations

import warnings

from horovod_spark_ext.runtime.worker_context import WorkerContext


def choose_gpu(context: WorkerContext, count: int) -> int | None:
    """An index among the ``count`` GPUs that the framework sees, or None for the CPU.

    It is the GPU that Spark assigned, which tasks with a fractional amount share. With no assignment, a
    host's workers take its GPUs in turn.
    """
    index = context.gpu_index() if count else None
    if index is None or index < count:
        return index
    if context.is_gpu_assigned():
        raise RuntimeError(
            f"Spark assigned GPU {context.gpus[0]!r} to rank {context.rank}, and its process sees only "
            f"{count}. Make the discovery script list the GPUs that executors see, or pass use_gpu=False."
        )
    if index == count < context.local_size:
        warnings.warn(
            f"{context.local_size} workers share this host's {count} GPUs, which is slower than one worker "
            "for each. Lower num_proc, or set spark.task.resource.gpu.amount.",
            stacklevel=1,
        )
    return index % count


def require_gpu(context: WorkerContext, count: int, framework: str, *, is_cpu_build: bool) -> None:
    """Refuse to train on the CPU while holding a GPU of the cluster's.

    Args:
        context: The worker, with the GPUs that Spark assigned to its task.
        count: The GPUs that the framework can use.
        framework: Its name, for the message.
        is_cpu_build: Whether it was built without support for GPUs.
    """
    # Whoever has hidden every GPU from the worker has asked for the CPU.
    if count or not context.gpus or context.gpu_index() is None:
        return
    problem = (
        f"its {framework} is a build for the CPU. Install a CUDA build on the executors"
        if is_cpu_build
        else f"its {framework} can use no GPU. Check the executors' GPU driver and CUDA libraries"
    )
    raise RuntimeError(
        f"Spark assigned GPU {context.gpus[0]!r} to rank {context.rank}, but {problem}, or pass "
        "use_gpu=False to train on the CPU."
    )


def gpu_environment(*, use_gpu: bool) -> dict[str, str]:
    """A worker's variables. They hide GPUs from the user's code and its libraries too."""
    return {} if use_gpu else {"CUDA_VISIBLE_DEVICES": ""}
