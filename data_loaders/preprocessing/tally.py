"""Counts a column's distinct values in bounded memory.

Counts are exact up to `MOST_DISTINCT` values. Beyond that this is the mergeable Misra-Gries summary (Agarwal
et al., "Mergeable Summaries", 2012): it keeps every value whose share is above 1 / `MOST_DISTINCT`, and
knows by how much its counts may be too low. Where that leaves the vocabulary open, the candidates are counted
again. So a vocabulary never depends on how the rows were partitioned.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import Array, as_arrow, as_numpy

MOST_DISTINCT = 250_000

# Every count hashes the known values again, so new ones are gathered first.
_WAITING_ROWS, _WAITING_BYTES = 1 << 19, 16 << 20


@dataclass
class Tally:
    """Distinct values and their counts. Call `flush` before reading either.

    Attributes:
        rows, missing: How many values were added, and how many more were null or NaN.
        error: The most by which a count is too low. It is above 0 once there are too many values.
        is_closed: Whether only the values that it already has are counted.
    """

    values: pa.Array = field(default_factory=lambda: pa.nulls(0))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    rows: int = 0
    missing: int = 0
    error: int = 0
    is_closed: bool = False
    _waiting: list[pa.Array] = field(default_factory=list)
    _merging: list["Tally"] = field(default_factory=list)
    _waiting_rows: int = 0
    _waiting_bytes: int = 0

    def add(self, values: pa.Array, missing: int) -> None:
        self.rows, self.missing = self.rows + len(values), self.missing + missing
        if len(values):
            # A copy does not keep the other columns of its batch in memory.
            self._waiting.append(pa.concat_arrays([values]))
            self._waiting_rows += len(values)
            self._waiting_bytes += self._waiting[-1].nbytes
        if self._waiting_rows >= _WAITING_ROWS or self._waiting_bytes >= _WAITING_BYTES + self.values.nbytes:
            self.flush()

    def flush(self) -> None:
        merging, self._merging = self._merging, []
        if merging:
            places = self._admit([each.values for each in merging])
            np.add.at(self.counts, places, np.concatenate([each.counts for each in merging]))
            self._shrink()
        waiting, self._waiting, self._waiting_rows, self._waiting_bytes = self._waiting, [], 0, 0
        if waiting and self.is_closed:
            places = pc.index_in(pa.concat_arrays(waiting), value_set=self.values).drop_null()
            self.counts = self.counts + np.bincount(as_numpy(places), minlength=len(self.values))
        elif waiting:
            places = self._admit(waiting)
            self.counts += np.bincount(places, minlength=len(self.values))
            self._shrink()

    def merge(self, other: "Tally") -> None:
        other.flush()
        self.rows, self.missing = self.rows + other.rows, self.missing + other.missing
        self.error += other.error
        if len(other.values):
            self._merging.append(other)
        if sum(len(each.values) for each in self._merging) >= _WAITING_ROWS:
            self.flush()

    def keep_frequent(self, fewest_rows: int, most_values: int) -> None:
        """Keep, in ascending order, the most frequent values that are not rare. A tie goes to the lower one.

        If the counts are too rough to tell, every candidate is kept and `error` stays above 0.
        """
        self.flush()
        if self.error:
            fewest_rows = max(fewest_rows, self.rows // MOST_DISTINCT + 1)
        self._take(np.flatnonzero(self.counts + self.error >= fewest_rows))
        if self.error and (len(self.values) > most_values or (self.counts < fewest_rows).any()):
            return
        self.error = 0
        if len(self.values):
            self._take(as_numpy(pc.array_sort_indices(self.values)))
            self._take(np.sort(np.argsort(-self.counts, kind="stable")[:most_values]))

    def to_recount(self) -> "Tally":
        """An empty tally of just these values."""
        return Tally(self.values, np.zeros_like(self.counts), is_closed=True)

    def _admit(self, arrays: list[pa.Array]) -> Array:
        """Add the new values, with a count of 0, and return the place of each of the arrays' values."""
        known = len(self.values)
        encoded = pa.concat_arrays([self.values, *arrays] if known else arrays).dictionary_encode()
        places, counts = as_numpy(encoded.indices), np.zeros(len(encoded.dictionary), np.int64)
        counts[places[:known]] = self.counts
        self.values, self.counts = encoded.dictionary, counts
        return places[known:]

    def _shrink(self) -> None:
        if len(self.counts) > MOST_DISTINCT:
            cut = int(np.partition(self.counts, -MOST_DISTINCT - 1)[-MOST_DISTINCT - 1])
            self.error += cut
            self.counts -= cut
            self._take(np.flatnonzero(self.counts > 0))

    def _take(self, places: Array) -> None:
        self.values, self.counts = self.values.take(as_arrow(places)), self.counts[places]
