"""Gives a trainer the agreed number of batches from any loader, and tracks that loader's position.

A user's loader may read more rows than it yields, hold some back, and run ahead on a thread, so the number of
steps does not say where its reader was. A checkpoint therefore holds a position from which the loader can be
built again, and a resumed worker reads and drops the batches between that position and the checkpoint.
"""

from __future__ import annotations

import base64
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import numpy as np

from data_loaders import AsyncDataLoaderMixin, BaseDataLoader
from horovod_spark_ext.runtime import progress
from horovod_spark_ext.runtime.timing import spending, starting

logger = logging.getLogger(__name__)

T = TypeVar("T")

_END = object()
# A trainer peeks at a batch, and sends another ahead to its GPU, before it has trained on the one before.
_MOST_DRAWN_AHEAD = 8


@dataclass(frozen=True)
class LoaderPosition:
    """The state in which a reader and its loader were after a batch.

    Attributes:
        batch: The batches before this position, counted over the whole run.
        reader: The reader's ``state_dict()``. None for a reader that starts where it was opened.
        loader: The loader's ``state_dict()``, pickled, as text. None for a loader that starts as it is built.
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
    """

    def __init__(
        self,
        origin: LoaderPosition,
        next_batch: int,
        seed: tuple[int, int] | None,
        is_saved: Callable[[int], bool],
        *,
        is_direct: bool,
    ) -> None:
        self._next_batch, self._seed, self._is_saved, self._is_direct = next_batch, seed, is_saved, is_direct
        self._reader: Any = None
        self._start(origin)

    def _start(self, origin: LoaderPosition) -> None:
        self._origin = self._snapshot = origin
        # These count the batches that the loader has made, that it has yielded, and that the feed has drawn.
        self._made = self._yielded = self._drawn = origin.batch
        self._positions: deque[LoaderPosition] = deque()
        self._loader: Any = None
        self._is_hooked = False
        self._steps_match_batches = True
        self._first_uneven: int | None = None
        self.batches_to_drop = self._next_batch - origin.batch

    def restart_at(self, batch: int) -> None:
        """Note that a new loader, with readers of its own, gives the batches from ``batch`` on."""
        self._next_batch = max(self._next_batch, batch)
        if self._origin.batch <= batch:
            self._start(LoaderPosition(batch))

    def seek(self, reader: T) -> T:
        """Move a training reader that has just been opened to the origin."""
        self._reader = reader
        if self._origin.reader is not None:
            self._reader.load_state_dict(self._origin.reader)
        self._origin = self._snapshot = replace(self._origin, reader=self._reader.state_dict())
        return reader

    def follow(self, loader: T) -> T:
        """Restore the loader that has just been built on that reader, and track each batch that it makes."""
        if self._reader is None or self._reader.state_dict() != self._origin.reader:
            # It has read in its constructor, as an in-memory loader does, and must get the same rows again.
            return loader
        self._restore(loader)
        if getattr(type(loader), "__iter__", None) in (
            BaseDataLoader.__iter__,
            AsyncDataLoaderMixin.__iter__,
        ):
            self._hook(loader)
        return loader

    def iterate(self, loader: Iterable[Any]) -> Iterator[Any]:
        """One iteration of what the data module gave, which is the loader or something around it."""
        if self._reader is None and self._loader is None:
            self._restore(loader)
        if self._drawn == self._origin.batch and self.batches_to_drop:
            logger.info("Reading %d batches again, to find the loader's place.", self.batches_to_drop)
        batches: Iterator[Any] | None = None
        while True:
            with self._seeding():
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

    def _seeding(self) -> AbstractContextManager[None]:
        if self._seed is None:
            return nullcontext()
        seed, rank = self._seed
        # A module with readers of its own may deal out the rows from a shuffle that all ranks must share.
        is_shared = self._reader is None and self._origin == LoaderPosition(self._drawn)
        return _seeded((seed, 0 if is_shared else rank, self._drawn))

    def state_dict(self, batch: int) -> dict[str, Any]:
        """Plain data, from which ``resume_position`` and ``rows_read`` find the position after ``batch``."""
        self._forget_before(batch)
        latest = self._positions[0] if self._positions and self._positions[0].batch == batch else None
        if latest is None or not self._steps_match_batches:
            return {"origin": asdict(self._origin), "reader": None}
        if _has_state(self._loader):
            origin = self._snapshot if latest.loader is None else latest
        else:
            origin = latest if self._is_even(latest) else self._origin
        return {"origin": asdict(origin), "reader": latest.reader}

    def _is_even(self, position: LoaderPosition) -> bool:
        """Whether the loader had yielded one batch for each that it read, and so held no rows back."""
        return position.reader is not None and (
            self._first_uneven is None or position.batch < self._first_uneven
        )

    def _restore(self, loader: Any) -> None:
        self._loader = loader
        if self._origin.loader is not None and _has_state(loader):
            loader.load_state_dict(pickle.loads(base64.b64decode(self._origin.loader)))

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
            if self._first_uneven is None and read != self._made - self._origin.batch:
                self._first_uneven = self._made
        if with_state and _has_state(self._loader) and self._is_saved(self._made):
            state = base64.b64encode(pickle.dumps(self._loader.state_dict())).decode()
        self._positions.append(LoaderPosition(self._made, reader, state))

    def _forget_before(self, batch: int) -> None:
        while self._positions and self._positions[0].batch < batch:
            if (position := self._positions.popleft()).loader is not None:
                self._snapshot = position


def resume_position(state: Mapping[str, Any], batch: int, *, is_new_fit: bool) -> LoaderPosition:
    """Where a loader starts after the checkpoint of ``batch``. A new fit replays no earlier fit's batches."""
    origin = LoaderPosition(**state["origin"])
    return LoaderPosition(batch, state["reader"]) if is_new_fit and origin.loader is None else origin


def rows_read(state: Mapping[str, Any]) -> int | None:
    """How far into the stream of all ranks' rows this rank's loader had read, if that is known."""
    return None if state["reader"] is None else int(state["reader"]["row"])


def _has_state(loader: object) -> bool:
    return all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))


@contextmanager
def _seeded(key: tuple[int, ...]) -> Iterator[None]:
    """Make a batch's draws from the global generators depend on its number, and not on the steps before."""
    seed = int(np.random.SeedSequence(key, spawn_key=(1,)).generate_state(1)[0])
    generator = sys.modules["torch"].default_generator if "torch" in sys.modules else None
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    if generator is not None:
        torch_state = generator.get_state()
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if generator is not None:
            generator.set_state(torch_state)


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

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Any]:
        # A validation that was cut short must not shift the next one.
        while not self._training and self.drawn % self.steps:
            self.draw()
        for _ in range(self.steps):
            yield self.draw()

    def peek(self) -> Any:
        """The next batch, without consuming it. Raises ``RuntimeError`` if the loader has run dry."""
        if self._held is _END:
            # The first batch waits for a whole window or cache, and only Lightning asks for it in an epoch.
            with starting() if self._training and not self.drawn else spending("data"):
                while self._cursor is not None and self._cursor.batches_to_drop and self._next() is not _END:
                    self._cursor.batches_to_drop -= 1
                    progress.count_batch()
                self._held = self._next()
        if self._held is _END:
            role, parameter = ("training", "train") if self._training else ("validation", "validation")
            raise RuntimeError(
                f"The {role} loader {type(self.loader).__name__} ran dry after {self.drawn} batches, and "
                f"every worker must have {self.steps} in each epoch. Make it loop over its rows, or lower "
                f"{parameter}_steps_per_epoch."
            )
        return self._held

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


def close_loader(loader: object) -> None:
    """End the loader's thread, if it has one."""
    if (close := getattr(loader, "close_async_loader", None)) is not None:
        close()
