"""Running a reader's tasks on threads or on the spot. Results come in the order of the tasks."""

# MERGED Calling one function in child processes.
# MERGED
# MERGED `multiprocessing` would import the main module again in each child, and refuses to start from a daemon. These  # noqa: E501
# MERGED children are fresh interpreters that get the function by cloudpickle, and exit when their connection closes.  # noqa: E501

import contextlib
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import cloudpickle

T = TypeVar("T")
R = TypeVar("R")


class Stopped(Exception):
    """The reader was stopped."""


class StopSignal:
    """Ends every wait of one reader."""

    def __init__(self) -> None:
        self._future: Future[None] = Future()
        self._lock = threading.Lock()

    def set(self) -> None:
        with self._lock:
            if not self._future.done():
                self._future.set_result(None)

    def is_set(self) -> bool:
        return self._future.done()

    def check(self) -> None:
        if self._future.done():
            raise Stopped

    def result(self, future: "Future[R]") -> R:
        if not future.done():
            futures: list[Future[Any]] = [future, self._future]
            wait(futures, return_when=FIRST_COMPLETED)
        self.check()
        return future.result()


class Pool:
    """With no threads, each task runs when its result is asked for. Idle threads end with their pool."""

    def __init__(self, threads: int, stop: StopSignal, name: str) -> None:
        self._executor = ThreadPoolExecutor(threads, f"reader-{name}") if threads else None
        self._stop = stop

    def map(self, function: Callable[[T], R], tasks: Iterable[T], ahead: int) -> Iterator[R]:
        """Like `map`, with up to `ahead` tasks started beyond the result last handed out."""
        if self._executor is None:
            for task in tasks:
                self._stop.check()
                yield function(task)
            return
        running: deque[Future[R]] = deque()
        for task in tasks:
            self._stop.check()
            running.append(self._executor.submit(function, task))
            if len(running) > ahead:
                yield self._stop.result(running.popleft())
        while running:
            yield self._stop.result(running.popleft())

    def close(self, wait: bool) -> None:
        if self._executor is not None:
            # A reader may be stopped or collected on one of its own threads, which cannot wait for itself.
            with contextlib.suppress(RuntimeError):
                self._executor.shutdown(wait, cancel_futures=True)


_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from data_loaders.reading.pools import serve; serve()"
_Child = tuple["subprocess.Popen[bytes]", Connection]


class ChildTraceback(Exception):
    """Where a reader's process raised the error."""


class ProcessFunction(Generic[T, R]):
    """Runs each call in a child, of which there are as many as threads that call at once."""

    def __init__(self, function: Callable[[T], R]) -> None:
        try:
            self._function: bytes = cloudpickle.dumps(function)
        except Exception as error:
            raise ValueError(
                f'reader_pool_type="process" cannot send the transformation to a process: {error}. '
                'Create what cannot be pickled inside the function, or pass reader_pool_type="thread".'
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
        result: R = value
        return result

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
    # Ctrl-C reaches the whole process group, and the parent decides what happens next.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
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
