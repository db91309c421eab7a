"""The plan alone, with no files: rows are their numbers in stored order."""

from collections import Counter
from itertools import islice

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from data_loaders.plan import Holding, ReadPlan, batch_sizes, finite_steps, validation_steps

group_sizes = st.lists(st.sampled_from([0, 1]) | st.integers(0, 40), min_size=1, max_size=10).filter(any)
world_sizes = st.integers(1, 4) | st.integers(1, 64)
seeds = st.integers(-(2**70), 2**70)
window_sizes = st.integers(4, 30) | st.just(10_000)
sources = st.sampled_from(Holding)


def numbers(sizes, ranges):
    starts = np.cumsum([0, *sizes])
    assert all(0 <= piece.start < piece.stop <= sizes[piece.group] for piece in ranges)
    return [int(starts[piece.group]) + row for piece in ranges for row in range(piece.start, piece.stop)]


def stream(sizes, source, start_row=0, **arguments):
    plan = ReadPlan(sizes, holding=source, **arguments)
    for index, skip in plan.passes(start_row):
        if source is Holding.NOTHING:
            for window in plan.windows(index, skip):
                rows = numbers(sizes, window.ranges)
                if window.places is not None:
                    rows = [row for _, row in sorted(zip(window.places, rows, strict=True))]
                yield from rows[window.skip :]
        else:
            held = numbers(sizes, plan.held_ranges())
            yield from (held[position] for position in plan.held_order(index)[skip:])


def first(rows, iterator):
    return list(islice(iterator, rows))


@given(group_sizes, world_sizes, seeds, window_sizes, sources, st.booleans())
def test_row_counts_never_differ_by_more_than_one(sizes, world_size, seed, window_rows, source, shuffle):
    total = sum(sizes)
    arguments = {"world_size": world_size, "seed": seed, "window_rows": window_rows, "shuffle": shuffle}
    streams = [stream(sizes, source, rank=rank, **arguments) for rank in range(world_size)]
    counts = np.zeros(total, int)
    # A step of any batch size ends after a whole number of rows on each rank.
    for rows in islice(zip(*streams, strict=True), 3 * total // world_size + 2):
        np.add.at(counts, list(rows), 1)
        assert counts.max() - counts.min() <= 1
    assert counts.min() >= 3


@settings(max_examples=60)
@given(group_sizes, world_sizes, st.integers(1, 40), seeds, window_sizes, sources, st.data())
def test_resuming_at_any_step_gives_the_rest(sizes, world_size, batch_size, seed, window_rows, source, data):
    rank = data.draw(st.integers(0, world_size - 1))
    arguments = {"rank": rank, "world_size": world_size, "seed": seed, "window_rows": window_rows}
    steps = min(2 * sum(sizes) // (batch_size * world_size) + 2, 25)
    whole = first(steps * batch_size, stream(sizes, source, **arguments))
    for step in range(steps):
        rest = whole[step * batch_size :]
        assert first(len(rest), stream(sizes, source, step * batch_size * world_size, **arguments)) == rest


@given(group_sizes, world_sizes, seeds, window_sizes, st.integers(0, 10**9))
def test_windows_are_bounded_and_hold_exactly_the_share(sizes, world_size, seed, window_rows, pass_index):
    plan = ReadPlan(sizes, rank=seed % world_size, world_size=world_size, window_rows=window_rows, seed=seed)
    windows = list(plan.windows(pass_index))
    assert all(0 < window.rows <= window_rows for window in windows)
    rows = [row for window in windows for row in numbers(sizes, window.ranges)]
    assert sorted(rows) == numbers(sizes, plan.share(pass_index))
    assert abs(len(rows) - sum(sizes) / world_size) < 1


@given(st.integers(1, 3000), world_sizes, st.integers(1, 300))
def test_validation_gives_each_row_to_one_rank_in_equally_many_batches(rows, world_size, batch_size):
    steps = validation_steps(rows, batch_size, world_size)
    assert (steps - 1) * batch_size * world_size < rows <= steps * batch_size * world_size
    seen = []
    for rank in range(world_size):
        plan = ReadPlan([0, rows], rank=rank, world_size=world_size, window_rows=50, shuffle=False)
        share = numbers([0, rows], plan.share(0))
        sizes = list(batch_sizes(len(share), steps, batch_size))
        assert (len(sizes), sum(sizes)) == (steps, len(share))
        assert max(sizes) <= batch_size
        assert min(sizes) > 0 or len(share) < steps
        seen += share
    assert seen == list(range(rows))


def test_finite_steps_count_from_the_pass_that_was_interrupted():
    assert finite_steps(100, 2, 8, 2) == 13
    assert finite_steps(100, 2, 8, 2, start_row=348) == 10
    assert finite_steps(0, 2, 8, 2) == finite_steps(100, 0, 8, 2) == 0


def test_neighbouring_seeds_and_passes_share_no_order():
    orders = set()
    for seed in range(4):
        rows = stream([25] * 8, Holding.NOTHING, rank=0, world_size=1, seed=seed, window_rows=40)
        orders.update(tuple(first(200, rows)) for _ in range(4))
    assert len(orders) == 16


def test_no_rank_keeps_the_low_rows_of_a_single_row_group():
    rows = stream([1000], Holding.NOTHING, rank=0, world_size=2, window_rows=50)
    counts = Counter(first(20 * 500, rows))
    assert len(counts) == 1000
    assert 400 < np.average(list(counts), weights=list(counts.values())) < 600
