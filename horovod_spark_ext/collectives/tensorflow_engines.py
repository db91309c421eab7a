"""The two engines for TensorFlow's tensors: TCP sockets and Horovod. Both work inside a ``tf.function``.

TensorFlow's own collective ops need its gRPC server. That server runs any graph that it is sent, and always
binds 0.0.0.0 (``GrpcServer::Init`` in grpc_server_lib.cc), so the tensors go round a ring of sockets instead.
"""

from __future__ import annotations

import hmac
import json
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from horovod_spark_ext.collectives import LENGTH_BYTES, Collectives, horovod_engine, timeout_error
from horovod_spark_ext.launch.failure import PeerLostError
from horovod_spark_ext.runtime import placement
from horovod_spark_ext.runtime.worker_context import WorkerContext

_OPS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# A message of this size fits in any socket's buffer, so sending it cannot block.
_SMALL_BYTES = 4096
# A peer sends its token as soon as it has connected. Anything slower is not a peer.
_GREETING_SECONDS = 10.0

Bytes = NDArray[np.uint8]


def open_tensorflow_collectives(
    collective: str, context: WorkerContext
) -> AbstractContextManager[TensorFlowCollectives | HorovodTensorFlowCollectives]:
    """Open the engine that ``collective`` chooses. Every rank must enter."""
    if (hvd := horovod_engine.on_worker(collective, "tensorflow", context)) is None:
        return TensorFlowCollectives(context)
    return HorovodTensorFlowCollectives.session(hvd, context)


class Ring(Collectives):
    """Collectives on NumPy arrays, in which each rank sends to the next and receives from the one before.

    A rank listens on its own address only. It accepts the one connection that shows the token which it has
    announced through the store.
    """

    name = "TCP sockets"

    def __init__(self, context: WorkerContext) -> None:
        self.rank, self.size, self.local_rank = context.rank, context.size, context.local_rank
        self._timeout, self._opened = context.timeout, ExitStack()
        if self.size == 1:
            return
        with ExitStack() as opened:
            listener = opened.enter_context(placement.listen(context.host))
            token = secrets.token_hex(16)
            peers = context.exchange("ring", json.dumps([*listener.getsockname()[:2], token]))
            address, port, next_token = json.loads(peers[(self.rank + 1) % self.size])
            self._sender = opened.enter_context(ThreadPoolExecutor(1, "collectives-send"))
            with self._translating_errors():
                self._next = opened.enter_context(socket.create_connection((address, port), self._timeout))
                opened.callback(_shut_down, self._next)  # It frees the sending thread, if that is blocked.
                self._next.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._next.sendall(next_token.encode())
                self._previous = opened.enter_context(self._accept(listener, token.encode()))
                self._previous.settimeout(self._timeout)
            self._opened = opened.pop_all()

    def _allreduce(self, tensor: NDArray[Any], op: str) -> NDArray[Any]:
        """Return a new array, which has the same bits on every rank."""
        result = np.array(tensor, order="C")
        flat, combine = result.reshape(-1), _OPS[op]
        with np.errstate(all="ignore"):  # Loss scaling makes gradients overflow on purpose.
            if flat.nbytes <= _SMALL_BYTES:  # This way takes half the messages.
                flat[:] = combine.reduce([each.view(flat.dtype) for each in self._allgather_arrays(flat)])
                return result
            # Each chunk goes round once to be reduced, and once more to be copied.
            chunks = np.array_split(flat, self.size)
            for hop in range(2 * (self.size - 1)):
                received = self._pass_on(chunks[(self.rank - hop) % self.size]).view(flat.dtype)
                chunk = chunks[(self.rank - hop - 1) % self.size]
                if hop < self.size - 1:
                    combine(chunk, received, out=chunk)
                else:
                    chunk[:] = received
        return result

    def _allgather_arrays(self, flat: NDArray[Any]) -> list[Bytes]:
        """The bytes of every rank's array, in rank order. Their lengths may differ."""
        shares = {self.rank: (latest := flat.view(np.uint8))}
        for hop in range(1, self.size):
            shares[(self.rank - hop) % self.size] = latest = self._pass_on(latest)
        return [shares[rank] for rank in range(self.size)]

    def _allgather_bytes(self, data: bytes) -> list[memoryview]:
        return [each.data for each in self._allgather_arrays(np.frombuffer(data, np.uint8))]

    def close(self) -> None:
        self._opened.close()

    def _accept(self, listener: socket.socket, token: bytes) -> socket.socket:
        deadline = time.monotonic() + self._timeout
        while (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            connection = listener.accept()[0]
            connection.settimeout(_GREETING_SECONDS)
            with suppress(OSError):
                if hmac.compare_digest(_receive(connection, len(token)).tobytes(), token):
                    return connection
            connection.close()
        raise TimeoutError

    def _pass_on(self, flat: NDArray[Any]) -> Bytes:
        """Send to the next rank while receiving from the one before, since all ranks send at once."""
        data = flat.view(np.uint8).data
        header = len(data).to_bytes(LENGTH_BYTES, "little")
        with self._translating_errors():
            is_small = len(data) <= _SMALL_BYTES
            self._next.sendall(header + data if is_small else header)
            sending = None if is_small else self._sender.submit(self._next.sendall, data)
            length = int.from_bytes(_receive(self._previous, LENGTH_BYTES).tobytes(), "little")
            received = _receive(self._previous, length)
            if sending is not None:
                sending.result()
        return received

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise timeout_error(self.rank, self._timeout) from error
        except OSError as error:
            raise PeerLostError(f"Rank {self.rank} has no connection to another worker: {error}") from error


def _receive(connection: socket.socket, length: int) -> Bytes:
    received = np.empty(length, np.uint8)
    missing = received.data
    while missing:
        if not (count := connection.recv_into(missing)):
            raise ConnectionError("it was closed at the other end")
        missing = missing[count:]
    return received


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class TensorFlowCollectives(Ring):
    """Sends tensors round the ring, on the CPU."""

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._error: Exception | None = None
        with tf.device("cpu:0"):
            self._turn = tf.Variable(0, dtype=tf.int64, trainable=False)

    def _allreduce(self, tensor: Any, op: str) -> Any:
        tensor = tf.convert_to_tensor(tensor)
        return self._on_host(partial(super()._allreduce, op=op), tensor, tensor.shape)

    def allgather(self, tensor: Any) -> Any:
        """All ranks' tensors, joined along the first axis, in whose length they may differ."""

        def gather(own: Any) -> Any:
            joined = np.concatenate(self._allgather_arrays(own.ravel()))
            return joined.view(own.dtype).reshape(-1, *own.shape[1:])

        return self._on_host(gather, tensor, [None, *tensor.shape[1:]])

    @contextmanager
    def time_limit(self) -> Iterator[None]:
        """The ring has its own timeout. A graph wraps the ring's errors, so this raises the original."""
        try:
            yield
        except tf.errors.OpError:
            if self._error is None:
                raise
            raise self._error from self._error.__cause__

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


class HorovodTensorFlowCollectives(horovod_engine.HorovodBase):
    """Collectives on ``horovod.tensorflow``."""

    def __init__(self, hvd: Any, timeout: float) -> None:
        super().__init__(hvd, timeout)
        with tf.device("cpu:0"):
            self._zero = tf.Variable(0, dtype=tf.int64, trainable=False)

    def _allreduce(self, tensor: Any, op: str) -> Any:
        kind = getattr(self.hvd, op.capitalize())
        with self.time_limit():
            return self.hvd.allreduce(self._not_constant(tensor), op=kind, name=f"horovod_spark_ext_{op}")

    def allgather(self, tensor: Any) -> Any:
        """All ranks' tensors, joined along the first axis, in whose length they may differ."""
        with self.time_limit():
            return self.hvd.allgather(self._not_constant(tensor), name="horovod_spark_ext_rows")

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
