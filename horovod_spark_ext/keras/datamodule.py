"""The data modules of ``KerasEstimator``. Importing them does not import Keras."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from data_loaders import BatchReader, ValidationReader
from data_loaders.numpy_data_loaders import (
    NumpyAsyncDataLoader,
    NumpyDataLoader,
    NumpyInfiniteAsyncDataLoader,
)
from horovod_spark_ext.training.data_module import DataModule, ReaderDataModule
from horovod_spark_ext.training.feed import Feed

__all__ = ["NVTabularDataModule", "PetastormDataModule"]

NO_NVTABULAR = (
    "horovod_spark_ext does not offer NVTabular. Leave data_module out to use the built-in reader, "
    "or write a DataModule around NVTabular's loader."
)
_SHUFFLED_BATCHES = 32


class PetastormDataModule(ReaderDataModule):
    """This package's readers and loaders, as endless datasets of ``(x, y)`` or ``(x, y, sample_weight)``.

    They are ``tf.data`` datasets on the TensorFlow back end, and generators of arrays on the torch one.

    Args:
        make_dataset: Turns a reader into a dataset. The estimator passes it. With None, batches are columns.
        tensorflow_dataset_prefetch_buffer_size: The batches that ``tf.data`` prefetches. With 0 it chooses.
        *args, **kwargs: As in ``DataModule``.
    """

    _endless_loader = NumpyInfiniteAsyncDataLoader
    _finite_loader = NumpyAsyncDataLoader

    def __init__(
        self,
        *args: Any,
        make_dataset: Any = None,
        tensorflow_dataset_prefetch_buffer_size: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.make_dataset = make_dataset
        self.tensorflow_dataset_prefetch_buffer_size = tensorflow_dataset_prefetch_buffer_size

    def _loader(self, *, training: bool) -> Iterable[Any]:
        prefetch = self.tensorflow_dataset_prefetch_buffer_size
        if self.make_dataset is None:
            return super()._loader(training=training)
        if isinstance(self.make_dataset, Datasets):
            steps = self.steps_per_epoch_train if training else self.steps_per_epoch_val
            feed = Feed(super()._loader(training=training), steps, training=training)
            return self.make_dataset.of(feed, prefetch)
        # A subclass has put a function of its own in its place.
        dataset: Iterable[Any] = self.make_dataset(
            self.train_reader if training else self.val_reader,
            self.train_batch_size if training else self.val_batch_size,
            True,
            shuffle=training and self.shuffle,
            cache=self.inmemory_cache_all,
            tensorflow_dataset_prefetch_buffer_size=prefetch,
        )
        return dataset


class NVTabularDataModule(DataModule):
    """Raises ``ValueError``. It can be imported so that a program that names it gets an explanation."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NVTabularDataModule:
        raise ValueError(NO_NVTABULAR)


class Datasets:
    """Makes endless datasets of ``(x, y[, sample_weight])``: ``tf.data`` on TensorFlow, else generators."""

    def __init__(self, layout: Callable[[Mapping[str, Any]], tuple[Any, ...]]) -> None:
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
        if cache and reader.num_epochs is not None and getattr(reader, "augment_fn", None) is None:
            loader = list(loader)
        return self.of(Feed(loader, 1, training=True), tensorflow_dataset_prefetch_buffer_size)

    def of(self, feed: Feed, prefetch: int) -> Iterable[Any]:
        import keras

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
            if values is None:  # Weighted rows that have no labels.
                return tf.type_spec_from_value(None)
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
