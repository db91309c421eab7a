"""Calls a trained network of any framework on a batch, and carries the network to Spark's tasks."""

from __future__ import annotations

import contextlib
import copy
import gc
import hashlib
import math
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from data_loaders import Transformation
from data_loaders.decode.ragged import is_mask
from data_loaders.decode.rows import row_count
from data_loaders.decode.structs import FlattenStructs
from horovod_spark_ext.runs.blobs import Blob, StoredBlob
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.scoring.host_copies import on_this_host
from horovod_spark_ext.scoring.layouts import Layout, find_layouts
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.shapes import Shape, batch_shape

Array = NDArray[Any]
T = TypeVar("T")

# A session keeps its files until it ends, so a small network is better off in the plan.
_SMALL_BYTES = 8 << 20
# A pipeline may score with a few models in turn, and a tuner goes through many.
_KEPT_PER_PROCESS = 4
_loaded: OrderedDict[tuple[str, tuple[str, ...] | None], Scorer] = OrderedDict()
_loading = threading.Lock()


class Scorer(ABC):
    """Calls a network. Only an unpickled copy is ever called, so it may set the network's mode and device."""

    # Whether it is called with the whole batch, as a training step is, and not with the features alone.
    takes_other_columns: ClassVar[bool] = False
    # Before the first call, a task sets this to make the scorer use the GPU that falls to that context.
    gpu_of: WorkerContext | None = None
    features: Sequence[str]  # In the order of the network's inputs.
    files: Mapping[str, Blob] = {}  # The network, if it travels beside the scorer's pickle.
    # Whether zeros stand in for the weights in large files. Such a scorer shows shapes, and not values.
    is_hollow = False

    @abstractmethod
    def __call__(self, batch: Mapping[str, Array]) -> Sequence[Array]:
        """Return an array for each output, with rows on its first axis."""

    @abstractmethod
    def load(self) -> None:
        """Import the network's libraries and load it now, which the first call would otherwise do."""

    @abstractmethod
    def likely_shapes(self) -> Sequence[Shape | None]:
        """Return the row shape that the network expects of each feature, as far as it tells."""

    def predict(self, batch: Mapping[str, Array], outputs: int | None = None) -> list[Array]:
        """Call the network, and check that each output has a value for each row and that ``outputs`` came."""
        batch = FlattenStructs(self.features)(dict(batch))  # A model that no fit made has no such step.
        if not self.takes_other_columns:
            if missing := [name for name in self.features if name not in batch]:
                raise ValueError(
                    f"The transformed rows have the columns {list(batch)}, and lack the features {missing}. "
                    "Return them from the transformation."
                )
            batch = {
                name: batch[name]
                for name in (*self.features, *filter(lambda name: is_mask(batch[name]), batch))
            }
        rows = row_count(batch)
        # A network that squeezes its output loses the batch axis of a single row.
        values = [
            each.reshape(1, -1) if rows == 1 and each.shape[:1] != (1,) else each for each in self(batch)
        ]
        if outputs not in (None, len(values)):
            raise ValueError(
                f"The network has {len(values)} outputs, but the model has {outputs} output columns. Give "
                "label_columns and setOutputCols one name for each output."
            )
        for each in values:
            if each.shape[:1] != (rows,):
                raise ValueError(
                    f"The network gave an output of shape {each.shape} for {rows} rows. Its first axis must "
                    "be the batch's."
                )
        return values

    def output_kind(self, batch: Mapping[str, Array]) -> str | None:
        """Name what the network's last activation makes, such as "logits", if a call on ``batch`` shows."""
        return None

    def export_onnx(self, batch: Mapping[str, Array], path: Path) -> None:
        """Write the call as ONNX, with the columns of ``batch`` as ``input_0``, ``input_1`` and so on."""
        raise NotImplementedError(f"{type(self).__name__} has no ONNX exporter.")

    def output_layouts(self, batch: Mapping[str, Array], labels: Sequence[str]) -> list[Layout]:
        """Describe each output, by trying the network on ``batch``."""
        return find_layouts(self.predict, batch, self.features, labels)


@dataclass(frozen=True)
class PackedScorer:
    """A snapshot of a scorer, which each process unpickles once."""

    digest: str
    data: bytes = field(repr=False)  # Empty if Spark hands it to each executor as a file.
    takes_other_columns: bool
    use_gpu: bool
    files: Mapping[str, Blob]
    is_hollow: bool  # Whether its copies are, because the driver must not read the weights.

    @classmethod
    def of(cls, scorer: Scorer, *, use_gpu: bool = False) -> PackedScorer:
        bare = copy.copy(scorer)
        bare.files = {}
        data = pickling.dump_payload(bare)
        digest = hashlib.sha256(data).hexdigest()
        return cls(digest, data, scorer.takes_other_columns, use_gpu, scorer.files, scorer.is_hollow)

    @property
    def is_large(self) -> bool:
        """Whether the network is better sent as files than in a message."""
        return len(self.data) + sum(each.size for each in self.files.values()) > _SMALL_BYTES

    @cached_property
    def files_key(self) -> str:
        listing = sorted((name, each.sha256) for name, each in self.files.items())
        return hashlib.sha256(repr(listing).encode()).hexdigest()

    def copy(self, *, is_hollow: bool | None = None) -> Scorer:
        """Unpickle a new scorer, which uses the CPU."""
        scorer = cast(Scorer, pickling.load_payload(self.data) if self.data else load_sent(self.digest))
        scorer.files, scorer.is_hollow = self.files, self.is_hollow if is_hollow is None else is_hollow
        return scorer

    def shared(self) -> Scorer:
        """Return this process's scorer, for use in a Spark task."""
        context = _context_of_task() if self.use_gpu else None
        # Spark reuses a Python process for tasks that have other GPUs.
        key = self.digest + self.files_key, None if context is None else context.gpus
        with _loading:
            if key not in _loaded:
                if len(_loaded) == _KEPT_PER_PROCESS:
                    _loaded.popitem(last=False)
                    gc.unfreeze()
                    gc.collect()
                with _kept_from_collections():
                    scorer = self.copy(is_hollow=False)
                    scorer.gpu_of = context
                    if any(isinstance(each, StoredBlob) for each in self.files.values()):
                        scorer.files = on_this_host(self.files, self.files_key)
                    if context is None:  # For a GPU the first call loads, because it selects the device.
                        scorer.load()
                _loaded[key] = scorer
            _loaded.move_to_end(key)
            return _loaded[key]


@contextlib.contextmanager
def _kept_from_collections() -> Iterator[None]:
    """Have the garbage collector walk only once over what the block makes, such as a framework's modules.

    It would otherwise do so many times during the imports, and pyspark runs it after every task.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.collect()  # Garbage that is frozen would stay, and it may hold a copy of the weights.
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


def layouts_on_worker(packed: PackedScorer, batch: Mapping[str, Array], job: Job) -> Outcome | None:
    """Take a trainer's place in a launch, and return the outputs' layouts as rank 0 finds them."""
    if (context := worker_context.current()).rank != 0:
        return None

    def measure(gpu_of: WorkerContext | None, *, is_hollow: bool) -> Outcome:
        scorer = packed.copy(is_hollow=is_hollow)
        scorer.gpu_of = gpu_of
        return Outcome(scorer.output_layouts(batch, job.label_cols), None)

    gpu_of = context if job.use_gpu else None
    # A network that was sharded may be too large for one GPU, and any network may refuse weights of zero.
    for each in (gpu_of, None) if packed.is_hollow else ():
        with contextlib.suppress(Exception):
            return measure(each, is_hollow=True)
    return measure(gpu_of, is_hollow=False)


def sent_name(digest: str) -> str:
    """Name the file in which Spark hands the payload with this digest to each executor."""
    return f"horovod-spark-ext-{digest}.model"


def sent_path(digest: str) -> Path:
    """Locate that file, in a Spark task or a classic driver."""
    from pyspark import SparkFiles  # A client may be installed without it.

    return Path(SparkFiles.get(sent_name(digest)))


def load_sent(digest: str) -> Any:
    """Unpickle that file, in a Spark task."""
    return pickling.load_payload(sent_path(digest).read_bytes())


class SentBlob(Blob):
    """A file that Spark has handed to each executor."""

    def as_file(self) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(sent_path(self.sha256))


def carried(value: T) -> T:
    """Pickle ``value`` with our pickler, which sends edited modules too, behind a stand-in for pyspark's."""
    recipe = pickling.load_payload, (pickling.dump_payload(value),)
    return cast(T, pickling.Reduced(recipe))


def _context_of_task() -> WorkerContext:
    """The partition's number stands in for a rank, to spread tasks over GPUs that Spark did not assign."""
    from pyspark import TaskContext

    task = TaskContext.get()
    if task is None:
        return WorkerContext()
    assigned, number = task.resources().get("gpu"), task.partitionId()
    gpus = tuple(assigned.addresses) if assigned else ()
    return WorkerContext(rank=number, local_rank=number, in_driver=False, gpus=gpus)


def check_lengths(
    scorer: Callable[[], Scorer],
    batch: Mapping[str, Array],
    features: Sequence[str],
    trained: Mapping[str, Shape],
    transformation: Transformation | None,
) -> None:
    """Raise if a feature has a length of 1 that the network takes only by broadcasting it.

    Any other wrong length makes the network itself raise. A network that really takes any length also takes
    one that is neither 1 nor the trained one, so it is tried on such a length.
    """
    others = {
        name: shape
        for name in features
        if name in trained
        and name in batch
        and isinstance(batch[name], np.ndarray)
        and not is_ragged(batch[name])
        if (shape := _another_shape(batch[name].shape[1:], trained[name])) is not None
    }
    if not others:
        return
    trial = {name: values.copy() for name, values in batch.items()}
    for name, shape in others.items():
        values = batch[name] if batch[name].ndim > len(shape) else batch[name].reshape(-1, *[1] * len(shape))
        trial[name] = np.broadcast_to(values, (len(values), *shape)).copy()
    network = scorer()
    try:
        trial = trial if transformation is None else transformation(trial)
        if row_count(trial):
            network.predict(trial)
    except Exception as error:
        name = next(iter(others))
        raise ValueError(
            f"Column {name!r} has shape {batch_shape(batch[name].shape[1:])}, but the model was trained on "
            f"{batch_shape(trained[name])} and takes no other length. Assemble the column as for the fit."
        ) from error


def _another_shape(given: Shape, trained: Shape) -> Shape | None:
    """Return ``given`` with a third length on each axis that has shrunk to 1, or None if no axis has."""
    if len(given) != len(trained):
        if math.prod(given) != 1 or len(given) > len(trained):
            return None
        given = (1,) * len(trained)
    shape = tuple(
        (3 if old == 2 else 2) if new == 1 and old > 1 else new
        for new, old in zip(given, trained, strict=True)
    )
    return None if shape == given else shape


def is_ragged(values: Array) -> bool:
    """Tell whether a column holds an array of its own for each row."""
    return values.dtype.kind == "O" and values.size > 0 and isinstance(values.flat[0], np.ndarray)
