"""Calling one function in child processes.

`multiprocessing` would import the main module again in each child, and refuses to start from a daemon. These
children are fresh interpreters that get the function by cloudpickle, and exit when their connection closes.
"""

import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import cloudpickle

from data_loaders.pools import Stopped

T = TypeVar("T")
R = TypeVar("R")

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from data_loaders.processes import serve; serve()"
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
