"""Loaders that yield `{column: array}`, for Keras or any other framework. They do not import torch."""

from data_loaders.async_mixin import AsyncDataLoaderMixin
from data_loaders.reader_loaders import InfiniteLoader, StreamingLoader

__all__ = [
    "NumpyAsyncDataLoader",
    "NumpyDataLoader",
    "NumpyInfiniteAsyncDataLoader",
    "NumpyInfiniteDataLoader",
]


class NumpyDataLoader(StreamingLoader):
    """An epoch runs to `limit_step_per_epoch` batches or to the reader's end. A spent reader is reset."""


class NumpyInfiniteDataLoader(InfiniteLoader, NumpyDataLoader):
    """Epochs are consecutive slices of an endless reader: no row is lost or repeated between them."""


class NumpyAsyncDataLoader(AsyncDataLoaderMixin, NumpyDataLoader):
    """`NumpyDataLoader` with prefetching. Pass arguments by keyword."""


class NumpyInfiniteAsyncDataLoader(AsyncDataLoaderMixin, NumpyInfiniteDataLoader):
    """`NumpyInfiniteDataLoader` with prefetching. Pass arguments by keyword."""
