"""A DataFrame as `validation`."""

import numpy as np
import pytest
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit
from pyspark.sql import functions

from horovod_spark_ext.common.backend import WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import list_cached_datasets
from horovod_spark_ext.torch import TorchEstimator
from tests.contract.frameworks import Torch, numpy_sgd, squared_errors, write_rows
from tests.launch.jobs import InDriver


class Sized(torch.nn.Linear):
    def __init__(self, columns):
        super().__init__(1, len(columns["label"].classes))

    def forward(self, categorical, continuous):
        return super().forward(continuous)


@pytest.fixture
def frames(spark, regression):
    return [spark.read.parquet(path) for path in regression.paths.values()]


def assert_validated_on(framework, model, x, y):
    expected = squared_errors(framework.weights(model.getModel()), x, y).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.release_except("torch")
def test_every_training_row_is_trained_on_and_the_frame_is_validated_on(framework, regression, frames, store):
    train, val = frames
    estimator = framework.estimator(store=store, validation=val, batch_size=24, patience=1)
    for model in (estimator.fit(train), estimator.fit_on_parquet(train_path=regression.paths["train_path"])):
        expected = numpy_sgd([range(24)], regression.x, regression.y)
        np.testing.assert_allclose(framework.weights(model.getModel()), expected, atol=1e-6)
        assert_validated_on(framework, model, regression.val_x, regression.val_y)
    assert len(list_cached_datasets(store)) == 2, "the second fit found the validation rows in the cache"


@pytest.mark.release
def test_the_training_rows_cache_key_does_not_stand_for_another_validation_frame(regression, frames, store):
    train, val = frames
    estimator = Torch().estimator(store=store, cache_key="rows")
    estimator.fit(train, {"validation": val})
    model = estimator.fit(train, {"validation": val.where("y < 100")})
    kept = regression.val_y < 100
    assert_validated_on(Torch(), model, regression.val_x[kept], regression.val_y[kept])


@pytest.mark.release
def test_it_adds_classes_but_changes_no_statistic_or_vocabulary(spark, store):
    train = spark.createDataFrame([("a", 1.0, "no"), ("b", 3.0, "yes")] * 8, ["kind", "size", "label"])
    val = spark.createDataFrame([("c", 1000.0, "maybe"), ("a", 1.0, "no")] * 8, train.columns)
    columns = {"categorical_cols": ["kind"], "continuous_cols": ["size"], "label_cols": ["label"]}
    given = {"task": "classification", "store": store, "backend": InDriver(), "verbose": 0}
    estimator = TorchEstimator(model_fn=Sized, **columns, **given)
    alone, validated = estimator.fit(train), estimator.fit(train, {"validation": val})
    assert validated.getPreprocessing() == alone.getPreprocessing()
    assert (sorted(alone.getClasses()), sorted(validated.getClasses())) == (
        ["no", "yes"],
        ["maybe", "no", "yes"],
    )


def test_a_column_that_differs_is_named_before_anything_is_staged(frames, store):
    train, val = frames
    for other, message in [
        (val.drop("y"), "The DataFrame in validation .* label_cols names the column 'y'"),
        (val.withColumn("y", val.y.cast("int")), "Column 'y' is float in the training frame and int in the"),
    ]:
        with pytest.raises(ValueError, match=message):
            Torch().estimator(store=store, validation=other).fit(train)
    assert not list_cached_datasets(store)


@pytest.mark.release
def test_values_that_cannot_be_validated_on_are_refused(regression, frames, store):
    train, val = frames
    estimator = Torch().estimator(store=store)
    for other, message in [
        (val.withColumn("x", functions.slice("x", 1, 1)), r"'x' has the shape \(3,\) .* and \(1,\)"),
        (val.withColumn("y", functions.lit(None).cast("float")), "in validation .* 'y' has 5 null"),
        (val.limit(0), "The DataFrame in validation does not suit"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(train, {"validation": other})
    with pytest.raises(ValueError, match="as val_path or as a DataFrame in validation, not both"):
        estimator.fit_on_parquet({"validation": val}, **regression.paths)


@pytest.mark.release
def test_an_estimator_is_saved_without_the_frame(framework, frames, tmp_path):
    estimator = framework.estimator(validation=frames[1], epochs=7)
    with pytest.warns(UserWarning, match="The DataFrame in validation is not saved"):
        estimator.save(str(tmp_path / "saved"))
    loaded = type(estimator).load(str(tmp_path / "saved"))
    assert (loaded.getValidation(), loaded.getEpochs()) == (None, 7)
    assert estimator.getValidation() is frames[1]


@pytest.mark.release
def test_an_interrupted_run_keeps_its_validation_rows_and_refuses_others(spark, regression, frames, tmp_path):
    train, _ = frames
    store = Store.create(str(tmp_path / "store"), max_cached_datasets=0)
    path = write_rows(tmp_path / "val", x=regression.val_x, y=regression.val_y)
    notes = tmp_path / "batches"

    def preempt(batch, rng):
        with notes.open("a") as file:
            file.write(".")
        if notes.stat().st_size == 12:
            raise ConnectionError("preempted")
        return batch

    given = {"reader_pool_type": "dummy", "train_async_data_loader_queue_size": 0, "augment_fn": preempt}
    estimator = Torch().estimator(store=store, run_id="run", epochs=3, **given)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit(train, {"validation": spark.read.parquet(path)})
    with pytest.raises(ValueError, match="it began with a DataFrame in validation"):
        estimator.fit(train)
    with pytest.raises(ValueError, match=r"The DataFrame in validation .* was interrupted"):
        estimator.fit(train, {"validation": train})
    write_rows(path, x=regression.x, y=regression.y)
    with pytest.warns(UserWarning, match="goes on with the rows staged"):
        model = estimator.fit(train, {"validation": spark.read.parquet(path)})
    assert_validated_on(Torch(), model, regression.val_x, regression.val_y)
    assert not list_cached_datasets(store)


@pytest.mark.release
def test_a_tuners_trials_all_validate_on_it(regression, frames, store):
    train, val = frames
    estimator = Torch().estimator(store=store, validation=val)
    tuner = TrainValidationSplit(
        estimator=estimator,
        estimatorParamMaps=[{estimator.epochs: epochs} for epochs in (1, 2)],
        evaluator=RegressionEvaluator(labelCol="y", predictionCol="y__output"),
        collectSubModels=True,
        seed=0,
    )
    tuned = tuner.fit(train)
    for model in (*tuned.subModels, tuned.bestModel):
        assert_validated_on(Torch(), model, regression.val_x, regression.val_y)
