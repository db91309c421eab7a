"""What the driver makes of a fit that diverges: its cause, and its place in a tuner's search."""

import math

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, TrainValidationSplit

from horovod_spark_ext import DivergedError
from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import Torch, regression_rows, write_rows

X, Y = regression_rows(48)
EVALUATOR = {"labelCol": "y", "predictionCol": "y__output", "metricName": "mse"}


@pytest.fixture(scope="module")
def frame(spark, tmp_path_factory):
    return spark.read.parquet(write_rows(tmp_path_factory.mktemp("frame"), x=X, y=Y, fold=np.arange(48) % 2))


@pytest.mark.parametrize(("column", "value"), [("x", math.nan), ("y", math.inf)])
def test_the_error_names_the_step_and_the_column_with_the_bad_cell(framework, tmp_path, column, value):
    columns = {"x": X.copy(), "y": Y.copy()}
    columns[column][9] = value
    estimator = framework.estimator(shuffle=False)
    with pytest.raises(DivergedError, match=rf"step 3 of epoch 1.* values in column '{column}'\. Drop"):
        estimator.fit_on_parquet(train_path=write_rows(tmp_path, **columns))


def test_a_bad_cell_among_a_frames_validation_rows_is_named(spark, tmp_path):
    y = np.where(np.arange(48) == 47, np.nan, Y)
    frame = spark.read.parquet(write_rows(tmp_path, x=X, y=y, held=np.arange(48) >= 40))
    with pytest.raises(DivergedError, match=r"validation loss is not finite.* column 'y'"):
        Torch().estimator(validation="held").fit(frame)


def test_the_error_names_a_rate_that_was_scaled(regression):
    estimator = Torch().estimator(backend=LocalBackend(2), lr=1.5, epochs=9)
    with pytest.raises(DivergedError, match=r"scaled from 1.5 to 3 for 2 workers.*scale_lr=False"):
        estimator.fit_on_parquet(**regression.paths)


def candidates(framework, *rates):
    """The estimator, and the parameters that give it each rate."""
    estimator = framework.estimator(epochs=3)
    grid = []
    for rate in rates:
        parts = framework.parts(3, rate, 0.0, True, 0.0)
        grid.append(
            {estimator.getParam(name): parts[name] for name in ("model", "optimizer") if name in parts}
        )
    return estimator, grid


@pytest.mark.spark_version
@pytest.mark.release
def test_a_trial_that_diverges_scores_as_the_untrained_network_and_the_search_goes_on(framework, frame):
    estimator, grid = candidates(framework, 30.0, 0.1)
    search = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(**EVALUATOR),
        numFolds=2,
        foldCol="fold",
    )
    with pytest.warns(UserWarning, match=r"diverged.*learning rate \(30\).*scored as the untrained network"):
        result = search.fit(frame.withColumn("fold", frame.fold.cast("int")))
    # The network starts from zeros.
    assert result.avgMetrics[0] == pytest.approx(np.mean(Y**2), rel=1e-5)
    assert result.avgMetrics[1] < 0.5
    np.testing.assert_allclose(framework.weights(result.bestModel.getModel())[1:3], [-2, 0.5], atol=0.1)


def test_a_final_refit_that_diverges_raises_also_inside_a_pipeline(frame):
    estimator, grid = candidates(Torch(), 30.0)
    search = TrainValidationSplit(
        estimator=Pipeline(stages=[estimator]),
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(**EVALUATOR),
        seed=0,
    )
    with pytest.warns(UserWarning, match="untrained network"), pytest.raises(DivergedError, match="rate"):
        search.fit(frame)
