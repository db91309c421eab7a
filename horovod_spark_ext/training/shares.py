"""A rank's share of a global batch, and the pieces in which a built-in loop runs it.

A forward or backward pass may need every rank, as a sharded network's does. So all ranks run the same number
of pieces, and one that lacks the rows for a piece runs a filler: rows of the same step, with no weight.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from data_loaders.decode.structs import Struct
from data_loaders.user_warnings import warn
from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.job import Job


class Piece(NamedTuple):
    """What one forward pass takes. A filler has 0 ``rows``, although its batch is not empty."""

    batch: Any
    rows: int


@dataclass(frozen=True)
class Share:
    """One rank's part in a step.

    Attributes:
        batch: The rank's rows, or a filler if it has none.
        rows: The number of its own rows.
        by_rank: The rows of every rank. It is empty without a global batch, where no share is.
        piece_count: The pieces that every rank runs. It is 0 if a transformation has dropped the whole step.
    """

    batch: Any
    rows: int
    by_rank: tuple[int, ...] = ()
    piece_count: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether every rank has rows, and runs them at once."""
        return self.piece_count == 1 and all(self.by_rank)

    def with_batch(self, batch: Any) -> Share:
        """Return the share with another form of its batch, in which a hook may have changed the rows."""
        return replace(self, batch=batch, rows=self.rows and row_count(batch))

    def pieces(self) -> list[Piece]:
        """Cut the batch into pieces that are equal to within a row."""
        if self.piece_count <= 1 or not self.rows:
            return [Piece(self.batch, self.rows)] * self.piece_count
        rows = row_count(self.batch)
        real = min(rows, self.piece_count)
        bounds = itertools.pairwise(rows * index // real for index in range(real + 1))
        pieces = [Piece(_cut(self.batch, slice(start, stop), rows), stop - start) for start, stop in bounds]
        return pieces + [Piece(pieces[0].batch, 0)] * (self.piece_count - real)


class Shares:
    """Finds each step's ``Share``. All ranks must make the same calls.

    Args:
        job: The fit.
        collectives: They carry the ranks' row counts and the fillers.
        pack: Makes a batch fit to send to another rank.
        unpack: Undoes that on this rank.

    Attributes:
        piece_rows: The most rows in a piece, or None if a share is never cut.
    """

    def __init__(
        self,
        job: Job,
        collectives: Collectives,
        pack: Callable[[Any], Any] = copy.copy,
        unpack: Callable[[Any], Any] = copy.copy,
    ) -> None:
        self._job, self._collectives, self._pack, self._unpack = job, collectives, pack, unpack
        self._is_global = job.reader_options.global_batch_size is not None
        self._by_rank: tuple[int, ...] = ()
        may_exceed = job.step_rows_vary or job.reader_options.batch_size > (job.piece_rows or 0)
        self.piece_rows = job.piece_rows if may_exceed else None

    @property
    def has_one_pass(self) -> bool:
        """Whether every step is known to have exactly one piece."""
        return self.piece_rows is None and not (self._is_global and self._job.step_rows_vary)

    def keep_whole(self, step: str) -> None:
        """Cut no share, because the user's code in ``step`` cannot be run on a part of one."""
        share = self._job.reader_options.batch_size
        if self.piece_rows is not None and self.piece_rows < share and self._collectives.rank == 0:
            warn(
                f"batch_size={self.piece_rows} has no effect on training: {step} gets a worker's whole share "
                f"of global_batch_size, up to {share:,} rows. For smaller batches, divide global_batch_size "
                "by a number, and accumulate that many of them."
            )
        self.piece_rows = None

    def of(self, batch: Any) -> Share:
        """Describe the step in which this rank has drawn ``batch``."""
        rows = row_count(batch)
        if not self._is_global:
            return Share(batch, rows)
        if self._job.step_rows_vary or not self._by_rank:
            self._by_rank = tuple(self._collectives.allgather_object(rows))
        most = max(self._by_rank)
        share = Share(batch, rows, self._by_rank, -(-most // (self.piece_rows or most or 1)))
        if not most or all(self._by_rank):
            return share
        # Rows of another step would wake rows of a sparse optimizer's state that one process leaves alone.
        donor = self._by_rank.index(most)
        sent = self._pack(share.pieces()[0].batch) if self._collectives.rank == donor else None
        filler = self._collectives.broadcast_object(sent, donor)
        return share if rows else Share(self._unpack(filler), 0, share.by_rank, share.piece_count)

    def sample(self, feed: Feed, convert: Callable[[Any], Any] = copy.copy) -> Any:
        """Return a first piece that has rows, to try the network on. The feed keeps its place.

        Raises:
            ValueError: If a whole pass gives no row.
        """
        if not self._is_global:
            return convert(feed.peek())
        options = self._job.reader_options
        for item in self.upcoming(feed, options.train.num_rows // options.step_rows + 2):
            if pieces := self.of(convert(item)).pieces():
                return pieces[0].batch
        raise ValueError("The transformation or the loader has dropped every training row. Keep some.")

    def upcoming(self, feed: Feed, steps: int) -> Iterator[Any]:
        """Look at the batches of the next ``steps``. First pass the present one through ``kept``."""
        return itertools.islice(feed.upcoming(self.kept), steps)

    def kept(self, batch: Any) -> Any:
        """Return a batch that outlasts the next one, for which a user's loader may reuse its memory."""
        return copy.deepcopy(batch) if self._job.has_custom_batches else batch


def row_count(batch: Any) -> int:
    """Count the rows of a dict of columns, or of a tuple that starts with such a dict or with a tensor."""
    while isinstance(batch, list | tuple) and batch:
        batch = batch[0]
    if isinstance(batch, Mapping) and batch:
        batch = next(iter(batch.values()))
        if isinstance(batch, Mapping | tuple):
            return row_count(batch)
    try:
        return len(batch)
    except TypeError:
        return 1


def _cut(item: Any, part: slice, rows: int, *, is_column: bool = False) -> Any:
    """Take a part of the ``rows`` of each column in a batch. Scalars stay as they are."""
    if isinstance(item, Mapping):
        columns = {name: _cut(each, part, rows, is_column=True) for name, each in item.items()}
        return Struct(columns) if isinstance(item, Struct) else columns
    # A list has a value for each row if it has a name or holds text. Otherwise it holds columns.
    is_list_of_rows = isinstance(item, list) and (is_column or isinstance(next(iter(item), ""), str | bytes))
    if isinstance(item, list | tuple) and not is_list_of_rows:
        parts = [_cut(each, part, rows) for each in item]
        return type(item)(parts) if type(item) in (list, tuple) else type(item)(*parts)
    if not is_list_of_rows and not len(getattr(item, "shape", ())):
        return item
    if len(item) != rows:
        raise ValueError(
            f"A batch of {rows} rows has a column of length {len(item)}, so it cannot be cut into pieces of "
            "batch_size rows. Give each column a value for each row, or leave batch_size out."
        )
    return item[part]
