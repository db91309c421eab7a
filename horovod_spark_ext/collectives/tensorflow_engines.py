"""The two engines for TensorFlow's tensors: TCP sockets and Horovod. Both work inside a ``tf.function``.

TensorFlow's own collective ops need its gRPC server. That server runs any graph that it is sent, and always
binds 0.0.0.0 (``GrpcServer::Init`` in grpc_server_lib.cc), so the tensors go round a ring of sockets instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from horovod_spark_ext.collectives import horovod_engine
from horovod_spark_ext.collectives.base import Collectives, check_op
from horovod_spark_ext.collectives.horovod_engine import HorovodBase, horovod_session
from horovod_spark_ext.collectives.ring import Ring
from horovod_spark_ext.runtime.worker_context import WorkerContext


@contextmanager
def open_tensorflow_collectives(
    collective: str, context: WorkerContext
) -> Iterator[TensorFlowCollectives | HorovodTensorFlowCollectives]:
    """Open the engine that ``collective`` chooses. Every rank must enter."""
    hvd = horovod_engine.on_worker(collective, "tensorflow", context)
    if hvd is None:
        with TensorFlowCollectives(context) as collectives:
            yield collectives
    else:
        with horovod_session(hvd, context), HorovodTensorFlowCollectives(hvd, context.timeout) as collectives:
            yield collectives


class TensorFlowCollectives(Collectives):
    """Every operation runs on the CPU. With one rank there is no ring, and every call is the identity."""

    name = "TCP sockets"

    def __init__(self, context: WorkerContext) -> None:
        self.rank, self.size, self.local_rank = context.rank, context.size, context.local_rank
        self._ring = Ring(context) if self.size > 1 else None
        self._error: Exception | None = None
        with tf.device("cpu:0"):
            self._turn = tf.Variable(0, dtype=tf.int64, trainable=False)

    def allreduce(self, tensor: Any, op: str = "sum") -> Any:
        check_op(op)
        if self._ring is None:
            return tensor
        tensor = tf.convert_to_tensor(tensor)
        return self._on_host(partial(self._ring.allreduce, op=op), tensor, tensor.shape)

    def allgather(self, tensor: Any) -> Any:
        """All ranks' tensors, joined along the first axis, in whose length they may differ."""
        if (ring := self._ring) is None:
            return tensor

        def gather(own: Any) -> Any:
            return np.concatenate(ring.allgather(own.ravel())).view(own.dtype).reshape(-1, *own.shape[1:])

        return self._on_host(gather, tensor, [None, *tensor.shape[1:]])

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        return self.allreduce(tensor if self.rank == root else tf.zeros_like(tensor))

    def _allgather_bytes(self, data: bytes) -> list[memoryview]:
        own = np.frombuffer(data, np.uint8)
        return [each.data for each in (self._ring.allgather(own) if self._ring else [own])]

    @contextmanager
    def time_limit(self) -> Iterator[None]:
        """The ring has its own timeout. A graph wraps the ring's errors, so this raises the original."""
        try:
            yield
        except tf.errors.OpError:
            if self._error is None:
                raise
            raise self._error from self._error.__cause__

    def close(self) -> None:
        if self._ring is not None:
            self._ring.close()

    def _on_host(self, function: Callable[[Any], Any], tensor: Any, shape: Any) -> Any:
        if tf.executing_eagerly():
            return tf.convert_to_tensor(function(tensor.numpy()))

        def run(array: Any) -> Any:
            try:
                return function(array)
            except Exception as error:
                self._error = error
                raise

        # Ranks must not pair these calls differently. A graph orders a nested function or a tf.cond only by
        # the variables that it writes (AutomaticControlDependencies), so each call lies between two writes.
        with tf.control_dependencies([self._turn.assign_add(1, read_value=False)]):
            result = tf.numpy_function(run, [tensor], tensor.dtype, stateful=True)
        with tf.control_dependencies([result]):
            self._turn.assign_add(1, read_value=False)
        return tf.ensure_shape(result, shape)


class HorovodTensorFlowCollectives(HorovodBase):
    """Collectives on ``horovod.tensorflow``."""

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

    def _concatenate(self, data: bytes) -> memoryview:
        own = tf.convert_to_tensor(np.frombuffer(data, np.uint8))
        return memoryview(self.hvd.allgather(own, name="horovod_spark_ext_object").numpy())

    def _not_constant(self, tensor: Any) -> Any:
        """The same values, made to depend on a variable.

        Horovod registers its ops as stateless, so TensorFlow runs one with a constant input while it builds
        the graph. A rank that traces alone would wait for ever, and later steps would get a stale result.
        """
        tensor = tf.convert_to_tensor(tensor)
        return tensor if tf.executing_eagerly() else tensor + tf.cast(self._zero, tensor.dtype)
