"""From loaders and readers to the batches of a fit."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras

from data_loaders import BatchReader, ValidationReader
from data_loaders.numpy_data_loaders import NumpyDataLoader
from horovod_spark_ext.keras.layout import Layout, as_tensors
from horovod_spark_ext.training.feed import Feed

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

    def __init__(self, feed: Feed, datasets: Datasets) -> None:
        self.feed, self._datasets = feed, datasets

    def peek(self) -> Any:
        try:
            batch = self.feed.peek()
        except Exception:
            if self._datasets.error is None:
                raise
            raise self._datasets.error from None
        if isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
            batch = self._datasets.layout(batch if isinstance(batch, Mapping) else batch._asdict())
        return as_tensors(tuple(batch))

    def draw(self) -> Any:
        batch = self.peek()
        self.feed.draw()
        return batch

    def close(self) -> None:
        """Let go of the feed. Its tf.data threads would otherwise live until the model is collected."""
        del self.feed

    def rewind(self) -> None:
        """A validation that was cut short must not shift the next one."""
        while self.feed.drawn % self.feed.steps:
            self.draw()
