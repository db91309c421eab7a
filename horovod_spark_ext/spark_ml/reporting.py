"""What the driver tells the user of a fit: its progress, where its time went, and why it diverged."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from data_loaders.storage import urls
from data_loaders.user_warnings import warn
from horovod_spark_ext.launch.spec import options_of
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.progress import Listener, Report
from horovod_spark_ext.runtime.timing import Spent
from horovod_spark_ext.screen import Screen, duration
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.staging.values import scan_non_finite
from horovod_spark_ext.stores.redaction import Redactor
from horovod_spark_ext.tracking import Tracker, tracking
from horovod_spark_ext.training.early_stopping import EarlyStopping
from horovod_spark_ext.training.fit_state import DivergedError
from horovod_spark_ext.training.job import Job, Outcome

logger = logging.getLogger(__name__)

# A wait for data gets a warning once it is above both this share of the training time and these seconds.
_STARVED_SHARE = 0.2
_STARVED_SECONDS = 2.0
# Parquet that we did not stage must be read to find a NaN, and the error should not wait for a large table.
_SCAN_BYTES = 2 << 30


@contextmanager
def reporting(
    run: Run, backend: Any, verbose: int, trackers: Sequence[Tracker] = (), opening: str | None = None
) -> Iterator[Listener]:
    """Yield the listener that takes the workers' reports to the screen and to the trackers."""
    store = run.store
    console = options_of(backend).console
    screen = Screen(logger, verbose, console.stdout, console.timestamps)
    if opening is not None:
        screen.say(opening)
    if store.saving_runs():
        until = " until this process ends" if defaults.is_temporary(store) else ""
        screen.detail(f"Run {run.run_id!r} is kept at {urls.redact(store.get_run_path(run.run_id))}{until}")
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
                (screen.detail if report.is_detail else screen.say)(report.line)
            # A retry may report an epoch again, and the trackers must get each one once.
            if epochs := [each for each in report.epochs if each["epoch"] not in seen]:
                seen.update(each["epoch"] for each in epochs)
                for record in recorders:
                    record(epochs)

        yield listen


def summary(outcome: Outcome, rule: EarlyStopping | None, run: Run, seconds: float) -> Report:
    """The line that ends a fit: how long it trained, which weights the model has, and where the run is."""
    count = len(outcome.epoch_metrics)
    line = f"Trained {count} epoch{'s' * (count != 1)} in {duration(seconds)}"
    last = outcome.epoch_metrics[-1] if count else {}
    if (best := outcome.best) is not None:
        line += f". The model has the weights of epoch {best.epoch + 1}, with {best.monitor} {best.value:.4g}"
    elif name := next((name for name in ("val_loss", "loss") if name in last), None):
        line += f", to {name} {last[name]:.4g}"
    if best is None and rule is not None:
        warn(f"No epoch had a number for {rule.monitor!r}, so the model has the last epoch's weights.")
    # Only this folder is neither the user's choice nor gone when the program ends.
    if defaults.is_lasting(run.store):
        return Report(f"{line}. The run is kept at {urls.redact(run.store.get_run_path(run.run_id))}")
    is_kept = run.store.saving_runs() and not defaults.is_temporary(run.store)
    return Report(f"{line}. The run is {run.run_id!r}." if is_kept else f"{line}.")


def split_timings(total: float, staging: float, lost: float, ranks: Sequence[Spent]) -> dict[str, float]:
    """Split a fit's ``total`` seconds into the model's ``timings``, and warn if reading held it up.

    All ranks wait for the slowest, so the longest wait for data counts. ``start`` is whatever remains.
    """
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


def explain_divergence(
    error: DivergedError, job: Job, data: PreparedData, rate: float | None
) -> DivergedError:
    """A worker's ``error``, with its likely cause and the remedy. ``rate`` is the user's, if it is known."""
    if columns := scan_non_finite(data, _SCAN_BYTES):
        names = ", ".join(map(repr, columns))
        cause = f"NaN or infinite values in column {names}. Drop those rows or fill the cells"
    elif job.lr_scale > 1:
        scaled = "" if rate is None else f" from {rate:g} to {rate * job.lr_scale:g}"
        cause = (
            f"the learning rate, which was scaled{scaled} for {job.lr_scale} workers. Lower it, or pass "
            "scale_lr=False"
        )
    else:
        given = "" if rate is None else f" ({rate:g})"
        cause = (
            f"too high a learning rate{given} for the size of the features and labels. Lower it, or "
            "standardise them"
        )
    message = f"The fit diverged. {error} The likely cause is {cause}."
    if job.run.store.saving_runs() and job.run.has_progress():
        message += f" Run {job.run.run_id!r} keeps its last good checkpoint."
    if job.run.is_interrupted and not columns:
        message += (
            " This fit went on from a checkpoint, whose loss may have been far too high already. If you have "
            "lowered the rate, give it more epochs, or start afresh with another run_id."
        )
    return DivergedError(message)
