"""Fits that lose executors with notice, and grow again when there are more."""

import contextlib
import signal
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from data_loaders.reading.readers import WINDOW_BYTES
from horovod_spark_ext import internals
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.launch import growth, restarts
from horovod_spark_ext.launch.spark.stage import SparkJob
from tests.cluster import fits, sessions
from tests.contract.frameworks import LR, MOMENTUM, Torch, numpy_sgd, write_rows
from tests.elastic import networks, strikes
from tests.launch.jobs import wait_for

pytestmark = pytest.mark.timeout(900)

ROWS, BATCH = 30_000, 60
THREE = {"spark.master": "local-cluster[3,1,1024]", "spark.decommission.enabled": "true"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(growth, "STEADY_SECONDS", 2.0)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Rows that fill several of a reader's windows, and the steps that one worker takes on them."""
    folder, generator = tmp_path_factory.mktemp("rows"), np.random.default_rng(0)
    x = np.zeros((ROWS, 4 * WINDOW_BYTES // (4 * ROWS)), np.float32)
    x[:, :3], x[:, 3] = generator.normal(size=(ROWS, 3)), np.arange(ROWS)
    y = (x[:, :3] @ [0.5, -0.25, 0.125] + generator.normal(size=ROWS) / 4).astype(np.float32)
    data = SimpleNamespace(path=write_rows(folder / "x", [[250] * 12] * 10, x=x, y=y), x=x[:, :3].copy(), y=y)
    data.weights = fit(data, folder, backend=LocalBackend(1))
    data.steps = steps_in(folder)
    return data


def fit(data, folder, **params):
    network = networks.Noting(folder)
    estimator = Torch().estimator(
        model=network,
        optimizer=torch.optim.SGD(network.parameters(), LR, MOMENTUM),
        store=Store.create(str(folder / "store")),
        batch_size=None,
        global_batch_size=BATCH,
        max_retries=0,
        **params,
    )
    return Torch().weights(estimator.fit_on_parquet(train_path=data.path).getModel())


def steps_in(folder):
    """The rows of each step, over all ranks and launches."""
    ranks = [iter(strikes.notes_in(folder, int(each.name[5:]))) for each in sorted(folder.glob("rows-*"))]
    return [
        sorted(rows + [row for other in ranks[1:size] for row in next(other)[2]])
        for _, size, rows in ranks[0]
    ]


@contextlib.contextmanager
def slow_fit(data, folder, **params):
    """Yield a function that waits for a launch's third step. Afterwards the fit must equal one worker's."""
    (folder / "slow").touch()
    outcome = fits.in_background(lambda: fit(data, folder, **{"num_proc": 3, "min_num_proc": 2} | params))

    def reach(*sizes):
        def has_come():
            launches = strikes.launches_in(folder) if (folder / "rows-0").exists() else []
            return len(launches) >= len(sizes) and launches[-1][1] >= 3

        wait_for(lambda: outcome.result() if outcome.done() else has_come(), 300)
        assert tuple(size for size, _ in strikes.launches_in(folder)) == sizes

    try:
        yield reach
    finally:
        (folder / "slow").unlink()
    weights, steps = outcome.result(), steps_in(folder)
    assert steps == data.steps  # So none was trained twice.
    assert sorted(row for step in steps for row in step) == list(range(ROWS))
    np.testing.assert_allclose(weights, data.weights, rtol=0, atol=1e-6)
    np.testing.assert_allclose(weights, numpy_sgd(steps, data.x, data.y), rtol=0, atol=1e-6)


def executor_of(folder, rank):
    return psutil.Process(int((folder / f"executor-{strikes.notes_in(folder, rank)[-1][0]}").read_text()))


def limit_executors(spark, count):
    no_hosts = internals.jvm(spark).PythonUtils.toScalaMap({})
    assert spark.sparkContext._jsc.sc().requestTotalExecutors(count, 0, no_hosts)


class TestOnThreeExecutors:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        with sessions.local_cluster(tmp_path_factory.mktemp("cluster"), **THREE) as session:
            yield session

    @pytest.fixture
    def spark(self, cluster):
        limit_executors(cluster, 3)
        wait_for(lambda: internals.max_concurrent_tasks(cluster) == 3, 200)
        return cluster

    @pytest.mark.parametrize(
        ("number", "message"),
        [(signal.SIGPWR, "Spark is decommissioning executor"), (signal.SIGTERM, "that is shutting down")],
        ids=["decommissioned", "sigterm"],
    )
    def test_a_fit_that_goes_from_three_workers_to_two_and_back_inside_an_epoch_equals_one_workers(
        self, spark, data, tmp_path, caplog, number, message
    ):
        with slow_fit(data, tmp_path) as reach:
            reach(3)
            limit_executors(spark, 2)  # So that Spark does not replace it.
            executor_of(tmp_path, 2).send_signal(number)
            reach(3, 2)
            limit_executors(spark, 3)
            reach(3, 2, 3)
        assert message in caplog.text and "retry" not in caplog.text

    def test_a_slot_that_another_job_holds_is_taken_only_once_it_is_free(
        self, spark, data, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(restarts, "_COUNT_SECONDS", 20)

        def hold():
            (tmp_path / "held").touch()
            wait_for((tmp_path / "free").exists, 600)
            return ()

        other = SparkJob(spark, 1, hold)
        wait_for((tmp_path / "held").exists)
        with slow_fit(data, tmp_path, start_timeout=40) as reach:
            reach(2)
            time.sleep(10)
            reach(2)
            (tmp_path / "free").touch()
            reach(2, 3)
        assert other.wait(0) and other.error is None


def test_under_dynamic_allocation_a_small_fit_asks_for_the_executors_that_it_lacks(data, tmp_path, caplog):
    dynamic = {"spark.dynamicAllocation.enabled": "true", "spark.dynamicAllocation.minExecutors": "0"}
    with sessions.local_cluster(tmp_path, **dynamic), pytest.MonkeyPatch.context() as patch:
        # The cluster could give only one at the start.
        patch.setattr(restarts, "available_size", lambda backend, least, most: 1)
        with slow_fit(data, tmp_path, num_proc=2, min_num_proc=1) as reach:
            reach(1)
            reach(1, 2)
            executor_of(tmp_path, 1).terminate()
            reach(1, 2, 1)
    assert "that is shutting down" in caplog.text
