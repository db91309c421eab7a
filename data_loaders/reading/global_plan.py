"""One order of rows for any number of ranks. Everything here is a pure function of its arguments.

A step is the next G rows of the stream, and has G slots. A rank takes a range of slots, the same in every
step. The dataset is divided once into lanes. A window lays the next rows of every lane end to end, cuts them
into a run for each slot, and shuffles each run. So every step draws on all lanes, and nothing depends on the
number of ranks, while neighbouring slots have neighbouring lanes: a rank reads only its own lanes, and shares
the two at its edges.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from data_loaders.decode.arrow import Array
from data_loaders.plan import MIN_PIECES_PER_RANK, Lane, RowRange, Window, apportion, cut_groups

_LINE, _LANE, _WINDOW, _TURNS = range(5, 9)  # These follow the purposes of `ReadPlan`'s generators.
_GOLDEN_SECTION = 0.6180339887498949


@lru_cache(maxsize=4)
def _slot_offsets(size: int, shuffle: bool) -> Array:
    """For each slot, its place in a step that begins at a multiple of `size`.

    A shuffled stream goes through the slots in long strides, so that the part of a step at either end of a
    pass is spread over all of them, and does not push a rank into other ranks' lanes.
    """
    stride = round(size * _GOLDEN_SECTION) if shuffle else 1
    while math.gcd(stride, size) != 1:
        stride += 1
    return np.argsort(np.arange(size) * stride % size)


@dataclass(frozen=True)
class Share:
    """A rank's slots in each step of `step_rows` rows. Rank 0's share is one of the largest."""

    step_rows: int
    rank: int = 0
    world_size: int = 1
    shuffle: bool = True

    @cached_property
    def slots(self) -> range:
        return range(*(-(-self.step_rows * rank // self.world_size) for rank in (self.rank, self.rank + 1)))

    @cached_property
    def offsets(self) -> Array:
        return _slot_offsets(self.step_rows, self.shuffle)[self.slots.start : self.slots.stop]

    def positions(self, start: int, stop: int) -> Array:
        """The share's positions in the stream from `start` to `stop`, ascending."""
        firsts = np.sort((self.offsets - start) % self.step_rows)
        positions: Array = (np.arange(start, stop, self.step_rows)[:, None] + firsts).ravel()
        return positions[: np.searchsorted(positions, stop)]

    def slots_from(self, start: int) -> Array:
        """The slot of each of the share's rows, in the step that begins at `start`."""
        return self.slots.start + np.argsort((self.offsets - start) % self.step_rows)


class SlotWindow(NamedTuple):
    """A window's rows for some slots. It delivers them in the order of `positions`, those in the stream."""

    window: Window
    positions: Array
    step_rows: int


@dataclass(eq=False)
class GlobalPlan:
    """Which stored row is at each position of the stream. `window_rows` is for all ranks together."""

    group_rows: Sequence[int] | Array
    _: KW_ONLY
    window_rows: int
    lanes: int
    seed: int = 0
    shuffle: bool = True

    def __post_init__(self) -> None:
        sizes = np.asarray(self.group_rows, np.int64)
        self.num_rows = rows = int(sizes.sum())
        pieces = MIN_PIECES_PER_RANK if self.shuffle and rows > self.window_rows else 1
        self._pieces = cut_groups(sizes, -(-rows // pieces))
        self._edges = np.concatenate([[0], np.cumsum(self._pieces[2] - self._pieces[1])])
        # A piece belongs to the lane that its middle is in, since a lane that began inside one would cost a
        # skip. The lanes are in a random order, so that a rank's lanes come from all over sorted data.
        lanes = min(self.lanes, self.window_rows)
        owners = (self._edges[:-1] + self._edges[1:]) * lanes // (2 * rows)
        bounds = list(pairwise(np.unique(np.searchsorted(owners, np.arange(lanes + 1))).tolist()))
        self._lanes = [bounds[each] for each in self._generator(_LINE).permutation(len(bounds))]
        self._lengths = [int(self._edges[stop] - self._edges[start]) for start, stop in self._lanes]

    def windows(self, share: Share, start_row: int) -> Iterator[SlotWindow]:
        """The share's windows, from the one with `start_row` to the end of its pass."""
        pass_index, size = start_row // self.num_rows, share.step_rows
        begin, end = pass_index * self.num_rows, (pass_index + 1) * self.num_rows
        steps = -(-end // size) - begin // size
        count = -(-steps // max(self.window_rows // size, 1))
        lane = cache(partial(self._shuffled_lane, pass_index))
        is_open: dict[int, bool] = {}  # For each lane that has been read, whether a row group is unfinished.
        for index in range(((start_row // size - begin // size + 1) * count - 1) // steps, count):
            start, stop = ((begin // size + steps * each // count) * size for each in (index, index + 1))
            start, stop = max(start, begin), min(stop, end)
            positions, places = share.positions(start, stop), None
            if self.shuffle:
                picked, places = self._deal(share, start, stop)
                firsts, lasts = (apportion(each - begin, self._lengths) for each in (start, stop))
            else:
                picked, firsts, lasts = positions - start, [start - begin], [stop - begin]
            edges = np.cumsum([0, *np.subtract(lasts, firsts)])
            ranges, kept, length = [], [np.empty(0, np.int64)], 0
            for number in sorted({*np.flatnonzero(np.diff(picked.searchsorted(edges))).tolist(), *is_open}):
                offset, span = int(edges[number]), (firsts[number], lasts[number])
                for piece in lane(number).between(*span) if self.shuffle else self._stored(*span):
                    rows = piece.stop - piece.start
                    own = picked[slice(*picked.searchsorted([offset, offset + rows]))]
                    # An open row group is followed even where it gives nothing, or it would be read anew.
                    if is_open.get(number) or len(own):
                        ranges.append(piece)
                        kept.append(own - offset + length)
                        length += rows
                        is_open[number] = piece.continues
                    offset += rows
            if ranges:
                sources = None if length == len(picked) else np.concatenate(kept)
                yield SlotWindow(Window(ranges, places, picked=sources), positions, size)

    def by_length(self, part: SlotWindow, lengths: Array) -> Array:
        """For each of a window's positions, the index of the row that goes there to be among its like.

        Each slot sorts its own rows, and all give them to the window's steps in the same random order.
        """
        steps, slots = np.divmod(part.positions, part.step_rows)
        # A step's turn follows from its number alone, because slots differ in their first and last steps.
        first, stop = int(steps.min(initial=2**62)), int(steps.max(initial=0)) + 1
        turns = self._keys((_TURNS,), first, max(stop - first, 0))[steps - first]
        order = np.empty(len(steps), np.int64)
        order[np.lexsort((turns, slots))] = np.lexsort((lengths, slots))
        return order

    def _deal(self, share: Share, start: int, stop: int) -> tuple[Array, Array]:
        """The share's rows among a window's, and the place of each in the share's stream."""
        size, own = share.step_rows, share.slots
        firsts = (_slot_offsets(size, self.shuffle) - start) % size
        counts = -((firsts - (stop - start)) // size)
        before, steps = int(counts[: own.start].sum()), -(-(stop - start) // size)
        firsts, counts = firsts[own.start : own.stop], counts[own.start : own.stop]
        keys = self._keys((_WINDOW, start), own.start * steps, len(own) * steps).reshape(-1, steps)
        exists = np.arange(steps) < counts[:, None]
        keys[~exists] = np.iinfo(keys.dtype).max
        # Only the last step can lack a slot, so a place is a step's first plus the slot's turn in the step.
        places = keys.argsort(axis=1) * len(own) + firsts.argsort().argsort()[:, None]
        return before + np.arange(counts.sum()), places[exists]

    def _keys(self, purpose: tuple[int, ...], start: int, count: int) -> Array:
        """A stretch of one random sequence, without the cost of what comes before it."""
        bits = np.random.PCG64((*purpose, self.seed % 2**64))
        bits.advance(start)
        return bits.random_raw(count)

    def _generator(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng((*purpose, self.seed % 2**64))

    def _shuffled_lane(self, pass_index: int, number: int) -> Lane:
        return self._lane(
            self._generator(_LANE, pass_index, number).permutation(np.arange(*self._lanes[number]))
        )

    def _stored(self, start: int, stop: int) -> Iterator[RowRange]:
        first, last = self._edges.searchsorted([start, stop - 1], side="right").tolist()
        before = int(self._edges[first - 1])
        return self._lane(np.arange(first - 1, last)).between(start - before, stop - before)

    def _lane(self, pieces: Array) -> Lane:
        return Lane(list(map(RowRange, *(each[pieces].tolist() for each in self._pieces))))
