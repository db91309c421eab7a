"""Resuming with another number of ranks, on real files."""

import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_loaders import BatchReader, Transformation, ValidationReader, open_dataset
from data_loaders.plan import ReadPlan, Remainder, Resize, finite_position, finite_steps, rest_of_pass
from data_loaders.storage.files import Storage
from tests.reading.parquet import STREAMED, WAYS_TO_READ, flat, id_batches, ranks, write, write_ids

WAYS = {**WAYS_TO_READ, "held in windows": {"shuffle_buffer_size": 5}}
# A leg of a run is a world size, a batch size and a number of steps.
legs = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 4)), min_size=2, max_size=4)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    layouts = [[[9, 0, 14], [], [8]], [[37]], [[3]], [[2] * 9, [5] * 4]]
    return [open_dataset(write_ids(tmp_path_factory.mktemp("ids"), *files)) for files in layouts]


def run(dataset, legs, **arguments):
    """Every step's ids, and the keywords with which each leg began."""
    row, resizes, steps, starts = 0, [], [], []
    for size, batch_size, count in legs:
        starts.append({"batch_size": batch_size, "start_row": row, "resizes": list(resizes), **arguments})
        steps += zip(*ranks(BatchReader, dataset, size, count, **starts[-1]), strict=True)
        row += count * batch_size * size
        resizes.append((row, size))
    return steps, starts


def assert_fair(steps, rows):
    counts = np.zeros(rows, int)
    for step in steps:
        np.add.at(counts, flat(step), 1)
        assert counts.max() - counts.min() <= 1
    assert counts.min() >= 1


@pytest.mark.parametrize(
    ("way", "ids"),
    [
        ("held", [27, 6, 15, 29, 4, 10, 25, 8, 22, 4, 24, 17]),
        ("streamed", [21, 18, 11, 2, 15, 14, 28, 24, 27, 9, 23, 10]),
        ("cached", [17, 12, 14, 20, 13, 18, 15, 2, 17, 22, 10, 19]),
    ],
)
def test_a_cursor_stored_by_the_first_release_leads_to_the_same_rows(datasets, way, ids):
    reader = BatchReader(datasets[0], batch_size=3, rank=1, world_size=2, start_row=18, **WAYS[way])
    assert flat(id_batches(reader, 4)) == ids


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=20)
@given(st.integers(0, 3), legs, st.integers(0, 99), st.booleans())
def test_no_row_is_lost_or_repeated_over_several_resizes(datasets, way, index, legs, seed, shuffle):
    dataset, legs = datasets[index], [*legs, (3, 2, 8)]
    steps, _ = run(dataset, legs, seed=seed, shuffle=shuffle, reader_pool_type="dummy", **WAYS[way])
    assert_fair(steps, dataset.num_rows)


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=5)
@given(st.integers(0, 3), legs, st.integers(1, 4), st.booleans())
def test_a_resized_run_resumes_at_every_step_and_its_later_passes_are_the_usual(
    datasets, way, index, legs, size, shuffle
):
    dataset, count = datasets[index], 40 // (3 * size) + 3
    steps, [*_, start] = run(dataset, [*legs, (size, 3, count)], shuffle=shuffle, **WAYS[way])
    steps, first_row = steps[-count:], start["start_row"]
    for step in range(count):
        start["start_row"] = first_row + step * 3 * size
        if start["start_row"] // dataset.num_rows > first_row // dataset.num_rows:
            start["resizes"] = []
        rest = ranks(BatchReader, dataset, size, count - step, **start)
        assert list(zip(*rest, strict=True)) == steps[step:]


@pytest.mark.parametrize("way", WAYS)
def test_a_resize_that_was_undone_at_once_changes_nothing(datasets, way):
    whole, _ = run(datasets[0], [(2, 2, 12)], **WAYS[way])
    assert run(datasets[0], [(2, 2, 3), (5, 2, 0), (2, 2, 1), (2, 2, 8)], **WAYS[way])[0] == whole


@pytest.mark.parametrize("arguments", [{}, {"shuffle_buffer_size": 40}], ids=str)
@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)], ids=str)
def test_a_resize_may_change_what_ranks_hold_in_memory(tmp_path, sizes, arguments):
    dataset = open_dataset(write_ids(tmp_path, [1] * 260))
    assert_fair(run(dataset, [(sizes[0], 10, 7), (sizes[1], 10, 14)], **arguments)[0], 260)


@settings(max_examples=40)
@given(st.integers(0, 3), st.sampled_from(list(WAYS)), st.integers(1, 2), legs)
def test_a_finite_run_owes_no_row_after_resizes(datasets, index, way, passes, legs):
    dataset = datasets[index]
    rows, row, resizes, seen = dataset.num_rows, 0, [], Counter()
    for size, batch_size, count in [*legs, (2, 4, 99)]:
        if row < passes * rows:
            start = {"start_row": row, "resizes": resizes, "num_epochs": passes - row // rows}
            streams = ranks(BatchReader, dataset, size, count, batch_size=batch_size, **start, **WAYS[way])
            seen.update(flat(streams))
            row = finite_position(row, passes * rows, count, batch_size, size)
            resizes.append((row, size))
    assert len(seen) == rows and min(seen.values()) >= passes
    # Ranks that have no row for the last step take one from the next pass.
    assert seen.total() - passes * rows < max(size for _, size in resizes)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_finite_run_resumes_at_every_step_with_the_rows_kept_back_for_the_last(datasets, batch_size):
    whole = ranks(BatchReader, datasets[0], 3, batch_size=batch_size, num_epochs=1)
    for step in range(finite_steps(31, 1, batch_size, 3)):
        row = finite_position(0, 31, step, batch_size, 3)
        rest = ranks(BatchReader, datasets[0], 3, batch_size=batch_size, num_epochs=1, start_row=row)
        assert rest == [batches[step:] for batches in whole]


@given(
    st.integers(1, 5000), st.lists(st.tuples(st.integers(1, 40), st.integers(0, 20)), min_size=2), st.data()
)
@settings(max_examples=40)
def test_many_ranks_take_each_row_of_the_first_ranks_streams_once(rows, legs, data):
    row = first = data.draw(st.integers(0, 10**6)) * rows
    first_size, resizes, taken = legs[0][0], [], []
    for size, count in [*legs[:6], (7, rows)]:
        for rank in range(size if row < first + rows else 0):
            stretches = rest_of_pass(resizes or [Resize(row, size)], row, rows, rank, size)
            taken += islice(((s.rank, i) for s in stretches for i in range(s.start, s.stop)), count)
        row += size * count
        resizes.append(Resize(row, size))
    shares = Counter(position % first_size for position in range(first, first + rows))
    assert sorted(taken) == [(rank, i) for rank in sorted(shares) for i in range(shares[rank])]


@pytest.mark.parametrize("sizes", [(4, 1), (1, 4), (3, 2)], ids=str)
@pytest.mark.parametrize("cached", [False, True])
def test_rows_sorted_by_label_stay_mixed_after_a_resize(tmp_path, sizes, cached):
    dataset = open_dataset(write(tmp_path / "a", {"id": np.arange(8000) // 800}, row_group_size=100))
    legs = [(sizes[0], 64, 5), (sizes[1], 64, 100 // sizes[1])]
    steps, _ = run(dataset, legs, window_bytes=5000, inmemory_cache_all=cached)
    for batches in zip(*steps[5:], strict=True):
        assert np.median([len(set(labels)) for labels in batches]) >= 9


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_columns_of_a_row_stay_together_after_a_resize(tmp_path, cached, shuffle):
    ids = np.arange(60)
    columns = {"id": ids, "wide": [[i] * 20 for i in ids], "text": [f"row {i}" for i in ids]}
    dataset = open_dataset(write(tmp_path / "a", columns, row_group_size=9))
    way = {"window_bytes": 2500, "inmemory_cache_all": cached, "shuffle": shuffle}
    with BatchReader(dataset, batch_size=7, world_size=2, start_row=15, resizes=[(15, 3)], **way) as reader:
        for batch in islice(reader, 6):
            assert batch.wide.tolist() == [[i] * 20 for i in batch.id]
            assert batch.text.tolist() == [f"row {i}" for i in batch.id]


def test_a_transformation_that_drops_rows_loses_none_of_the_others(datasets):
    even = Transformation(row_fn=lambda row: None if row["id"] % 2 else row)
    steps, _ = run(datasets[1], [(2, 2, 2), (1, 1, 19)], transformation=even, **STREAMED)
    assert set(flat(steps)) == set(range(0, 37, 2))


@pytest.mark.parametrize("resizes", [[(5, 2), (4, 3)], [(11, 2)], [(4, 0)], [(-1, 2)], [4, 2], None], ids=str)
def test_impossible_resizes_are_refused(datasets, resizes):
    with pytest.raises(ValueError, match=r"^resizes must"):
        BatchReader(datasets[0], batch_size=2, start_row=10, resizes=resizes)


@pytest.mark.parametrize(
    "arguments",
    [
        STREAMED,
        {**STREAMED, "shuffle": False},
        WAYS["cached"],
        {"window_bytes": 700, "start_row": 96},
        {"window_bytes": 700, "start_row": 96, "resizes": [(30, 3), (80, 5)]},
        {**WAYS["cached"], "start_row": 160, "resizes": [(160, 2)]},
        None,
    ],
    ids=str,
)
def test_a_rank_opens_only_the_files_whose_rows_it_delivers(tmp_path, monkeypatch, arguments):
    shipped = pickle.dumps(open_dataset(write_ids(tmp_path, *[[4]] * 48)))
    opened, real_open = set(), Storage.open
    monkeypatch.setattr(
        Storage, "open", lambda self, path, *more: opened.add(path) or real_open(self, path, *more)
    )
    for rank in range(8):
        opened.clear()
        dataset = pickle.loads(shipped)
        # With no threads, nothing is read ahead from the next pass.
        common = {"batch_size": 2, "rank": rank, "world_size": 8, "reader_pool_type": "dummy"}
        if arguments is None:
            ids = id_batches(ValidationReader(dataset, **common), 12)
        else:
            ids = id_batches(BatchReader(dataset, num_epochs=1, **common, **arguments))
        assert opened == {dataset.paths[row // 4] for row in flat(ids)}


def test_one_of_1024_ranks_plans_only_its_own_rows_of_a_million_row_groups():
    sizes = np.random.default_rng(0).integers(500, 1500, 1_000_000)
    rows, resizes = int(sizes.sum()), [Resize(10**8, 1000), Resize(2 * 10**8, 512)]
    plan = ReadPlan(sizes, rank=0, world_size=1000, window_rows=100_000)
    stretches = rest_of_pass(resizes, 2 * 10**8, rows, 700, 1024)
    windows = list(Remainder(plan, 0, stretches).windows())
    delivered = plan.numbers(windows)
    assert (
        len(np.unique(delivered))
        == len(delivered)
        == len(range(2 * 10**8 + (700 - 2 * 10**8) % 1024, rows, 1024))
    )
    assert sum(window.rows for window in windows) < 2 * len(delivered)
