"""Data modules for ``TorchEstimator``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from data_loaders.pytorch_data_loaders import PytorchAsyncDataLoader, PytorchInfiniteAsyncDataLoader
from horovod_spark_ext.training.data_module import ReaderDataModule

__all__ = ["MapIterable", "PetastormDataModule"]


class PetastormDataModule(ReaderDataModule):
    """The default data module: this package's readers under the infinite async loader."""

    _endless_loader = PytorchInfiniteAsyncDataLoader
    _finite_loader = PytorchAsyncDataLoader

    def train_data(self) -> Iterable[Any]:
        return self._loader(training=True)

    def val_data(self) -> Iterable[Any]:
        return self._loader(training=False)


class MapIterable:
    """``map_fn`` of each item of ``data``, over ``epochs`` passes; None repeats it while it has items."""

    def __init__(
        self, data: Iterable[Any], epochs: int | None = None, map_fn: Callable[[Any], Any] | None = None
    ) -> None:
        self.data, self.epochs, self.map_fn = data, epochs, map_fn

    def __iter__(self) -> Iterator[Any]:
        for _ in itertools.count() if self.epochs is None else range(self.epochs):
            is_spent = True
            for item in self.data:
                is_spent = False
                yield item if self.map_fn is None else self.map_fn(item)
            if is_spent:
                return
