"""Weights each rank's loss by what it averaged over, so that all ranks together act as one process.

A rank's loss is a mean over its own *count* of something: rows, labels that are not ignored, class weights,
tokens. One process would divide by the total count. Gradients are averaged over ranks, so a rank multiplies
its loss by ``count * ranks / total`` before the backward pass. Only arithmetic operators are used here, so
the values may be torch's or TensorFlow's tensors, and stay on their device or in their graph.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import Self

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.training.job import Job

# Added to a total, it turns 0 / 0 into 0, and is lost in the rounding of any real count.
_TINY = 1e-30


@dataclass(frozen=True)
class Weighting:
    """The factors for one rank's losses in a training step.

    Attributes:
        rows_may_differ: Whether ranks can have unequal rows in a step. It is the same on every rank. If it is
            false, a mean over rows has the factor 1, and needs no message.
        averages_sums: Whether a summed loss is averaged over a step's batches, as in runs that began so.
        sum_divisor: What the sum over all ranks is divided by. In such runs that is the number of batches.
            In others it undoes the scaling of the rate, since a sum grows with the batch by itself. The
            driver has scaled the rate only if it could not see the sum, or if another loss is a mean.
    """

    collectives: Collectives
    rows_may_differ: bool
    averages_sums: bool = False
    sum_divisor: int = 1

    @classmethod
    def of(cls, job: Job, collectives: Collectives) -> Self:
        # Our readers fill every batch of an endless stream, also after a transformation that drops rows.
        is_uneven = job.reading.passes is not None or job.has_custom_batches
        divisor = job.batches_per_step if job.averages_sums else job.lr_scale
        return cls(collectives, collectives.size > 1 and is_uneven, job.averages_sums, divisor)

    @property
    def sum_factor(self) -> float:
        """The factor of a loss that is a sum. It needs no message."""
        return self.collectives.size / self.sum_divisor

    def factors(self, counts: Any) -> Any:
        """The factor for each of this rank's ``counts``, a floating tensor. Every rank must call it.

        A count of 0 has the factor 0. The mean over nothing that it multiplies must be 0, and not NaN.
        """
        # The copy is needed because an engine may add into the tensor that it is given.
        totals = self.collectives.allreduce(counts * 1)
        return counts * self.collectives.size / (totals + _TINY)


class Term(NamedTuple):
    """One part of a batch's loss, with its loss weight applied: a mean over ``count``, or a sum if None."""

    value: Any
    count: Any | None  # type: ignore[assignment]  # It hides tuple.count, which nothing calls.


class WholeLoss:
    """Adds up the batches of all ranks to the loss that one call on all their rows would give.

    A mean is that over the whole count. A sum is that over all the rows, so it too depends on neither the
    batch size nor the number of ranks. Values should be float64, since many are added.
    """

    def __init__(self) -> None:
        self._terms: list[tuple[Any, Any | None]] = []

    def add(self, terms: Sequence[Term]) -> None:
        """Count one batch. Leave out a batch that only keeps this rank in step."""
        self._terms += [(0, None)] * (len(terms) - len(self._terms))
        for index, (value, count) in enumerate(terms):
            total, counted = self._terms[index]
            if count is None:
                self._terms[index] = total + value, None
            else:
                self._terms[index] = total + value * count, count if counted is None else counted + count

    def state_dict(self) -> dict[str, Any]:
        return {"terms": list(self._terms)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._terms = list(state["terms"])

    def finish(self, collectives: Collectives) -> float:
        """The loss, the same on every rank, or NaN if nothing was counted. Counting then starts afresh."""
        own = [(float(total), None if count is None else float(count)) for total, count in self._terms]
        self._terms = []
        ranks = [terms for terms in collectives.allgather_object(own) if terms]
        values = []
        for shares in itertools.zip_longest(*ranks, fillvalue=(0.0, None)):
            total = sum(value for value, _ in shares)
            counts = [count for _, count in shares if count is not None]
            if not counts:
                values.append(total)
            elif sum(counts):  # As in a step, a term whose labels are all ignored adds nothing.
                values.append(total / sum(counts))
        return sum(values) if values else math.nan


class WeightRange(NamedTuple):
    """The least and the greatest sample weight that a rank has trained on."""

    least: float
    greatest: float


def check_sample_weights(column: str, ranges: Sequence[WeightRange], *, has_seen_all: bool) -> None:
    """Refuse weights that a transformation or a loader made, which no check of the stored column can see.

    Args:
        column: The name of the weight column.
        ranges: One from each rank.
        has_seen_all: Whether the ranges cover a pass over the rows, or the whole fit. Until then, weights of
            0 may be just a part of the data.
    """
    if (least := min((each.least for each in ranges), default=0)) < 0:
        raise ValueError(
            f"sample_weight_col {column!r} reached the loss with the negative weight {least:g}, on which "
            "training makes the loss worse. Give weights of 0 or more, also in a transformation or a loader."
        )
    if has_seen_all and ranges and all(each.greatest == 0 for each in ranges):
        raise ValueError(
            f"sample_weight_col {column!r} was 0 in every row that reached the loss, which makes the loss 0. "
            "Give some rows a positive weight, also in a transformation or a loader."
        )
