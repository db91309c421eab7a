"""``SparkBackend``, whose workers run in the tasks of a Spark stage, and ``run`` on top of it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TextIO, TypeVar

from data_loaders.stored_paths import public
from horovod_spark_ext.launch.backend import (
    START_TIMEOUT_VARIABLE,
    Options,
    ProcessBackend,
    Tasks,
    checked_count,
    checked_env,
)
from horovod_spark_ext.launch.driver import current_setting
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.spark import slots
from horovod_spark_ext.launch.spark.slots import active_session
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime.placement import listener_variables
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT

T = TypeVar("T")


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
        if use_mpi:
            raise ValueError("use_mpi=True is not offered: Spark starts the workers, with no MPI. Remove it.")
        if extra_mpi_args:
            warnings.warn("extra_mpi_args has no effect: workers start with no MPI.", stacklevel=2)
        if use_gloo is not None and not use_gloo:
            warnings.warn("use_gloo=False has no effect: workers start with no MPI.", stacklevel=2)
        names = nics.split(",") if isinstance(nics, str) else nics or ()
        nics = tuple(name.strip() for name in (sorted(names) if isinstance(names, set) else names))
        options = Options(
            None if num_proc is None else checked_count("num_proc", num_proc),
            checked_env(env) | listener_variables(nics, port_range),
            start_timeout,
            timeout,
            Console(stdout, stderr, prefix_output_with_timestamp),
            verbose,
            executable,
            keep_warm,
            nics,
            ship_package,
            runs_on_spark=True,
        )
        super().__init__(options)

    def num_processes(self) -> int:
        return self._options.num_proc or slots.default_size(active_session(), self._options.start_limit)

    def _check_capacity(self, size: int) -> None:
        slots.check_slots(active_session(), size, self._options.start_limit)

    def _available_size(self, least: int, most: int) -> int:
        from horovod_spark_ext.launch.spark.stage import count_slots

        spark, timeout = active_session(), self._options.start_limit
        present = slots.check_slots(spark, least, timeout, "num_proc" if least == most else "min_num_proc")
        if present is not None:
            return min(present, most)
        most = min(most, slots.known_slots(spark) or most)
        return most if least == most else count_slots(spark, least, most, timeout)

    def _complete(self, spec: Spec) -> Spec:
        is_local = slots.is_local(active_session())
        return replace(spec, keep_warm=self._options.warm_seconds(is_on_this_host=is_local))

    def _start(self, spec: Spec) -> Tasks:
        # Imported late, so that a worker can import this class without importing pyspark.
        from horovod_spark_ext.launch.spark.preflight import check_package
        from horovod_spark_ext.launch.spark.stage import Stage

        spark = active_session()
        check_package(spark, self._options)
        is_local = slots.is_local(spark)
        has_limit = self._options.start_timeout is not None or bool(os.environ.get(START_TIMEOUT_VARIABLE))
        return Stage(
            spark,
            spec,
            is_shared=is_local or current_setting().launch is not None,
            # A local master's slots are known to exist, and only this program's jobs can be using them.
            is_patient=is_local and not has_limit,
        )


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
