"""What Spark assigned to the task that runs this worker."""

from __future__ import annotations

from horovod_spark_ext.runtime import worker_context

__all__ = ["get_available_devices"]


def get_available_devices() -> list[str]:
    """List the GPUs that Spark assigned to this worker's task.

    Returns:
        Their addresses. The list is empty if the task has none, and outside a worker.
    """
    context = worker_context.find()
    return [] if context is None else list(context.gpus)
