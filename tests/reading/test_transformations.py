"""Users' functions: what they get, where they run, and what happens when they drop rows or fail."""

import os
import threading
from collections import Counter

import numpy as np
import psutil
import pytest

from data_loaders import BatchReader, Transformation, open_dataset
from tests.reading.parquet import WAYS_TO_READ, flat, id_batches, ranks, read_all, write, write_ids


@pytest.fixture
def dataset(tmp_path):
    return open_dataset(write_ids(tmp_path, [12, 8], [20]))


def test_a_tokeniser_gets_the_strings(tmp_path):
    def tokenise(row):
        return {"tokens": [len(word) for word in row["text"].split()], "size": len(row["blob"])}

    path = write(tmp_path / "a", {"text": ["a bb", "ccc é"], "blob": [b"\x00", b"ab\x00"]})
    found = read_all(open_dataset(path), transformation=Transformation(row_fn=tokenise))
    assert (found["tokens"].tolist(), found["size"].tolist()) == ([[1, 2], [3, 1]], [1, 3])


def test_ragged_arrays_reach_a_function_that_evens_them(tmp_path):
    dataset = open_dataset(write(tmp_path / "a", {"x": [[1], [2, 3, 4], []]}))
    transformation = Transformation(batch_fn=lambda batch: {"sum": [row.sum() for row in batch["x"]]})
    assert read_all(dataset, transformation=transformation)["sum"].tolist() == [1, 9, 0]


def test_rows_then_batches_then_field_edits_apply_in_order(dataset):
    transformation = Transformation(
        row_fn=lambda row: {**row, "x": [row["id"], 1]},
        batch_fn=lambda batch: {**batch, "x": batch["x"] * 2},
        edit_fields=[("x", np.float32, (2,), False)],
        removed_fields=["id"],
    )
    with BatchReader(dataset, batch_size=2, shuffle=False, transformation=transformation) as reader:
        assert list(reader.schema.fields) == ["x"]
        (x,) = next(reader)
    np.testing.assert_array_equal(x, np.array([[0, 2], [2, 2]], "f4"), strict=True)


@pytest.mark.parametrize("pool", ["thread", "process", "dummy"])
def test_the_pool_decides_where_a_function_runs_and_not_the_order(dataset, pool):
    def locate(row):
        return {**row, "pid": os.getpid(), "thread": threading.get_native_id()}

    transformation = Transformation(row_fn=locate)
    with BatchReader(
        dataset, batch_size=4, num_epochs=1, reader_pool_type=pool, transformation=transformation
    ) as reader:
        ids, pids, threads = map(np.concatenate, zip(*reader, strict=True))
    reader.join()
    assert ids.tolist() == flat(id_batches(BatchReader(dataset, batch_size=4, num_epochs=1)))
    assert (threading.get_native_id() in threads) == (pool == "dummy")
    assert (os.getpid() in pids) == (pool != "process")
    assert not any(map(psutil.pid_exists, set(pids.tolist()) - {os.getpid()}))


@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_changes_in_place_never_pile_up_over_passes(tmp_path, way):
    def double(batch):
        batch["id"] *= 2
        batch["pair"] *= 2
        return {"id": batch["id"] + batch["pair"][:, 0]}

    dataset = open_dataset(write(tmp_path / "a", {"id": range(10), "pair": [[1, 1]] * 10}))
    arguments = {"transformation": Transformation(batch_fn=double), **WAYS_TO_READ[way]}
    ids = flat(id_batches(BatchReader(dataset, batch_size=5, num_epochs=3, **arguments)))
    assert Counter(ids) == dict.fromkeys(range(2, 22, 2), 3)


@pytest.mark.parametrize(
    "transformation",
    [
        Transformation(row_fn=lambda row: row if row["id"] % 19 == 0 else None),
        Transformation(batch_fn=lambda batch: {"id": batch["id"][batch["id"] % 19 == 0]}),
        Transformation(batch_fn=lambda batch: {"id": [i for i in batch["id"] if i % 19 == 0]}),
    ],
    ids=["rows", "arrays", "lists"],
)
def test_dropping_rows_leaves_full_batches_and_equal_steps(dataset, transformation):
    streams = ranks(BatchReader, dataset, 2, batch_size=4, num_epochs=2, transformation=transformation)
    assert [[len(ids) for ids in batches] for batches in streams] == [[4] * 10] * 2
    assert set(flat(streams)) == {0, 19, 38}


def test_a_rank_whose_rows_are_all_dropped_raises_instead_of_waiting(dataset):
    transformation = Transformation(batch_fn=lambda batch: {"id": batch["id"][batch["id"] < 20]})
    arguments = {"batch_size": 500, "world_size": 2, "shuffle": False, "transformation": transformation}
    assert len(flat(id_batches(BatchReader(dataset, rank=0, **arguments), 3))) == 1500
    with pytest.raises(ValueError, match="dropped every row"):
        next(BatchReader(dataset, rank=1, **arguments))


@pytest.mark.parametrize("argument", ["row_fn", "batch_fn"])
def test_dropping_every_row_is_an_error(dataset, argument):
    reader = BatchReader(dataset, batch_size=64, transformation=Transformation(**{argument: lambda _: None}))
    with pytest.raises(ValueError, match="dropped every row"):
        next(reader)


@pytest.mark.parametrize("pool", ["thread", "process", "dummy"])
def test_an_error_reaches_the_consumer_every_time(dataset, pool):
    transformation = Transformation(row_fn=lambda row: row["absent"])
    reader = BatchReader(
        dataset, batch_size=4, workers_count=1, reader_pool_type=pool, transformation=transformation
    )
    for _ in range(2):
        with pytest.raises(KeyError, match="absent") as caught:
            next(reader)
    assert pool != "process" or "<lambda>" in str(caught.value.__cause__)


def test_stop_iteration_in_a_function_is_not_the_end_of_the_data(dataset):
    with pytest.raises(RuntimeError, match="StopIteration"):
        read_all(dataset, transformation=Transformation(row_fn=lambda row: next(iter(()))))


def test_a_process_that_dies_is_an_error(dataset):
    transformation = Transformation(row_fn=lambda row: os._exit(7))
    with pytest.raises(RuntimeError, match="ended with status 7"):
        read_all(dataset, workers_count=1, reader_pool_type="process", transformation=transformation)


def test_a_function_that_cannot_reach_a_process_is_refused_at_once(dataset):
    lock = threading.Lock()
    transformation = Transformation(row_fn=lambda row: lock and row)
    with pytest.raises(ValueError, match="cannot send the transformation"):
        BatchReader(dataset, batch_size=4, reader_pool_type="process", transformation=transformation)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"row_fn": lambda row: [1]}, "row transformation returned list"),
        ({"row_fn": lambda row: {f"c{row['id']}": 1}}, r"\['c0'\] for one row and \['c1'\]"),
        ({"batch_fn": lambda batch: batch["id"]}, "batch transformation returned ndarray"),
        ({"batch_fn": lambda batch: {"a": [1], "b": [1, 2]}}, "'a': 1, 'b': 2"),
        ({"edit_fields": [("x", "f4", (), False)]}, "edit_fields names 'x'"),
        ({"edit_fields": [("id", "f4", (2,), False)]}, r"the shape \(2,\), but .* \(\)"),
    ],
)
def test_a_wrong_result_is_explained(dataset, arguments, message):
    with pytest.raises(ValueError, match=message):
        read_all(dataset, transformation=Transformation(**arguments))


@pytest.mark.parametrize("pool", ["thread", "process"])
def test_stop_frees_a_consumer_while_a_function_is_stuck(dataset, tmp_path, pool):
    os.mkfifo(pipe := tmp_path / "pipe")
    transformation = Transformation(batch_fn=lambda batch: pipe.read_bytes() or None)
    reader = BatchReader(
        dataset, batch_size=4, workers_count=1, reader_pool_type=pool, transformation=transformation
    )
    results = []
    consumer = threading.Thread(target=lambda: results.append(list(reader)))
    consumer.start()
    # Opening returns once the function has the other end, and the function reads until this one closes.
    with pipe.open("wb"):
        reader.stop()
        consumer.join()
    reader.join()
    assert results == [[]]


def test_no_thread_outlives_stop_and_join(dataset):
    before = set(threading.enumerate())
    reader = BatchReader(dataset, batch_size=4, window_bytes=100, transformation=Transformation(dict))
    next(reader)
    reader.stop()
    reader.join()
    assert set(threading.enumerate()) <= before
    assert list(reader) == []
