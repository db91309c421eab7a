"""Fits under an MLflow run, on a local SQLite store."""

import shutil
import threading

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit

from horovod_spark_ext import check_cluster
from horovod_spark_ext.common.backend import SparkBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.torch import TorchEstimator, tabular_network
from tests.contract.frameworks import Lightning, Torch, squared_errors
from tests.launch.jobs import InDriver, OwnProcesses
from tests.lightning_api.modules import Regression
from tests.recovery.loaders import preempted_after
from tests.torch_api import test_model_fn as in_store


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
    yield mlflow.create_experiment("fits", artifact_location=(folder / "artifacts").as_uri())
    mlflow.set_tracking_uri(None)


@pytest.fixture
def run_id(experiment):
    with mlflow.start_run(experiment_id=experiment) as run:
        yield run.info.run_id


def curve(run_id, name):
    return sorted((each.step, each.value) for each in mlflow.MlflowClient().get_metric_history(run_id, name))


def history(model, name):
    return [(each["epoch"], each[name]) for each in model.getEpochMetrics()]


def children(experiment, run_id):
    return mlflow.MlflowClient().search_runs([experiment], f"tags.mlflow.parentRunId = '{run_id}'")


@pytest.mark.release
def test_a_fit_is_tracked_and_its_model_survives_a_log_and_a_load(
    framework, run_id, regression, spark, tmp_path
):
    store = Store.create(str(tmp_path / "store"), storage_options={"token": "open-sesame"})
    model = framework.estimator(store=store, epochs=2).fit_on_parquet(**regression.paths)
    mlflow.log_param("epochs", "the program's own")
    data = mlflow.get_run(run_id).data
    expected = {"epochs": "2", "batch_size": "4", "num_proc": "1", "feature_cols": "['x']"}
    assert {name: data.params[f"estimator.{name}"] for name in expected} == expected
    rate = {"torch": "lr", "keras": "learning_rate"}.get(framework.name)
    assert rate is None or float(data.params[f"estimator.optimizer.{rate}"]) == pytest.approx(0.02)
    assert data.tags["horovod_spark_ext.run_id"] == model.getRunId() and "sesame" not in repr(data)
    for name in ("loss", "val_loss"):
        assert curve(run_id, name) == history(model, name)

    options = {"dfs_tmpdir": str(tmp_path / "dfs")}
    logged = mlflow.spark.log_model(model, "model", pip_requirements=["horovod-spark-ext"], **options)
    pipeline = mlflow.spark.load_model(logged.model_uri, **options)
    frame, weights = spark.read.parquet(regression.paths["val_path"]), framework.weights(model.getModel())
    scores = [row.y__output for row in pipeline.transform(frame).collect()]
    np.testing.assert_allclose(scores, regression.val_x @ weights[:-1] + weights[-1], atol=1e-5)
    loss = pipeline.stages[0].evaluate(frame, backend=InDriver())["loss"]
    assert loss == pytest.approx(squared_errors(weights, regression.val_x, regression.val_y).mean(), rel=1e-5)


@pytest.mark.release
def test_a_check_leaves_the_active_run_to_the_users_own_fit(run_id, experiment, spark, regression):
    assert check_cluster(spark, backend=SparkBackend(1), frameworks=["torch"])
    data = mlflow.get_run(run_id).data
    assert not (data.params or data.metrics)
    model = Torch().estimator().fit_on_parquet(**regression.paths)
    assert curve(run_id, "loss") == history(model, "loss") and not children(experiment, run_id)


@pytest.mark.release
def test_epochs_arrive_from_workers_under_a_backend_that_is_watched_from_another_thread(run_id, regression):
    model = Torch().estimator(backend=OwnProcesses(), epochs=2).fit_on_parquet(**regression.paths)
    assert curve(run_id, "val_loss") == history(model, "val_loss")


def test_the_same_run_goes_on_and_another_gets_a_child(experiment, run_id, regression, store):
    estimator = Torch().estimator(store=store, run_id="first", epochs=3)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(15)}, **regression.paths)
    finished = estimator.fit_on_parquet(**regression.paths)
    more = estimator.fit_on_parquet({"epochs": 1}, **regression.paths)
    other = estimator.fit_on_parquet({"run_id": "second", "batch_size": 8}, **regression.paths)
    assert curve(run_id, "loss") == history(finished, "loss") + history(more, "loss")
    [child] = children(experiment, run_id)
    assert (child.info.run_name, child.info.status) == ("second", "FINISHED")
    assert child.data.params["estimator.batch_size"] == "8"
    assert curve(child.info.run_id, "loss") == history(other, "loss")


@pytest.mark.release
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_tuners_trials_are_children_and_its_final_fit_is_the_active_run(
    experiment, run_id, spark, in_pipeline
):
    estimator = Torch().estimator()
    tuner = TrainValidationSplit(
        estimator=Pipeline(stages=[estimator]) if in_pipeline else estimator,
        estimatorParamMaps=[{estimator.epochs: 1}, {estimator.epochs: 2}],
        evaluator=RegressionEvaluator(predictionCol="y__output", labelCol="y"),
        seed=0,
    )
    best = tuner.fit(spark.range(0, 32, 1, 1).selectExpr("array(id / 32, 0D, 1D) x", "id / 32 y")).bestModel
    trials = {each.data.params["estimator.epochs"]: each.info for each in children(experiment, run_id)}
    epochs = {name: (len(curve(info.run_id, "loss")), info.status) for name, info in trials.items()}
    assert epochs == {"1": (1, "FINISHED"), "2": (2, "FINISHED")}
    assert curve(run_id, "loss") == history(best.stages[0] if in_pipeline else best, "loss")


def test_names_that_mlflow_refuses_are_made_fit(run_id, regression):
    class Odd(Regression):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"top@5 (%)": 1.0, "../up": 2.0, "val/lost": float("nan")})

    Lightning().estimator(model=Odd()).fit_on_parquet(**regression.paths)
    metrics = mlflow.get_run(run_id).data.metrics
    assert {1.0, 2.0} < set(metrics.values()) and np.isnan(metrics["val/lost"])


def test_a_server_that_hangs_and_then_fails_does_not_hold_up_the_epochs(
    run_id, regression, monkeypatch, caplog
):
    from horovod_spark_ext.runs.record import Run

    has_finished, finish, waited = threading.Event(), Run.finish, []

    def hang(*args, **kwargs):
        waited.append(has_finished.wait(60))
        raise ConnectionError("the server is gone")

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", hang)
    monkeypatch.setattr(Run, "finish", lambda run: (finish(run), has_finished.set()))
    assert len(Torch().estimator(epochs=3).fit_on_parquet(**regression.paths).getEpochMetrics()) == 3
    assert waited == [True] and "Could not write to MLflow. The fit goes on." in caplog.text


def test_without_an_active_run_none_is_made(experiment, regression):
    before = len(mlflow.MlflowClient().search_runs([experiment, "0"]))
    Torch().estimator().fit_on_parquet(**regression.paths)
    assert mlflow.active_run() is None
    assert len(mlflow.MlflowClient().search_runs([experiment, "0"])) == before


@pytest.mark.release
def test_a_model_whose_weights_are_in_the_store_is_logged_whole(run_id, spark, regression, store, tmp_path):
    model = in_store.estimator(store=store).fit_on_parquet(**regression.paths)
    options = {"dfs_tmpdir": str(tmp_path / "dfs")}
    logged = mlflow.spark.log_model(model, "model", pip_requirements=["horovod-spark-ext"], **options)
    shutil.rmtree(store.get_localized_path(store.prefix_path))
    frame = spark.read.parquet(regression.paths["val_path"])
    loaded = mlflow.spark.load_model(logged.model_uri, **options)
    in_store.assert_scores(loaded, frame, in_store.expected(regression), regression)


@pytest.mark.release
def test_pyfunc_gives_a_tasks_prediction_with_its_defaults(run_id, spark, tmp_path):
    rows = [(kind, float(at), f"{kind}-ish") for at in range(64) for kind in "ab"]
    model = TorchEstimator(
        model_fn=tabular_network,
        task="classification",
        label_cols=["label"],
        categorical_cols=["kind"],
        continuous_cols=["size"],
        epochs=20,
        backend=InDriver(),
    ).fit(spark.createDataFrame(rows, ["kind", "size", "label"]))
    new = pd.DataFrame({"kind": ["b", "a", "unseen", None], "size": [1.0, None, 3.0, 4.0]})
    options = {"dfs_tmpdir": str(tmp_path / "dfs"), "pip_requirements": ["horovod-spark-ext"]}
    served = mlflow.pyfunc.load_model(mlflow.spark.log_model(model, "model", **options).model_uri)
    predictions = served.predict(new)
    assert predictions[:2] == [1.0, 0.0] and predictions == model.predict(new)["prediction"].tolist()
