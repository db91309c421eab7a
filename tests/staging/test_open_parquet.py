"""Where `fit_on_parquet` finds its rows."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from pyspark.ml.linalg import DenseVector, Vectors
from pyspark.sql.types import IntegerType, LongType

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.common.util import delete_cached_datasets, prepare_data
from horovod_spark_ext.staging.stage import open_parquet
from tests.staging.frames import request, rows, staged_url, write_parquet


def opened(store, *arguments, train_path=None, val_path=None, **keywords):
    """The training and validation values of column x."""
    with open_parquet(
        store, request("x", **keywords), *arguments, train_path=train_path, val_path=val_path
    ) as data:
        return sorted(rows(data.train)["x"]), data.val and sorted(rows(data.val)["x"])


def prepare(spark, store, count, x="id", **keywords):
    df = spark.range(count).selectExpr(f"{x} x", "id y", "id = 0 held")
    return prepare_data(1, store, df, ["y"], ["x"], **keywords)


def test_inside_prepare_data_the_innermost_block_is_meant_unless_a_handle_is_given(spark, store):
    with prepare(spark, store, 1) as outer:
        with prepare(spark, store, 2):
            assert (opened(store), opened(store, outer)) == (([0, 1], None), ([0], None))
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(opened, store).result() == opened(store) == ([0], None)
    assert opened(store, outer) == ([0], None)
    with pytest.raises(ValueError, match=r"no training data at .*intermediate_train_data"):
        opened(store)


def test_a_prepared_validation_set_is_used_whenever_validation_is_set(spark, store):
    with prepare(spark, store, 4, validation="held"):
        assert opened(store, validation="held") == opened(store, validation=0.9) == ([1, 2, 3], [0])
        assert opened(store) == ([1, 2, 3], None)
    with prepare(spark, store, 4):
        assert [len(part) for part in opened(store, validation=0.5)] == [2, 2]


def test_a_handle_whose_dataset_lost_a_file_is_refused_rather_than_read_in_part(spark, store):
    with prepare(spark, store, 4) as idx:
        folder = store.get_localized_path(store.get_train_data_path(idx))
    os.remove(os.path.join(folder, os.listdir(folder)[0]))
    with pytest.raises(ValueError, match="evicted or has lost files"):
        opened(store, idx)


def test_prepared_ragged_arrays_are_refused_before_training_unless_they_are_padded(spark, store):
    with prepare(spark, store, 2, x="sequence(1, id + 1)"):
        with pytest.raises(ValueError, match="length 1 and of length 2"):
            opened(store)
        assert opened(store, pad_to={"x": 2}) == ([[1, 0], [1, 2]], None)


def test_a_cached_dataset_opened_by_its_path_is_not_evicted(spark, store):
    with open_parquet(store, request("id"), train_path=staged_url(spark.range(1), store)):
        assert delete_cached_datasets(store) == []


def test_a_stores_paths_are_read_and_given_paths_win(tmp_path):
    train, val, other = (write_parquet(tmp_path / f"{i}" / "a.parquet", x=[i, i + 10]) for i in range(3))
    store = LocalStore(tmp_path / "store", train_path=train, val_path=val)
    assert opened(store) == ([0, 10], None)
    assert opened(store, validation="gone") == ([0, 10], [1, 11])
    assert opened(store, val_path=other) == ([0, 10], [2, 12])
    assert opened(store, train_path=tmp_path / "2" / "a.parquet", val_path=train) == ([2, 12], [0, 10])
    assert sorted(opened(store, train_path=other, validation=0.5)) == [[2], [12]]
    shutil.rmtree(val)
    assert sorted(opened(store, validation=0.5)) == [[0], [10]]


def test_a_split_follows_its_seed_or_its_column_and_writes_nothing(store, tmp_path):
    path = write_parquet(tmp_path / "data" / "a.parquet", x=range(50), held=[1, 1] + [0] * 48)
    first, again, other = (opened(store, train_path=path, validation=0.2, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert (sorted(first[0] + first[1]), len(first[1])) == (list(range(50)), 10)
    assert opened(store, train_path=path, validation="held")[1] == [0, 1]
    assert sorted(entry.name for entry in tmp_path.rglob("*")) == ["a.parquet", "data"]


def test_sparks_vectors_and_partitions_and_pandas_files_are_read(spark, store, tmp_path):
    cells = [(Vectors.dense(1, 2), 0), (Vectors.sparse(2, [1], [3]), 1)]
    spark.createDataFrame(cells, ["x", "day"]).write.partitionBy("day").parquet(str(tmp_path / "spark"))
    pd.DataFrame({"x": [[4.0, 5.0]], "day": [2]}).to_parquet(tmp_path / "pandas.pq", compression="gzip")
    asked = request("x", labels=("day",))
    with open_parquet(store, asked, None, tmp_path / "spark", tmp_path / "pandas.pq") as data:
        assert rows(data.train) == {"x": [[1, 2], [0, 3]], "day": [0, 1]}
        assert rows(data.val) == {"x": [[4, 5]], "day": [2]}
        assert data.metadata["x"]["spark_data_type"] is DenseVector
        assert data.metadata["day"]["spark_data_type"] in (IntegerType, LongType)


@pytest.mark.parametrize(
    ("train", "val", "keywords", "message"),
    [
        ({"y": [1]}, None, {}, "no column 'x'"),
        ({"x": [1, None]}, None, {}, "'x' has 1 null value"),
        ({"x": [[1], [1, 2, 3]]}, None, {}, "'x' has .*1.* 3"),
        ({"x": [1]}, None, {"validation": 0.1}, "The validation set .* is empty"),
        ({"x": [1], "v": [True]}, None, {"validation": "v"}, "The training set .* is empty"),
        ({"x": [1]}, None, {"validation": "v"}, "no column 'v'"),
        ({"x": [[1]]}, {"x": [[1, 2]]}, {}, r"\(1,\) in the training data and \(2,\) in the validation data"),
        ({"x": [1]}, {"x": ["a"]}, {}, "int64 in the training data and string in the validation data"),
    ],
)
def test_faults_in_the_files_are_named_before_training(store, tmp_path, train, val, keywords, message):
    train_path = write_parquet(tmp_path / "train" / "a.parquet", **train)
    val_path = val and write_parquet(tmp_path / "val" / "a.parquet", **val)
    with pytest.raises(ValueError, match=message):
        opened(store, train_path=train_path, val_path=val_path, **keywords)


def test_a_missing_path_a_table_and_a_truncated_file_are_named(store, tmp_path):
    path = write_parquet(tmp_path / "data" / "a.parquet", x=[1])
    with pytest.raises(ValueError, match=r"no validation data at .*nowhere"):
        opened(store, train_path=path, val_path=tmp_path / "nowhere")
    with pytest.raises(ValueError, match="train_path or dataset_idx, not both"):
        opened(store, 0, train_path=path)
    (tmp_path / "data" / "cut.parquet").write_bytes((tmp_path / "data" / "a.parquet").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cut\.parquet"):
        opened(store, train_path=path)
    (tmp_path / "data" / "_delta_log").mkdir()
    with pytest.raises(ValueError, match=r"Delta.*fit\(df\)"):
        opened(store, train_path=path)


def test_a_list_of_paths_is_refused_by_its_argument(store):
    with pytest.raises(TypeError, match="val_path must be the path of one file or folder, got a list"):
        open_parquet(store, request("x"), train_path="a", val_path=["b", "c"]).__enter__()
