"""What a backend is, the two built-in ones, and ``run``."""

from __future__ import annotations

import contextlib
import copy
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, TextIO, TypeVar

from data_loaders.arguments import optional_whole_number, whole_number
from data_loaders.stored_paths import public
from data_loaders.user_warnings import warn
from horovod_spark_ext.launch.child import Children, start_fork_server
from horovod_spark_ext.launch.driver import Tasks, launch_for
from horovod_spark_ext.launch.heartbeat import Member
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.spark import slots
from horovod_spark_ext.launch.spec import Options, Spec, checked_env, options_of
from horovod_spark_ext.runtime.placement import LOOPBACK, listener_variables
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT

B = TypeVar("B", bound="ProcessBackend")
T = TypeVar("T")

_UPSTREAM_BACKEND = "horovod.spark.common.backend.SparkBackend"
_WARM_UP_SECONDS = 5.0


class Backend(ABC):
    """Runs a function in several processes. Any object with these two methods serves as well.

    The processes need no numbers and no `env`. They take ranks through the store, and each runs a supervised
    worker as its child. `run` must return or raise when one of them dies. Its `args` hold the storage options
    and the launch's secret, so send them only where you would send a password. A `run` that calls `fn` in the
    driver trains there, and leaves the driver's environment and threads as they are.
    """

    @abstractmethod
    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Call ``fn(*args, **kwargs)`` once in each process, all at once; return the results by rank.

        Args:
            fn: The function.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            env: Variables for the processes.
        """

    @abstractmethod
    def num_processes(self) -> int:
        """Return how many processes ``run`` uses."""


class ProcessBackend(Backend):
    """A backend whose workers are fresh, supervised Python processes."""

    launch_options: Options

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_proc={self.launch_options.num_proc})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A saved object of format version 1 or 2 may hold a backend with an attribute for each option."""
        vars(self).update(state)
        if "launch_options" not in state and "_num_proc" in state:
            stored = {each.name: state[key] for each in fields(Options) if (key := f"_{each.name}") in state}
            self.launch_options = Options(
                **stored,
                ship_package=state.get("_ships_package", True),
                runs_on_spark=isinstance(self, SparkBackend),
            )

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Call ``fn(*args, **kwargs)`` in every worker. No worker outlives the call.

        It needs no store and retries nothing. Where executors cannot see the driver's temporary folder, the
        job and the results travel through Spark, within its size limits, and output arrives only at the end.
        That is refused under dynamic allocation, so there set `TMPDIR` to a shared folder.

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
        size = check_backend(self)
        # A fit's spec would take its variables, which may be secrets, into the store.
        args = [replace(each, env={}) if isinstance(each, Spec) else each for each in args]
        with launch_for(partial(fn, *args, **(kwargs or {})), self.launch_options, size, env) as launch:
            return launch.run(self._start)

    @abstractmethod
    def _start(self, spec: Spec) -> Tasks:
        """Start a supervisor for each rank."""


class LocalBackend(ProcessBackend):
    """Runs ``num_proc`` workers as children of this process, each with an equal share of the cores.

    They inherit this process's environment, with ``env`` added. The other keywords are
    ``SparkBackend``'s.

    With `min_num_proc`, a subclass shrinks and grows if it has a method `available_slots()` that returns its
    slots, busy or free.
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
        self.launch_options = Options(
            num_proc=whole_number("num_proc", num_proc, 1),
            env=checked_env(env),
            start_timeout=start_timeout,
            timeout=timeout,
            console=Console(stdout, stderr, prefix_output_with_timestamp),
            verbose=verbose,
            executable=executable,
            keep_warm=keep_warm,
        )

    def num_processes(self) -> int:
        """Return ``num_proc``."""
        return self.launch_options.num_proc or 1

    def _start(self, spec: Spec) -> Tasks:
        return Children(replace(spec, is_driver_parent=True))


class SparkBackend(ProcessBackend):
    """Runs ``num_proc`` workers at once, each a fresh process under one Spark task.

    A worker has `spark.task.cpus` threads, unless `env` sets `OMP_NUM_THREADS`. Its place is in `RANK`,
    `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE` and `NODE_RANK`. It finds modules on the task's path and
    then in those of the driver's folders that its host has. What a script or notebook defines is sent by
    value. It ends as soon as its result is written, waits for no thread, and has its child processes killed,
    so close your files before returning.

    A warm start holds some hundred MB outside any task. Workers start cold off Linux, where they see a GPU,
    under dynamic allocation, and in `run`. `nics` overrides `GLOO_SOCKET_IFNAME`, `NCCL_SOCKET_IFNAME` and
    `HOROVOD_GLOO_IFACE`, but workers that share one host use loopback. A `port_range` needs four ports for
    each launch on a host, or with TensorFlow one more than its workers. Under dynamic allocation, two drivers
    of one Spark application can each hold half the slots until `start_timeout`.

    Args:
        num_proc: The number of workers. By default one for each task slot; required with Spark Connect
            and under dynamic allocation.
        env: Variables to add to the executors' environment. The driver's own are not sent.
        start_timeout: Seconds to wait for executors and free slots. By default
            ``HOROVOD_SPARK_START_TIMEOUT``, else 600. Time spent behind another launch of this driver
            does not count.
        timeout: Seconds that one rank may wait for the others in a collective operation.
        stdout: A text file for what workers write to standard output; by default ``sys.stdout``.
        stderr: The same for standard error.
        verbose: 2 or more also reports the steps of the launch.
        prefix_output_with_timestamp: Whether each line of output starts with the time it was printed.
        executable: The Python that runs the workers; by default the task's own.
        keep_warm: Seconds for which a process with the framework imported waits to fork the next fit's
            workers. By default 120 with a local master, and 0 on a cluster.
        nics: Network interfaces for traffic between hosts; each host uses the first that it has.
        port_range: The first and the last port on which workers may listen. Gloo and NCCL, which carry
            the tensors of PyTorch and Horovod, still pick their own.
        ship_package: Whether executors that lack this package are sent the driver's copy.
        use_gloo: Has no effect, and warns if false.
        use_mpi: Refused if true: Spark starts the workers.
        extra_mpi_args: Has no effect, and warns if given.

    Raises:
        ValueError: If ``use_mpi`` is true, or another argument is not valid.
    """

    def __init__(
        self,
        num_proc: int | None = None,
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
        nics: str | Iterable[str] | None = None,
        port_range: tuple[int, int] | None = None,
        ship_package: bool = True,
        use_gloo: bool | None = None,
        use_mpi: bool | None = None,
        extra_mpi_args: str | None = None,
    ) -> None:
        if use_mpi:
            raise ValueError("use_mpi=True is not offered: Spark starts the workers, with no MPI. Remove it.")
        if extra_mpi_args:
            warn("extra_mpi_args has no effect: workers start with no MPI.")
        if use_gloo is not None and not use_gloo:
            warn("use_gloo=False has no effect: workers start with no MPI.")
        names = nics.split(",") if isinstance(nics, str) else nics or ()
        nics = tuple(name.strip() for name in (sorted(names) if isinstance(names, set) else names))
        self.launch_options = Options(
            num_proc=optional_whole_number("num_proc", num_proc, 1),
            env=checked_env(env) | listener_variables(nics, port_range),
            start_timeout=start_timeout,
            timeout=timeout,
            console=Console(stdout, stderr, prefix_output_with_timestamp),
            verbose=verbose,
            executable=executable,
            keep_warm=keep_warm,
            nics=nics,
            ship_package=ship_package,
            runs_on_spark=True,
        )

    def num_processes(self) -> int:
        """Return ``num_proc``, or else the number of the cluster's task slots."""
        options = self.launch_options
        return options.num_proc or slots.Cluster().default_size(options.start_limit)

    def _start(self, spec: Spec) -> Tasks:
        # These are imported late, so that a worker can import this class without importing pyspark.
        from horovod_spark_ext.launch.spark.preflight import check_package
        from horovod_spark_ext.launch.spark.stage import Stage

        cluster = slots.Cluster()
        check_package(cluster.spark, self.launch_options)
        return Stage(cluster, spec, has_limit=self.launch_options.has_start_limit)


@public("horovod_spark_ext")
def run(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int | None = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
    *,
    port_range: tuple[int, int] | None = None,
) -> list[T]:
    """Call ``fn(*args, **kwargs)`` in ``num_proc`` processes on Spark's executors.

    The arguments that are not listed here are ``SparkBackend``'s.

    Args:
        fn: The function. It may call ``hvd.init()`` or ``torch.distributed.init_process_group("gloo")``.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Returns:
        Each worker's result, in rank order.

    Raises:
        WorkerError: If a worker raises or dies. The others are then stopped.
    """
    backend = SparkBackend(
        num_proc,
        env,
        start_timeout=start_timeout,
        stdout=stdout,
        stderr=stderr,
        verbose=verbose,
        prefix_output_with_timestamp=prefix_output_with_timestamp,
        executable=executable,
        nics=nics,
        port_range=port_range,
        use_gloo=use_gloo,
        use_mpi=use_mpi,
        extra_mpi_args=extra_mpi_args,
    )
    return backend.run(fn, args, kwargs)


def check_backend(backend: Any) -> int:
    """The backend's number of workers, after checking that they can all run at once."""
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
    size = whole_number("backend.num_processes()", backend.num_processes(), 1)
    if (options := options_of(backend)).runs_on_spark:
        slots.Cluster().check_slots(size, options.slots_limit)
    return size


def available_size(backend: Any, least: int, most: int) -> int:
    """How many of ``most`` workers can run now. Waits up to ``start_timeout`` for ``least`` slots."""
    if hasattr(backend, "available_slots"):
        return _wait_for_declared_slots(backend, least, most)
    if not (options := options_of(backend)).runs_on_spark:
        return most  # Processes on one host need no slots.
    from horovod_spark_ext.launch.spark.stage import count_slots

    return count_slots(slots.Cluster(), least, most, options.start_limit)


def _wait_for_declared_slots(backend: Any, least: int, most: int) -> int:
    deadline = time.monotonic() + options_of(backend).start_limit
    while (count := int(backend.available_slots())) < least and time.monotonic() < deadline:
        time.sleep(0.2)
    return min(count, most)


@contextlib.contextmanager
def warming_up(backend: Any, size: int, env: Mapping[str, str], preload: Sequence[str]) -> Iterator[None]:
    """Have the fork servers of a coming launch import ``preload`` while the block runs."""
    own, job = options_of(backend), None
    options = replace(own, env={**own.env, **env}, preload=tuple(preload))
    if options.runs_on_spark:
        from horovod_spark_ext.launch.spark.stage import warm_up

        job = warm_up(slots.Cluster(), options, size)
    elif isinstance(backend, LocalBackend):
        start_fork_server(options, Member(hosts=(LOOPBACK,) * size), is_driver=True)
    try:
        yield
    finally:
        # Its tasks end at once when they get a slot, and cancelling them would fill Spark's log.
        if job is not None and not job.wait(_WARM_UP_SECONDS):
            job.cancel()


def with_options(backend: B, **changes: Any) -> B:
    """A copy of a built-in backend, of the same class, with some other options."""
    changed = copy.copy(backend)
    changed.launch_options = replace(backend.launch_options, **changes)
    return changed
