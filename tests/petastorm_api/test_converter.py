import itertools
import os
import pickle
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from pyspark.ml.linalg import Vectors

from data_loaders.petastorm import NoDataAvailableError, TransformSpec, make_reader
from data_loaders.petastorm.spark import SparkDatasetConverter, make_spark_converter
from data_loaders.pytorch_data_loaders import PytorchAsyncDataLoader
from horovod_spark_ext.staging.cache.catalog import delete_cached_datasets, list_cached_datasets
from horovod_spark_ext.stores.store import Store
from tests.loaders.readers import flat_ids
from tests.s3_server import s3  # noqa: F401

SETTING = SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF
FEATURES = np.array([[n, 0, 0.5] for n in range(21)])


@pytest.fixture(scope="module")
def store(spark, tmp_path_factory):
    url = tmp_path_factory.mktemp("converted").as_uri()
    spark.conf.set(SETTING, url)
    yield Store.create(url)
    spark.conf.unset(SETTING)


@pytest.fixture(scope="module")
def frame(spark):
    """One partition, with dense and sparse vectors."""
    vectors = [Vectors.dense(x) if x[0] % 2 else Vectors.sparse(3, [0, 2], x[[0, 2]]) for x in FEATURES]
    rows = [(n, vector, n / 3, [n / 2]) for n, vector in enumerate(vectors)]
    return spark.createDataFrame(rows, ["id", "features", "label", "extra"]).coalesce(1)


@pytest.fixture(scope="module")
def converter(store, frame):
    converter = make_spark_converter(frame)
    yield converter
    converter.delete()


def test_a_torch_loader_gives_every_row_with_floats_as_float32(converter):
    assert len(converter) == 21
    with converter.make_torch_dataloader(batch_size=16, num_epochs=1) as loader:
        batches = list(loader)
    assert flat_ids(batches) == list(range(21))
    assert [tensor.dtype for tensor in batches[0].values()] == [torch.int64] + [torch.float32] * 3
    np.testing.assert_array_equal(torch.cat([batch["features"] for batch in batches]), FEATURES)


def test_a_tf_dataset_is_endless_by_default_and_shuffles_if_asked(converter):
    pytest.importorskip("tensorflow")
    with converter.make_tf_dataset(batch_size=7) as dataset:
        batches = list(dataset.take(5).as_numpy_iterator())
    np.testing.assert_array_equal(np.concatenate([b.features for b in batches]), FEATURES[np.arange(35) % 21])
    with converter.make_tf_dataset(num_epochs=1, prefetch=1, shuffling_queue_capacity=21, seed=0) as dataset:
        first, second = ([n for b in dataset.as_numpy_iterator() for n in b.id] for _ in range(2))
    assert first != sorted(first) == sorted(second) == list(range(21))


def test_a_pickled_converter_gives_equal_shards_of_a_single_row_group(converter):
    shards = []
    for shard in range(4):
        copy = pickle.loads(pickle.dumps(converter))
        with copy.make_torch_dataloader(num_epochs=1, cur_shard=shard, shard_count=4) as loader:
            shards.append(flat_ids(loader))
    assert sorted(map(len, shards)) == [5, 5, 5, 6]
    assert sorted(itertools.chain(*shards)) == list(range(21))
    with pytest.raises(NoDataAvailableError, match="21 rows"):
        converter.make_torch_dataloader(cur_shard=0, shard_count=22).__enter__()


def test_a_transformation_sees_vectors_as_arrays_and_the_loader_can_be_replaced(converter):
    def total(rows):
        return rows.assign(total=rows["features"].map(np.sum))

    spec = TransformSpec(total, [("total", np.float32, (), False)], selected_fields=["total"])
    with converter.make_torch_dataloader(
        3, data_loader_fn=PytorchAsyncDataLoader, transform_spec=spec
    ) as loader:
        assert next(iter(loader))["total"].tolist() == [0.5, 1.5, 2.5]
    with pytest.raises(RuntimeError, match="closed"):
        next(iter(loader))


def test_the_same_frame_is_written_once_and_is_not_evicted_while_held(converter, frame, store):
    with pytest.warns(UserWarning, match="compression_codec has no effect"):
        assert make_spark_converter(frame, compression_codec="gzip").cache_dir_url == converter.cache_dir_url
    assert delete_cached_datasets(store) == []
    assert all(os.path.isfile(urlsplit(url).path) for url in converter.file_urls)


def test_dtype_none_keeps_doubles_and_delete_removes_the_files(store, frame):
    before = len(list_cached_datasets(store))
    converter = make_spark_converter(frame, dtype=None)
    with converter.make_torch_dataloader(batch_size=2) as loader:
        batch = next(iter(loader))
    assert (batch["label"].tolist(), batch["features"].dtype) == ([0, 1 / 3], torch.float64)
    converter.delete()
    converter.delete()
    assert len(list_cached_datasets(store)) == before
    with pytest.raises(FileNotFoundError, match="deleted"):
        converter.make_torch_dataloader().__enter__()


def test_nulls_and_ragged_arrays_reach_a_transformation(store, spark):
    rows = [(None, None, [1]), (7, "abc", [1, 2]), (8, "", None)]
    converter = make_spark_converter(
        spark.createDataFrame(rows, "n int, text string, x array<int>").coalesce(1)
    )

    def filled(frame):
        return frame.assign(text=frame["text"].str.len(), x=frame["x"].str.len()).fillna(-1)

    with converter.make_torch_dataloader(num_epochs=1, transform_spec=TransformSpec(filled)) as loader:
        [batch] = loader
    converter.delete()
    assert [tensor.tolist() for tensor in batch.values()] == [[-1, 7, 8], [-1, 3, 0], [1, 2, -1]]


def test_storage_options_reach_the_cache_and_the_readers(s3, spark):  # noqa: F811
    session = spark.newSession()
    session.conf.set(SETTING, s3.folder())
    converter = make_spark_converter(session.range(5, numPartitions=1), storage_options=s3.storage_options)
    with pickle.loads(pickle.dumps(converter)).make_torch_dataloader(num_epochs=1) as loader:
        assert flat_ids(loader) == list(range(5))
    with make_reader(converter.file_urls, storage_options=s3.storage_options) as reader:
        assert [row.id for row in reader] == list(range(5))
    converter.delete()
    with pytest.raises(FileNotFoundError):
        make_reader(converter.cache_dir_url, storage_options=s3.storage_options)


def test_existing_parquet_is_read_in_place_and_never_deleted(plain):
    converter = make_spark_converter(plain)
    with pytest.warns(UserWarning, match="your own Parquet"):
        converter.delete()
    with converter.make_torch_dataloader(num_epochs=1, schema_fields=["id"]) as loader:
        assert sorted(flat_ids(loader)) == list(range(len(converter))) == list(range(60))


def test_a_missing_setting_or_a_wrong_argument_is_named(spark):
    frame = spark.newSession().range(1)
    with pytest.raises(ValueError, match=SETTING):
        make_spark_converter(frame)
    with pytest.raises(ValueError, match="dtype"):
        make_spark_converter(frame, dtype="float16")
    with pytest.raises(TypeError, match="got a list"):
        make_spark_converter([1])


def test_a_driver_without_the_packages_metadata_is_told_to_install_it(store, frame, monkeypatch):
    monkeypatch.setattr("data_loaders.petastorm.spark.spark_dataset_converter.entry_points", lambda group: ())
    with pytest.raises(ImportError, match="on the driver with pip"):
        make_spark_converter(frame)
