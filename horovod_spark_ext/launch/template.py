"""A process that imports a framework once, and forks a supervisor for each launch. Started with ``-m``.

It runs none of the user's code and no operation of the framework, so each worker still begins afresh.
Its standard input is a socket to its owner. A request is a supervisor's three streams and a pipe, to which
go that process's id and, later, its exit code.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import socket
import struct
import sys
import threading
import time
from functools import partial

from horovod_spark_ext.launch import forks, supervisor, worker
from horovod_spark_ext.launch.warm import READY, STATUS_FORMAT


def main(owner: int, idle_seconds: float, modules: list[str]) -> None:
    if os.getppid() != owner:  # The executable is a wrapper, so the owner's end would go unseen.
        return
    gc.disable()
    for name in ("fsspec", *modules):
        with contextlib.suppress(ModuleNotFoundError):  # A worker that needs it will say so.
            importlib.import_module(name)
    gc.freeze()  # A collection would write to every page that the forks share.
    gc.enable()
    if threading.active_count() > 1:  # A fork would lack that thread, and might inherit a lock that it holds.
        return
    control = socket.socket(fileno=0)
    control.sendall(READY)
    statuses: dict[int, int] = {}
    is_wanted, used_at = True, time.monotonic()
    while os.getppid() == owner and (statuses or (is_wanted and time.monotonic() - used_at < idle_seconds)):
        if select.select([control] if is_wanted else [], [], [], 0.02 if statuses else 0.5)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 4)
            if is_wanted := bool(descriptors):
                _fork(descriptors, statuses)
        if statuses:
            used_at = time.monotonic()
            _reap(statuses)


def _fork(descriptors: list[int], statuses: dict[int, int]) -> None:
    *streams, status = descriptors
    if not (pid := os.fork()):
        forks.become(partial(_supervise, status), streams, closing=list(statuses.values()))
    for descriptor in streams:
        os.close(descriptor)
    statuses[pid] = status


def _supervise(status: int) -> None:
    os.setsid()
    _report(status, os.getpid())  # Only now is that the id of a group which the owner can kill.
    os.close(status)
    del sys.argv[1:]  # A user's module may parse them.
    importlib.invalidate_caches()
    supervisor.main(worker.main)


def _reap(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _report(statuses[pid], os.waitstatus_to_exitcode(status))
            os.close(statuses.pop(pid))


def _report(descriptor: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(descriptor, struct.pack(STATUS_FORMAT, number))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
    os._exit(0)  # A normal exit takes a second to unload a framework.
