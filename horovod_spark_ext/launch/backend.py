"""What a backend is, what the two built-in ones share, and the one that runs on the driver's own host."""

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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TextIO, TypeVar

from horovod_spark_ext.launch import fork_server
from horovod_spark_ext.launch.channel import Channel
from horovod_spark_ext.launch.child import Child
from horovod_spark_ext.launch.driver import TICK_SECONDS, Launch, current_setting, use_setting
from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.rendezvous import call_with_rendezvous
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.placement import LOOPBACK, Placement
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT

logger = logging.getLogger(__name__)

B = TypeVar("B", bound="ProcessBackend")

START_TIMEOUT_VARIABLE = "HOROVOD_SPARK_START_TIMEOUT"

_UPSTREAM_BACKEND = "horovod.spark.common.backend.SparkBackend"
_WARNING_SECONDS = 30.0  # Of waiting for slots.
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


@dataclass(frozen=True)
class Options:
    """A built-in backend's keywords, checked. The defaults hold for a backend of the user's."""

    num_proc: int | None = None  # None: the number follows the cluster's slots.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    start_timeout: float | None = None
    timeout: float = DEFAULT_TIMEOUT
    console: Console = field(default_factory=Console)
    verbose: int | None = 1
    executable: str | os.PathLike[str] | None = None
    keep_warm: float | None = None
    nics: tuple[str, ...] = ()
    ship_package: bool = True
    runs_on_spark: bool = False

    def __post_init__(self) -> None:
        if self.num_proc is not None:
            checked_count("num_proc", self.num_proc)
        if self.start_timeout is not None:
            _seconds("start_timeout", self.start_timeout)
        _seconds("timeout", self.timeout)
        if self.keep_warm is not None and (self.keep_warm != 0 or isinstance(self.keep_warm, bool)):
            _seconds("keep_warm", self.keep_warm)
        if self.executable is not None:
            os.fspath(self.executable)
        if not isinstance(self.ship_package, bool):
            raise TypeError(f"ship_package must be True or False, but got {self.ship_package!r}.")

    @property
    def start_limit(self) -> float:
        """``start_timeout``, else the variable's value, else 600."""
        if self.start_timeout is not None:
            return float(self.start_timeout)
        name = START_TIMEOUT_VARIABLE
        text = os.environ.get(name) or "600"
        try:
            return _seconds(name, float(text))
        except ValueError:
            raise ValueError(f"{name} must be a positive number of seconds, but is {text!r}.") from None

    def spec(self, folder: Channel, size: int, env: Mapping[str, str] | None) -> Spec:
        """A launch of ``size`` workers in ``folder``, with ``env`` added to the backend's own."""
        return Spec(
            folder,
            size,
            self.start_limit,
            float(self.timeout),
            {**self.env, **checked_env(env)},
            executable=None if self.executable is None else os.fspath(self.executable),
            nics=self.nics,
        )

    def warm_seconds(self, *, is_on_this_host: bool) -> float:
        # A cluster manager may count a fork server's memory against the executor once for each fork.
        default = fork_server.DEFAULT_SECONDS if is_on_this_host else 0
        return default if self.keep_warm is None else float(self.keep_warm)


class Tasks(Protocol):
    """Whatever holds the supervisors of one launch: Spark tasks, or the driver itself."""

    @property
    def is_queued(self) -> bool:
        """Whether they are waiting for slots."""

    def wait(self, timeout: float) -> bool:
        """Whether all have ended within ``timeout``."""

    def is_excused(self, started: int) -> bool:
        """Whether the time spent now, with ``started`` workers up, is exempt from ``start_timeout``."""

    def close(self) -> list[Problem]:
        """End those that remain. Returns what went wrong that the channel may not tell."""


class ProcessBackend(Backend):
    """A backend whose workers are fresh, supervised Python processes."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_proc={self._options.num_proc})"

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Call ``fn(*args, **kwargs)`` in every worker. No worker outlives the call.

        Args:
            fn: The function. It may call ``hvd.init()`` or ``torch.distributed.init_process_group()``.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            env: Variables for the workers, added to the backend's own.

        Returns:
            Each worker's result, in rank order.

        Raises:
            WorkerError: If a worker raises or dies. The others are then stopped.
            TimeoutError: If the workers have not all started within ``start_timeout``.
        """
        size = self.num_processes()
        self._check_capacity(size)
        # A fit's spec would take its variables, which may be secrets, into the store.
        args = tuple(replace(each, env={}) if isinstance(each, Spec) else each for each in args)
        call = (fn, args, dict(kwargs or {}))
        options, setting = self._options, current_setting()
        with contextlib.ExitStack() as stack:
            if setting.launch is None:
                path = tempfile.TemporaryDirectory(prefix="horovod-spark-ext-", ignore_cleanup_errors=True)
                folder = Channel(stack.enter_context(path), clock=setting.clock)
                spec = self._complete(options.spec(folder, size, env))
                launch = Launch(
                    spec, pickling.dump_payload((call_with_rendezvous, call, {})), options.console
                )
                return self._run_workers(stack.enter_context(launch))
            # An estimator's workers choose their engine, and meet only if it is Horovod.
            wrapped = None if fn is setting.entry else pickling.dump_payload(call)
            spec = self._complete(options.spec(setting.launch.channel, size, env))
            return self._run_workers(
                stack.enter_context(setting.launch.adopted(spec, options.console, wrapped))
            )

    def _check_capacity(self, size: int) -> None:
        """Raise if ``size`` workers cannot run at once."""

    def _available_size(self, least: int, most: int) -> int:
        """How many of ``most`` workers can run now. Waits up to ``start_timeout`` for ``least`` slots."""
        return most  # Processes on one host need no slots.

    @abstractmethod
    def _complete(self, spec: Spec) -> Spec:
        """The spec with what depends on where the workers run."""

    @abstractmethod
    def _start(self, spec: Spec) -> Tasks:
        """Start a supervisor for each rank."""

    def _run_workers(self, launch: Launch) -> list[Any]:
        self._report(
            f"Starting {launch.spec.size} workers; their messages go through {launch.channel.location}"
        )
        tasks = self._start(launch.spec)
        try:
            self._follow(launch, tasks)
            launch.settle(waits_for_uploads=True)
        finally:
            try:
                launch.settle()
            finally:  # Also after a second Ctrl-C.
                problems = tasks.close()
        launch.raise_failure(problems)
        return launch.results()

    def _follow(self, launch: Launch, tasks: Tasks) -> None:
        spec, monitor, clock = launch.spec, launch.monitor, launch.channel.clock
        began = waiting_since = running_at = clock.monotonic()
        started, has_warned = 0, False
        while not tasks.wait(TICK_SECONDS):
            launch.show_output()
            must_stop, now = monitor.control.stops, clock.monotonic()
            if started < spec.size:
                started = len(monitor.statuses)
                if tasks.is_excused(started):
                    waiting_since = now
                if started == spec.size:
                    self._report(f"All {started} workers started in {now - began:.1f} s")
                elif not has_warned and now - began > _WARNING_SECONDS and tasks.is_queued:
                    has_warned = True
                    logger.warning("Still waiting for %d task slots to be free at once.", spec.size)
            if len(monitor.ended) < spec.size:
                running_at = now
            if must_stop or now - running_at > _LINGER_SECONDS:
                return
            if started < spec.size and now - waiting_since > spec.start_timeout:
                raise TimeoutError(
                    f"Only {started} of {spec.size} workers started within {spec.start_timeout:g} s. "
                    "They all need to run at once: free some task slots, lower num_proc, or raise "
                    "start_timeout."
                )

    def _report(self, message: str) -> None:
        logger.debug(message)
        if (self._options.verbose or 0) >= 2:
            self._options.console.write("stderr", f"{message}\n")


class LocalBackend(ProcessBackend):
    """Runs ``num_proc`` workers as children of this process, each with an equal share of the cores.

    They inherit this process's environment, with ``env`` added. The other keywords are
    :class:`SparkBackend`'s.
    """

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
        size, console = (
            checked_count("num_proc", num_proc),
            Console(stdout, stderr, prefix_output_with_timestamp),
        )
        super().__init__(
            Options(size, checked_env(env), start_timeout, timeout, console, verbose, executable, keep_warm)
        )

    def num_processes(self) -> int:
        return self._options.num_proc or 1

    def _complete(self, spec: Spec) -> Spec:
        return replace(
            spec, keep_warm=self._options.warm_seconds(is_on_this_host=True), is_driver_parent=True
        )

    def _start(self, spec: Spec) -> Tasks:
        return _Children(spec)


class _Children:
    is_queued = False

    def __init__(self, spec: Spec) -> None:
        self._children: list[Child] = []
        try:
            for rank in range(spec.size):
                self._children.append(Child(spec, Placement(rank, (LOOPBACK,) * spec.size)))
        except BaseException:
            self.close()
            raise

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        # Each is asked even while an earlier one runs, because asking is what notices a death.
        ended = [child.wait(max(0.0, deadline - time.monotonic())) for child in self._children]
        # A supervisor that could not use the channel could not report its problem there either.
        return all(ended) or any(child.close() for child in itertools.compress(self._children, ended))

    def is_excused(self, started: int) -> bool:
        return False

    def close(self) -> list[Problem]:
        return [problem for child in self._children if (problem := child.close())]


def check_backend(backend: Any, *, spark: Any = None) -> int:
    """The backend's number of workers, after checking that they can all run at once.

    ``spark`` is the session for a ``SparkBackend``; by default the active one.
    """
    if isinstance(backend, type) or not all(
        callable(getattr(backend, method, None)) for method in ("run", "num_processes")
    ):
        raise TypeError(
            "backend must be an object with run(fn, args, env) and num_processes(), such as "
            f"SparkBackend(2) or LocalBackend(2), but got {backend!r}."
        )
    if any(f"{base.__module__}.{base.__name__}" == _UPSTREAM_BACKEND for base in type(backend).__mro__):
        raise TypeError(
            "backend is Horovod's own SparkBackend, whose launcher these estimators do not use. Import "
            "SparkBackend from horovod_spark_ext.common.backend instead; it takes the same arguments."
        )
    with use_setting(spark=spark):
        size = checked_count("backend.num_processes()", backend.num_processes())
        if isinstance(backend, ProcessBackend):
            backend._check_capacity(size)
    return size


def options_of(backend: Any) -> Options:
    """A built-in backend's options, and the defaults for any other."""
    return backend._options if isinstance(backend, ProcessBackend) else Options()


def with_options(backend: B, **changes: Any) -> B:
    """A copy of a built-in backend, of the same class, with some other options."""
    changed = copy.copy(backend)
    changed._options = replace(backend._options, **changes)
    return changed


def available_size(backend: ProcessBackend, least: int, most: int) -> int:
    """How many of ``most`` workers can run now. Waits up to ``start_timeout`` for ``least`` slots."""
    return backend._available_size(least, most)


def checked_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of workers, 1 or more, but got {value!r}.")
    return int(value)


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise TypeError(f"env must be a dict of variables, but got a {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            # The message leaves out the value, which may be a secret.
            raise TypeError(
                f"env must map str to str, but {name!r} has a value of type {type(value).__name__}. "
                "Convert it with str()."
            )
    return dict(env or {})


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, but got {value!r}.")
    return float(value)
