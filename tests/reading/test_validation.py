"""Exact validation, and splitting a dataset for it."""

import gc
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_loaders import BatchReader, ColumnOptions, Transformation, ValidationReader, open_dataset
from data_loaders.reading import readers
from tests.reading.parquet import STREAMED, flat, id_batches, ranks, read_all, write, write_ids


def counted(dataset, world_size, **arguments):
    """For each of three rounds, the ids that all ranks together give weight to."""
    rounds = [[], [], []]
    steps = set()
    for rank in range(world_size):
        with ValidationReader(dataset, rank=rank, world_size=world_size, **arguments) as reader:
            steps.add(reader.steps)
            for step, batch in enumerate(islice(reader, 3 * reader.steps)):
                assert 1 <= len(batch.id) <= reader.batch_size
                if not reader.is_filler(step):
                    rounds[step // reader.steps] += batch.id.tolist()
    assert len(steps) == 1
    return rounds


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=4).filter(any),
    st.integers(1, 7),
    st.integers(1, 6),
    st.booleans(),
)
def test_every_validation_row_counts_once_in_every_round(tmp_path_factory, sizes, size, batch, streamed):
    dataset = open_dataset(write_ids(tmp_path_factory.getbasetemp(), sizes))
    with pytest.MonkeyPatch.context() as patch:
        if streamed:
            patch.setattr(readers, "WINDOW_BYTES", 8)
        assert counted(dataset, size, batch_size=batch) == [list(range(sum(sizes)))] * 3


@pytest.mark.parametrize("window_bytes", [8, readers.WINDOW_BYTES], ids=["streamed", "held"])
def test_a_dropped_reader_ends_its_threads_without_the_garbage_collector(tmp_path, monkeypatch, window_bytes):
    monkeypatch.setattr(readers, "WINDOW_BYTES", window_bytes)
    reader = ValidationReader(open_dataset(write_ids(tmp_path, [9, 9])), batch_size=2)
    before = set(threading.enumerate())
    next(reader)
    started = set(threading.enumerate()) - before
    gc.disable()
    try:
        del reader
        for thread in started:
            thread.join(5)
        assert started
        assert not any(thread.is_alive() for thread in started)
    finally:
        gc.enable()


def test_a_single_row_counts_once_on_two_ranks(tmp_path):
    assert counted(open_dataset(write_ids(tmp_path, [1])), 2, batch_size=32) == [[0]] * 3


@pytest.mark.parametrize("batch_size", [1, 2, 32])
def test_one_huge_loss_in_five_rows_gives_the_mean_of_one_process(tmp_path, batch_size):
    losses = [1.0, 2.0, 3.0, 4.0, 1e6]
    dataset = open_dataset(write(tmp_path / "a", {"id": losses}))
    assert np.mean(counted(dataset, 2, batch_size=batch_size)[0]) == np.mean(losses)


def test_ranks_shorten_batches_before_they_need_a_filler(tmp_path):
    dataset = open_dataset(write_ids(tmp_path, [9]))
    assert ranks(ValidationReader, dataset, 2, 2, batch_size=4) == [[[0, 1, 2, 3], [4]], [[5, 6, 7], [8]]]


@pytest.mark.parametrize(
    ("steps", "expected"), [(1, [[0, 1]]), (4, [[0, 1], [2, 3], [4], [0, 1]])], ids=["fewer", "more"]
)
def test_a_fixed_number_of_steps_repeats_the_same_batches(tmp_path, steps, expected):
    reader = ValidationReader(open_dataset(write_ids(tmp_path, [3, 2])), batch_size=2, steps=steps)
    assert id_batches(reader, 3 * steps) == expected * 3


@pytest.mark.parametrize("kept", [[0, 2, 3, 7, 11], [0, 1], [11]], ids=["some", "rank 0's", "the last"])
def test_rows_that_a_transformation_keeps_count_once(tmp_path, kept):
    transformation = Transformation(row_fn=lambda row: row if row["id"] in kept else None)
    dataset = open_dataset(write_ids(tmp_path, [5, 7]))
    assert counted(dataset, 2, batch_size=2, transformation=transformation) == [kept] * 3


def test_a_transformation_that_keeps_no_validation_row_is_an_error(tmp_path):
    dataset = open_dataset(write_ids(tmp_path, [5, 7]))
    with pytest.raises(ValueError, match="dropped every row"):
        counted(dataset, 2, batch_size=2, transformation=Transformation(row_fn=lambda row: None))


@pytest.mark.parametrize(
    "sizes", [[[40_000]], [[1]] * 50, [[7, 0, 30], [63]]], ids=["large", "tiny", "mixed"]
)
def test_a_fraction_splits_the_rows_exactly_and_by_its_seed(tmp_path, sizes):
    dataset = open_dataset(write_ids(tmp_path, *sizes))
    train, val = (read_all(part)["id"].tolist() for part in dataset.split(0.2, seed=0))
    assert len(val) == dataset.num_rows // 5
    assert sorted(train + val) == list(range(dataset.num_rows))
    assert 0.25 < np.mean(val) / dataset.num_rows < 0.75
    assert read_all(dataset.split(0.2, seed=0)[1], batch_size=4096)["id"].tolist() == val
    assert read_all(dataset.split(0.2, seed=1)[1])["id"].tolist() != val


def test_shuffled_ranks_never_train_on_a_validation_row(tmp_path):
    ids = [None if i % 7 == 0 else i for i in range(140)]
    path = write(tmp_path / "a", {"id": ids}, row_group_size=50)
    train, val = open_dataset(path, options=ColumnOptions(on_null="drop")).split(0.25, seed=3)
    trained = flat(ranks(BatchReader, train, 3, batch_size=5, num_epochs=1, **STREAMED))
    validated = counted(val, 3, batch_size=4)[0]
    assert (len(trained), len(validated)) == (90, 30)
    assert sorted(trained + validated) == [i for i in ids if i]


@pytest.mark.parametrize(
    "flags",
    [
        [False, True, False, True],
        [0, 2, 0, 2**60 + 1],
        [0.0, 0.5, 0.0, 1.0],
        pa.array([0, 1, 0, 1], pa.uint8()),
    ],
    ids=["bool", "int64", "float", "uint8"],
)
def test_a_column_that_is_not_read_marks_the_validation_rows(tmp_path, flags):
    path = write(tmp_path / "a", {"id": range(4), "Is Val": flags}, row_group_size=3)
    train, val = open_dataset(path, columns=["id"]).split("is val", seed=0)
    assert {name: ids.tolist() for name, ids in read_all(train).items()} == {"id": [0, 2]}
    assert read_all(val)["id"].tolist() == [1, 3]


def test_a_partition_folder_marks_the_validation_rows(tmp_path):
    write(tmp_path / "held=false" / "a", {"id": [0, 1, 2]})
    write(tmp_path / "held=true" / "a", {"id": [3]})
    parts = open_dataset(tmp_path, columns=["id"]).split("held", seed=0)
    assert [read_all(part)["id"].tolist() for part in parts] == [[0, 1, 2], [3]]


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ("bad", "'bad' is null, NaN or negative in 3 of 4 rows"),
        ("text", "'text' is string"),
        ("absent", "no column 'absent'"),
        (1.0, r"fraction in \[0, 1\); got 1.0"),
        (True, "got True"),
    ],
)
def test_a_validation_that_cannot_split_is_explained(tmp_path, validation, message):
    path = write(tmp_path / "a", {"id": range(4), "bad": [None, -1, np.nan, 1], "text": list("abcd")})
    with pytest.raises(ValueError, match=message):
        open_dataset(path, columns=["id"]).split(validation, seed=0)
