"""How far a training reader has come, also under a transformation that drops or adds rows."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from data_loaders.rows import Rows, count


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
            self._pieces.append((count(piece), given))
            yield piece, given

    def batches(self, batches: Iterable[Rows]) -> Iterator[Rows]:
        at = self.position
        for batch in batches:
            rows = count(batch)
            at.batches, at.skip, at.rows_left = at.batches + 1, at.skip + rows, max(at.rows_left - rows, 0)
            while self._pieces and self._pieces[0][0] <= at.skip:
                kept, given = self._pieces.popleft()
                at.skip, at.row = at.skip - kept, at.row + given * self.world_size
            yield batch
