"""Loaders that yield `{column: array}`, for Keras or any other framework. They do not import torch.

The PyTorch loaders subclass them to convert each batch.
"""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from data_loaders.arguments import optional_whole_number, whole_number
from data_loaders.async_mixin import AsyncDataLoaderMixin
from data_loaders.base import BaseDataLoader
from data_loaders.decode.rows import Rows, join, longest_columns, read_batches, restacked, row_count, take
from data_loaders.decode.sequences import narrowed
from data_loaders.reading.global_readers import GlobalBatchReader

__all__ = [
    "NumpyAsyncDataLoader",
    "NumpyDataLoader",
    "NumpyInfiniteAsyncDataLoader",
    "NumpyInfiniteDataLoader",
]

logger = logging.getLogger(__name__)


class _ReaderLoader(BaseDataLoader):
    def __init__(
        self, reader: Any, batch_size: int, name: str, limit_step_per_epoch: int, verbose: bool
    ) -> None:
        self._check_reader(reader)
        self.reader = reader
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.name = name
        self.limit_step_per_epoch = whole_number("limit_step_per_epoch", limit_step_per_epoch, -1)
        self.verbose = verbose
        self._shuffle_seed: int = getattr(reader, "seed", None) or 0

    def _check_reader(self, reader: Any) -> None:
        """Raise if this kind of loader cannot use `reader`."""

    def _convert(self, batch: Rows) -> Any:
        """Give a dict of arrays the framework's types. Runs on the prefetching thread, if there is one."""
        return batch

    def _log_epoch(self) -> None:
        level = logging.INFO if self.verbose else logging.DEBUG
        logger.log(level, "%s starts an epoch of %s batches", self._label, len(self) or "all remaining")

    @property
    def _label(self) -> str:
        return self.name or type(self).__name__


class NumpyDataLoader(_ReaderLoader):
    """An epoch runs to `limit_step_per_epoch` batches or to the reader's end. A spent reader is reset.

    With a limit, the next epoch goes on from the first unseen row. Without one, each epoch over a finite
    reader is the whole of it, even after an epoch that was left early.

    Args:
        reader: Anything with the members of a Petastorm reader, of rows or of batches.
        batch_size: Rows in a batch. The reader's last batch may be short.
        shuffling_queue_capacity: Rows to mix at a time, seeded by the reader's `seed`. 0 keeps the order.
        name: For logs and errors.
        limit_step_per_epoch: Batches in an epoch, which is also `len()`. -1 means no limit, and `len()` 0.
        verbose: Log each epoch at INFO.
    """

    def __init__(
        self,
        reader: Any,
        batch_size: int,
        shuffling_queue_capacity: int,
        name: str = "",
        limit_step_per_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        super().__init__(reader, batch_size, name, limit_step_per_epoch, verbose)
        self.shuffling_queue_capacity = whole_number("shuffling_queue_capacity", shuffling_queue_capacity, 0)
        self._keeps_position = limit_step_per_epoch != -1 or getattr(reader, "num_epochs", 1) is None
        self._reader_batches: Iterator[Rows] = iter(())
        self._reader_passes = 0
        self._reader_error: Exception | None = None

    def __len__(self) -> int:
        return max(self.limit_step_per_epoch, 0)

    def _iterate(self) -> Iterator[Any]:
        self._log_epoch()
        limit = None if self.limit_step_per_epoch == -1 else self.limit_step_per_epoch
        for batch in islice(self._remaining_batches(), limit):
            yield self._convert(batch)

    def _remaining_batches(self) -> Iterator[Rows]:
        # An error ends the generator of batches, which would otherwise look like a finished reader.
        if self._reader_error is not None:
            raise self._reader_error
        try:
            if not self._keeps_position:
                # A Petastorm reader can be reset only at its end.
                for _ in self._reader_batches:
                    pass
            if (batch := next(self._reader_batches, None)) is None:
                self._reader_batches = self._start_reader()
                batch = next(self._reader_batches, None)
            while batch is not None:
                yield batch
                batch = next(self._reader_batches, None)
        except Exception as error:
            self._reader_error = error
            raise

    def _start_reader(self) -> Iterator[Rows]:
        finite = getattr(self.reader, "num_epochs", 1) is not None
        if finite and getattr(self.reader, "last_row_consumed", False):
            self.reader.reset()
        self._reader_passes += 1
        seed = (self._shuffle_seed, self._reader_passes)
        return read_batches(self.reader, self.batch_size, self.shuffling_queue_capacity, seed)


class NumpyInfiniteDataLoader(NumpyDataLoader):
    """Epochs are consecutive slices of an endless reader: no row is lost or repeated between them."""

    def _check_reader(self, reader: Any) -> None:
        if reader.num_epochs is not None:
            raise ValueError(
                f"{type(self).__name__} needs an endless reader, but this one has "
                f"num_epochs={reader.num_epochs!r}. Make the reader with num_epochs=None, or use a loader "
                "without 'Infinite' in its name."
            )


class NumpyAsyncDataLoader(AsyncDataLoaderMixin, NumpyDataLoader):
    """`NumpyDataLoader` with prefetching. Pass arguments by keyword."""


class NumpyInfiniteAsyncDataLoader(AsyncDataLoaderMixin, NumpyInfiniteDataLoader):
    """`NumpyInfiniteDataLoader` with prefetching. Pass arguments by keyword."""


class InMemoryLoader(_ReaderLoader):
    """Loads `limit_step_per_epoch` batches when it is made, stops the reader, and replays them.

    A reader that ends sooner gives shorter epochs. Batches are copies, so a model may change them in place.

    Args:
        reader, batch_size, name, limit_step_per_epoch, verbose: As for `NumpyDataLoader`.
        num_epochs: Epochs to serve; one more is an error. None means any number.
        shuffle: Deal the rows anew in each epoch, seeded by the reader's `seed`.

    Raises:
        ValueError: `limit_step_per_epoch` is not given, or the reader has an `augment_fn`.
    """

    def __init__(
        self,
        reader: Any,
        batch_size: int,
        num_epochs: int | None,
        name: str = "",
        shuffle: bool = False,
        limit_step_per_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        super().__init__(reader, batch_size, name, limit_step_per_epoch, verbose)
        if limit_step_per_epoch == -1:
            raise ValueError(
                f"{type(self).__name__} holds batch_size * limit_step_per_epoch rows in memory, but got "
                "limit_step_per_epoch=-1. Pass the number of batches in an epoch."
            )
        if getattr(reader, "augment_fn", None) is not None:
            raise ValueError(
                f"{type(self).__name__} replays the batches that it read once, so augment_fn would never "
                "draw again. Use another loader, with inmemory_cache_all=True to keep the rows in memory."
            )
        self.num_epochs = optional_whole_number("num_epochs", num_epochs, 1)
        self.shuffle = shuffle
        self._epochs_started = 0
        try:
            batches = list(islice(read_batches(reader, batch_size, 0, ()), limit_step_per_epoch))
        finally:
            reader.stop()
        self._batch_ends = np.cumsum([row_count(batch) for batch in batches], dtype=np.int64)
        self._held_rows = join(batches)

    def __len__(self) -> int:
        return len(self._batch_ends)

    def _iterate(self) -> Iterator[Any]:
        if self._epochs_started == self.num_epochs:
            raise RuntimeError(
                f"{self._label} has served its num_epochs={self.num_epochs} epochs. "
                "Pass a larger number, or None for no limit."
            )
        self._epochs_started += 1
        self._log_epoch()
        order = np.arange(row_count(self._held_rows))
        batches = np.split(order, self._batch_ends)[:-1]  # These are views, so shuffling `order` deals them.
        generator = np.random.default_rng((self._shuffle_seed, self._epochs_started))
        if self.shuffle and isinstance(self.reader, GlobalBatchReader):
            batches = self.reader.dealt_anew(batches, generator)
        elif self.shuffle:
            generator.shuffle(order)
        for rows in batches:
            yield self._convert(
                narrowed(restacked(take(self._held_rows, rows)), longest_columns(self.reader))
            )
