"""`augment_fn`: where it runs, what its generator follows from, and what it may return."""

import os
from itertools import islice

import numpy as np
import pytest

from data_loaders import BatchReader, Transformation, open_dataset
from data_loaders.pytorch_data_loaders import PytorchInmemDataLoader
from data_loaders.reading.readers import SplitBatchReader
from tests.reading.parquet import write_ids

DROPS = Transformation(batch_fn=lambda batch: {"id": batch["id"][batch["id"] % 3 > 0]})


@pytest.fixture
def dataset(tmp_path):
    return open_dataset(write_ids(tmp_path, [12, 12], [24]))


def draw(batch, rng):
    return {**batch, "draw": rng.integers(2**62, size=len(batch["id"]))}


def taken(reader, batches):
    return [(batch.id.tolist(), batch.draw.tolist()) for batch in islice(reader, batches)]


def read(dataset, batches, kind=BatchReader, **arguments):
    with kind(dataset, **{"batch_size": 4, "augment_fn": draw} | arguments) as reader:
        return taken(reader, batches)


@pytest.mark.parametrize("world_size", [1, 3, pytest.param(8, marks=pytest.mark.release)])
@pytest.mark.parametrize("inmemory_cache_all", [False, True])
def test_no_draw_repeats_between_passes_ranks_or_seeds(dataset, world_size, inmemory_cache_all):
    shared = {"world_size": world_size, "shuffle": False, "inmemory_cache_all": inmemory_cache_all}
    streams = [
        read(dataset, 36, rank=rank, seed=seed, **shared) for rank in range(world_size) for seed in (0, 1)
    ]
    draws = [value for stream in streams for _, values in stream for value in values]
    assert len(set(draws)) == len(draws) == world_size * 2 * 36 * 4


@pytest.mark.parametrize("pool", ["thread", pytest.param("process", marks=pytest.mark.release)])
@pytest.mark.parametrize("transformation", [None, DROPS], ids=["plain", "drops"])
def test_the_pool_changes_no_draw_and_augmenting_changes_no_row(dataset, pool, transformation):
    found = read(dataset, 30, reader_pool_type=pool, workers_count=3, transformation=transformation)
    assert found == read(dataset, 30, reader_pool_type="dummy", transformation=transformation)
    with BatchReader(dataset, batch_size=4, transformation=transformation) as plain:
        assert [ids for ids, _ in found] == [batch.id.tolist() for batch in islice(plain, 30)]


def test_the_process_pool_runs_it_in_another_process(dataset):
    def locate(batch, rng):
        return {"process": [os.getpid()] * len(batch["id"])}

    with BatchReader(
        dataset, batch_size=4, augment_fn=locate, reader_pool_type="process", workers_count=1
    ) as reader:
        assert next(reader).process[0] != os.getpid()


@pytest.mark.parametrize(
    "arguments",
    [{}, {"shuffle_buffer_size": 8, "window_bytes": 64}, {"inmemory_cache_all": True}, {"num_epochs": 5}],
    ids=["held", "windows", "cached", "finite"],
)
@pytest.mark.parametrize("transformation", [None, DROPS], ids=["plain", "drops"])
def test_a_reader_resumed_at_any_batch_draws_what_an_unbroken_one_does(dataset, arguments, transformation):
    arguments = {"batch_size": 5, "rank": 1, "world_size": 3, "transformation": transformation} | arguments
    whole = read(dataset, 16, **arguments)
    with BatchReader(dataset, augment_fn=draw, **arguments) as first:
        for done in range(1, 16):
            next(first)
            with BatchReader(dataset, augment_fn=draw, **arguments) as second:
                second.load_state_dict(first.state_dict())
                assert taken(second, 16 - done) == whole[done:]


@pytest.mark.parametrize(
    ("step_rows", "arguments"), [(12, {}), (10, {"kind": SplitBatchReader, "step_rows": 10})]
)
def test_so_does_one_that_is_told_only_the_rows_trained(dataset, step_rows, arguments):
    arguments = {"rank": 1, "world_size": 3} | arguments
    whole = read(dataset, 12, start_row=0, **arguments)
    for done in range(1, 12):
        assert read(dataset, 12 - done, start_row=done * step_rows, **arguments) == whole[done:]


def test_a_change_in_place_does_not_reach_the_rows_that_are_kept_in_memory(dataset):
    def shift(batch, rng):
        batch["id"] += 100
        return batch

    with BatchReader(dataset, batch_size=48, inmemory_cache_all=True, augment_fn=shift) as reader:
        assert [sorted(batch.id) for batch in islice(reader, 3)] == [list(range(100, 148))] * 3


def test_built_in_steps_and_then_the_function_see_each_refilled_batch_whole(dataset):
    def count(batch):
        return {**batch, "rows": np.full(len(batch["id"]), len(batch["id"]))}

    steps = Transformation(batch_fn=DROPS.batch_fn, after=[count])
    with BatchReader(
        dataset,
        batch_size=4,
        transformation=steps,
        augment_fn=lambda batch, rng: {"twice": 2 * batch["rows"]},
    ) as reader:
        assert [batch.twice.tolist() for batch in islice(reader, 12)] == [[8] * 4] * 12


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch, rng: None, "augment_fn returned NoneType"),
        (lambda batch, rng: {"id": batch["id"][1:]}, "augment_fn returned 3 rows for a batch of 4"),
        (lambda batch, rng: {**batch, "x": [1]}, "augment_fn returned columns with these numbers of rows"),
        ("flip", "augment_fn must be a function"),
    ],
)
def test_a_result_that_is_not_the_batch_is_refused(dataset, function, message):
    with pytest.raises(ValueError, match=message):
        read(dataset, 1, augment_fn=function)


def test_a_loader_that_would_replay_one_set_of_draws_is_refused(dataset):
    refused = pytest.raises(ValueError, match="augment_fn would never draw again")
    with BatchReader(dataset, batch_size=4, augment_fn=draw) as reader, refused:
        PytorchInmemDataLoader(reader, 4, num_epochs=2, limit_step_per_epoch=3)
