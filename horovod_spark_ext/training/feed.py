"""How a rank gets its batches: the options that build its readers and loaders, and the feed over a loader.

A user's loader may read more rows than it yields, hold some back, and run ahead on a thread, so the number of
steps does not say where its reader was. A checkpoint therefore holds a position from which the loader can be
built again, and a resumed worker reads and drops the batches between that position and the checkpoint.
"""

from __future__ import annotations

import base64
import inspect
import itertools
import logging
import math
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from data_loaders import (
    AsyncDataLoaderMixin,
    BaseDataLoader,
    BatchReader,
    Dataset,
    Transformation,
    ValidationReader,
)
from data_loaders.petastorm.engine import PetastormBatchReader, PetastormValidationReader
from data_loaders.reading.augmentation import AugmentFn
from data_loaders.reading.disk_cache import DISK_CACHE_SHARE
from data_loaders.reading.global_plan import Share
from data_loaders.reading.global_readers import GlobalBatchReader, GlobalValidationReader
from data_loaders.reading.readers import SplitBatchReader
from data_loaders.reading.resampling import CheckedLoader
from data_loaders.user_warnings import warn
from horovod_spark_ext.runs import plain_data
from horovod_spark_ext.runtime import progress
from horovod_spark_ext.runtime.timing import spending

logger = logging.getLogger(__name__)

_END = object()
# A trainer peeks at a batch, and sends another ahead to its GPU, before it has trained on the one before.
_MOST_DRAWN_AHEAD = 8
_DEFAULT_QUEUE_SIZE = 64
# A sparse vector's batch is dense, and 64 of those may not fit in memory.
_DEFAULT_QUEUE_BYTES = 256 << 20
_READERS: dict[str, tuple[type[BatchReader], type[ValidationReader]]] = {
    "native": (BatchReader, ValidationReader),
    "petastorm": (PetastormBatchReader, PetastormValidationReader),
}


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """Everything that decides which rows a rank gets, in which order and batches. Sizes are for one rank."""

    train: Dataset
    val: Dataset | None
    batch_size: int = 1
    # A step's rows on all ranks, in an order that their number does not change. `batch_size` is then the
    # largest share, and each of `resizes` has an earlier value of this, in place of a number of ranks.
    global_batch_size: int | None = None
    global_val_batch_size: int | None = None  # Likewise. It decides the rows of a fixed number of steps.
    # For runs of earlier releases: a step's rows on all ranks, if their number does not divide it.
    uneven_rows: int | None = None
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
    transformation: Transformation = field(default_factory=Transformation)
    augment_fn: AugmentFn | None = None
    verbose: bool = False
    engine: str = "native"
    shuffle: bool = True
    shuffle_buffer_size: int | None = None
    group_by_length: Sequence[str] | None = None
    length_group_rows: int | None = None
    inmemory_cache_all: bool = False
    disk_cache_share: float = DISK_CACHE_SHARE
    reader_pool_type: str = "thread"
    train_reader_num_workers: int = 2
    val_reader_num_workers: int = 2
    data_loader_class: type[Any] | None = None
    train_async_data_loader_queue_size: float | None = None
    val_async_data_loader_queue_size: float | None = None
    debug_data_loader: bool = False
    # Set only on a worker, and only where the number of steps does not give the position in the rows.
    cursor: Cursor | None = None

    @property
    def step_rows(self) -> int:
        """The rows in one step of all ranks."""
        return self.global_batch_size or self.uneven_rows or self.batch_size * self.size

    @property
    def share_rows(self) -> int:
        """The rows in this rank's training batch, unless some are dropped. Of a global batch, maybe none."""
        if self.global_batch_size is None:
            return self.batch_size
        return len(Share(self.global_batch_size, self.rank, self.size).slots)

    def train_reader(self) -> BatchReader:
        """Open this rank's share of the training stream, at ``start_row``."""
        reader: Callable[..., BatchReader] = _READERS[self.engine][0]
        sizes = {"batch_size": self.batch_size, "length_group_rows": self.length_group_rows or self.step_rows}
        if self.global_batch_size is not None:
            if self.engine != "native":
                raise ValueError(
                    "Petastorm deals whole row groups to the workers, so it cannot give the steps of a "
                    "global_batch_size the same rows for any number of them. Use the native reader."
                )
            reader, sizes = GlobalBatchReader, {"global_batch_size": self.global_batch_size}
        elif self.uneven_rows is not None:
            reader = partial(SplitBatchReader, step_rows=self.uneven_rows)
        return reader(
            self.train,
            seed=self.seed or 0,
            shuffle=self.shuffle,
            num_epochs=self.passes,
            start_row=self.start_row,
            resizes=self.resizes,
            shuffle_buffer_size=self.shuffle_buffer_size,
            group_by_length=(self.shuffle and self.group_by_length) or (),
            workers_count=self.train_reader_num_workers,
            augment_fn=self.augment_fn,
            **sizes,
            **self._shared_arguments(),
        )

    def val_reader(self) -> ValidationReader:
        """Open this rank's share of the validation rows. Raises ``ValueError`` if there are none."""
        if self.val is None:
            raise ValueError("There is no validation data to read. Set validation on the estimator.")
        reader: Callable[..., ValidationReader] = _READERS[self.engine][1]
        size = {"batch_size": self.val_batch_size}
        if self.global_val_batch_size is not None and not self.exact_validation:
            reader, size = GlobalValidationReader, {"global_batch_size": self.global_val_batch_size}
        return reader(
            self.val,
            steps=None if self.exact_validation else self.val_steps,
            workers_count=self.val_reader_num_workers,
            group_by_length=self.group_by_length or (),
            **size,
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
            batch_bytes = batch_size * self.train.row_bytes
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
            "disk_cache_share": self.disk_cache_share,
            "transformation": self.transformation,
        }


def _named_arguments(cls: type[Any]) -> set[str]:
    """Find the keywords that a constructor names, and its bases' as far as ``**kwargs`` passes them on."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names.update(parameter.name for parameter in parameters)
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
                break
    return names


@dataclass(frozen=True)
class LoaderPosition:
    """The state in which a reader and its loader were after a batch.

    Attributes:
        batch: The batches before this position, counted over the whole run.
        reader: The reader's ``state_dict()``. None for a reader that starts where it was opened.
        loader: The loader's ``state_dict()``, encoded as text. None for a loader that starts as it is built.
    """

    batch: int
    reader: dict[str, Any] | None = None
    loader: str | None = None


class Cursor:
    """Follows a rank's training reader and loader, and puts them back where a checkpoint left them.

    The saved position is the checkpoint's own batch if the loader has a ``state_dict``, or yields one batch
    for each that it reads. Any other loader may hold rows or state that cannot be seen, so its saved position
    stays where it was built.

    Args:
        origin: Where the reader and the loader start.
        next_batch: The first batch to train on. Those from ``origin`` up to it are dropped.
        seed: The run's seed and the rank, for the draws of the user's code. None if there is no such code.
        is_saved: Whether a checkpoint is expected after a batch. A ``state_dict`` is copied only then.
        is_direct: Whether each of the loader's batches is known to make one step.
        is_pickled: Whether the loader's state in ``origin`` is any pickle, as up to format version 4.
    """

    def __init__(
        self,
        origin: LoaderPosition,
        next_batch: int,
        seed: tuple[int, int] | None,
        is_saved: Callable[[int], bool],
        *,
        is_direct: bool,
        is_pickled: bool = False,
    ) -> None:
        self._next_batch, self._seed, self._is_saved, self._is_direct = next_batch, seed, is_saved, is_direct
        self._reader: Any = None
        self._is_pickled, self._is_storable = is_pickled, True
        self._start(origin)

    def _start(self, origin: LoaderPosition) -> None:
        self._origin = self._snapshot = origin
        # These count the batches that the loader has made, that it has yielded, and that the feed has drawn.
        self._made = self._yielded = self._drawn = origin.batch
        self._positions: deque[LoaderPosition] = deque()
        self._loader: Any = None
        self._is_hooked = False
        self._steps_match_batches = True
        self._first_uneven = math.inf
        self.batches_to_drop = self._next_batch - origin.batch

    def restart_at(self, batch: int) -> None:
        """Note that a new loader, with readers of its own, gives the batches from ``batch`` on."""
        self._next_batch = max(self._next_batch, batch)
        if self._origin.batch <= batch:
            self._start(LoaderPosition(batch))

    def seek(self, reader: Any) -> None:
        """Move a training reader that has just been opened to the origin."""
        self._reader = reader
        if self._origin.reader is not None:
            reader.load_state_dict(self._origin.reader)
        self._origin = self._snapshot = replace(self._origin, reader=reader.state_dict())

    def follow(self, loader: Iterable[Any]) -> None:
        """Restore the loader that has just been built on that reader, and track each batch that it makes."""
        if self._reader is None or self._reader.state_dict() != self._origin.reader:
            # It has read in its constructor, as an in-memory loader does, and must get the same rows again.
            return
        self._restore(loader)
        iterate = getattr(type(loader), "__iter__", None)
        if iterate in (BaseDataLoader.__iter__, AsyncDataLoaderMixin.__iter__):
            self._hook(loader)

    def iterate(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Iterate once over what the data module gave, which is the loader or something around it."""
        if self._reader is None and self._loader is None:
            self._restore(loader)
        if self._drawn == self._origin.batch and self.batches_to_drop:
            logger.info("Reading %d batches again, to find the loader's place.", self.batches_to_drop)
        batches: Iterator[Any] | None = None
        while True:
            with self._seeded():
                batches = iter(loader) if batches is None else batches
                batch = next(batches, _END)
            if batch is _END:
                return
            self._drawn += 1
            if loader is self._loader and not self._is_hooked:
                self._yielded += 1
                self._record_position()
            self._steps_match_batches &= self._is_direct or self._yielded == self._drawn
            self._forget_before(self._drawn - _MOST_DRAWN_AHEAD)
            yield batch

    def _seeded(self) -> ExitStack:
        """Make a batch's draws from the global generators depend on its number, not on the steps before."""
        restore = ExitStack()
        if self._seed is None:
            return restore
        run_seed, rank = self._seed
        # A module with readers of its own may deal out the rows from a shuffle that all ranks must share.
        is_shared = self._reader is None and self._origin == LoaderPosition(self._drawn)
        key = run_seed, 0 if is_shared else rank, self._drawn
        seed = int(np.random.SeedSequence(key, spawn_key=(1,)).generate_state(1)[0])
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if (torch := sys.modules.get("torch")) is not None:
            restore.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            torch.default_generator.manual_seed(seed)
        return restore

    def state_dict(self, batch: int) -> dict[str, Any]:
        """Return the position after ``batch`` as plain data, for ``resume_position`` and ``rows_read``."""
        self._forget_before(batch)
        latest = self._positions[0] if self._positions and self._positions[0].batch == batch else None
        if latest is None or not self._steps_match_batches:
            return {"origin": asdict(self._origin), "reader": None}
        if has_state_dict(self._loader):
            origin = self._snapshot if latest.loader is None else latest
        else:
            # A loader that has yielded one batch for each that it read holds no rows back.
            origin = latest if latest.reader is not None and batch < self._first_uneven else self._origin
        return {"origin": asdict(origin), "reader": latest.reader}

    def _restore(self, loader: Any) -> None:
        self._loader = loader
        if self._origin.loader is None or not has_state_dict(loader):
            return
        data = base64.b64decode(self._origin.loader)
        state = pickle.loads(data) if self._is_pickled else plain_data.loads(data, loader.state_dict)
        if self._is_pickled:  # The origin may go into later checkpoints.
            self._origin = self._snapshot = replace(self._origin, loader=self._encoded(state))
            self._is_pickled = False
        loader.load_state_dict(state)

    def _encoded(self, state: Any) -> str | None:
        try:
            return base64.b64encode(plain_data.dumps(state, (type(self._loader).__name__,))).decode()
        except plain_data.UnstorableError as error:
            if self._is_storable:
                warn(f"{error} Until then, a resumed fit reads its batches again to find the loader's place.")
            self._is_storable = False
            return None

    def _hook(self, loader: Any) -> None:
        """Wrap the two methods that ``BaseDataLoader`` documents for its subclasses to override."""
        iterate, process = loader._iterate, loader._process_batch
        runs_ahead = isinstance(loader, AsyncDataLoaderMixin) and loader.async_loader_queue_size > 0
        # Two threads would then change the state, and no copy of it would belong to one batch.
        is_torn = runs_ahead and type(loader)._process_batch is not BaseDataLoader._process_batch

        def recording() -> Iterator[Any]:
            for batch in iterate():
                self._record_position(with_state=not is_torn)
                yield batch

        def counting(batch: Any) -> Any:
            batch = process(batch)
            self._yielded += 1
            if not runs_ahead:
                self._record_position()
            return batch

        loader._process_batch, self._is_hooked = counting, True
        if runs_ahead:
            loader._iterate = recording

    def _record_position(self, *, with_state: bool = True) -> None:
        """Call this on the loader's own thread, right after it has made a batch."""
        self._made += 1
        reader, state = None, None
        if self._origin.reader is not None:
            reader = self._reader.state_dict()
            read = reader["batches"] - self._origin.reader["batches"]
            if read != self._made - self._origin.batch:
                self._first_uneven = min(self._first_uneven, self._made)
        if with_state and has_state_dict(self._loader) and self._is_saved(self._made):
            state = self._encoded(self._loader.state_dict())
        self._positions.append(LoaderPosition(self._made, reader, state))

    def _forget_before(self, batch: int) -> None:
        while self._positions and self._positions[0].batch < batch:
            if (position := self._positions.popleft()).loader is not None:
                self._snapshot = position


def resume_position(state: Mapping[str, Any], batch: int, *, is_new_fit: bool) -> LoaderPosition:
    """Find where a loader starts after the checkpoint of ``batch``. A new fit replays no earlier batches."""
    origin = LoaderPosition(**state["origin"])
    return LoaderPosition(batch, state["reader"]) if is_new_fit and origin.loader is None else origin


def rows_read(state: Mapping[str, Any]) -> int | None:
    """Tell how far into the stream of all ranks' rows this rank's loader had read, if that is known."""
    return None if state["reader"] is None else int(state["reader"]["row"])


def replays_rows(state: Mapping[str, Any]) -> bool:
    """Tell whether a loader's only known place is where our reader began, as for an in-memory loader."""
    return state["reader"] is None and state["origin"]["reader"] is not None and not state["origin"]["loader"]


def has_state_dict(owner: object) -> bool:
    """Tell whether a user's loader or callback can save and restore its state."""
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


class Feed:
    """Joins a loader's epochs into one stream of batches.

    Each iteration is exactly ``steps`` batches. A loader that has run dry raises, and the launcher then
    stops the other ranks, so none is left waiting for a gradient. With a ``cursor``, the stream starts where
    the run's checkpoint left it.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        steps: int,
        *,
        training: bool,
        reader: Any = None,
        cursor: Cursor | None = None,
    ) -> None:
        self.loader = loader
        self.steps = steps
        self.drawn = 0
        self.deliver: Callable[[Iterable[Any]], Iterator[Any]] = iter  # A trainer may prefetch to its GPU.
        self._training, self._cursor = training, cursor
        self._is_filler: Callable[[int], bool] | None = getattr(reader, "is_filler", None)
        self._batches: Iterator[Any] = iter(())
        self._held = _END
        self._ahead: deque[Any] = deque()  # The batches after the held one that `upcoming` has read.

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Any]:
        # A validation that was cut short must not shift the next one.
        while not self._training and self.drawn % self.steps:
            self.draw()
        for _ in range(self.steps):
            yield self.draw()

    def peek(self) -> Any:
        """Return the next batch without consuming it. Raises ``RuntimeError`` if the loader has run dry."""
        if self._held is _END:
            # The first batch waits for a whole window or cache, and only Lightning asks for it in an epoch.
            with spending("start" if self._training and not self.drawn else "data"):
                while self._cursor is not None and self._cursor.batches_to_drop and self._next() is not _END:
                    self._cursor.batches_to_drop -= 1
                    progress.count_batch()
                self._held = self._ahead.popleft() if self._ahead else self._next()
        if self._held is _END:
            role, parameter = ("training", "train") if self._training else ("validation", "validation")
            raise RuntimeError(
                f"The {role} loader {type(self.loader).__name__} ran dry after {self.drawn} batches, and "
                f"every worker must have {self.steps} in each epoch. Make it loop over its rows, or lower "
                f"{parameter}_steps_per_epoch."
            )
        return self._held

    def upcoming(self, keep: Callable[[Any], Any]) -> Iterator[Any]:
        """Yield the next batches without consuming them. Until they are drawn it holds ``keep(batch)``."""
        self._held = keep(self.peek())
        yield self._held
        for index in itertools.count():
            if index == len(self._ahead):
                with spending("data"):
                    batch = self._next()
                if batch is _END:
                    return
                self._ahead.append(keep(batch))
            yield self._ahead[index]

    def _next(self) -> Any:
        if (batch := next(self._batches, _END)) is not _END:
            return batch
        loader = self.loader if self._cursor is None else self._cursor.iterate(self.loader)
        self._batches = self.deliver(loader)
        return next(self._batches, _END)

    def draw(self) -> Any:
        """Consume the batch that ``peek`` gives."""
        batch, self._held = self.peek(), _END
        self.drawn += 1
        progress.count_batch()
        return batch

    @property
    def on_filler(self) -> bool:
        """Whether the latest batch only keeps this rank in step, and must not count in any metric."""
        return self._is_filler is not None and self._is_filler(self.drawn - 1)


def one_ahead(send: Callable[[Any], Any], batches: Iterable[Any], thread: Executor) -> Iterator[Any]:
    """Yield ``send(batch)`` for each batch, while ``thread`` sends the next."""
    copies = (thread.submit(send, batch) for batch in batches)
    copy = next(copies, None)
    while copy is not None:
        # Finish the copy before drawing again, because a loader may reuse the batch's memory.
        sent, copy = copy.result(), next(copies, None)
        yield sent


def close_loader(loader: object) -> None:
    """End the loader's thread, if it has one."""
    if (close := getattr(loader, "close_async_loader", None)) is not None:
        close()
