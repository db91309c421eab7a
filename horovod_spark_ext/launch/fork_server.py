"""Warm starts: a server process imports a framework once, and forks a supervisor for each launch.

The server runs none of the user's code and no operation of the framework, so each worker still begins afresh.
Its standard input is a listening Unix socket, whose name follows from its settings, so that all the tasks of
an executor find the same server. A request is a supervisor's stdin and stderr. The replies are that process's
id and, later, its exit code.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import io
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.connection import Connection, wait
from typing import IO, TextIO

import psutil

DEFAULT_SECONDS = 120.0

_READY, _FORK, _RETIRE = b"r", b"f", b"q"
_MOST_SERVERS = 3
_MOST_TRIES = 5
_FORK_SECONDS = 10.0
_OWNER_SECONDS = 0.5  # How often the server looks for its owner, which takes CPU time from the workers.
_CREDENTIALS = struct.Struct("iII")  # A process's id, user and group.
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
    status: Connection | None = None  # It becomes readable when a child of the server has ended.

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self.exit_code()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            if self.status is None:
                time.sleep(0.01)
            else:
                self.status.poll(None if timeout is None else began + timeout - time.monotonic())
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
    except (EOFError, ConnectionError):  # It does not outlive the server.
        return -signal.SIGKILL


@dataclass(frozen=True)
class Server:
    """The fork server that ``command`` starts. It may be running already, for this process or another.

    ``command`` names the process whose end ends the server, so no other program comes by the same one.
    """

    command: Sequence[str]
    env: Mapping[str, str]

    @property
    def is_possible(self) -> bool:
        """Whether workers can be forked here. No fork could use a GPU's driver that an import has opened."""
        sees_gpu = self.env.get("CUDA_VISIBLE_DEVICES") != "" and any(map(os.path.exists, _GPU_DEVICES))
        return sys.platform == "linux" and not sees_gpu and self._address not in _unusable

    @cached_property
    def _address(self) -> str:
        """A name in Linux's abstract namespace, which is free again as soon as the server has ended."""
        # A framework reads its settings as it is imported, so a server serves only the same surroundings.
        key = ascii((list(self.command), os.getcwd(), sorted(self.env.items())))
        return f"\0horovod-spark-ext-{hashlib.sha256(key.encode()).hexdigest()}"

    def start(self) -> bool:
        """Start the server unless it runs, and return whether this call did. It does not wait."""
        _retire_all_but_latest(self._address)
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._address)  # Of several processes, only one gets the name.
            except OSError:
                return False
            listener.listen(socket.SOMAXCONN)
            process = subprocess.Popen(
                self.command,
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=self.env,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="server-reaper", daemon=True).start()
        return True

    def fork(self, stderr: int, patience: float) -> Fork | None:
        """A supervisor, or None if it has to start cold.

        A new server has ``patience`` seconds for its imports. If it needs more, it serves later launches.
        """
        deadline = _awaited.setdefault(self._address, time.monotonic() + patience)
        for _ in range(_MOST_TRIES):
            is_new = self.start()
            try:
                with _connected(self._address, max(deadline - time.monotonic(), 1.0)) as server:
                    if server.recv(1) != _READY:
                        raise ConnectionResetError
                    _awaited.pop(self._address, None)
                    return _request_fork(server, stderr)
            except (ConnectionError, EOFError):
                if is_new:
                    _unusable.add(self._address)
                    return None
                time.sleep(0.05)  # It has just retired, or another process is about to start it.
            except (TimeoutError, PermissionError):
                return None
        return None


_recent: dict[str, None] = {}  # The servers that this process has used, the latest last.
_awaited: dict[str, float] = {}  # Until when to wait for each that has not answered yet.
_unusable: set[str] = set()  # Those that ended before they were ready, and would do so again.


def _retire_all_but_latest(address: str) -> None:
    _recent.pop(address, None)
    _recent[address] = None
    for old in list(_recent)[:-_MOST_SERVERS]:
        _recent.pop(old, None)
        with contextlib.suppress(OSError), _connected(old, 1.0) as server:
            server.send(_RETIRE, socket.MSG_NOSIGNAL)


@contextlib.contextmanager
def _connected(address: str, timeout: float) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(timeout)
        server.connect(address)
        _check_peer(server)
        yield server


def _check_peer(connection: socket.socket) -> None:
    """Refuse another user's process, since an abstract name has no permissions."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.geteuid() or not pid:  # A process of another container has no id here.
        raise PermissionError("The socket's other end is not this user's.")


def _request_fork(server: socket.socket, stderr: int) -> Fork | None:
    their_stdin, stdin = os.pipe()
    with contextlib.ExitStack() as unless_forked:
        unless_forked.callback(os.close, stdin)
        server.setblocking(True)
        with open(their_stdin, "rb"):
            socket.send_fds(server, [_FORK], [their_stdin, stderr], socket.MSG_NOSIGNAL)
        status = Connection(server.detach())
        if not status.poll(_FORK_SECONDS):
            return None
        pid = status.recv()
        unless_forked.pop_all()
    return Fork(pid, partial(_reported_code, status), os.fdopen(stdin, "wb"), status=status)


def serve(owner: int, idle_seconds: float, modules: list[str], supervise: Callable[[], None]) -> None:
    """Be the server: call ``supervise`` in a fork for each request, until idle or until ``owner`` ends."""
    owner_process = psutil.Process(owner)
    gc.disable()
    for name in ("fsspec", *modules):
        with contextlib.suppress(ModuleNotFoundError):  # A worker that needs it will say so.
            importlib.import_module(name)
        if not _is_alive(owner_process):
            return
    gc.freeze()  # A collection would write to every page that the forks share.
    gc.enable()
    if threading.active_count() > 1:  # A fork would lack that thread, and might inherit a lock that it holds.
        return
    listener = socket.socket(fileno=0)
    statuses: dict[int, Connection] = {}
    is_wanted, used_at, checked_at = True, time.monotonic(), 0.0
    while True:
        if time.monotonic() - checked_at >= _OWNER_SECONDS:
            checked_at = time.monotonic()
            if not _is_alive(owner_process):
                return
        if not (statuses or (is_wanted and time.monotonic() - used_at < idle_seconds)):
            return
        if wait([listener] if is_wanted else [], 0.02 if statuses else _OWNER_SECONDS):
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                is_wanted = _answer(client, statuses, supervise)
            if not is_wanted:  # This frees the name, and no other file can come to be the standard input.
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for pid, status in list(statuses.items()):
            used_at = time.monotonic()
            if (code := _reap(pid)) is not None:
                _report(statuses.pop(pid), code)
            elif status.poll():  # Its task has died, and a stopped process could not clean up.
                os.kill(pid, signal.SIGCONT)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _answer(client: socket.socket, statuses: dict[int, Connection], supervise: Callable[[], None]) -> bool:
    """Serve one request, and return whether more are to be served."""
    _check_peer(client)
    client.settimeout(_FORK_SECONDS)
    with contextlib.suppress(ConnectionError):  # Whoever retires the server does not wait for this.
        client.sendall(_READY)
    request, streams, _, _ = socket.recv_fds(client, 1, 2)
    if request == _FORK:
        client.setblocking(True)
        status = Connection(client.detach())
        inherited = [each.fileno() for each in (status, *statuses.values())]
        pid = _fork(partial(_enter_fork, supervise), {0: streams[0], 2: streams[1]}, closing=inherited)
        statuses[pid] = status
        _report(status, pid)
    return request != _RETIRE


def _enter_fork(supervise: Callable[[], None]) -> None:
    os.setsid()  # The owner kills it by its group.
    del sys.argv[1:]  # A user's module may parse them.
    importlib.invalidate_caches()
    supervise()


def _report(status: Connection, number: int) -> None:
    with contextlib.suppress(ConnectionError):
        status.send(number)
