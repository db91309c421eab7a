"""Fields, structs, maps, images and nulls by column, through fit, fit_on_parquet, transform and evaluate."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from data_loaders import ColumnOptions
from horovod_spark_ext import internals
from horovod_spark_ext.common.util import list_cached_datasets, prepare_data
from horovod_spark_ext.staging.plan import plan_staging
from horovod_spark_ext.staging.request import DataRequest
from tests.contract.frameworks import Torch, numpy_sgd, squared_errors
from tests.manual import blocks, run_part

ROWS = 12
IDS = np.arange(ROWS)
STEPS = IDS.reshape(-1, 4).tolist()
IN_ORDER = {"shuffle": False, "epochs": 1}


def shop(spark):
    """Row 5's `ctx` is null, and so is the first price in row 7's `items`."""
    return spark.range(ROWS, numPartitions=1).selectExpr(
        "id",
        """if(id = 5, null, named_struct(
            'x', array(id / 8, id % 3, 1d), 'city', concat('c', id), 'at', timestamp_micros(id),
            'day', date_add(date'1970-01-01', int(id)), 'deep', named_struct('y', id / 4, 'held', id >= 8)
        )) as ctx""",
        "transform(sequence(0, id % 3), k -> struct(if(id = 7 and k = 0, null, k + 1d) as price)) as items",
        "map('k', id % 2, 'n', 1) as counts",
        "id / 4 as y",
    )


class FirstInput(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, x, categorical):
        return super().forward(x)


def outputs(scored, name):
    return [row[0] for row in scored.orderBy("id").select(F.col(f"`{name}`")).collect()]


def predicted(weights, x):
    return x @ weights[:-1] + weights[-1]


@pytest.mark.release
def test_named_fields_train_score_and_evaluate_with_their_own_null_policies(framework, spark, store):
    x, y = np.c_[IDS / 8, IDS % 3, np.ones(ROWS)], IDS / 4
    x[5], y[5] = 2, -1
    on_null = {"ctx.x": 2, "CTX.deep.y": -1}
    estimator = framework.estimator(
        store=store,
        feature_cols=["ctx.x"],
        label_cols=["ctx.deep.y"],
        on_null=on_null,
        **IN_ORDER,
        **framework.plain_parts(),
    )
    df = shop(spark)
    model, weights = estimator.fit(df), numpy_sgd(STEPS, x, y)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, rtol=1e-4)
    scored = model.transform(df)
    assert scored.columns == [*df.columns, "ctx.deep.y__output"]
    np.testing.assert_allclose(outputs(scored, "ctx.deep.y__output"), predicted(weights, x), rtol=1e-4)
    assert model.evaluate(df)["loss"] == pytest.approx(squared_errors(weights, x, y).mean(), rel=1e-4)


def from_nested(batch):
    prices = batch["items"]["price"].padded(3)[0].sum(1)
    odd = batch["counts"]["value"].padded(2)[0][:, 0]
    return {**batch, "x": np.c_[prices, odd, (batch["ctx"]["day"] + batch["ctx"]["at"]) / 16].astype("f4")}


def from_nested_row(row):
    counts = dict(zip(row["counts"]["key"], row["counts"]["value"], strict=True))
    return {
        **row,
        "x": [row["items"]["price"].sum(), counts["k"], (row["ctx"]["day"] + row["ctx"]["at"]) / 16],
    }


def nested_estimator(framework, store, **params):
    defaults = {"source_cols": ["ctx", "items", "counts", "y"], "on_null": 0, **IN_ORDER}
    return framework.estimator(store=store, **defaults | params)


def nested_features():
    x = np.c_[np.array([1, 3, 6])[IDS % 3], IDS % 2, IDS / 8]
    x[5, 2], x[7, 0] = 0, 2
    return x


@pytest.mark.release_except("torch")
def test_structs_maps_and_arrays_of_structs_become_features(framework, spark, store):
    df, x = shop(spark), nested_features()
    model = nested_estimator(framework, store, batch_transformation_fn=from_nested).fit(df)
    weights = numpy_sgd(STEPS, x, IDS / 4)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, rtol=1e-4)
    np.testing.assert_allclose(
        outputs(model.transform(df.drop("y")), "y__output"), predicted(weights, x), rtol=1e-4
    )
    with pytest.raises(ValueError, match=r"Column 'ctx' is struct.*day in days.*wrong unit"):
        model.transform(df.withColumn("ctx", F.col("ctx").withField("day", F.current_timestamp())))


@pytest.mark.release
def test_parquet_a_row_function_a_saved_model_and_evaluate_agree(
    framework, spark, store, tmp_path, monkeypatch
):
    df, x, y = shop(spark), nested_features(), IDS / 4
    df.write.parquet(path := str(tmp_path / "rows"))
    on_null = {"ctx": 0, "items": 0, "ctx.deep.y": 1.25}
    estimator = nested_estimator(
        framework,
        store,
        source_cols=["ctx", "items", "counts", "ctx.deep.y"],
        label_cols=["ctx.deep.y"],
        on_null=on_null,
        transformation_fn=from_nested_row,
        **framework.plain_parts(),
    )
    estimator.fit_on_parquet(train_path=path).save(saved := str(tmp_path / "model"))
    model, weights = framework.model_class().load(saved), numpy_sgd(STEPS, x, y)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, rtol=1e-4)
    loss = model.evaluate(df, store=store, backend=estimator.getBackend())["loss"]
    assert loss == pytest.approx(squared_errors(weights, x, y).mean(), rel=1e-4)
    for table in (pq.read_table(path), df.toPandas()):
        found = np.array(model.predict(table)["ctx.deep.y__output"])
        np.testing.assert_allclose(found, predicted(weights, x), rtol=1e-4)
    monkeypatch.setattr(internals, "find_arrow_udf", lambda: None)  # As before pyspark 4.1.
    found = outputs(model.transform(df), "ctx.deep.y__output")
    np.testing.assert_allclose(found, predicted(weights, x), rtol=1e-4)


@pytest.mark.release
def test_what_a_transformation_leaves_of_a_struct_is_named_with_dots(spark, store):
    estimator = Torch().estimator(
        store=store,
        source_cols=["ctx"],
        feature_cols=["ctx.v"],
        label_cols=["ctx.y"],
        batch_transformation_fn=dict,
        **IN_ORDER,
    )
    x, y = np.c_[IDS / 8, np.zeros(ROWS), IDS % 2], IDS / 4
    vectors = [Vectors.sparse(3, {0: n / 8, 2: 1}) if n % 2 else Vectors.dense(x[n]) for n in range(ROWS)]
    df = spark.createDataFrame(zip(range(ROWS), vectors, y.tolist(), strict=True), ["id", "v", "y"])
    df = df.coalesce(1).select("id", F.struct("v", "y").alias("ctx"))
    found = outputs(estimator.fit(df).transform(df), "ctx.y__output")
    np.testing.assert_allclose(np.ravel(found), predicted(numpy_sgd(STEPS, x, y), x), rtol=1e-4)


@pytest.mark.release
def test_sparks_image_column_is_fitted_and_scored(framework, spark, store, tmp_path):
    [code] = [each for each in blocks("docs/concepts/columns.md") if "def mean_colours" in each]
    run_part("concepts/columns", code, manual := {"__name__": "manual"})
    pictures = [np.random.default_rng(n).integers(0, 256, (3 + n, 4, 3), np.uint8) for n in range(ROWS)]
    (tmp_path / "images").mkdir()
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(tmp_path / "images" / f"{number}.png")
    df = spark.read.format("image").load(str(tmp_path / "images"))
    df = df.selectExpr("image", "image.height - 3 as id", "(image.height - 3) / 4 as y")
    estimator = framework.estimator(
        store=store,
        source_cols=["image", "y"],
        transformation_fn=manual["mean_colours"],
        **framework.plain_parts(),
        batch_size=ROWS,
        epochs=2,
    )
    model, x = estimator.fit(df), np.array([each.mean((0, 1)) / 255 for each in pictures])
    weights = numpy_sgd([IDS, IDS], x, IDS / 4)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, rtol=1e-4)
    np.testing.assert_allclose(
        outputs(model.transform(df.drop("y")), "y__output"), predicted(weights, x), rtol=1e-4
    )


@pytest.mark.release
def test_spark_scans_only_the_named_fields(spark, store, tmp_path):
    shop(spark).write.parquet(path := str(tmp_path / "rows"))
    df = spark.read.parquet(path)
    request = DataRequest(("ctx.x", "items.price"), ("y",), validation="ctx.deep.held")
    network, _ = Torch().dense(3, 1)
    model = Torch().model_class()(model=network, feature_columns=["ctx.x"], label_columns=["y"])
    for frame in (plan_staging(df, request).select(df), model.transform(df).select("y__output")):
        scan = (
            frame._jdf.queryExecution().executedPlan().collectLeaves().head().requiredSchema().catalogString()
        )
        assert "x:array" in scan and "city" not in scan


@pytest.mark.release
def test_prepare_data_and_fit_follow_a_dict_of_policies(spark, store):
    rows = [(n, [n / 8, 1.0, 0.0], None if n == 2 else n / 4, None if n in (2, 3) else "a") for n in range(5)]
    df = spark.createDataFrame(rows, "id long, x array<double>, y double, city string").coalesce(1)

    def with_length(batch):
        return {**batch, "x": np.c_[batch["x"][:, :2], [len(city) for city in batch["city"]]]}

    estimator = Torch().estimator(
        store=store, source_cols=["x", "y", "city"], batch_transformation_fn=with_length, **IN_ORDER
    )
    with pytest.raises(ValueError, match="Column 'city' has 1 null value"):
        estimator.setOnNull({"y": "drop"}).fit(df)
    with prepare_data(1, store, df, ["y"], ["x", "city"], on_null={"y": "drop", "city": "drop it"}):
        model = estimator.setOnNull({"city": "drop"}).fit_on_parquet()
    x = np.c_[IDS[:5] / 8, np.ones(5), [1, 1, 0, len("drop it"), 1]]
    weights = numpy_sgd([[0, 1, 3, 4]], x, IDS / 4)
    np.testing.assert_allclose(Torch().weights(model.getModel()), weights, rtol=1e-4)
    model.setOnNull({"x": "drop", "city": "?"})
    holed = df.withColumn("x", F.when(F.col("id") != 1, F.col("x")))
    assert [each is None for each in outputs(model.transform(holed.drop("y")), "y__output")] == [
        n == 1 for n in range(5)
    ]


@pytest.mark.release
def test_a_sorted_frames_structs_survive_the_shuffled_copy_and_two_workers(spark, store):
    df = spark.range(4096, numPartitions=2).selectExpr(
        "named_struct('y', id / 4096, 'm', map('k', id / 4096), 'l', array(struct(id / 4096 as a))) as s",
        "struct(id % 8 = 0 as held, concat('c', id % 3) as city) as t",
    )

    def check(batch):
        fields = batch["s"]
        x = np.c_[fields["y"], fields["m"]["value"].values, fields["l"]["a"].values]
        assert (x == x[:, :1]).all() and set(batch["categorical"].ravel()) <= {1, 2, 3}
        return {"x": x, "y": fields["y"], "categorical": batch["categorical"]}

    estimator = Torch().estimator(
        store=store,
        source_cols=["s"],
        categorical_cols=["t.city"],
        validation="t.held",
        batch_transformation_fn=check,
        num_proc=2,
        batch_size=64,
        shuffle_buffer_size=128,
        model=(network := FirstInput()),
        optimizer=torch.optim.SGD(network.parameters(), 0.1),
    )
    model = estimator.fit(df)
    assert len(list_cached_datasets(store)) == 2, "the staged rows and their shuffled copy"
    assert model.getEpochMetrics()[-1]["val_loss"] < 0.02


def test_dropping_by_other_columns_is_another_dataset(spark):
    df = spark.range(1).selectExpr("id as x", "id as y")
    policies = ["error", "drop", {"x": "drop"}, {"y": "drop"}, {"x": 0}]
    requests = (DataRequest(("x",), ("y",), options=ColumnOptions(on_null=each)) for each in policies)
    assert len({repr(plan_staging(df, request).describe()) for request in requests}) == len(policies)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"feature_cols": ["ctx"]}, r"Column 'ctx' has type struct.*'ctx.<field>'.*source_cols"),
        ({"feature_cols": ["ctx.citty"]}, r"Did you mean 'ctx.city'"),
        ({"feature_cols": ["ctx.x"], "on_null": {"ctx.x": "dorp"}}, "gives 'dorp' to column 'ctx.x'"),
        (
            {"source_cols": ["ctx", "y"], "transformation_fn": dict, "on_null": {"ctx.x": 0}},
            "names the field 'ctx.x', but 'ctx' is read as a whole",
        ),
        pytest.param(
            {"feature_cols": ["counts"], "batch_transformation_fn": dict},
            r"Column 'counts' has type struct or map.*source_cols",
            marks=pytest.mark.release,
        ),
        pytest.param(
            {"feature_cols": ["ctx"], "batch_transformation_fn": dict, "on_null": 0.5},
            r"Column 'ctx' has 3 null values.*cannot hold on_null=0.5",
            marks=pytest.mark.release,
        ),
    ],
)
def test_what_cannot_reach_the_network_is_refused_with_the_remedy(spark, store, params, message):
    with pytest.raises(ValueError, match=message):
        Torch().estimator(store=store, **params).fit(shop(spark))
