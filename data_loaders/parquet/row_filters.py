"""Rules that leave rows out as they are read, so that no file is rewritten.

Each gives the same rows however a row group is cut into chunks.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array
from data_loaders.decode.values import decode_scalars, rows_with_nulls

_BLOCK_ROWS = 16_384


class RowFilter(Protocol):
    @property
    def columns(self) -> tuple[str, ...]:
        """The stored columns that `keep` looks at."""

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        """A mask for the chunk, which begins at row `start` of what earlier filters left of the group."""


@dataclass(frozen=True)
class WithoutNulls:
    columns: tuple[str, ...]

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        kept = np.ones(chunk.num_rows, bool)
        for name in self.columns:
            kept &= ~rows_with_nulls(chunk.column(name))
        return kept


@dataclass(frozen=True)
class ByFlag:
    """The rows where a column is positive or true, or else the others."""

    columns: tuple[str]
    validation: bool

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        values = flags(chunk.column(self.columns[0]))
        return values > 0 if self.validation else values == 0


def flags(array: pa.Array) -> Array:
    """A validation column as floats, with NaN for nulls."""
    if pa.types.is_integer(array.type):
        array = array.cast(pa.float64(), safe=False)
    return decode_scalars("validation", array, np.dtype(np.float64), np.nan)


class ByFraction:
    """A seeded choice of exactly `chosen` rows, or else the others.

    Each block of a row group holds its share of the choice, so counts need no reading and no large mask.
    """

    columns: tuple[str, ...] = ()

    def __init__(self, group_rows: Array, chosen: int, seed: int, validation: bool) -> None:
        self._group_rows = group_rows
        self._total = int(group_rows.sum())
        self._chosen = chosen
        self._seed = seed % 2**64
        self._validation = validation
        # Shares are rounded along a shuffled order, or one-row files would be chosen at regular intervals.
        order = np.random.default_rng((self._seed, 0)).permutation(len(group_rows))
        self._origins = np.empty_like(group_rows)
        self._origins[order] = np.cumsum(group_rows[order]) - group_rows[order]

    def __repr__(self) -> str:
        return f"ByFraction({self._chosen} of {self._total}, {self._seed}, {self._validation})"

    def group_rows(self) -> Array:
        origins = self._origins.astype(object)  # The products can pass 64 bits.
        chosen: Array = self._share(origins, origins + self._group_rows.astype(object)).astype(np.int64)
        return chosen if self._validation else self._group_rows - chosen

    def keep(self, chunk: pa.RecordBatch, group: int, start: int) -> Array:
        blocks = range(start // _BLOCK_ROWS, (start + chunk.num_rows - 1) // _BLOCK_ROWS + 1)
        chosen = np.concatenate([self._block(group, block) for block in blocks])
        kept: Array = chosen[start % _BLOCK_ROWS :][: chunk.num_rows] == self._validation
        return kept

    def _share(self, start: Any, stop: Any) -> Any:
        return stop * self._chosen // self._total - start * self._chosen // self._total

    def _block(self, group: int, block: int) -> Array:
        rows = min(_BLOCK_ROWS, int(self._group_rows[group]) - block * _BLOCK_ROWS)
        start = int(self._origins[group]) + block * _BLOCK_ROWS
        generator = np.random.default_rng((self._seed, 1, group, block))
        chosen = np.zeros(rows, bool)
        chosen[generator.choice(rows, self._share(start, start + rows), replace=False, shuffle=False)] = True
        return chosen
