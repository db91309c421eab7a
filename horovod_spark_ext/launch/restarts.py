"""Launches workers until a launch finishes: again after a loss or a notice, and larger when slots return."""

from __future__ import annotations

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from horovod_spark_ext.launch import growth
from horovod_spark_ext.launch.backend import ProcessBackend, available_size, check_backend, with_options
from horovod_spark_ext.launch.channel import Channel
from horovod_spark_ext.launch.driver import Launch, run_workers
from horovod_spark_ext.launch.failure import WorkerLostError
from horovod_spark_ext.launch.heartbeat import Status
from horovod_spark_ext.launch.interrupts import Interrupts
from horovod_spark_ext.launch.notices import EXECUTOR_ENDS
from horovod_spark_ext.launch.spark.slots import Cluster, fit_session
from horovod_spark_ext.launch.spec import options_of
from horovod_spark_ext.runtime.pauses import GRACE_SECONDS, Left
from horovod_spark_ext.runtime.progress import Listener
from horovod_spark_ext.runtime.worker_context import bound

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DEFAULT_RETRIES = 2
_FREE_NOTICES = 3  # In a row with no checkpoint between them. Further ones spend retries.
_GROWN_SLOTS_SECONDS = 30.0  # How long a larger launch waits for the slots that were free a moment ago.
_LASTING_SECONDS = 600.0  # A growth that is lost sooner doubles the wait before the next.
_LEAVING_SECONDS = 20.0  # How long Spark may take to drop an executor that is shutting down.
_COUNT_SECONDS = 30.0
_LOOK_SECONDS = 0.5  # Between two looks for executors that Spark is decommissioning.


class Restarts:
    """The launches of one job. ``backend`` and ``workers`` are those of the latest, or of the first to come.

    Args:
        backend: A built-in one is copied when its size has to change.
        spark: The session for a ``SparkBackend``, or None for the active one.
        env: The variables to set on every worker.
        max_retries: The restarts after losses that nothing announced. None is two after each launch that
            has saved something.
        retries_name: What the user calls that limit.
        min_num_proc: The fewest workers. With it, the size follows the slots.
        start_timeout: Seconds to wait for slots, in place of the backend's.
        restart_timeout: The same for the launches after the first.
        stall_timeout: Seconds for which no worker may make progress.
        grace_period: Seconds that workers have, after a notice, to begin their checkpoint.
        preload: The modules that every worker will import.
        scoring_preload: The modules that Spark's tasks will import to score.
        workers_for: Given the slots and the fewest workers, says how many can be put to use.

    Raises:
        ValueError: If there are too few slots.
    """

    def __init__(
        self,
        backend: Any,
        spark: Any,
        *,
        env: Mapping[str, str],
        max_retries: int | None = _DEFAULT_RETRIES,
        retries_name: str = "max_retries",
        min_num_proc: int | None = None,
        start_timeout: float | None = None,
        restart_timeout: float | None = None,
        stall_timeout: float | None = None,
        grace_period: float = GRACE_SECONDS,
        preload: Sequence[str] = (),
        scoring_preload: Sequence[str] = (),
        workers_for: Callable[[int, int], int] = lambda slots, least: slots,
    ) -> None:
        self._given, self._spark, self._env = backend, spark, env
        self._max_retries, self._retries_name, self._min_num_proc = max_retries, retries_name, min_num_proc
        self._restart_timeout, self._workers_for = restart_timeout, workers_for
        self._options = replace(
            options_of(backend),
            env={},  # A built-in backend adds its own variables when it adopts the launch.
            stall_timeout=stall_timeout,
            grace_period=grace_period,
            preload=tuple(preload),
            scoring_preload=tuple(scoring_preload),
        )
        self._set_start_timeout(start_timeout)
        self.backend, self.workers = self._given, 0
        self.lost_seconds = 0.0  # The time of the launches before the one that finished.
        self._watch = _Watch()
        self._held_signals: list[signal.Signals] = []
        self._grown_from: int | None = None  # The size before, if the latest launch is a growth.
        self._take_slots()

    def run(self, attempt: Callable[[], T], *, name: str, resumes_from: str, advice: str = "") -> T:
        """Call ``attempt``, which calls ``launch`` once, until it returns.

        ``name`` begins the messages, ``resumes_from`` says what a restart goes on from, and ``advice`` how
        to go on once this has given up. Without it nothing outlasts the call, so no signal waits for a save.

        Raises:
            WorkerLostError: If a worker is lost, and no retry is left.
            KeyboardInterrupt: After Ctrl-C, once the workers have saved their state.
        """
        if self._min_num_proc is not None:
            self._take_slots()  # They may have been counted long ago.
        # Python runs no handler while a backend of the user's is in native code, and SIGTERM must still kill.
        numbers = (
            [signal.SIGINT, signal.SIGTERM] if isinstance(self._given, ProcessBackend) else [signal.SIGINT]
        )
        self._held_signals = numbers if advice else []
        retries = fruitless = 0
        most = _DEFAULT_RETRIES if self._max_retries is None else self._max_retries
        began, steady_seconds = time.perf_counter(), growth.STEADY_SECONDS
        while True:
            watch = self._watch = _Watch(self._cluster(), self._growth(steady_seconds), name)
            try:
                with contextlib.closing(watch):
                    result = attempt()
            except (Exception, Left) as error:
                failure: BaseException | None = error
            else:
                failure = None
            if watch.interrupts.held is not None:
                logger.warning("%s was interrupted.%s", name, advice)
                watch.interrupts.release()
            if failure is None:
                return result
            self._set_start_timeout(self._restart_timeout)
            grown_from, self._grown_from = self._grown_from, None
            if grown_from is not None and not watch.has_grown:
                is_brief = watch.seconds < _LASTING_SECONDS
                steady_seconds = min(2 * steady_seconds, growth.LONGEST_STEADY_SECONDS) * is_brief
                steady_seconds = steady_seconds or growth.STEADY_SECONDS
            fruitless = 0 if watch.has_saved else fruitless + bool(watch.notice)
            retries = 0 if watch.has_saved and self._max_retries is None else retries
            reason = str(failure).partition("\n\n")[0]
            if watch.is_cancelled:
                raise failure
            if watch.notice and fruitless <= _FREE_NOTICES:
                logger.warning("%s starts again from %s. %s", name, resumes_from, watch.notice)
                watch.wait_for_executors()
                self._take_slots()
            elif watch.has_grown:
                self._grown_from = self.workers
                self._take_slots(proven=watch.grown_size)
            elif grown_from is not None and not watch.has_stepped:
                logger.warning("%s could not start on %d workers. %s", name, self.workers, reason)
                self._take_slots(limit=grown_from)
            elif isinstance(failure, WorkerLostError):
                if retries == most:
                    limit = f"{self._retries_name}={self._max_retries}"
                    message = f"{failure}\n\nNo retry is left ({limit}).{advice}"
                    raise WorkerLostError(message, failure.rank, failure.traceback) from failure.__cause__
                retries += 1
                logger.warning(
                    "%s lost a worker, and starts again from %s (retry %d of %d). %s",
                    *(name, resumes_from, retries, most, reason),
                )
                self._take_slots()
            elif not (isinstance(failure, TimeoutError) and self._shrink()):
                raise failure
            self.lost_seconds = time.perf_counter() - began

    def launch(self, fn: Callable[[], T], channel: Channel, on_report: Listener | None = None) -> list[T]:
        """Call ``fn`` on every worker, and return the results by rank. ``channel`` must be a new one."""
        spec = self._options.spec(channel, self.workers, self._env)
        watch = self._watch
        with (
            bound(fit_session, self._spark),
            watch.interrupts.holding(self._held_signals, watch.ask_to_leave),
        ):
            return run_workers(self.backend, fn, spec, on_report, watch)

    def slots(self) -> int | None:
        """The task slots that Spark has now, if the workers run in them and they can be counted."""
        cluster = self._cluster()
        return None if cluster is None else cluster.present_slots()

    def _cluster(self) -> Cluster | None:
        return Cluster(self._spark) if self._options.runs_on_spark else None

    def _set_start_timeout(self, seconds: float | None) -> None:
        if seconds is not None:
            self._options = replace(self._options, start_timeout=seconds)
            if isinstance(self._given, ProcessBackend):
                self._given = with_options(self._given, start_timeout=seconds)

    def _growth(self, steady_seconds: float) -> growth.Growth | None:
        backend, least, workers = self._given, self._min_num_proc, self.workers
        if least is None or not isinstance(backend, ProcessBackend):
            return None
        spare: growth.SpareSlots
        if hasattr(backend, "available_slots"):
            spare = growth.DeclaredSlots(backend, workers)
        elif (cluster := self._cluster()) is not None:
            # This is imported late, so that a worker can import the backends without importing pyspark.
            from horovod_spark_ext.launch.spark.spare import SpareSparkSlots

            spare = SpareSparkSlots(cluster, workers, {**backend.launch_options.env, **self._env})
        else:
            return None

        def workers_for(slots: int) -> int:
            return self._workers_for(max(slots, workers), least)

        return growth.Growth(workers, backend.num_processes, workers_for, spare, steady_seconds)

    def _shrink(self) -> bool:
        """After a start has timed out, take fewer slots if the others are not to be had."""
        before, least = self.workers, self._min_num_proc
        if least is None:
            return False
        self._take_slots()  # Spark goes on counting a lost executor's slots until it notices the loss.
        if self.workers >= before > least and (cluster := self._cluster()) is not None:
            from horovod_spark_ext.launch.spark.stage import count_by_running

            # Another job may be holding some.
            if (free := count_by_running(cluster, least, before, _COUNT_SECONDS)) >= least:
                self._take_slots(limit=free)
        return self.workers < before

    def _take_slots(self, *, limit: int | None = None, proven: int | None = None) -> None:
        """Size the next launch: to ``proven`` workers, or by the slots that there are, up to ``limit``."""
        backend, least, before = self._given, self._min_num_proc, self.workers
        with bound(fit_session, self._spark):
            if isinstance(backend, ProcessBackend):
                follows_cluster = backend.launch_options.num_proc is None
                # A default size follows the cluster, and a retry's may change only if the user has said so.
                size = most = backend.num_processes()
                if least is None:
                    size = before or most
                elif least <= most or follows_cluster:
                    size = proven or available_size(backend, least, limit or max(least, most))
                size = self._workers_for(size, least or 1)
                if size != most or follows_cluster:
                    backend = with_options(backend, num_proc=size)
            if proven is not None:  # The launch checks them. If they have gone again, it falls back.
                backend = with_options(backend, slots_timeout=_GROWN_SLOTS_SECONDS)
            self.backend, self.workers = backend, proven or check_backend(backend)
        if least is not None and self.workers < least:
            raise ValueError(
                f"min_num_proc={least} is more than the {self.workers} workers that the fit may have. "
                "Lower it, or raise num_proc."
            )
        if before and self.workers != before:
            logger.warning("The fit goes on with %d workers in place of %d.", self.workers, before)


class _Watch:
    """Follows one launch from the driver, asks its workers to leave, and knows afterwards why they did."""

    def __init__(
        self, cluster: Cluster | None = None, growing: growth.Growth | None = None, name: str = ""
    ) -> None:
        self._cluster, self._growth, self._name = cluster, growing, name
        self._launch: Launch | None = None
        self._began = self._looked_at = time.monotonic()
        self._decommissioned = ""
        self.interrupts = Interrupts()

    def __call__(self, launch: Launch) -> None:
        self._launch, monitor = launch, launch.monitor
        if monitor.control.is_urgent or monitor.control.stops:
            return
        if self.interrupts.held is not None:
            logger.warning("%s stops after a checkpoint. Press Ctrl-C again to stop at once.", self._name)
            monitor.leave(is_urgent=True)
            return
        try:
            if self._find_decommissioned(launch):
                monitor.leave(is_urgent=True)
            elif self._growth and not monitor.is_leaving and self._growth.is_due(monitor.statuses.values()):
                monitor.leave(is_urgent=False)
        except Exception as error:  # The launch itself reports a session that has failed.
            logger.debug("Could not look at the cluster: %r", error)

    def close(self) -> None:
        if self._growth is not None:
            self._growth.close()

    def ask_to_leave(self) -> bool:
        """Whether there are workers to save first. A signal's handler calls this, so it takes no lock."""
        if self._launch is None or not self._launch.has_workers:
            return False
        self._launch.notice.must_leave = True
        return True

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def notice(self) -> str:
        """What announced a loss. It is empty if nothing did."""
        if self.interrupts.held is not None:
            return f"The driver got {self.interrupts.held.name}, and its handler has returned."
        return self._decommissioned or (self._launch.monitor.notice if self._launch else "")

    @property
    def is_cancelled(self) -> bool:
        return self._launch is not None and self._launch.is_cancelled

    @property
    def has_stepped(self) -> bool:
        return any(each.has_stepped for each in self._statuses)

    @property
    def has_saved(self) -> bool:
        return any(each.has_saved for each in self._statuses)

    @property
    def grown_size(self) -> int | None:
        return None if self._growth is None else self._growth.size

    @property
    def has_grown(self) -> bool:
        """Whether the workers have all left, as they were asked to for a larger launch."""
        return self.grown_size is not None and self._launch is not None and self._launch.has_left

    def wait_for_executors(self) -> None:
        """Wait until Spark has dropped those that are shutting down, so that no restart lands on them."""
        leaving = {each.executor for each in self._statuses if each.notice == EXECUTOR_ENDS}
        deadline = time.monotonic() + _LEAVING_SECONDS
        while self._cluster and self._cluster.active(leaving) and time.monotonic() < deadline:
            time.sleep(0.2)

    @property
    def _statuses(self) -> list[Status]:
        return [] if self._launch is None else list(self._launch.monitor.statuses.values())

    def _find_decommissioned(self, launch: Launch) -> bool:
        if (
            self._cluster is None
            or not launch.has_workers
            or time.monotonic() - self._looked_at < _LOOK_SECONDS
        ):
            return False
        self._looked_at, leaving = time.monotonic(), self._cluster.decommissioning()
        for rank, status in launch.monitor.statuses.items():
            if status.executor in leaving:
                self._decommissioned = (
                    f"Spark is decommissioning executor {status.executor} on {status.host}, which has worker "
                    f"rank {rank}."
                )
        return bool(self._decommissioned)
