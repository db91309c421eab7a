"""A network is scored on what it was trained on: the same preprocessing, inputs, units and lengths."""

import datetime
import importlib

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

from horovod_spark_ext.staging.request import DataRequest
from horovod_spark_ext.staging.stage import open_parquet
from horovod_spark_ext.staging.values import scan_non_finite
from tests.contract.frameworks import Keras, Torch, regression_rows, write_rows
from tests.contract.loaders import PlainLoader
from tests.defaults.scoring import frame, identity, linear, module, outputs, plain

X, Y = regression_rows(4, seed=3)
NAN = float("nan")
DAYS = [datetime.date(1970, 1, 3), datetime.date(1970, 1, 6)]


@pytest.fixture(scope="module")
def rows(spark):
    return frame(spark, "x array<float>", X.tolist())


def doubled(batch):
    return {**batch, "x": 2 * batch["x"]}


@pytest.mark.release_except("torch")
def test_a_transformation_needs_a_choice_which_the_estimator_takes_too(framework, regression, rows):
    estimator = framework.estimator(batch_transformation_fn=doubled)
    model = estimator.fit_on_parquet(**regression.paths)
    with pytest.raises(ValueError, match=r"trained with a transformation.*setApplyTransformations\(True\)"):
        model.transform(rows)
    chosen = estimator.fit_on_parquet({"apply_transformations": True}, **regression.paths)
    as_they_are = model.setApplyTransformations(False).setOutputCols(["plain"])
    scored = as_they_are.transform(chosen.transform(rows)).collect()
    assert [row.y__output for row in scored] == pytest.approx(linear(framework, chosen, 2 * X), abs=1e-5)
    assert [row.plain for row in scored] == pytest.approx(linear(framework, model, X), abs=1e-5)


def test_a_transformation_that_sorts_its_batch_leaves_each_output_with_its_row(spark):
    def by_length(batch):
        return {"x": np.array(sorted(map(len, batch["x"])), np.float32)}

    model = Torch().model_class()(model=module(lambda x: x), feature_columns=["x"], label_columns=["y"])
    model.setParams(batch_transformation_fn=by_length, apply_transformations=True)
    assert outputs(model.transform(frame(spark, "x string", ["ccc", "a", "bb"]))) == [3, 1, 2]


def doubling_loader(names):
    class Doubling(PlainLoader):
        def _process_batch(self, batch):
            return doubled(batch) if self.name in names else batch

    return Doubling


def test_only_a_loader_that_changes_validation_features_needs_a_choice(framework, regression, rows):
    def fit(*names):
        estimator = framework.estimator(data_loader_class=doubling_loader(names))
        return estimator.fit_on_parquet(train_path=regression.paths["train_path"])

    assert fit("train").transform(rows).columns == ["x", "y__output"]
    model = fit("train", "validation")
    for choice in (None, True):
        with pytest.raises(
            ValueError, match=r"data_loader_class that changes the features.*batch_transformation_fn"
        ):
            model.transform(rows, {"apply_transformations": choice})
    assert model.setApplyTransformations(False).transform(rows).columns == ["x", "y__output"]


@pytest.mark.release
def test_what_a_data_module_does_to_features_is_known_after_loading(framework, regression, rows, tmp_path):
    default = importlib.import_module(f"horovod_spark_ext.{framework.name}.datamodule").PetastormDataModule

    class Smaller(default):
        def __init__(self, **arguments):
            super().__init__(**arguments | {"train_batch_size": 2})

    class Doubling(default):
        def __init__(self, **arguments):
            super().__init__(**arguments | {"transform_fn": doubled})

    class Hooked(default):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else doubled(batch)

    def fit(data_module):
        model = framework.estimator(data_module=data_module).fit_on_parquet(**regression.paths)
        if framework.name != "torch":  # Saving is the same in all three.
            return model
        model.save(tmp_path / data_module.__name__)
        return type(model).load(tmp_path / data_module.__name__)

    assert fit(Smaller).transform(rows).columns == ["x", "y__output"]
    with pytest.raises(ValueError, match="data_module that changes the features"):
        fit(Hooked if framework.name == "lightning" else Doubling).transform(rows)


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.zero = torch.nn.Parameter(torch.zeros(()))

    def forward(self, ids, mask, kinds, unused: int = 0):
        return 100 * ids + 10 * mask + kinds + self.zero


def named_estimator(framework, wrap=lambda network: network, **params):
    params["feature_cols"] = ["ids", "kinds", "mask"]
    if framework.name != "keras":
        return plain(wrap(Named()), framework, **params)
    import keras

    inputs = [keras.Input((1,), name=name) for name in ("ids", "mask", "kinds")]
    layer = keras.layers.Dense(1)
    network = keras.Model(inputs, layer(keras.layers.Concatenate()(inputs)))
    layer.set_weights([np.array([[100.0], [10.0], [1.0]]), np.zeros(1)])
    return framework.estimator(model=network, lr=0.0, **params)


NAMED = {"ids": [1.0, 4.0], "kinds": [3.0, 6.0], "mask": [2.0, 5.0], "y": [123.0, 456.0]}
NAMED_SCHEMA = ", ".join(f"{name} double" for name in NAMED)


def test_features_go_to_the_inputs_that_have_their_names(framework, spark, tmp_path):
    path = write_rows(tmp_path, **NAMED)
    model = named_estimator(framework).fit_on_parquet(train_path=path, val_path=path)
    [epoch] = model.getEpochMetrics()
    assert (epoch.get("loss", epoch.get("train_loss")), epoch["val_loss"]) == (0, 0)
    assert outputs(model.transform(frame(spark, NAMED_SCHEMA, *NAMED.values()))) == NAMED["y"]


def test_torchscript_takes_names_too_and_a_step_that_calls_in_order_is_refused(tmp_path):
    path = write_rows(tmp_path, **NAMED)
    assert (
        named_estimator(Torch(), torch.jit.script)
        .fit_on_parquet(train_path=path)
        .getEpochMetrics()[0]["loss"]
        == 0
    )
    with pytest.raises(
        ValueError, match=r"order \['ids', 'mask', 'kinds'\].*List feature_cols in that order"
    ):
        named_estimator(Torch(), train_minibatch_fn=print).fit_on_parquet(train_path=path)


def test_labels_go_to_the_keras_outputs_that_have_their_names(spark, tmp_path):
    import keras

    x = keras.Input((1,))
    heads = [
        keras.layers.Dense(1, name=name, kernel_initializer=start)(x)
        for name, start in (("a", "ones"), ("b", "zeros"))
    ]
    estimator = Keras().estimator(
        model=keras.Model(x, heads), lr=0.0, loss=["mse", "mse"], label_cols=["b", "a"]
    )
    model = estimator.fit_on_parquet(
        train_path=write_rows(tmp_path, x=[1.0, 2.0], a=[1.0, 2.0], b=[0.0, 0.0])
    )
    assert model.getEpochMetrics()[0]["loss"] == 0
    [row] = model.transform(frame(spark, "x double", [5.0])).collect()
    assert (row.a__output, row.b__output) == (5, 0)


@pytest.fixture
def in_tokyo(spark):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    yield
    spark.conf.set("spark.sql.session.timeZone", "UTC")


@pytest.mark.spark_version
def test_a_timestamp_is_converted_to_the_fits_date_if_that_is_exact(spark, in_tokyo, tmp_path):
    model = identity(Torch()).fit_on_parquet(train_path=write_rows(tmp_path, x=DAYS, y=[2.0, 5.0]))
    midnights = frame(spark, "x date, y double", DAYS, [2.0, 7.0]).selectExpr("timestamp(x) x", "y")
    scored = model.transform(midnights)
    assert (scored.schema["x"], outputs(scored)) == (midnights.schema["x"], [2, 5])
    assert model.evaluate(midnights) == {"loss": 2}
    with pytest.raises(Exception, match=r"'x' has a timestamp with a time of day.*to_date"):
        outputs(model.transform(midnights.selectExpr("x + interval 1 hour x")))
    for call in (model.transform, model.evaluate):
        with pytest.raises(ValueError, match="'x' is int, but the model was trained on a date"):
            call(midnights.withColumn("x", functions.lit(19700103)))


@pytest.mark.release
def test_dates_in_an_array_become_the_fits_timestamps_without_arrow_udfs_too(spark, in_tokyo, monkeypatch):
    dates = frame(spark, "x array<date>, y double", [DAYS[:1], DAYS[1:]], [0.0, 0.0])
    hours = module(lambda x: x.sum(dim=1) / 3600e6)
    model = plain(hours, column_dtypes={"x": "int64"}).fit(
        dates.selectExpr("cast(x as array<timestamp>)", "y")
    )
    assert outputs(model.transform(dates)) == pytest.approx([48 - 9, 120 - 9])
    monkeypatch.delattr(functions, "arrow_udf", raising=False)
    assert list(map(tuple, model.transform(dates).collect())) == [
        (DAYS[:1], 0, pytest.approx(48 - 9)),
        (DAYS[1:], 0, pytest.approx(120 - 9)),
    ]


@pytest.mark.reader
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_val_path_is_converted_between_dates_and_midnights(zone, tmp_path):
    midnights = pa.array(DAYS).cast(pa.timestamp("ms", zone))
    dates = write_rows(tmp_path / "dates", x=DAYS, y=[2.0, 7.0])
    moments = write_rows(tmp_path / "moments", x=midnights, y=[2.0, 9.0])
    model = identity(Torch()).fit_on_parquet(train_path=dates, val_path=moments)
    assert model.getEpochMetrics()[0]["val_loss"] == 16 / 2
    in_days = plain(module(lambda x: x / 86400e6), column_dtypes={"x": "int64"})
    model = in_days.fit_on_parquet(train_path=moments, val_path=dates)
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(4 / 2, rel=1e-5)


def test_a_val_path_of_other_units_or_of_length_one_is_refused(tmp_path):
    moments = [datetime.datetime(1970, 1, 3, 12)]
    paths = {
        "train_path": write_rows(tmp_path / "dates", x=DAYS, y=[2.0, 5.0]),
        "val_path": write_rows(tmp_path / "moments", x=moments, y=[2.0]),
    }
    for train, val in (paths.values(), reversed(paths.values())):
        with pytest.raises(ValueError, match=r"not every timestamp is a midnight.*Write both with one type"):
            identity(Torch()).fit_on_parquet(train_path=train, val_path=val)
    paths = {
        "train_path": write_rows(tmp_path / "two", x=[[1.0, 2.0]], y=[2.0]),
        "val_path": write_rows(tmp_path / "one", x=[[1.0]], y=[2.0]),
    }
    with pytest.raises(ValueError, match="Write both with one shape"):
        plain(module(lambda x: x.sum(dim=1)), batch_transformation_fn=doubled).fit_on_parquet(**paths)


def test_a_length_that_only_broadcasts_is_refused_and_one_that_is_taken_is_not(spark, tmp_path):
    path = write_rows(tmp_path, x=[[1.0, 2.0], [3.0, 5.0]], y=[0.0, 0.0])
    short = frame(spark, ["x", "y"], [Vectors.dense(4.0)], [0.0])
    fixed = plain(module(lambda x: (x * torch.tensor([1.0, 2.0])).sum(dim=1))).fit_on_parquet(train_path=path)
    refusal = r"'x' has shape \[batch, 1\], but the model was trained on \[batch, 2\]"
    with pytest.raises(Exception, match=refusal):
        outputs(fixed.transform(short))
    with pytest.raises(ValueError, match=refusal):
        fixed.evaluate(short)
    pooling = plain(module(lambda x: x.mean(dim=1))).fit_on_parquet(train_path=path)
    assert outputs(pooling.transform(short)) == [4]


def test_keras_gives_one_result_for_copies_of_a_row_with_nan(spark):
    import keras

    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
    model = Keras().model_class()(model=network, feature_columns=["x"], label_columns=["y"])
    scores = outputs(
        model.transform(spark.range(3000, numPartitions=1).selectExpr("array(1d, double('nan')) x"))
    )
    assert len(scores) == 3000 and np.isnan(scores).all()


def test_nan_follows_on_null_in_a_column_that_had_none_in_the_fit(spark, tmp_path):
    network = module(lambda x, gaps: x.sum(dim=1) + gaps.nan_to_num(100))
    path = write_rows(tmp_path, x=[[1.0, 2.0], [3.0, 5.0]], gaps=[NAN, 1.0], y=[0.0, 0.0])
    model = plain(network, feature_cols=["x", "gaps"]).fit_on_parquet(train_path=path)
    df = frame(
        spark, ["x", "gaps", "y"], [Vectors.dense(1, NAN), Vectors.dense(1, 2)], [0.0, NAN], [0.0, 100.0]
    )
    refusal = "'x' holds NaN, and the fit saw none in the rows that it checked"
    with pytest.raises(Exception, match=refusal):
        outputs(model.transform(df))
    with pytest.raises(ValueError, match=refusal):
        model.evaluate(df)
    assert outputs(model.setOnNull("drop").transform(df)) == [None, 103]
    assert model.evaluate(df) == {"loss": 9}
    assert outputs(model.setOnNull(4).transform(df)) == [5, 103]
    assert model.evaluate(df) == {"loss": (25 + 9) / 2}


def test_a_scan_of_part_of_the_parquet_is_repeatable_and_not_just_of_its_start(store, tmp_path):
    x = np.where(np.arange(400) < 200, 1.0, NAN)
    path = write_rows(tmp_path / "rows", [[1] * 400], x=x, y=np.zeros(400))
    with open_parquet(store, DataRequest(("x",), ("y",)), train_path=path) as data:
        first, second = (scan_non_finite(data, 4 << 20)["x"].nans for _ in range(2))
        assert 0 < first == second < scan_non_finite(data)["x"].nans == 200
