"""Fair rows, equal steps and repeatable order, on real files."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_loaders import BatchReader, open_dataset
from data_loaders.plan import finite_steps
from tests.reading.parquet import STREAMED, WAYS_TO_READ, flat, id_batches, ranks, write, write_ids

layouts = st.lists(st.lists(st.integers(0, 15), max_size=3), min_size=1, max_size=3).filter(
    lambda files: any(flat(files))
)


@pytest.fixture(params=WAYS_TO_READ)
def way(request):
    return WAYS_TO_READ[request.param]


@pytest.mark.parametrize(
    ("files", "batch_size"),
    [
        ([[10, 10, 10]], 5),
        ([[8]], 4),
        ([[], [6], [5]], 2),
        ([[0], [6], [5]], 2),
        ([[5], [5, 5, 5]], 5),
        ([[5, 5, 5], [5]], 5),
        ([[10]], 32),
        ([[90], [0], [5], [5]], 20),
    ],
    ids=str,
)
def test_a_pass_has_each_row_once_and_equal_steps_on_any_layout(tmp_path, way, files, batch_size):
    dataset = open_dataset(write_ids(tmp_path, *files))
    first, second = ranks(BatchReader, dataset, 2, batch_size=batch_size, num_epochs=1, **way)
    assert len(first) == len(second) >= 1
    assert sorted(flat([first, second])) == list(range(sum(flat(files))))


def test_batches_are_full_across_the_edges_of_row_groups_files_and_passes(tmp_path, way):
    dataset = open_dataset(write_ids(tmp_path, [12], [5, 1, 6], [1]))
    for batches in ranks(BatchReader, dataset, 2, steps=20, batch_size=4, **way):
        assert [len(batch) for batch in batches] == [4] * 20


def test_fewer_rows_than_a_batch_still_fill_it(tmp_path, way):
    dataset = open_dataset(write_ids(tmp_path, [10]))
    counts = Counter(flat(ranks(BatchReader, dataset, 2, steps=1, batch_size=32, **way)))
    assert sorted(counts.values()) == [6] * 6 + [7] * 4


@settings(max_examples=40)
@given(layouts, st.integers(1, 7), st.integers(1, 9), st.integers(0, 99), st.sampled_from(list(WAYS_TO_READ)))
def test_at_every_step_row_counts_differ_by_one_at_most(tmp_path_factory, files, size, batch, seed, way):
    dataset = open_dataset(write_ids(tmp_path_factory.getbasetemp(), *files))
    steps = 2 * dataset.num_rows // (batch * size) + 1
    counts = np.zeros(sum(flat(files)), int)
    streams = ranks(BatchReader, dataset, size, steps, batch_size=batch, seed=seed, **WAYS_TO_READ[way])
    for step in zip(*streams, strict=True):
        np.add.at(counts, flat(step), 1)
        assert counts.max() - counts.min() <= 1
    assert counts.sum() == steps * batch * size


@settings(max_examples=30)
@given(layouts, st.integers(1, 5), st.integers(1, 6), st.integers(1, 3), st.integers(0, 60))
def test_finite_ranks_stop_together_with_no_empty_batch(tmp_path_factory, files, size, batch, passes, start):
    dataset = open_dataset(write_ids(tmp_path_factory.getbasetemp(), *files))
    streams = ranks(BatchReader, dataset, size, batch_size=batch, num_epochs=passes, start_row=start)
    steps = finite_steps(dataset.num_rows, passes, batch, size, start)
    assert [len(batches) for batches in streams] == [steps] * size
    assert all(1 <= len(ids) <= batch for batches in streams for ids in batches)
    owed = passes * dataset.num_rows - start % dataset.num_rows
    assert owed <= len(flat(streams)) < owed + size


def test_resuming_at_every_step_gives_the_remaining_batches(tmp_path, way):
    dataset = open_dataset(write_ids(tmp_path, [9, 0, 14], [8]))
    whole = ranks(BatchReader, dataset, 2, 12, batch_size=3, **way)
    for step in range(12):
        rest = ranks(BatchReader, dataset, 2, 12 - step, batch_size=3, start_row=step * 6, **way)
        assert rest == [batches[step:] for batches in whole]


def test_order_follows_the_seed_and_never_the_threads(tmp_path, way):
    dataset = open_dataset(write_ids(tmp_path, [7] * 6, [18]))

    def two_passes(source=dataset, **arguments):
        return id_batches(BatchReader(source, batch_size=60, num_epochs=2, **way, **arguments))

    expected = two_passes(seed=0, reader_pool_type="dummy")
    assert two_passes(seed=0, workers_count=8) == expected
    assert two_passes(pickle.loads(pickle.dumps(dataset)), seed=0, workers_count=3) == expected
    assert len({tuple(ids) for ids in [*expected, *two_passes(seed=1), range(60)]}) == 5


def test_without_shuffling_rows_come_in_stored_order(tmp_path, way):
    dataset = open_dataset(write_ids(tmp_path, [7, 3], [10]))
    batches = id_batches(BatchReader(dataset, batch_size=8, shuffle=False, **way), 5)
    assert flat(batches) == [*range(20), *range(20)]


@pytest.mark.parametrize(
    ("row_group_rows", "arguments", "classes"),
    [
        (4000, {}, 9),
        (50, {"shuffle_buffer_size": 320}, 9),
        (50, {"window_bytes": 5000}, 9),
        (50, {"window_bytes": 5000, "inmemory_cache_all": True}, 9),
        (4000, {"window_bytes": 5000}, 3),
    ],
    ids=str,
)
def test_rows_sorted_by_label_give_mixed_batches(tmp_path, row_group_rows, arguments, classes):
    path = write(tmp_path / "a", {"id": np.arange(4000) // 400}, row_group_size=row_group_rows)
    for batches in ranks(BatchReader, open_dataset(path), 2, 60, batch_size=64, **arguments):
        assert np.median([len(set(labels)) for labels in batches]) >= classes


@pytest.mark.parametrize("way", [{}, {"window_bytes": 2500}], ids=["held", "streamed"])
def test_the_columns_of_a_row_stay_together(tmp_path, way):
    ids = np.arange(50)
    columns = {
        "id": ids,
        "pair": [[i, -i] for i in ids],
        "wide": [[i] * 20 for i in ids],
        "text": [f"row {i}" for i in ids],
    }
    dataset = open_dataset(write(tmp_path / "a", columns, row_group_size=9))
    with BatchReader(dataset, batch_size=7, num_epochs=2, **way) as reader:
        for batch in reader:
            assert batch.pair.tolist() == [[i, -i] for i in batch.id]
            assert batch.wide.tolist() == [[i] * 20 for i in batch.id]
            assert batch.text.tolist() == [f"row {i}" for i in batch.id]


def test_changing_a_batch_in_place_affects_no_later_one(tmp_path, way):
    seen = []
    with BatchReader(open_dataset(write_ids(tmp_path, [20])), batch_size=5, num_epochs=3, **way) as reader:
        for batch in reader:
            seen += batch.id.tolist()
            batch.id[:] = -1
    assert sorted(seen) == sorted(list(range(20)) * 3)


def test_a_spent_reader_is_reset_to_a_fresh_pass(tmp_path):
    dataset = open_dataset(write_ids(tmp_path, [20]))
    with BatchReader(dataset, batch_size=20, num_epochs=1, **STREAMED) as reader:
        with pytest.raises(NotImplementedError, match="after its last batch"):
            reader.reset()
        (first,) = reader
        assert reader.last_row_consumed
        reader.reset()
        (second,) = reader
    assert first.id.tolist() != second.id.tolist()
    assert sorted(second.id) == list(range(20))


def test_inmemory_cache_all_reads_the_files_once(tmp_path):
    folder = write_ids(tmp_path, [10, 11], [20])
    arguments = {"batch_size": 5, "world_size": 2, **WAYS_TO_READ["cached"]}
    readers = [BatchReader(open_dataset(folder), rank=rank, **arguments) for rank in range(2)]
    batches = [[next(reader).id.tolist()] for reader in readers]
    for file in folder.iterdir():
        file.unlink()
    rest = [id_batches(reader, 40) for reader in readers]
    assert Counter(flat([batches, rest])) == dict.fromkeys(range(41), 10)
    assert [len(set(flat(ids))) for ids in rest] == [21, 21]


def test_row_groups_too_few_and_large_to_mix_are_reported(tmp_path, caplog):
    BatchReader(open_dataset(write_ids(tmp_path, [5] * 20)), batch_size=2, **STREAMED)
    dataset = open_dataset(write_ids(tmp_path, [100]))
    BatchReader(dataset, batch_size=2, **WAYS_TO_READ["cached"])
    assert not caplog.text
    BatchReader(dataset, batch_size=2, **STREAMED)
    assert "1 row group(s) too large" in caplog.text


def test_an_unused_shuffle_buffer_size_is_reported(tmp_path, caplog):
    BatchReader(open_dataset(write_ids(tmp_path, [4])), batch_size=2, shuffle=False, shuffle_buffer_size=3)
    assert "shuffle_buffer_size has no effect" in caplog.text


@pytest.mark.parametrize(
    "argument",
    [
        {"batch_size": 0},
        {"rank": 1},
        {"world_size": 0},
        {"seed": None},
        {"num_epochs": 0},
        {"start_row": -1},
        {"shuffle_buffer_size": 0.5},
        {"window_bytes": 0},
        {"workers_count": 0},
        {"reader_pool_type": "fork"},
        {"transformation": len},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(tmp_path, argument):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))} must"):
        BatchReader(open_dataset(write_ids(tmp_path, [4])), **{"batch_size": 2, **argument})


def test_a_dataset_without_rows_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no rows to read"):
        BatchReader(open_dataset(write_ids(tmp_path, [0], [])), batch_size=2)


def test_the_default_pytorch_loader_gives_every_row_once_an_epoch(tmp_path):
    from data_loaders.pytorch_data_loaders import PytorchInfiniteAsyncDataLoader

    with BatchReader(open_dataset(write_ids(tmp_path, [25, 15])), batch_size=8, **STREAMED) as reader:
        loader = PytorchInfiniteAsyncDataLoader(
            reader=reader, batch_size=8, shuffling_queue_capacity=0, limit_step_per_epoch=5
        )
        epochs = [flat([batch["id"].tolist() for batch in loader]) for _ in range(3)]
        loader.close_async_loader()
    assert [sorted(ids) for ids in epochs] == [list(range(40))] * 3
