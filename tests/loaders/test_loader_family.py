import itertools
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data_loaders.numpy_data_loaders import (
    NumpyAsyncDataLoader,
    NumpyDataLoader,
    NumpyInfiniteAsyncDataLoader,
)
from data_loaders.pytorch_data_loaders import (
    PetastormBatchedDataLoader,
    PytorchAsyncDataLoader,
    PytorchDataLoader,
    PytorchInfiniteAsyncDataLoader,
    PytorchInfiniteDataLoader,
    PytorchInmemAsyncDataLoader,
    PytorchInmemDataLoader,
)
from tests.loaders.readers import ForeignReader, counting_reader, flat_ids, ids


@pytest.fixture(params=itertools.product([NumpyAsyncDataLoader, PytorchAsyncDataLoader], [0, 1, 64]))
def make_loader(request):
    kind, size = request.param
    return partial(kind, async_loader_queue_size=size, shuffling_queue_capacity=0)


def one_batch(**columns):
    [batch] = PytorchDataLoader(ForeignReader([columns]), 100, 0)
    return batch


@given(st.lists(st.integers(0, 20), min_size=1, max_size=6), st.integers(1, 9), st.integers(0, 30))
def test_every_row_arrives_once_and_whole_in_full_batches(sizes, batch_size, capacity):
    batches = list(NumpyDataLoader(counting_reader(*sizes), batch_size, capacity))
    seen = flat_ids(batches)
    assert (sorted(seen) if capacity else seen) == list(range(sum(sizes)))
    assert all(len(batch["id"]) == batch_size for batch in batches[:-1])
    assert all(len(batch["id"]) and (batch["pair"][:, 1] == -batch["id"]).all() for batch in batches)


def test_the_shuffling_queue_mixes_row_groups_by_the_readers_seed_and_anew_each_pass():
    def two_epochs(seed):
        loader = NumpyDataLoader(counting_reader(50, 50, 50, 50, seed=seed), 20, 100)
        return flat_ids(loader), flat_ids(loader)

    first, second = two_epochs(1)
    assert two_epochs(1) == (first, second)
    assert first != second
    assert first != two_epochs(2)[0]
    assert {row // 50 for row in first[:20]} == {0, 1}


def test_a_limit_cuts_epochs_and_a_spent_reader_is_reset(make_loader):
    with make_loader(reader=counting_reader(5, 4), batch_size=2, limit_step_per_epoch=3) as loader:
        assert len(loader) == 3
        assert [flat_ids(loader) for _ in range(3)] == [[0, 1, 2, 3, 4, 5], [6, 7, 8], [0, 1, 2, 3, 4, 5]]


def test_a_reader_that_ends_exactly_at_the_limit_gives_no_empty_epoch(make_loader):
    with make_loader(reader=counting_reader(4), batch_size=2, limit_step_per_epoch=2) as loader:
        assert [flat_ids(loader) for _ in range(3)] == [[0, 1, 2, 3]] * 3


def test_without_a_limit_the_epoch_after_one_left_early_is_the_whole_reader(make_loader):
    with make_loader(reader=counting_reader(5, 5, 5), batch_size=2) as loader:
        assert len(loader) == 0
        next(iter(loader))
        assert flat_ids(loader) == list(range(15))


def test_a_failed_reader_fails_every_later_epoch(make_loader):
    reader = ForeignReader([{"id": np.arange(2)}, OSError("lost"), {"id": np.arange(2)}])
    with make_loader(reader=reader, batch_size=2) as loader:
        for _ in range(3):
            with pytest.raises(OSError, match="lost"):
                list(loader)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 6), max_size=8), st.sampled_from([0, 1, 2, 64]))
def test_an_infinite_loader_loses_and_repeats_no_row_however_epochs_are_left(wanted, size):
    with NumpyInfiniteAsyncDataLoader(
        reader=counting_reader(7, 4, num_epochs=None),
        batch_size=3,
        shuffling_queue_capacity=0,
        limit_step_per_epoch=5,
        async_loader_queue_size=size,
    ) as loader:
        epochs = [list(itertools.islice(loader, count)) for count in wanted] + [list(loader)]
    assert [len(epoch) for epoch in epochs] == [min(count, 5) for count in wanted] + [5]
    seen = flat_ids(itertools.chain(*epochs))
    assert seen == [row % 11 for row in range(len(seen))]


@pytest.mark.parametrize("kind", [PytorchInfiniteDataLoader, PytorchInfiniteAsyncDataLoader])
def test_an_infinite_loader_refuses_a_finite_reader(kind):
    with pytest.raises(ValueError, match="num_epochs=1"):
        kind(reader=counting_reader(4), batch_size=2, shuffling_queue_capacity=0)


def test_a_reader_that_cuts_the_same_batches_is_handed_on_one_for_one_without_a_copy():
    reader = counting_reader(4, 3, 4, batch_size=4)
    batches = list(PytorchDataLoader(reader, 4, 0))
    assert ids(batches) == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9, 10]]
    for batch, item in zip(batches, reader.items, strict=True):
        assert batch["pair"].data_ptr() == item["pair"].ctypes.data


def test_rows_are_collated_by_column():
    rows = [{"id": n, "x": np.full(2, n, np.float32), "tokens": [n, n], "text": f"t{n}"} for n in range(3)]
    first, last = PytorchDataLoader(ForeignReader(rows, batched_output=False), 2, 0)
    assert ids([first, last]) == [[0, 1], [2]]
    assert first["x"].dtype == torch.float32
    assert first["x"].tolist() == first["tokens"].tolist() == [[0, 0], [1, 1]]
    assert first["text"] == ["t0", "t1"]


def test_rows_of_uneven_shape_arrive_as_a_list_or_stacked_in_batches_of_one():
    rows = [{"x": np.arange(n)} for n in (1, 3, 2)]
    [batch] = PytorchDataLoader(ForeignReader(rows, batched_output=False), 3, 0)
    assert [cell.tolist() for cell in batch["x"]] == [[0], [0, 1, 2], [0, 1]]
    singles = PytorchDataLoader(ForeignReader(rows, batched_output=False), 1, 8)
    assert sorted(tuple(batch["x"].shape) for batch in singles) == [(1, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize(
    ("stored", "value", "arrives"),
    [
        ("bool", 1, torch.uint8),
        ("int8", -128, torch.int8),
        ("uint16", 2**16 - 1, torch.int32),
        ("uint32", 2**32 - 1, torch.int64),
        ("uint64", 2**63 - 1, torch.int64),
        ("float64", 0.1, torch.float64),
        (">i4", 7, torch.int32),
        ("datetime64[D]", 19_000, torch.int64),
        ("datetime64[us]", 10**15, torch.int64),
    ],
)
def test_values_survive_in_a_type_that_torch_computes_with(stored, value, arrives):
    tensor = one_batch(x=np.array([value], dtype=stored))["x"]
    assert (tensor.dtype, (tensor + 0).tolist()) == (arrives, [value])


def test_an_unsigned_value_too_large_for_int64_is_an_error_not_a_negative_number():
    with pytest.raises(ValueError, match=r"'hash'.*9223372036854775808"):
        one_batch(hash=np.array([2**63], dtype=np.uint64))


def test_text_and_bytes_arrive_as_lists():
    batch = one_batch(a=np.array(["é", "bc"]), b=np.array([b"\x00", b"y"], dtype=object))
    assert batch == {"a": ["é", "bc"], "b": [b"\x00", b"y"]}


def test_a_reversed_axis_of_length_one_becomes_a_tensor():
    reader = ForeignReader([{"id": np.arange(3)[::-1][:1]}], batch_size=1)
    assert ids(PytorchDataLoader(reader, 1, 0)) == [[2]]


def test_read_only_and_reversed_arrays_become_tensors_of_their_own():
    frozen = np.frombuffer(bytes([1, 2]), np.uint8)
    batch = one_batch(frozen=frozen, backwards=np.arange(2)[::-1])
    batch["frozen"] += 1
    assert (frozen.tolist(), batch["backwards"].tolist()) == ([1, 2], [1, 0])


@pytest.mark.parametrize("size", [0, 2])
def test_the_in_memory_loader_stops_its_reader_and_reshuffles_the_same_rows(size):
    reader = counting_reader(30, num_epochs=None)
    with PytorchInmemAsyncDataLoader(
        reader=reader,
        batch_size=4,
        num_epochs=2,
        shuffle=True,
        limit_step_per_epoch=5,
        async_loader_queue_size=size,
    ) as loader:
        assert reader.stopped
        first, second = flat_ids(loader), flat_ids(loader)
        with pytest.raises(RuntimeError, match="num_epochs=2"):
            list(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))


def test_the_in_memory_loader_replays_short_batches_unharmed_by_changes_in_place():
    loader = PytorchInmemDataLoader(counting_reader(2, 1, 2, batch_size=2), 2, None, limit_step_per_epoch=3)
    for batch in loader:
        batch["id"].zero_()
    assert ids(loader) == [[0, 1], [2], [3, 4]]


def test_the_in_memory_loader_needs_a_limit():
    with pytest.raises(ValueError, match="limit_step_per_epoch=-1"):
        PytorchInmemDataLoader(counting_reader(4), 2, 1)


def test_petastorms_batched_loader_warns_of_the_keywords_that_it_ignores():
    with pytest.warns(UserWarning, match="no effect"):
        loader = PetastormBatchedDataLoader(reader=counting_reader(5), batch_size=2, limit_step_per_epoch=1)
    assert ids(loader) == [[0, 1], [2, 3], [4]]


def test_the_old_import_paths_give_the_same_classes():
    from horovod_spark_ext import data_loaders
    from horovod_spark_ext.data_loaders import pytorch_data_loaders

    assert data_loaders.PytorchDataLoader is PytorchDataLoader
    assert data_loaders.PytorchAsyncDataLoader is PytorchAsyncDataLoader
    assert pytorch_data_loaders.PytorchInmemAsyncDataLoader is PytorchInmemAsyncDataLoader
