"""Decoded columns of fixed width, held a row at a time, and choices of their rows that copy nothing yet.

A reader shuffles, cuts and joins only row numbers. The values are copied once, when a batch is gathered.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from data_loaders.decode.arrow import Array

SELECTED = "\0selected"  # The key under which a `Selection` stands for its columns among the others.


class Block(NamedTuple):
    """What one array holds: a column of arrays, or scalar columns of one type, side by side."""

    names: tuple[str, ...]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # Of a row.
    has_scalars: bool


def blocks_of(columns: Iterable[Any]) -> list[Block]:
    """Arrange these `Column`s, so that one NumPy call serves all the scalars of a type."""
    blocks = []
    scalars: dict[np.dtype[Any], list[str]] = {}
    for column in columns:
        if column.shape:
            blocks.append(Block((column.name,), column.dtype, tuple(n or 0 for n in column.shape), False))
        else:
            scalars.setdefault(column.dtype, []).append(column.name)
    return blocks + [Block(tuple(names), dtype, (len(names),), True) for dtype, names in scalars.items()]


@dataclass(frozen=True, slots=True)
class Selection:
    """The rows `numbers` of `arrays`, which has an array for each block."""

    blocks: Sequence[Block]
    arrays: Sequence[Array]
    numbers: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: slice | Array) -> "Selection":
        return Selection(self.blocks, self.arrays, self.numbers[index])

    @staticmethod
    def gather(parts: Sequence["Selection"]) -> Iterator[dict[str, Array]]:
        """Copy the parts' rows in one go, and give each part's columns as contiguous arrays."""
        whole, stop = Selection.concatenate(parts), 0
        arrays = [
            np.ascontiguousarray(values.T) if block.has_scalars else values
            for block, values in zip(whole.blocks, whole.by_block(), strict=True)
        ]
        for part in parts:
            start, stop = stop, stop + len(part)
            columns: dict[str, Array] = {}
            for block, values in zip(whole.blocks, arrays, strict=True):
                if block.has_scalars:
                    columns.update(zip(block.names, values[:, start:stop], strict=True))
                else:
                    columns[block.names[0]] = values[start:stop]
            yield columns

    @staticmethod
    def concatenate(parts: Sequence["Selection"]) -> "Selection":
        """The parts end to end. Rows are copied only if they come from different arrays."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if all(part.arrays is first.arrays for part in parts):
            return Selection(first.blocks, first.arrays, np.concatenate([part.numbers for part in parts]))
        arrays = [np.concatenate(each) for each in zip(*(part.by_block() for part in parts), strict=True)]
        return Selection(first.blocks, arrays, np.arange(sum(map(len, parts))))

    def by_block(self) -> list[Array]:
        return [array.take(self.numbers, 0) for array in self.arrays]
