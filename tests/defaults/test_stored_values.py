"""Values that would give a wrong model are refused before any worker starts, and NaN is recorded."""

import decimal
import itertools
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors

from data_loaders.petastorm.spark import SparkDatasetConverter, make_spark_converter
from horovod_spark_ext.common.util import prepare_data
from horovod_spark_ext.staging import rounding
from horovod_spark_ext.staging.stage import open_parquet, stage_frame
from horovod_spark_ext.staging.values import scan_non_finite
from tests.contract.frameworks import Torch, write_rows
from tests.staging.frames import assembled, request, rows

ROUNDED = r"Column '{}' has values from 1000000000.0 to 1000000063.0{}.*over a thousandth.*cast ids to long"
IDS = 1e9 + np.arange(64)


def estimator(store, feature="x", width=1, **params):
    return Torch().estimator(width, store=store, feature_cols=[feature], **params)


def test_ids_that_float32_would_merge_are_refused_by_fit(spark, store):
    df = spark.range(0, 64, 1, 2).selectExpr(
        "1e9D + id double", "cast(1e9D + id as decimal(20, 2)) decimal", "id / 7 y", "array(y, double) array"
    )
    df = assembled(df, ["y", "double"])
    features = ["double", "decimal", "array", "v"]
    with prepare_data(1, store, df, ["y"], features):
        for name in features:
            place = " at position 1" * (name in ("array", "v"))
            with pytest.raises(ValueError, match=ROUNDED.format(name, place)):
                estimator(store, name).fit_on_parquet()
    for _ in ("staged", "found in the cache"):
        with pytest.raises(ValueError, match=ROUNDED.format("array", " at position 1")):
            estimator(store, "array", 2).fit(df)
    with stage_frame(df, store, request("array", "y", column_dtypes={"array": "float32"})) as data:
        assert {row[1] for row in rows(data.train)["array"]} == set(IDS.astype(np.float32).tolist())
    assert not store.exists(store.get_runs_path())


def test_the_converter_refuses_to_merge_ids_by_default(spark, tmp_path):
    df = spark.range(0, 64, 1, 1).selectExpr("1e9D + id x")
    spark.conf.set(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF, str(tmp_path))
    try:
        with pytest.raises(ValueError, match=ROUNDED.format("x", "") + ".*dtype=None"):
            make_spark_converter(df)
        converter = make_spark_converter(df, dtype=None)
        with converter.make_torch_dataloader(64, num_epochs=1) as loader:
            assert sorted(next(iter(loader))["x"].tolist()) == IDS.tolist()
        converter.delete()
    finally:
        spark.conf.unset(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF)


@pytest.mark.parametrize("kind", [pa.float64(), pa.decimal128(20, 2)], ids=str)
def test_ids_that_float32_would_merge_are_refused_by_fit_on_parquet(store, tmp_path, framework, kind):
    ids = pa.array([decimal.Decimal(each) for each in IDS]).cast(kind)
    path = write_rows(tmp_path / "rows", [[1] * 8, [56]], x=ids, y=np.arange(64.0))
    with pytest.raises(ValueError, match=ROUNDED.format("x", "")):
        framework.estimator(1, store=store).fit_on_parquet(train_path=path)


def test_ordinary_rounding_stays(store, tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "normal": random.normal(size=600),
        "constant": np.full(600, 0.1),
        "sum_of_shares": random.dirichlet(np.ones(9), 600).cumsum(1)[:, -1],
        "exact_ids": 1e7 + np.arange(600) % 64,
        # Each row group alone is too narrow, and so is any sample that misses the last.
        "sorted_times": np.r_[1.7e9 + np.arange(599), 1.8e9],
        "asked_for": 1e9 + np.arange(600),
    }
    path = write_rows(tmp_path / "rows", [[2] * 300], **columns)
    asked = request(*columns, float_dtype="float32", column_dtypes={"asked_for": "float32"})
    with open_parquet(store, asked, train_path=path) as data:
        assert rows(data.train) == {name: each.astype(np.float32).tolist() for name, each in columns.items()}


@given(
    st.integers(0, 2**32),
    st.lists(st.tuples(st.sampled_from([0, -1e3, 1e6, 1e9]), st.integers(-1, 6)), min_size=1, max_size=3),
    st.lists(st.integers(0, 150), max_size=4),
    st.sampled_from(["array", "dense", "sparse"]),
)
def test_any_cut_into_tasks_finds_what_numpy_finds_in_the_whole_column(seed, positions, cuts, form):
    offsets, powers = np.array(positions).T
    table = (
        offsets + np.sort(np.random.default_rng(seed).random((150, len(positions))), axis=0) * 10.0**powers
    )
    cells = pa.array(list(table))
    if form != "array":
        indices = pa.array([list(range(len(positions)))] * 150, pa.list_(pa.int32()))
        fields = [pa.array([int(form == "dense")] * 150), pa.array([len(positions)] * 150), indices, cells]
        cells = pa.StructArray.from_arrays(fields, ["type", "size", "indices", "values"])
    edges, found = [0, *sorted(cuts), 150], None
    for start, stop in itertools.pairwise(edges):
        found = rounding.merged(found, rounding.follow(None, cells[start:stop]))
    is_lost = np.abs(table.astype(np.float32) - table).max(0) > np.ptp(table, axis=0) / 1000
    assert rounding.first_loss(found) == (str(is_lost.argmax()) if is_lost.any() else None)


BAD_WEIGHTS = {
    "zero": ([0.0] * 8, "is 0 in all 4 training rows"),
    "zero_in_training": ([0.0] * 4 + [1.0] * 4, "is 0 in all 4 training rows"),
    "zero_in_validation": ([1] * 4 + [0] * 4, "is 0 in all 4 validation rows"),
    "negative": ([1, 1, 1, -2, 1, 1, 1, 1], "1 negative weight, on which training makes the loss worse"),
    "nan": ([1.0, math.nan] + [1.0] * 6, "1 NaN or infinite weight"),
}


@pytest.mark.filterwarnings("ignore:Column 'nan'")
def test_weights_that_are_all_zero_or_negative_are_refused(spark, store, tmp_path):
    weights = {name: values for name, (values, _) in BAD_WEIGHTS.items()} | {"some": [0, 0, 0, 1] * 2}
    x = np.arange(8.0)
    path = write_rows(tmp_path / "rows", [[1] * 8], x=x, y=x, held=x > 3, **weights)
    df, fitter = spark.read.parquet(path), estimator(store, validation="held")
    with prepare_data(1, store, df, ["y"], ["x", *weights], validation="held"):
        for name, (_, message) in BAD_WEIGHTS.items():
            for paths in ({}, {"train_path": path}):
                with pytest.raises(ValueError, match=f"sample_weight_col '{name}' .*{message}"):
                    fitter.fit_on_parquet({"sample_weight_col": name}, **paths)
        with pytest.raises(ValueError, match=BAD_WEIGHTS["negative"][1]):
            fitter.fit(df, {"sample_weight_col": "negative"})
        assert not store.exists(store.get_runs_path())
        mended = {"batch_transformation_fn": lambda batch: batch | {"negative": abs(batch["negative"])}}
        for params in ({"sample_weight_col": "some"}, {"sample_weight_col": "negative"} | mended):
            assert Torch().weights(fitter.fit_on_parquet(params).getModel()).all()


@pytest.mark.filterwarnings("ignore:Column '")
def test_nan_and_infinity_are_counted_by_staging_and_found_in_parquet_by_a_scan(spark, store, tmp_path):
    cells = [
        (1.0, math.nan, 1e39, None, [1.0, -math.inf], Vectors.sparse(9, [4], [math.nan])),
        (2.0, math.nan, 0.0, 1.0, [math.nan, 2.0], Vectors.sparse(9, [], [])),
    ]
    df = spark.createDataFrame(cells, ["clean", "nan", "huge", "null", "array", "vector"]).coalesce(1)
    df.write.parquet(str(tmp_path / "rows"))
    asked = request("clean", "NaN", *df.columns[2:], float_dtype="float32", on_null=math.nan)
    expected = {"NaN": (2, 0), "huge": (0, 1), "null": (1, 0), "array": (1, 1), "vector": (1, 0)}
    with stage_frame(df, store, asked) as data:
        assert data.non_finite == scan_non_finite(data) == expected
    with open_parquet(store, asked, train_path=tmp_path / "rows") as data:
        assert (data.non_finite, scan_non_finite(data)) == (None, expected)
