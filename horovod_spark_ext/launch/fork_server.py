"""Warm starts: a server process imports a framework once, and forks a supervisor for each launch.

The server runs none of the user's code and no operation of the framework, so each worker still begins afresh.
Its standard input is a socket to its owner. A request is a supervisor's three streams and a pipe, to which
go that process's id and, later, its exit code.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, NoReturn, TextIO

_READY = b"r"
_STATUS_FORMAT = "i"
DEFAULT_SECONDS = 120.0

_MOST_SERVERS = 3
_FORK_SECONDS = 10.0
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class Fork(ABC):
    """A forked process, behind the few members of ``Popen`` that are used."""

    pid: int
    returncode: int | None = None
    stdin: IO[bytes]
    stdout: IO[bytes]

    @abstractmethod
    def _exit_code(self) -> int | None:
        """None while it runs, and negative after a signal. Never blocks."""

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._exit_code()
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


class OwnFork(Fork):
    """Runs ``main`` in a child with piped streams. This process must not have started a thread."""

    def __init__(self, main: Callable[[], object]) -> None:
        (their_in, own_in), (own_out, their_out), (own_err, their_err) = os.pipe(), os.pipe(), os.pipe()
        theirs = their_in, their_out, their_err
        self.pid = os.fork()
        if not self.pid:
            _become(main, theirs, closing=(own_in, own_out, own_err))
        for descriptor in theirs:
            os.close(descriptor)
        self.stdin, self.stdout = os.fdopen(own_in, "wb"), os.fdopen(own_out, "rb")
        self.stderr = os.fdopen(own_err, "rb")

    def _exit_code(self) -> int | None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # It was reaped with the other descendants.
            return -signal.SIGKILL
        return os.waitstatus_to_exitcode(status) if pid else None


def _become(main: Callable[[], object], streams: Sequence[int], closing: Sequence[int]) -> NoReturn:
    """In a new fork: take ``streams`` as standard input, output and error, run ``main``, and end."""
    code = 1
    try:
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        for descriptor in (*streams, *closing):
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


class _ServersFork(Fork):
    """A child of the server, which reports its end."""

    def __init__(self, pid: int, stdin: IO[bytes], stdout: IO[bytes], status: IO[bytes]) -> None:
        self.pid, self.stdin, self.stdout, self._status = pid, stdin, stdout, status

    def _exit_code(self) -> int | None:
        if not _is_readable(self._status, 0):
            return None
        with self._status:
            code = _number(self._status)
        return -signal.SIGKILL if code is None else code  # It does not outlive the server.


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
        with ExitStack() as own:
            with ExitStack() as given:
                their_in, stdin = _pipe(given, own)
                stdout, their_out = _pipe(own, given)
                status, their_status = _pipe(own, given)
                request = [their_in.fileno(), their_out.fileno(), stderr, their_status.fileno()]
                try:
                    socket.send_fds(self._control, [b"f"], request, socket.MSG_NOSIGNAL)
                except OSError:  # It has just retired.
                    return None
            pid = _number(status) if _is_readable(status, _FORK_SECONDS) else None
            if pid is None or pid <= 0:
                return None
            own.pop_all()
        return _ServersFork(pid, stdin, stdout, status)

    def dismiss(self) -> None:
        """Let the server end, which it does once its forks have."""
        self._control.close()
        threading.Thread(target=self._process.wait, name="server-reaper", daemon=True).start()

    def _wait_until_ready(self, seconds: float) -> bool:
        if self._is_ready is None and _is_readable(self._control, seconds):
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


def _pipe(reading: ExitStack, writing: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    source, sink = os.pipe()
    return reading.enter_context(open(source, "rb", 0)), writing.enter_context(open(sink, "wb"))


def _is_readable(file: IO[bytes] | socket.socket, seconds: float) -> bool:
    poller = select.poll()  # Unlike select, it takes a busy driver's high descriptors.
    poller.register(file, select.POLLIN)
    return bool(poller.poll(max(seconds, 0) * 1000))


def _number(status: IO[bytes]) -> int | None:
    data = status.read(struct.calcsize(_STATUS_FORMAT))
    return struct.unpack(_STATUS_FORMAT, data)[0] if data else None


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
    statuses: dict[int, int] = {}
    is_wanted, used_at = True, time.monotonic()
    while os.getppid() == owner and (statuses or (is_wanted and time.monotonic() - used_at < idle_seconds)):
        if select.select([control] if is_wanted else [], [], [], 0.02 if statuses else 0.5)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 4)
            if is_wanted := bool(descriptors):
                _fork(descriptors, statuses, supervise)
        if statuses:
            used_at = time.monotonic()
            _reap(statuses)


def _fork(descriptors: list[int], statuses: dict[int, int], supervise: Callable[[], None]) -> None:
    *streams, status = descriptors
    if not (pid := os.fork()):
        _become(partial(_enter_fork, status, supervise), streams, closing=list(statuses.values()))
    for descriptor in streams:
        os.close(descriptor)
    statuses[pid] = status


def _enter_fork(status: int, supervise: Callable[[], None]) -> None:
    os.setsid()
    _report(status, os.getpid())  # Only now is that the id of a group which the owner can kill.
    os.close(status)
    del sys.argv[1:]  # A user's module may parse them.
    importlib.invalidate_caches()
    supervise()


def _reap(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _report(statuses[pid], os.waitstatus_to_exitcode(status))
            os.close(statuses.pop(pid))


def _report(descriptor: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(descriptor, struct.pack(_STATUS_FORMAT, number))
