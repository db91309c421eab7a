"""Training on the torch back end."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch

from horovod_spark_ext.collectives import Collectives, Compression
from horovod_spark_ext.collectives.gradients import GradientAverager
from horovod_spark_ext.collectives.torch_engines import open_collectives
from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import overrides
from horovod_spark_ext.keras.inputs import as_tensors
from horovod_spark_ext.keras.training.replicas import Replicas
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.torch_worker import device_of, sent_ahead


@contextmanager
def open_engine(job: Job, context: WorkerContext) -> Iterator[Callable[[Any], Replicas]]:
    """Choose this worker's device, and join the other workers. Yields what makes a model their replica."""
    device = device_of(context, use_gpu=job.use_gpu)
    gpus = [device.index] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus, enabled=context.in_driver),
        keras.device(str(device)),
        open_collectives(job.collective, context, device) as collectives,
    ):
        yield partial(_TorchReplicas, collectives=collectives, compression=job.compression, device=device)


class _TorchReplicas(Replicas):
    def __init__(
        self, model: Any, collectives: Collectives, compression: Compression, device: torch.device
    ) -> None:
        super().__init__(model, collectives, compression)
        self._device, self._averager = device, GradientAverager(collectives, half=self._half)
        # Once there is a process group, Keras wraps the model in DistributedDataParallel, which misses a
        # custom train_step, and reduces each metric variable at each step. It does neither after this.
        internals.disable_ddp(model)
        if not overrides(model, "get_metrics_result"):
            model.get_metrics_result = lambda: _own_results(model)

    def average_gradients(self, gradients: Sequence[Any], variables: Sequence[Any], factor: Any) -> list[Any]:
        parameters = [variable.value for variable in variables]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not parameter.grad:
                parameter.grad = None if gradient is None else gradient.detach().clone()
            if parameter.grad is not None and (torch.is_tensor(factor) or factor != 1):
                parameter.grad.mul_(factor)
        self._averager.average(parameters)
        return [parameter.grad for parameter in parameters]

    def total(self, values: Any) -> Any:
        return self.collectives.allreduce(torch.from_numpy(values.copy())).numpy()

    @property
    def is_on_gpu(self) -> bool:
        return self._device.type == "cuda"

    def sent_ahead(self, batches: Iterable[Any]) -> Iterator[Any]:
        def on_host(batch: Any) -> Any:
            with keras.device("cpu"):
                return as_tensors(batch)

        return sent_ahead(map(on_host, batches), self._device)

    def placeholders(self, data: Any) -> Any:
        return (data for _ in itertools.count())  # Keras builds from it whatever is not built yet.

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)
        super().seed(seed)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"back end 0": torch.get_rng_state().numpy()}
        if self._device.type == "cuda":
            state["back end 1"] = torch.cuda.get_rng_state(self._device).numpy()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if "back end 0" in state:  # The checkpoint may come from the other back end.
            torch.set_rng_state(torch.tensor(state["back end 0"]))
        if "back end 1" in state and self._device.type == "cuda":
            torch.cuda.set_rng_state(torch.tensor(state["back end 1"]), self._device)


def _own_results(model: Any) -> dict[str, Any]:
    results = {}
    for metric in model.metrics:
        result = metric.result()
        results.update(result if isinstance(result, dict) else {metric.name: result})
    return results
