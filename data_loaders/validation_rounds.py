"""One rank's validation batches, round after round."""

import itertools
from collections.abc import Iterator

import numpy as np

from data_loaders.dataset import Dataset
from data_loaders.pipeline import WINDOW_BYTES, Pipeline
from data_loaders.read_plan import ReadPlan, Window, batch_sizes, in_order, validation_steps
from data_loaders.rows import Rows, count, recut, take
from data_loaders.streams import HeldRows, all_rows, surviving

_FIRST_ROW = np.zeros(1, np.int64)
_SEARCH_WINDOW_ROWS = 4096


class ValidationRounds:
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
        self._window_rows = max(1, int(WINDOW_BYTES / 4 / pipeline.row_bytes))
        plan = ReadPlan(
            dataset._group_rows,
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
        # The rows of each run through the share that a round makes.
        self._runs = [sum(exact[: steps - done]) for done in range(0, steps, len(exact))]
        self._in_memory = keep_in_memory or self._runs[0] * self._pipeline.row_bytes <= WINDOW_BYTES

    def batches(self) -> Iterator[Rows]:
        filler: Rows | None = None
        finished = self._pipeline.finish(recut(self._blocks(), itertools.cycle(self._sizes)))
        for step, (batch, _) in enumerate(finished):
            if not count(batch):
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
