"""``horovod.spark.run``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO, TypeVar

from horovod_spark_ext.launch.spark_backend import SparkBackend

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
