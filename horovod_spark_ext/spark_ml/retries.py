"""Launches a fit's workers, and launches them again from the last checkpoint when one is lost."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.launch.backend import (
    ProcessBackend,
    available_size,
    check_backend,
    warming_up,
    with_options,
)
from horovod_spark_ext.launch.channel import FOLDER_PREFIX, Channel
from horovod_spark_ext.launch.driver import run_workers
from horovod_spark_ext.launch.failure import WorkerError, WorkerLostError
from horovod_spark_ext.launch.spark.slots import Cluster, fit_session
from horovod_spark_ext.launch.spec import options_of
from horovod_spark_ext.runs import model_files
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.progress import Listener, Report
from horovod_spark_ext.runtime.timing import Spent
from horovod_spark_ext.runtime.worker_context import bound
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.spark_ml.batching import Batching
from horovod_spark_ext.spark_ml.params import EstimatorParams
from horovod_spark_ext.stores import access, written
from horovod_spark_ext.training.job import Job, Outcome, Trainer, run_trainer

logger = logging.getLogger(__name__)

_FOLDER_STEM = "workers"


class Attempts:
    """The launches of one fit. ``backend`` and ``workers`` are those of the latest, or of the first to come.

    Args:
        backend: The estimator's backend. A built-in one is copied when its size has to change.
        spark: The session for a ``SparkBackend``, or None for the active one.
        params: The estimator's. They give the timeouts, the retries and the fewest workers.
        batching: Decides how many of the available workers the batch can be split over.
        env: The variables to set on every worker.
        preload: The modules that every worker will import.
        scoring_preload: The modules that Spark's tasks will import to score.

    Raises:
        ValueError: If there are too few slots.
    """

    def __init__(
        self,
        backend: Any,
        spark: Any,
        params: EstimatorParams,
        batching: Batching,
        env: dict[str, str],
        preload: Sequence[str] = (),
        scoring_preload: Sequence[str] = (),
    ) -> None:
        start_timeout = params.getStartTimeout()
        if isinstance(backend, ProcessBackend) and start_timeout is not None:
            backend = with_options(backend, start_timeout=start_timeout)
        self._given, self._spark, self._env = backend, spark, env
        self._max_retries, self._min_num_proc = params.getMaxRetries(), params.getMinNumProc()
        self.batching, own = batching, options_of(backend)
        self._options = replace(
            own,
            env={},  # A built-in backend adds its own variables when it adopts the launch.
            start_timeout=start_timeout or own.start_timeout,
            stall_timeout=params.getStallTimeout(),
            preload=tuple(preload),
            scoring_preload=tuple(scoring_preload),
        )
        self.backend, self.workers = backend, 0
        self.spent: list[Spent] = []  # By rank, in the launch that finished the fit.
        self.lost_seconds = 0.0  # The time of the launches before it.
        self._take_slots()

    def train(
        self,
        trainer: Trainer,
        run: Run,
        job_for: Callable[[Run, int], Job],
        on_report: Listener = lambda report: None,
    ) -> Outcome:
        """Run ``trainer`` on every worker until one attempt finishes, and return rank 0's outcome.

        ``job_for`` describes the fit for an attempt and its number of workers.
        """
        if run.attempt >= run.first_attempt:
            _clear_channels(run)
        if self._min_num_proc is not None:
            self._take_slots()  # Staging may have taken long.
        retries, most = 0, self._max_retries
        began = time.perf_counter()
        while True:
            run = run.next_attempt()
            try:
                outcome = self._launch(trainer, job_for(run, self.workers), on_report)
                break
            except WorkerLostError as loss:
                if retries == most:
                    raise _given_up(loss, run, most) from loss.__cause__
                retries += 1
                logger.warning(
                    "Run %r lost a worker, and starts again from %s (retry %d of %d). %s",
                    run.run_id,
                    "its last checkpoint" if run.store.saving_runs() else "the beginning",
                    retries,
                    most,
                    str(loss).partition("\n\n")[0],
                )
                self._take_slots()
            except WorkerError:
                run.withdraw()
                raise
            except TimeoutError:
                # Spark goes on counting a lost executor's slots until it notices the loss.
                before = self.workers
                if self._min_num_proc is not None:
                    self._take_slots()
                if self.workers >= before:
                    raise
            self.lost_seconds = time.perf_counter() - began
        run.finish()
        return outcome

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Import the workers' framework where they will run, while the block prepares their rows."""
        with contextlib.ExitStack() as stack:
            with bound(fit_session, self._spark):
                stack.enter_context(warming_up(self.backend, self.workers, self._env, self._options.preload))
            yield

    def slots(self) -> int | None:
        """The task slots that Spark has now, if the workers run in them and they can be counted."""
        return Cluster(self._spark).present_slots() if options_of(self.backend).runs_on_spark else None

    def _take_slots(self) -> None:
        backend, least, before = self._given, self._min_num_proc, self.workers
        with bound(fit_session, self._spark):
            if isinstance(backend, ProcessBackend):
                follows_cluster = backend.launch_options.num_proc is None
                # A default size follows the cluster, and a retry's may change only if the user has said so.
                size = most = backend.num_processes()
                if least is None:
                    size = before or most
                elif least <= most or follows_cluster:
                    size = available_size(backend, least, max(least, most))
                size = self.batching.workers_for(size, least or 1)
                if size != most or follows_cluster:
                    backend = with_options(backend, num_proc=size)
            self.backend, self.workers = backend, check_backend(backend)
        if least is not None and self.workers < least:
            raise ValueError(
                f"min_num_proc={least} is more than the {self.workers} workers that the fit may have. "
                "Lower it, or raise num_proc."
            )
        if before and self.workers != before:
            logger.warning("The fit goes on with %d workers in place of %d.", self.workers, before)

    def _launch(self, trainer: Trainer, job: Job, on_report: Listener) -> Outcome:
        store, name = job.run.store, defaults.unique_name(_FOLDER_STEM)
        folder = job.run.path(name) if store.saving_runs() else urls.join(store.prefix_path, name)
        access.make_root(store, folder)
        spec = self._options.spec(Channel(folder, store.storage_options), self.workers, self._env)
        try:
            with bound(fit_session, self._spark), model_files.sending(store, job.run.run_id):
                results = run_workers(self.backend, partial(run_trainer, trainer, job), spec, on_report)
        finally:
            on_report(Report())  # An empty report takes the bar away.
            if not store.saving_runs():
                with contextlib.suppress(OSError):  # It must hide neither the model nor the fit's own error.
                    access.delete_own(store, folder, written.LAUNCH_FILE.fullmatch)
        self.spent = [spent for _, spent in results]
        outcome: Outcome = results[0][0]
        on_report(Report(epochs=outcome.epoch_metrics))  # In case a report was garbled.
        return outcome


def _clear_channels(run: Run) -> None:
    """Remove the messages that a killed driver left. That also stops any of its workers that still run."""

    def is_message(name: str) -> bool:
        return name.startswith(FOLDER_PREFIX) and bool(written.LAUNCH_FILE.fullmatch(name))

    folder = run.store.get_run_path(run.run_id)
    with contextlib.suppress(OSError):  # Those workers can write no checkpoint in any case.
        for name in access.children(run.store, folder):
            if re.fullmatch(rf"{_FOLDER_STEM}_\d+_[0-9a-f]{{8}}", name):
                access.delete_own(run.store, urls.join(folder, name), is_message)


def _given_up(loss: WorkerLostError, run: Run, max_retries: int) -> WorkerLostError:
    advice = f" To go on from the last checkpoint, fit again with run_id={run.run_id!r}."
    message = f"{loss}\n\nNo retry is left (max_retries={max_retries})." + advice * run.store.saving_runs()
    return WorkerLostError(message, loss.rank, loss.traceback)
