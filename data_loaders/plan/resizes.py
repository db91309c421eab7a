"""The rest of a pass in which the number of ranks has changed.

What the pass's first ranks had left is laid end to end, in the order that they would have delivered it, and
cut into the new ranks' shares. A further change does the same with those. So a rank's rows are always a few
stretches of the first ranks' streams, mixed as they were, and finding them takes no look at any row group.
"""

from collections.abc import Iterable
from typing import NamedTuple

from data_loaders.arguments import whole_number
from data_loaders.plan.read_plan import Lane, RowRange, rows_before


class Resize(NamedTuple):
    row: int
    earlier_world_size: int


class Stretch(NamedTuple):
    """The rows that one of a pass's first ranks would have delivered from `start` to `stop`."""

    rank: int
    start: int
    stop: int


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
    lane, shares, stop = Lane.of(left), [], 0
    for rank in range(size):
        stop += _rows_between(dealt_at, end, rank, size)
        shares.append(list(lane.between(stop - _rows_between(row, end, rank, size), stop)))
    return shares


def _rows_between(start: int, stop: int, rank: int, world_size: int) -> int:
    return rows_before(stop, rank, world_size) - rows_before(start, rank, world_size)
