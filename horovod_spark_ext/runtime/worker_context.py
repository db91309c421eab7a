"""What a function can learn about the launch that runs it: its rank, its peers and its GPU."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from data_loaders.stored_paths import public
from horovod_spark_ext.runtime.placement import LOOPBACK

T = TypeVar("T")

DEFAULT_TIMEOUT = 1800.0


class Exchanger(Protocol):
    """The part of a launch's channel that workers use. ``turn`` counts the exchanges of one ``key``."""

    def exchange(
        self, key: str, turn: int, value: str, rank: int, size: int, timeout: float
    ) -> list[str]: ...


@dataclass(frozen=True)
class WorkerContext:
    """One worker's view of its launch. The defaults describe a lone worker in the driver."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = LOOPBACK  # The address to bind and announce.
    threads: int = 1
    in_driver: bool = True
    timeout: float = DEFAULT_TIMEOUT  # Seconds that one rank may wait for another.
    gpus: tuple[str, ...] = ()  # The addresses that Spark assigned to the task.
    channel: Exchanger | None = field(default=None, repr=False)
    # Only in the driver, where reports need not travel.
    on_report: Callable[[Any], None] | None = field(default=None, repr=False, compare=False)
    _rounds: Counter[str] = field(default_factory=Counter, init=False, repr=False, compare=False)

    def is_gpu_assigned(self) -> bool:
        """Whether Spark chose this worker's GPU, and the user has not overruled that."""
        use_local_rank = os.environ.get("HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX", "0")
        return bool(self.gpus) and use_local_rank.lower() in ("", "0", "false")

    def gpu_index(self) -> int | None:
        """This worker's GPU as an index among the visible ones, or None where all are hidden.

        It is the GPU that Spark assigned, else the local rank. Whether CUDA works is not checked.
        """
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is not None and listed.strip() in ("", "-1"):
            return None
        if not self.is_gpu_assigned():
            return self.local_rank
        address = self.gpus[0]
        visible = [device.strip() for device in listed.split(",")] if listed else []
        if address in visible:
            return visible.index(address)
        # Some discovery scripts number the visible devices from 0, whatever their names.
        if address.isdecimal() and (not visible or int(address) < len(visible)):
            return int(address)
        raise RuntimeError(
            f"Spark assigned GPU {address!r} to rank {self.rank}, but CUDA_VISIBLE_DEVICES is {listed!r}. "
            "List that GPU there, or set HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX=1 to use the local rank."
        )

    def exchange(self, key: str, value: str) -> list[str]:
        """Every rank's ``value`` for ``key``, in rank order. A key may be used again.

        This goes through files, so it is for setting up, not for each step. It raises as soon as a rank
        ends without taking part, and ``TimeoutError`` after ``timeout`` seconds.
        """
        if self.size == 1:
            return [value]
        if self.channel is None:
            raise RuntimeError(f"A context of {self.size} workers needs a channel to exchange {key!r}.")
        self._rounds[key] += 1
        return self.channel.exchange(key, self._rounds[key], value, self.rank, self.size, self.timeout)


# A worker process has one context for all its threads. The driver may run several fits, one a thread.
_of_process: WorkerContext | None = None
of_thread: ContextVar[WorkerContext | None] = ContextVar("worker_context", default=None)


def find() -> WorkerContext | None:
    """The running worker's context, or None outside a worker."""
    return of_thread.get() or _of_process


def current() -> WorkerContext:
    """The running worker's context."""
    if (context := find()) is None:
        raise RuntimeError("There is no worker context here: call this in a function that a backend runs.")
    return context


@public("horovod_spark_ext")
def rank() -> int:
    """This worker's number, from 0. Outside a worker, 0."""
    return (find() or WorkerContext()).rank


@public("horovod_spark_ext")
def size() -> int:
    """The number of workers. Outside a worker, 1."""
    return (find() or WorkerContext()).size


@public("horovod_spark_ext")
def local_rank() -> int:
    """This worker's number among those on its host. Outside a worker, 0."""
    return (find() or WorkerContext()).local_rank


def set_for_process(context: WorkerContext) -> None:
    global _of_process
    _of_process = context


@contextlib.contextmanager
def bound(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable this value within the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def choose_gpu(context: WorkerContext, count: int) -> int | None:
    """An index among the ``count`` GPUs that the framework sees, or None for the CPU.

    Every framework follows this rule, in training and in ``transform``. It is the GPU that Spark assigned,
    which tasks with a fractional amount share. With no assignment, a host's workers take its GPUs in turn.
    """
    index = context.gpu_index() if count else None
    if index is None or index < count:
        return index
    if context.is_gpu_assigned():
        raise RuntimeError(
            f"Spark assigned GPU {context.gpus[0]!r} to rank {context.rank}, and its process sees only "
            f"{count}. Make the discovery script list the GPUs that executors see, or pass use_gpu=False."
        )
    if index == count < context.local_size:
        warnings.warn(
            f"{context.local_size} workers share this host's {count} GPUs, which is slower than one worker "
            "for each. Lower num_proc, or set spark.task.resource.gpu.amount.",
            stacklevel=1,
        )
    return index % count


def require_gpu(context: WorkerContext, count: int, framework: str, *, is_cpu_build: bool) -> None:
    """Refuse to train on the CPU while holding a GPU of the cluster's.

    Args:
        context: The worker, with the GPUs that Spark assigned to its task.
        count: The GPUs that the framework can use.
        framework: Its name, for the message.
        is_cpu_build: Whether it was built without support for GPUs.
    """
    # Whoever has hidden every GPU from the worker has asked for the CPU.
    if count or not context.gpus or context.gpu_index() is None:
        return
    problem = (
        f"its {framework} is a build for the CPU. Install a CUDA build on the executors"
        if is_cpu_build
        else f"its {framework} can use no GPU. Check the executors' GPU driver and CUDA libraries"
    )
    raise RuntimeError(
        f"Spark assigned GPU {context.gpus[0]!r} to rank {context.rank}, but {problem}, or pass "
        "use_gpu=False to train on the CPU."
    )
