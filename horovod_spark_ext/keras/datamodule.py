"""The data module that ``KerasEstimator`` uses by default."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from data_loaders.numpy_data_loaders import NumpyAsyncDataLoader, NumpyInfiniteAsyncDataLoader
from horovod_spark_ext.training.data_module import DataModule, ReaderDataModule
from horovod_spark_ext.training.feed import Feed

__all__ = ["NVTabularDataModule", "PetastormDataModule"]


class PetastormDataModule(ReaderDataModule):
    """This package's readers and loaders, as endless datasets of ``(x, y)`` or ``(x, y, sample_weight)``.

    They are ``tf.data`` datasets on the TensorFlow back end, and generators of arrays on the torch one.
    Without the estimator's ``make_dataset`` there is no model to lay them out for, and batches are columns.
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

    def train_data(self) -> Iterable[Any]:
        return self._dataset(training=True)

    def val_data(self) -> Iterable[Any]:
        return self._dataset(training=False)

    def _dataset(self, *, training: bool) -> Iterable[Any]:
        from horovod_spark_ext.keras.training.steps import Datasets

        prefetch = self.tensorflow_dataset_prefetch_buffer_size
        if self.make_dataset is None:
            return self._loader(training=training)
        if isinstance(self.make_dataset, Datasets):
            steps = self.steps_per_epoch_train if training else self.steps_per_epoch_val
            return self.make_dataset.of(
                Feed(self._loader(training=training), steps, training=training), prefetch
            )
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
    """Not offered. It can be imported, so that a program that names it gets an explanation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise self.refusal()

    @staticmethod
    def refusal() -> ValueError:
        return ValueError(
            "horovod_spark_ext does not offer NVTabular. Leave data_module out to use the built-in reader, "
            "or write a DataModule around NVTabular's loader."
        )

    def train_data(self) -> Any:
        raise self.refusal()

    def val_data(self) -> Any:
        raise self.refusal()
