"""The parts of one step: the batch that is drawn, the compiled function, and the back end's engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.keras.configs import untraced
from horovod_spark_ext.keras.datamodule import Datasets
from horovod_spark_ext.keras.inputs import as_array, as_tensors
from horovod_spark_ext.keras.internals import replaced
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.weighting import WeightRange, check_sample_weights

# A transformation that drops rows can give validation batches of every size.
_MAX_TRACES = 6


class Engine(ABC):
    """What differs between Keras's back ends on a worker."""

    collectives: Collectives

    def prepare(self, model: Any) -> None:
        """Make ``model`` ready for gradients that ``average`` has averaged."""
        if self.collectives.size > 1:
            model.jit_compile = False  # A compiled graph cannot hold an op that runs between processes.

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
    def placeholders(self, data: Any) -> Iterable[Any]:
        """An endless dataset for Keras's ``fit`` to loop over, in place of batches like ``data``."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the back end's own generator for an epoch."""

    @abstractmethod
    def random_state(self) -> list[Any]:
        """The state of the back end's own generators, as arrays."""

    @abstractmethod
    def set_random_state(self, state: Sequence[Any]) -> None:
        """Restore what ``random_state`` returned."""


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
        for values in (as_array(each) for each in keras.tree.flatten(batch[2:]) if each is not None):
            least, greatest = self._weights or (0.0, 0.0)
            self._weights = WeightRange(min(least, float(values.min())), max(greatest, float(values.max())))
        return as_tensors(batch)

    def check_weights(self, collectives: Collectives, *, has_seen_all: bool) -> None:
        """Refuse sample weights that are negative, or all 0. Every rank must call it."""
        ranges = [each for each in collectives.allgather_object(self._weights) if each is not None]
        check_sample_weights(self._weight_col or "sample_weight", ranges, has_seen_all=has_seen_all)

    def require_weights(self) -> None:
        """Refuse a data module that leaves out the weights that the user has named."""
        if self._weight_col is not None and (*self._next(), None, None)[2] is None:
            raise ValueError(
                f"sample_weight_col {self._weight_col!r} would have no effect: the data module's batches "
                "have no weights. Yield (x, y, sample_weight), or leave sample_weight_col out."
            )

    def close(self) -> None:
        """Drop the feed. Its tf.data threads would otherwise live until the model is collected."""
        del self.feed

    def rewind(self) -> None:
        """Skip the rest of a validation that was cut short, so that the next one starts at its beginning."""
        while self.feed.drawn % self.feed.steps:
            self.draw()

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
        self.for_any_size = self._compile()

    def __call__(self, data: Any) -> Any:
        if not self._by_size:
            return self._engine.step(self.for_any_size, data)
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
