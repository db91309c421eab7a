"""Lets ``hvd.init()`` and ``torch.distributed.init_process_group()`` find the other workers.

Horovod's Gloo controller meets through a key-value store over HTTP. Rank 0 serves one that holds only bytes,
so neither Horovod's launcher nor its elastic server, which unpickles what it is sent, is ever started.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import socket
import socketserver
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from horovod_spark_ext.runtime import placement, progress, worker_context
from horovod_spark_ext.runtime.placement import is_loopback, listen, listen_at, resolve
from horovod_spark_ext.runtime.worker_context import WorkerContext

# A value is one Gloo address for each peer, of about 140 bytes.
_MAX_VALUE_BYTES = 1 << 20
_MAX_STORE_BYTES = 1 << 30

_TORCH_RENDEZVOUS = "torch.distributed.rendezvous"
_INTERFACE_VARIABLES = ("HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class KeyValueServer(socketserver.ThreadingTCPServer):
    """The store through which Horovod's ranks learn each other's addresses."""

    daemon_threads = True

    def __init__(self, host: str) -> None:
        super().__init__((host, 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listen(host)
        self.values: dict[str, bytes] = {}
        self.stored_bytes = 0
        self.port: int = self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), name="rendezvous", daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: KeyValueServer
    protocol_version = "HTTP/1.1"
    timeout = 60

    def do_GET(self) -> None:
        value = self.server.values.get(self.path)
        self._answer(HTTPStatus.NOT_FOUND if value is None else HTTPStatus.OK, value or b"")

    def do_PUT(self) -> None:
        length = self.headers.get("Content-Length", "")
        room = min(_MAX_VALUE_BYTES, _MAX_STORE_BYTES - self.server.stored_bytes)
        if not length.isdecimal() or int(length) > room:
            return self._answer(HTTPStatus.BAD_REQUEST)
        self.server.stored_bytes += int(length) + len(self.path)
        self.server.values[self.path] = self.rfile.read(int(length))
        return self._answer(HTTPStatus.OK)

    def do_DELETE(self) -> None:
        """A group's ranks have all connected. A later hvd.init() must not see these addresses."""
        group = self.path.rpartition("/")[0] + "/"
        for key in [key for key in list(self.server.values) if key.startswith(group)]:
            self.server.values.pop(key, None)
        self._answer(HTTPStatus.OK)

    def log_message(self, *arguments: Any) -> None:
        pass

    def _answer(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def horovod_ranks(nodes: Sequence[str], rank: int) -> dict[str, int]:
    """Local ranks count a host's workers. Cross ranks count the hosts that have that local rank."""
    local_rank = nodes[:rank].count(nodes[rank])
    peers = [node for node, workers in Counter(nodes).items() if workers > local_rank]
    return {
        "RANK": rank,
        "SIZE": len(nodes),
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": nodes.count(nodes[rank]),
        "CROSS_RANK": peers.index(nodes[rank]),
        "CROSS_SIZE": len(peers),
    }


@contextmanager
def rendezvous(context: WorkerContext) -> Iterator[dict[str, str]]:
    """The variables that the two libraries read. Every rank must enter, and rank 0 serves until it leaves."""
    with ExitStack() as stack:
        own = {"node": os.environ.get("NODE_RANK", "0"), "host": context.host}
        if context.rank == 0:
            with listen(context.host) as reserved:
                own["torch"] = str(reserved.getsockname()[1])
                own["horovod"] = str(stack.enter_context(KeyValueServer(context.host)).port)
        peers = [json.loads(each) for each in context.exchange("rendezvous", json.dumps(own))]
        horovod = {
            **horovod_ranks([peer["node"] for peer in peers], context.rank),
            "HOSTNAME": f"node{own['node']}",  # It only names the group of a host's workers.
            "CONTROLLER": "gloo",
            "CPU_OPERATIONS": "gloo",
            "GLOO_RENDEZVOUS_ADDR": peers[0]["host"],
            "GLOO_RENDEZVOUS_PORT": peers[0]["horovod"],
            "GLOO_TIMEOUT_SECONDS": os.getenv("HOROVOD_GLOO_TIMEOUT_SECONDS", math.ceil(context.timeout)),
        }
        yield {
            **placement.interface_variables(resolve(context.host), _INTERFACE_VARIABLES),
            **{f"HOROVOD_{name}": str(value) for name, value in horovod.items()},
            "MASTER_ADDR": peers[0]["host"],
            "MASTER_PORT": peers[0]["torch"],
        }


def call_with_rendezvous(fn: Callable[[], Any]) -> Any:
    """Call a function of the user's, which may join Horovod or ``torch.distributed`` by itself."""
    with rendezvous(worker_context.current()) as variables:
        os.environ.update(variables)
        confine_store(worker_context.current().host)
        progress.enter(progress.Phase.UNWATCHED)
        result = fn()
        # A worker runs no atexit handler, and Horovod's peers take a sudden exit for a failure.
        for name in ("horovod.torch", "horovod.tensorflow"):
            if (hvd := sys.modules.get(name)) is not None and hvd.is_initialized():
                hvd.shutdown()
        return result


def confine_store(host: str) -> None:
    """Make torch's rendezvous listen on ``host``, now or once torch is imported. It does not import torch.

    A ``TCPStore`` that opens its own socket listens on every interface, whatever host it is given, and torch
    has no setting against that. So the name through which torch's rendezvous makes the store is replaced.
    """
    if _TORCH_RENDEZVOUS in sys.modules:
        _confine(sys.modules[_TORCH_RENDEZVOUS], host)
    else:
        sys.meta_path.insert(0, _ConfiningFinder(host))


class _ConfiningFinder(MetaPathFinder):
    def __init__(self, host: str) -> None:
        self._host = host

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target) if fullname == _TORCH_RENDEZVOUS else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_confine(module: Any) -> None:
                execute(module)
                _confine(module, self._host)

            loader.exec_module = execute_and_confine
        return spec


def _confine(module: Any, own_host: str) -> None:
    make_store = module.TCPStore

    def confined_store(
        host_name: str, port: int, world_size: Any = None, is_master: bool = False, *rest: Any, **options: Any
    ) -> Any:
        if is_master and (listener := _listen_for_torch(host_name, own_host, port)) is not None:
            port = listener.getsockname()[1]
            # Before torch 2.8, the libuv server takes no socket of ours.
            options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
        return make_store(host_name, port, world_size, is_master, *rest, **options)

    module.TCPStore = confined_store


def _listen_for_torch(named_host: str, own_host: str, port: int) -> socket.socket | None:
    """None if the port is taken, as by an earlier store of this process, which torch then shares."""
    address, named = resolve(own_host), resolve(named_host)
    # A host's own name may mean loopback to itself alone, and a name may stand for an address of no host.
    if is_loopback(address) or not is_loopback(named):
        with contextlib.suppress(OSError), listen_at(named, 0):
            address = named
    try:
        return listen_at(address, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    return None
