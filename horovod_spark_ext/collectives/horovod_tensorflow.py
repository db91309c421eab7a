"""Collectives on ``horovod.tensorflow``, which also work inside a ``tf.function``."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from horovod_spark_ext.collectives.base import check_op
from horovod_spark_ext.collectives.horovod_base import HorovodBase


class HorovodTensorFlowCollectives(HorovodBase):
    def allreduce(self, tensor: Any, op: str = "sum") -> Any:
        check_op(op)
        if self.size == 1:
            return tensor
        with self.time_limit():
            return self.hvd.allreduce(
                tf.convert_to_tensor(tensor),
                op=getattr(self.hvd, op.capitalize()),
                name=f"horovod_spark_ext_{op}",
            )

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        with self.time_limit():
            return tensor if self.size == 1 else self.hvd.broadcast(tf.convert_to_tensor(tensor), root)
