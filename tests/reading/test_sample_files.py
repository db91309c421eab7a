"""Files written by other projects. pyarrow, NumPy and Pillow say what is in them."""

import io
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from data_loaders import BatchReader, ColumnOptions, Transformation, open_dataset
from tests.reading.parquet import read_all

SAMPLES = [
    "alltypes_dictionary",
    "alltypes_plain",
    "byte_stream_split.zstd",
    "datapage_v2.snappy",
    "fixed_length_decimal_legacy",
    "float16_nonzeros_and_nans",
    "int32_decimal",
    "int32_with_null_pages",
    "list_columns",
    "nested_lists.snappy",
    "null_list",
    "old_list_structure",
]


def plain(value):
    if isinstance(value, list | np.ndarray):
        return [plain(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value


def has_null(value):
    return value is None or (isinstance(value, list) and any(map(has_null, value)))


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_column_has_the_values_that_pyarrow_reads(shared_data, sample):
    path = shared_data / "parquet" / f"{sample}.parquet"
    table = pq.read_table(path)
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_timestamp(cells.type):
            cells = cells.cast(pa.timestamp("us")).cast(pa.int64())
        expected = [plain(value) for value in cells.to_pylist() if not has_null(value)]
        if len(expected) < len(cells):
            with pytest.raises(ValueError, match=f"Column '{name}' has .* null"):
                open_dataset(path, columns=[name])
        dataset = open_dataset(path, columns=[name], options=ColumnOptions(on_null="drop"))
        assert dataset.num_rows == len(expected)
        transformation = None
        if None in dataset.columns[name].shape and expected:
            with pytest.raises(ValueError, match=f"Column '{name}' has .*arrays of length"):
                read_all(dataset)
            transformation = Transformation(batch_fn=dict)
        if expected:
            np.testing.assert_equal(plain(read_all(dataset, transformation=transformation)[name]), expected)


@pytest.mark.parametrize(
    ("version", "pool"), [("0.4.0", "thread"), ("0.7.6", "thread"), ("0.7.6", "process")]
)
def test_petastorm_images_and_arrays_are_decoded(shared_data, version, pool):
    folder = shared_data / f"petastorm-{version}"
    names = ["id", "image_png", "matrix", "partition_key"]
    stored = {row["id"]: row for row in pq.read_table(folder, columns=names).to_pylist()}
    dataset = open_dataset(folder, columns=names)
    assert dataset.columns["image_png"].shape == dataset.columns["matrix"].shape == (32, 16, 3)
    with BatchReader(
        dataset, batch_size=25, num_epochs=1, window_bytes=200_000, reader_pool_type=pool
    ) as reader:
        for batch in reader:
            for number, image, matrix, key in zip(*batch, strict=True):
                row = stored.pop(number)
                np.testing.assert_array_equal(image, Image.open(io.BytesIO(row["image_png"])), strict=True)
                np.testing.assert_array_equal(matrix, np.load(io.BytesIO(row["matrix"])), strict=True)
                assert key == row["partition_key"]
    assert not stored


@pytest.mark.parametrize("version", ["0.4.0", "0.7.6"])
def test_every_petastorm_field_reaches_a_transformation(shared_data, version):
    dataset = open_dataset(shared_data / f"petastorm-{version}", options=ColumnOptions(on_null=0))
    found = read_all(dataset, transformation=Transformation(batch_fn=dict))
    assert found.keys() == dataset.unischema.fields.keys()
    assert sorted(found["id"]) == list(range(100))


def test_a_single_petastorm_file_finds_the_schema_above_it(shared_data):
    (file,) = (shared_data / "petastorm-0.7.6" / "partition_key=p_0").iterdir()
    for url in (file, file.parent):
        assert open_dataset(url, columns=["image_png"]).head(2)["image_png"].shape == (2, 32, 16, 3)
