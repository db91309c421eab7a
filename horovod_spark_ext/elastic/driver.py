"""``run_elastic``: launches a function again, as a fit is, when it loses a worker or may have more."""

from __future__ import annotations

import itertools
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TextIO, TypeVar

from data_loaders.arguments import optional_whole_number, seconds
from data_loaders.storage import urls
from data_loaders.stored_paths import public
from data_loaders.user_warnings import warn
from horovod_spark_ext.elastic.commits import Commits, temporary_folder
from horovod_spark_ext.elastic.worker import call_with_commits
from horovod_spark_ext.launch.backend import ProcessBackend, SparkBackend, available_size, with_options
from horovod_spark_ext.launch.channel import Channel
from horovod_spark_ext.launch.restarts import Restarts
from horovod_spark_ext.launch.spark.preflight import check_executors
from horovod_spark_ext.launch.spark.slots import Cluster
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.staging.store_checks import check_credentials
from horovod_spark_ext.stores.store import Store

T = TypeVar("T")

_TIMEOUT_VARIABLE = "HOROVOD_ELASTIC_TIMEOUT"


@public("horovod_spark_ext")
def run_elastic(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int | None = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
    *,
    store: Store | str | os.PathLike[str] | None = None,
    port_range: tuple[int, int] | None = None,
) -> list[T]:
    """Call ``fn(*args, **kwargs)`` on Spark's executors, and again on new workers whenever they change.

    Inside ``fn``, a function under Horovod's ``@hvd.elastic.run`` goes on from its last ``state.commit()``.
    The arguments that are not listed here are ``SparkBackend``'s.

    A restart runs ``fn`` from its top, loads rank 0's last commit, and runs the reset callbacks and
    ``state.sync()``. After a notice, or to grow, workers leave at their next ``commit()`` or
    ``check_host_updates()``, for which a notice gives them 30 s. A collective that fails while every worker
    lives is an error. A state with a ``save`` of its own needs ``state_dict`` and ``load_state_dict``, and
    Horovod's Keras states need ``tf_keras``. Commits to a remote store are written in the background, so
    losing rank 0 can cost the last four.

    Args:
        fn: The function. It calls ``hvd.init()`` itself.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The slots that the first start waits for. By default all that the cluster has.
        min_num_proc: The fewest workers to go on with. By default ``num_proc``.
        max_num_proc: The most workers. By default ``num_proc``.
        elastic_timeout: Seconds that a restart waits for ``min_num_proc`` slots, and for the workers to meet.
            By default ``HOROVOD_ELASTIC_TIMEOUT``, else 600.
        reset_limit: The most restarts after unannounced losses. By default there is no limit, unless three
            launches in a row are lost with no new commit.
        min_np: A deprecated name of ``min_num_proc``.
        max_np: A deprecated name of ``max_num_proc``.
        store: A ``Store`` or its path, which holds the commits until the call ends. A cluster needs one.

    Returns:
        The result of each worker of the last launch, in rank order.

    Raises:
        WorkerError: If a worker raises or crashes, or is lost with no restart left.
        ValueError: If the numbers of workers contradict each other, or the slots do not come in time.
    """
    least, most = _size("min", min_num_proc, min_np), _size("max", max_num_proc, max_np)
    reset_limit = optional_whole_number("reset_limit", reset_limit, 0)
    elastic_timeout = _elastic_timeout(elastic_timeout)
    backend = SparkBackend(
        num_proc,
        env,
        start_timeout=start_timeout,
        stdout=stdout,
        stderr=stderr,
        verbose=verbose,
        prefix_output_with_timestamp=prefix_output_with_timestamp,
        nics=nics,
        port_range=port_range,
    )
    spark = Cluster().spark
    if store is None:
        store = defaults.store_for(spark, backend, None, must_last=False)
    elif isinstance(store, str | os.PathLike):
        store = Store.create(store)
    elif not isinstance(store, Store):
        raise TypeError(f"store must be a Store or a path, but got a {type(store).__name__}.")
    check_credentials(spark, store)
    first = num_proc or max(min(backend.num_processes(), most or sys.maxsize), least or 1)
    least, most = least or first, most or first
    if not least <= first <= most:
        raise ValueError(
            f"min_num_proc <= num_proc <= max_num_proc must hold, but they are {least}, {first} and {most}."
        )
    backend = with_options(backend, num_proc=first)
    available_size(backend, first, first)
    check_executors(backend, spark, store)
    call = partial(fn, *args, **(kwargs or {}))
    return run_with_commits(
        call, with_options(backend, num_proc=most), store, least, reset_limit, elastic_timeout
    )


def run_with_commits(
    call: Callable[[], T],
    backend: ProcessBackend,
    store: Store,
    least: int,
    reset_limit: int | None = None,
    elastic_timeout: float | None = None,
) -> list[T]:
    """Launch ``call`` on ``least`` or more of the backend's workers, until a launch finishes."""
    with temporary_folder(store, uuid.uuid4().hex) as url:
        folder = Channel(url, store.storage_options)
        channel, launches = folder.create(), itertools.count()
        restarts = Restarts(
            backend,
            None,
            env=Commits.variables(channel),
            max_retries=reset_limit,
            retries_name="reset_limit",
            min_num_proc=least if least < backend.num_processes() else None,
            restart_timeout=elastic_timeout,
        )

        def attempt() -> list[T]:
            commits = Commits(channel, next(launches))
            job = partial(call_with_commits, call, commits, is_remote=not urls.is_local(url))
            return restarts.launch(job, folder)

        return restarts.run(attempt, name="The elastic function", resumes_from="its last commit")


def _size(bound: str, value: int | None, deprecated: int | None) -> int | None:
    name, old_name = f"{bound}_num_proc", f"{bound}_np"
    if deprecated is None:
        return optional_whole_number(name, value, 1)
    if value not in (None, deprecated):
        raise ValueError(f"{name}={value} contradicts {old_name}={deprecated}. Remove {old_name}.")
    warn(f"{old_name} is deprecated: use {name}.", DeprecationWarning)
    return optional_whole_number(old_name, deprecated, 1)


def _elastic_timeout(given: float | None) -> float:
    if given is not None:
        return seconds("elastic_timeout", given)
    text = os.environ.get(_TIMEOUT_VARIABLE) or "600"
    try:
        return seconds(_TIMEOUT_VARIABLE, float(text))
    except ValueError:
        raise ValueError(
            f"{_TIMEOUT_VARIABLE} must be a positive number of seconds, but is {text!r}."
        ) from None
