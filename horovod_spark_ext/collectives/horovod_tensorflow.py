"""Collectives on ``horovod.tensorflow``, which also work inside a ``tf.function``."""

from __future__ import annotations

from typing import Any, TypeVar

import tensorflow as tf

from horovod_spark_ext.collectives.base import Collectives, check_op

T = TypeVar("T")


class HorovodTensorFlowCollectives(Collectives):
    """On a Horovod that is initialised."""

    name = "Horovod"

    def __init__(self, hvd: Any) -> None:
        self._hvd = hvd
        self.rank, self.size, self.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()

    def allreduce(self, tensor: Any, op: str = "sum") -> Any:
        check_op(op)
        if self.size == 1:
            return tensor
        return self._hvd.allreduce(tf.convert_to_tensor(tensor), op=getattr(self._hvd, op.capitalize()))

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        return tensor if self.size == 1 else self._hvd.broadcast(tf.convert_to_tensor(tensor), root)

    def allgather_object(self, obj: T) -> list[T]:
        if self.size == 1:
            return [obj]
        gathered: list[T] = self._hvd.allgather_object(obj, name="horovod_spark_ext_object")
        return gathered

    def close(self) -> None:
        """Whoever initialised Horovod shuts it down."""
