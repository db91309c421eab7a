"""Keeps an unfinished run's dataset in the cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from horovod_spark_ext.staging import catalog
from horovod_spark_ext.training.run import Run


@contextmanager
def keeping_dataset(run: Run, *, is_named: bool) -> Iterator[None]:
    """The mark stays if the block fails with a checkpoint to go on from, or the driver is killed.

    Only a run that the user named gets one. Others are rarely taken up again, and would fill the store.
    """
    if run.dataset is None or not is_named or not run.store.saving_runs():
        yield
        return
    catalog.keep(run.store, run.dataset["name"], run.run_id)
    has_finished = False
    try:
        yield
        has_finished = True
    finally:
        with suppress(OSError):  # It must hide neither the model nor the fit's own error.
            if has_finished or not run.has_progress():
                catalog.let_go(run.store, run.run_id)
