"""Warm starts: this process's templates, from which supervisors and workers are forked."""

from __future__ import annotations

import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import IO

from horovod_spark_ext.launch.forks import Fork

READY = b"r"
STATUS_FORMAT = "i"
DEFAULT_SECONDS = 120.0

_MOST_TEMPLATES = 3
_FORK_SECONDS = 10.0
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class _TemplatesFork(Fork):
    """A child of the template, which reports its end."""

    def __init__(self, pid: int, stdin: IO[bytes], stdout: IO[bytes], status: IO[bytes]) -> None:
        self.pid, self.stdin, self.stdout, self._status = pid, stdin, stdout, status

    def _exit_code(self) -> int | None:
        if not _is_readable(self._status, 0):
            return None
        with self._status:
            code = _number(self._status)
        return -signal.SIGKILL if code is None else code  # It does not outlive the template.


class _Template:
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
        """One that never got ready has not, so that it is not tried again."""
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
        return _TemplatesFork(pid, stdin, stdout, status)

    def dismiss(self) -> None:
        """It ends once its forks have."""
        self._control.close()
        threading.Thread(target=self._process.wait, name="template-reaper", daemon=True).start()

    def _wait_until_ready(self, seconds: float) -> bool:
        if self._is_ready is None and _is_readable(self._control, seconds):
            self._is_ready = self._control.recv(1) == READY
        return bool(self._is_ready)


_templates: dict[object, _Template] = {}  # The least recently used first.
_lock = threading.Lock()


def start(command: Sequence[str], env: Mapping[str, str], stderr: int, patience: float) -> Fork | None:
    """A supervisor from the template that ``command`` starts, or None if it has to start cold.

    A new template has ``patience`` seconds for its imports. If it needs more, it serves later launches.
    """
    if sys.platform != "linux" or _may_use_gpu(env):
        return None
    # A framework reads its settings as it is imported, so a template serves only the same surroundings.
    key = (*command, os.getcwd(), frozenset(env.items()))
    with _lock:
        for name in [name for name, template in _templates.items() if template.has_retired]:
            _templates.pop(name).dismiss()
        template = _templates.pop(key) if key in _templates else _Template(command, env)
        _templates[key] = template
        if len(_templates) > _MOST_TEMPLATES:
            _templates.pop(next(iter(_templates))).dismiss()
        return template.fork(stderr, patience)


def _may_use_gpu(env: Mapping[str, str]) -> bool:
    """An import may open the driver, which no fork could then use."""
    return env.get("CUDA_VISIBLE_DEVICES") != "" and any(map(os.path.exists, _GPU_DEVICES))


def _pipe(reading: ExitStack, writing: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    source, sink = os.pipe()
    return reading.enter_context(open(source, "rb", 0)), writing.enter_context(open(sink, "wb"))


def _is_readable(file: IO[bytes] | socket.socket, seconds: float) -> bool:
    poller = select.poll()  # Unlike select, it takes a busy driver's high descriptors.
    poller.register(file, select.POLLIN)
    return bool(poller.poll(max(seconds, 0) * 1000))


def _number(status: IO[bytes]) -> int | None:
    data = status.read(struct.calcsize(STATUS_FORMAT))
    return struct.unpack(STATUS_FORMAT, data)[0] if data else None


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _templates.clear()


os.register_at_fork(after_in_child=_forget)  # A template serves only its parent.
