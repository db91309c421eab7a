"""How the supervisors choose the point at which all their workers pause. Until then they send nothing.

One of them asks rank 0 for a round. In it, each holds its worker back and reports the points that the worker
has passed, and all pause at the one after the highest. Threads of the workers could not do this, because
``horovod.torch`` keeps the GIL while it waits for a rank that is being held back.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import math
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Callable

from horovod_spark_ext.launch.channel import EXCHANGE, Channel
from horovod_spark_ext.runtime import placement
from horovod_spark_ext.runtime.pauses import Notice

_ADDRESS = f"{EXCHANGE}{'0' * 16}.0.0"  # The workers' own exchanges count their turns from 1.
_MESSAGE = struct.Struct("<qq")  # A point, and a `Wish`.
# In place of a point.
_ROUND = -1  # It asks for a round, or begins one.
_PENDING = -2  # The rank has yet to reach the last round's point, so this round must choose none.
_TICK_SECONDS = 0.02
_GREETING_SECONDS = 10.0  # A peer sends its token as soon as it has connected.


def start(channel: Channel, rank: int, size: int, host: str, notice: Notice) -> None:
    """Take part in the rounds from a thread, until a supervisor ends. Rank 0 listens on ``host``."""
    if rank == 0:
        listener, token = placement.listen(host), secrets.token_hex(16)
        channel.write(_ADDRESS, json.dumps([*listener.getsockname()[:2], token]).encode())
        _in_thread(lambda: _lead(listener, token.encode(), size))
    _in_thread(lambda: _take_part(channel, notice))


def _in_thread(action: Callable[[], None]) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # A lost peer or store ends the launch in other ways.
            action()

    threading.Thread(target=run, name="agreement", daemon=True).start()


def _lead(listener: socket.socket, token: bytes, size: int) -> None:
    with contextlib.ExitStack() as opened, selectors.DefaultSelector() as asking:
        peers: list[socket.socket] = []
        with listener:
            while len(peers) < size:
                if (peer := _accept(listener, token)) is not None:
                    peers.append(opened.enter_context(peer))
                    asking.register(peer, selectors.EVENT_READ)
        while asking.select():
            for peer in peers:
                _send(peer, _ROUND)
            points, wishes = zip(*map(_answer_of, peers), strict=True)
            # The wish to leave includes that to save.
            point = _PENDING if _PENDING in points or not max(wishes) else max(points) + 1
            for peer in peers:
                _send(peer, point, max(wishes))


def _accept(listener: socket.socket, token: bytes) -> socket.socket | None:
    peer = listener.accept()[0]
    peer.settimeout(_GREETING_SECONDS)
    with contextlib.suppress(OSError):
        if hmac.compare_digest(_read(peer, len(token)), token):
            return _prepared(peer)
    peer.close()
    return None


def _answer_of(peer: socket.socket) -> tuple[int, int]:
    while (answer := _receive(peer))[0] == _ROUND:
        pass
    return answer


def _take_part(channel: Channel, notice: Notice) -> None:
    posted = next(data for _ in channel.polls(math.inf) if (data := channel.read(_ADDRESS)) is not None)
    host, port, token = json.loads(posted)
    with socket.create_connection((host, port)) as leader, selectors.DefaultSelector() as called:
        _prepared(leader).sendall(token.encode())
        called.register(leader, selectors.EVENT_READ)
        notice.is_connected = True
        try:
            while True:
                while not called.select(_TICK_SECONDS):
                    if notice.is_heeded and notice.wish and not notice.is_pending:
                        _send(leader, _ROUND)
                        break
                _receive(leader)
                with notice.locked():
                    _send(leader, _PENDING if notice.is_pending else notice.passed, notice.wish)
                    point, wish = _receive(leader)
                    if point != _PENDING:
                        notice.agreed, notice.pause_at = wish, point
        finally:
            notice.is_connected = False


def _prepared(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)  # The driver notices a host that has gone silent.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _send(connection: socket.socket, point: int, wish: int = 0) -> None:
    connection.sendall(_MESSAGE.pack(point, wish))


def _receive(connection: socket.socket) -> tuple[int, int]:
    point, wish = _MESSAGE.unpack(_read(connection, _MESSAGE.size))
    return point, wish


def _read(connection: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (more := connection.recv(length - len(data))):
            raise ConnectionError("The other supervisor has ended.")
        data += more
    return data
