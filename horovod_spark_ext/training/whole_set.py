"""Applies plain metric functions to the whole validation set, since few are a mean over batches."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from horovod_spark_ext.collectives import Collectives

# For the outputs and labels of all ranks together. Each rank holds a few copies while they are gathered.
MEMORY_LIMIT = 256 << 20

Arrays = Sequence[NDArray[Any]]
_Batch = tuple[Arrays, int]


class WholeSet:
    """Keeps a rank's validation outputs and labels, and calls each function once on those of all ranks.

    Rows that pass ``MEMORY_LIMIT``, or whose shape differs between batches, cannot be joined. A function
    that proves to be a mean over rows, such as accuracy, is then averaged by batches. Any other is refused.

    Args:
        functions: By the name that an error shows. Each takes the arrays of ``add``, and gives one number.
        workers: The number of ranks, which share the limit.
        remedy: The framework's stateful kind of metric, which an error suggests.
    """

    _batches: list[_Batch]
    _sums: defaultdict[str, float] | None  # In place of the batches, past the limit.
    _bytes: int
    _rows: int

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], workers: int, remedy: str = "a torchmetrics object"
    ) -> None:
        self._functions, self._limit, self._remedy = functions, MEMORY_LIMIT // workers, remedy
        self._reset()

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

    def _reset(self) -> None:
        self._batches, self._sums = [], None
        self._bytes = self._rows = 0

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
