"""Runs a fit's function on any backend, built in or the user's own, with the same guarantees.

The fit posts its job first, and then gives the backend's ``run`` a small function that leads to it. A
built-in backend recognises that function and starts workers on the fit's own launch.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from horovod_spark_ext.launch.backend import Options, ProcessBackend, check_backend, options_of
from horovod_spark_ext.launch.channel import JOB, Channel
from horovod_spark_ext.launch.child import run_child
from horovod_spark_ext.launch.driver import TICK_SECONDS, Launch, current_setting, use_setting
from horovod_spark_ext.launch.failure import Failure, Problem, WorkerError
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.rank_assignment import Member
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.runtime.placement import usable_cores
from horovod_spark_ext.runtime.progress import Listener
from horovod_spark_ext.runtime.signing import NO_SECRET
from horovod_spark_ext.runtime.worker_context import WorkerContext

logger = logging.getLogger(__name__)

_RETURN_SECONDS = 20.0


@dataclass(frozen=True)
class _Returned:
    """A result with its rank, since a backend may return its processes' results in any order."""

    rank: int
    value: Any


@dataclass
class _InDriver:
    """The outcome of a call in the driver, kept here so that the backend cannot lose or wrap it."""

    on_report: Listener | None
    pid: int = field(default_factory=os.getpid)
    returned: _Returned | None = None
    error: WorkerError | None = None


_in_driver: dict[str, _InDriver] = {}


def run_workers(
    backend: Any,
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    folder: str,
    storage_options: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
    spark: Any = None,
    start_timeout: float | None = None,
    stall_timeout: float | None = None,
    preload: Sequence[str] = (),
    on_report: Listener | None = None,
) -> list[Any]:
    """Call ``fn(*args)`` on every worker of ``backend``.

    Args:
        backend: Any object with ``run`` and ``num_processes``.
        fn: The function. Each worker has a copy of it and of ``args``, even a worker in the driver.
        args: Its arguments.
        folder: A URL for this launch alone, which every worker can reach. Only ``rank-N.log`` files stay.
        storage_options: fsspec's options for ``folder``.
        env: Variables that are set before ``fn`` is unpickled. A worker in the driver does not get them.
        spark: The session for a ``SparkBackend``; by default the active one.
        start_timeout: For a backend that has none of its own.
        stall_timeout: Seconds without progress on any worker.
        preload: Modules that a built-in backend may import once for many workers.
        on_report: Is called in the driver with each report that a worker sends.

    Returns:
        Each worker's result, in rank order.

    Raises:
        WorkerError: If a worker raises or dies, or the workers stall.
    """
    size = check_backend(backend, spark=spark)
    # A built-in backend adds its own variables when it adopts the launch.
    options = (
        options_of(backend) if isinstance(backend, ProcessBackend) else Options(start_timeout=start_timeout)
    )
    spec = replace(options, env={}).spec(Channel(folder, storage_options, current_setting().clock), size, env)
    spec = replace(spec, stall_timeout=stall_timeout, preload=tuple(preload))
    job = (_call, (fn, tuple(args)), {})
    with Launch(spec, pickling.dump_payload(job), Console(on_report=on_report)) as launch:
        in_driver = _in_driver[launch.channel.location] = _InDriver(on_report)
        try:
            with use_setting(spark=spark, launch=launch, entry=_enter), _showing_output(launch):
                replies = backend.run(_enter, args=(launch.spec,), env=dict(spec.env))
        except Exception:
            if in_driver.error is None:
                if not launch.is_adopted:
                    launch.raise_failure()  # It says more than the backend's "a process died".
                raise
        finally:
            del _in_driver[launch.channel.location]
        if in_driver.error is not None:
            raise in_driver.error
        if in_driver.returned is not None:
            return [in_driver.returned.value]
        return _results(launch, backend, list(replies or ()))


def _results(launch: Launch, backend: Any, replies: list[Any]) -> list[Any]:
    size = launch.spec.size
    values = {reply.rank: reply.value for reply in replies if isinstance(reply, _Returned)}
    if len(values) == size:
        return [values[rank] for rank in range(size)]
    launch.raise_failure([reply for reply in replies if isinstance(reply, Problem)])
    finished = len(values) if launch.is_adopted else len(launch.monitor.ended)
    if finished < size:
        raise RuntimeError(
            f"{type(backend).__name__}.run returned when {finished} of {size} workers had finished. It must "
            "call the function once in each process, wait, and return their results."
        )
    return [returned.value for returned in launch.results()]


def _call(fn: Callable[..., Any], args: Sequence[Any]) -> _Returned:
    return _Returned(worker_context.rank(), fn(*args))


def _run_job(channel: Channel) -> _Returned:
    fn, args, _ = pickling.load_payload(channel.patient().load(JOB))
    return cast(_Returned, fn(*args))


def _enter(spec: Spec) -> _Returned | Problem | None:
    """The function that a backend is given. It finds out where it has landed."""
    in_driver = _in_driver.get(spec.channel.location)
    if in_driver is not None and in_driver.pid == os.getpid() and spec.size == 1:
        return _run_in_driver(spec, in_driver)
    context = worker_context.find()
    if in_driver is None and context is not None and not context.in_driver:
        # A subclass has wrapped this function. A spec that came through the launch's channel has no secret.
        return _run_job(cast(Channel, context.channel) if spec.channel.secret == NO_SECRET else spec.channel)
    # Another backend's process may be reused, or forked from a driver whose frameworks already run,
    # so the function gets a fresh child there too.
    return run_child(spec, Member(socket.gethostname()))[0]


def _run_in_driver(spec: Spec, outcome: _InDriver) -> _Returned:
    outcome.error = None  # The backend may be trying again.
    if spec.stall_timeout is not None:
        warnings.warn("stall_timeout has no effect: the backend trains in the driver.", stacklevel=2)
    try:
        context = WorkerContext(threads=usable_cores(), timeout=spec.peer_limit, on_report=outcome.on_report)
        with worker_context.set_for_thread(context), pickling.borrowing_classes(), use_setting(launch=None):
            outcome.returned = _run_job(spec.channel)
    except Exception as error:
        failure = Failure.from_exception(0, error, spec.channel.redact)
        outcome.error = failure.to_error()
        raise outcome.error from (None if failure.quotes_secret else error)
    return outcome.returned


@contextlib.contextmanager
def _showing_output(launch: Launch) -> Iterator[None]:
    """Show the workers' output from a thread, while a backend of the user's occupies this one."""
    done, clock = threading.Event(), launch.channel.clock

    def show() -> None:
        while not clock.wait(done, TICK_SECONDS) and not launch.is_adopted:
            launch.show_output()
            # Nothing here can end that call, so at least say why it hangs.
            if (verdict := launch.monitor.verdict) is not None and not clock.wait(done, _RETURN_SECONDS):
                logger.error("The fit has failed, and the backend's run() has not returned. %s", verdict)
                return

    thread = threading.Thread(target=show, name="worker-output", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
