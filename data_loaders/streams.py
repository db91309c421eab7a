"""A rank's rows in the order of its plan, from the files or from memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from data_loaders.arrow_buffers import Array
from data_loaders.dataset import Dataset
from data_loaders.pipeline import Pipeline
from data_loaders.read_plan import ReadPlan, RowRange, Window, picking
from data_loaders.resizes import Stretch
from data_loaders.rows import Rows, count, take

_MIN_DROPPED_ROWS = 10_000
_MAX_DROPPED_ROWS = 10_000_000
_COPY_BYTES = 1 << 20


def all_rows(dataset: Dataset) -> list[RowRange]:
    return [RowRange(group, 0, rows) for group, rows in enumerate(dataset.row_group_rows) if rows]


class Holding(Enum):
    """What a rank keeps in memory, which also decides the order of its rows."""

    NOTHING = auto()
    SHARE = auto()
    EVERYTHING = auto()


@dataclass(frozen=True)
class Remainder:
    """Stretches of a pass as it was planned for another number of ranks, which held `holding`."""

    dataset: Dataset
    plan: ReadPlan
    holding: Holding
    pass_index: int
    stretches: Sequence[Stretch]

    def windows(self) -> Iterator[Window]:
        for rank, start, stop in self.stretches:
            plan = self.plan.of_rank(rank)
            if self.holding is Holding.NOTHING:
                yield from plan.windows(self.pass_index, start, stop)
            elif self.holding is Holding.SHARE:
                yield picking(plan.pinned_ranges(), plan.pinned(self.pass_index)[start:stop])
            else:
                yield picking(all_rows(self.dataset), plan.dealt(self.pass_index)[start:stop])

    def numbers(self) -> Iterator[Array]:
        """The same rows by their numbers, for a rank that holds every row."""
        if self.holding is not Holding.EVERYTHING:
            return (self.plan.numbers([window]) for window in self.windows())
        return (
            self.plan.of_rank(rank).dealt(self.pass_index)[start:stop] for rank, start, stop in self.stretches
        )


class RankStream:
    """One rank's endless rows."""

    def __init__(self, pipeline: Pipeline, dataset: Dataset, plan: ReadPlan, holding: Holding) -> None:
        self._pipeline = pipeline
        self._plan = plan
        self._holding = holding
        self._held: HeldRows | None = None
        if holding is not Holding.NOTHING:
            ranges = plan.pinned_ranges() if holding is Holding.SHARE else all_rows(dataset)
            self._held = HeldRows(pipeline, ranges)

    def blocks(self, start_row: int, batch_size: int, first: Remainder | None = None) -> Iterator[Rows]:
        """The rows of `first`, and then the plan's from `start_row` on."""
        plan, load = self._plan, self._pipeline.load
        passes = plan.passes(start_row)
        if self._held is None:
            windows = (window for index, skip in passes for window in plan.windows(index, skip))
            return load(itertools.chain(first.windows(), windows) if first else windows)
        if self._holding is Holding.EVERYTHING:
            orders = (plan.dealt(index)[skip:] for index, skip in passes)
            return self._held.blocks(itertools.chain(first.numbers() if first else (), orders), batch_size)
        later = self._held.blocks((plan.pinned(index)[skip:] for index, skip in passes), batch_size)
        return itertools.chain(load(first.windows()), later) if first else later


class HeldRows:
    """Rows that are read once, on first use, and from then on copied out of memory."""

    def __init__(self, pipeline: Pipeline, ranges: list[RowRange]) -> None:
        self._pipeline = pipeline
        self._ranges = ranges
        self._rows: Rows | None = None

    def blocks(self, orders: Iterable[Array], batch_size: int) -> Iterator[Rows]:
        """The rows at each array of positions in turn."""
        if self._rows is None:
            (self._rows,) = self._pipeline.load([Window(self._ranges, None)])
        step = batch_size * max(1, int(_COPY_BYTES / (batch_size * self._pipeline.row_bytes)))
        # Passes over a tiny dataset are gathered, since every block costs a call for each column.
        gathered: list[Array] = []
        size = 0
        for order in orders:
            self._pipeline.stop.check()
            gathered.append(order)
            size += len(order)
            if size >= batch_size:
                positions, gathered, size = np.concatenate(gathered), [], 0
                for start in range(0, len(positions), step):
                    yield take(self._rows, positions[start : start + step])


def surviving(finished: Iterable[tuple[Rows, int]], num_rows: int) -> Iterator[Rows]:
    """The batches that still have rows. Gives up on a transformation that seems to drop everything."""
    limit = min(max(3 * num_rows, _MIN_DROPPED_ROWS), _MAX_DROPPED_ROWS)
    dropped = 0
    for batch, given in finished:
        if count(batch):
            dropped = 0
            yield batch
        elif (dropped := dropped + given) >= limit:
            break
    raise ValueError(
        f"The transformation dropped every row, {dropped:,} in a row, so no batch can be filled. "
        "Check its condition, or filter the data beforehand: without shuffling, or with inmemory_cache_all, "
        "a worker only ever sees its own share of the rows."
    )
