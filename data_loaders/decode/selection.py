"""Decoded columns of fixed width, held a row at a time, and choices of their rows that copy nothing yet.

A reader shuffles, cuts and joins only row numbers. The values are copied once, when a batch is gathered.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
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


@dataclass(slots=True)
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
        if not parts or not parts[0].blocks:
            return ({} for _ in parts)
        if len({len(part.numbers) for part in parts}) > 1:
            return chain.from_iterable(Selection.gather(list(run)) for _, run in groupby(parts, len))
        whole = Selection.concatenate(parts)
        # Each array is indexed by part, column and row. Turning a part at a time stays in the CPU's cache.
        arrays = []
        for block, values in zip(whole.blocks, whole.by_block(), strict=True):
            values = values.reshape(len(parts), len(parts[0]), *block.shape)
            arrays.append(
                np.ascontiguousarray(values.swapaxes(1, 2)) if block.has_scalars else values[:, None]
            )
        names = [name for block in whole.blocks for name in block.names]
        return (dict(zip(names, chain(*part), strict=True)) for part in zip(*arrays, strict=True))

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
