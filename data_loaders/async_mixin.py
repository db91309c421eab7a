"""Prefetching for any data loader."""

import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from data_loaders.arguments import whole_number
from data_loaders.pass_queue import PassQueue

if TYPE_CHECKING:
    from data_loaders.base import BaseDataLoader as _Loader
else:
    _Loader = object

__all__ = ["AsyncDataLoaderMixin"]

_Self = TypeVar("_Self")


class AsyncDataLoaderMixin(_Loader):
    """Runs a loader's `_iterate()` on a thread, ahead of its consumer. Put it first in the bases.

    The thread starts at the first iteration and goes on into the next epoch while the queue has room.
    An error in `_iterate()` is raised in the consumer, after the batches that came before it. The order
    of batches never depends on thread timing.

    After an epoch that was left early the next one starts whole, from a new call of `_iterate()`, and what
    had been prefetched of the old one is dropped. A loader whose epochs are slices of one long stream sets
    `_keeps_position = True`: its next epoch has the full length too, but starts at the first unseen batch.

    Args:
        async_loader_queue_size: Batches to hold ready. 0 means no thread.
        debug_data_loader: Log the queue's activity at WARNING, where it shows by default, not at DEBUG.
    """

    # Defaults on the class, for subclasses whose __init__ does not call this one.
    async_loader_queue_size: int = 64
    debug_data_loader: bool = False
    _keeps_position: bool
    _pass_queue: PassQueue | None = None
    _async_loader_closed: bool = False

    def __init__(
        self, async_loader_queue_size: int = 64, debug_data_loader: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        self.async_loader_queue_size = whole_number("async_loader_queue_size", async_loader_queue_size, 0)
        self.debug_data_loader = debug_data_loader
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        label = getattr(self, "name", "") or type(self).__name__
        if self._async_loader_closed:
            raise RuntimeError(f"{label} was closed by close_async_loader(). Make a new loader.")
        if self.async_loader_queue_size == 0:
            batches = self._iterate()
        else:
            if self._pass_queue is None:
                level = logging.WARNING if self.debug_data_loader else logging.DEBUG
                self._pass_queue = PassQueue(
                    self._iterate, self._interrupt, self.async_loader_queue_size, label, level
                )
                if self._async_loader_closed:  # By another thread, which did not see the queue yet.
                    self._pass_queue.close()
            batches = self._pass_queue.epoch(getattr(self, "_keeps_position", False))
        for batch in batches:
            if self._async_loader_closed:
                return
            yield self._process_batch(batch)

    def close_async_loader(self) -> None:
        """End the thread, and stop `self.reader` if there is one. Callable from any thread, repeatedly.

        Waits two seconds at most. An iteration under way ends, and a later one is an error.
        """
        self._async_loader_closed = True
        if self._pass_queue is None:
            self._interrupt()
        else:
            self._pass_queue.close()

    def _interrupt(self) -> None:
        """Wake an `_iterate()` that is waiting for its source. Called on closing."""
        stop: Callable[[], None] | None = getattr(getattr(self, "reader", None), "stop", None)
        if stop is not None:
            stop()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_async_loader()
