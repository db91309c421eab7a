"""A trained network as a function from a batch to its outputs, in any framework."""

from __future__ import annotations

import gc
import hashlib
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from numpy.typing import NDArray

from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.shapes import Shape

Array = NDArray[Any]
T = TypeVar("T")

# A pipeline may score with a few models in turn, and a tuner goes through many.
_KEPT_PER_PROCESS = 4
_loaded: OrderedDict[tuple[str, tuple[str, ...] | None], Scorer] = OrderedDict()
_loading = threading.Lock()


class Scorer(ABC):
    """Calls a network. Only an unpickled copy is ever called, so it may set the network's mode and device."""

    # Whether it is called with the whole batch, as a training step is, and not with the features alone.
    takes_other_columns: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, features: Mapping[str, Array]) -> Sequence[Array]:
        """An array for each output, rows first. ``features`` is in the order of the network's inputs."""

    @abstractmethod
    def take_gpu(self, context: WorkerContext) -> None:
        """Before the first call: score on the GPU that falls to ``context``, if there is one."""

    def likely_shapes(self) -> Sequence[Shape | None] | None:
        """The row shape that the network expects of each feature, as far as it tells."""
        return None


@dataclass(frozen=True)
class PackedScorer:
    """A snapshot of a scorer, which each process unpickles once."""

    digest: str
    data: bytes = field(repr=False)
    use_gpu: bool = False

    @classmethod
    def of(cls, scorer: Scorer, *, use_gpu: bool = False) -> PackedScorer:
        data = pickling.dump_payload(scorer)
        return cls(hashlib.sha256(data).hexdigest(), data, use_gpu)

    def copy(self) -> Scorer:
        """A scorer on the CPU."""
        scorer: Scorer = pickling.load_payload(self._read())
        return scorer

    def shared(self) -> Scorer:
        """This process's scorer, for use in a Spark task."""
        context = _context_of_task() if self.use_gpu else None
        # Spark reuses a Python process for tasks that have other GPUs.
        key = self.digest, None if context is None else context.gpus
        with _loading:
            if key not in _loaded:
                if len(_loaded) == _KEPT_PER_PROCESS:
                    _loaded.popitem(last=False)
                    gc.unfreeze()
                    gc.collect()
                scorer = self.copy()
                if context is not None:
                    scorer.take_gpu(context)
                _loaded[key] = scorer
                # pyspark collects garbage after every task, which takes long over a framework's objects.
                gc.freeze()
            _loaded.move_to_end(key)
            return _loaded[key]

    def _read(self) -> bytes:
        return self.data


class UploadedScorer(PackedScorer):
    """A packed scorer whose data is not in the pickle, but in a file that Spark hands to each executor."""

    @property
    def file_name(self) -> str:
        return f"horovod-spark-ext-{self.digest}.model"

    def _read(self) -> bytes:
        from pyspark import SparkFiles  # A client may be installed without it.

        return Path(SparkFiles.get(self.file_name)).read_bytes()


class _Carried:
    def __init__(self, value: object) -> None:
        self._data = pickling.dump_payload(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.load_payload, (self._data,)


def carried(value: T) -> T:
    """A stand-in that unpickles as ``value``. Unlike pyspark's, our pickler sends edited modules too."""
    return cast(T, _Carried(value))


def _context_of_task() -> WorkerContext:
    """The partition's number stands in for a rank, to spread tasks over GPUs that Spark did not assign."""
    from pyspark import TaskContext

    task = TaskContext.get()
    if task is None:
        return WorkerContext()
    assigned, number = task.resources().get("gpu"), task.partitionId()
    gpus = tuple(assigned.addresses) if assigned else ()
    return WorkerContext(rank=number, local_rank=number, in_driver=False, gpus=gpus)
