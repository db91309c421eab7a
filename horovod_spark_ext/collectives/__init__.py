"""The operations that trainers run over all ranks, whichever library moves the bytes."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any, TypeVar, cast

import cloudpickle
from typing_extensions import Self

from data_loaders.stored_paths import public
from horovod_spark_ext.runtime import progress, signing

T = TypeVar("T")

LENGTH_BYTES = 8


def timeout_error(rank: int, seconds: float) -> TimeoutError:
    """The error of a rank whose peers did not join an operation in time."""
    return TimeoutError(
        f"Rank {rank} waited {seconds:g} s for the other workers. If they are only slow, raise the backend's "
        "timeout."
    )


def with_length(data: bytes) -> bytes:
    """Put the length in front of ``data``, so that it can be padded or joined to other messages."""
    return len(data).to_bytes(LENGTH_BYTES, "little") + data


def length_of(message: memoryview) -> int:
    """The length, header included, of the ``with_length`` message at the start of ``message``."""
    return LENGTH_BYTES + int.from_bytes(message[:LENGTH_BYTES], "little")


class Collectives(ABC):
    """Operations over all the workers of a launch. A context manager.

    Every rank must make the same calls in the same order, from one thread at a time. A call that some
    rank never joins raises after the backend's ``timeout``.

    Objects travel as pickles that are signed with the launch's secret, and an engine moves only their bytes.
    The object collectives of torch and Horovod are not used, because they unpickle whatever arrives.
    """

    name: str
    rank: int
    size: int
    local_rank: int

    def allreduce(self, tensor: Any, op: str = "sum") -> Any:
        """The element-wise "sum", "min" or "max" over ranks. ``tensor`` may be overwritten."""
        if op not in ("sum", "min", "max"):
            raise ValueError(f"op must be one of ['sum', 'min', 'max'], but got {op!r}.")
        return tensor if self.size == 1 else self._allreduce(tensor, op)

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        """Rank ``root``'s tensor. ``tensor`` has the same shape and type, and may be overwritten."""
        return self.broadcast_object(tensor, root)

    def allgather_object(self, obj: T) -> list[T]:
        """Every rank's picklable ``obj``, in rank order.

        Raises:
            SignatureError: If a message does not carry this launch's signature. It is then not unpickled.
        """
        return [obj] if self.size == 1 else [_load(each) for each in self._allgather_bytes(_dump(obj))]

    def broadcast_object(self, obj: T, root: int = 0) -> T:
        """Rank ``root``'s picklable ``obj``. The other ranks' are ignored. Raises as ``allgather_object``."""
        if self.size == 1:
            return obj
        message = self._broadcast_bytes(_dump(obj) if self.rank == root else b"", root)
        return obj if self.rank == root else cast(T, _load(message))

    def barrier(self) -> None:
        """Return once every rank has called it."""
        if self.size > 1:
            self._allgather_bytes(b"")

    def time_limit(self) -> AbstractContextManager[None]:
        """Hold a compiled function's operations to the timeout, where the engine does not do so itself."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None:
        """Release the connections, without waiting for other ranks. Safe to repeat."""

    def __enter__(self) -> Self:
        progress.enter(progress.Phase.PREPARING)  # The ranks have met.
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.close()

    # An engine implements these, which are called only if there are several ranks.

    @abstractmethod
    def _allreduce(self, tensor: Any, op: str) -> Any: ...

    @abstractmethod
    def _allgather_bytes(self, data: bytes) -> Sequence[memoryview]:
        """Every rank's ``data``, in rank order. Their lengths may differ."""

    def _broadcast_bytes(self, data: bytes, root: int) -> memoryview:
        """Rank ``root``'s ``data``. The other ranks pass no bytes."""
        return self._allgather_bytes(data)[root]


def _dump(obj: object) -> bytes:
    return signing.sign(cloudpickle.dumps(obj))


def _load(message: memoryview) -> Any:
    return pickle.loads(signing.verify(message))


@public("horovod_spark_ext")
class Compression(Enum):
    """Values of ``gradient_compression``. ``fp16`` sends 16-bit floats; the optimizer gets full ones."""

    none = "none"
    fp16 = "fp16"


# Horovod's are classes, matched by name so that Horovod need not be installed.
_HOROVOD_NAMES = {"NoneCompressor": Compression.none, "FP16Compressor": Compression.fp16}


def as_compression(value: object) -> Compression:
    """Convert None, or one of Horovod's compressors. Raises ``ValueError`` for an unknown value."""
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
