"""A cache hit is the rows that the frame would give now, even for the same frame object."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pytest
from pyspark.ml.feature import StandardScalerModel
from pyspark.sql import functions as F

from data_loaders.petastorm.spark import make_spark_converter
from horovod_spark_ext.staging.cache import fingerprint, query_plans
from horovod_spark_ext.staging.cache.fingerprint import identify
from horovod_spark_ext.staging.cache.query_plans import UncheckedError, check_explained_plan
from horovod_spark_ext.staging.stage import open_parquet, stage_frame
from tests.contract.frameworks import Torch, numpy_sgd
from tests.defaults.test_users_files import converter_cache
from tests.launch.jobs import InDriver
from tests.staging.frames import assembled, request, rows, staged_rows, staged_url, write_parquet


@pytest.fixture
def jdbc(spark, tmp_path):
    """A function that replaces the one value of a table, and a frame over that table."""
    spark._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
    table = {"url": "jdbc:derby:memory:stale;create=true", "table": "numbers"}

    def write(y):
        spark.range(0, 1, 1, 1).selectExpr("1D x", f"{y}D y").write.jdbc(**table, mode="overwrite")

    write(1)
    return write, spark.read.jdbc(**table)


def test_fit_evaluate_and_the_converter_follow_a_changed_database(spark, store, tmp_path, jdbc):
    (write, df), converters = jdbc, []
    estimator = Torch().estimator(1, store=store, batch_size=1)
    for y in (1, 5):
        write(y)
        model = estimator.fit(df)
        weights = Torch().weights(model.getModel())
        np.testing.assert_allclose(weights, numpy_sgd([[0]], np.ones((1, 1)), np.array([y])), rtol=1e-6)
        loss = model.evaluate(df, store=store, backend=InDriver(), verbose=0)["loss"]
        assert loss == pytest.approx((weights.sum() - y) ** 2, rel=1e-5)
        with converter_cache(spark, tmp_path / "converted"):
            converter = make_spark_converter(df)
        with converter.make_torch_dataloader(num_epochs=1) as loader:
            assert next(iter(loader))["y"].tolist() == [y]
        converters.append(converter)
    for converter in converters:
        converter.delete()


def over_text(spark, path):
    def read(_):
        return float(path.read_text())

    return {
        "textFile": lambda: spark.createDataFrame(
            spark.sparkContext.textFile(str(path), 1).map(float), "double"
        ),
        "parallelize": lambda: spark.createDataFrame(
            spark.sparkContext.parallelize([0], 1).map(read), "double"
        ),
        "udf": lambda: spark.range(0, 1, 1, 1).select(F.udf(read, "double", useArrow=False)("id")),
    }


@pytest.mark.spark_version
@pytest.mark.parametrize("kind", ["textFile", "parallelize", "udf"])
def test_the_same_frame_follows_a_file_that_spark_does_not_name(spark, store, tmp_path, kind):
    path = tmp_path / "number"
    path.write_text("1")
    df = over_text(spark, path)[kind]().toDF("n")
    assert staged_rows(df, store) == {"n": [1]}
    path.write_text("2")
    assert staged_rows(df, store) == {"n": [2]}


@pytest.mark.spark_version
def test_lists_checkpoints_spark_ml_cached_frames_and_keys_still_hit(spark, store, jdbc):
    _, table = jdbc
    assert staged_url(table, store, cache_key="monday") == staged_url(table, store, cache_key="monday")
    listed = spark.createDataFrame([(1.0, 2.0)], ["a", "b"])
    java = spark._jvm.org.apache.spark.ml
    ones = java.linalg.Vectors.dense(1.0, spark.sparkContext._gateway.new_array(spark._jvm.double, 0))
    scaler = StandardScalerModel(java.feature.StandardScalerModel("scaler", ones, ones))
    frames = {
        "list": listed,
        "list with a schema": spark.createDataFrame([(1,)], "a long"),
        "pandas": spark.createDataFrame(pd.DataFrame({"a": [1]})),
        "checkpoint": table.localCheckpoint(),
        "scaler": scaler.setInputCol("v").setOutputCol("scaled").transform(assembled(listed, ["a"])),
        "cached": table.select(F.udf(str, useArrow=False)("y")).cache().limit(1),
    }
    try:
        assert [name for name, df in frames.items() if identify(df).digest != identify(df).digest] == []
    finally:
        spark.catalog.clearCache()


def test_files_that_the_driver_cannot_check_or_that_a_table_format_lists_are_a_miss(
    spark, tmp_path, monkeypatch
):
    df = spark.read.parquet(write_parquet(tmp_path / "a.parquet", a=[1]))
    assert identify(df).digest == identify(df).digest
    for change in ((fingerprint, "_local_state", lambda uri: None), (query_plans, "_PLAIN_INDEXES", set())):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert identify(df).digest != identify(df).digest
            assert "Use df.cache() or a cache_key" in identify(df).advice


@pytest.mark.spark_version
def test_the_text_of_a_plan_shows_spark_connect_what_it_cannot_check(spark, tmp_path, jdbc):
    def verdict(df):
        try:
            return check_explained_plan(
                spark._jvm.PythonSQLUtils.explainString(df._jdf.queryExecution(), "simple")
            )
        except UncheckedError:
            return "miss"

    _, table = jdbc
    files, numbers = (
        spark.read.parquet(write_parquet(tmp_path / "files" / "a.parquet", id=[1])),
        spark.range(2),
    )
    cases = [
        (numbers.union(spark.sql("values (1)")).union(spark.sql("select 1")).distinct(), False),
        (files.join(numbers, "id").groupBy("id").count(), True),
        (table.select("y").cache().union(numbers), False),
        (table.select("y").union(table.select("x")), "miss"),
        (numbers.select(F.udf(str, useArrow=False)("id")), "miss"),
        (numbers.mapInArrow(lambda batches: batches, numbers.schema), "miss"),
        (spark.sql("select (select max(id) from {files})", files=files), "miss"),
    ]
    try:
        assert [verdict(df) for df, _ in cases] == [expected for _, expected in cases]
    finally:
        spark.catalog.clearCache()


@pytest.mark.spark_version
def test_a_reader_setting_in_hadoops_configuration_is_followed(spark, store, tmp_path):
    path, name = str(tmp_path / "a.orc"), "orc.force.positional.evolution"
    pyarrow.orc.write_table(pa.table({"a": [1], "b": [2]}), path)
    configuration = spark.sparkContext._jsc.hadoopConfiguration()

    def staged():
        return staged_rows(spark.read.schema("b long, a long").orc(path), store)

    assert staged() == {"b": [2], "a": [1]}
    configuration.set(name, "true")
    try:
        assert staged() == {"b": [1], "a": [2]}
    finally:
        configuration.unset(name)


def test_an_option_names_exactly_one_of_two_columns_that_differ_in_case(spark, store, tmp_path):
    df = spark.sql(
        "values (1D, 0.5D, array(1), array(2), true, false), (2D, 1.5D, array(3), array(4), false, true)"
    )
    df = df.toDF("x", "X", "v", "V", "held", "HELD")
    columns = {"x": [1.0, 2.0], "X": [0.5, 1.5], "v": [[1], [3]], "V": [[2], [4]]}
    path = write_parquet(tmp_path / "rows" / "a.parquet", **columns, held=[True, False], HELD=[False, True])
    asked = request(*columns, validation="HELD", column_dtypes={"x": "int64"}, pad_to={"V": 2})
    for opened in (stage_frame(df, store, asked), open_parquet(store, asked, train_path=path)):
        with opened as data:
            assert rows(data.train) == {"x": [1], "X": [0.5], "v": [[1]], "V": [[2, 0]]}
            assert [data.train.columns[name].dtype for name in "xX"] == [np.int64, np.float64]
    both = {"x": "int64", "X": "float32"}
    with stage_frame(spark.sql("select 1D x"), store, request("x", column_dtypes=both)) as data:
        assert data.train.columns["x"].dtype == np.int64
