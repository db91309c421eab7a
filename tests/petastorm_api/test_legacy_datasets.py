"""Datasets that Petastorm 0.4.0 and 0.7.6 wrote, against pyarrow, NumPy and Pillow used directly."""

import io
from decimal import Decimal

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from data_loaders import BatchReader, open_dataset
from data_loaders.petastorm import make_batch_reader, make_reader
from data_loaders.petastorm.etl.dataset_metadata import get_schema_from_dataset_url
from data_loaders.petastorm.predicates import in_set
from data_loaders.petastorm.pytorch import BatchedDataLoader, DataLoader, InMemBatchedDataLoader


@pytest.fixture(scope="module", params=["0.4.0", "0.7.6"])
def folder(request, shared_data):
    return shared_data / f"petastorm-{request.param}"


@pytest.fixture(scope="module")
def expected(folder):
    def decoded(cell):
        if not isinstance(cell, bytes):
            return cell
        return (np.load if cell.startswith(b"\x93NUMPY") else Image.open)(io.BytesIO(cell))

    rows = pq.read_table(folder).to_pylist()
    return {row["id"]: {name: decoded(cell) for name, cell in row.items()} for row in rows}


def test_every_cell_of_every_row_is_decoded(folder, expected):
    with make_reader(folder.as_uri()) as reader:
        rows = [row._asdict() for row in reader]
    assert sorted(row["id"] for row in rows) == list(range(100))
    for row in rows:
        assert row.keys() == expected[row["id"]].keys()
        assert row["matrix"].shape == row["image_png"].shape == (32, 16, 3)
        for name, value in row.items():
            np.testing.assert_array_equal(value, expected[row["id"]][name], err_msg=name)
            declared = reader.schema.fields[name].numpy_dtype
            assert value is None or declared is (Decimal if name == "decimal" else value.dtype.type)


def test_fields_of_the_stored_schema_choose_columns_and_a_partition_chooses_rows(folder, expected):
    schema = get_schema_from_dataset_url(folder.as_uri())
    with make_reader(
        folder, [schema.id, "matrix_u.*16"], predicate=in_set(["p_3"], "partition_key")
    ) as reader:
        rows = list(reader)
    assert rows[0]._fields == ("id", "matrix_uint16")
    assert {row.id for row in rows} == {n for n, row in expected.items() if row["partition_key"] == "p_3"}


def test_a_single_file_is_decoded_with_the_schema_above_it(folder, expected):
    with make_reader([f"file://{path}" for path in folder.glob("partition_key=p_1/*.parquet")]) as reader:
        row = next(reader)
    np.testing.assert_array_equal(row.image_png, expected[row.id]["image_png"])


def test_the_batch_reader_warns_and_gives_encoded_bytes(folder, expected):
    with pytest.warns(UserWarning, match="'matrix'"), make_batch_reader(folder, ["id", "matrix"]) as reader:
        batch = next(reader)
    np.testing.assert_array_equal(np.load(io.BytesIO(batch.matrix[0])), expected[batch.id[0]]["matrix"])


@pytest.mark.parametrize("loader_class", [DataLoader, BatchedDataLoader, InMemBatchedDataLoader])
def test_the_pytorch_loaders_give_image_tensors(loader_class, folder, expected):
    with loader_class(make_reader(folder, ["id", "image_png"]), batch_size=64) as loader:
        batches = list(loader)
    assert [len(batch["id"]) for batch in batches] == [64, 36]
    for batch in batches:
        np.testing.assert_array_equal(
            batch["image_png"], [expected[n]["image_png"] for n in batch["id"].tolist()]
        )


def test_the_estimators_reader_decodes_the_same_images(folder, expected):
    with BatchReader(open_dataset(folder, columns=["id", "image_png", "matrix"]), batch_size=100) as reader:
        batch = next(reader)
    assert sorted(batch.id) == list(range(100))
    for name in ("image_png", "matrix"):
        np.testing.assert_array_equal(getattr(batch, name), [expected[n][name] for n in batch.id])
