"""The options that decide what a rank reads, and the readers and loaders that are built from them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from data_loaders import BatchReader, Dataset, Transformation, ValidationReader
from data_loaders.petastorm.engine import PetastormBatchReader, PetastormValidationReader
from data_loaders.reading.resampling import CheckedLoader
from horovod_spark_ext.training.feed import Cursor

_DEFAULT_QUEUE_SIZE = 64
# A sparse vector's batch is dense, and 64 of those may not fit in memory.
_DEFAULT_QUEUE_BYTES = 256 << 20
_READERS: dict[str, tuple[type[BatchReader], type[ValidationReader]]] = {
    "native": (BatchReader, ValidationReader),
    "petastorm": (PetastormBatchReader, PetastormValidationReader),
}


@dataclass(frozen=True, kw_only=True)
class ReaderParams:
    """The estimator's parameters of these names. The driver copies each field that is declared here."""

    shuffle: bool = True
    shuffle_buffer_size: int | None = None
    inmemory_cache_all: bool = False
    reader_pool_type: str = "thread"
    train_reader_num_workers: int = 2
    val_reader_num_workers: int = 2
    data_loader_class: type[Any] | None = None
    train_async_data_loader_queue_size: float | None = None
    val_async_data_loader_queue_size: float | None = None
    debug_data_loader: bool = False


@dataclass(frozen=True, kw_only=True)
class ReaderOptions(ReaderParams):
    """Everything that decides which rows a rank gets, in which order and batches. Sizes are for one rank."""

    train: Dataset
    val: Dataset | None
    batch_size: int = 1
    val_batch_size: int = 1
    train_steps: int = 1
    val_steps: int = 1
    exact_validation: bool = True  # Whether each validation row is read once, whatever `val_steps` says.
    rank: int = 0
    size: int = 1
    seed: int | None = 0
    start_row: int = 0
    resizes: tuple[tuple[int, int], ...] = ()
    passes: int | None = None  # Over the training rows. None is an endless stream.
    transformation: Transformation | None = None
    verbose: bool = False
    engine: str = "native"
    # Set only on a worker, and only where the number of steps does not give the position in the rows.
    cursor: Cursor | None = None

    def as_keywords(self, fields: Mapping[str, str]) -> dict[str, Any]:
        """The values for a data module's constructor. ``fields`` maps each keyword to an option's name."""
        return {keyword: getattr(self, name) for keyword, name in fields.items()}

    def updated_from(self, module: object, fields: Mapping[str, str]) -> ReaderOptions:
        """The reverse of ``as_keywords``: a copy with the values that the module's attributes now have."""
        return replace(self, **{name: getattr(module, keyword) for keyword, name in fields.items()})

    @property
    def is_mixed(self) -> bool:
        """Whether the training rows come from a shuffled copy, and so in another order than the files'."""
        return self.train.is_shuffled_copy

    def train_reader(self) -> BatchReader:
        """Open this rank's share of the training stream, at ``start_row``."""
        return _READERS[self.engine][0](
            self.train,
            batch_size=self.batch_size,
            seed=self.seed or 0,
            shuffle=self.shuffle,
            num_epochs=self.passes,
            start_row=self.start_row,
            resizes=self.resizes,
            shuffle_buffer_size=self.shuffle_buffer_size,
            workers_count=self.train_reader_num_workers,
            **self._shared_arguments(),
        )

    def val_reader(self) -> ValidationReader:
        """Open this rank's share of the validation rows. Raises ``ValueError`` if there are none."""
        if self.val is None:
            raise ValueError("There is no validation data to read. Set validation on the estimator.")
        return _READERS[self.engine][1](
            self.val,
            batch_size=self.val_batch_size,
            steps=None if self.exact_validation else self.val_steps,
            workers_count=self.val_reader_num_workers,
            **self._shared_arguments(),
        )

    def loader(self, reader: Any, *, training: bool, endless: type[Any], finite: type[Any]) -> Iterable[Any]:
        """Build the user's loader class on ``reader``, or else the framework's ``endless`` or ``finite``."""
        loader_class: Any = self.data_loader_class or (endless if reader.num_epochs is None else finite)
        batch_size = self.batch_size if training else self.val_batch_size
        steps = self.train_steps if training else self.val_steps
        queue = self.train_async_data_loader_queue_size if training else self.val_async_data_loader_queue_size
        if isinstance(queue, float):  # A share of an epoch.
            queue = max(1, int(queue * steps)) if queue else 0
        if queue is None:
            batch_bytes = batch_size * sum(column.row_bytes for column in self.train.columns.values())
            queue = min(_DEFAULT_QUEUE_SIZE, max(2, _DEFAULT_QUEUE_BYTES // max(batch_bytes, 1)))
        arguments = {
            "reader": reader,
            "batch_size": batch_size,
            "shuffling_queue_capacity": 0,  # The reader has shuffled.
            "name": "train" if training else "validation",
            "limit_step_per_epoch": steps,
            "verbose": self.verbose,
        }
        offered: dict[str, Any] = {
            "async_loader_queue_size": queue,
            "debug_data_loader": self.debug_data_loader,
        }
        named = _named_arguments(loader_class)
        if "num_epochs" in named and "shuffling_queue_capacity" not in named:  # An in-memory loader.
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
            "reader_pool_type": self.reader_pool_type,
            "inmemory_cache_all": self.inmemory_cache_all,
            "transformation": self.transformation,
        }


def _named_arguments(cls: type[Any]) -> set[str]:
    """The keywords that a constructor names, and those of its bases as far as ``**kwargs`` passes them on."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names.update(parameter.name for parameter in parameters)
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
                break
    return names
