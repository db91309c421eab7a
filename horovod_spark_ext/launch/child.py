"""Starts one rank's supervisor, and ties the lives of that process tree to the process that started it.

That process is a Spark task, the driver, or one of a user's backend.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from horovod_spark_ext.launch import fork_server
from horovod_spark_ext.launch.channel import FAILURE
from horovod_spark_ext.launch.failure import Failure, Problem
from horovod_spark_ext.launch.rank_assignment import Member, give_up
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime.placement import Placement

READY = b"ready\n"
STORE_UNUSABLE = 3  # The exit code of a supervisor that was only to try the store.

_SUPERVISOR = "horovod_spark_ext.launch.supervisor"
_STOP_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Child:
    """A supervisor and its worker. They die with this process, however it ends.

    Args:
        spec: The launch.
        place: The worker's place, or a member that waits for one. With None there is no worker, and the
            supervisor only tries the channel, in the Python and the environment that a worker would have.

    Raises:
        RuntimeError: If the process cannot be started.
    """

    def __init__(self, spec: Spec, place: Placement | Member | None) -> None:
        self._spec, self._place = spec, place
        self._problem: Problem | None = None
        self._is_finished = False
        self.has_told_driver = False  # Whether the problem is in the channel.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process: fork_server.Fork | subprocess.Popen[bytes] = self._fork() or subprocess.Popen(
                python_command(_SUPERVISOR, spec.executable),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=_environment(spec),
                # Its own process group can be killed as one, and does not get the terminal's Ctrl-C.
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise RuntimeError(
                f"Host {socket.gethostname()} cannot start a worker: {error}. "
                "Check the backend's executable and env."
            ) from None
        # On a command line, every user of the host could read the secret and the storage options.
        self._send(pickle.dumps((spec, place)))

    def wait_until_ready(self) -> bool:
        """Whether the supervisor found the job in the channel."""
        assert self._process.stdout is not None
        return any(line.endswith(READY) for line in self._process.stdout)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the child ended within ``timeout``."""
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        self._finish()
        return True

    def close(self) -> Problem | None:
        """End the child if it still runs. Returns what went wrong that the channel may not tell."""
        if not self._is_finished:
            self._send(b"x")
            if not self.wait(_STOP_SECONDS):
                self._kill_group()
                self._process.wait()
                self._finish(report=False)
        return self._problem

    def _fork(self) -> fork_server.Fork | None:
        spec = self._spec
        if not (spec.keep_warm and spec.preload and isinstance(self._place, Placement)):
            return None
        command = python_command(_SUPERVISOR, spec.executable)
        return fork_server.start(
            [*command, str(os.getpid()), str(spec.keep_warm), *spec.preload],
            _environment(spec) | self._place.shared_variables(spec.env),
            self._errors.fileno(),
            spec.start_timeout / 4,  # The rest is left for a cold start.
        )

    def _send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _finish(self, report: bool = True) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        self._kill_group()
        self._errors.seek(0)
        text = self._spec.channel.redact(self._errors.read().decode(errors="replace")).strip()[-4000:]
        for file in (self._errors, self._process.stdin, self._process.stdout):
            with contextlib.suppress(BrokenPipeError):
                assert file is not None
                file.close()
        if not report or not (code := self._process.returncode):
            return
        if code == STORE_UNUSABLE and self._place is None:
            self._problem = Problem(text.rpartition("\n")[2], is_of_store=True)
            return
        text = text or f"Its supervising process ended with code {code}."
        is_loss = Failure.from_exit_code(0, code).is_loss
        self._problem = Problem(f"A worker could not run on {socket.gethostname()}. {text}", is_loss)
        if code < 0 and isinstance(place := self._place, Placement):
            failure = Failure.from_exit_code(place.rank, code)
            with contextlib.suppress(Exception):  # The channel may be the very problem.
                if self._spec.channel.is_open():
                    self._spec.channel.write(f"{FAILURE}{place.rank}", pickle.dumps(failure))
        self.has_told_driver = _tell_driver(self._spec, self._place, self._problem)


def run_child(spec: Spec, place: Member | None) -> tuple[Problem | None, bool]:
    """Run a child to its end. Returns what went wrong, if anything, and whether the driver has been told."""
    try:
        child = Child(spec, place)
    except RuntimeError as error:
        return (problem := Problem(str(error))), _tell_driver(spec, place, problem)
    with contextlib.closing(child):
        child.wait()
        return child.close(), child.has_told_driver


def try_stores(specs: Sequence[Spec]) -> Problem | None:
    """Why a worker on this host could not use one of the specs' channels."""
    return next(filter(None, (run_child(spec, None)[0] for spec in specs)), None)


def _tell_driver(spec: Spec, place: Placement | Member | None, problem: Problem) -> bool:
    if place is None or (isinstance(place, Member) and not place.is_first_try):
        return False  # A spare copy of a task must stop nobody.
    with contextlib.suppress(Exception):  # The channel may be the very problem.
        return give_up(spec.channel, place, problem)
    return False


def python_command(module: str, executable: str | None = None) -> list[str]:
    # -P: a file in the working folder must not hide a module that the parent imports without trouble.
    safe_path = ["-P"] if executable is None and sys.version_info >= (3, 11) else []
    return [executable or sys.executable, *safe_path, "-m", module]


def _environment(spec: Spec) -> dict[str, str]:
    """A supervisor's variables. They pass on ``sys.path``, which in a Spark task includes ``--py-files``."""
    # Spark's own jar is slow to index, and holds nothing that a worker imports.
    entries = [os.path.abspath(entry) for entry in sys.path if not Path(entry).match("spark-core*.jar")]
    if spec.executable is not None:  # Another Python brings its own libraries.
        own = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
        entries = [entry for entry in entries if not any(Path(entry).is_relative_to(root) for root in own)]
    path = os.pathsep.join(filter(None, [spec.env.get("PYTHONPATH"), *entries]))
    return {**os.environ, **spec.env, "PYTHONPATH": path}


def signal_when_parent_dies(number: signal.Signals) -> None:
    """On Linux, have the kernel send this process a signal when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """On Linux, keep descendants as descendants even when their parents die or they detach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """Kill and reap every process below this one."""
    import psutil

    deadline = time.monotonic() + 5
    # This takes more than one round, because a process may fork between being listed and being killed.
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
