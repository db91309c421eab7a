"""Warm starts: a server process imports a framework once, and forks a supervisor for each launch.

The server runs none of the user's code and no operation of the framework, so each worker still begins afresh.
Its standard input is a socket to its owner. A request is a supervisor's stdin and stderr, and a pipe to
which go that process's id and, later, its exit code.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, TextIO

DEFAULT_SECONDS = 120.0

_READY = b"r"
_MOST_SERVERS = 3
_FORK_SECONDS = 10.0
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass
class Fork:
    """A forked process, behind the few members of ``Popen`` that are used."""

    pid: int
    exit_code: Callable[[], int | None]  # None while it runs, and negative after a signal. It never blocks.
    stdin: IO[bytes]
    stdout: IO[bytes] | None = None
    stderr: IO[bytes] | None = None
    returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self.exit_code()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return code

    def kill(self) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def fork_with_pipes(main: Callable[[], object]) -> Fork:
    """Run ``main`` in a child with piped streams. This process must not have started a thread."""
    (their_in, own_in), (own_out, their_out), (own_err, their_err) = os.pipe(), os.pipe(), os.pipe()
    pid = _fork(main, {0: their_in, 1: their_out, 2: their_err}, closing=(own_in, own_out, own_err))
    streams = os.fdopen(own_in, "wb"), os.fdopen(own_out, "rb"), os.fdopen(own_err, "rb")
    return Fork(pid, partial(_reap, pid), *streams)


def _fork(main: Callable[[], object], streams: Mapping[int, int], closing: Iterable[int]) -> int:
    """Run ``main`` in a new process, to which these descriptors pass as its standard streams."""
    if pid := os.fork():
        for descriptor in streams.values():
            os.close(descriptor)
        return pid
    code = 1
    try:
        for number, descriptor in streams.items():
            os.dup2(descriptor, number)
        for descriptor in (*streams.values(), *closing):
            os.close(descriptor)
        sys.stdout, sys.stderr = _reopened(sys.stdout), _reopened(sys.stderr)
        vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)
        main()
        code = 0
    except SystemExit as leaving:  # As from a fork that the user's code has made.
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _reopened(stream: TextIO) -> TextIO:
    """A new stream, because the old one remembers that its file could seek, and a pipe cannot."""
    raw = io.FileIO(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True)


def _reap(pid: int) -> int | None:
    """The exit code of a child of this process, or None while it runs."""
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # It was reaped with the other descendants.
        return -signal.SIGKILL
    return os.waitstatus_to_exitcode(status) if ended else None


def _reported_code(status: Connection) -> int | None:
    """The exit code of a child of the server, or None while it runs."""
    try:
        return int(status.recv()) if status.poll() else None
    except EOFError:  # It does not outlive the server.
        return -signal.SIGKILL


class _Server:
    """The owner's handle on one server process."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=env,
                start_new_session=True,
            )
        self._born_at = time.monotonic()
        self._is_ready: bool | None = None

    @property
    def has_retired(self) -> bool:
        """Whether it has served and ended. One that never got ready is kept, to prevent a new try."""
        return self._process.poll() is not None and self._wait_until_ready(0)

    def fork(self, stderr: int, patience: float) -> Fork | None:
        if not self._wait_until_ready(self._born_at + patience - time.monotonic()):
            return None
        (their_stdin, stdin), (status, their_status) = os.pipe(), Pipe(duplex=False)
        with contextlib.suppress(OSError, EOFError):  # The server may have just retired.
            with open(their_stdin, "rb"), their_status:
                request = [their_stdin, stderr, their_status.fileno()]
                socket.send_fds(self._control, [b"f"], request, socket.MSG_NOSIGNAL)
            if status.poll(_FORK_SECONDS):
                return Fork(status.recv(), partial(_reported_code, status), os.fdopen(stdin, "wb"))
        os.close(stdin)
        return None

    def dismiss(self) -> None:
        """Let the server end, which it does once its forks have."""
        self._control.close()
        threading.Thread(target=self._process.wait, name="server-reaper", daemon=True).start()

    def _wait_until_ready(self, seconds: float) -> bool:
        if self._is_ready is None and wait([self._control], max(seconds, 0)):
            self._is_ready = self._control.recv(1) == _READY
        return bool(self._is_ready)


_servers: dict[object, _Server] = {}  # The least recently used first.
_lock = threading.Lock()


def start(command: Sequence[str], env: Mapping[str, str], stderr: int, patience: float) -> Fork | None:
    """A supervisor from the server that ``command`` starts, or None if it has to start cold.

    A new server has ``patience`` seconds for its imports. If it needs more, it serves later launches.
    """
    if sys.platform != "linux" or _may_use_gpu(env):
        return None
    # A framework reads its settings as it is imported, so a server serves only the same surroundings.
    key = (*command, os.getcwd(), frozenset(env.items()))
    with _lock:
        for name in [name for name, server in _servers.items() if server.has_retired]:
            _servers.pop(name).dismiss()
        server = _servers.pop(key) if key in _servers else _Server(command, env)
        _servers[key] = server
        if len(_servers) > _MOST_SERVERS:
            _servers.pop(next(iter(_servers))).dismiss()
        return server.fork(stderr, patience)


def _may_use_gpu(env: Mapping[str, str]) -> bool:
    """Whether an import might open the GPU's driver, which no fork could then use."""
    return env.get("CUDA_VISIBLE_DEVICES") != "" and any(map(os.path.exists, _GPU_DEVICES))


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _servers.clear()


os.register_at_fork(after_in_child=_forget)  # A server serves only its parent.


def serve(owner: int, idle_seconds: float, modules: list[str], supervise: Callable[[], None]) -> None:
    """Be the server: call ``supervise`` in a fork for each request, until idle or until ``owner`` ends."""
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
    control.sendall(_READY)
    statuses: dict[int, Connection] = {}
    is_wanted, used_at = True, time.monotonic()
    while os.getppid() == owner and (statuses or (is_wanted and time.monotonic() - used_at < idle_seconds)):
        if wait([control] if is_wanted else [], 0.02 if statuses else 0.5):
            _, request, _, _ = socket.recv_fds(control, 1, 3)
            if is_wanted := bool(request):
                stdin, stderr, status = request
                inherited = [status, *(each.fileno() for each in statuses.values())]
                pid = _fork(partial(_enter_fork, supervise), {0: stdin, 2: stderr}, closing=inherited)
                statuses[pid] = Connection(status, readable=False)
                _report(statuses[pid], pid)
        for pid in list(statuses):
            used_at = time.monotonic()
            if (code := _reap(pid)) is not None:
                _report(statuses.pop(pid), code)


def _enter_fork(supervise: Callable[[], None]) -> None:
    os.setsid()  # The owner kills it by its group.
    del sys.argv[1:]  # A user's module may parse them.
    importlib.invalidate_caches()
    supervise()


def _report(status: Connection, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        status.send(number)
