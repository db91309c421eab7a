"""What the driver makes of a fit that has diverged."""

from __future__ import annotations

from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.staging.values import scan_non_finite
from horovod_spark_ext.training.divergence import DivergedError
from horovod_spark_ext.training.job import Job

# Parquet that we did not stage must be read to find a NaN, and the error should not wait for a large table.
_SCAN_BYTES = 2 << 30


def explained(error: DivergedError, job: Job, data: PreparedData, rate: float | None) -> DivergedError:
    """A worker's ``error``, with its likely cause and the remedy.

    Args:
        error: It says what was seen, and at which step.
        job: The fit as the workers were given it.
        data: The rows that it was fitted on.
        rate: The user's learning rate, if the driver knows it.
    """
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
