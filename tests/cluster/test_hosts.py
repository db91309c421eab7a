"""Three workers on two hosts, each with its own name, addresses and mounts."""

import os
import re
import socket
import tempfile
import time
from collections import Counter

import numpy as np
import pytest
from pyspark import BarrierTaskContext

import horovod_spark_ext
from horovod_spark_ext.common.backend import SparkBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.runtime import worker_context
from tests.cluster import fits, hosts
from tests.contract.frameworks import FRAMEWORKS, LR, Torch, numpy_sgd, regression_rows
from tests.launch import jobs
from tests.product.test_check import parts_of

pytestmark = pytest.mark.timeout(900)

X, Y = regression_rows(24)
PORTS = range(20000, 20010)  # Below those that Linux picks by itself.
SPECULATING = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.initialExecutors": "2",
    "spark.speculation": "true",
    "spark.speculation.quantile": "0.1",
    "spark.speculation.multiplier": "1",
    "spark.speculation.efficiency.enabled": "false",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with hosts.two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


@pytest.fixture(scope="class")
def spark(cluster, request):
    with cluster.session(**getattr(request, "param", {})) as session:
        yield session


def place():
    context = worker_context.current()
    return socket.gethostname(), socket.gethostbyname(context.host), context.local_rank, context.local_size


def assert_placed_by_host(places, cluster):
    assert sorted(places) == [
        ("host-a", cluster.first.address, 0, 2),
        ("host-a", cluster.first.address, 1, 2),
        ("host-b", cluster.second.address, 0, 1),
    ]


class TestBarrierStage:
    def test_workers_take_the_addresses_by_which_spark_knows_their_hosts(self, cluster, spark):
        assert_placed_by_host(SparkBackend(3).run(place), cluster)

    def test_a_store_that_one_host_has_not_mounted_is_refused_by_that_hosts_name(self, cluster, spark):
        store = Store.create(str(cluster.unmounted / "store"))
        with pytest.raises(ValueError, match=re.escape(f"Host host-b cannot see {cluster.unmounted}/store")):
            Torch().estimator(num_proc=3, store=store).fit(fits.frame_of(spark, X, Y))
        assert [path for path in cluster.unmounted.rglob("*") if path.is_file()] == []

    def test_a_function_runs_where_the_hosts_share_no_folder(self, cluster, spark, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", str(cluster.unmounted))
        results = horovod_spark_ext.run(jobs.describe, num_proc=3, nics="absent0,fast0")
        assert [result["peers"] for result in results] == [["rank 0", "rank 1", "rank 2"]] * 3
        addresses = Counter(result["host"] for result in results)
        assert addresses == {host.fast_address: host.cores for host in cluster.hosts}

    def test_check_names_the_host_without_the_store_a_dead_link_and_small_shared_memory(
        self, cluster, spark, capsys
    ):
        backend, store = SparkBackend(3, nics="fast0"), cluster.unmounted / "checked"
        with cluster.second.without_fast_link():
            assert not horovod_spark_ext.check_cluster(spark, store, backend=backend, frameworks=["torch"])
        parts = parts_of(capsys.readouterr().out)
        assert parts["Store"].startswith("FAILED Host host-b cannot see") and not store.exists()
        assert f"host-b cannot reach host-a at {cluster.first.fast_address}" in parts["Network"]
        assert parts["Network"].startswith("FAILED") and "Set nics" in parts["Network"]
        assert parts["/dev/shm"].startswith("warning host-b has 64 MiB")

    def test_check_reaches_every_host_and_passes_with_a_warning(self, cluster, spark, store, capsys):
        assert horovod_spark_ext.check_cluster(spark, store, frameworks=["torch"])
        printed = capsys.readouterr().out
        assert parts_of(printed)["Network"].endswith(f"{cluster.first.address}, {cluster.second.address}")
        assert printed.endswith("See the warning on: /dev/shm.\n")

    def test_nics_that_a_host_lacks_are_refused_with_those_that_it_has(self, spark):
        with pytest.raises(
            WorkerError, match=r"nics=\['ib0'\] .* on host-., which has \['eth0', 'fast0', 'lo'"
        ):
            SparkBackend(3, nics="ib0").run(place)

    @pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
    def test_a_fit_keeps_to_nics_and_port_range_and_reaches_the_weights_of_one_process(
        self, cluster, spark, framework, store, tmp_path
    ):
        engine = os.environ.get("TEST_COLLECTIVE", "native")
        backend = SparkBackend(3, nics="fast0", port_range=(PORTS[0], PORTS[-1]))
        estimator = framework.estimator(
            backend=backend, collective=engine, store=store, data_loader_class=fits.watched(tmp_path)
        )
        model = estimator.fit(fits.frame_of(spark, X, Y))

        steps = fits.steps_in(tmp_path, 3)[:2]
        assert sorted(row for step in steps for row in step) == list(range(24))
        expected = numpy_sgd(steps, X, Y, lr=3 * LR)
        np.testing.assert_allclose(framework.weights(model.getModel()), expected, atol=1e-5)

        by_rank = fits.listeners_in(tmp_path, 3)
        fast = {host.fast_address for host in cluster.hosts}
        assert all(address in fast or device == "fast0" for each in by_rank for address, _, device in each)
        in_range = [sum(port in PORTS for _, port, _ in each) for each in by_rank]
        if framework.name == "keras" and os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
            assert in_range == ([1, 0, 0] if engine == "horovod" else [1, 1, 1])
            assert engine == "horovod" or all(len(each) == 1 for each in by_rank)
        else:
            # Torch's rendezvous, and Horovod's beside it. Gloo picks its own ports.
            assert in_range == [2 if engine == "horovod" else 1, 0, 0]


@pytest.mark.parametrize("spark", [SPECULATING], ids=["speculating"], indirect=True, scope="class")
class TestDynamicAllocation:
    def test_ordinary_tasks_find_the_same_addresses(self, cluster, spark):
        assert_placed_by_host(SparkBackend(3).run(place), cluster)

    def test_a_speculative_copy_of_a_task_starts_no_second_worker(self, cluster, spark, tmp_path):
        def job():
            (tmp_path / f"worker-{os.getpid()}").touch()
            if socket.gethostname() == "host-b":  # Its task becomes the straggler.
                jobs.wait_for((tmp_path / "copied").exists, 300)
            return horovod_spark_ext.rank()

        def has_copy():
            # With the tasks on host-a over, two that are active can only be the straggler and its copy.
            stages = [tracker.getStageInfo(each) for each in tracker.getActiveStageIds()]
            tried = any(each and (each.numCompletedTasks, each.numActiveTasks) == (2, 2) for each in stages)
            return tried and fits.supervisors_among(cluster.first.processes())

        tracker = spark.sparkContext.statusTracker()
        outcome = fits.in_background(lambda: SparkBackend(3).run(job))
        jobs.wait_for(lambda: outcome.done() or has_copy(), 300)
        time.sleep(3)  # Time for the copy to do wrong.
        (tmp_path / "copied").touch()
        assert outcome.result() == [0, 1, 2]
        assert len(list(tmp_path.glob("worker-*"))) == 3


def test_workers_announce_their_own_addresses_when_the_driver_sees_one_for_all(cluster, store, tmp_path):
    def seen_by_driver(_):
        return [info.address.rpartition(":")[0] for info in BarrierTaskContext.get().getTaskInfos()]

    with cluster.session_behind_proxy() as spark:
        places = SparkBackend(3).run(place)
        seen = spark.sparkContext.range(3, numSlices=3).barrier().mapPartitions(seen_by_driver).collect()
        assert {socket.gethostbyname(each) for each in seen} == {"127.0.0.1"}
        assert_placed_by_host(places, cluster)
        estimator = Torch().estimator(
            backend=SparkBackend(3, nics="fast0"), store=store, data_loader_class=fits.watched(tmp_path)
        )
        model = estimator.fit(fits.frame_of(spark, X, Y))

    expected = numpy_sgd(fits.steps_in(tmp_path, 3)[:2], X, Y, lr=3 * LR)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)
    listening = {address for each in fits.listeners_in(tmp_path, 3) for address, _, _ in each}
    assert listening == {host.fast_address for host in cluster.hosts}


def test_when_a_host_vanishes_the_fit_goes_on_with_the_other_and_every_row_counts_once(
    cluster, store, tmp_path
):
    conf = {"spark.network.timeout": "30s", "spark.network.timeoutInterval": "5s"}
    with cluster.session(**conf, **{"spark.executor.heartbeatInterval": "2s"}) as spark:
        frame = fits.frame_of(spark, X, Y)
        SparkBackend(3).run(int)  # Waits for every executor.
        estimator = Torch().estimator(
            num_proc=3,
            min_num_proc=2,
            grace_period=1,
            store=store,
            batch_size=2,
            scale_lr=False,
            checkpoint_every_n_steps=1,
            data_loader_class=fits.watched(tmp_path, pause_after=2),
        )
        model = fits.disturbed(lambda: estimator.fit(frame), tmp_path, 3, lambda _: cluster.second.vanish())

    steps = fits.steps_in(tmp_path, 3) + fits.steps_in(tmp_path, 2)
    assert [len(step) for step in steps] == [6, 6, 4, 4, 4]
    assert sorted(row for step in steps for row in step) == list(range(24))
    np.testing.assert_allclose(Torch().weights(model.getModel()), numpy_sgd(steps, X, Y), atol=1e-5)
