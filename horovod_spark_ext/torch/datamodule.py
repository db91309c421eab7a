"""Data modules for ``TorchEstimator``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from data_loaders.pytorch_data_loaders import PytorchAsyncDataLoader, PytorchInfiniteAsyncDataLoader
from horovod_spark_ext.training.data_module import ReaderDataModule

__all__ = ["MapIterable", "PetastormDataModule"]


class PetastormDataModule(ReaderDataModule):
    """The default data module of ``TorchEstimator``: this package's readers and async loaders.

    Subclass it to change the batches. It takes the keywords of ``DataModule``, which the estimator supplies.
    """

    _endless_loader = PytorchInfiniteAsyncDataLoader
    _finite_loader = PytorchAsyncDataLoader


class MapIterable:
    """Applies a function to each item of an iterable, over several passes.

    Args:
        data: The items. It is iterated once for each pass.
        epochs: The number of passes. None repeats ``data`` until a pass yields nothing.
        map_fn: Turns an item into what is yielded. None yields the items as they are.
    """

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
