"""The ring that carries TensorFlow's tensors, with a thread for each rank."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from horovod_spark_ext.collectives.tensorflow_engines import Ring
from horovod_spark_ext.launch.failure import PeerLostError


def on_ring(size, function, meddle=lambda announced: None):
    announced = [None] * size
    met = threading.Barrier(size, lambda: meddle(announced))

    def run(rank):
        def exchange(key, value):
            announced[rank] = value
            met.wait()
            return announced

        context = SimpleNamespace(
            rank=rank, size=size, local_rank=rank, timeout=60, host="127.0.0.1", exchange=exchange
        )
        with closing(Ring(context)) as ring:
            return function(ring, rank)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (1025,), (300_001, 2)])
def test_every_rank_gets_the_same_bits_of_what_numpy_gives(size, shape):
    arrays = np.random.default_rng(0).normal(size=(size, *shape))

    for op in ("sum", "min", "max"):
        first, *others = on_ring(size, lambda ring, rank, op=op: ring.allreduce(arrays[rank], op))

        np.testing.assert_allclose(first, getattr(arrays, op)(axis=0), atol=1e-12)
        assert all(np.array_equal(first, each) for each in others)


def test_a_connection_without_the_token_is_dropped_and_the_ring_still_forms():
    strays = []

    def connect_first(announced):
        address, port, token = json.loads(announced[0])
        strays.append(socket.create_connection((address, port)))
        strays[0].sendall(b"?" * len(token))

    assert on_ring(2, lambda ring, rank: ring.allreduce(np.array(rank + 1), "sum"), connect_first) == [3, 3]
    with strays[0] as stray:
        assert stray.recv(1) == b""


def test_a_rank_that_has_gone_is_reported_as_a_lost_peer():
    with pytest.raises(PeerLostError):
        on_ring(2, lambda ring, rank: rank or ring.allreduce(np.ones(1), "sum"))
