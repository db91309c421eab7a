"""Joins the workers in a ring of TCP connections, which carries NumPy arrays and bytes."""

from __future__ import annotations

import hmac
import json
import secrets
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from horovod_spark_ext.collectives.base import LENGTH_BYTES, timeout_error
from horovod_spark_ext.launch.failure import PeerLostError
from horovod_spark_ext.runtime import placement
from horovod_spark_ext.runtime.worker_context import WorkerContext

_OPS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# A message of this size fits in any socket's buffer, so sending it cannot block.
_SMALL_BYTES = 4096
# A peer sends its token as soon as it has connected. Anything slower is not a peer.
_GREETING_SECONDS = 10.0

Bytes = NDArray[np.uint8]


class Ring:
    """Each rank sends to the next and receives from the one before. It needs two ranks or more.

    A rank listens on its own address only. It accepts the one connection that shows the token which it has
    announced through the store.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._rank, self._size, self.timeout = context.rank, context.size, context.timeout
        with ExitStack() as opened:
            listener = opened.enter_context(placement.listen(context.host))
            token = secrets.token_hex(16)
            peers = context.exchange("ring", json.dumps([*listener.getsockname()[:2], token]))
            address, port, next_token = json.loads(peers[(self._rank + 1) % self._size])
            self._sender = opened.enter_context(ThreadPoolExecutor(1, "collectives-send"))
            with self._translating_errors():
                self._next = opened.enter_context(socket.create_connection((address, port), self.timeout))
                opened.callback(_shut_down, self._next)  # It frees the sending thread, if that is blocked.
                self._next.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._next.sendall(next_token.encode())
                self._previous = opened.enter_context(self._accept(listener, token.encode()))
            self._opened = opened.pop_all()

    def allreduce(self, array: NDArray[Any], op: str) -> NDArray[Any]:
        """A new array with the "sum", "min" or "max" over ranks, which has the same bits on each."""
        result = np.array(array, order="C")
        flat, combine = result.reshape(-1), _OPS[op]
        with np.errstate(all="ignore"):  # Loss scaling makes gradients overflow on purpose.
            if flat.nbytes <= _SMALL_BYTES:  # This way takes half the messages.
                flat[:] = combine.reduce([each.view(flat.dtype) for each in self.allgather(flat)])
                return result
            # Each chunk goes round once to be reduced, and once more to be copied.
            chunks = np.array_split(flat, self._size)
            for hop in range(2 * (self._size - 1)):
                received = self._pass_on(chunks[(self._rank - hop) % self._size]).view(flat.dtype)
                chunk = chunks[(self._rank - hop - 1) % self._size]
                if hop < self._size - 1:
                    combine(chunk, received, out=chunk)
                else:
                    chunk[:] = received
        return result

    def allgather(self, flat: NDArray[Any]) -> list[Bytes]:
        """The bytes of every rank's array, in rank order. Their lengths may differ."""
        shares = {self._rank: (latest := flat.view(np.uint8))}
        for hop in range(1, self._size):
            shares[(self._rank - hop) % self._size] = latest = self._pass_on(latest)
        return [shares[rank] for rank in range(self._size)]

    def close(self) -> None:
        self._opened.close()

    def _accept(self, listener: socket.socket, token: bytes) -> socket.socket:
        deadline = time.monotonic() + self.timeout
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
            if self._previous.gettimeout() != self.timeout:
                self._previous.settimeout(self.timeout)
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
            raise timeout_error(self._rank, self.timeout) from error
        except OSError as error:
            raise PeerLostError(f"Rank {self._rank} has no connection to another worker: {error}") from error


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
