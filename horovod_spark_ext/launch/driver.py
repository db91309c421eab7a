"""The driver's side of one launch: post the job, follow the workers, collect the outcome, and tidy up.

A fit posts its job first, and then gives the backend's ``run`` a small function that leads to it. A built-in
backend adopts that launch, and under any other each process starts a supervisor. Either way there is one
channel, with the same guarantees.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, cast

from data_loaders.user_warnings import warn
from horovod_spark_ext.launch.channel import (
    FAILURE,
    JOB,
    PROBLEM,
    RESULT,
    WRAPPED_JOB,
    Channel,
    in_parallel,
    ranks_in,
)
from horovod_spark_ext.launch.child import run_child
from horovod_spark_ext.launch.failure import Failure, Problem, WorkerError, launch_error
from horovod_spark_ext.launch.heartbeat import DriverMonitor, Member
from horovod_spark_ext.launch.output import Console, OutputReceiver
from horovod_spark_ext.launch.rendezvous import call_with_rendezvous
from horovod_spark_ext.launch.spec import UPLOAD_SECONDS, Options, Spec
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.runtime.pauses import Notice, own_notice
from horovod_spark_ext.runtime.placement import usable_cores
from horovod_spark_ext.runtime.progress import Listener
from horovod_spark_ext.runtime.signing import NO_SECRET, SignatureError
from horovod_spark_ext.runtime.worker_context import WorkerContext, bound, of_thread

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.05  # Between looks at what the monitor has found, which cost no request.

_STOP_SECONDS = 8.0  # How long workers get to end once they are told to.
_LINGER_SECONDS = 10.0  # How long tasks may outlast their workers, as those of a frozen executor do.
_RETURN_SECONDS = 20.0  # How long a user's backend may take to return from a launch that has failed.

# The launch of the fit that is calling a backend, for which ``run``'s fixed signature has no room.
fit_launch: ContextVar[Launch | None] = ContextVar("fit_launch", default=None)


Watch = Callable[["Launch"], None]


class Tasks(Protocol):
    """Whatever holds the supervisors of one launch: Spark tasks, or the driver itself."""

    def wait(self, timeout: float) -> bool:
        """Whether all have ended within ``timeout``."""

    def is_excused(self, started: int) -> bool:
        """Whether the time spent now, with ``started`` workers up, is exempt from ``start_timeout``."""

    def is_cancelled(self) -> bool:
        """Whether they have ended because somebody cancelled them."""

    def close(self) -> list[Problem]:
        """End those that remain. Returns what went wrong that the channel may not tell."""


class Launch:
    """A context manager over a new channel and its monitor. It leaves only ``rank-N.log`` files.

    Args:
        spec: How to run the workers. The new channel is made inside ``spec.channel``, beside the logs.
        job: The pickled function, which takes no arguments.
        console: Where the workers' output goes.
        watch: Is called often while the workers run, and may ask them to leave.
    """

    def __init__(self, spec: Spec, job: bytes, console: Console, watch: Watch = lambda launch: None) -> None:
        self.folder, self.watch = spec.channel, watch
        self.notice = Notice()  # That of a worker in the driver.
        self.is_cancelled = False
        with _plain_errors(self.folder):
            self.channel = self.folder.create()
            self.channel.patient().write(JOB, job)
        self.monitor = DriverMonitor(replace(spec, channel=self.channel))
        self.pid = os.getpid()
        self.is_adopted = False  # A built-in backend runs its workers.
        # The outcome of a worker in the driver is kept here, so that the backend cannot lose or wrap it.
        self.in_driver: _Returned | WorkerError | None = None
        self.output = OutputReceiver(self.channel, console)
        self._shown: set[str] = set()
        self._showing = threading.Lock()
        self._is_settled = False

    @property
    def spec(self) -> Spec:
        """What the backend must carry to each process."""
        return self.monitor.spec

    @property
    def has_workers(self) -> bool:
        """Whether there is a worker that would hear of a notice."""
        return bool(self.notice.is_heeded or self.monitor.statuses) and not self._is_settled

    @property
    def has_left(self) -> bool:
        """Whether the workers have saved and left, as they were asked to."""
        return any(each.has_left for each in self.monitor.records(FAILURE))

    def __enter__(self) -> Launch:
        self.monitor.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.settle()
        finally:
            self.monitor.close()
        with self._tolerating("save the workers' logs"):
            self.output.save_logs(self.folder)
        with self._tolerating("remove the messages"):
            self.channel.remove()

    def run(self, start: Callable[[Spec], Tasks]) -> list[Any]:
        """Follow the tasks that ``start`` makes to their end, and return the workers' results."""
        self._report(f"Starting {self.spec.size} workers; their messages go through {self.channel.location}")
        tasks = start(self.spec)
        try:
            self._follow(tasks)
            self.is_cancelled = tasks.is_cancelled()
            if self.monitor.control.is_urgent or not self.is_cancelled:
                self._let_workers_save()
            self.settle(waits_for_uploads=True)
        finally:
            try:
                self.settle()
            finally:  # This holds after a second Ctrl-C too.
                problems = tasks.close()
        self.raise_failure(problems)
        return self.results()

    @contextlib.contextmanager
    def showing_output(self) -> Iterator[None]:
        """Show the workers' output from a thread, while a backend of the user's occupies this one."""
        done, clock = threading.Event(), self.channel.clock

        def show() -> None:
            while not clock.wait(done, TICK_SECONDS) and not self.is_adopted:
                self.show_output()
                self.watch(self)
                # Nothing here can end that call, so at least say why it hangs.
                if (verdict := self.monitor.verdict) is not None and not clock.wait(done, _RETURN_SECONDS):
                    logger.error("The fit has failed, and the backend's run() has not returned. %s", verdict)
                    return

        thread = threading.Thread(target=show, name="worker-output", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def show_output(self) -> None:
        """Show what the monitor's latest listing has found. A failing store or listener only delays that."""
        with self._showing:
            if (names := self.monitor.names) is self._shown:
                return
            self._shown = names
            try:
                self.output.show(names)
            except SignatureError as error:
                self.monitor.stop(error)
            except Exception as error:
                logger.debug("Could not read %s: %s", self.channel.location, self.channel.redact(repr(error)))

    def settle(self, *, waits_for_uploads: bool = False) -> None:
        """Stop the workers that still run, wait for their end, and show the last of their output.

        ``waits_for_uploads`` gives their queued checkpoints the time to reach the store.
        """
        if self._is_settled:
            return
        self._is_settled = True
        monitor, clock = self.monitor, self.channel.clock
        if len(monitor.ended) < self.spec.size:
            monitor.check()
        if len(monitor.ended) < self.spec.size:
            monitor.stop()
        began = clock.monotonic()
        while running := monitor.statuses.keys() - monitor.ended - monitor.silent:
            is_excused = waits_for_uploads and any(monitor.statuses[rank].is_uploading for rank in running)
            if clock.monotonic() - began > _STOP_SECONDS + UPLOAD_SECONDS * is_excused:
                break
            self.show_output()
            clock.sleep(TICK_SECONDS)
        self.show_output()

    def raise_failure(self, problems: Sequence[Problem] = ()) -> None:
        """Raise the first cause, if any, among the workers' failures and their tasks' ``problems``."""
        self.settle()
        monitor = self.monitor
        if monitor.verdict is None:
            monitor.read_last_messages()
            self.show_output()
        if monitor.verdict is not None:
            raise monitor.verdict from None
        returned, failures = ranks_in(monitor.names, RESULT), monitor.records(FAILURE)
        if not failures and len(returned & monitor.ended) == self.spec.size:
            return  # Whatever befell the tasks came too late to matter.
        problems = [
            replace(each, text=self.channel.redact(each.text))
            for each in (*problems, *monitor.records(PROBLEM))
        ]
        error = launch_error(failures, problems, any_result=bool(returned))
        if error is not None:
            raise error from error.__cause__

    def results(self) -> list[Any]:
        """What each rank returned. The channel has checked each signature before anything is unpickled."""
        return list(map(pickle.loads, in_parallel(self._load_result, range(self.spec.size))))

    def _follow(self, tasks: Tasks) -> None:
        spec, monitor, clock = self.spec, self.monitor, self.channel.clock
        began = waiting_since = running_at = clock.monotonic()
        started = 0
        while not tasks.wait(TICK_SECONDS):
            self.show_output()
            self.watch(self)
            must_stop, now = monitor.control.stops, clock.monotonic()
            if started < spec.size:
                started = len(monitor.statuses)
                if tasks.is_excused(started):
                    waiting_since = now
                if started == spec.size:
                    self._report(f"All {started} workers started in {now - began:.1f} s")
            if len(monitor.ended) < spec.size:
                running_at = now
            if must_stop or now - running_at > _LINGER_SECONDS:
                return
            if started < spec.size and now - waiting_since > spec.slots_limit:
                raise TimeoutError(
                    f"Only {started} of {spec.size} workers started within {spec.slots_limit:g} s. "
                    "They all need to run at once: free some task slots, lower num_proc, or raise "
                    "start_timeout."
                )

    def _let_workers_save(self) -> None:
        """Wait for workers that have outlived their tasks. They have the grace period for a checkpoint."""
        monitor, clock, grace = self.monitor, self.channel.clock, self.spec.grace_period
        if grace is None or len(monitor.ended) == self.spec.size:
            return
        monitor.check()
        began = clock.monotonic()
        while (running := monitor.statuses.keys() - monitor.ended) and not monitor.control.stops:
            is_saving = any(monitor.statuses[rank].is_saving for rank in running)
            has_failed = any(not each.has_left for each in monitor.records(FAILURE))
            if has_failed or clock.monotonic() - began > grace + UPLOAD_SECONDS * is_saving:
                return
            monitor.leave(is_urgent=True)
            self.show_output()
            clock.sleep(TICK_SECONDS)

    def _report(self, message: str) -> None:
        logger.debug(message)
        if (self.spec.verbose or 0) >= 2:
            self.output.console.write("stderr", f"{message}\n")

    def _load_result(self, rank: int) -> bytes:
        with _plain_errors(self.channel), contextlib.suppress(FileNotFoundError):
            return self.channel.patient().load(f"{RESULT}{rank}")
        raise RuntimeError(
            f"Worker rank {rank} left neither a result nor an error in {self.folder.location}."
        )

    @contextlib.contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = self.channel.redact(repr(error))
            logger.warning("Could not %s in %s: %s", action, self.folder.location, reason)


@contextlib.contextmanager
def _plain_errors(channel: Channel) -> Iterator[None]:
    """Let a file system's error through, unless it quotes a storage option."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if channel.redact(text) == text:
            raise
        raise OSError(f"Cannot use {channel.location}: {channel.redact(text)}") from None


@contextlib.contextmanager
def launch_for(
    call: partial[Any], options: Options, size: int, env: Mapping[str, str] | None
) -> Iterator[Launch]:
    """The launch on which a built-in backend makes ``call``: the running fit's, or else one of its own."""
    fit = fit_launch.get()
    with contextlib.ExitStack() as stack:
        if fit is None:
            path = tempfile.TemporaryDirectory(prefix="horovod-spark-ext-", ignore_cleanup_errors=True)
            spec = options.spec(Channel(stack.enter_context(path)), size, env)
            # An estimator's workers do without this: they meet only if their engine is Horovod.
            job = partial(call_with_rendezvous, call)
            yield stack.enter_context(Launch(spec, pickling.dump_payload(job), options.console))
            return
        launch = fit
        if fit.is_adopted:  # A subclass runs workers a second time, and a channel serves only once.
            fit.output.save_logs(fit.folder)  # Saved later, they would replace those of this run.
            spec, posted = replace(fit.spec, channel=fit.folder), fit.channel.patient().load(JOB)
            launch = stack.enter_context(Launch(spec, posted, options.console, fit.watch))
        launch.is_adopted = True
        launch.output.console = replace(options.console, on_report=fit.output.console.on_report)
        spec = options.spec(launch.channel, size, env)
        if call.func is not _enter:
            spec, wrapped = replace(spec, job=WRAPPED_JOB), pickling.dump_payload(call)
            with _plain_errors(fit.folder):
                launch.channel.patient().write(WRAPPED_JOB, wrapped.replace(fit.channel.secret, NO_SECRET))
        launch.monitor.spec = replace(
            spec,
            stall_timeout=fit.spec.stall_timeout,
            grace_period=fit.spec.grace_period,
            preload=fit.spec.preload,
            scoring_preload=fit.spec.scoring_preload,
        )
        yield launch


@dataclass(frozen=True)
class _Returned:
    """A result with its rank, since a backend may return its processes' results in any order."""

    rank: int
    value: Any


_fits: dict[str, Launch] = {}  # This process's, by their channel's location.


def run_workers(
    backend: Any,
    fn: Callable[[], Any],
    spec: Spec,
    on_report: Listener | None,
    watch: Watch = lambda launch: None,
) -> list[Any]:
    """Call ``fn`` on every worker of ``backend``.

    Args:
        backend: Any object with ``run`` and ``num_processes``.
        fn: The function. Each worker has a copy of it, even a worker in the driver.
        spec: Its channel is a folder for this launch alone, which every worker can reach. Its ``env`` is set
            before ``fn`` is unpickled, except for a worker in the driver.
        on_report: Is called in the driver with each report that a worker sends.
        watch: Is called often with the launch, while its workers run.

    Returns:
        Each worker's result, in rank order.

    Raises:
        WorkerError: If a worker raises or dies, or the workers stall.
    """
    job = pickling.dump_payload(partial(_call, fn))
    with Launch(spec, job, Console(on_report=on_report), watch) as launch:
        _fits[launch.channel.location] = launch
        watch(launch)
        try:
            with bound(fit_launch, launch), launch.showing_output():
                replies = backend.run(_enter, args=(launch.spec,), env=dict(spec.env))
        except Exception:
            if not isinstance(launch.in_driver, WorkerError):
                if not launch.is_adopted:
                    launch.raise_failure()  # It says more than the backend's "a process died".
                raise
        finally:
            del _fits[launch.channel.location]
        if isinstance(launch.in_driver, WorkerError):
            raise launch.in_driver
        if launch.in_driver is not None:
            return [launch.in_driver.value]
        return _results(launch, backend, list(replies or ()))


def _results(launch: Launch, backend: Any, replies: list[Any]) -> list[Any]:
    """The results by rank: from the backend's replies, or from the channel if they lack some."""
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


def _call(fn: Callable[[], Any]) -> _Returned:
    return _Returned(worker_context.rank(), fn())


def _run_job(channel: Channel) -> _Returned:
    return cast(_Returned, pickling.load_payload(channel.patient().load(JOB))())


def _enter(spec: Spec) -> _Returned | Problem | None:
    """The function that a backend is given. It finds out where it has landed."""
    fit = _fits.get(spec.channel.location)
    if fit is not None and fit.pid == os.getpid() and spec.size == 1:
        return _run_in_driver(fit)
    context = worker_context.find()
    if fit is None and context is not None and not context.in_driver:
        # A subclass has wrapped this function. A spec that came through the launch's channel has no secret.
        return _run_job(cast(Channel, context.channel) if spec.channel.secret == NO_SECRET else spec.channel)
    # Another backend's process may be reused, or forked from a driver whose frameworks already run,
    # so the function gets a fresh child there too.
    return run_child(spec, Member())


def _run_in_driver(fit: Launch) -> _Returned:
    fit.in_driver, on_report = None, fit.output.console.on_report  # The backend may be trying again.
    if fit.spec.stall_timeout is not None:
        warn("stall_timeout has no effect: the backend trains in the driver.")
    try:
        context = WorkerContext(threads=usable_cores(), timeout=fit.spec.peer_limit, on_report=on_report)
        with (
            bound(of_thread, context),
            bound(own_notice, fit.notice),
            pickling.borrowing_classes(),
            bound(fit_launch, None),
        ):
            fit.in_driver = _run_job(fit.channel)
    except Exception as error:
        failure = Failure.from_exception(0, error, fit.channel.redact)
        fit.in_driver = failure.to_error()
        raise fit.in_driver from (None if failure.quotes_secret else error)
    return fit.in_driver
