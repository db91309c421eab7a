"""Which rows a rank reads, and in what order. Everything here is a pure function of its arguments.

The global stream is pass after pass over the R rows. Position g of it belongs to rank g mod N, so when every
rank has taken the same number of rows, together they have taken a prefix of the stream. That is what makes
rows fair, and what lets one number, the length of the prefix, say where to resume.

If the number of ranks changes during a pass, what its first ranks had left is laid end to end, in the order
that they would have delivered it, and cut into the new ranks' shares. A further change does the same with
those. So a rank's rows are always a few stretches of the first ranks' streams, mixed as they were, and
finding them takes no look at any row group.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from data_loaders.arguments import whole_number
from data_loaders.decode.arrow import Array

MAX_LANES = 16
# Parquet cannot be entered in the middle of a row group, so each further piece of one costs a skip.
MIN_PIECES_PER_RANK = 4

_LAYOUT, _LANES, _WINDOW, _DEAL, _PINNED = range(5)


class RowRange(NamedTuple):
    """Rows of one row group. If it `continues`, a later window reads on from `stop`."""

    group: int
    start: int
    stop: int
    continues: bool = False


class Span(NamedTuple):
    """The places `start` to `stop` in one rank's endless stream."""

    rank: int = 0
    world_size: int = 1
    start: int = 0
    stop: int = 0

    @property
    def rows(self) -> int:
        return self.stop - self.start


# Takes the rows that would fill a span, as positions in those that are held, and returns them in a new order.
Reorder = Callable[[Array, Span], Array]


def as_they_are(rows: Array, span: Span) -> Array:
    return rows


class Window(NamedTuple):
    """Ranges laid end to end. Row i of them is delivered at `places[i]`, or at i if that is None."""

    ranges: list[RowRange]
    places: Array | None
    skip: int = 0  # The delivered rows that a resume leaves out.
    until: int | None = None  # Where delivery ends early. No later window reads on from this one.
    span: Span = Span()  # What a training window would deliver without `skip` and `until`.
    # In place of `skip` and `until`: the ascending positions of the only rows to deliver, which `places` then
    # refers to. The ranges are still read to their ends.
    picked: Array | None = None

    @property
    def rows(self) -> int:
        return sum(piece.stop - piece.start for piece in self.ranges)


class Holding(Enum):
    """What a rank keeps in memory, which also decides the order of its rows."""

    NOTHING = auto()
    SHARE = auto()
    EVERYTHING = auto()


def finite_steps(num_rows: int, num_epochs: int, batch_size: int, world_size: int, start_row: int = 0) -> int:
    """The batches that every rank yields in `num_epochs` passes, counted from the pass of `start_row`."""
    rows = num_epochs * num_rows - start_row % num_rows if num_rows and num_epochs else 0
    return -(-rows // (batch_size * world_size))


def finite_position(start_row: int, end_row: int, steps: int, batch_size: int, world_size: int) -> int:
    """The `start_row` that resumes a finite stream `steps` batches after this one.

    Ranks that would run out keep a row back for the last step, which so has at least one for each rank.
    """
    row = start_row + steps * batch_size * world_size
    if row >= end_row:
        return end_row
    return min(row, end_row - world_size) if steps and batch_size > 1 else row


def validation_steps(num_rows: int, batch_size: int, world_size: int) -> int:
    """The batches that every rank needs for all ranks together to see each row once."""
    return -(-num_rows // (batch_size * world_size))


def rows_before(position: int, rank: int, world_size: int) -> int:
    """How many of the global stream's first `position` rows are this rank's."""
    return (position + world_size - 1 - rank) // world_size


def batch_sizes(rows: int, steps: int, batch_size: int) -> Iterator[int]:
    """`rows` cut into `steps` batches, full ones first. None is empty unless rows are fewer than steps."""
    for later_steps in range(steps - 1, -1, -1):
        size = min(batch_size, rows, max(rows - later_steps, 1))
        rows -= size
        yield size


def whole_groups(group_rows: Array) -> list[RowRange]:
    """A range for each row group that has rows."""
    return [RowRange(group, 0, rows) for group, rows in enumerate(group_rows.tolist()) if rows]


def stored_share(group_rows: Array, rank: int, world_size: int) -> list[RowRange]:
    """A rank's contiguous share of the rows. Shares are equal to within one row."""
    return ReadPlan(group_rows, rank=rank, world_size=world_size, window_rows=1, shuffle=False).share(0)


def in_order(ranges: list[RowRange], rows: int, window_rows: int) -> Iterator[Window]:
    """The first `rows` rows of the ranges, as unshuffled windows."""
    lane = Lane(ranges)
    for start in range(0, rows, window_rows):
        pieces = list(lane.between(start, min(start + window_rows, rows)))
        if start + window_rows >= rows:
            pieces[-1] = pieces[-1]._replace(continues=False)
        yield Window(pieces, None)


def cut_groups(group_rows: Array, longest: int) -> tuple[Array, Array, Array]:
    """The row group, start and stop of each piece, when no piece may have more than `longest` rows."""
    counts = -(-group_rows // max(longest, 1))
    groups = np.repeat(np.arange(len(group_rows)), counts)
    index = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    size, count = group_rows[groups], counts[groups]
    return groups, size * index // count, size * (index + 1) // count


@dataclass(eq=False)
class ReadPlan:
    """One rank's part of every pass.

    Row groups (cut into pieces where they are few) are shuffled, laid end to end and cut into the ranks'
    shares. A share is divided into lanes that come from different parts of the dataset. Each window takes the
    next rows of every lane and shuffles them, so that sorted data gives mixed batches, while each lane is
    read only forwards.
    """

    group_rows: Sequence[int] | Array
    _: KW_ONLY
    rank: int
    world_size: int
    window_rows: int
    seed: int = 0
    shuffle: bool = True
    lanes: int = MAX_LANES
    holding: Holding = Holding.NOTHING

    def __post_init__(self) -> None:
        sizes = np.asarray(self.group_rows, np.int64)
        self._edges = np.concatenate([[0], np.cumsum(sizes)])
        self.num_rows = int(self._edges[-1])
        self.lanes = min(self.lanes, self.window_rows)

        pieces = self.world_size * MIN_PIECES_PER_RANK if self.shuffle else 1
        self._groups, self._starts, self._stops = cut_groups(sizes, -(-self.num_rows // pieces))
        # The latest of each, which the plans of `of_rank` share.
        self._layouts: dict[int, tuple[Array, Array]] = {}
        self._deals: dict[int, Array] = {}

    def of_rank(self, rank: int) -> "ReadPlan":
        """Another rank's plan, without the work that is the same for all ranks."""
        plan = copy.copy(self)
        plan.rank = rank
        return plan

    def rows_in(self, pass_index: int) -> int:
        return self._before(pass_index + 1) - self._before(pass_index)

    def passes(self, start_row: int) -> Iterator[tuple[int, int]]:
        """For ever, the passes in which this rank has rows left, each with the number already taken."""
        taken = rows_before(start_row, self.rank, self.world_size)
        while True:
            pass_index = (taken * self.world_size + self.rank) // self.num_rows
            yield pass_index, taken - self._before(pass_index)
            taken = self._before(pass_index + 1)

    def share(self, pass_index: int) -> list[RowRange]:
        """This rank's rows of a pass, in stored order."""
        start = self._share_start(pass_index)
        return self._cut(pass_index, start, start + self.rows_in(pass_index))

    def windows(self, pass_index: int, skip: int = 0, until: int | None = None) -> Iterator[Window]:
        """The share in windows of `window_rows` at most: those that deliver its rows `skip` to `until`."""
        rows = self.rows_in(pass_index)
        count = -(-rows // self.window_rows)
        lanes = self._into_lanes(self.share(pass_index), pass_index, rows) if count else []
        lengths = [int(lane.edges[-1]) for lane in lanes]
        for index in range(count):
            start, stop = rows * index // count, rows * (index + 1) // count
            if stop <= skip:
                continue
            spans = zip(lanes, apportion(start, lengths), apportion(stop, lengths), strict=True)
            ranges = [piece for lane, first, last in spans for piece in lane.between(first, last)]
            places = None
            if self.shuffle:
                places = self._generator(_WINDOW, pass_index, self.rank, index).permutation(stop - start)
            span = self.span(pass_index, start, stop)
            if until is not None and until <= stop:
                yield Window(ranges, places, max(skip - start, 0), until - start, span)
                return
            yield Window(ranges, places, max(skip - start, 0), None, span)

    def span(self, pass_index: int, start: int, stop: int) -> Span:
        """Where this rank's rows `start` to `stop` of a pass lie in its stream."""
        before = self._before(pass_index)
        return Span(self.rank, self.world_size, before + start, before + stop)

    def numbers(self, windows: Iterable[Window], reorder: Reorder = as_they_are) -> Array:
        """The rows that the windows deliver, by their numbers in stored order."""
        parts = [np.empty(0, np.int64)]
        for window in windows:
            rows = np.concatenate([self._edges[r.group] + np.arange(r.start, r.stop) for r in window.ranges])
            rows = rows if window.places is None else rows[np.argsort(window.places)]
            parts.append(reorder(rows, window.span)[window.skip : window.until])
        return np.concatenate(parts)

    def held_ranges(self) -> list[RowRange]:
        """The rows that the rank keeps in memory. A share is R // N of its own, then the R % N spare ones."""
        if self.holding is Holding.EVERYTHING:
            return whole_groups(np.diff(self._edges))
        own = self.num_rows // self.world_size
        spare = self._cut(0, own * self.world_size, self.num_rows)
        return self._cut(0, own * self.rank, own * (self.rank + 1)) + spare

    def held_order(self, pass_index: int, reorder: Reorder = as_they_are) -> Array:
        """This rank's rows of a pass, as positions in `held_ranges`."""
        turn = (self.rank - pass_index * self.num_rows) % self.world_size
        span = self.span(pass_index, 0, self.rows_in(pass_index))
        if self.holding is Holding.SHARE:
            # The spare rows go to other ranks in each pass.
            own, spare = divmod(self.num_rows, self.world_size)
            rows = np.append(np.arange(own), own + turn) if turn < spare else np.arange(own)
            generator = self._generator(_PINNED, pass_index, self.rank)
            return reorder(generator.permutation(rows) if self.shuffle else rows, span)
        if not self.shuffle or self.num_rows > self.window_rows:
            return reorder(self.numbers(self.windows(pass_index)), span)
        # The dataset fits in one window, so one permutation of all its rows is dealt to the ranks in turn.
        if pass_index not in self._deals:
            self._deals.clear()
            rows = self._generator(_DEAL, pass_index).permutation(self.num_rows)
            whole = Span(start=pass_index * self.num_rows, stop=(pass_index + 1) * self.num_rows)
            self._deals[pass_index] = reorder(rows, whole)
        return self._deals[pass_index][turn :: self.world_size]

    def _before(self, pass_index: int) -> int:
        return rows_before(pass_index * self.num_rows, self.rank, self.world_size)

    def _share_start(self, pass_index: int) -> int:
        def lower_ranks(position: int) -> int:
            return position // self.world_size * self.rank + min(position % self.world_size, self.rank)

        return lower_ranks((pass_index + 1) * self.num_rows) - lower_ranks(pass_index * self.num_rows)

    def _generator(
        self, purpose: int, pass_index: int, rank: int = 0, window: int = 0
    ) -> np.random.Generator:
        return np.random.default_rng((purpose, pass_index, rank, window, self.seed % 2**64))

    def _layout(self, pass_index: int) -> Array:
        """The order of the pieces. Every N neighbours go to N different ranks, as far as sizes allow."""
        count = len(self._groups)
        if not self.shuffle:
            return np.arange(count)
        generator = self._generator(_LAYOUT, pass_index)
        grid = np.arange(-(-count // self.world_size) * self.world_size).reshape(-1, self.world_size)
        order = generator.permuted(generator.permuted(grid, axis=1).T, axis=1).ravel()
        return order[order < count]

    def _cut(self, pass_index: int, start: int, stop: int) -> list[RowRange]:
        if start == stop:
            return []
        if pass_index not in self._layouts:
            order = self._layout(pass_index)
            self._layouts.clear()
            self._layouts[pass_index] = order, np.cumsum((self._stops - self._starts)[order])
        order, stops = self._layouts[pass_index]
        first, last = np.searchsorted(stops, [start, stop - 1], side="right")
        pieces = order[first : last + 1]
        piece_starts, piece_stops = self._starts[pieces], self._stops[pieces]
        piece_starts[0] = piece_stops[0] - (stops[first] - start)
        piece_stops[-1] -= stops[last] - stop
        columns = (self._groups[pieces].tolist(), piece_starts.tolist(), piece_stops.tolist())
        return sorted(RowRange(*values) for values in zip(*columns, strict=True))

    def _into_lanes(self, share: list[RowRange], pass_index: int, rows: int) -> list["Lane"]:
        if not self.shuffle or rows <= self.window_rows:
            return [Lane(share)]
        lanes: list[list[RowRange]] = [[] for _ in range(self.lanes)]
        position = 0
        for piece in share:
            size = piece.stop - piece.start
            lanes[(2 * position + size) * self.lanes // (2 * rows)].append(piece)
            position += size
        generator = self._generator(_LANES, pass_index, self.rank)
        return [Lane([lane[i] for i in generator.permutation(len(lane))]) for lane in lanes if lane]


class Lane:
    """Ranges laid end to end."""

    def __init__(self, pieces: list[RowRange]) -> None:
        self.pieces = pieces
        self.edges = np.cumsum([0, *(piece.stop - piece.start for piece in pieces)])

    def between(self, start: int, stop: int) -> Iterator[RowRange]:
        index = int(np.searchsorted(self.edges, start, side="right")) - 1
        while start < stop:
            piece = self.pieces[index]
            first = piece.start + start - int(self.edges[index])
            last = min(piece.stop, first + stop - start)
            yield RowRange(piece.group, first, last, last < piece.stop)
            start += last - first
            index += 1


def apportion(rows: int, lengths: Sequence[int]) -> list[int]:
    """`rows` divided in proportion to the lanes' lengths. The sum is exact, and more rows never give less."""
    total = sum(lengths)
    parts = []
    for length in lengths:
        parts.append(rows * length // total)
        rows -= parts[-1]
        total -= length
    return parts


class Resize(NamedTuple):
    row: int
    earlier_world_size: int


class Stretch(NamedTuple):
    """The rows that one of a pass's first ranks would have delivered from `start` to `stop`."""

    rank: int
    start: int
    stop: int


class Remainder(NamedTuple):
    """A rank's rows in the rest of a resized pass. `plan` is that of the pass's first ranks."""

    plan: ReadPlan
    pass_index: int
    stretches: Sequence[Stretch] = ()

    def windows(self) -> Iterator[Window]:
        for rank, start, stop in self.stretches:
            plan = self.plan.of_rank(rank)
            if plan.holding is Holding.NOTHING:
                yield from plan.windows(self.pass_index, start, stop)
            else:
                # The window has all that the rank held, and delivers only the stretch, in its order.
                ranges, order = plan.held_ranges(), plan.held_order(self.pass_index)
                places = np.full(Window(ranges, None).rows, len(order))
                places[order] = np.arange(len(order))
                yield Window(ranges, places, start, stop, plan.span(self.pass_index, 0, len(order)))

    def numbers(self, reorder: Reorder = as_they_are) -> Iterator[Array]:
        """The same rows by their numbers, for a rank that holds every row."""
        if self.plan.holding is Holding.EVERYTHING:
            for rank, start, stop in self.stretches:
                yield self.plan.of_rank(rank).held_order(self.pass_index, reorder)[start:stop]
        else:
            yield from (self.plan.numbers([window], reorder) for window in self.windows())


def checked_resizes(resizes: Iterable[tuple[int, int]], start_row: int) -> list[Resize]:
    try:
        entries = [
            Resize(whole_number("row", row, 0), whole_number("earlier_world_size", size, 1))
            for row, size in resizes
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"resizes must be pairs of (row, earlier_world_size); got {resizes!r}: {error}"
        ) from None
    rows = [*(entry.row for entry in entries), start_row]
    if rows != sorted(rows):
        raise ValueError(
            f"resizes must be in the order of their rows, and none after start_row ({start_row}); "
            f"got {resizes!r}."
        )
    return entries


def rest_of_pass(
    resizes: list[Resize], start_row: int, num_rows: int, rank: int, world_size: int
) -> list[Stretch]:
    """A rank's rows from `start_row` to the end of its pass. `resizes` are that pass's, one or more."""
    dealt_at = start_row - start_row % num_rows
    end = dealt_at + num_rows
    first_size = resizes[0].earlier_world_size
    # To a lane, each rank's stream is a row group.
    left = [RowRange(each, 0, _rows_between(dealt_at, end, each, first_size)) for each in range(first_size)]
    for row, size in resizes:
        shares = _untaken(left, dealt_at, row, end, size)
        left, dealt_at = [piece for share in shares for piece in share], row
    share = _untaken(left, dealt_at, start_row, end, world_size)[rank]
    return [Stretch(piece.group, piece.start, piece.stop) for piece in share]


def _untaken(left: list[RowRange], dealt_at: int, row: int, end: int, size: int) -> list[list[RowRange]]:
    """What each of `size` ranks still has at `row`, if `left` was divided among them at `dealt_at`."""
    lane, shares, stop = Lane(left), [], 0
    for rank in range(size):
        stop += _rows_between(dealt_at, end, rank, size)
        shares.append(list(lane.between(stop - _rows_between(row, end, rank, size), stop)))
    return shares


def _rows_between(start: int, stop: int, rank: int, world_size: int) -> int:
    return rows_before(stop, rank, world_size) - rows_before(start, rank, world_size)
