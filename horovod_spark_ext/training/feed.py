"""Holds any loader to the step count that every rank has agreed on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from horovod_spark_ext.launch import progress
from horovod_spark_ext.training.cursor import Cursor
from horovod_spark_ext.training.timing import spending, starting

_END = object()


class Feed:
    """One stream of batches, which goes on from each of the loader's epochs into the next.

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
        self.deliver: Callable[[Iterable[Any]], Iterator[Any]] = iter  # A trainer may set a way to its GPU.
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
        """The next batch, which stays the next."""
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
        batch, self._held = self.peek(), _END
        self.drawn += 1
        progress.count_batch()
        return batch

    @property
    def on_filler(self) -> bool:
        """Whether the latest batch only keeps this rank in step, and must not count in any metric."""
        return self._is_filler is not None and self._is_filler(self.drawn - 1)


def close_loader(loader: object) -> None:
    close = getattr(loader, "close_async_loader", None)
    if close is not None:
        close()
