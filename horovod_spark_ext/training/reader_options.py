"""From a dataset to one rank's readers and loaders."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from data_loaders import BatchReader, Dataset, Transformation, ValidationReader
from data_loaders.petastorm.engine import PetastormBatchReader, PetastormValidationReader
from data_loaders.reading.resampling import CheckedLoader
from horovod_spark_ext.training.feed import Cursor

DEFAULT_QUEUE_SIZE = 64
# A sparse vector's batch is dense, and 64 of those may not fit in memory.
_DEFAULT_QUEUE_BYTES = 256 << 20
_READERS: dict[str, tuple[type[BatchReader], type[ValidationReader]]] = {
    "native": (BatchReader, ValidationReader),
    "petastorm": (PetastormBatchReader, PetastormValidationReader),
}


@dataclass(frozen=True)
class ReaderOptions:
    """Everything that decides which rows a rank gets, in which order and batches."""

    train: Dataset
    val: Dataset | None
    batch_size: int
    val_batch_size: int
    train_steps: int
    val_steps: int
    exact_validation: bool = True
    rank: int = 0
    size: int = 1
    seed: int = 0
    start_row: int = 0
    resizes: tuple[tuple[int, int], ...] = ()
    passes: int | None = None
    shuffle: bool = True
    shuffle_buffer_size: int | None = None
    train_workers: int = 2
    val_workers: int = 2
    pool_type: str = "thread"
    inmemory_cache_all: bool = False
    transformation: Transformation | None = None
    loader_class: type[Any] | None = None
    train_queue_size: float | None = None
    val_queue_size: float | None = None
    debug: bool = False
    verbose: bool = False
    engine: str = "native"
    # Only on a worker, and only where the number of steps does not give the place in the rows.
    cursor: Cursor | None = None

    @property
    def is_mixed(self) -> bool:
        """Whether the training rows come from a shuffled copy, and so in another order than the files'."""
        return self.train._is_shuffled_copy

    def train_reader(self) -> BatchReader:
        return _READERS[self.engine][0](
            self.train,
            batch_size=self.batch_size,
            seed=self.seed,
            shuffle=self.shuffle,
            num_epochs=self.passes,
            start_row=self.start_row,
            resizes=self.resizes,
            shuffle_buffer_size=self.shuffle_buffer_size,
            workers_count=self.train_workers,
            **self._shared_arguments(),
        )

    def val_reader(self) -> ValidationReader:
        if self.val is None:
            raise ValueError("There is no validation data to read. Set validation on the estimator.")
        return _READERS[self.engine][1](
            self.val,
            batch_size=self.val_batch_size,
            steps=None if self.exact_validation else self.val_steps,
            workers_count=self.val_workers,
            **self._shared_arguments(),
        )

    def loader(self, reader: Any, *, training: bool, endless: type[Any], finite: type[Any]) -> Iterable[Any]:
        """The user's loader on ``reader``, else whichever of the framework's two suits it."""
        loader_class: Any = self.loader_class or (endless if reader.num_epochs is None else finite)
        steps = self.train_steps if training else self.val_steps
        queue_size = self.train_queue_size if training else self.val_queue_size
        if isinstance(queue_size, float):
            queue_size = max(1, int(queue_size * steps)) if queue_size else 0
        batch_size = self.batch_size if training else self.val_batch_size
        if queue_size is None:
            batch_bytes = batch_size * sum(column.row_bytes for column in self.train.columns.values())
            queue_size = min(DEFAULT_QUEUE_SIZE, max(2, _DEFAULT_QUEUE_BYTES // max(batch_bytes, 1)))
        arguments = {
            "reader": reader,
            "batch_size": batch_size,
            "shuffling_queue_capacity": 0,  # The reader has shuffled.
            "name": "train" if training else "validation",
            "limit_step_per_epoch": steps,
            "verbose": self.verbose,
        }
        offered: dict[str, Any] = {
            "async_loader_queue_size": queue_size,
            "debug_data_loader": self.debug,
        }
        named = named_arguments(loader_class)
        if "num_epochs" in named and "shuffling_queue_capacity" not in named:  # The in-memory family.
            del arguments["shuffling_queue_capacity"]
            offered.update(num_epochs=None, shuffle=training and self.shuffle)
        build = partial(loader_class, **arguments, **{k: v for k, v in offered.items() if k in named})
        if isinstance(reader, ValidationReader) and not loader_class.__module__.startswith("data_loaders."):
            return CheckedLoader(reader, build)
        loader: Iterable[Any] = build()
        return loader

    def _shared_arguments(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "world_size": self.size,
            "reader_pool_type": self.pool_type,
            "inmemory_cache_all": self.inmemory_cache_all,
            "transformation": self.transformation,
        }


def named_arguments(cls: type[Any]) -> set[str]:
    """The keywords that a constructor names, and those of its bases as far as ``**kwargs`` hands them on."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names.update(parameter.name for parameter in parameters)
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
                break
    return names
