"""`common.util` as programs written for horovod.spark use it."""

import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import DenseVector, SparseVector, Vectors
from pyspark.sql.types import ArrayType, BooleanType, DoubleType, FloatType, IntegerType, LongType

from horovod_spark_ext.common import constants, util
from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.staging.stage import open_parquet
from tests.staging.frames import request, rows, staged_url, write_parquet


def numbers(spark, count):
    return spark.range(count).selectExpr("id x", "-id y", "id = 0 held")


def prepare(store, df, **keywords):
    return util.prepare_data(2, store, df, ["y"], ["x"], **keywords)


def stored(store, path):
    return pq.read_table(store.get_localized_path(path)).to_pydict()


def test_nested_frames_get_0_and_1_the_first_hits_again_and_a_free_handle_is_reused(spark, store, spark_jobs):
    a, b, c = (numbers(spark, count) for count in (1, 2, 3))
    with prepare(store, a) as first, prepare(store, b) as second:
        assert (first, second) == (0, 1)
    with spark_jobs() as jobs:
        for df, expected in ((b, 1), (a, 0)):
            with prepare(store, df) as again:
                assert again == expected
    assert jobs == []
    with prepare(store, c) as third:
        assert third == 0
        assert stored(store, store.get_train_data_path(0)) == {"x": [0, 1, 2], "y": [0, -1, -2]}
    assert [util.get_dataset_properties(idx)[:2] for idx in (0, 1)] == [(3, 0), (2, 0)]


def test_clearing_forgets_handles_and_frames_and_deletes_no_files(spark, store):
    df = spark.createDataFrame([(1, 2)], ["x", "y"])
    with prepare(store, df) as idx:
        path = store.get_train_data_path(idx)
    util.clear_training_cache()
    assert store.is_parquet_dataset(path)
    with pytest.raises(ValueError, match="dataset_idx=0 stands for no dataset"):
        util.get_dataset_properties(idx)
    with prepare(store, df) as idx:
        assert store.get_train_data_path(idx) != path


def test_without_feature_columns_all_others_are_features(spark, store):
    df = numbers(spark, 4).selectExpr("*", "x w", "x z")
    with util.prepare_data(1, store, df, ["Y"], None, validation="held", sample_weight_col="w") as idx:
        train_rows, val_rows, metadata, row_size = util.get_dataset_properties(idx)
        assert stored(store, store.get_val_data_path(idx)) == {"x": [0], "z": [0], "Y": [0], "w": [0]}
    assert (train_rows, val_rows, list(metadata)) == (3, 1, ["x", "z", "Y", "w"])
    assert row_size == pytest.approx(4 * 8, abs=4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_processes": 0}, "num_processes must be an integer of at least 1"),
        ({"partitions_per_process": -1}, "partitions_per_process"),
        ({"label_columns": []}, "label_columns must name at least one column"),
        ({"feature_columns": ["z"]}, "the column 'z'"),
        ({"validation": True}, "validation must be"),
        ({"cache_key": 1}, "cache_key must be"),
    ],
)
def test_bad_arguments_are_named(spark, store, keywords, message):
    given = {"num_processes": 1, "label_columns": ["y"], "feature_columns": ["x"], **keywords}
    with (
        pytest.raises(ValueError, match=message),
        util.prepare_data(store=store, df=numbers(spark, 1), **given),
    ):
        pass


def test_a_path_in_place_of_a_store_is_refused_with_the_remedy(spark, tmp_path):
    with (
        pytest.raises(TypeError, match=r"Store\.create"),
        util.prepare_data(1, str(tmp_path), numbers(spark, 1), ["y"], ["x"]),
    ):
        pass


def entry(kind, shape=None, form=constants.NOCHANGE, max_size=None):
    keys = "spark_data_type", "is_sparse_vector_only", "shape", "intermediate_format", "max_size"
    return dict(zip(keys, (kind, kind is SparseVector, shape, form, max_size), strict=True))


def test_metadata_has_horovods_form_with_and_without_compression(spark, store):
    sparse = Vectors.sparse(3, [0], [1]), Vectors.sparse(3, [0, 2], [1, 1])
    dense = Vectors.dense(1, 2, 3)
    cells = [
        (dense, sparse[0], dense, [1, 2], 1.0, 1, True),
        (dense, sparse[1], sparse[0], [3, 4], 2.0, 2, False),
    ]
    df = spark.createDataFrame(cells, ["dense", "sparse", "mixed", "array", "f", "i", "b"])
    df = df.selectExpr("dense", "sparse", "mixed", "array", "float(f) f", "int(i) i", "b")

    def metadata(features, **keywords):
        with util.prepare_data(1, store, df, ["b"], features, **keywords) as idx:
            return util.get_dataset_properties(idx)[2]

    assert metadata(["f", "i"]) == {"f": entry(FloatType), "i": entry(IntegerType), "b": entry(BooleanType)}
    assert list(metadata(None).values()) == list(
        map(entry, [DenseVector] * 4 + [DoubleType, LongType, BooleanType])
    )
    compressed = {
        "dense": entry(DenseVector, 3, constants.ARRAY, 3),
        "sparse": entry(SparseVector, 3, constants.CUSTOM_SPARSE, 2),
        "mixed": entry(DenseVector, 3, constants.ARRAY, 3),
        "array": entry(ArrayType, 2, max_size=2),
        "f": entry(FloatType, 1, max_size=1),
        "i": entry(IntegerType, 1, max_size=1),
        "b": entry(BooleanType, 1, max_size=1),
    }
    assert metadata(None, compress_sparse=True) == util._get_metadata(df) == compressed
    with pytest.warns(UserWarning, match="compress_sparse_cols has no effect"):
        metadata(["f", "i"], compress_sparse=True)


def test_compression_refuses_uneven_lengths(spark, store):
    df = spark.createDataFrame([(Vectors.dense(1), 0), (Vectors.dense(1, 2), 0)], ["x", "y"])
    with (
        pytest.raises(ValueError, match="length 1 and of length 2"),
        prepare(store, df, compress_sparse=True),
    ):
        pass
    with pytest.raises(ValueError, match="length 1 and of length 2"):
        util._get_metadata(df)


def test_shapes_are_checked_by_count_and_by_size():
    metadata = {"a": entry(DenseVector, 6), "b": entry(DenseVector), "y": entry(FloatType, 1)}

    def check(**shapes):
        util.check_shape_compatibility(metadata, ["a", "b"], ["y"], **shapes)

    check(input_shapes=[[-1, 2, 3], [-1, 9]], output_shapes=[[None, 10]], label_shapes=[[-1]])
    with pytest.raises(ValueError, match="input_shapes has 1 entries for the 2 columns"):
        check(input_shapes=[[-1, 6]])
    with pytest.raises(ValueError, match=r"'a' has 6 values.*\[-1, 5\], holds 5"):
        check(input_shapes=[[-1, 5], [-1, 1]])
    with pytest.raises(ValueError, match=r"'y' has 1 values.*output_shapes"):
        check(output_shapes=[[-1, 10]])


def test_to_list_repeats_one_item_and_refuses_a_wrong_length():
    assert [util.to_list(value, 2) for value in (None, "a", ["a"], ["a", "b"])] == [
        None,
        ["a"] * 2,
        ["a"] * 2,
        ["a", "b"],
    ]
    with pytest.raises(ValueError, match="list of 2, got a list of 3"):
        util.to_list([1, 2, 3], 2)


def test_a_stores_own_paths_get_the_rows_under_the_handles_number(spark, store, tmp_path):
    write_parquet(tmp_path / "train" / "mine.parquet", x=[7])
    store = LocalStore(store.prefix_path, train_path=tmp_path / "train", val_path=tmp_path / "val")
    with prepare(store, numbers(spark, 3), validation="held") as idx:
        assert store.get_train_data_path(idx) == f"file://{tmp_path}/train.0"
        found = [stored(store, tmp_path / name)["x"] for name in ("train", "train.0", "val.0")]
    assert found == [[7], [1, 2], [0]]


def test_a_replaced_path_method_is_honoured_and_its_folder_is_rewritten(spark, store):
    store.get_train_data_path = lambda idx=None: store._train_path
    store.get_val_data_path = lambda idx=None: store._val_path
    with prepare(store, numbers(spark, 5), validation="held"):
        assert stored(store, store._val_path)["x"] == [0]
    # A fit reads the cache's own copy, which the next fit will not rewrite under it.
    assert staged_url(numbers(spark, 2), store, "x") != store._train_path
    assert (stored(store, store._train_path), store.exists(store._val_path)) == ({"x": [0, 1]}, False)
    with open_parquet(store, request("x")) as data:
        assert rows(data.train) == {"x": [0, 1]}


def test_a_replaced_path_that_holds_the_frames_own_files_is_refused(spark, store, tmp_path):
    source = write_parquet(tmp_path / "source" / "a.parquet", x=[1])
    store.get_train_data_path = lambda idx=None: source
    with pytest.raises(ValueError, match="holds the files that the DataFrame reads"):
        staged_url(spark.read.parquet(source), store)
    assert stored(store, source) == {"x": [1]}
