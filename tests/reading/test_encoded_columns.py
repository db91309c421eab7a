"""Petastorm's encoded cells, in files whose cells NumPy and Pillow wrote."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from data_loaders import ColumnOptions, Transformation, open_dataset
from data_loaders.petastorm_format.schema import CompressedImageCodec, NdarrayCodec, Unischema, UnischemaField
from data_loaders.petastorm_format.stored_schema import UNISCHEMA_KEY, dump_unischema
from tests.reading.parquet import read_all, read_path, write

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)


def saved(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def png(image):
    return saved(lambda stream: Image.fromarray(image).save(stream, "png"))


def npy(values):
    return saved(lambda stream: np.save(stream, np.array(values, "f8")))


@pytest.fixture
def folder(tmp_path):
    fields = [
        UnischemaField("image", np.uint8, IMAGES.shape[1:], CompressedImageCodec(), False),
        UnischemaField("series", np.float64, (None,), NdarrayCodec(), False),
        UnischemaField("pair", np.float64, (2,), NdarrayCodec(), True),
        UnischemaField("damaged", np.float64, (2,), NdarrayCodec(), False),
    ]
    columns = {
        "image": [png(image) for image in IMAGES],
        "series": [npy([1]), npy([2, 3, 4]), npy([])],
        "pair": [npy([1, 2]), None, npy([3, 4])],
        "damaged": [npy([1, 2]), b"junk", npy([3, 4])],
    }
    write(tmp_path / "a", columns, row_group_size=2)
    metadata = {UNISCHEMA_KEY: dump_unischema(Unischema("rows", fields))}
    pq.write_metadata(pa.table(columns).schema.with_metadata(metadata), tmp_path / "_common_metadata")
    return tmp_path


def test_images_arrive_as_rgb_in_the_type_asked_for(folder):
    np.testing.assert_array_equal(read_path(folder, ["image"])["image"], IMAGES, strict=True)
    found = read_path(folder, ["image"], column_dtypes={"image": "float32"})["image"]
    np.testing.assert_array_equal(found, IMAGES.astype("f4"), strict=True)


def test_encoded_arrays_of_several_lengths_are_padded_transformed_or_named(folder):
    found = read_path(folder, ["series"], pad_to={"series": 3}, float_dtype="float32")["series"]
    np.testing.assert_array_equal(found, np.array([[1, 0, 0], [2, 3, 4], [0, 0, 0]], "f4"), strict=True)
    dataset = open_dataset(folder, columns=["series"])
    summed = Transformation(row_fn=lambda row: {"sum": row["series"].sum()})
    assert read_all(dataset, transformation=summed)["sum"].tolist() == [1, 9, 0]
    with pytest.raises(ValueError, match="'series' has arrays of length 1 and of length 3"):
        read_all(dataset)


def test_null_cells_follow_the_null_policy(folder):
    with pytest.raises(ValueError, match="'pair' has 1 null value in 3 rows"):
        open_dataset(folder, columns=["pair"])
    assert read_path(folder, ["pair"], on_null="drop")["pair"].tolist() == [[1, 2], [3, 4]]
    filled = open_dataset(folder, columns=["pair"], options=ColumnOptions(on_null=9))
    for batch_size in (1, 3):
        assert read_all(filled, batch_size)["pair"].tolist() == [[1, 2], [9, 9], [3, 4]]


def test_a_damaged_cell_names_its_column(folder):
    with pytest.raises(ValueError, match="column 'damaged' cannot be decoded"):
        read_path(folder, ["damaged"])
