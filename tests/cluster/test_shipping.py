"""Executors that have PyTorch, but neither this package nor what it needs besides NumPy, Arrow and psutil."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from pyspark.sql import SparkSession

from horovod_spark_ext.common.backend import SparkBackend
from horovod_spark_ext.common.util import get_dataset_properties, prepare_data
from tests.cluster import fits, pythons, sessions
from tests.contract.frameworks import LR, Torch, numpy_sgd, regression_rows

pytestmark = pytest.mark.timeout(600)

X, Y = regression_rows(8)


@pytest.fixture
def spark(tmp_path):
    def has_package(_):
        import importlib.util

        return importlib.util.find_spec("horovod_spark_ext") is not None

    python = pythons.python_without(tmp_path / "bare", "cloudpickle", "fsspec", "lazy_loader", "tenacity")
    with sessions.local_cluster(tmp_path / "cluster", **{"spark.pyspark.python": python}) as session:
        assert session.sparkContext.parallelize([0, 1], 2).map(has_package).collect() == [False, False]
        yield session


@pytest.mark.quick
def test_a_fit_sends_the_package_also_to_an_executor_that_comes_later(spark, store, tmp_path):
    loader = fits.watched(tmp_path, pause_after=1)
    estimator = Torch().estimator(num_proc=2, store=store, epochs=2, data_loader_class=loader)
    frame = fits.frame_of(spark, X, Y)
    model = fits.disturbed(lambda: estimator.fit(frame), tmp_path, 2, lambda executor: executor.kill())
    expected = numpy_sgd([range(8)] * 2, X, Y, lr=2 * LR)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)


def test_staging_and_a_launch_that_begin_together_both_get_the_package(spark, store, tmp_path):
    def stage():
        with prepare_data(2, store, fits.frame_of(spark, X, Y), ["y"], ["x"]) as dataset:
            return get_dataset_properties(dataset)[0]

    with ThreadPoolExecutor(1) as pool:
        rows = pool.submit(stage)
        sources = SparkBackend(2).run(lambda: __import__("horovod_spark_ext").__file__)
    assert rows.result() == 8
    assert all(source.startswith(str(tmp_path / "cluster")) for source in sources)


def test_a_session_that_only_scores_sends_the_package_with_no_job(spark):
    network, function = Torch().dense(3, 1)
    model = Torch().model_class()(model=network, feature_columns=["x"], label_columns=["y"])
    frame, tracker = fits.frame_of(spark, X, Y), spark.sparkContext.statusTracker()
    before = tracker.getJobIdsForGroup()
    scored = model.transform(frame)
    assert tracker.getJobIdsForGroup() == before
    outputs = [row.y__output for row in scored.collect()]
    np.testing.assert_allclose(np.ravel(outputs), function(X).ravel(), atol=1e-5)


def test_a_fit_through_spark_connect_sends_the_package(store, tmp_path):
    pytest.importorskip("grpc")
    python = pythons.python_without(tmp_path / "bare", "lazy_loader", "tenacity")
    command = [sys.executable, "-m", "tests.cluster.connect_server"]
    env = {**os.environ, "PYSPARK_PYTHON": python}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # A client marks its process as remote in the environment, for good.
    with mock.patch.dict(os.environ), subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as server:
        url = next(line for line in server.stdout if line.startswith("sc://"))
        remote = SparkSession.builder.remote(url.strip()).getOrCreate()
        try:
            model = Torch().estimator(num_proc=2, store=store).fit(fits.frame_of(remote, X, Y))
            [source] = SparkBackend(1).run(lambda: __import__("horovod_spark_ext").__file__)
        finally:
            remote.stop()
    assert ".zip.unpacked" in source
    expected = numpy_sgd([range(8)], X, Y, lr=2 * LR)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)
