"""Takes the workers' reports to the screen and to the trackers."""

# MERGED The account of a fit's time that its model carries.

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.launch.backend import ProcessBackend
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.reports import Listener, Report
from horovod_spark_ext.runtime.timing import Spent
from horovod_spark_ext.screen import Screen
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.stores.redaction import Redactor
from horovod_spark_ext.stores.store import Store
from horovod_spark_ext.tracking.tracker import Tracker, tracking

logger = logging.getLogger(__name__)


@contextmanager
def following(
    run: Run, backend: Any, verbose: int, trackers: Sequence[Tracker] = (), opening: str | None = None
) -> Iterator[Listener]:
    store: Store = run.store
    console = backend._console if isinstance(backend, ProcessBackend) else Console()
    screen = Screen(logger, verbose, console.stdout, console.timestamps)
    if opening is not None:
        screen.say(opening)
    if store.saving_runs():
        until = " until this process ends" if defaults.is_temporary(store) else ""
        screen.say(f"Run {run.run_id!r} is kept at {urls.redact(store.get_run_path(run.run_id))}{until}")
    seen: set[float] = set()
    with ExitStack() as stack:
        redact = Redactor(store.prefix_path, store.storage_options or {})
        recorders = [stack.enter_context(tracking(each, redact)) for each in trackers]
        stack.callback(screen.clear)

        def listen(report: Report) -> None:
            if report.steps:
                screen.update(report.title, report.details, report.step, report.steps)
            else:
                screen.clear()
            if report.line:
                screen.say(report.line)
            # A retry trains its last epoch again.
            if epochs := [each for each in report.epochs if each["epoch"] not in seen]:
                seen.update(each["epoch"] for each in epochs)
                for record in recorders:
                    record(epochs)

        yield listen


_STARVED_SHARE = 0.2
_STARVED_SECONDS = 2.0  # Less is not worth anyone's attention.


def account(total: float, staging: float, lost: float, ranks: Sequence[Spent]) -> dict[str, float]:
    """Seconds that add up to ``total``. All ranks wait for the slowest, so its wait for data counts."""
    training, checkpoints = ranks[0].training, ranks[0].checkpoints
    rank = max(range(len(ranks)), key=lambda rank: ranks[rank].data)
    data = min(ranks[rank].data, training - checkpoints)
    if data > max(_STARVED_SHARE * training, _STARVED_SECONDS):
        logger.warning(
            "Worker rank %d waited for data for %.0f%% of the training time (%.1f s of %.1f s). If its rows "
            "fit in memory, pass inmemory_cache_all=True. If the store is slow or has images, raise "
            "train_reader_num_workers. A slow transformation_fn gains from batch_transformation_fn or "
            "reader_pool_type='process'.",
            rank,
            100 * data / training,
            data,
            training,
        )
    return {
        "staging": staging,
        "start": total - staging - lost - training,
        "data": data,
        "compute": training - data - checkpoints,
        "checkpoints": checkpoints,
        "lost": lost,
    }
