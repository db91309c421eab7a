"""The loader family over `BatchReader` and `ValidationReader`."""

import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_loaders import BatchReader, Transformation, ValidationReader, open_dataset
from data_loaders.numpy_data_loaders import NumpyAsyncDataLoader, NumpyInfiniteAsyncDataLoader
from data_loaders.pytorch_data_loaders import (
    PytorchAsyncDataLoader,
    PytorchInfiniteAsyncDataLoader,
    PytorchInmemDataLoader,
)
from tests.loaders.readers import flat_ids, ids

ROWS = 50
ENDLESS = pytest.mark.parametrize("kind", [NumpyInfiniteAsyncDataLoader, PytorchInfiniteAsyncDataLoader])
QUEUE_SIZES = pytest.mark.parametrize("size", [0, 1, 64])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "data.parquet"
    table = pa.table({"id": np.arange(ROWS), "pair": [[n, -n] for n in range(ROWS)]})
    pq.write_table(table, path, row_group_size=7)
    return open_dataset(path)


def loader_over(reader, kind, steps, size=4):
    return kind(
        reader=reader,
        batch_size=reader.batch_size,
        shuffling_queue_capacity=0,
        limit_step_per_epoch=steps,
        async_loader_queue_size=size,
    )


@ENDLESS
@QUEUE_SIZES
def test_epochs_on_two_ranks_use_every_row_equally_often(kind, size, dataset):
    counts = Counter()
    for rank in range(2):
        reader = BatchReader(dataset, batch_size=5, rank=rank, world_size=2, shuffle_buffer_size=16)
        with loader_over(reader, kind, 3, size) as loader:
            for batch in itertools.chain.from_iterable([loader] * 5):
                assert (batch["pair"][:, 1] == -batch["id"]).all()
                counts.update(batch["id"].tolist())
        assert reader.stopped
    assert counts == dict.fromkeys(range(ROWS), 3)


@ENDLESS
@QUEUE_SIZES
def test_an_epoch_left_early_costs_no_batch_and_the_next_is_whole(kind, size, dataset):
    with BatchReader(dataset, batch_size=4, seed=1) as reader:
        stream = [batch.id.tolist() for batch in itertools.islice(reader, 7)]
    with loader_over(BatchReader(dataset, batch_size=4, seed=1), kind, 5, size) as loader:
        assert ids(itertools.islice(loader, 2)) == stream[:2]
        assert ids(loader) == stream[2:]


@pytest.mark.parametrize("kind", [NumpyAsyncDataLoader, PytorchAsyncDataLoader])
def test_each_epoch_over_a_finite_reader_is_a_new_shuffle_of_every_row(kind, dataset):
    with loader_over(BatchReader(dataset, batch_size=8, num_epochs=1), kind, -1) as loader:
        first, second = flat_ids(loader), flat_ids(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(ROWS))


@pytest.mark.parametrize("in_memory", [False, True])
def test_validation_counts_each_row_once_in_every_epoch(in_memory, dataset):
    seen = []
    for rank in range(3):
        with ValidationReader(dataset, batch_size=4, rank=rank, world_size=3) as reader:
            if in_memory:
                loader = PytorchInmemDataLoader(reader, 4, None, limit_step_per_epoch=reader.steps)
                first, second = ids(loader), ids(loader)
            else:
                with loader_over(reader, PytorchInfiniteAsyncDataLoader, reader.steps) as loader:
                    first, second = ids(loader), ids(loader)
        assert (first, len(first)) == (second, 5)
        seen += itertools.chain(*first)
    assert sorted(seen) == list(range(ROWS))


@ENDLESS
@QUEUE_SIZES
def test_an_error_in_the_readers_pool_reaches_the_consumer_in_every_epoch(kind, size, dataset):
    reader = BatchReader(dataset, batch_size=4, transformation=Transformation(lambda row: row["absent"]))
    with loader_over(reader, kind, 3, size) as loader:
        for _ in range(3):
            with pytest.raises(KeyError, match="absent"):
                list(loader)
