"""Loaders that yield `{column: tensor}`.

Tensors keep the reader's types, except that bool arrives as uint8, uint16 as int32, and uint32 and uint64 as
int64. Text, bytes and rows of uneven shape arrive as lists.
"""

from collections.abc import Callable
from typing import Any

from data_loaders.async_mixin import AsyncDataLoaderMixin
from data_loaders.decode.rows import Rows
from data_loaders.numpy_data_loaders import InMemoryLoader, NumpyDataLoader, NumpyInfiniteDataLoader
from data_loaders.petastorm.pytorch import BatchedDataLoader
from data_loaders.tensors import to_tensors
from data_loaders.user_warnings import warn

__all__ = [
    "PetastormBatchedDataLoader",
    "PytorchAsyncDataLoader",
    "PytorchDataLoader",
    "PytorchInfiniteAsyncDataLoader",
    "PytorchInfiniteDataLoader",
    "PytorchInmemAsyncDataLoader",
    "PytorchInmemDataLoader",
]


class _TensorBatches:
    def _convert(self, batch: Rows) -> Any:
        return to_tensors(batch)


class PytorchDataLoader(_TensorBatches, NumpyDataLoader):
    """An epoch runs to `limit_step_per_epoch` batches or to the reader's end. A spent reader is reset.

    It takes the arguments of `NumpyDataLoader`, and gives tensors.
    """


class PytorchInfiniteDataLoader(PytorchDataLoader, NumpyInfiniteDataLoader):
    """Epochs are consecutive slices of an endless reader: no row is lost or repeated between them."""


class PytorchInmemDataLoader(_TensorBatches, InMemoryLoader):
    """Loads `limit_step_per_epoch` batches when it is made, stops the reader, and replays them.

    Args:
        reader, batch_size, name, limit_step_per_epoch, verbose: As for `NumpyDataLoader`.
        num_epochs: Epochs to serve. None means any number.
        shuffle: Deal the rows anew in each epoch, seeded by the reader's `seed`.

    Raises:
        ValueError: `limit_step_per_epoch` is not given, or the reader has an `augment_fn`.
    """


class PytorchAsyncDataLoader(AsyncDataLoaderMixin, PytorchDataLoader):
    """`PytorchDataLoader` with prefetching. Pass arguments by keyword."""


class PytorchInfiniteAsyncDataLoader(AsyncDataLoaderMixin, PytorchInfiniteDataLoader):
    """`PytorchInfiniteDataLoader` with prefetching. Pass arguments by keyword."""


class PytorchInmemAsyncDataLoader(AsyncDataLoaderMixin, PytorchInmemDataLoader):
    """`PytorchInmemDataLoader` with prefetching. Pass arguments by keyword."""


class PetastormBatchedDataLoader(BatchedDataLoader):
    """Petastorm's `BatchedDataLoader`, with the keywords that an estimator gives a `data_loader_class`.

    An iteration is the whole reader: `name`, `limit_step_per_epoch` and `verbose` have no effect.
    """

    def __init__(
        self,
        reader: Any,
        batch_size: int = 1,
        transform_fn: Callable[[Any], Any] | None = None,
        shuffling_queue_capacity: int = 0,
        *,
        name: str = "",
        limit_step_per_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if name or limit_step_per_epoch != -1 or verbose:
            warn(
                "name, limit_step_per_epoch and verbose have no effect on PetastormBatchedDataLoader. "
                "PytorchDataLoader honours them."
            )
        super().__init__(reader, batch_size, transform_fn, shuffling_queue_capacity)
