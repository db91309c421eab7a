"""Workers in the tasks of a Spark stage."""

# MERGED ``horovod.spark.run``.

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO, TypeVar

from horovod_spark_ext.launch.backend import ProcessBackend, Tasks, checked_count, current_setting
from horovod_spark_ext.launch.mailbox import Mailbox
from horovod_spark_ext.launch.spark import slots as spark_slots
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime import placement
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT


class SparkBackend(ProcessBackend):
    """Runs ``num_proc`` workers at once, each a fresh process under one Spark task.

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
        if use_mpi:
            raise ValueError("use_mpi=True is not offered: Spark starts the workers, with no MPI. Remove it.")
        if extra_mpi_args:
            warnings.warn("extra_mpi_args has no effect: workers start with no MPI.", stacklevel=2)
        if use_gloo is not None and not use_gloo:
            warnings.warn("use_gloo=False has no effect: workers start with no MPI.", stacklevel=2)
        self._num_proc = None if num_proc is None else checked_count("num_proc", num_proc)
        names = nics.split(",") if isinstance(nics, str) else nics or ()
        self._nics = tuple(name.strip() for name in (sorted(names) if isinstance(names, set) else names))
        self._env.update(placement.listener_variables(self._nics, port_range))
        if not isinstance(ship_package, bool):
            raise TypeError(f"ship_package must be True or False, but got {ship_package!r}.")
        self._ships_package = ship_package

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_proc={self._num_proc})"

    def num_processes(self) -> int:
        return self._num_proc or spark_slots.default_size(active_session(), self.time_limits()[0])

    def check_capacity(self, size: int) -> None:
        spark_slots.check_slots(active_session(), size, self.time_limits()[0])

    def _available_size(self, least: int, most: int) -> int:
        from horovod_spark_ext.launch.spark.stage import count_slots

        spark, timeout = active_session(), self.time_limits()[0]
        slots = spark_slots.check_slots(
            spark, least, timeout, "num_proc" if least == most else "min_num_proc"
        )
        if slots is not None:
            return min(slots, most)
        most = min(most, spark_slots.known_slots(spark) or most)
        return most if least == most else count_slots(spark, least, most, timeout)

    def _ticket_for_check(self, mailbox: Mailbox) -> Ticket:
        return Ticket(mailbox, 1, *self.time_limits(), self._env, self._executable)

    def _start(self, ticket: Ticket) -> Tasks:
        # Imported late, so that a worker can import this class without importing pyspark.
        from horovod_spark_ext.launch.spark.preflight import check_package
        from horovod_spark_ext.launch.spark.stage import Stage

        spark = active_session()
        check_package(spark, self)
        is_local = spark_slots.is_local(spark)
        has_limit = self._start_timeout is not None or bool(os.environ.get("HOROVOD_SPARK_START_TIMEOUT"))
        return Stage(
            spark,
            self._with_warmth(ticket, is_on_this_host=is_local),
            is_shared=is_local or current_setting().folder is not None,
            # A local master's slots are known to exist, and only this program's jobs can be using them.
            is_patient=is_local and not has_limit,
        )


def active_session() -> Any:
    """The session of the running fit, else the active one."""
    if (spark := current_setting().spark) is not None:
        return spark
    from pyspark.errors import PySparkRuntimeError
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()  # Unlike getActiveSession, it also answers in a new thread.
    except PySparkRuntimeError:
        raise RuntimeError(
            "SparkBackend needs a Spark session, and there is none. Create one with "
            "SparkSession.builder.getOrCreate(), or use LocalBackend."
        ) from None


T = TypeVar("T")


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
    """Call ``fn(*args, **kwargs)`` in ``num_proc`` processes on Spark's executors; return results by rank.

    ``fn`` may call ``hvd.init()`` or ``torch.distributed.init_process_group("gloo")``. The other arguments
    are ``SparkBackend``'s. If a worker raises, the others are stopped and ``WorkerError`` is raised.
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
