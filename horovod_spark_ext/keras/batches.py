"""From loaders and readers to the batches of a fit."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from data_loaders import BatchReader, ValidationReader
from data_loaders.numpy_data_loaders import NumpyDataLoader
from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.keras.layout import Layout, as_tensors
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.weighting import WeightRange, check_sample_weights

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
