"""Uneven arrays in the readers and loaders. Expected batches are made row by row from Python lists."""

import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from data_loaders import BatchReader, ColumnOptions, Ragged, Transformation, ValidationReader, open_dataset
from data_loaders.pytorch_data_loaders import PytorchDataLoader, PytorchInmemDataLoader
from data_loaders.tensors import to_tensor

# Real zeros end some rows, and the last eight rows are empty.
ROWS = [[(row + at) % 4 for at in range(row * 5 % 9)] for row in range(40)] + [[]] * 8


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("uneven") / "rows.parquet"
    table = {"id": range(len(ROWS)), "x": ROWS, "pairs": [[[each, 0.5] for each in row] for row in ROWS]}
    pq.write_table(pa.table(table), path, row_group_size=10)
    return path


def opened(path, columns=("id", "x"), **options):
    return open_dataset(path, columns=list(columns), options=ColumnOptions(**options))


def read(dataset, batch_size=4, **arguments):
    with BatchReader(dataset, batch_size=batch_size, **{"num_epochs": 1} | arguments) as reader:
        return [batch._asdict() for batch in reader]


def check_padded(batch, expected=lambda row: row, name="x", length=None):
    rows = [expected(ROWS[int(each)]) for each in batch["id"]]
    length = length or max(1, *map(len, rows))
    assert batch[name].tolist() == [row + [0] * (length - len(row)) for row in rows]
    assert batch[f"{name}_mask"].tolist() == [[at < len(row) for at in range(length)] for row in rows]


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_each_batch_is_padded_to_its_own_longest_row_and_real_zeros_are_not_padding(path, workers):
    dataset, seen = opened(path, pad_to={"x": "longest"}), []
    for rank in range(workers):
        for batch in read(dataset, 2, rank=rank, world_size=workers):
            check_padded(batch)
            seen += batch["id"].tolist()
        with ValidationReader(dataset, batch_size=5, rank=rank, world_size=workers) as reader:
            for batch in islice(reader, reader.steps):
                check_padded(batch._asdict())
    assert sorted(seen) == list(range(len(ROWS)))


def test_a_fixed_length_has_a_mask_only_when_asked(path):
    assert list(read(opened(path, pad_to={"x": 9}))[0]) == ["id", "x"]
    for batch in read(opened(path, pad_to={"x": 9}, mask_cols=["x"])):
        check_padded(batch, length=9)


@pytest.mark.parametrize(
    ("cut", "kept"), [(3, slice(3)), ((3, "first"), slice(3)), ((3, "last"), slice(-3, None))]
)
def test_truncation_keeps_the_chosen_end(path, cut, kept):
    for batch in read(opened(path, pad_to={"x": "longest"}, truncate_to={"x": cut})):
        check_padded(batch, lambda row: row[kept])
    for batch in read(opened(path, pad_to={"x": 3}, truncate_to={"x": cut}, mask_cols=["x"])):
        check_padded(batch, lambda row: row[kept], length=3)
    for batch in read(opened(path, ragged_cols=["x"], truncate_to={"x": cut})):
        assert batch["x"].tolist() == [ROWS[each][kept] for each in batch["id"]]


def test_items_keep_their_own_shape_in_a_batch_of_empty_rows(path):
    for options in ({"ragged_cols": ["pairs"]}, {"pad_to": {"pairs": "longest"}}):
        last = read(opened(path, ["pairs"], **options), shuffle=False)[-1]["pairs"]
        assert last.shape == ((4, None, 2) if "ragged_cols" in options else (4, 1, 2))


def test_a_filled_null_row_has_no_items(tmp_path):
    pq.write_table(pa.table({"x": [[1, None], None, [3, 4]]}), tmp_path / "rows.parquet")
    (batch,) = read(opened(tmp_path, ["x"], ragged_cols=["x"], on_null=9), shuffle=False)
    assert batch["x"].tolist() == [[1, 9], [], [3, 4]]


def every_third_dropped(row):
    return None if row["id"] % 3 == 0 else {"id": row["id"], "x": row["x"], "made": [7, *row["x"].tolist()]}


@pytest.mark.parametrize("pool", ["thread", pytest.param("process", marks=pytest.mark.release)])
def test_padding_follows_the_batch_after_a_transformation_has_dropped_rows(path, pool):
    dataset = opened(path, pad_to={"x": "longest", "made": "longest"}, truncate_to={"made": 6})
    arguments = {"transformation": Transformation(every_third_dropped), "reader_pool_type": pool}
    with BatchReader(dataset, batch_size=3, **arguments) as reader:
        for batch in islice(reader, 30):
            assert len(batch.id) == 3
            check_padded(batch._asdict())
            check_padded(batch._asdict(), lambda row: [7, *row][:6], "made")


def test_a_batch_function_computes_on_the_items_and_no_padding(path):
    shifted = Transformation(batch_fn=lambda batch: batch | {"x": batch["x"] + 1})
    for batch in read(opened(path, pad_to={"x": "longest"}), transformation=shifted):
        check_padded(batch, lambda row: [each + 1 for each in row])


def test_a_transformations_own_padding_and_mask_survive_dropped_rows(path):
    def padded_on_the_left(batch):
        kept = batch["id"] % 3 > 0
        rows, mask = batch["x"][kept].padded()
        return {"id": batch["id"][kept], "x": rows[:, ::-1], "x_mask": mask[:, ::-1].astype(int)}

    transformation = Transformation(batch_fn=padded_on_the_left)
    with BatchReader(
        opened(path, pad_to={"x": "longest"}), batch_size=4, transformation=transformation
    ) as reader:
        for batch in islice(reader, 20):
            check_padded(batch._asdict(), lambda row: row[::-1])


def test_a_transformation_that_loses_the_mask_of_a_fixed_length_is_refused(path):
    lossy = Transformation(batch_fn=lambda batch: {"x": batch["x"]})
    with pytest.raises(ValueError, match="Return the mask too"):
        read(opened(path, pad_to={"x": 9}, mask_cols=["x"]), transformation=lossy)


@pytest.mark.parametrize(
    "load",
    [
        lambda reader: PytorchDataLoader(reader, 5, 0),
        lambda reader: PytorchDataLoader(reader, 3, 16),
        lambda reader: PytorchInmemDataLoader(reader, 3, 1, shuffle=True, limit_step_per_epoch=16),
    ],
)
def test_loaders_that_cut_batches_anew_keep_both_forms(path, load):
    dataset = opened(path, ["id", "x", "pairs"], pad_to={"x": "longest"}, ragged_cols=["pairs"])
    with BatchReader(dataset, batch_size=4, num_epochs=1) as reader:
        batches = list(load(reader))
    assert sorted(each for batch in batches for each in batch["id"].tolist()) == list(range(len(ROWS)))
    for batch in batches:
        check_padded(batch)
        assert batch["x_mask"].dtype == torch.bool
        assert batch["pairs"].tolist() == [[[each, 0.5] for each in ROWS[row]] for row in batch["id"]]


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_an_embedding_bag_takes_a_ragged_column_as_it_is(path, include_last_offset):
    bag = torch.nn.EmbeddingBag(4, 3, mode="sum", include_last_offset=include_last_offset)
    with BatchReader(opened(path, ragged_cols=["x"]), batch_size=4, num_epochs=1, shuffle=False) as reader:
        for batch in PytorchDataLoader(reader, 4, 0):
            expected = torch.stack([bag.weight[ROWS[row]].sum(0) for row in batch["id"]])
            torch.testing.assert_close(bag(batch["x"]), expected)
            if not include_last_offset:
                torch.testing.assert_close(bag(batch["x"].values, batch["x"].offsets), expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_ragged_is_indexed_as_a_list_of_its_rows_is(convert):
    rows = pickle.loads(pickle.dumps(Ragged.from_rows(ROWS).map_arrays(convert)))
    for picked in (slice(3, 9), slice(44, None), slice(5, 2), slice(-3, 99)):
        assert rows[picked].tolist() == ROWS[picked]
    assert rows[[7, 7, 47, 1]].tolist() == [ROWS[each] for each in (7, 7, 47, 1)]
    assert rows[-9].tolist() == ROWS[-9]
    assert rows.lengths.tolist() == list(map(len, ROWS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_to": {"x": "most"}}, "a length or 'longest'"),
        ({"truncate_to": {"x": (3, "left")}}, r"a pair such as \(100, 'last'\)"),
        ({"truncate_to": {"x": 3}}, "after truncate_to.*pad_to"),
        ({"pad_to": {"x": 4}, "mask_cols": ["x"]}, "pad_to gives it 4.*truncate_to"),
        ({"pad_to": {"x": 9}, "ragged_cols": ["x"]}, "both ragged_cols and pad_to"),
        ({"mask_cols": ["x"]}, "not padded"),
        ({"ragged_cols": ["id"]}, "holds int64 and not arrays"),
        ({"ragged_cols": ["x", "y"]}, "no transformation to make them"),
    ],
)
def test_options_that_cannot_apply_are_refused(path, options, message):
    with pytest.raises(ValueError, match=message):
        read(opened(path, **options))


def test_a_mask_that_augment_fn_computes_stays_boolean_in_torch(path):
    def hide_zeros(batch, rng):
        return batch | {"x_mask": np.where(batch["x"] > 0, batch["x_mask"], False)}

    for batch in read(opened(path, pad_to={"x": "longest"}), augment_fn=hide_zeros):
        assert (mask := to_tensor("x_mask", batch["x_mask"])).dtype == torch.bool
        assert mask.tolist() == (batch["x"] > 0).tolist()


@pytest.mark.parametrize(
    "change", [lambda batch: {"x": batch["x"]}, lambda batch: batch | {"x": batch["x"][:, :2]}]
)
def test_augment_fn_must_return_the_mask_of_a_padded_column(path, change):
    with pytest.raises(ValueError, match=r"augment_fn gave the padded column 'x'.*Return the mask too"):
        read(opened(path, pad_to={"x": "longest"}), augment_fn=lambda batch, rng: change(batch))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_rows_that_augment_fn_returns_for_a_ragged_column_are_packed_again(path, batch_size):
    def drop_first(batch, rng):
        return batch | {"pairs": [row[1:].tolist() for row in batch["pairs"]]}

    dataset = opened(path, ["id", "pairs"], ragged_cols=["pairs"])
    for batch in read(dataset, batch_size, augment_fn=drop_first):
        assert batch["pairs"].shape == (batch_size, None, 2)
        assert batch["pairs"].tolist() == [[[each, 0.5] for each in ROWS[at][1:]] for at in batch["id"]]
