"""A fit's launches. Each is an attempt of its run, and goes on from the last checkpoint."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.launch.backend import warming_up
from horovod_spark_ext.launch.channel import FOLDER_PREFIX, Channel
from horovod_spark_ext.launch.failure import WorkerError, WorkerLostError
from horovod_spark_ext.launch.restarts import Restarts
from horovod_spark_ext.launch.spark.slots import fit_session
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

_FOLDER_STEM = "workers"


class Attempts(Restarts):
    """The launches of one fit. The other arguments are those of ``Restarts``.

    Args:
        params: The estimator's. They give the timeouts, the retries and the fewest workers.
        batching: Decides how many of the available workers the batch can be split over.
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
        self.batching = batching
        self.spent: list[Spent] = []  # By rank, in the launch that finished the fit.
        super().__init__(
            backend,
            spark,
            env=env,
            max_retries=params.getMaxRetries(),
            min_num_proc=params.getMinNumProc(),
            start_timeout=params.getStartTimeout(),
            stall_timeout=params.getStallTimeout(),
            grace_period=params.getGracePeriod(),
            preload=preload,
            scoring_preload=scoring_preload,
            workers_for=batching.workers_for,
        )

    def rebatch(self, batching: Batching) -> None:
        """Choose the workers anew for another ``batching``, before the first launch."""
        self.batching, self._workers_for, self.workers = batching, batching.workers_for, 0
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

        def attempt() -> Outcome:
            nonlocal run
            run = run.next_attempt()
            return self._launch(trainer, job_for(run, self.workers), on_report)

        is_saved = run.store.saving_runs()
        advice = f" To go on from the last checkpoint, fit again with run_id={run.run_id!r}."
        try:
            outcome = self.run(
                attempt,
                name=f"Run {run.run_id!r}",
                resumes_from="its last checkpoint" if is_saved else "the beginning",
                advice=advice * is_saved,
            )
        except WorkerError as error:
            if not isinstance(error, WorkerLostError):
                run.withdraw()
            raise
        run.finish()
        return outcome

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Import the workers' framework where they will run, while the block prepares their rows."""
        with contextlib.ExitStack() as stack:
            with bound(fit_session, self._spark):
                stack.enter_context(warming_up(self.backend, self.workers, self._env, self._options.preload))
            yield

    def _launch(self, trainer: Trainer, job: Job, on_report: Listener) -> Outcome:
        store, name = job.run.store, defaults.unique_name(_FOLDER_STEM)
        folder = job.run.path(name) if store.saving_runs() else urls.join(store.prefix_path, name)
        access.make_root(store, folder)
        channel = Channel(folder, store.storage_options)
        try:
            with model_files.sending(store, job.run.run_id):
                results = self.launch(partial(run_trainer, trainer, job), channel, on_report)
        finally:
            on_report(Report())  # An empty report takes the bar away.
            if not store.saving_runs():
                with contextlib.suppress(OSError):  # It must hide neither the model nor the fit's own error.
                    access.delete_own(store, folder, written.LAUNCH_FILE.fullmatch)
        self.spent = [spent for _, spent in results]
        outcome = results[0][0]
        assert outcome is not None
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
