"""The readers that split a global batch, whose steps have the same rows for any number of ranks."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from data_loaders.arguments import whole_number
from data_loaders.decode.arrow import Array
from data_loaders.decode.rows import Rows, between, join, recut, row_count, take
from data_loaders.parquet.dataset import Dataset
from data_loaders.plan import (
    Holding,
    ReadPlan,
    RowRange,
    Window,
    as_they_are,
    batch_sizes,
    finite_steps,
    stored_share,
    validation_steps,
)
from data_loaders.reading.augmentation import AugmentFn, Place
from data_loaders.reading.disk_cache import DISK_CACHE_SHARE
from data_loaders.reading.global_plan import GlobalPlan, Share, SlotWindow
from data_loaders.reading.length_groups import LengthGroups, row_lengths
from data_loaders.reading.pipeline import HeldRows, Pipeline, affordable_lanes
from data_loaders.reading.readers import (
    WINDOW_BYTES,
    BatchReader,
    Position,
    ValidationReader,
    first_kept_row,
    has_few_groups,
)
from data_loaders.reading.row_draws import RowAugmentation, with_origins
from data_loaders.reading.transformation import Transformation
from data_loaders.stored_paths import public

logger = logging.getLogger(__name__)

# More lanes let more ranks read apart, but a single rank has a row group open in each. A large batch is
# likely to have many ranks. The order of rows depends on these numbers.
_LANES = (48, 128)
_SLOTS_PER_LANE = 8

# For ever, the first row to read in each pass, and the size of a step when that pass began.
_Passes = Iterable[tuple[int, int]]


def _largest_share(global_batch_size: int, world_size: int) -> int:
    rows = whole_number("global_batch_size", global_batch_size, 1)
    return -(-rows // whole_number("world_size", world_size, 1))


@public("data_loaders")
class GlobalBatchReader(BatchReader):
    """One rank's share of each global batch. Step k has the same rows whatever `world_size` is.

    Shares differ by a row at most, and no row is repeated to fill one: with more ranks than rows, some ranks'
    batches have no rows. A step is what a transformation leaves of its rows, and is not filled up again.
    `state_dict()` is the same on all ranks, and a reader of any rank and `world_size` can load it.

    Args:
        global_batch_size: The rows in a step of all ranks. The reader's `share_rows` are this rank's part of
            them, and its `batch_size` is the largest part.
        num_epochs: Passes to read. None never ends. With a number, the last step may be short.
        start_row: Rows already trained on, by any number of ranks. The reader yields what comes after.
        resizes: `(row, earlier_global_batch_size)` for each change of `global_batch_size` up to `start_row`,
            in order. A pass keeps the order with which it began. A change of `world_size` needs no entry.
        shuffle: False gives the steps the rows in stored order.
        shuffle_buffer_size, window_bytes: The size of the window that all ranks together shuffle.
        inmemory_cache_all: Keep each row group that this rank reads. It does not change the order.
        augment_fn: As for `BatchReader`, but a draw with an axis as long as the batch gives each row the same
            values on any rank. The other arguments, and the errors, are those of `BatchReader`.
    """

    _augmentation = RowAugmentation

    def __init__(
        self,
        dataset: Dataset,
        *,
        global_batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        num_epochs: int | None = None,
        start_row: int = 0,
        resizes: Sequence[tuple[int, int]] = (),
        shuffle_buffer_size: int | None = None,
        window_bytes: int = WINDOW_BYTES,
        workers_count: int = 2,
        reader_pool_type: str = "thread",
        inmemory_cache_all: bool = False,
        disk_cache_share: float = DISK_CACHE_SHARE,
        transformation: Transformation | None = None,
        augment_fn: AugmentFn | None = None,
        group_by_length: Sequence[str] = (),
    ) -> None:
        batch_size = _largest_share(global_batch_size, world_size)
        self.global_batch_size = int(global_batch_size)
        self._share = Share(self.global_batch_size, rank, world_size, shuffle)
        if augment_fn is not None and isinstance(transformation, Transformation):
            transformation = with_origins(transformation) if transformation.has_user_steps else transformation
        super().__init__(
            dataset,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            seed=seed,
            shuffle=shuffle,
            num_epochs=num_epochs,
            start_row=start_row,
            resizes=resizes,
            shuffle_buffer_size=shuffle_buffer_size,
            window_bytes=window_bytes,
            workers_count=workers_count,
            reader_pool_type=reader_pool_type,
            inmemory_cache_all=inmemory_cache_all,
            disk_cache_share=disk_cache_share,
            transformation=transformation,
            augment_fn=augment_fn,
            group_by_length=group_by_length,
            length_group_rows=self.global_batch_size,
        )
        self._kept: dict[int, Rows] = {}
        self.share_rows = len(self._share.slots)
        lanes = _lanes(self._pipeline, self.global_batch_size)
        could_read_apart = min(world_size, int(np.count_nonzero(dataset.group_rows)))
        if shuffle and rank == 0 and not self._is_small and 2 * lanes <= could_read_apart:
            logger.warning(
                "The global batch draws on %d row group(s) at a time, so each of %d workers decodes several "
                "times its share. If they wait for data, write row groups of a few megabytes, or give each "
                "worker a batch of its own.",
                lanes,
                world_size,
            )

    def stop(self) -> None:
        super().stop()
        self._kept = {}

    def dealt_anew(self, batches: list[Array], generator: np.random.Generator) -> list[Array]:
        """Shuffle batches that a loader holds, given as row numbers, in the same way at any `world_size`."""
        steps = generator.permutation(len(batches))
        may_lack_rows = self._pipeline.has_user_steps or self.num_epochs is not None
        if may_lack_rows or any(len(batch) != self.share_rows for batch in batches):
            return [batches[step] for step in steps]
        slots = self._share.slots_from(self._position.row)
        shifts = generator.integers(len(batches), size=self.global_batch_size)[slots]
        turns = steps[(np.arange(len(steps))[:, None] + shifts) % len(steps)]
        return list(np.take_along_axis(np.array(batches), turns, axis=0))

    def _holding(self, world_size: int) -> Holding:
        return Holding.EVERYTHING if self._is_small and has_few_groups(self.dataset) else Holding.NOTHING

    def _start_at(self, row: int) -> None:
        self._position = Position(row, batches=self._position.batches)
        if self.num_epochs is not None:
            rows = self.dataset.num_rows
            self._end_row = (row // rows + self.num_epochs) * rows
            self._steps_left = finite_steps(rows, self.num_epochs, self.global_batch_size, 1, row)

    def _blocks(self) -> Iterator[Rows]:
        row, rows, size = self._position.row, self.dataset.num_rows, self.global_batch_size
        earlier = (each for changed, each in self._resizes if changed > row - row % rows)
        later = zip(itertools.count(row - row % rows + rows, rows), itertools.repeat(size))
        passes = itertools.chain([(row, next(earlier, size))], later)
        if self._holding(self.world_size) is Holding.EVERYTHING:
            plan = self._plan_for(0, 1)
            held = self._held = self._held or HeldRows(self._pipeline, plan.held_ranges())
            return held.blocks(_held_orders(plan, self._share, passes, held, self._groups))
        plan_for = partial(_plan, self._pipeline, self._window_rows, self.seed, self._shuffle)
        load = partial(_kept_rows, self._pipeline, self._kept) if self._keeps_share else self._pipeline.load
        return _streamed(cache(plan_for), self._share, passes, load, self._groups)

    def _sizes(self) -> Iterator[int]:
        share, end = self._share, self._end_row
        if self._steps_left is None:
            return itertools.repeat(len(share.slots))
        starts = range(self._position.row, end, share.step_rows)
        return (len(share.positions(row, min(row + share.step_rows, end))) for row in starts)

    def _read(self) -> Iterator[Rows]:
        pipeline, at, size = self._pipeline, self._position, self.global_batch_size
        batches: Iterator[Rows] = (
            batch for batch, _ in pipeline.finish(recut(self._blocks(), self._sizes()))
        )
        if self._last_stage is not None:
            slots = self._share.slots_from(at.row).tolist()
            tasks = zip(batches, ((row, *slots) for row in itertools.count(at.row, size)), strict=False)
            batches = self._workers.map("batch", self._last_stage, tasks, pipeline.batches_ahead)
        example = partial(_finished_row, pipeline, self._window_rows, self._last_stage)
        return _advancing(_with_columns(batches, example), at, size, self._end_row or math.inf)


def _advancing(batches: Iterable[Rows], at: Position, step_rows: int, end_row: float) -> Iterator[Rows]:
    for batch in batches:
        at.batches, at.row = at.batches + 1, int(min(at.row + step_rows, end_row))
        yield batch


def _with_columns(batches: Iterable[Rows], example: Callable[[], Rows]) -> Iterator[Rows]:
    """Give each batch without rows the columns that the others have."""
    empty: Rows | None = None
    for batch in batches:
        empty = empty or take(batch if row_count(batch) else example(), np.empty(0, np.int64))
        yield batch if row_count(batch) else dict(empty)


def _finished_row(
    pipeline: Pipeline, window_rows: int, last_stage: Callable[[tuple[Rows, Place]], Rows] | None
) -> Rows:
    """Any one row, as a batch would have it. Raises `ValueError` if the transformation keeps none."""
    row = first_kept_row(pipeline, window_rows)
    return row if last_stage is None else last_stage((row, (0, *range(pipeline.batch_size))))


def _held_orders(
    plan: ReadPlan, share: Share, passes: _Passes, held: HeldRows, groups: LengthGroups | None
) -> Iterator[Array]:
    """The share's rows of each pass over a dataset that is held whole. `plan` is that of a single rank."""
    rows = plan.num_rows
    for row, size in passes:
        order = plan.held_order(
            row // rows, replace(groups, rows=size).of_held(held) if groups else as_they_are
        )
        yield order[share.positions(row, row - row % rows + rows) % rows]


def _streamed(
    plan_for: Callable[[int], GlobalPlan],
    share: Share,
    passes: _Passes,
    load: Callable[[Iterable[Window]], Iterator[Rows]],
    groups: LengthGroups | None,
) -> Iterator[Rows]:
    """The share's rows of each window. Only what is in flight is kept, which `itertools.tee` does not do."""
    loading: deque[tuple[int, SlotWindow]] = deque()

    def windows() -> Iterator[Window]:
        for row, size in passes:
            # In a pass that began with steps of another size, this rank's rows are in all of their slots.
            slots = Share(size) if size != share.step_rows and share.shuffle else share
            for part in plan_for(size).windows(slots, row):
                loading.append((row, part))
                yield part.window

    for rows in load(windows()):
        first_row, part = loading.popleft()
        if not len(positions := part.positions):
            continue
        if part.step_rows == share.step_rows and first_row <= positions[0] and not groups:
            yield rows
            continue
        wanted = positions.searchsorted(share.positions(max(first_row, positions[0]), positions[-1] + 1))
        if groups:
            wanted = plan_for(part.step_rows).by_length(part, row_lengths(rows, groups.columns))[wanted]
        yield take(rows, wanted)


def _kept_rows(pipeline: Pipeline, kept: dict[int, Rows], windows: Iterable[Window]) -> Iterator[Rows]:
    """The windows' rows, from row groups that are read once and then stay in `kept`."""
    sizes = pipeline.dataset.group_rows
    for window in windows:
        pipeline.workers.raise_if_stopped()
        if new := sorted({piece.group for piece in window.ranges} - kept.keys()):
            loaded = pipeline.hold([RowRange(each, 0, int(sizes[each])) for each in new])
            kept.update(zip(new, recut([loaded], sizes[new].tolist()), strict=True))
        picked = np.arange(window.rows) if window.picked is None else window.picked
        order = np.empty_like(picked)
        order[slice(None) if window.places is None else window.places] = picked
        yield take(join([between(kept[each.group], each.start, each.stop) for each in window.ranges]), order)


def _plan(pipeline: Pipeline, window_rows: int, seed: int, shuffle: bool, step_rows: int) -> GlobalPlan:
    group_rows, lanes = pipeline.dataset.group_rows, _lanes(pipeline, step_rows)
    return GlobalPlan(group_rows, window_rows=window_rows, lanes=lanes, seed=seed, shuffle=shuffle)


def _lanes(pipeline: Pipeline, step_rows: int) -> int:
    wanted = int(np.clip(step_rows // _SLOTS_PER_LANE, *_LANES))
    # Each lane also holds a decoded chunk, which counts among so many, so they get half of the memory.
    return max(pipeline.lanes, affordable_lanes(pipeline.dataset, 2 * wanted) // 2)


class GlobalValidationReader(ValidationReader):
    """Validates on the first `steps` batches of `global_batch_size` rows, whatever the number of ranks."""

    def __init__(
        self, dataset: Dataset, *, global_batch_size: int, steps: int, world_size: int, **arguments: Any
    ) -> None:
        batch_size = _largest_share(global_batch_size, world_size)
        super().__init__(dataset, batch_size=batch_size, steps=steps, world_size=world_size, **arguments)
        self._ranges: list[RowRange] = []
        before = np.cumsum(dataset.group_rows) - dataset.group_rows
        for left in range(steps, 0, -validation_steps(dataset.num_rows, global_batch_size, 1)):
            first_rows = np.clip(left * global_batch_size - before, 0, dataset.group_rows)
            self._ranges += stored_share(first_rows, self.rank, world_size)
        rows = Window(self._ranges, None).rows
        self._sizes, self._runs = list(batch_sizes(rows, steps, batch_size)), [rows]
        is_small = rows * self._pipeline.row_bytes <= WINDOW_BYTES
        self._in_memory = is_small or arguments.get("inmemory_cache_all", False)

    def _share(self) -> list[RowRange]:
        return self._ranges
