"""The estimators through a Spark Connect session, whose server is another process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import fsspec.config
import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import TrainValidationSplit
from pyspark.sql import SparkSession

from horovod_spark_ext import load_horovod_pipeline
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import list_cached_datasets
from horovod_spark_ext.launch import restarts
from horovod_spark_ext.spark_ml.saving import saved_folder
from horovod_spark_ext.staging.cache import fingerprint
from tests.cluster import large
from tests.contract.frameworks import FRAMEWORKS, Torch, numpy_sgd, regression_rows, write_rows
from tests.elastic import strikes
from tests.embeddings import numbered
from tests.manual import run_page, runs
from tests.moving_in import make as moving_in
from tests.moving_in.test_saved_models import CLASSES, check, on_python_3_11
from tests.s3_server import s3  # noqa: F401
from tests.staging.frames import staged_rows, staged_url
from tests.stored.make import FILES

pytest.importorskip("grpc")
pytestmark = pytest.mark.timeout(900)

X, Y = regression_rows(8)


def each_framework(*quick):
    marked = [
        pytest.param(each, id=each.name, marks=[pytest.mark.quick] if each.name in quick else [])
        for each in FRAMEWORKS
    ]
    return pytest.mark.parametrize("framework", marked)


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    command = [sys.executable, "-m", "tests.cluster.connect_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # A client marks its process as remote in the environment, for good.
    with (
        mock.patch.dict(os.environ),
        subprocess.Popen(command, cwd=tmp_path_factory.mktemp("server"), **pipes) as server,
    ):
        url = next(line for line in server.stdout if line.startswith("sc://"))
        session = SparkSession.builder.remote(url.strip()).getOrCreate()
        yield session
        session.stop()


def frame(remote, x=X, y=Y):
    return remote.createDataFrame(list(zip(x.tolist(), y.tolist(), strict=True)), "x array<float>, y float")


def scores(model, df):
    rows = model.transform(df).select("y", "y__output").collect()
    return np.array([output for _, output in sorted(rows)])


def in_order_of_labels(values, y=Y):
    return np.ravel(values)[np.argsort(y)]


def staged_files(store):
    folders = [Path(each.path.removeprefix("file://")) for each in list_cached_datasets(store)]
    return {path: path.stat().st_mtime_ns for folder in folders for path in folder.rglob("*.parquet")}


@each_framework("torch")
def test_a_model_is_fitted_scored_saved_over_another_and_loaded(remote, framework, store, tmp_path):
    df, path = frame(remote), str(tmp_path / "model")
    model = framework.estimator(num_proc=2, store=store, scale_lr=False, epochs=2).fit(df)
    weights = numpy_sgd([range(8)] * 2, X, Y)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, rtol=1e-4)

    model.copy({"model": framework.dense(3, 1)[0]}).save(path)
    with pytest.raises(Exception, match="already exists"):
        model.save(path)
    model.write().overwrite().save(path)
    expected = in_order_of_labels(X @ weights[:-1] + weights[-1])
    np.testing.assert_allclose(scores(type(model).load(path), df), expected, atol=1e-5)


@each_framework()
def test_a_second_fit_stages_nothing_and_changed_files_are_staged_anew(remote, framework, store, tmp_path):
    def fit(df):
        model = framework.estimator(store=store, batch_size=8).fit(df)
        return framework.weights(model.getModel()), staged_files(store)

    source = write_rows(tmp_path / "source", x=X, y=Y)
    df = remote.read.parquet(source)
    first, files = fit(df)
    second, same_files = fit(df)
    assert files and same_files == files
    np.testing.assert_array_equal(second, first)

    write_rows(source, x=X, y=-Y)
    third, more_files = fit(df)
    assert len(more_files) > len(files)
    np.testing.assert_allclose(third, numpy_sgd([range(8)], X, -Y), rtol=1e-4)


@each_framework()
def test_a_pipeline_is_saved_before_and_after_its_fit(remote, framework, store, tmp_path):
    df = remote.createDataFrame(np.c_[X, Y].tolist(), "a float, b float, c float, y float")
    estimator, path = framework.estimator(batch_size=8), str(tmp_path / "pipeline")
    Pipeline(stages=[VectorAssembler(inputCols=["a", "b", "c"], outputCol="x"), estimator]).save(path)
    pipeline = Pipeline.load(path)
    pipeline.getStages()[1].setParams(store=store, backend=estimator.getBackend())
    pipeline.fit(df).write().overwrite().save(path)

    weights = numpy_sgd([range(8)], X, Y)
    expected = in_order_of_labels(X @ weights[:-1] + weights[-1])
    np.testing.assert_allclose(scores(PipelineModel.load(path), df), expected, atol=1e-5)


def test_num_proc_is_required_and_too_many_workers_are_refused_before_staging(remote, store):
    for num_proc, reason in ((None, "required with Spark Connect"), (3, "3 task slots at once.*has 2")):
        with pytest.raises(ValueError, match=reason):
            Torch().estimator(num_proc=num_proc, store=store).fit(frame(remote))
    assert list_cached_datasets(store) == []


def test_a_tuner_picks_the_better_fit_on_vectors_with_a_validation_split(remote, store):
    x, y = regression_rows(64)
    df = remote.createDataFrame([(Vectors.dense(a), float(b)) for a, b in zip(x, y, strict=True)], ["x", "y"])
    estimator = Torch().estimator(store=store, validation=0.25)
    tuner = TrainValidationSplit(
        estimator=estimator,
        estimatorParamMaps=[{estimator.epochs: epochs} for epochs in (1, 9)],
        evaluator=RegressionEvaluator(labelCol="y", predictionCol="y__output"),
        seed=0,
    )
    assert ["val_loss" in epoch for epoch in tuner.fit(df).bestModel.getEpochMetrics()] == [True] * 9


def test_a_cache_key_stands_for_another_frame_object(remote, store):
    estimator = Torch().estimator(store=store, batch_size=8, cache_key="monday")
    first, second = (Torch().weights(estimator.fit(frame(remote, y=y)).getModel()) for y in (Y, -Y))
    np.testing.assert_array_equal(second, first)
    assert len(list_cached_datasets(store)) == 1


@pytest.mark.release
@pytest.mark.timeout(1500)
@each_framework()
def test_a_model_of_1_5_gb_is_fitted_scored_saved_and_loaded(remote, framework, store, tmp_path):
    """The server and its executor each have Spark's default heap of 1 GB."""
    width, path = large.WIDTH_OF_1_5_GB, tmp_path / "model"
    assert large.fit_score_save_and_load(remote, framework, width, store, path) > 1.5e9
    shutil.rmtree(tmp_path)  # It holds gigabytes.


@each_framework()
def test_a_network_is_uploaded_once_for_all_transforms(remote, framework):
    network, function = framework.dense(3, 600_000)
    model = framework.model_class()(model=network, feature_columns=["x"], label_columns=["y"])
    for is_first in (True, False):
        with mock.patch.object(remote, "addArtifacts", wraps=remote.addArtifacts) as upload:
            np.testing.assert_allclose(scores(model, frame(remote, X[:1], Y[:1])), function(X[:1]), atol=1e-5)
        assert any("file" in call.kwargs for call in upload.call_args_list) == is_first


def test_a_model_in_the_store_is_scored_evaluated_saved_and_loaded(remote, store, tmp_path):
    large.check_model_in_store(remote, store, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "load"),
    [
        *(
            (name, CLASSES[name.partition("/")[0]].load)
            for name in ("torch/several", "lightning/hooked", "keras/two_heads")
        ),
        pytest.param("torch/pipeline", load_horovod_pipeline, marks=on_python_3_11),
    ],
    ids=["torch", "lightning", "keras", "pipeline"],
)
def test_a_model_of_horovod_spark_gives_the_same_predictions(remote, tmp_path, name, load):
    archive = name.partition("/")[0]
    shutil.unpack_archive(moving_in.FILES / f"{archive}.tar.xz", tmp_path / archive)
    check(load(tmp_path / name), remote, tmp_path / name)


def test_a_model_of_horovod_spark_is_refused_if_its_one_file_might_fill_the_servers_heap(remote, tmp_path):
    shutil.unpack_archive(moving_in.FILES / "torch.tar.xz", tmp_path)
    path, load = tmp_path / "several", CLASSES["torch"].load
    text = (file := path / "metadata" / "part-00000").read_text()
    file.write_text(text.rjust(72 << 20))
    assert load(path).getFeatureColumns() == ["a", "b", "shop", "image"]
    os.truncate(file, 2 << 30)
    with pytest.raises(ValueError, match=r"has 2048 MB.*classic Spark session"):
        load(path)


def test_a_failed_save_leaves_nothing_and_a_failed_overwrite_loses_nothing(remote, tmp_path):
    network, path = Torch().dense(3, 1)[0], tmp_path / "a model"
    model = Torch().model_class()(model=network, feature_columns=["x"], label_columns=["y"])

    def fail_to_save():
        failing = mock.patch.object(saved_folder._ConnectFolder, "add_text", side_effect=OSError("No space"))
        with failing, pytest.raises(OSError, match="No space"):
            model.write().overwrite().save(path)

    fail_to_save()
    assert not path.exists()
    shutil.copytree(FILES / "saved-3" / "torch" / "model", path)
    before = {part: part.read_bytes() for part in path.glob("*/part-*")}
    fail_to_save()
    assert {part: part.read_bytes() for part in path.glob("*/part-*")} == before
    assert type(model).load(path).uid != model.uid
    model.write().overwrite().save(path)
    assert before.keys().isdisjoint(path.glob("*/part-*"))
    assert np.array_equal(Torch().weights(type(model).load(path).getModel()), Torch().weights(network))


@pytest.mark.parametrize("scheme", ["s3", "s3a"])
def test_a_model_is_saved_to_a_bucket_for_which_the_server_has_no_connector(remote, s3, scheme, monkeypatch):  # noqa: F811
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.storage_options)
    network, path = Torch().dense(3, 1)[0], s3.folder().replace("s3", scheme, 1)
    model = Torch().model_class()(model=network, feature_columns=["x"], label_columns=["y"])
    model.save(path)
    assert np.array_equal(Torch().weights(type(model).load(path).getModel()), Torch().weights(network))


@pytest.mark.quick
@runs("concepts/clusters", only=[2])
def test_the_manuals_program_fits_a_table_and_saves_its_model(remote, tmp_path):
    frame(remote).createOrReplaceTempView("events")
    given = Torch().parts(3, 0.02, 0.5, True, 0) | {"feature_cols": ["x"], "label_cols": ["y"]}
    names = {"given": given, "Store": Store, "TorchEstimator": Torch().estimator_class(), "remote": remote}
    here = [
        ('SparkSession.builder.remote("sc://spark.example:15002").getOrCreate()', "remote"),
        ("s3://bucket", tmp_path),
        ("s3a://bucket", tmp_path),
        ("num_proc=8", "num_proc=2"),
    ]
    run_page("concepts/clusters", names, here, only=[2])
    loaded = Torch().model_class().load(str(tmp_path / "models/churn"))
    weights = Torch().weights(loaded.getModel())
    assert weights.any() and (weights == Torch().weights(names["model"].getModel())).all()


def test_the_same_frame_follows_a_source_that_the_client_cannot_check(remote, store, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_is_local", lambda uri: False)
    source = write_rows(tmp_path / "source", y=[1.0])
    df, listed = remote.read.parquet(source), frame(remote)
    assert staged_url(listed, store) == staged_url(listed, store)
    assert staged_rows(df, store) == {"y": [1]}
    write_rows(source, y=[2.0])
    assert staged_rows(df, store) == {"y": [2]}
    assert staged_url(df.cache(), store) == staged_url(df, store)
    df.unpersist(blocking=True)
    write_rows(source, y=[3.0])
    assert staged_rows(df.cache(), store) == {"y": [3]}
    df.unpersist()


def test_a_fit_grows_into_a_free_slot_and_takes_a_notice(remote, regression, store, tmp_path, monkeypatch):
    counts = iter([1, 1])  # The cluster could give only one worker at the start.
    monkeypatch.setattr(restarts, "available_size", lambda backend, least, most: next(counts, most))
    loader = strikes.noting(tmp_path, strikes.to_worker, 250, pause=1, slow_up_to=1)
    params = {"batch_size": None, "global_batch_size": 6, "train_steps_per_epoch": 400, "max_retries": 0}
    estimator = Torch().estimator(num_proc=2, min_num_proc=1, store=store, data_loader_class=loader, **params)
    estimator.fit_on_parquet(**regression.paths)
    assert [size for size, _ in strikes.launches_in(tmp_path)] == [1, 2, 2]
    assert len(strikes.rows_in(tmp_path)) == 400


def test_a_sharded_table_is_scored_exported_saved_and_loaded(remote, store, tmp_path):
    rows, path = 40_000, str(tmp_path / "model")  # Its 10 MB are too many for the plan.
    df = remote.range(0, rows, 1000).selectExpr("id", "float(id) as y")
    model = numbered.estimator("built-in", rows, 64, 0.0, num_proc=2, store=store).fit(df)
    model.save(path)
    for each in (model, type(model).load(path)):
        np.testing.assert_allclose(scores(each, df), range(0, rows, 1000))
        exported = each.export_table("table").selectExpr("count(*)", "max(abs(vector[63] - row))")
        assert tuple(exported.first()) == (rows, 0)
