"""The rest of a pass in which the number of ranks has changed.

What the pass's first ranks had left is laid end to end, in the order that they would have delivered it, and
cut into the new ranks' shares. A further change does the same with those. So a rank's rows are always a few
stretches of the first ranks' streams, mixed as they were, and finding them takes no look at any row group.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from data_loaders.arguments import whole_number
from data_loaders.decode.arrow import Array
from data_loaders.plan.read_plan import Holding, Lane, ReadPlan, RowRange, Window, picking, rows_before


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
                yield picking(plan.held_ranges(), plan.held_order(self.pass_index)[start:stop])

    def numbers(self) -> Iterator[Array]:
        """The same rows by their numbers, for a rank that holds every row."""
        if self.plan.holding is Holding.EVERYTHING:
            for rank, start, stop in self.stretches:
                yield self.plan.of_rank(rank).held_order(self.pass_index)[start:stop]
        else:
            yield from (self.plan.numbers([window]) for window in self.windows())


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


def within_pass(resizes: list[Resize], start_row: int, num_rows: int) -> list[Resize]:
    """The changes that came after the pass of `start_row` had begun."""
    return [entry for entry in resizes if entry.row > start_row - start_row % num_rows]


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
