"""The interface that trainers use, whichever library moves the bytes."""

# MERGED How gradients travel between workers.

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from types import TracebackType
from typing import Any, TypeVar

from typing_extensions import Self

from horovod_spark_ext.runtime import progress

T = TypeVar("T")


def check_op(op: str) -> None:
    if op not in ("sum", "min", "max"):
        raise ValueError(f"op must be one of ['sum', 'min', 'max'], but got {op!r}.")


class Collectives(ABC):
    """Operations over all the workers of a launch. A context manager.

    Every rank must make the same calls in the same order, from one thread at a time. A call that some
    rank never joins raises after the backend's ``timeout``.
    """

    name: str
    rank: int
    size: int
    local_rank: int

    @abstractmethod
    def allreduce(self, tensor: Any, op: str = "sum") -> Any:
        """The element-wise "sum", "min" or "max" over ranks. ``tensor`` may be overwritten."""

    @abstractmethod
    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        """Rank ``root``'s tensor. ``tensor`` has the same shape and type, and may be overwritten."""

    @abstractmethod
    def allgather_object(self, obj: T) -> list[T]:
        """Every rank's picklable ``obj``, in rank order."""

    def broadcast_object(self, obj: T, root: int = 0) -> T:
        """Rank ``root``'s picklable ``obj``. The other ranks' are ignored."""
        return self.allgather_object(obj if self.rank == root else None)[root]  # type: ignore[return-value]

    def barrier(self) -> None:
        """Return once every rank has called it."""
        self.allgather_object(None)

    def time_limit(self) -> AbstractContextManager[None]:
        """Hold a compiled function's operations to the timeout, where the engine does not do so itself."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None:
        """Release the connections, without waiting for other ranks. Safe to repeat."""

    def __enter__(self) -> Self:
        progress.enter(progress.Phase.PREPARING)  # The ranks have met.
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


class Compression(Enum):
    """Values of ``gradient_compression``. ``fp16`` sends 16-bit floats; the optimizer gets full ones."""

    none = "none"
    fp16 = "fp16"


# Horovod's are classes, matched by name so that Horovod need not be installed.
_HOROVOD_NAMES = {"NoneCompressor": Compression.none, "FP16Compressor": Compression.fp16}


def as_compression(value: object) -> Compression:
    """Our name for ``value``, which may be one of Horovod's compressors."""
    if value is None:
        return Compression.none
    if isinstance(value, Compression):
        return value
    known = _HOROVOD_NAMES.get(getattr(value, "__name__", type(value).__name__))
    if known is None:
        raise ValueError(
            f"gradient_compression must be Compression.none or Compression.fp16, but got {value!r}."
        )
    return known
