"""Rows of like length share a step, and every promise about the stream still holds."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings

from data_loaders import BatchReader, Transformation, ValidationReader, open_dataset
from tests.reading.parquet import flat, ranks
from tests.reading.test_resizes import WAYS, assert_fair, legs, run

ROWS = 6000
LENGTHS = np.random.default_rng(0).lognormal(3, 1, ROWS).astype(int)
GROUPED = {"group_by_length": ["text"]}
LARGE = {"held": {}, "streamed": {"window_bytes": 100_000}}
LARGE["cached"] = {**LARGE["streamed"], "inmemory_cache_all": True}


def texts(folder, rows, group_rows):
    table = pa.table({"id": np.arange(rows), "text": ["a" * length for length in LENGTHS[:rows]]})
    pq.write_table(table, folder / "rows.parquet", row_group_size=group_rows)
    return open_dataset(str(folder))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return texts(tmp_path_factory.mktemp("large"), ROWS, 100)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return texts(tmp_path_factory.mktemp("small"), 37, 6)


def steps_of(dataset, size, count, **arguments):
    return [flat(step) for step in zip(*ranks(BatchReader, dataset, size, count, **arguments), strict=True)]


def padded_share(steps):
    """How many places the steps take when every rank waits for the longest row, over those that they need."""
    return sum(LENGTHS[step].max() * len(step) for step in steps) / LENGTHS[flat(steps)].sum()


@pytest.mark.parametrize("way", LARGE)
@pytest.mark.parametrize("size", [1, 3, 8])
def test_all_ranks_get_rows_of_like_length_in_a_step_and_the_steps_come_in_no_order(large, way, size):
    arguments = {"batch_size": 24 // size, **LARGE[way]}
    plain, grouped = (steps_of(large, size, ROWS // 24, **arguments, **each) for each in ({}, GROUPED))
    assert sorted(flat(grouped)) == list(range(ROWS))
    assert padded_share(plain) > 4
    assert padded_share(grouped) < 1.8
    medians = np.log1p([np.median(LENGTHS[step]) for step in grouped])
    assert abs(np.corrcoef(medians[:-1], medians[1:])[0, 1]) < 0.2


def test_a_table_that_is_held_whole_gives_the_same_steps_on_any_number_of_ranks(large):
    one, three, eight = (
        [sorted(step) for step in steps_of(large, size, 300, batch_size=24 // size, **GROUPED)]
        for size in (1, 3, 8)
    )
    assert one == three == eight


@pytest.mark.parametrize("way", [way for way, each in WAYS.items() if each.get("shuffle", True)])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(legs=legs)
def test_rows_stay_fair_through_resizes_and_a_resume_gives_the_same_rows(small, way, legs):
    arguments = {**WAYS[way], **GROUPED, "length_group_rows": 4, "reader_pool_type": "dummy"}
    steps, starts = run(small, [*legs, (2, 2, 20)], **arguments)
    assert_fair(steps, 37)
    later = starts[-1] | {"start_row": starts[-1]["start_row"] + 3 * 4}
    assert list(zip(*ranks(BatchReader, small, 2, 17, **later), strict=True)) == steps[-17:]


@pytest.mark.parametrize("size", [1, 3, 8])
def test_validation_rows_are_sorted_and_each_still_counts_once(large, size):
    count = ROWS // 24
    batches = ranks(ValidationReader, large, size, 2 * count, batch_size=24 // size, **GROUPED)
    for rounds in (slice(count), slice(count, None)):
        assert sorted(flat([each[rounds] for each in batches])) == list(range(ROWS))
    assert padded_share([batch for each in batches for batch in each]) < 1.3


def test_the_lengths_of_several_columns_add_up(tmp_path):
    table = pa.table({"id": [0, 1, 2], "a": ["x", "xxx", ""], "b": [[1], [], [1, 2, 3, 4]]})
    pq.write_table(table, tmp_path / "rows.parquet")
    ids = Transformation(removed_fields=["a", "b"])
    dataset = open_dataset(str(tmp_path))
    with ValidationReader(dataset, batch_size=1, group_by_length=["a", "b"], transformation=ids) as reader:
        assert [batch.id[0] for batch in islice(reader, 3)] == [2, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_by_length": "text"}, "must be a list"),
        ({"group_by_length": ["tokens"]}, "columns that are read"),
        ({"group_by_length": ["id"]}, "Only text, bytes and arrays"),
        ({**GROUPED, "shuffle": False}, "needs shuffle=True"),
        ({**GROUPED, "start_row": 4, "resizes": [(4, 2)]}, "pass length_group_rows"),
    ],
)
def test_a_grouping_that_cannot_work_is_refused(small, arguments, message):
    with pytest.raises(ValueError, match=message):
        BatchReader(small, batch_size=2, **arguments)
