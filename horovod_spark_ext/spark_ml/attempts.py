"""Launches a fit's workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from horovod_spark_ext.launch.dispatch import check_backend, run_workers
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.stores import urls
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.run import Run

Trainer = Callable[[Job], Outcome | None]


def train(
    backend: Any,
    trainer: Trainer,
    run: Run,
    job_for: Callable[[Run, int], Job],
    env: dict[str, str],
    spark: Any,
) -> Outcome:
    """``job_for`` describes the fit for an attempt and its number of workers."""
    run = run.next_attempt()
    outcome = _launch(backend, trainer, job_for(run, check_backend(backend, spark=spark)), env, spark)
    run.record(finished=True)
    return outcome


def _launch(backend: Any, trainer: Trainer, job: Job, env: dict[str, str], spark: Any) -> Outcome:
    store, name = job.run.store, defaults.unique_name("workers")
    mailbox = job.run.path(name) if store.saving_runs() else urls.join(store.prefix_path, name)
    try:
        results = run_workers(
            backend,
            trainer,
            (job,),
            mailbox_url=mailbox,
            storage_options=store.storage_options,
            env=env,
            spark=spark,
        )
    finally:
        if not store.saving_runs():
            store.delete(mailbox)
    outcome: Outcome = results[0]
    return outcome
