"""A reader's threads and processes, and the life cycle that starts and ends them.

Results always come in the order of their tasks, so the pool's type and size never change the order of rows.
"""

import contextlib
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar, cast

import cloudpickle

from data_loaders.arguments import whole_number

T = TypeVar("T")
R = TypeVar("R")
ReaderT = TypeVar("ReaderT", bound="BaseReader[Any]")

_POOL_TYPES = ("thread", "process", "dummy")

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from data_loaders.reading.pools import serve; serve()"
_Child = tuple["subprocess.Popen[bytes]", Connection]


class BaseReader(ABC, Generic[T]):
    """The life cycle of our readers and of the Petastorm-style ones: iterate, stop, then join."""

    ngram = None

    def __init__(self, workers: "Workers") -> None:
        self.last_row_consumed = False
        self._workers = workers
        self._lock = threading.Lock()  # tf.data may still be reading ahead for an old iterator.
        self._error: BaseException | None = None
        self._stream: Iterator[Any] | None = None

    @abstractmethod
    def _read(self) -> Iterator[Any]:
        """Start the stream. It is called at the first `next`, and at the first after each `reset`."""

    def _next_item(self) -> Any:
        stream = self._stream = self._stream or self._read()
        return next(stream)

    def _stopped_error(self) -> Exception:
        """What `next` raises if it is called after `stop`."""
        return StopIteration()

    def __iter__(self: ReaderT) -> ReaderT:
        return self

    def __next__(self) -> T:
        with self._lock:
            if self._error is not None:
                raise self._error
            if self.stopped:
                raise self._stopped_error()
            try:
                return cast(T, self._next_item())
            except StopIteration:
                self.last_row_consumed = True
                raise
            except BaseException as error:
                if self.stopped and isinstance(error, Exception):
                    raise StopIteration from None
                # The stream cannot go on, and ending quietly would look like the end of the data.
                self._error = error
                self.stop()
                raise

    def next(self) -> T:
        """The same as `next(reader)`. An error stops the reader, and every later call raises it again."""
        return self.__next__()

    @property
    def stopped(self) -> bool:
        return self._workers.stopped

    def reset(self) -> None:
        """Go on with another `num_epochs` passes.

        Raises:
            NotImplementedError: The reader has not been read to its end.
        """
        if not self.last_row_consumed:
            raise NotImplementedError("A reader can be reset only after its last batch or row has been read.")
        self._stream, self.last_row_consumed = None, False

    def stop(self) -> None:
        """Stop reading. It returns at once, from any thread, and a waiting `next` raises StopIteration."""
        self._workers.close(wait=False)
        self._stream = None

    def join(self) -> None:
        """Wait for the reads and transformations that had begun.

        Raises:
            RuntimeError: The reader has not been stopped.
        """
        if not self.stopped:
            raise RuntimeError("The reader is still running. Call stop() before join().")
        self._workers.close(wait=True)

    def __enter__(self: ReaderT) -> ReaderT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Stopped(Exception):
    """The reader was stopped."""


def check_pool(reader_pool_type: str, workers_count: int) -> None:
    whole_number("workers_count", workers_count, 1)
    if reader_pool_type not in _POOL_TYPES:
        raise ValueError(f"reader_pool_type must be one of {_POOL_TYPES}; got {reader_pool_type!r}.")


class Workers:
    """One reader's thread pools and child processes. Once they are closed, every wait raises `Stopped`."""

    def __init__(self, reader_pool_type: str, workers_count: int) -> None:
        check_pool(reader_pool_type, workers_count)
        self.threads = 0 if reader_pool_type == "dummy" else workers_count
        self.processes: list[ProcessFunction[Any, Any]] = []
        self._wants_processes = reader_pool_type == "process"
        self._pools: dict[str, ThreadPoolExecutor] = {}
        # A future, so that a consumer can wait for a result and for the stop at once.
        self._stop: Future[Any] = Future()
        self.stopped = False

    def raise_if_stopped(self) -> None:
        if self.stopped:
            raise Stopped

    def add_pools(self, **threads: int) -> None:
        """Make a pool for each name. The "dummy" type has none: a task runs when its result is asked for."""
        if self.threads:
            self._pools = {name: ThreadPoolExecutor(size, f"reader-{name}") for name, size in threads.items()}

    def map(self, pool: str, function: Callable[[T], R], tasks: Iterable[T], ahead: int) -> Iterator[R]:
        """Like `map` on the named pool, with up to `ahead` tasks started beyond the latest result."""
        running: deque[Future[R]] = deque()
        for task in tasks:
            self.raise_if_stopped()
            if not self.threads:
                yield function(task)
                continue
            running.append(self._pools[pool].submit(function, task))
            if len(running) > ahead:
                yield self._result(running.popleft())
        while running:
            yield self._result(running.popleft())

    def offload(self, function: Callable[[T], R]) -> Callable[[T], R]:
        """`function`, run in child processes if the pool type asks for them."""
        if not self._wants_processes:
            return function
        self.processes.append(offloaded := ProcessFunction(function))
        return offloaded

    def close(self, wait: bool) -> None:
        self.stopped = True
        with contextlib.suppress(InvalidStateError):  # It was closed before.
            self._stop.set_result(None)
        for each in self.processes:
            each.close()
        for pool in self._pools.values():
            # A reader may be stopped or collected on one of its own threads, which cannot wait for itself.
            with contextlib.suppress(RuntimeError):
                pool.shutdown(wait, cancel_futures=True)

    def _result(self, future: Future[R]) -> R:
        if not future.done():
            wait([future, self._stop], return_when=FIRST_COMPLETED)
        self.raise_if_stopped()
        return future.result()


class ChildTraceback(Exception):
    """Holds the traceback of an error that a child process raised, and is shown as that error's cause."""


class ProcessFunction(Generic[T, R]):
    """Runs each call of a function in a child process. There is one child for each concurrent caller.

    `multiprocessing` would import the main module again in each child, and refuses to start from a daemon.
    So the children are fresh interpreters that get the function by cloudpickle, and exit when their
    connection closes.
    """

    def __init__(self, function: Callable[[T], R]) -> None:
        try:
            self._function: bytes = cloudpickle.dumps(function)
        except Exception as error:
            raise ValueError(
                f'reader_pool_type="process" cannot send the transformation or augment_fn to a process: '
                f"{error}. Create what cannot be pickled inside the function, or pass "
                'reader_pool_type="thread".'
            ) from error
        self._idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _kill, self._processes)

    def __call__(self, argument: T) -> R:
        try:
            (process, connection), fresh = self._idle.get_nowait(), False
        except queue.Empty:
            (process, connection), fresh = self._start(), True
        try:
            if fresh:
                connection.send_bytes(self._function)
            connection.send(argument)
            value, trace = connection.recv()
        except (EOFError, OSError):
            connection.close()
            process.kill()
            raise RuntimeError(
                f"A reader process ended with status {process.wait()} while it transformed a batch. It may "
                'have run out of memory or crashed: try reader_pool_type="dummy" to see where.'
            ) from None
        self._idle.put((process, connection))
        if trace is not None:
            raise value from ChildTraceback(trace)
        return cast(R, value)

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def _start(self) -> _Child:
        with self._lock:
            if not self._finalizer.alive:
                raise Stopped
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path)]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            self._processes.append(process)
        return process, ours


def _kill(processes: list["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def serve() -> None:
    """The child's main function."""
    # Ctrl-C and a preemption notice reach the whole process group, and the parent decides what happens next.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    function = None
    try:
        pickled_function = connection.recv_bytes()
        while True:
            argument = connection.recv_bytes()
            try:
                function = function or pickle.loads(pickled_function)
                reply = cloudpickle.dumps((function(pickle.loads(argument)), None), protocol=4)
            except Exception as error:
                reply = cloudpickle.dumps((_portable(error), traceback.format_exc()))
            sys.stdout.flush()
            connection.send_bytes(reply)
    except (EOFError, OSError):
        return


def _portable(error: Exception) -> Any:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
