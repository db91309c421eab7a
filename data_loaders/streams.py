"""A rank's rows in the order of its plan, from the files or from memory."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from data_loaders.arrow_buffers import Array
from data_loaders.dataset import Dataset
from data_loaders.pipeline import Pipeline
from data_loaders.read_plan import ReadPlan, RowRange, Window
from data_loaders.rows import Rows, count, take

_MIN_DROPPED_ROWS = 10_000
_MAX_DROPPED_ROWS = 10_000_000
_COPY_BYTES = 1 << 20


def all_rows(dataset: Dataset) -> list[RowRange]:
    return [RowRange(group, 0, rows) for group, rows in enumerate(dataset.row_group_rows) if rows]


def from_files(pipeline: Pipeline, plan: ReadPlan, start_row: int) -> Iterator[Rows]:
    passes = plan.passes(start_row)
    return pipeline.load(window for index, skip in passes for window in plan.windows(index, skip))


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


def orders(plan: ReadPlan, order: Callable[[int], Array], start_row: int) -> Iterator[Array]:
    return (order(index)[skip:] for index, skip in plan.passes(start_row))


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
