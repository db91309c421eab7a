"""Weights the pieces of a plain module's update, so that they add up to the gradient of one large batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from horovod_spark_ext.torch.inputs import Batch
from horovod_spark_ext.torch.objective import Objective
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.shares import Share, Shares, row_count
from horovod_spark_ext.training.torch_worker import Worker, to_device
from horovod_spark_ext.training.weighting import Weighting


class WeightedPiece(NamedTuple):
    batch: Batch
    rows: int
    weighting: Weighting


def shares_of(worker: Worker) -> Shares:
    """Make the ``Shares`` of a rank whose batches may be on its device."""
    pack, unpack = (partial(to_device, device=each) for each in (torch.device("cpu"), worker.device))
    return Shares(worker.job, worker.collectives, pack, unpack)


class PieceWeights:
    """Adds up what each loss averages over, before the first piece that needs the totals.

    Where an update has several steps, that takes a look at the labels of the later ones.
    """

    def __init__(self, worker: Worker, objective: Objective, shares: Shares) -> None:
        self._worker, self._objective, self._shares = worker, objective, shares
        self._weighting, job = Weighting(worker.job, worker.collectives), worker.job
        rows_vary = job.reader_options.global_batch_size is not None and job.step_rows_vary
        self._steps_differ = (objective.counts_labels or rows_vary) and not job.run.predates_global_batches
        self._totals: Any = None

    def pieces(self, share: Share, feed: Feed | None, place: int = 0, steps: int = 1) -> list[WeightedPiece]:
        """Weight the share of the step at ``place``, from 0, among an update's ``steps``.

        The loop divides each loss by ``steps``. Without the ``feed``, the steps have equal weights.
        """
        if feed is not None and steps > 1 and self._steps_differ:
            if not place:
                share = replace(share, batch=self._shares.kept(share.batch))
                self._totals = self._added_up(share, self._shares.upcoming(feed, steps - 1)) / steps
        elif share.is_plain:
            return [WeightedPiece(share.batch, share.rows, self._weighting)]
        else:
            self._totals = self._added_up(share, ())
        return [
            WeightedPiece(batch, rows, self._weighting.with_totals(self._totals, is_filler=not rows))
            for batch, rows in share.pieces()
        ]

    def _added_up(self, share: Share, later: Iterable[Any]) -> Any:
        objective, device = self._objective, self._worker.device
        own = torch.zeros(len(objective.losses) + 1, dtype=torch.float64, device=device)
        if share.rows:
            own += objective.counts(share.batch)
        for item in filter(row_count, later):
            own += objective.counts(objective.columns(item, device))
        return self._worker.collectives.allreduce(own)
