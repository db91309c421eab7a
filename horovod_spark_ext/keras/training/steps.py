"""The steps that Keras's ``fit`` runs, on batches that we draw for it."""

# MERGED What differs between Keras's back ends on a worker.
# MERGED From loaders and readers to the batches of a fit.

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from types import MethodType
from typing import Any

import keras
import numpy as np

from data_loaders import BatchReader, ValidationReader
from data_loaders.numpy_data_loaders import NumpyDataLoader
from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.keras.inputs import Layout, as_tensors
from horovod_spark_ext.keras.internals import replaced
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.weighting import WeightRange, check_sample_weights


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
        from horovod_spark_ext.keras.training.tensorflow_engine import open_tensorflow

        return open_tensorflow(job, context)
    from horovod_spark_ext.keras.training.torch_engine import open_torch

    return open_torch(job, context)


# A transformation that drops rows can give validation batches of every size.
_MAX_TRACES = 6


def untraced(model: Any, name: str) -> Callable[[Any], Any]:
    """The model's step of that name, without the ``tf.function`` that the user may have put around it."""
    step: Callable[[Any], Any] = getattr(model, name)
    if (function := getattr(getattr(type(model), name), "python_function", None)) is None:
        return step
    import tensorflow as tf

    # The step may branch on a tensor. Like tf.function, this leaves alone what it cannot convert.
    with suppress(Exception):
        function = tf.autograph.to_graph(function)
    return MethodType(function, model)


class Steps:
    """Keras's own compiled ``train_step`` or ``test_step``, as a function of one batch."""

    def __init__(
        self, model: Any, engine: Engine, phase: str, first: Any, step: Callable[[Any], Any] | None = None
    ) -> None:
        """``step`` is compiled in place of the model's, if it is given.

        If the ``first`` batch has several labels, this compiles once for each batch size. Keras weights each
        output's loss by the batch's static size, which a graph for several sizes lacks.
        """
        self._model, self._engine, self._phase = model, engine, phase
        # A tf.function of the user's may ask for XLA, which cannot hold an op that runs between processes.
        self._step = step or (untraced if engine.collectives.size > 1 else getattr)(model, f"{phase}_step")
        self._by_size = len(keras.tree.flatten(first[1:2])) > 1 and keras.config.backend() == "tensorflow"
        self._functions: dict[int | None, Callable[[Any], Any]] = {}
        self.stock = self._compile()

    def __call__(self, data: Any) -> Any:
        if not self._by_size:
            return self._engine.step(self.stock, data)
        rows = keras.tree.flatten(data)[0].shape[0]
        if rows not in self._functions:
            # All ranks must train in a graph or none, so only validation may fall back on eager steps.
            if self._phase == "test" and len(self._functions) == _MAX_TRACES:
                return self._step(data)
            self._functions[rows] = self._compile()
        return self._engine.step(self._functions[rows], data)

    def _compile(self) -> Callable[[Any], Any]:
        attribute = f"{self._phase}_function"
        installed = getattr(self._model, attribute)
        with replaced(self._model, f"{self._phase}_step", self._step):
            getattr(self._model, f"make_{attribute}")(force=True)
        function: Callable[[Any], Any] = getattr(self._model, attribute)
        setattr(self._model, attribute, installed)
        return function


_SHUFFLED_BATCHES = 32


class Datasets:
    """Makes endless datasets of ``(x, y[, sample_weight])``: ``tf.data`` on TensorFlow, else generators."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        # tf.data would wrap a loader's exception in one of its own, so it is kept here and the dataset ends.
        self.error: Exception | None = None

    def __call__(
        self,
        reader: Any,
        batch_size: int,
        is_batch_reader: bool = True,
        shuffle: bool = True,
        cache: bool = False,
        tensorflow_dataset_prefetch_buffer_size: int = 0,
    ) -> Iterable[Any]:
        """A data module's ``make_dataset``. A reader says for itself whether it yields batches.

        ``shuffle`` mixes the rows of 32 batches at a time. ``cache`` replays a finite reader from memory.
        """
        mixes = shuffle and not isinstance(reader, BatchReader | ValidationReader)
        loader: Iterable[Any] = NumpyDataLoader(reader, batch_size, batch_size * _SHUFFLED_BATCHES * mixes)
        if cache and reader.num_epochs is not None:
            loader = list(loader)
        return self.of(Feed(loader, 1, training=True), tensorflow_dataset_prefetch_buffer_size)

    def of(self, feed: Feed, prefetch: int) -> Iterable[Any]:
        first = self.layout(feed.peek())
        if keras.config.backend() != "tensorflow":
            return (self.layout(feed.draw()) for _ in itertools.count())
        import tensorflow as tf

        def generate() -> Iterator[Any]:
            try:
                while self.error is None:
                    yield self.layout(feed.draw())
            except Exception as error:
                self.error = error

        def spec(values: Any) -> Any:
            dtype = tf.string if values.dtype.kind in "OSU" else values.dtype
            return tf.TensorSpec([None] * values.ndim, dtype)

        signature = keras.tree.map_structure(spec, first)
        dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
        # The autotuner's thread can sleep through the iterator's end, and then blocks its deletion for up to
        # a minute. The prefetch buffer sizes itself without it.
        options = tf.data.Options()
        options.autotune.enabled = False
        prefetched: Iterable[Any] = dataset.with_options(options).prefetch(prefetch or tf.data.AUTOTUNE)
        return prefetched


class Batches:
    """A feed's batches as tensors, whether the data module gave tuples or columns."""

    def __init__(self, feed: Feed, datasets: Datasets, weight_col: str | None) -> None:
        self.feed, self._datasets, self._weight_col = feed, datasets, weight_col
        self._weights: WeightRange | None = None  # Of all the batches that have been drawn.

    def peek(self) -> Any:
        return as_tensors(self._next())

    def draw(self) -> Any:
        batch = self._next()
        self.feed.draw()
        for each in keras.tree.flatten(batch[2:]):
            if each is not None:
                values = keras.ops.convert_to_numpy(each) if keras.ops.is_tensor(each) else np.asarray(each)
                least, greatest = self._weights or (0.0, 0.0)
                self._weights = WeightRange(
                    min(least, float(values.min())), max(greatest, float(values.max()))
                )
        return as_tensors(batch)

    def check_weights(self, collectives: Collectives, *, has_seen_all: bool) -> None:
        """Refuse sample weights that are negative, or all 0. Every rank must call it."""
        ranges = [each for each in collectives.allgather_object(self._weights) if each is not None]
        check_sample_weights(self._weight_col or "sample_weight", ranges, has_seen_all=has_seen_all)

    def _next(self) -> tuple[Any, ...]:
        try:
            batch = self.feed.peek()
        except Exception:
            if self._datasets.error is None:
                raise
            raise self._datasets.error from None
        if isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
            return self._datasets.layout(batch if isinstance(batch, Mapping) else batch._asdict())
        return tuple(batch)

    def require_weights(self) -> None:
        """Refuse a data module that leaves out the weights that the user has named."""
        if self._weight_col is not None and (*self._next(), None, None)[2] is None:
            raise ValueError(
                f"sample_weight_col {self._weight_col!r} would have no effect: the data module's batches "
                "have no weights. Yield (x, y, sample_weight), or leave sample_weight_col out."
            )

    def close(self) -> None:
        """Let go of the feed. Its tf.data threads would otherwise live until the model is collected."""
        del self.feed

    def rewind(self) -> None:
        """A validation that was cut short must not shift the next one."""
        while self.feed.drawn % self.feed.steps:
            self.draw()
