"""Prefetching for any data loader, by a thread that repeats its generator into a bounded queue."""

import atexit
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from data_loaders.arguments import whole_number
from data_loaders.stored_paths import public

if TYPE_CHECKING:
    from data_loaders.base import BaseDataLoader as _Loader
else:
    _Loader = object

logger = logging.getLogger(__name__)

_EXIT_WAIT_SECONDS = 2.0
_Self = TypeVar("_Self")


@public("data_loaders")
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

    Raises:
        RuntimeError: The loader is iterated after it was closed, or by two iterators at once.
    """

    # Defaults on the class, for subclasses whose __init__ does not call this one.
    async_loader_queue_size: int = 64
    debug_data_loader: bool = False
    _keeps_position: bool
    _pass_queue: "PassQueue | None" = None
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
                if self._async_loader_closed:  # Another thread closed it before the queue existed.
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


@dataclass(frozen=True)
class _PassEnd:
    error: BaseException | None = None


class _Closed(Exception):
    """Ends any wait on a queue that has been closed."""


@dataclass(eq=False)
class PassQueue:
    """Runs `make_pass()` again and again on a thread, at most `size` items ahead of one consumer.

    The thread waits for a free place *before* it makes an item. How far it gets is therefore fixed by what
    the consumer has taken, and nothing that the consumer sees depends on timing.
    """

    make_pass: Callable[[], Iterable[Any]]
    interrupt: Callable[[], None]
    size: int
    name: str
    log_level: int

    def __post_init__(self) -> None:
        # What runs for every item takes the lock itself, since `with` on a condition costs two Python calls.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._items: deque[Any] = deque()
        self._taken = 0  # The items taken from the pass at the head of the queue.
        # Freed places are handed to the thread several at a time, since waking it makes both sides contend
        # for the GIL.
        self._withheld = 0
        self._epoch = 0
        self._wanted = False
        self._restart = False
        self._closed = False
        self._thread = threading.Thread(target=self._produce, name=f"async-loader {self.name}", daemon=True)
        self._thread.start()
        # A daemon thread that is inside native code when Python exits can abort the process.
        atexit.register(self.close)

    def epoch(self, keep_position: bool) -> Iterator[Any]:
        """Yield one pass's worth of items.

        After an epoch that was left at item k, `keep_position` goes on from there to item k of the next
        pass. Without it, the rest of the old pass is dropped.
        """
        self._epoch += 1
        epoch = self._epoch
        with contextlib.suppress(_Closed):
            if self._taken and not keep_position:
                self._drop_rest_of_pass()
            start = self._taken
            wrapped = False
            while not (wrapped and self._taken == start):
                item = self._take()
                if not isinstance(item, _PassEnd):
                    yield item
                    if epoch != self._epoch:
                        raise RuntimeError(
                            f"{self.name} is being iterated twice at once, and only the newer iterator "
                            "can go on. Use one loader for each consumer."
                        )
                elif item.error is not None:
                    raise item.error
                elif wrapped or start == 0:
                    return
                else:
                    wrapped = True

    def close(self) -> None:
        """Drop what is queued and end the thread. Safe from any thread, any number of times."""
        atexit.unregister(self.close)
        with self._changed:
            self._closed = True
            self._items.clear()
            self._changed.notify_all()
        self.interrupt()
        if threading.current_thread() is self._thread:
            return
        self._thread.join(_EXIT_WAIT_SECONDS)
        if self._thread.is_alive():
            logger.warning(
                "%s is closed, but its _iterate() is still busy. Its thread ends when that returns or "
                "yields. Override _interrupt() to wake it.",
                self.name,
            )

    def _wait_until(self, ready: Callable[[], object]) -> None:
        while not self._closed and not ready():
            self._changed.wait()
        if self._closed:
            raise _Closed

    def _take(self) -> Any:
        with self._lock:
            if not self._items:  # Closing empties the queue too.
                self._wanted = True
                self._changed.notify_all()
                self._wait_until(lambda: self._items)
            item = self._items.popleft()
            self._taken = 0 if isinstance(item, _PassEnd) else self._taken + 1
            self._withheld += 1
            if self._withheld >= self.size // 8:
                self._free_places()
        logger.log(self.log_level, "%s: took an item, %d left in the queue", self.name, len(self._items))
        return item

    def _free_places(self) -> None:
        self._withheld = 0
        self._changed.notify_all()

    def _drop_rest_of_pass(self) -> None:
        def end_is_queued() -> bool:
            return any(isinstance(item, _PassEnd) for item in self._items)

        with self._changed:
            self._free_places()
            # Cutting the pass only at a full queue leaves its source in the same state on every run.
            self._wait_until(lambda: len(self._items) == self.size or end_is_queued())
            self._taken = 0
            self._changed.notify_all()
            while self._items:
                item = self._items.popleft()
                if isinstance(item, _PassEnd):
                    if item.error is not None:
                        raise item.error
                    return
            self._restart = True

    def _produce(self) -> None:
        with contextlib.suppress(_Closed):
            while True:
                if not self._run_pass():
                    # A pass that failed or was empty is repeated only when the consumer asks for an item.
                    with self._changed:
                        self._wait_until(lambda: self._wanted)

    def _run_pass(self) -> bool:
        """Queue one pass. Return whether the next may start at once."""
        source: Iterator[Any] | None = None
        made = 0
        try:
            while self._wait_for_place():
                try:
                    if source is None:
                        source = iter(self.make_pass())
                    item = next(source)
                except StopIteration:
                    self._put(_PassEnd())
                    return made > 0
                except BaseException as error:
                    self._put(_PassEnd(error))
                    return False
                self._put(item)
                made += 1
            return True
        finally:
            try:
                getattr(source, "close", lambda: None)()
            except Exception:
                logger.exception("%s: _iterate() failed while it was being closed", self.name)

    def _wait_for_place(self) -> bool:
        """Return False if the consumer has given up the current pass."""
        with self._lock:
            self._wait_until(self._has_place)
            restart, self._restart = self._restart, False
            return not restart

    def _has_place(self) -> bool:
        return len(self._items) + self._withheld < self.size

    def _put(self, item: Any) -> None:
        with self._lock:
            if self._closed:
                raise _Closed
            self._items.append(item)
            self._wanted = False
            self._changed.notify_all()
        logger.log(self.log_level, "%s: queued an item, %d in the queue", self.name, len(self._items))
