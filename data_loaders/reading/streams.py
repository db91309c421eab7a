"""A rank's training and validation rows, in the order of its plan, from the files or from memory.

Both kinds go through a `Pipeline`, which loads windows ahead, and then decodes and transforms batches ahead.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array
from data_loaders.decode.rows import Rows, recut, row_count, take
from data_loaders.decode.values import check_size
from data_loaders.parquet.dataset import Dataset, Decoder, NonFiniteReport, non_finite, require_rectangular
from data_loaders.plan.read_plan import (
    ReadPlan,
    RowRange,
    Window,
    batch_sizes,
    in_order,
    picking,
    validation_steps,
)
from data_loaders.plan.resizes import Stretch
from data_loaders.reading.pools import Workers
from data_loaders.reading.transformation import Transformation
from data_loaders.reading.windows import WindowLoader, affordable_lanes, deferred_columns, held_row_bytes

WINDOW_BYTES = 32 << 20

_BYTES_AHEAD = 256 << 20
_REQUESTS_PER_WORKER = 4  # A thread that reads a remote file mostly waits.

_Finished = tuple[Rows, int, dict[str, tuple[int, int]]]

_MIN_DROPPED_ROWS = 10_000
_MAX_DROPPED_ROWS = 10_000_000
_COPY_BYTES = 1 << 20

_FIRST_ROW = np.zeros(1, np.int64)
_SEARCH_WINDOW_ROWS = 4096


@dataclass(frozen=True)
class _Finisher:
    """Decodes a batch's Arrow columns and transforms it. It is picklable, so that it can run in a process.

    A call returns the batch, its number of rows before the transformation, and its non-finite counts.
    """

    decoder: Decoder
    transformation: Transformation | None

    def __call__(self, rows: Rows) -> _Finished:
        batch, faults = {}, {}
        for name, values in rows.items():
            if not isinstance(values, np.ndarray):
                values = self.decoder.decode(name, values, lenient=self.transformation is not None)
                faults[name] = non_finite(values)
            batch[name] = values if values.flags.writeable else values.copy()
        if self.transformation is not None and batch:
            # The function may return one array twice, a read-only one, or one that it will use again.
            batch = {name: values.copy() for name, values in self.transformation(batch).items()}
        return batch, row_count(rows), faults


class Pipeline:
    """The two stages of a reader: `load` fills windows from the files, and `finish` makes batches."""

    def __init__(
        self, dataset: Dataset, batch_size: int, workers: Workers, transformation: Transformation | None
    ) -> None:
        if transformation is not None and not isinstance(transformation, Transformation):
            raise ValueError(
                f"transformation must be a Transformation; got {transformation!r}. "
                "Wrap a function as Transformation(row_fn=...) or Transformation(batch_fn=...)."
            )
        self.transformation = transformation or None
        if self.transformation is None:
            require_rectangular(dataset)
        widest = max(dataset.columns.values(), key=lambda column: column.row_bytes)
        row_bytes = sum(column.row_bytes for column in dataset.columns.values())
        check_size(f"column {widest.name!r} and the rest", batch_size, batch_size * row_bytes)

        self._dataset = dataset
        self.deferred = deferred_columns(dataset, self.transformation is not None)
        self.row_bytes = held_row_bytes(dataset, self.deferred)
        self.lanes = affordable_lanes(dataset)
        self.workers, self.stop = workers, workers.stop
        self.report = NonFiniteReport()
        threads = workers.threads
        # Sparse vectors and images can be far larger once decoded than they are in a window.
        self._batches_ahead = min(2 * threads, max(_BYTES_AHEAD // max(batch_size * row_bytes, 1), 1))
        self._prefetching = workers.pool(min(threads, 1), "window")
        waiters = 1 if dataset.groups.storage.is_local else _REQUESTS_PER_WORKER
        self._reading = workers.pool(min(threads * waiters, self.lanes), "file")
        self._finishing = workers.pool(threads, "batch")

        self._finish: Callable[[Rows], _Finished] = _Finisher(dataset.decoder, self.transformation)
        # Arrow decodes without the GIL, so only Python code gains from a process.
        if self.transformation or dataset.decoder.encoded:
            self._finish = workers.offload(self._finish)

    def rows_in(self, size: float) -> int:
        """How many rows a window of `size` bytes holds."""
        return max(1, int(size / self.row_bytes))

    def load(self, windows: Iterable[Window]) -> Iterator[Rows]:
        """The windows' rows. The next window is loaded while one is in use."""
        loader = WindowLoader(self._dataset, self.deferred, self._reading, self.stop, self.report)
        return self._prefetching.map(loader.load, windows, 1)

    def finish(self, batches: Iterable[Rows]) -> Iterator[tuple[Rows, int]]:
        """Each batch as the consumer gets it, with the number of rows it had before the transformation."""
        if not self.deferred and self.transformation is None:
            yield from ((batch, row_count(batch)) for batch in batches)
            return
        if self.workers.processes is not None:
            batches = map(_compact, batches)
        for batch, rows, faults in self._finishing.map(self._finish, batches, self._batches_ahead):
            for name, counts in faults.items():
                self.report.add(name, counts, rows)
            yield batch, rows


def _compact(rows: Rows) -> Rows:
    """Copy the Arrow columns, because pickling a slice would send its whole window along."""
    return {
        name: values if isinstance(values, np.ndarray) else pa.concat_arrays([values])
        for name, values in rows.items()
    }


def all_rows(dataset: Dataset) -> list[RowRange]:
    return [RowRange(group, 0, rows) for group, rows in enumerate(dataset.row_group_rows) if rows]


class Holding(Enum):
    """What a rank keeps in memory, which also decides the order of its rows."""

    NOTHING = auto()
    SHARE = auto()
    EVERYTHING = auto()


@dataclass(frozen=True)
class Remainder:
    """A rank's rows in the rest of a resized pass. `plan` and `holding` are those from before the resize."""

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
        if row_count(batch):
            dropped = 0
            yield batch
        elif (dropped := dropped + given) >= limit:
            break
    raise ValueError(
        f"The transformation dropped every row, {dropped:,} in a row, so no batch can be filled. "
        "Check its condition, or filter the data beforehand: without shuffling, or with inmemory_cache_all, "
        "a worker only ever sees its own share of the rows."
    )


class ValidationRounds:
    """One rank's validation batches: a round of `steps` batches, repeated for ever.

    `fillers` collects the steps at which the rank had no row of its own.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        dataset: Dataset,
        rank: int,
        world_size: int,
        batch_size: int,
        steps: int,
        keep_in_memory: bool,
    ) -> None:
        self.fillers: set[int] = set()
        self._pipeline = pipeline
        self._dataset = dataset
        self._batch_size = batch_size
        # Order does not matter here, so a smaller window does as well and the first batch comes sooner.
        self._window_rows = pipeline.rows_in(WINDOW_BYTES / 4)
        plan = ReadPlan(
            dataset.group_rows,
            rank=rank,
            world_size=world_size,
            window_rows=self._window_rows,
            shuffle=False,
        )
        self._share = plan.share(0)
        exact_steps = validation_steps(dataset.num_rows, batch_size, world_size)
        self._cut(list(batch_sizes(plan.rows_in(0), exact_steps, batch_size)), steps, keep_in_memory)

    def _cut(self, exact: list[int], steps: int, keep_in_memory: bool) -> None:
        """Makes a round of `steps` batches from the sizes that cover the share once."""
        self._sizes = list(itertools.islice(itertools.cycle(exact), steps))
        # A round with more steps than the share needs runs through it again. These are the rows of each run.
        self._runs = [sum(exact[: steps - done]) for done in range(0, steps, len(exact))]
        self._in_memory = keep_in_memory or self._runs[0] * self._pipeline.row_bytes <= WINDOW_BYTES

    def batches(self) -> Iterator[Rows]:
        filler: Rows | None = None
        finished = self._pipeline.finish(recut(self._blocks(), itertools.cycle(self._sizes)))
        for step, (batch, _) in enumerate(finished):
            if not row_count(batch):
                filler = filler or self._any_row()
                self.fillers.add(step)
                batch = take(filler, _FIRST_ROW)
            elif filler is None:
                filler = take(batch, _FIRST_ROW)
            yield batch

    def _blocks(self) -> Iterator[Rows]:
        if not self._share:
            return iter(())
        runs = itertools.cycle(self._runs)
        if self._in_memory:
            (window,) = in_order(self._share, self._runs[0], self._runs[0])
            return HeldRows(self._pipeline, window.ranges).blocks(map(np.arange, runs), self._batch_size)
        return self._pipeline.load(
            window for rows in runs for window in in_order(self._share, rows, self._window_rows)
        )

    def _any_row(self) -> Rows:
        """The first row of the whole dataset that the transformation keeps."""
        rows = self._dataset.num_rows if self._pipeline.transformation else 1
        windows: Iterator[Window] = in_order(
            all_rows(self._dataset), rows, min(self._window_rows, _SEARCH_WINDOW_ROWS)
        )
        sizes = batch_sizes(rows, validation_steps(rows, self._batch_size, 1), self._batch_size)
        finished = self._pipeline.finish(recut(self._pipeline.load(windows), sizes))
        return take(next(surviving(finished, rows)), _FIRST_ROW)
