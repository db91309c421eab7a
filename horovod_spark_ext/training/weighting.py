"""Makes the losses and metrics of all ranks equal those that one process would compute on the same rows.

A rank's loss is a mean over its own *count* of something: rows, labels that are not ignored, class weights,
tokens. One process would divide by the total count. Gradients are averaged over ranks, so a rank multiplies
its loss by ``count * ranks / total`` before the backward pass. Losses meet only arithmetic operators here, so
they may be torch's or TensorFlow's tensors, and stay on their device or in their graph.

Few metric functions are a mean over batches, so they are applied to the whole validation set at once.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.training.job import Job

# Added to a total, it turns 0 / 0 into 0, and is lost in the rounding of any real count.
_TINY = 1e-30
# The limit on all ranks' outputs and labels together. Each rank holds a few copies while they are gathered.
MEMORY_LIMIT = 256 << 20

Arrays = Sequence[NDArray[Any]]
_Batch = tuple[Arrays, int]


class Weighting:
    """The factors for one rank's losses in a training step.

    Attributes:
        rows_may_differ: Whether ranks can have unequal rows in a step. It is the same on every rank. If it is
            false, a mean over rows has the factor 1, and needs no message.
        averages_sums: Whether a summed loss is averaged over a step's batches, as in runs that began so.
        sum_factor: The factor of a loss that is a sum. It needs no message.
    """

    def __init__(self, job: Job, collectives: Collectives) -> None:
        self.collectives = collectives
        # Our readers fill every batch of an endless stream, also after a transformation that drops rows.
        options = job.reader_options
        is_uneven = options.passes is not None or options.uneven_rows is not None or job.has_custom_batches
        if options.global_batch_size is not None:  # There a dropped row leaves a gap.
            is_uneven = job.step_rows_vary or options.global_batch_size % collectives.size > 0
        self.rows_may_differ = collectives.size > 1 and is_uneven
        self.averages_sums = job.averages_sums
        # A sum that is not averaged grows with the batch by itself, so its divisor undoes the scaling of the
        # rate. The driver has scaled the rate only if it could not see the sum, or if another loss is a mean.
        self.sum_factor = collectives.size / (job.batches_per_step if job.averages_sums else job.lr_scale)
        self._scales: Any = None

    def with_totals(self, totals: Any, *, is_filler: bool) -> Weighting:
        """Return the weighting of one piece of a step whose ``totals`` are known. It sends no message."""
        piece, weight = copy.copy(self), 0 if is_filler else 1
        piece.rows_may_differ, piece.sum_factor = True, self.sum_factor * weight
        piece._scales = weight * self.collectives.size / (totals + _TINY)  # noqa: SLF001
        return piece

    def factors(self, counts: Any) -> Any:
        """The factor for each of this rank's ``counts``, a floating tensor. Every rank must call it.

        A count of 0 has the factor 0. The mean over nothing that it multiplies must be 0, and not NaN.
        """
        if self._scales is not None:
            return counts * self._scales
        # The copy is needed because an engine may add into the tensor that it is given.
        totals = self.collectives.allreduce(counts * 1)
        return counts * self.collectives.size / (totals + _TINY)


def check_sample_weights(column: str, extremes: Sequence[float], *, has_seen_all: bool) -> None:
    """Refuse weights that a transformation or a loader made, which no check of the stored column can see.

    Args:
        column: The name of the weight column.
        extremes: The least and the greatest weight of each rank that has seen any.
        has_seen_all: Whether the ranks have seen a pass over the rows, or the whole fit. Until then, weights
            of 0 may be just a part of the data.

    Raises:
        ValueError: If a weight is negative, or if all are 0.
    """
    if (least := min(extremes, default=0)) < 0:
        raise ValueError(
            f"sample_weight_col {column!r} reached the loss with the negative weight {least:g}, on which "
            "training makes the loss worse. Give weights of 0 or more, also in a transformation or a loader."
        )
    if has_seen_all and extremes and not any(extremes):
        raise ValueError(
            f"sample_weight_col {column!r} was 0 in every row that reached the loss, which makes the loss 0. "
            "Give some rows a positive weight, also in a transformation or a loader."
        )


class Term(NamedTuple):
    """One part of a batch's loss, with its loss weight applied: a mean over ``count``, or a sum if None."""

    value: Any
    count: Any | None  # type: ignore[assignment]  # It hides tuple.count, which nothing calls.


class WholeSetLoss:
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

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Count what another rank's ``state_dict`` has too."""
        self.add(
            [
                Term(total / (count + _TINY) if count is not None else total, count)
                for total, count in state["terms"]
            ]
        )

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


class WholeSetMetrics:
    """Keeps a rank's validation outputs and labels, and calls each function once on those of all ranks.

    Rows that pass ``MEMORY_LIMIT``, or whose shape differs between batches, cannot be joined. A function
    that proves to be a mean over rows, such as accuracy, is then averaged by batches. Any other is refused.

    Args:
        functions: By the name that an error shows. Each takes the arrays of ``add``, and gives one number.
        workers: The number of ranks, which share the limit.
        remedy: The framework's stateful kind of metric, which an error suggests.
    """

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], workers: int, remedy: str = "a torchmetrics object"
    ) -> None:
        self._functions, self._limit, self._remedy = functions, MEMORY_LIMIT // workers, remedy
        self._reset()

    def _reset(self) -> None:
        self._batches: list[_Batch] = []
        self._sums: defaultdict[str, float] | None = None  # In place of the batches, past the limit.
        self._bytes = self._rows = 0

    def add(self, arrays: Arrays, rows: int) -> None:
        """Count one batch. Leave out a batch that only keeps this rank in step."""
        if not self._functions:
            return
        # A copy, because a loader or a network may fill the same memory again.
        batch = [np.array(each, ndmin=1) for each in arrays], rows
        if rows == 1 and self._batches:
            # A network that squeezes its output loses the batch axis of a single row.
            pairs = zip(batch[0], self._batches[0][0], strict=True)
            batch = [each[None] if each.shape == first.shape[1:] else each for each, first in pairs], rows
        self._rows += rows
        if self._sums is not None:
            self._add_to(self._sums, [batch])
            return
        self._batches.append(batch)
        self._bytes += sum(each.nbytes for each in batch[0])
        if self._bytes > self._limit:
            self._check_means(f"its outputs and labels take more than {MEMORY_LIMIT / 2**20:g} MiB")
            self._sums, self._batches = self._add_to(defaultdict(float), self._batches), []

    def finish(self, collectives: Collectives) -> dict[str, float]:
        """The values, the same on every rank, all of which must call this. Counting then starts afresh."""
        if not self._functions:
            return {}
        own = self._sums is not None, {_shape(batch) for batch in self._batches}, self._rows
        are_over, shapes, counts = zip(*collectives.allgather_object(own), strict=True)
        if not sum(counts):
            values = dict.fromkeys(self._functions, math.nan)
        elif any(are_over) or len(set().union(*shapes)) > 1:
            if not any(are_over):
                self._check_means("the shape of its outputs or labels differs between batches")
            sums = self._add_to(self._sums or defaultdict(float), self._batches)
            shares = collectives.allgather_object(sums)
            values = {name: sum(each[name] for each in shares) / sum(counts) for name in self._functions}
        else:
            joined = [_joined(arrays for arrays, _ in self._batches)] if self._batches else []
            self._batches = []
            whole = _joined(arrays for share in collectives.allgather_object(joined) for arrays in share)
            # Callbacks decide by these values, so ranks must agree even on a function that is random.
            values = collectives.broadcast_object(self._values(whole))
        self._reset()
        return values

    def _values(self, arrays: Arrays) -> dict[str, float]:
        return {name: float(function(*arrays)) for name, function in self._functions.items()}

    def _add_to(self, sums: defaultdict[str, float], batches: Sequence[_Batch]) -> defaultdict[str, float]:
        for arrays, rows in batches:
            for name, value in self._values(arrays).items():
                sums[name] += value * rows
        return sums

    def _check_means(self, obstacle: str) -> None:
        """Refuse a function whose value on the batches of one shape is not the mean of those on parts."""
        by_shape = defaultdict(list)
        for batch in self._batches:
            by_shape[_shape(batch)].append(batch)
        for batches in by_shape.values():
            parts = batches if len(batches) > 1 else _halves(batches[0])
            sums, rows = self._add_to(defaultdict(float), parts), sum(count for _, count in parts)
            for name, whole in self._values(_joined(arrays for arrays, _ in batches)).items():
                if not np.isclose(sums[name] / rows, whole, rtol=1e-5, atol=1e-8, equal_nan=True):
                    raise ValueError(
                        f"The metric {name} is not a mean over rows, so it needs the whole validation set at "
                        f"once, but {obstacle}. Use {self._remedy}, which adds up its state batch by batch."
                    )


def _shape(batch: _Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(each.shape[1:] for each in batch[0])


def _joined(batches: Iterable[Arrays]) -> Arrays:
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _halves(batch: _Batch) -> list[_Batch]:
    arrays, rows = batch
    if rows < 2 or any(len(each) != rows for each in arrays):
        return [batch]
    half = rows // 2
    return [([each[:half] for each in arrays], half), ([each[half:] for each in arrays], rows - half)]
