"""Chooses between Horovod and a framework's own collectives, and runs Horovod for the length of a fit.

This is what ``horovod.torch`` and ``horovod.tensorflow`` share. Importing it loads no framework.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from typing_extensions import Self

from horovod_spark_ext.collectives import LENGTH_BYTES, Collectives, length_of, timeout_error, with_length
from horovod_spark_ext.launch.rendezvous import rendezvous
from horovod_spark_ext.runtime.progress import Report, send
from horovod_spark_ext.runtime.worker_context import WorkerContext

_NATIVE = {"torch": "torch.distributed", "tensorflow": "TCP sockets"}
_REMEDY = (
    "Run `python -m horovod_spark_ext.install_horovod` on the driver and on every executor, or pass "
    'collective="native".'
)


def why_absent(framework: str) -> str | None:
    """None if Horovod's library for the framework is there. Nothing is imported."""
    spec = importlib.util.find_spec("horovod")
    folders = spec.submodule_search_locations if spec else None
    if not folders:
        return "Horovod is not installed"
    if not any(any(Path(folder, framework).glob("mpi_lib*.so")) for folder in folders):
        return f"Horovod was built without its {framework} operations"
    return None


def on_driver(collective: str, framework: str) -> str:
    """The value of ``collective`` for the workers. It stays "auto" only if they must try Horovod to know.

    Raises:
        ValueError: If it is "horovod", and the driver has no Horovod for ``framework``.
    """
    absent = None if collective == "native" else why_absent(framework)
    if absent and collective == "horovod":
        raise ValueError(f'collective="horovod" cannot be used: {absent}. {_REMEDY}')
    return "native" if absent else collective


def load_horovod(framework: str) -> Any:
    """``horovod.torch`` or ``horovod.tensorflow``. Raises ImportError with the cause and the remedy."""
    hvd, problem = _try_import(framework)
    if problem:
        raise ImportError(f"{problem}. {_REMEDY}")
    return hvd


def on_worker(collective: str, framework: str, context: WorkerContext) -> Any:
    """Horovod's module, or None for the native engine. Every rank must call it, and gets the same answer.

    Raises:
        ImportError: If ``collective`` is "horovod", and some rank cannot import it.
    """
    hvd = None
    if collective != "native":
        hvd, own = _try_import(framework)
        problems = [(rank, each) for rank, each in enumerate(context.exchange("horovod", own)) if each]
        if problems:
            hvd, cause = None, "On rank {}, {}".format(*problems[0])
            if collective == "horovod":
                raise ImportError(f'collective="horovod" cannot be used. {cause}. {_REMEDY}')
            if context.rank == 0:
                # A worker's standard error is its channel to the driver's screen.
                print(f"Warning: using the native engine. {cause}. {_REMEDY}", file=sys.stderr, flush=True)
    if context.rank == 0:
        engine = _NATIVE[framework] if hvd is None else "Horovod"
        send(Report(f"{context.size} worker{'s' * (context.size > 1)}, on {engine}", is_detail=True))
    return hvd


def _try_import(framework: str) -> tuple[Any, str]:
    if absent := why_absent(framework):
        return None, absent
    try:
        hvd = importlib.import_module(f"horovod.{framework}")
        return (hvd, "") if hvd.gloo_built() else (None, "Horovod was built without Gloo")
    except Exception as error:
        return None, f"importing horovod.{framework} raised {type(error).__name__}: {str(error).rstrip('.')}"


class HorovodBase(Collectives):
    """Collectives on a Horovod that is already initialised.

    Over Gloo, Horovod 0.28.1 waits for a missing rank for ever, whatever its stall settings say. So a thread
    shuts Horovod down once a wait has passed ``timeout`` seconds, which makes the blocked operation raise.
    """

    name = "Horovod"

    def __init__(self, hvd: Any, timeout: float) -> None:
        self.hvd, self._timeout = hvd, timeout
        self.rank, self.size, self.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()
        self._waiting_since: float | None = None
        self._timed_out = False
        self._closed = threading.Event()
        if self.size > 1:
            threading.Thread(target=self._watch, name="collectives-watch", daemon=True).start()

    @classmethod
    @contextmanager
    def session(cls, hvd: Any, context: WorkerContext) -> Iterator[Self]:
        """Keep ``hvd`` initialised within the block, and yield collectives on it. Every rank must enter."""
        initialised = _in_driver(hvd) if context.in_driver else _in_worker(hvd, context)
        with initialised, cls(hvd, context.timeout) as collectives:
            yield collectives
            collectives.barrier()  # One rank's shutdown fails whatever the others still have in flight.

    @contextmanager
    def time_limit(self) -> Iterator[None]:
        outer, self._waiting_since = self._waiting_since, time.monotonic()
        try:
            yield
        except Exception as error:
            if self._timed_out and not isinstance(error, TimeoutError):
                raise timeout_error(self.rank, self._timeout) from error
            raise
        finally:
            self._waiting_since = outer

    def _watch(self) -> None:
        while not self._timed_out and not self._closed.wait(1.0):
            since = self._waiting_since
            if since is not None and time.monotonic() - since > self._timeout:
                self._timed_out = True
                self.hvd.shutdown()

    @abstractmethod
    def _concatenate(self, data: bytes) -> memoryview:
        """All ranks' ``data``, joined in rank order."""

    def _allgather_bytes(self, data: bytes) -> list[memoryview]:
        with self.time_limit():
            rest, shares = self._concatenate(with_length(data)), []
        for _ in range(self.size):
            end = length_of(rest)
            shares.append(rest[LENGTH_BYTES:end])
            rest = rest[end:]
        return shares

    def close(self) -> None:
        self._closed.set()


# The driver may run several lone workers at once, and a process has one Horovod.
_users: Counter[str] = Counter()
_changing = threading.Lock()


@contextmanager
def _in_worker(hvd: Any, context: WorkerContext) -> Iterator[None]:
    with rendezvous(context) as variables:
        os.environ.update(variables)
        hvd.init()
        yield
        # An error skips this, because the shutdown would fail the peers before this rank reports the cause.
        hvd.shutdown()


@contextmanager
def _in_driver(hvd: Any) -> Iterator[None]:
    name = hvd.__name__
    with _changing:
        is_ours = bool(_users[name]) or not hvd.is_initialized()
        if is_ours and not _users[name]:
            hvd.init()
        _users[name] += is_ours
    try:
        yield
    finally:
        with _changing:
            _users[name] -= is_ours
            if is_ours and not _users[name]:
                hvd.shutdown()
