"""Chooses how a fit batches its rows. A worker count that the user did not set must not change the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.spark_ml.batching import (
    MIN_SHARE,
    Batching,
    GlobalBatches,
    WholeBatches,
    WorkerBatches,
)
from horovod_spark_ext.spark_ml.params import EstimatorParams
from horovod_spark_ext.spark_ml.planning import random_state_kept
from horovod_spark_ext.spark_ml.sources import rows_made_per_row
from horovod_spark_ext.training.job import Job

# With this part of the rows dropped at random, one share of 16 rows in four billion is empty.
_MOST_DROPPED = 0.25


@dataclass(frozen=True)
class BatchChoice:
    """What the choice depends on: an estimator's parameters, and what only its framework can tell.

    Attributes:
        has_chosen_workers: Whether the user has set ``num_proc`` or a backend.
        has_other_reader: Whether Petastorm or a data module reads the rows, in an order of its own.
        has_unscaled_rate: Whether the rate is given in a way that is never scaled.
        is_sharded: Whether the workers share the network, so that even one row is worth a worker.
        sums_loss, finds_own_step: The estimator's methods. They may copy a network, so they are called late.
    """

    params: EstimatorParams
    batch_size: int
    val_batch_size: int
    _: KW_ONLY
    has_chosen_workers: bool
    has_other_reader: bool
    has_unscaled_rate: bool
    is_sharded: bool
    sums_loss: Callable[[], bool]
    finds_own_step: Callable[[], bool]

    def before_staging(self, run: Run) -> Batching:
        """Choose by the parameters, and by the order in which an interrupted run has read its rows."""
        if self.params.getGlobalBatchSize() is not None:
            if run.has_global_order is False:
                raise ValueError(
                    f"Run {run.run_id!r} was interrupted, and each of its workers read in an order of its "
                    "own, so global_batch_size would skip the rest of the pass. Leave it out to finish the "
                    "fit, or choose another run_id."
                )
            return self._global_batches()
        if self.has_chosen_workers or self.params.getScaleLr():
            return self._worker_batches(run)
        is_global = not run.predates_global_batches if run.has_global_order is None else run.has_global_order
        return self._global_batches() if is_global and not self.has_other_reader else self._whole_batches(run)

    def after_staging(self, job: Job, batching: Batching) -> WholeBatches | None:
        """Return what replaces a global batch that the user did not ask for, if the rows show it would harm.

        Its steps are not filled up again, and a share of one can be empty. The answer must not depend on the
        number of workers.
        """
        is_default = isinstance(batching, GlobalBatches) and self.params.getGlobalBatchSize() is None
        if not is_default or job.run.has_global_order:
            return None
        options, rows = job.reader_options, job.reader_options.step_rows
        is_at_random = (
            options.shuffle and not options.group_by_length and min(rows, self._min_share) >= MIN_SHARE
        )
        with random_state_kept():
            made = rows_made_per_row(options.train, options.transformation)
        last_rows = options.train.num_rows * (options.passes or 0) % rows
        has_own_loop = self.params.hasParam("train_fn") and self.params.getOrDefault("train_fn") is not None
        if not 1 - _MOST_DROPPED * is_at_random <= made <= 1 + _MOST_DROPPED:
            reason = f"The transformation {'drops' if made < 1 else 'adds'} rows"
        elif (has_own_loop or job.has_custom_batches) and 0 < last_rows < rows // self._min_share:
            reason = "The last step could leave a worker without rows"
        else:
            return None
        return replace(self._whole_batches(job.run), reason=reason)

    @property
    def _min_share(self) -> int:
        return 1 if self.is_sharded else MIN_SHARE

    def _worker_batches(self, run: Run) -> WorkerBatches:
        is_summed = self.sums_loss() and run.version_2_workers is None
        with random_state_kept():
            keeps_rate = is_summed or (self.params.getOrDefault("scale_lr") is None and self.finds_own_step())
        scales_lr = self.params.getScaleLr() and not keeps_rate
        is_global = bool(run.has_global_order) and not self.has_other_reader
        return WorkerBatches(self.batch_size, self.val_batch_size, scales_lr, is_global)

    def _global_batches(self) -> GlobalBatches:
        params, least = self.params, None if self.has_chosen_workers else self._min_share
        if (rows := params.getGlobalBatchSize()) is None:
            return GlobalBatches(self.batch_size, self.val_batch_size, min_share=least)
        most = self.batch_size if params.isSet("batch_size") else None
        # A fixed number of validation steps must have the same rows on any number of workers.
        is_fixed = params.getValidationStepsPerEpoch() is not None
        val_rows = params.getValBatchSize() or (min(rows, most or rows) if is_fixed else rows)
        val_most = None if params.getValBatchSize() else most
        return GlobalBatches(rows, val_rows, most, val_most, least, "global_batch_size")

    def _whole_batches(self, run: Run) -> WholeBatches:
        params, splits_validation = self.params, self.params.getValidationStepsPerEpoch() is not None
        whole = WholeBatches(self.batch_size, self.val_batch_size, splits_validation)
        if (workers := run.version_2_workers) is not None:
            # A run of format version 1 or 2 took a batch for each slot and scaled its rate by their number.
            # It keeps that whole batch and that rate, however many workers resume it.
            return replace(
                whole,
                batch_size=self.batch_size * workers,
                val_batch_size=self.val_batch_size * workers,
                lr_factor=1 if params.isSet("scale_lr") or self.has_unscaled_rate else workers,
                min_share=self.batch_size,
            )
        if not self.is_sharded:
            return whole
        # Only our own endless stream can deal out a batch that the workers do not divide.
        others = (params.getDataModule(), params.getDataLoaderClass(), params.getLoaderNumEpochs())
        is_ours = all(each is None for each in others) and not self.has_other_reader
        return replace(whole, min_share=1, may_be_uneven=is_ours and not splits_validation)
