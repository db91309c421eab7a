"""Runs a fit's function on any backend, built in or the user's own, with the same guarantees."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from horovod_spark_ext.launch.attempt import Attempt
from horovod_spark_ext.launch.backend import (
    ProcessBackend,
    Setting,
    checked_count,
    checked_env,
    default_start_timeout,
    use_setting,
)
from horovod_spark_ext.launch.child import run_child
from horovod_spark_ext.launch.failure import Failure, WorkerError
from horovod_spark_ext.launch.mailbox import ENDED, Mailbox, ranks_in
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.launch.watchdog import Watchdog
from horovod_spark_ext.launch.worker import load_job
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.runtime.placement import usable_cores
from horovod_spark_ext.runtime.reports import Listener
from horovod_spark_ext.runtime.worker_context import WorkerContext

logger = logging.getLogger(__name__)

_UPSTREAM_BACKEND = "horovod.spark.common.backend.SparkBackend"
_RETURN_SECONDS = 20.0


@dataclass(frozen=True)
class _Returned:
    rank: int
    value: Any


@dataclass(frozen=True)
class _Problem:
    text: str


@dataclass
class _InDriver:
    """The outcome of a call in the driver, kept here so that the backend cannot lose or wrap it."""

    on_report: Listener | None
    pid: int = field(default_factory=os.getpid)
    returned: _Returned | None = None
    error: WorkerError | None = None


_in_driver: dict[str, _InDriver] = {}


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
    with use_setting(Setting(spark)):
        size = checked_count("backend.num_processes()", backend.num_processes())
        if isinstance(backend, ProcessBackend):
            backend.check_capacity(size)
    return size


def run_workers(
    backend: Any,
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    mailbox_url: str,
    storage_options: Mapping[str, Any] | None,
    env: Mapping[str, str] | None = None,
    spark: Any = None,
    start_timeout: float | None = None,
    stall_timeout: float | None = None,
    preload: Sequence[str] = (),
    on_report: Listener | None = None,
) -> list[Any]:
    """Call ``fn(*args)`` on every worker of ``backend``, and return the results by rank.

    Each worker has a copy of ``fn`` and ``args``, unpickled after ``env`` is applied. A backend that calls
    ``fn`` in the driver gets a copy too, but no ``env``. ``mailbox_url`` is a folder for this launch alone,
    which every worker can reach; only ``rank-N.log`` files stay in it. A worker's exception or death is
    raised as ``WorkerError``, and so is a stall. ``start_timeout`` is for a backend that has none of its own.
    ``preload`` names modules that a built-in backend may import once for many workers.
    """
    size = check_backend(backend, spark=spark)
    env = checked_env(env)
    limits = (start_timeout or default_start_timeout(), worker_context.DEFAULT_TIMEOUT)
    if isinstance(backend, ProcessBackend):
        limits = backend.time_limits()
    folder = Mailbox(mailbox_url, storage_options)
    setting = Setting(spark, folder, stall_timeout, tuple(preload), on_report)
    with Attempt(
        folder, pickling.dump_payload((fn, tuple(args), {})), size, Console(on_report=on_report)
    ) as attempt:
        ticket = Ticket(attempt.mailbox, size, *limits, env, stall_timeout=stall_timeout)
        in_driver = _in_driver[attempt.mailbox.location] = _InDriver(on_report)
        try:
            with use_setting(setting), _following(attempt, ticket, setting):
                replies = backend.run(_enter, args=(ticket,), env=dict(env))
        except Exception:
            if in_driver.error is None:
                attempt.raise_failure()  # It says more than the backend's "a process died".
                raise
        finally:
            del _in_driver[attempt.mailbox.location]

        if in_driver.error is not None:
            raise in_driver.error
        if in_driver.returned is not None:
            return [in_driver.returned.value]
        replies = list(replies or ())
        values = {reply.rank: reply.value for reply in replies if isinstance(reply, _Returned)}
        if len(values) == size:
            return [values[rank] for rank in range(size)]
        attempt.raise_failure([reply.text for reply in replies if isinstance(reply, _Problem)])
        if (ended := len(ranks_in(attempt.poll(), ENDED))) < size:
            raise RuntimeError(
                f"{type(backend).__name__}.run returned when {ended + len(values)} of {size} workers had "
                "finished. It must call the function once in each process, wait, and return their results."
            )
        return attempt.results()


def _enter(ticket: Ticket) -> _Returned | _Problem | None:
    """The function that a backend is given. It finds out where it has landed."""
    in_driver = _in_driver.get(ticket.mailbox.location)
    if in_driver is not None and in_driver.pid == os.getpid() and ticket.size == 1:
        return _run_in_driver(ticket, in_driver)
    context = worker_context.find()
    if in_driver is None and context is not None and not context.in_driver:
        fn, args, _ = load_job(ticket.mailbox.patient())
        return _Returned(context.rank, fn(*args))
    # Another backend's process may be reused, or forked from a driver whose frameworks already run,
    # so the function gets a fresh child there too.
    problem = run_child(ticket, None)
    return None if problem is None else _Problem(problem)


def _run_in_driver(ticket: Ticket, outcome: _InDriver) -> _Returned:
    outcome.error = None  # The backend may be trying again.
    if ticket.stall_timeout is not None:
        warnings.warn("stall_timeout has no effect: the backend trains in the driver.", stacklevel=2)
    try:
        context = WorkerContext(threads=usable_cores(), timeout=ticket.timeout, on_report=outcome.on_report)
        with worker_context.set_for_thread(context), pickling.borrowing_classes():
            fn, args, _ = load_job(ticket.mailbox.patient())
            outcome.returned = _Returned(0, fn(*args))
    except Exception as error:
        failure = Failure.from_exception(0, error, ticket.mailbox.redact)
        outcome.error = failure.to_error()
        raise outcome.error from (None if failure.quotes_secret else error)
    return outcome.returned


@contextlib.contextmanager
def _following(attempt: Attempt, ticket: Ticket, setting: Setting) -> Iterator[None]:
    """Watch the workers and show their output from a thread, while another backend's ``run`` has this one."""
    done, watchdog = threading.Event(), Watchdog(ticket)

    def show() -> None:
        while not done.wait(attempt.mailbox.interval):
            if not setting.is_followed:
                attempt.poll(watchdog)
            # Nothing here can end that call, so at least say why it hangs.
            if attempt.verdict is not None and not done.wait(_RETURN_SECONDS):
                logger.error(
                    "The fit has failed, and the backend's run() has not returned. %s", attempt.verdict
                )
                return

    thread = threading.Thread(target=show, name="worker-output", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
