"""Collectives on ``horovod.tensorflow``, which also work inside a ``tf.function``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from horovod_spark_ext.collectives import choice
from horovod_spark_ext.collectives.base import check_op
from horovod_spark_ext.collectives.horovod_base import HorovodBase
from horovod_spark_ext.collectives.horovod_session import horovod_session
from horovod_spark_ext.collectives.tensorflow_ops import TensorFlowCollectives
from horovod_spark_ext.launch.worker_context import WorkerContext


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

    def allgather(self, tensor: Any) -> Any:
        """All ranks' tensors, joined along the first axis, in whose length they may differ."""
        with self.time_limit():
            return tensor if self.size == 1 else self.hvd.allgather(tensor, name="horovod_spark_ext_rows")

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        with self.time_limit():
            return tensor if self.size == 1 else self.hvd.broadcast(tf.convert_to_tensor(tensor), root)
