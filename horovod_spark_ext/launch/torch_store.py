"""Keeps the store of a function's own ``init_process_group`` to the worker's address.

A ``TCPStore`` that opens its own socket listens on every interface, whatever host it is given, and torch has
no setting against that. So the name through which torch's rendezvous makes the store is replaced.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import socket
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from horovod_spark_ext.runtime.placement import resolve

_MODULE = "torch.distributed.rendezvous"


def confine_store(host: str) -> None:
    """Make torch's rendezvous listen on ``host``, now or once torch is imported. It does not import torch."""
    if _MODULE in sys.modules:
        _confine(sys.modules[_MODULE], host)
    else:
        sys.meta_path.insert(0, _ConfiningFinder(host))


class _ConfiningFinder(MetaPathFinder):
    def __init__(self, host: str) -> None:
        self._host = host

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target) if fullname == _MODULE else None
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
        if is_master and (listener := _listen(host_name, own_host, port)) is not None:
            port = listener.getsockname()[1]
            # Before torch 2.8, the libuv server takes no socket of ours.
            options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
        return make_store(host_name, port, world_size, is_master, *rest, **options)

    module.TCPStore = confined_store


def _listen(named_host: str, own_host: str, port: int) -> socket.socket | None:
    """None if the port is taken, as by an earlier store of this process, which torch then shares."""
    named, own = resolve(named_host), resolve(own_host)
    # A host's own name may mean loopback to itself alone, and a name may stand for an address of no host.
    is_hidden = ipaddress.ip_address(named).is_loopback and not ipaddress.ip_address(own).is_loopback
    address = own if is_hidden or not _is_local(named) else named
    try:
        return socket.create_server((address, port), family=_family(address), backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    return None


def _is_local(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(_family(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
