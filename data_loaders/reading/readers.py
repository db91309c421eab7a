"""The readers that feed training and validation, and the position from which a training reader resumes."""

import itertools
import logging
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from data_loaders.arguments import is_whole_number, optional_whole_number, whole_number
from data_loaders.decode.arrow import element_type, is_text
from data_loaders.decode.rows import Batch, Rows, make_batch, recut, row_count
from data_loaders.parquet.dataset import Dataset
from data_loaders.petastorm_format.codecs import UnischemaField
from data_loaders.petastorm_format.unischema import Unischema
from data_loaders.plan.read_plan import (
    MAX_LANES,
    MIN_PIECES_PER_RANK,
    ReadPlan,
    batch_sizes,
    finite_steps,
    rows_before,
    validation_steps,
)
from data_loaders.plan.resizes import checked_resizes, rest_of_pass, within_pass
from data_loaders.reading.pools import BaseReader, Stopped, Workers
from data_loaders.reading.streams import (
    WINDOW_BYTES,
    Holding,
    Pipeline,
    RankStream,
    Remainder,
    ValidationRounds,
    surviving,
)
from data_loaders.reading.transformation import Transformation
from data_loaders.reading.windows import deferred_columns, held_row_bytes
from data_loaders.stored_paths import public

logger = logging.getLogger(__name__)

# With more row groups than this, ranks keep only their own share of a small dataset: for every rank to open
# every file would cost more than the better shuffle is worth.
_MAX_SHARED_GROUPS = 256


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


class _Reader(BaseReader[Batch]):
    """What both readers share. They have the members of a Petastorm batch reader."""

    batched_output = True
    num_epochs: int | None = None
    on_batch: Callable[[Rows], None] | None = None  # Sees each batch before the consumer does.

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        rank: int,
        world_size: int,
        workers_count: int,
        reader_pool_type: str,
        inmemory_cache_all: bool,
        transformation: Transformation | None,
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
        super().__init__(Workers(reader_pool_type, workers_count))
        self.dataset = dataset
        self.batch_size = batch_size
        self.rank = rank
        self.world_size = world_size
        self._pipeline = Pipeline(dataset, batch_size, self._workers, transformation)
        self._inmemory_cache_all = inmemory_cache_all
        self._stream: Iterator[Rows] | None = None
        self._steps_left: int | None = None

    @abstractmethod
    def _batches(self) -> Iterator[Rows]: ...

    def _next_item(self) -> Batch:
        if self.last_row_consumed:
            raise StopIteration
        stream = self._stream = self._stream or self._batches()
        rows = next(stream)
        if self.on_batch is not None:
            self.on_batch(rows)
        if self._steps_left is not None:
            self._steps_left -= 1
            self.last_row_consumed = not self._steps_left
        return make_batch(rows)

    def reset(self) -> None:
        """Raise NotImplementedError, as Petastorm does for a reader that has not reached its end."""
        raise NotImplementedError("A reader can be reset only after its last batch has been read.")

    def stop(self) -> None:
        super().stop()
        self._stream = None

    @cached_property
    def schema(self) -> Unischema:
        """The columns of a batch, after the transformation's `edit_fields` and `removed_fields`."""
        fields = {}
        for name, column in self.dataset.columns.items():
            dtype: type = column.dtype.type
            if column.dtype.kind == "O":
                dtype = np.str_ if is_text(element_type(column.stored_type)[0]) else np.bytes_
            fields[name] = UnischemaField(name, dtype, column.shape)
        transformation = self._pipeline.transformation or Transformation()
        for name in transformation.removed_fields or ():
            fields.pop(name, None)
        for name, dtype, shape, *_, nullable in transformation.edit_fields or ():
            fields[name] = UnischemaField(name, dtype, tuple(shape), None, nullable)
        return Unischema("batch", fields.values())


@public("data_loaders")
class BatchReader(_Reader):
    """One rank's training batches, each a namedtuple with an array for each column.

    The ranks' batches together are passes over the dataset, each a fresh shuffle with every row once. Batches
    are full across the edges of files and passes, and after a transformation that drops rows. Their order
    follows from the dataset and the arguments, whatever the pool's type and size. Arrays are writable, and
    share no element with another batch.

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
        reader_pool_type: "thread"; "process" to run transformations and Petastorm codecs in processes; or
            "dummy" to do everything in the calling thread.
        inmemory_cache_all: Read this rank's share once and keep it.
        transformation: Applied to the rows before they are cut into batches.

    Raises:
        ValueError: An argument is out of range, the dataset has no rows, or a column's arrays differ in
            length and there is no transformation.
    """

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
        transformation: Transformation | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            rank,
            world_size,
            workers_count,
            reader_pool_type,
            inmemory_cache_all,
            transformation,
        )
        whole_number("start_row", start_row, 0)
        whole_number("window_bytes", window_bytes, 1)
        optional_whole_number("num_epochs", num_epochs, 1)
        optional_whole_number("shuffle_buffer_size", shuffle_buffer_size, 1)
        if not is_whole_number(seed):
            raise ValueError(f"seed must be an integer; got {seed!r}.")
        self.seed = int(seed)
        self.num_epochs = num_epochs
        self._shuffle, self._shuffle_buffer_size = shuffle, shuffle_buffer_size
        self._resizes = checked_resizes(resizes, start_row)

        fitting_rows = self._pipeline.rows_in(window_bytes)
        self._plan_for = partial(
            ReadPlan,
            dataset.group_rows,
            window_rows=(shuffle and shuffle_buffer_size) or fitting_rows,
            seed=self.seed,
            shuffle=shuffle,
            lanes=self._pipeline.lanes,
        )
        self._is_small = dataset.num_rows <= max(fitting_rows, shuffle_buffer_size or 0)
        self._keeps_share = inmemory_cache_all or (self._is_small and shuffle_buffer_size is None)
        holding = self._holding(world_size)
        plan = self._plan_for(rank=rank, world_size=world_size)
        self._rows: RankStream | None = RankStream(self._pipeline, dataset, plan, holding)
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
        self._start_row, self._stream = self._position.row, None
        self.last_row_consumed = self._steps_left == 0

    def reset(self) -> None:
        """Go on with the next `num_epochs` passes.

        Raises:
            NotImplementedError: The reader has not yielded its last batch.
        """
        if not self.last_row_consumed:
            super().reset()
        self._start_at(self._end_row)

    def stop(self) -> None:
        super().stop()
        self._rows = None

    def _holding(self, world_size: int) -> Holding:
        few_files = world_size == 1 or np.count_nonzero(self.dataset.group_rows) <= _MAX_SHARED_GROUPS
        if self._is_small and few_files:
            return Holding.EVERYTHING
        return Holding.SHARE if self._keeps_share else Holding.NOTHING

    def _start_at(self, row: int) -> None:
        self._start_row, self._position = row, Position(row, batches=self._position.batches)
        self._stream = None
        self.last_row_consumed = False
        if self.num_epochs is not None:
            rows = self.dataset.num_rows
            self._end_row = (row // rows + self.num_epochs) * rows
            self._steps_left = finite_steps(rows, self.num_epochs, self.batch_size, self.world_size, row)
            first, last = (rows_before(each, self.rank, self.world_size) for each in (row, self._end_row))
            self._position.rows_left = max(last - first, self._steps_left)

    def _blocks(self) -> Iterator[Rows]:
        stream, row, rows = self._rows, self._start_row, self.dataset.num_rows
        if stream is None:
            raise Stopped
        resizes = within_pass(self._resizes, row, rows)
        if not resizes:
            return stream.blocks(row, self.batch_size)
        size, pass_index = resizes[0].earlier_world_size, row // rows
        stretches = rest_of_pass(resizes, row, rows, self.rank, self.world_size)
        plan = self._plan_for(rank=0, world_size=size)
        rest = Remainder(self.dataset, plan, self._holding(size), pass_index, stretches)
        return stream.blocks((pass_index + 1) * rows, self.batch_size, rest)

    def _batches(self) -> Iterator[Rows]:
        blocks, tracker = self._blocks(), PositionTracker(self._position, self.world_size)
        if self._pipeline.transformation is None:
            finished = tracker.pieces(self._pipeline.finish(recut(blocks, self._sizes())))
            return tracker.batches(batch for batch, _ in finished)
        finished = tracker.pieces(self._pipeline.finish(recut(blocks, itertools.repeat(self.batch_size))))
        sizes = itertools.chain([self._position.skip], self._sizes())
        kept = recut(surviving(finished, self.dataset.num_rows), sizes)
        return tracker.batches(itertools.islice(kept, 1, None))

    def _sizes(self) -> Iterator[int]:
        if self._steps_left is None:
            return itertools.repeat(self.batch_size)
        return batch_sizes(self._position.rows_left, self._steps_left, self.batch_size)


def shuffles_whole(dataset: Dataset, shuffle_buffer_size: int | None, is_transformed: bool) -> bool:
    """Whether one permutation deals each pass of a `BatchReader`, for any number of ranks."""
    row_bytes = held_row_bytes(dataset, deferred_columns(dataset, is_transformed))
    is_small = dataset.num_rows <= (shuffle_buffer_size or max(1, int(WINDOW_BYTES / row_bytes)))
    return is_small and bool(np.count_nonzero(dataset.group_rows) <= _MAX_SHARED_GROUPS)


def _report_weak_shuffle(dataset: Dataset, window_rows: int, lanes: int) -> None:
    groups = np.count_nonzero(dataset.group_rows)
    if (groups < MAX_LANES or lanes < MIN_PIECES_PER_RANK) and dataset.group_rows.max() > window_rows:
        logger.warning(
            "The training data is in %d row group(s) too large to shuffle whole, so each batch draws on few "
            "stretches of it. If its rows are sorted, pass inmemory_cache_all=True or write smaller "
            "row groups.",
            groups,
        )


@public("data_loaders")
class ValidationReader(_Reader):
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
        transformation: Transformation | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            rank,
            world_size,
            workers_count,
            reader_pool_type,
            inmemory_cache_all,
            transformation,
        )
        optional_whole_number("steps", steps, 1)
        self.steps = steps or validation_steps(dataset.num_rows, batch_size, world_size)
        self.seed = 0
        self._rounds = ValidationRounds(
            self._pipeline, dataset, rank, world_size, batch_size, self.steps, inmemory_cache_all
        )

    def is_filler(self, step: int) -> bool:
        """Whether a delivered batch stands in for a missing one. `step` counts from the reader's start."""
        return step in self._rounds.fillers

    def _batches(self) -> Iterator[Rows]:
        return self._rounds.batches()
