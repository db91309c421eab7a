"""`learning_rate`: a plain number that replaces the optimizer's rate, and is never scaled."""

import numpy as np
import pytest
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import (
    CrossValidator,
    ParamGridBuilder,
    TrainValidationSplit,
)

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from tests.contract.frameworks import LR, numpy_sgd
from tests.contract.test_runs import NeverStarts
from tests.recovery.loaders import preempted_after

ROWS, RATE = 24, 0.07


def fit(framework, regression, workers=1, **params):
    """Each epoch is one step with every row."""
    backend = {"backend": LocalBackend(workers)} if workers > 1 else {}
    estimator = framework.estimator(batch_size=ROWS // workers, **backend | params)
    return framework.weights(estimator.fit_on_parquet(**regression.paths).getModel())


def expected(regression, steps, rate=RATE, **options):
    return numpy_sgd([range(ROWS)] * steps, regression.x, regression.y, rate, **options)


def test_it_replaces_the_optimizers_rate_in_a_copy_and_the_fit_says_so(framework, regression, capfd):
    estimator = framework.estimator(batch_size=ROWS, epochs=3, learning_rate=RATE, verbose=1)
    weights = framework.weights(estimator.fit_on_parquet(**regression.paths).getModel())
    np.testing.assert_allclose(weights, expected(regression, 3), atol=1e-6)
    assert "a learning rate of 0.07." in capfd.readouterr().out
    own = estimator.fit_on_parquet({"learning_rate": None}, **regression.paths)
    np.testing.assert_allclose(framework.weights(own.getModel()), expected(regression, 3, LR), atol=1e-6)


@pytest.mark.engine
@pytest.mark.release
@pytest.mark.parametrize("workers", [3, 8])
def test_it_is_not_scaled_for_workers_nor_when_their_number_changes(framework, regression, store, workers):
    run = {"store": store, "run_id": "run", "epochs": 2, "learning_rate": RATE}
    np.testing.assert_allclose(fit(framework, regression, workers, **run), expected(regression, 2), atol=1e-6)
    np.testing.assert_allclose(fit(framework, regression, **run), expected(regression, 4), atol=1e-6)


@pytest.mark.release_except("torch")
def test_a_changed_value_wins_over_the_checkpoints(framework, regression, store):
    run = {"store": store, "run_id": "run", "epochs": 2, "train_steps_per_epoch": 2, "momentum": 0.0}
    with pytest.raises(WorkerError, match="preempted"):
        fit(framework, regression, learning_rate=RATE, data_loader_class=preempted_after(3), **run)
    design, weights = np.c_[regression.x, np.ones(ROWS)], expected(regression, 2, momentum=0.0)
    # The interrupted fit is finished, and then a later one goes back to the optimizer's own rate.
    for given, rate, steps in ((0.2, 0.2, 2), (None, LR, 4)):
        for _ in range(steps):
            weights = weights - rate * 2 * design.T @ (design @ weights - regression.y) / ROWS
        np.testing.assert_allclose(fit(framework, regression, learning_rate=given, **run), weights, atol=1e-5)


def test_with_no_optimizer_it_is_adams(framework, regression):
    plain = framework.plain_parts() | {"optimizer": None}
    design, weights, mean, square = np.c_[regression.x, np.ones(ROWS)], np.zeros(4), 0, 0
    for step in (1, 2, 3):
        gradient = 2 * design.T @ (design @ weights - regression.y) / ROWS
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weights = weights - RATE * mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
    trained = fit(framework, regression, epochs=3, learning_rate=RATE, **plain)
    np.testing.assert_allclose(trained, weights, atol=1e-5)


def test_a_request_to_scale_it_and_a_bad_value_are_refused(framework, regression):
    with pytest.raises(ValueError, match="a rate given through learning_rate is never scaled"):
        fit(framework, regression, backend=NeverStarts(), learning_rate=RATE, scale_lr=True)
    for value in (0, -1.0, float("nan"), float("inf"), True, "0.1"):
        with pytest.raises(ValueError, match="learning_rate must be a number above 0"):
            framework.estimator(learning_rate=value)


@pytest.mark.release
def test_mlflow_shows_it_and_not_the_rate_that_it_replaces(framework, regression, tmp_path):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    try:
        experiment = mlflow.create_experiment("rates", artifact_location=tmp_path.as_uri())
        with mlflow.start_run(experiment_id=experiment) as run:
            fit(framework, regression, learning_rate=RATE)
        params = mlflow.get_run(run.info.run_id).data.params
    finally:
        mlflow.set_tracking_uri(None)
    rates = {name: value for name, value in params.items() if name.endswith((".lr", ".learning_rate"))}
    assert rates == {"estimator.learning_rate": "0.07"}


@pytest.mark.spark_version
@pytest.mark.parametrize("kind", [TrainValidationSplit, CrossValidator], ids=lambda kind: kind.__name__)
@pytest.mark.release
def test_a_tuner_over_it_is_fitted_saved_and_loaded(framework, regression, spark, store, tmp_path, kind):
    estimator = framework.estimator(store=store, batch_size=ROWS, epochs=3, monitor="loss")
    grid = ParamGridBuilder().addGrid(estimator.learning_rate, np.array([1e-4, RATE, 1e9])).build()
    evaluator = RegressionEvaluator(labelCol="y", predictionCol="y__output")
    folds = {"numFolds": 2} if kind is CrossValidator else {}
    tuner = kind(estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, seed=0, **folds)
    with pytest.warns(UserWarning, match=r"learning rate \(1e\+09\).*scored as the untrained"):
        tuned = tuner.fit(spark.read.parquet(regression.paths["train_path"]))
    tuned.save(str(tmp_path / "tuned"))
    loaded = type(tuned).load(str(tmp_path / "tuned"))
    assert [list(each.values()) for each in loaded.getEstimatorParamMaps()] == [[1e-4], [RATE], [1e9]]
    weights = framework.weights(loaded.bestModel.getModel())
    np.testing.assert_allclose(weights, expected(regression, 3), atol=1e-6)
