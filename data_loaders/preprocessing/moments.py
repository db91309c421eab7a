"""A column's mean and standard deviation, from sums that are exact.

Floating-point sums depend on their order, and so on how rows are partitioned. Here each double is cut into
small whole numbers, whose sums and products float64 holds exactly, and the totals are Python integers.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from data_loaders.decode.arrow import Array

# A block's sum of products of two digits is below 2^53. For a longer one OpenBLAS would wake its threads.
_BLOCK_ROWS, _DIGIT_BITS = 10_000, 19
# The sums count units of 2^-1000. The part of a value that is smaller is left out.
_UNIT_BITS = 1000


class Moments(NamedTuple):
    """The number of finite values, their mean and their standard deviation, as `numpy.std` defines it."""

    rows: int
    mean: float
    std: float


@dataclass
class Sums:
    """The number, the sum and the sum of squares of the finite values so far."""

    rows: int = 0
    total: int = 0
    squares: int = 0

    def add(self, values: Array) -> None:
        for start in range(0, len(values), _BLOCK_ROWS):
            block = values[start : start + _BLOCK_ROWS]
            finite = np.isfinite(block)
            self._add_block(block.copy() if finite.all() else block[finite])

    def merge(self, other: "Sums") -> None:
        self.rows += other.rows
        self.total += other.total
        self.squares += other.squares

    def moments(self) -> Moments:
        """Round the exact mean and deviation once. With no values both are 0."""
        scale = max(self.rows, 1) << _UNIT_BITS
        spread = math.isqrt(self.rows * self.squares - self.total**2)
        return Moments(self.rows, self.total / scale, spread / scale)

    def _add_block(self, rest: Array) -> None:
        self.rows += len(rest)
        found: list[tuple[Array, int]] = []
        while len(rest) and (largest := max(rest.max(), -rest.min())) >= 2.0**-_UNIT_BITS:
            exponent = max(math.frexp(largest)[1] - _DIGIT_BITS, -_UNIT_BITS)
            digits, shift = np.trunc(rest * 2.0**-exponent), exponent + _UNIT_BITS
            rest -= digits * 2.0**exponent
            self.total += int(digits.sum()) << shift
            self.squares += int(digits.dot(digits)) << (2 * shift)
            self.squares += sum(int(digits.dot(other)) << (shift + its + 1) for other, its in found)
            found.append((digits, shift))
