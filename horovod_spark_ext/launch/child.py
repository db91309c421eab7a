"""Starts one rank's supervisor, and ties the lives of that process tree to the process that started it.

That process is a Spark task, the driver, or one of a user's backend.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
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
from dataclasses import replace
from pathlib import Path

import psutil

from data_loaders.reading import cache_folders
from horovod_spark_ext.launch import fork_server
from horovod_spark_ext.launch.channel import FAILURE
from horovod_spark_ext.launch.failure import Failure, Problem
from horovod_spark_ext.launch.heartbeat import Member
from horovod_spark_ext.launch.spec import Options, Spec
from horovod_spark_ext.runtime.placement import LOOPBACK, usable_cores

STORE_UNUSABLE = 3  # The exit code of a supervisor that was only to try the store.

_SUPERVISOR = "horovod_spark_ext.launch.supervisor"
_STOP_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Child:
    """The supervisor of ``member``, and its worker. They die with this process, however it ends."""

    def __init__(self, spec: Spec, member: Member) -> None:
        self._spec, self._member = spec, member
        self.problem: Problem | None = None  # What went wrong with the supervisor, once it has ended.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: fork_server.Fork | subprocess.Popen[bytes] | None = None  # None once it has ended.
        try:
            self._process = self._fork() or subprocess.Popen(
                python_command(_SUPERVISOR, spec.executable),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=_environment(spec, _owner(is_driver=spec.is_driver_parent)),
                # Its own process group can be killed as one, and does not get the terminal's Ctrl-C.
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            advice = "Check the backend's executable and env."
            self._fail(Problem(f"Host {socket.gethostname()} cannot start a worker: {error}. {advice}"))
        # On a command line, every user of the host could read the secret and the storage options.
        self._send(pickle.dumps((spec, member)))

    @property
    def is_warm(self) -> bool:
        return isinstance(self._process, fork_server.Fork)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the child ended within ``timeout``."""
        if self._process is not None:
            try:
                code = self._process.wait(timeout)
            except subprocess.TimeoutExpired:
                return False
            errors = self._sweep()
            if code:
                self._explain(code, errors)
        return True

    def close(self) -> None:
        """End the child if it still runs."""
        self._send(b"x")
        if not self.wait(_STOP_SECONDS):
            self._sweep()

    def _fork(self) -> fork_server.Fork | None:
        spec = self._spec
        server = fork_server_for(spec, self._member, is_driver=spec.is_driver_parent)
        # The rest of the time is left for a cold start.
        return None if server is None else server.fork(self._errors.fileno(), spec.start_limit / 4)

    def _send(self, data: bytes) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(data)
                self._process.stdin.flush()

    def _sweep(self) -> str:
        """Kill what is left of the supervisor's process group, and return what it wrote to stderr."""
        process, self._process = self._process, None
        assert process is not None and process.stdin is not None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        with self._errors:
            self._errors.seek(0)
            return self._spec.channel.redact(self._errors.read().decode(errors="replace")).strip()[-4000:]

    def _explain(self, code: int, errors: str) -> None:
        if code == STORE_UNUSABLE and self._member.is_trial:
            self.problem = Problem(errors.rpartition("\n")[2], is_of_store=True)
            return
        text = errors or f"Its supervising process ended with code {code}."
        failure = Failure.from_exit_code(self._member.rank or 0, code)
        problem = Problem(f"A worker could not run on {socket.gethostname()}. {text}", failure.is_loss)
        self._fail(problem, failure if code < 0 and self._member.placement else None)

    def _fail(self, problem: Problem, failure: Failure | None = None) -> None:
        self.problem, member, channel = problem, self._member, self._spec.channel
        with contextlib.suppress(Exception):  # The channel may be the very problem.
            if member.is_first_try and channel.is_open():  # A spare copy of a task must stop nobody.
                if failure is not None:
                    channel.write(f"{FAILURE}{failure.rank}", pickle.dumps(failure))
                member.give_up(channel, problem)
                self.problem = replace(problem, is_posted=True)


class Children:
    """The supervisors of every rank, as children of the driver."""

    def __init__(self, spec: Spec) -> None:
        atexit.unregister(cache_folders.remove_idle)
        atexit.register(cache_folders.remove_idle, ending=os.getpid())
        with contextlib.ExitStack() as stack:
            members = (Member(rank=rank, hosts=(LOOPBACK,) * spec.size) for rank in range(spec.size))
            self._children = [stack.enter_context(contextlib.closing(Child(spec, each))) for each in members]
            self._closing = stack.pop_all()

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        # Each is asked even while an earlier one runs, because asking is what notices a death.
        ended = [child.wait(max(0.0, deadline - time.monotonic())) for child in self._children]
        # A supervisor that could not use the channel could not report its problem there either.
        return all(ended) or any(child.problem for child in self._children)

    def is_excused(self, started: int) -> bool:
        return False

    def is_cancelled(self) -> bool:
        return False

    def close(self) -> list[Problem]:
        self._closing.close()
        return [child.problem for child in self._children if child.problem]


def fork_server_for(options: Options, member: Member, *, is_driver: bool) -> fork_server.Server | None:
    """The server from which this process would fork the member's supervisor, if it starts warm."""
    seconds = fork_server.DEFAULT_SECONDS if options.keep_warm is None else float(options.keep_warm)
    if not (seconds and options.preload and member.placement):
        return None
    owner = _owner(is_driver=is_driver)
    server = fork_server.Server(
        [*python_command(_SUPERVISOR, options.executable), str(owner), str(seconds), *options.preload],
        _environment(options, owner) | member.placement.shared_variables(options.env),
    )
    return server if server.is_possible else None


def start_fork_server(options: Options, member: Member, *, is_driver: bool) -> None:
    """Have that server begin its imports now. A launch reports whatever is wrong with the options."""
    if server := fork_server_for(options, member, is_driver=is_driver):
        with contextlib.suppress(OSError):
            server.start()


def _has_spare_core(spec: Spec, member: Member) -> bool:
    """Whether the host's workers leave a core idle. Otherwise any other work here would slow the fit."""
    place = member.placement
    return place is not None and place.local_size * place.threads(spec.env) < usable_cores()


def _import_for_scoring(modules: Sequence[str]) -> None:
    """Import what ``transform`` will need in this process, which only waits while its worker trains."""
    variables = dict(os.environ)
    with contextlib.suppress(Exception):  # Scoring will report it.
        for name in modules:
            importlib.import_module(name)
    # The next launch finds its fork server by these variables.
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def run_child(spec: Spec, member: Member) -> Problem | None:
    """Run a child to its end, and return what went wrong with it."""
    with contextlib.closing(Child(spec, member)) as child:
        if spec.runs_on_spark and child.is_warm and _has_spare_core(spec, member):
            _import_for_scoring(spec.scoring_preload)
        child.wait()
    return child.problem


def try_stores(specs: Sequence[Spec]) -> Problem | None:
    """Why a worker on this host could not use one of the specs' channels."""
    return next(filter(None, (run_child(spec, Member(is_trial=True)) for spec in specs)), None)


def python_command(module: str, executable: str | os.PathLike[str] | None = None) -> list[str]:
    # -P: a file in the working folder must not hide a module that the parent imports without trouble.
    safe_path = ["-P"] if executable is None and sys.version_info >= (3, 11) else []
    return [os.fspath(executable or sys.executable), *safe_path, "-m", module]


def _owner(*, is_driver: bool) -> int:
    """The process for whose later launches a fork server and decoded rows are kept."""
    # An executor's Python workers have one parent, which lasts longer than any of them.
    return os.getpid() if is_driver else os.getppid()


def _environment(spec: Options, owner: int) -> dict[str, str]:
    """A supervisor's variables. They pass on ``sys.path``, which in a Spark task includes ``--py-files``."""
    # Spark's own jar is slow to index, and holds nothing that a worker imports.
    entries = [os.path.abspath(entry) for entry in sys.path if not Path(entry).match("spark-core*.jar")]
    if spec.executable is not None:  # Another Python brings its own libraries.
        own = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
        entries = [entry for entry in entries if not any(Path(entry).is_relative_to(root) for root in own)]
    path = os.pathsep.join(filter(None, [spec.env.get("PYTHONPATH"), *entries]))
    return {**os.environ, **spec.env, "PYTHONPATH": path, cache_folders.KEEPER_VARIABLE: str(owner)}


def signal_when_parent_dies(number: signal.Signals) -> None:
    """On Linux, have the kernel send this process a signal when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """On Linux, keep descendants as descendants even when their parents die or they detach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """Kill and reap every process below this one."""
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
