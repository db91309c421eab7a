"""Collectives on ``horovod.tensorflow``, which also work inside a ``tf.function``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from horovod_spark_ext.collectives import choice
from horovod_spark_ext.collectives.base import check_op
from horovod_spark_ext.collectives.horovod_base import HorovodBase, horovod_session
from horovod_spark_ext.collectives.tensorflow_ops import TensorFlowCollectives
from horovod_spark_ext.runtime.worker_context import WorkerContext


@contextmanager
def open_tensorflow_collectives(
    collective: str, context: WorkerContext
) -> Iterator[TensorFlowCollectives | HorovodTensorFlowCollectives]:
    hvd = choice.on_worker(collective, "tensorflow", context)
    if hvd is None:
        with TensorFlowCollectives(context) as collectives:
            yield collectives
    else:
        with horovod_session(hvd, context), HorovodTensorFlowCollectives(hvd, context.timeout) as collectives:
            yield collectives


class HorovodTensorFlowCollectives(HorovodBase):
    def __init__(self, hvd: Any, timeout: float) -> None:
        super().__init__(hvd, timeout)
        with tf.device("cpu:0"):
            self._zero = tf.Variable(0, dtype=tf.int64, trainable=False)

    def allreduce(self, tensor: Any, op: str = "sum") -> Any:
        check_op(op)
        if self.size == 1:
            return tensor
        with self.time_limit():
            return self.hvd.allreduce(
                self._not_constant(tensor),
                op=getattr(self.hvd, op.capitalize()),
                name=f"horovod_spark_ext_{op}",
            )

    def allgather(self, tensor: Any) -> Any:
        """All ranks' tensors, joined along the first axis, in whose length they may differ."""
        if self.size == 1:
            return tensor
        with self.time_limit():
            return self.hvd.allgather(self._not_constant(tensor), name="horovod_spark_ext_rows")

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        with self.time_limit():
            return tensor if self.size == 1 else self.hvd.broadcast(self._not_constant(tensor), root)

    def _not_constant(self, tensor: Any) -> Any:
        """The same values, made to depend on a variable.

        Horovod registers its ops as stateless, so TensorFlow runs one with a constant input while it builds
        the graph. A rank that traces alone would wait for ever, and later steps would get a stale result.
        """
        tensor = tf.convert_to_tensor(tensor)
        return tensor if tf.executing_eagerly() else tensor + tf.cast(self._zero, tensor.dtype)
