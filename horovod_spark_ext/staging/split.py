"""Which rows a validation fraction takes."""

from __future__ import annotations

import hashlib

import numpy as np
import numpy.typing as npt

# monotonically_increasing_id() keeps the partition above this many bits of row number.
_ROW_BITS = 33


def validation_rows(row_ids: npt.NDArray[np.int64], fraction: float, seed: int) -> npt.NDArray[np.bool_]:
    """A random row from each run of 1/fraction rows of a partition.

    Every row has the same chance, as with a coin for each, but a partition's share is right to a row or
    two, so a small frame does not lose a split by bad luck. The result is independent of batch sizes, and
    of any `rand(seed)` in the frame.
    """
    if fraction > 0.5:
        return ~validation_rows(row_ids, 1 - fraction, seed)
    salt = np.frombuffer(hashlib.sha256(f"validation {seed}".encode()).digest()[:16], np.uint64)
    partitions, rows = row_ids >> _ROW_BITS, row_ids & ((1 << _ROW_BITS) - 1)
    phases = _uniform(partitions, salt[0])
    runs = np.floor(rows * fraction + phases)
    starts, ends = np.ceil((runs - phases) / fraction), np.ceil((runs + 1 - phases) / fraction)
    draws = _uniform((partitions << _ROW_BITS) + runs.astype(np.int64), salt[1])
    return np.asarray(rows == starts + np.floor(draws * (ends - starts)))


def _uniform(keys: npt.NDArray[np.int64], salt: np.uint64) -> npt.NDArray[np.float64]:
    """A number in [0, 1) for each key, from the SplitMix64 generator at that position."""
    state = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> np.uint64(31))
    return np.asarray((state >> np.uint64(11)) / 2.0**53)
