"""A cluster that starts with no executor, and on which Spark refuses barrier stages."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import horovod_spark_ext
from horovod_spark_ext.common.backend import SparkBackend, WorkerError, WorkerLostError
from horovod_spark_ext.launch.backend import available_size
from tests.cluster import fits, sessions
from tests.contract.frameworks import LR, Torch, numpy_sgd, regression_rows
from tests.launch import jobs

pytestmark = [pytest.mark.timeout(600), pytest.mark.usefixtures("spark")]

X, Y = regression_rows(24)


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    conf = {"spark.dynamicAllocation.enabled": "true", "spark.dynamicAllocation.minExecutors": "0"}
    with sessions.local_cluster(tmp_path_factory.mktemp("cluster"), **conf) as session:
        yield session


@pytest.mark.quick
def test_a_fit_trains_once_executors_have_come_and_outlives_the_loss_of_one(spark, store, tmp_path, caplog):
    assert sessions.executors() == []
    loader = fits.watched(tmp_path, pause_after=2)
    estimator = Torch().estimator(
        num_proc=2, store=store, data_loader_class=loader, checkpoint_every_n_steps=1, grace_period=1
    )
    frame = fits.frame_of(spark, X, Y)
    model = fits.disturbed(lambda: estimator.fit(frame), tmp_path, 2, psutil.Process.kill)

    steps = fits.steps_in(tmp_path, 2)
    assert "retry 1 of 2" in caplog.text
    assert sorted(row for step in steps for row in step) == list(range(24))
    np.testing.assert_allclose(
        Torch().weights(model.getModel()), numpy_sgd(steps, X, Y, lr=2 * LR), atol=1e-5
    )


def test_sparks_retry_of_a_killed_task_starts_no_second_worker(tmp_path):
    def job():
        (tmp_path / f"worker-{os.getpid()}").touch()
        jobs.misbehave(tmp_path, jobs.kill_own_task)

    with pytest.raises(WorkerLostError, match="rank 1"):
        SparkBackend(2).run(job)
    jobs.wait_for(lambda: not jobs.survivors(tmp_path), 30)
    assert SparkBackend(2).run(horovod_spark_ext.rank) == [0, 1]  # So no task is left to hold a slot.
    assert len(list(tmp_path.glob("worker-*"))) == 2


def test_an_exception_is_the_workers_own_and_spark_does_not_run_it_again(tmp_path):
    def job():
        (tmp_path / f"worker-{os.getpid()}").touch()
        jobs.misbehave(tmp_path, jobs.raise_key_error)

    with pytest.raises(WorkerError, match=r"rank 1 .* KeyError") as failure:
        SparkBackend(2).run(job)
    assert not isinstance(failure.value, WorkerLostError)
    assert len(list(tmp_path.glob("worker-*"))) == 2


def test_launches_at_once_take_turns_and_never_hold_a_slot_each():
    def job():
        began = time.time()
        return began, jobs.describe()["peers"], time.time()

    with ThreadPoolExecutor(3) as pool:
        launches = sorted(pool.map(lambda _: SparkBackend(2).run(job), range(3)))
    assert [peers for launch in launches for _, peers, _ in launch] == [["rank 0", "rank 1"]] * 6
    for earlier, later in itertools.pairwise(launches):
        assert max(ended for _, _, ended in earlier) < min(began for began, _, _ in later)


def test_the_number_of_workers_must_be_given_and_within_the_clusters_bound():
    with pytest.raises(ValueError, match="num_proc is required under dynamic allocation"):
        SparkBackend().run(int)
    with pytest.raises(ValueError, match="num_proc=3 needs 3 task slots at once, but Spark has 2 "):
        SparkBackend(3).run(int)


def test_an_elastic_fit_finds_the_slots_that_the_cluster_can_give():
    assert available_size(SparkBackend(5), 1, 5) == 2
