"""`transform`, with models built from a network and column names alone."""

import datetime
import decimal

import numpy as np
import pytest
from pyspark.errors import PythonException
from pyspark.ml.linalg import DenseVector, SparseVector, Vectors, VectorUDT
from pyspark.sql import functions, types

from horovod_spark_ext.common import util
from horovod_spark_ext.staging.plan import quoted
from tests.contract.frameworks import Torch

X = np.random.default_rng(0).normal(size=(10, 3))


@pytest.fixture(scope="module")
def frame(spark):
    rows = [
        (number, Vectors.dense(x) if number % 2 else Vectors.sparse(3, enumerate(x)))
        for number, x in enumerate(X)
    ]
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, 7), ["id", "x"])


def model_of(framework, network, **params):
    return framework.model_class()(
        **{"model": network, "feature_columns": ["x"], "label_columns": ["y"]} | params
    )


def outputs(df, column="y__output"):
    return [row[column] for row in sorted(df.collect(), key=lambda row: row.id)]


@pytest.mark.spark_version
def test_each_row_is_beside_all_ten_of_its_eval_mode_outputs(framework, frame):
    network, function = framework.dense(3, 10, dropout=0.5)
    scored = model_of(framework, network, batch_size=4).transform(frame)
    assert scored.columns == ["id", "x", "y__output"]
    for _ in range(2):
        np.testing.assert_allclose([vector.toArray() for vector in outputs(scored)], function(X), atol=1e-5)


@pytest.mark.spark_version
def test_transform_alone_runs_no_job_and_an_empty_frame_gets_the_columns(framework, spark, frame):
    model = model_of(framework, framework.dense(3, 1)[0]).setOutputCols(["a.b `c`"])
    group = f"transform-{framework.name}"
    spark.sparkContext.setJobGroup(group, "")
    try:
        scored = model.transform(frame.where("id < 0"))
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
    assert spark.sparkContext.statusTracker().getJobIdsForGroup(group) == []
    assert scored.schema["a.b `c`"] == types.StructField("a.b `c`", types.DoubleType())
    assert scored.collect() == []


# Below the framework's scorer all models are one, so torch stands for the three.


@pytest.fixture(scope="module")
def linear():
    return Torch().dense(3, 1)


@pytest.mark.spark_version
def test_every_other_column_is_kept_as_it_was_over_a_parquet_scan(spark, frame, linear, tmp_path):
    frame.write.parquet(str(tmp_path / "rows"))
    df = (
        spark.read.parquet(str(tmp_path / "rows"))
        .withColumns(
            {
                "map": functions.expr("map('k', array(1, null))"),
                "twice": functions.expr("named_struct('a', 1, 'a', 2)"),
                "months": functions.expr("interval '1-2' year to month"),
                "a.b `c`": functions.expr("array(named_struct('years', interval '3' year))"),
                "money": functions.lit(decimal.Decimal("12345678901234567890.123456789")),
                "when": functions.lit(datetime.datetime(1500, 1, 2, 3, 4, 5, 6)),
                "nothing": functions.lit(None),
                "big": functions.when(functions.col("id") > 4, 2**62 + 1),
            }
        )
        .withMetadata("id", {"note": "kept"})
    )
    if hasattr(types, "VariantType"):  # pyspark 3.5 has neither of these types.
        df = df.selectExpr("*", "make_interval(1, 2, 0, 3) calendar", "parse_json('[1]') variant")
    scored = model_of(Torch(), linear[0]).transform(df)
    assert scored.schema.fields[:-1] == df.schema.fields
    as_text = [quoted(name).cast("string") for name in df.columns]
    seen = sorted(scored.select(*as_text, "y__output").collect())
    assert [row[:-1] for row in seen] == [tuple(row) for row in sorted(df.select(*as_text).collect())]
    np.testing.assert_allclose([row[-1] for row in seen], linear[1](X)[:, 0], atol=1e-5)


def test_without_arrow_udfs_the_result_is_the_same(frame, monkeypatch):
    monkeypatch.delattr(functions, "arrow_udf", raising=False)
    network, function = Torch().dense(3, 2)
    scored = model_of(Torch(), network).transform(frame)
    assert "MapInArrow" in scored._jdf.queryExecution().toString()
    np.testing.assert_allclose([vector.toArray() for vector in outputs(scored)], function(X), atol=1e-5)


@pytest.mark.spark_version
def test_a_stream_is_scored(spark, frame, linear, tmp_path):
    frame.coalesce(2).write.parquet(str(tmp_path / "in"))
    scored = model_of(Torch(), linear[0]).transform(
        spark.readStream.schema(frame.schema).parquet(str(tmp_path / "in"))
    )
    writer = scored.writeStream.option("checkpointLocation", str(tmp_path / "state")).trigger(
        availableNow=True
    )
    assert writer.start(str(tmp_path / "out")).awaitTermination(120)
    np.testing.assert_allclose(
        outputs(spark.read.parquet(str(tmp_path / "out"))), linear[1](X)[:, 0], atol=1e-5
    )


@pytest.mark.spark_version
def test_outputs_are_doubles_unless_their_labels_types_are_asked_for(spark):
    import torch

    class Copies(torch.nn.Module):
        def forward(self, x):
            return [x] * 6 + [torch.stack([x, 0 * x], dim=1)]

    labels = spark.createDataFrame([], "f float, d double, i int, l long, b boolean")
    schema = labels.schema.add("v", VectorUDT()).add("s", VectorUDT())
    example = spark.createDataFrame(
        [(1.0, 1.0, 1, 1, True, Vectors.dense(1), Vectors.sparse(2, [0], [1]))], schema
    )
    model = model_of(Torch(), Copies(), label_columns=schema.names, _metadata=util._get_metadata(example))
    df = spark.createDataFrame(
        [(0, 0.25), (1, 2.75), (2, float("nan")), (3, 2.0**40)], "id long, x double"
    ).coalesce(1)
    assert model.transform(df).collect()[1][2:7] == (2.75,) * 5
    scored = model.setRawOutputs(False).transform(df)
    assert [field.dataType for field in scored.schema.fields[2:]] == [field.dataType for field in schema]
    rows = [row[2:] for row in scored.collect()]
    assert rows[0] == (0.25, 0.25, 0, 0, False, DenseVector([0.25]), SparseVector(2, [0], [0.25]))
    assert rows[1][:5] == (2.75, 2.75, 3, 3, True)
    assert isinstance(rows[1][-1], SparseVector)
    assert (rows[2][2:5], rows[3][2:4]) == ((None, None, None), (None, 2**40))


@pytest.mark.spark_version
def test_nulls_are_an_error_a_null_prediction_or_filled(spark, linear):
    rows = [(0, [1.0, 2.0, 3.0]), (1, None), (2, [1.0, None, 3.0]), (3, [0.0, 0.0, 1.0])]
    df = spark.createDataFrame(rows, "id long, x array<double>").coalesce(1)
    model = model_of(Torch(), linear[0])
    with pytest.raises(PythonException, match="Column 'x' has at least 2 null values"):
        model.transform(df).collect()
    expected = linear[1](np.array([[1, 2, 3], [7, 7, 7], [1, 7, 3], [0, 0, 1]]))[:, 0]
    assert outputs(model.setOnNull("drop").transform(df)) == pytest.approx(
        [expected[0], None, None, expected[3]], abs=1e-5
    )
    assert outputs(model.setOnNull(7).transform(df)) == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_batch_of_empty_nested_arrays_is_padded_to_the_shape_of_the_training_rows(spark):
    import torch

    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 1))
    parts = {"model": network, "optimizer": torch.optim.SGD(network.parameters(), 0.1)}
    df = spark.createDataFrame(
        [(0, [[1.0, 2.0]], 1.0), (1, [], 0.0)], "id long, x array<array<double>>, y double"
    )
    model = Torch().estimator(**parts, pad_to={"x": 2}).fit(df.coalesce(1))
    assert outputs(model.transform(df.where("id = 1"))) == pytest.approx(model.getModel()[1].bias.tolist())


def test_transformations_apply_only_when_asked_and_a_dropped_row_gets_null(frame, linear):
    def doubled_if_positive(row):
        return {"x": row["x"] * 2} if row["x"][0] > 0 else None

    model = model_of(Torch(), linear[0], transformation_fn=doubled_if_positive)
    unchanged = model.setApplyTransformations(False).transform(frame)
    assert outputs(unchanged) == pytest.approx(linear[1](X)[:, 0].tolist(), abs=1e-5)
    expected = [float(linear[1](2 * x)[0]) if x[0] > 0 else None for x in X]
    scored = model.setApplyTransformations(True).transform(frame.coalesce(1))
    assert outputs(scored) == pytest.approx(expected, abs=1e-5)


def test_vectors_of_a_million_values_are_made_dense_a_few_rows_at_a_time(spark):
    import torch

    class SumAndRows(torch.nn.Module):
        def forward(self, x):
            return torch.stack([x.sum(dim=1), torch.full((len(x),), len(x))], dim=1)

    rows = [(row, Vectors.sparse(1_000_000, [row, 999_999], [row, 1])) for row in range(100)]
    scored = np.array(
        outputs(model_of(Torch(), SumAndRows()).transform(spark.createDataFrame(rows, ["id", "x"])))
    )
    assert scored[:, 0].tolist() == list(range(1, 101))
    assert scored[:, 1].max() * 4_000_000 <= 64 << 20


def test_a_model_that_lacks_something_or_does_not_fit_says_so(frame, linear):
    with pytest.raises(ValueError, match="needs feature_columns"):
        model_of(Torch(), linear[0], feature_columns=None).transform(frame)
    with pytest.raises(ValueError, match="feature_columns names the column 'x'"):
        model_of(Torch(), linear[0]).transform(frame.drop("x"))
    with pytest.raises(ValueError, match="has 1 outputs, but the model has the 2 output columns"):
        model_of(Torch(), linear[0], label_columns=["a", "b"]).transform(frame)
    with pytest.raises(PythonException, match=r"'x' \(float32, shape \[batch, 3\]\).*\[batch, 4\]"):
        model_of(Torch(), Torch().dense(4, 1)[0]).transform(frame).collect()


@pytest.mark.spark_version
def test_a_null_vector_gets_null_beside_dense_and_sparse_ones_and_a_second_model_takes_the_result(spark):
    rows = [(0, Vectors.dense(X[0])), (1, None), (2, Vectors.sparse(3, enumerate(X[2])))]
    df = spark.createDataFrame(rows, ["id", "x"]).coalesce(1)
    (first, inner), (second, outer) = Torch().dense(3, 2), Torch().dense(2, 1)
    df = model_of(Torch(), first, label_columns=["h"]).setOnNull("drop").transform(df)
    df = model_of(Torch(), second, feature_columns=["h__output"]).setOnNull("drop").transform(df)
    expected = outer(inner(X))[:, 0]
    assert outputs(df) == pytest.approx([expected[0], None, expected[2]], abs=1e-5)


@pytest.mark.release
@pytest.mark.parametrize("batch_size", [2, 1024])
@pytest.mark.parametrize(
    ("kind", "cell"), [(VectorUDT(), Vectors.dense), (types.ArrayType(types.DoubleType()), np.ndarray.tolist)]
)
def test_null_arrays_are_filled_to_the_length_of_other_rows_wherever_they_lie(spark, kind, cell, batch_size):
    is_null = np.isin(np.arange(len(X)), [0, 4, 5, 9])
    rows = [(number, None if is_null[number] else cell(x)) for number, x in enumerate(X)]
    df = spark.createDataFrame(rows, types.StructType().add("id", "long").add("x", kind)).coalesce(1)
    network, function = Torch().dense(3, 1)
    model = model_of(Torch(), network, on_null=0).setBatchSize(batch_size)
    expected = function(np.where(is_null[:, None], 0, X))[:, 0]
    assert outputs(model.transform(df)) == pytest.approx(expected.tolist(), abs=1e-5)
