"""What differs between Keras's back ends on a worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.job import Job


class Engine(ABC):
    collectives: Collectives

    @abstractmethod
    def adopt(self, model: Any) -> None:
        """Make ``model`` ready for gradients that ``average`` has averaged."""

    @abstractmethod
    def average(self, gradients: Sequence[Any], variables: Sequence[Any], factor: Any) -> list[Any]:
        """The mean over the ranks of each gradient times its rank's ``factor``. It runs in ``train_step``.

        An embedding's gradient stays the list of rows that one process would have.
        """

    @abstractmethod
    def total(self, values: Any) -> Any:
        """The sum over the ranks of a float64 array."""

    @abstractmethod
    def step(self, function: Callable[[Any], Any], data: Any) -> Any:
        """Run a model's ``train_function`` or ``test_function`` on one batch of tensors."""

    @abstractmethod
    def stand_ins(self, data: Any) -> Iterable[Any]:
        """What Keras's ``fit`` may loop over for ever, in place of batches like ``data``."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the back end's own generator for an epoch."""

    @abstractmethod
    def random_state(self) -> list[Any]:
        """The state of the back end's own generators, as arrays."""

    @abstractmethod
    def set_random_state(self, state: Sequence[Any]) -> None:
        """Go on from what ``random_state`` gave."""


def open_engine(backend: str, job: Job, context: WorkerContext) -> AbstractContextManager[Engine]:
    """Join the other workers, on this worker's device. Only ``backend``'s library is imported."""
    if backend == "tensorflow":
        from horovod_spark_ext.keras.tensorflow_engine import open_tensorflow

        return open_tensorflow(job, context)
    from horovod_spark_ext.keras.torch_engine import open_torch

    return open_torch(job, context)
