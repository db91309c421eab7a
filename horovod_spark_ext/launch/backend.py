"""What a backend is, and what the two built-in ones share."""

# MERGED Workers on the driver's own host, with no JVM.

from __future__ import annotations

import contextlib
import copy
import itertools
import logging
import math
import numbers
import os
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol, TextIO

from horovod_spark_ext.launch import warm
from horovod_spark_ext.launch.attempt import Attempt
from horovod_spark_ext.launch.child import Child
from horovod_spark_ext.launch.mailbox import ENDED, STARTED, STOP, Mailbox, ranks_in
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.rendezvous import call_with_rendezvous
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.launch.watchdog import Watchdog
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.placement import LOOPBACK, Placement
from horovod_spark_ext.runtime.reports import Listener
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30.0
_LINGER_SECONDS = 10.0  # How long tasks may outlast their workers, as those of a frozen executor do.


class Backend(ABC):
    """Runs a function in several processes. Any object with these two methods serves as well."""

    @abstractmethod
    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Call ``fn(*args, **kwargs)`` once in each process, all at once; return the results by rank."""

    @abstractmethod
    def num_processes(self) -> int:
        """How many processes :meth:`run` uses."""


@dataclass
class Setting:
    """What a fit has to tell a built-in backend, and ``run``'s fixed signature has no room for."""

    spark: Any = None
    folder: Mailbox | None = None
    stall_timeout: float | None = None
    preload: tuple[str, ...] = ()  # The modules that every worker will import.
    on_report: Listener | None = None
    is_followed: bool = False  # A built-in backend is reading the workers' messages.


_setting: ContextVar[Setting | None] = ContextVar("launch_setting", default=None)


def current_setting() -> Setting:
    return _setting.get() or Setting()


@contextlib.contextmanager
def use_setting(setting: Setting) -> Iterator[None]:
    token = _setting.set(setting)
    try:
        yield
    finally:
        _setting.reset(token)


class Tasks(Protocol):
    """Whatever holds the children of one launch: Spark tasks, or the driver itself."""

    @property
    def is_queued(self) -> bool:
        """Whether they are waiting for slots."""

    def wait(self, timeout: float) -> bool:
        """Whether all have ended within ``timeout``."""

    def is_excused(self, started: int) -> bool:
        """Whether the time spent now, with ``started`` workers up, is exempt from ``start_timeout``."""

    def close(self) -> list[str]:
        """End those that remain. Returns what went wrong that the mailbox may not tell."""


class ProcessBackend(Backend):
    """A backend whose workers are fresh, supervised Python processes."""

    _nics: tuple[str, ...] = ()
    _num_proc: int | None
    _is_parent = False  # Whether the supervisors are children of the driver.

    def __init__(
        self,
        env: Mapping[str, str] | None,
        start_timeout: float | None,
        timeout: float,
        stdout: TextIO | None,
        stderr: TextIO | None,
        verbose: int | None,
        prefix_output_with_timestamp: bool,
        executable: str | os.PathLike[str] | None,
        keep_warm: float | None,
    ) -> None:
        for name, stream in (("stdout", stdout), ("stderr", stderr)):
            if stream is not None and not (hasattr(stream, "write") and hasattr(stream, "flush")):
                raise TypeError(f"{name} must be an open text file, such as sys.{name}, but got {stream!r}.")
        self._env = checked_env(env)
        self._start_timeout = None if start_timeout is None else _seconds("start_timeout", start_timeout)
        self._timeout = _seconds("timeout", timeout)
        self._console = Console(stdout, stderr, prefix_output_with_timestamp)
        self._verbose = verbose or 0
        self._executable = None if executable is None else os.fspath(executable)
        is_off = keep_warm == 0 and not isinstance(keep_warm, bool)
        self._keep_warm = keep_warm if keep_warm is None or is_off else _seconds("keep_warm", keep_warm)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Call ``fn(*args, **kwargs)`` in every worker, and return the results by rank.

        ``fn`` may call ``hvd.init()``. ``env`` is added to the backend's own. If a worker raises or dies, the
        others are stopped and ``WorkerError`` is raised. No worker outlives the call.
        """
        size = self.num_processes()
        self.check_capacity(size)
        env = {**self._env, **checked_env(env)}
        start_timeout, timeout = self.time_limits()
        setting = current_setting()
        with contextlib.ExitStack() as stack:
            folder = setting.folder or Mailbox(stack.enter_context(_temporary_folder()))
            # A fit's ticket would take its variables, which may be secrets, into the store.
            args = [replace(each, env={}) if isinstance(each, Ticket) else each for each in args]
            call = (fn, tuple(args), dict(kwargs or {}))
            # An estimator's workers choose their engine, and meet only if it is Horovod.
            job = pickling.dump_payload(call if setting.folder else (call_with_rendezvous, call, {}))
            console = replace(self._console, on_report=setting.on_report)
            attempt = stack.enter_context(Attempt(folder, job, size, console))
            del job
            setting.is_followed = True
            stack.callback(setattr, setting, "is_followed", False)
            ticket = Ticket(attempt.mailbox, size, start_timeout, timeout, env, self._executable, self._nics)
            ticket = replace(ticket, stall_timeout=setting.stall_timeout, preload=setting.preload)
            self._report(f"Starting {size} workers; their messages go through {attempt.mailbox.location}")
            tasks = self._start(ticket)
            try:
                self._follow(attempt, tasks, ticket)
                attempt.settle(waits_for_uploads=True)
            finally:
                try:
                    attempt.settle()
                finally:  # Also after a second Ctrl-C.
                    problems = tasks.close()
            attempt.raise_failure(problems)
            return attempt.results()

    def check_capacity(self, size: int) -> None:
        """Raise if ``size`` workers cannot run at once."""

    @property
    def _has_fixed_size(self) -> bool:
        """False if the number of workers follows the cluster's slots."""
        return self._num_proc is not None

    def _available_size(self, least: int, most: int) -> int:
        """How many of ``most`` workers can run now. Waits up to ``start_timeout`` for ``least`` slots."""
        return most  # Processes on one host need no slots.

    def _with_size(self, size: int) -> ProcessBackend:
        """A copy of this backend that runs ``size`` workers."""
        resized = copy.copy(self)
        resized._num_proc = checked_count("size", size)
        return resized

    def _with_start_timeout(self, seconds: float) -> ProcessBackend:
        """A copy of this backend with another ``start_timeout``."""
        limited = copy.copy(self)
        limited._start_timeout = _seconds("start_timeout", seconds)
        return limited

    def time_limits(self) -> tuple[float, float]:
        """The seconds allowed for starting, and for one rank to wait for another."""
        return self._start_timeout or default_start_timeout(), self._timeout

    @abstractmethod
    def _start(self, ticket: Ticket) -> Tasks: ...

    def _with_warmth(self, ticket: Ticket, *, is_on_this_host: bool) -> Ticket:
        # A cluster manager may count a template's memory against the executor once for each fork.
        default = warm.DEFAULT_SECONDS if is_on_this_host else 0
        return replace(ticket, keep_warm=default if self._keep_warm is None else self._keep_warm)

    def _follow(self, attempt: Attempt, tasks: Tasks, ticket: Ticket) -> None:
        began = waiting_since = time.monotonic()
        started, has_warned, running_at = 0, False, began
        watchdog = Watchdog(ticket, is_parent=self._is_parent)
        while not tasks.wait(attempt.mailbox.interval):
            names, now = attempt.poll(watchdog), time.monotonic()
            if started < ticket.size:
                started = len(ranks_in(names, STARTED))
                if tasks.is_excused(started):
                    waiting_since = now
                if started == ticket.size:
                    self._report(f"All {started} workers started in {now - began:.1f} s")
                elif not has_warned and now - began > _PATIENCE_SECONDS and tasks.is_queued:
                    has_warned = True
                    logger.warning("Still waiting for %d task slots to be free at once.", ticket.size)
            if len(ranks_in(names, ENDED)) < ticket.size:
                running_at = now
            if STOP in names or now - running_at > _LINGER_SECONDS:
                return
            if started < ticket.size and now - waiting_since > ticket.start_timeout:
                raise TimeoutError(
                    f"Only {started} of {ticket.size} workers started within {ticket.start_timeout:g} s. "
                    "They all need to run at once: free some task slots, lower num_proc, or raise "
                    "start_timeout."
                )

    def _report(self, message: str) -> None:
        logger.debug(message)
        if self._verbose >= 2:
            self._console.write("stderr", f"{message}\n")


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="horovod-spark-ext-", ignore_cleanup_errors=True)


def default_start_timeout() -> float:
    name = "HOROVOD_SPARK_START_TIMEOUT"
    text = os.environ.get(name) or "600"
    try:
        return _seconds(name, float(text))
    except ValueError:
        raise ValueError(f"{name} must be a positive number of seconds, but is {text!r}.") from None


def checked_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of workers, 1 or more, but got {value!r}.")
    return int(value)


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise TypeError(f"env must be a dict of variables, but got a {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            # Without the value, which may be a secret.
            raise TypeError(
                f"env must map str to str, but {name!r} has a value of type {type(value).__name__}. "
                "Convert it with str()."
            )
    return dict(env or {})


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, but got {value!r}.")
    return float(value)


class LocalBackend(ProcessBackend):
    """Runs ``num_proc`` workers as children of this process, each with an equal share of the cores.

    They inherit this process's environment, with ``env`` added. The other keywords are
    :class:`SparkBackend`'s.
    """

    _is_parent = True

    def __init__(
        self,
        num_proc: int = 1,
        env: Mapping[str, str] | None = None,
        *,
        start_timeout: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        stdout: TextIO | None = None,
        stderr: TextIO | None = None,
        verbose: int | None = 1,
        prefix_output_with_timestamp: bool = False,
        executable: str | os.PathLike[str] | None = None,
        keep_warm: float | None = None,
    ) -> None:
        super().__init__(
            env,
            start_timeout,
            timeout,
            stdout,
            stderr,
            verbose,
            prefix_output_with_timestamp,
            executable,
            keep_warm,
        )
        self._num_proc: int = checked_count("num_proc", num_proc)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_proc={self._num_proc})"

    def num_processes(self) -> int:
        return self._num_proc

    def _start(self, ticket: Ticket) -> Tasks:
        return _Children(self._with_warmth(ticket, is_on_this_host=True))


class _Children:
    is_queued = False

    def __init__(self, ticket: Ticket) -> None:
        self._children: list[Child] = []
        try:
            for rank in range(ticket.size):
                self._children.append(Child(ticket, Placement(rank, (LOOPBACK,) * ticket.size)))
        except BaseException:
            self.close()
            raise

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        # Each is asked even while an earlier one runs, because asking is what notices a death.
        ended = [child.wait(max(0.0, deadline - time.monotonic())) for child in self._children]
        # One that could not use the mailbox could not stop the others through it either.
        return all(ended) or any(child.close() for child in itertools.compress(self._children, ended))

    def is_excused(self, started: int) -> bool:
        return False

    def close(self) -> list[str]:
        return [problem for child in self._children if (problem := child.close())]
