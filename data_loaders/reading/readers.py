"""The readers that feed training and validation, and the position from which a training reader resumes."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from data_loaders.arguments import is_whole_number, optional_whole_number, whole_number
from data_loaders.decode.arrow import element_type, is_nested, is_text
from data_loaders.decode.rows import Batch, Rows, make_batch, recut, row_count, take
from data_loaders.decode.sequences import ShapeSequences, sequence_steps
from data_loaders.parquet.dataset import Dataset
from data_loaders.petastorm_format.schema import Unischema, UnischemaField
from data_loaders.plan import (
    MAX_LANES,
    MIN_PIECES_PER_RANK,
    Holding,
    ReadPlan,
    Remainder,
    RowRange,
    as_they_are,
    batch_sizes,
    checked_resizes,
    finite_steps,
    in_order,
    rest_of_pass,
    rows_before,
    stored_share,
    validation_steps,
    whole_groups,
)
from data_loaders.preprocessing.encoding import Preprocessing
from data_loaders.reading.augmentation import Augmentation, AugmentFn, Place
from data_loaders.reading.disk_cache import DISK_CACHE_SHARE
from data_loaders.reading.length_groups import LengthGroups, by_length, check_length_columns
from data_loaders.reading.pipeline import HeldRows, Pipeline, deferred_columns, held_row_bytes
from data_loaders.reading.pools import BaseReader, Workers
from data_loaders.reading.transformation import Transformation
from data_loaders.stored_paths import public

logger = logging.getLogger(__name__)

WINDOW_BYTES = 32 << 20

# With more row groups than this, ranks keep only their own share of a small dataset: for every rank to open
# every file would cost more than the better shuffle is worth.
_MAX_SHARED_GROUPS = 256
_MIN_DROPPED_ROWS = 10_000
_MAX_DROPPED_ROWS = 10_000_000
_FIRST_ROW = np.zeros(1, np.int64)
_SEARCH_WINDOW_ROWS = 4096


@dataclass
class Position:
    """A reader that opens at `row` and drops `skip` transformed rows yields the rest of the stream.

    Attributes:
        row: A place in the stream of all ranks' rows, before any transformation.
        rows_left: The rows that a finite reader has yet to yield.
        batches: The batches yielded so far.
    """

    row: int = 0
    skip: int = 0
    rows_left: int = 0
    batches: int = 0


@dataclass
class PositionTracker:
    """Advances `position` as rows go into a transformation and batches come out of the reader."""

    position: Position
    world_size: int
    # For each piece that is not yet used up, its rows after the transformation and before it.
    _pieces: deque[tuple[int, int]] = field(default_factory=deque)

    def pieces(self, finished: Iterable[tuple[Rows, int]]) -> Iterator[tuple[Rows, int]]:
        for piece, given in finished:
            self._pieces.append((row_count(piece), given))
            yield piece, given

    def batches(self, batches: Iterable[Rows]) -> Iterator[Rows]:
        at = self.position
        for batch in batches:
            rows = row_count(batch)
            at.batches, at.skip, at.rows_left = at.batches + 1, at.skip + rows, max(at.rows_left - rows, 0)
            while self._pieces and self._pieces[0][0] <= at.skip:
                kept, given = self._pieces.popleft()
                at.skip, at.row = at.skip - kept, at.row + given * self.world_size
            yield batch


class RankReader(BaseReader[Batch]):
    """What the training and validation readers share. They have the members of a Petastorm batch reader."""

    batched_output = True
    num_epochs: int | None = None
    on_batch: Callable[[Rows], None] | None = None  # Sees each batch before the consumer does.

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        rank: int,
        world_size: int,
        workers: Workers,
        transformation: Transformation | None,
        disk_cache_share: float,
    ) -> None:
        whole_number("batch_size", batch_size, 1)
        whole_number("world_size", world_size, 1)
        whole_number("rank", rank, 0)
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size ({world_size}); got {rank}.")
        if not dataset.num_rows:
            raise ValueError(
                f"There are no rows to read in {dataset.url}. Check the files, and that on_null or the "
                "validation split has not taken them all."
            )
        super().__init__(workers)
        self.dataset = dataset
        self.batch_size = batch_size
        self.rank = rank
        self.world_size = world_size
        self._pipeline = Pipeline(dataset, batch_size, workers, transformation, disk_cache_share)
        self._steps_left: int | None = None

    def stop(self) -> None:
        super().stop()
        self._pipeline.close()

    def _measured(self, columns: Sequence[str]) -> list[str]:
        """Check the columns of `group_by_length`."""
        check_length_columns(columns, self.dataset)
        return list(columns)

    def _next_item(self) -> Batch:
        if self.last_row_consumed:
            raise StopIteration
        rows = super()._next_item()
        if self.on_batch is not None:
            self.on_batch(rows)
        if self._steps_left is not None:
            self._steps_left -= 1
            self.last_row_consumed = not self._steps_left
        return make_batch(rows)

    @cached_property
    def schema(self) -> Unischema:
        """The columns of a batch, after the transformation's `edit_fields` and `removed_fields`."""
        fields = {}
        for name, column in self.dataset.columns.items():
            dtype: type = column.dtype.type
            if column.dtype.kind == "O" and not is_nested(column.stored_type):
                dtype = np.str_ if is_text(element_type(column.stored_type)[0]) else np.bytes_
            fields[name] = UnischemaField(name, dtype, column.shape)
        transformation = self._pipeline.transformation or Transformation()
        for step in (each for each in transformation.before if isinstance(each, Preprocessing)):
            fields = {name: fields[name] for name in fields if name in step.kept or name not in step.kinds}
            for name, (kind, columns) in step.features.items():
                fields[name] = UnischemaField(name, np.dtype(kind).type, (len(columns),))
        for name in transformation.removed_fields or ():
            fields.pop(name, None)
        for name, dtype, shape, *_, nullable in transformation.edit_fields or ():
            fields[name] = UnischemaField(name, dtype, tuple(shape), None, nullable)
        return Unischema("batch", fields.values())


@public("data_loaders")
class BatchReader(RankReader):
    """One rank's training batches, each a namedtuple with an array for each column.

    The ranks' batches together are passes over the dataset, each a fresh shuffle with every row once. Batches
    are full across the edges of files and passes, and after a transformation that drops rows. Their order
    follows from the dataset and the arguments, whatever the pool's type and size. Arrays are writable, and
    share no element with another batch.

    To resume, give one reader's `state_dict()` to another's `load_state_dict`. A window cannot mix a large
    table that is stored sorted: write it in a random order first, or pass `inmemory_cache_all`.

    Args:
        dataset: The rows, from `open_dataset`.
        batch_size: Rows in each of this rank's batches.
        rank, world_size: This reader's number, and how many readers share the dataset.
        seed: Fixes the order. All ranks must pass the same one.
        shuffle: False gives each rank a contiguous share in stored order.
        num_epochs: Passes to read. None never ends. With a number, every rank yields the same number of
            batches, and the last may be short. A rank whose last would be empty takes a row of the next pass.
        start_row: Rows already trained on, by all ranks in all passes. The reader yields what comes after.
        resizes: `(row, earlier_world_size)` for each change of the number of ranks up to `start_row`, in
            order. The rest of a pass with a change is dealt to today's ranks, with no row lost or repeated.
        shuffle_buffer_size: Rows in a shuffle window. By default, as many as fit in `window_bytes`.
        window_bytes: The size of a window, of which a reader holds three at most. A dataset that fits in one
            is read only once.
        workers_count: The threads or processes that read, decode and transform.
        reader_pool_type: "thread"; "process" to run your functions and Petastorm codecs in processes; or
            "dummy" to do everything in the calling thread.
        inmemory_cache_all: Read this rank's share once and keep it.
        disk_cache_share: The part of the local disk's free space that decoded rows may take, so that later
            passes only gather them. 0 writes nothing. It never changes the rows or their order.
        transformation: Applied to the rows before they are cut into batches.
        augment_fn: Takes a finished batch, as a dict, and a `numpy.random.Generator`, and returns the batch
            to yield, with as many rows. The generator follows from `seed`, the rank and the batch's place in
            the stream: it is new in every pass, and the same in a rerun and after a resume.
        group_by_length: Columns of text, bytes or arrays. Rows of like length in them share a step.
        length_group_rows: The rows of all ranks that are alike, by default those of one step. The order
            depends on it, so with `resizes` give the value that the earlier ranks had.

    Raises:
        ValueError: An argument is out of range, the dataset has no rows, or a column's arrays differ in
            length and there is no transformation.
    """

    _augmentation = Augmentation

    def __init__(
        self,
        dataset: Dataset,
        *,
        batch_size: int,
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
        length_group_rows: int | None = None,
    ) -> None:
        workers = Workers(reader_pool_type, workers_count)
        last_steps, transformation = Transformation(), _with_sequence_steps(transformation, dataset)
        self.longest_columns = transformation.sequences.longest
        if transformation.has_user_steps:
            # Its results are cut into batches anew, and a step such as padding must see a batch whole.
            last_steps = Transformation(after=transformation.after)
            transformation = replace(transformation, after=())
        super().__init__(dataset, batch_size, rank, world_size, workers, transformation, disk_cache_share)
        whole_number("start_row", start_row, 0)
        whole_number("window_bytes", window_bytes, 1)
        optional_whole_number("num_epochs", num_epochs, 1)
        optional_whole_number("shuffle_buffer_size", shuffle_buffer_size, 1)
        if not is_whole_number(seed):
            raise ValueError(f"seed must be an integer; got {seed!r}.")
        if augment_fn is not None and not callable(augment_fn):
            raise ValueError(f"augment_fn must be a function of (batch, rng), or None; got {augment_fn!r}.")
        self.seed, self.augment_fn = int(seed), augment_fn
        self._last_stage: Callable[[tuple[Rows, Place]], Rows] | None = None
        if last_steps or augment_fn is not None:
            stage = self._augmentation(last_steps, augment_fn, self.seed)
            self._last_stage = stage if augment_fn is None else workers.offload(stage)
        self.num_epochs = num_epochs
        self._shuffle, self._inmemory_cache_all = shuffle, inmemory_cache_all
        self._resizes = checked_resizes(resizes, start_row)
        self._groups = self._length_groups(group_by_length, length_group_rows)

        fitting_rows = self._pipeline.rows_in(window_bytes)
        self._window_rows = (shuffle and shuffle_buffer_size) or fitting_rows
        self._is_small = dataset.num_rows <= max(fitting_rows, shuffle_buffer_size or 0)
        self._keeps_share = inmemory_cache_all or (self._is_small and shuffle_buffer_size is None)
        self._held: HeldRows | None = None
        holding = self._holding(world_size)
        if shuffle_buffer_size is not None and (not shuffle or holding is Holding.SHARE):
            reason = "inmemory_cache_all shuffles all of a rank's rows" if shuffle else "shuffle is off"
            logger.warning("shuffle_buffer_size has no effect, because %s.", reason)
        if shuffle and rank == 0 and holding is Holding.NOTHING and not dataset.is_mixed:
            _report_weak_shuffle(dataset, max(fitting_rows, shuffle_buffer_size or 0), self._pipeline.lanes)
        self._position, self._end_row = Position(), 0
        self._start_at(int(start_row))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest batch, as plain data for `load_state_dict`."""
        return vars(self._position) | {"end_row": self._end_row, "steps_left": self._steps_left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position.

        Args:
            state: The `state_dict()` of a reader with the same dataset, rank and settings.
        """
        values = dict(state)
        self._end_row, self._steps_left = values.pop("end_row"), values.pop("steps_left")
        self._position = Position(**values)
        self._stream = None
        self.last_row_consumed = self._steps_left == 0

    def reset(self) -> None:
        """Start reading again, with the passes that follow those already read."""
        super().reset()
        self._start_at(self._end_row)

    def stop(self) -> None:
        """End the reader's pool, and free the rows that it holds."""
        super().stop()
        self._held = None

    def _length_groups(self, columns: Sequence[str], rows: int | None) -> LengthGroups | None:
        if not columns:
            return None
        optional_whole_number("length_group_rows", rows, 1)
        if not self._shuffle:
            raise ValueError("group_by_length changes the order of the rows, so it needs shuffle=True.")
        if self._resizes and rows is None:
            raise ValueError(
                "With group_by_length and resizes, pass length_group_rows: the batch size times the number "
                "of ranks with which the stream began."
            )
        return LengthGroups(self._measured(columns), rows or self.batch_size * self.world_size, self.seed)

    def _holding(self, world_size: int) -> Holding:
        if self._is_small and (world_size == 1 or has_few_groups(self.dataset)):
            return Holding.EVERYTHING
        return Holding.SHARE if self._keeps_share else Holding.NOTHING

    def _plan_for(self, rank: int, world_size: int) -> ReadPlan:
        return ReadPlan(
            self.dataset.group_rows,
            rank=rank,
            world_size=world_size,
            window_rows=self._window_rows,
            seed=self.seed,
            shuffle=self._shuffle,
            lanes=self._pipeline.lanes,
            holding=self._holding(world_size),
        )

    def _start_at(self, row: int) -> None:
        self._position = Position(row, batches=self._position.batches)
        if self.num_epochs is not None:
            rows = self.dataset.num_rows
            self._end_row = (row // rows + self.num_epochs) * rows
            self._steps_left = finite_steps(rows, self.num_epochs, self.batch_size, self.world_size, row)
            first, last = (rows_before(each, self.rank, self.world_size) for each in (row, self._end_row))
            self._position.rows_left = max(last - first, self._steps_left)

    def _blocks(self) -> Iterator[Rows]:
        """The rank's endless rows from its position: the rest of a resized pass, and then its own plan's."""
        plan, groups = self._plan_for(self.rank, self.world_size), self._groups
        load = partial(groups.load, self._pipeline) if groups else self._pipeline.load
        row, rows = self._position.row, self.dataset.num_rows
        rest = Remainder(plan, row // rows)
        if resizes := [entry for entry in self._resizes if entry.row > row - row % rows]:
            stretches = rest_of_pass(resizes, row, rows, self.rank, self.world_size)
            rest = Remainder(self._plan_for(0, resizes[0].earlier_world_size), row // rows, stretches)
            row = (row // rows + 1) * rows
        if plan.holding is Holding.NOTHING:
            windows = (window for index, skip in plan.passes(row) for window in plan.windows(index, skip))
            return load(itertools.chain(rest.windows(), windows))
        held = self._held = self._held or HeldRows(self._pipeline, plan.held_ranges())
        reorder = groups.of_held(held) if groups else as_they_are
        orders = (plan.held_order(index, reorder)[skip:] for index, skip in plan.passes(row))
        if plan.holding is Holding.EVERYTHING:
            return held.blocks(itertools.chain(rest.numbers(reorder), orders))
        return itertools.chain(load(rest.windows()), held.blocks(orders))

    def _read(self) -> Iterator[Rows]:
        if self._last_stage is None:
            return self._batches(self._position)
        ahead = replace(self._position)
        on_pool = partial(self._workers.map, "batch", self._last_stage, ahead=self._pipeline.batches_ahead)
        return _run_ahead(self._batches(ahead), ahead, self._position, (self.rank, self.world_size), on_pool)

    def _batches(self, position: Position) -> Iterator[Rows]:
        """The batches from the reader's position on. `position` begins there, and moves with them."""
        blocks, tracker = self._blocks(), PositionTracker(position, self.world_size)
        if not self._pipeline.has_user_steps:
            finished = tracker.pieces(self._pipeline.finish(recut(blocks, self._sizes())))
            return tracker.batches(batch for batch, _ in finished)
        finished = tracker.pieces(self._pipeline.finish(recut(blocks, itertools.repeat(self.batch_size))))
        sizes = itertools.chain([self._position.skip], self._sizes())
        kept = recut(_surviving(finished, self.dataset.num_rows), sizes)
        return tracker.batches(itertools.islice(kept, 1, None))

    def _sizes(self) -> Iterator[int]:
        if self._steps_left is None:
            return itertools.repeat(self.batch_size)
        return batch_sizes(self._position.rows_left, self._steps_left, self.batch_size)


class SplitBatchReader(BatchReader):
    """An endless `BatchReader` whose ranks share `step_rows` rows a step, which their number need not divide.

    The ranks take turns at the larger share, so each goes through its part of a pass as fast as the others.
    It keeps the order of runs that began before there was a `GlobalBatchReader`.
    """

    def __init__(self, dataset: Dataset, *, step_rows: int, start_row: int, **arguments: Any) -> None:
        super().__init__(dataset, start_row=start_row, **arguments)
        self._step_rows, self._first_row = step_rows, start_row

    def _sizes(self) -> Iterator[int]:
        steps = itertools.count(self._first_row, self._step_rows)
        ends = (rows_before(row, self.rank, self.world_size) for row in steps)
        return (end - start for start, end in itertools.pairwise(ends))


def _with_sequence_steps(transformation: Transformation | None, dataset: Dataset) -> Transformation:
    """Add the steps that give the dataset's columns their forms, unless an estimator has put them there."""
    if not isinstance(transformation, Transformation | None):
        raise ValueError(
            f"transformation must be a Transformation; got {transformation!r}. "
            "Wrap a function as Transformation(row_fn=...) or Transformation(batch_fn=...)."
        )
    transformation = transformation or Transformation()
    steps = (*transformation.before, *transformation.after)
    if not dataset.forms or any(isinstance(step, ShapeSequences) for step in steps):
        return transformation
    if (made := [name for name in dataset.forms if name not in dataset.columns]) and not transformation:
        raise ValueError(
            f"The columns {made} are to be padded, truncated or ragged, but the dataset has only "
            f"{list(dataset.columns)}, and there is no transformation to make them. Spell the names alike."
        )
    before, after = sequence_steps(dataset.forms, list(dataset.columns))
    return replace(
        transformation, before=(*before, *transformation.before), after=(*after, *transformation.after)
    )


def _run_ahead(
    batches: Iterable[Rows],
    ahead: Position,
    delivered: Position,
    share: tuple[int, int],
    on_pool: Callable[[Iterable[tuple[Rows, Place]]], Iterator[Rows]],
) -> Iterator[Rows]:
    """Send each batch through a pool with its place. `share` is the rank and the number of ranks.

    `batches` moves `ahead` as the pool takes them, and `delivered` follows only as the consumer does.
    """
    after: deque[Position] = deque()

    def tasks(before: Position) -> Iterator[tuple[Rows, Place]]:
        for batch in batches:
            after.append(now := replace(ahead))
            # A count of the rank's own rows is the same after a resume also where its batches differ in size.
            yield batch, (*share, before.skip, rows_before(before.row, *share))
            before = now

    for batch in on_pool(tasks(replace(ahead))):
        vars(delivered).update(vars(after.popleft()))
        yield batch


def shuffles_whole(dataset: Dataset, shuffle_buffer_size: int | None, is_transformed: bool) -> bool:
    """Whether one permutation deals each pass of a `BatchReader`, for any number of ranks."""
    row_bytes = held_row_bytes(dataset, deferred_columns(dataset, is_transformed))
    is_small = dataset.num_rows <= (shuffle_buffer_size or max(1, int(WINDOW_BYTES / row_bytes)))
    return is_small and has_few_groups(dataset)


def has_few_groups(dataset: Dataset) -> bool:
    return bool(np.count_nonzero(dataset.group_rows) <= _MAX_SHARED_GROUPS)


def _surviving(finished: Iterable[tuple[Rows, int]], num_rows: int) -> Iterator[Rows]:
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


def _report_weak_shuffle(dataset: Dataset, window_rows: int, lanes: int) -> None:
    groups = np.count_nonzero(dataset.group_rows)
    if (groups < MAX_LANES or lanes < MIN_PIECES_PER_RANK) and dataset.group_rows.max() > window_rows:
        logger.warning(
            "The training data is in %d row group(s) too large to shuffle whole, so each batch draws on few "
            "stretches of it. If its rows are sorted, write smaller row groups or, without a global batch, "
            "pass inmemory_cache_all=True.",
            groups,
        )


@public("data_loaders")
class ValidationReader(RankReader):
    """One rank's validation batches: the same `steps` batches, over and over.

    By default the ranks take just enough steps for their batches together to hold each row once. A smaller
    `steps` takes the first of those, and a larger one starts over. Where a rank has no row for a step, it
    yields a filler of one real row, so that all ranks make the same calls. Give a filler no weight.

    Args:
        steps: The batches in a round. The other arguments, and the errors, are those of `BatchReader`.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        steps: int | None = None,
        workers_count: int = 2,
        reader_pool_type: str = "thread",
        inmemory_cache_all: bool = False,
        disk_cache_share: float = DISK_CACHE_SHARE,
        transformation: Transformation | None = None,
        group_by_length: Sequence[str] = (),
    ) -> None:
        workers = Workers(reader_pool_type, workers_count)
        transformation = _with_sequence_steps(transformation, dataset)
        self.longest_columns = transformation.sequences.longest
        super().__init__(dataset, batch_size, rank, world_size, workers, transformation, disk_cache_share)
        optional_whole_number("steps", steps, 1)
        self._by_length = self._measured(group_by_length)
        self.seed = 0
        self._fillers: set[int] = set()
        # Order does not matter here, so a smaller window does as well and the first batch comes sooner.
        self._window_rows = self._pipeline.rows_in(WINDOW_BYTES / 4)
        exact = list(self._exact_sizes())
        self.steps = steps or len(exact)
        self._sizes = list(itertools.islice(itertools.cycle(exact), self.steps))
        # A round with more steps than the share needs runs through it again. These are the rows of each run.
        self._runs = [sum(exact[: self.steps - done]) for done in range(0, self.steps, len(exact))]
        self._in_memory = inmemory_cache_all or self._runs[0] * self._pipeline.row_bytes <= WINDOW_BYTES

    def is_filler(self, step: int) -> bool:
        """Whether a delivered batch stands in for a missing one. `step` counts from the reader's start."""
        return step in self._fillers

    def _exact_sizes(self) -> Iterator[int]:
        """The sizes of the batches that hold each of this rank's rows once."""
        rows, size = self.dataset.num_rows, self.world_size
        steps = validation_steps(rows, self.batch_size, size)
        return batch_sizes(rows_before(rows, self.rank, size), steps, self.batch_size)

    def _read(self) -> Iterator[Rows]:
        # The stream holds no reference to the reader. So one that is dropped without `stop` frees its
        # threads and rows at once, without waiting for the garbage collector.
        finished = self._pipeline.finish(recut(self._blocks(), itertools.cycle(self._sizes)))
        return _with_fillers(
            finished, self._fillers, partial(first_kept_row, self._pipeline, self._window_rows)
        )

    def _share(self) -> list[RowRange]:
        return stored_share(self.dataset.group_rows, self.rank, self.world_size)

    def _blocks(self) -> Iterator[Rows]:
        if not self._runs[0]:
            return iter(())
        share = self._share()
        runs, window_rows, names = itertools.cycle(self._runs), self._window_rows, self._by_length
        if self._in_memory:
            (window,) = in_order(share, self._runs[0], self._runs[0])
            held = HeldRows(self._pipeline, window.ranges)
            if not names:
                return held.blocks(map(np.arange, runs))
            order = by_length(held.rows, names)
            return held.blocks(order[order < rows] for rows in runs)
        blocks = self._pipeline.load(window for rows in runs for window in in_order(share, rows, window_rows))
        return (take(block, by_length(block, names)) for block in blocks) if names else blocks


def _with_fillers(
    finished: Iterable[tuple[Rows, int]], steps: set[int], any_row: Callable[[], Rows]
) -> Iterator[Rows]:
    """Replace each empty batch with one real row, and add its number to `steps`."""
    filler: Rows | None = None
    for step, (batch, _) in enumerate(finished):
        if not row_count(batch):
            filler = filler or any_row()
            steps.add(step)
            batch = take(filler, _FIRST_ROW)
        elif filler is None:
            filler = take(batch, _FIRST_ROW)
        yield batch


def first_kept_row(pipeline: Pipeline, window_rows: int) -> Rows:
    """The first row of the whole dataset that the transformation keeps."""
    rows = pipeline.dataset.num_rows if pipeline.has_user_steps else 1
    windows = in_order(whole_groups(pipeline.dataset.group_rows), rows, min(window_rows, _SEARCH_WINDOW_ROWS))
    finished = pipeline.finish(recut(pipeline.load(windows), itertools.repeat(pipeline.batch_size)))
    return take(next(_surviving(finished, rows)), _FIRST_ROW)
