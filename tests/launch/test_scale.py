"""A launch's cost is small for two workers, and grows no faster than their number."""

import logging
import re

import numpy as np
import pytest

from benchmarks.launch import simulate
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from tests.contract.frameworks import LR, Torch, numpy_sgd, regression_rows, write_rows
from tests.s3_server import s3  # noqa: F401


@pytest.mark.release
def test_256_ranks_on_a_slow_store_keep_their_heartbeats_at_a_linear_cost():
    few, many = simulate(64, seconds=60), simulate(256, seconds=60)
    assert many.latest_heartbeat <= 15
    assert many.entries <= 5 * few.entries
    assert (few.lost_lines, many.lost_lines) == (0, 0)


@pytest.mark.release
@pytest.mark.timeout(600)
def test_sixteen_workers_reach_the_weights_of_one_process(store, tmp_path):
    x, y = regression_rows(64)
    estimator = Torch().estimator(backend=LocalBackend(16), store=store, epochs=3, scale_lr=False)
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path / "rows", [[4] * 16], x=x, y=y))
    # Sixteen batches of four are all the rows, so their order does not matter.
    expected = numpy_sgd([list(range(64))] * 3, x, y, lr=LR)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)


@pytest.mark.release
def test_a_cached_fit_of_two_workers_makes_at_most_120_requests_to_s3(spark, s3, caplog):  # noqa: F811
    frame = spark.range(100, numPartitions=2).selectExpr("array(1d, 0d, 0d) as x", "1d as y")
    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    # Polls add up while a framework is imported. Unlike Spark's tasks, this backend is sure to start warm.
    estimator = Torch().estimator(backend=LocalBackend(2), store=store, batch_size=10)
    estimator.fit(frame)

    caplog.set_level(logging.INFO, "werkzeug")  # The server logs a line for each request.
    caplog.clear()
    estimator.fit(frame)
    requests = re.findall(r"(?:GET|HEAD|PUT|POST|DELETE) /\S*", caplog.text)
    assert not any(re.match(r"PUT .*\.parquet", request) for request in requests), "it staged again"
    assert 20 < len(requests) <= 120, "\n".join(requests)
