"""The parts of a launch that need no process."""

import pickle
import sys

import pytest

from horovod_spark_ext.common.backend import LocalBackend, SparkBackend, WorkerError
from horovod_spark_ext.launch.channel import Channel
from horovod_spark_ext.launch.spark.slots import configured_slots
from horovod_spark_ext.launch.spark.stage import host_of
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.runtime.placement import Placement, interface_of, usable_cores
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.task import get_available_devices


@pytest.mark.parametrize(
    ("gpus", "visible", "use_local_rank", "expected"),
    [
        (("3",), "2,3", "0", 1),
        (("3",), None, "0", 3),
        (("GPU-b",), "GPU-a, GPU-b", "0", 1),
        (("0",), "4,5", "0", 0),
        (("3",), "2,3", "1", 7),
        ((), None, "0", 7),
        (("3",), "", "0", None),
    ],
)
def test_the_assigned_gpu_is_mapped_through_the_visible_ones(
    monkeypatch, gpus, visible, use_local_rank, expected
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX", use_local_rank)
    assert WorkerContext(local_rank=7, gpus=gpus).gpu_index() == expected


def test_an_assigned_gpu_that_is_not_visible_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(RuntimeError, match=r"GPU '3'.*'0,1'"):
        WorkerContext(gpus=("3",)).gpu_index()


def test_outside_a_worker_there_is_one_rank_and_no_device():
    assert (worker_context.rank(), worker_context.size(), worker_context.local_rank()) == (0, 1, 0)
    assert get_available_devices() == []


def test_several_hosts_give_local_ranks_and_announce_their_own_address():
    hosts = tuple(map(host_of, ["a.test:7001", "[::1]:7002", "a.test:7003", "b.test"]))
    placements = [Placement(rank, hosts) for rank in range(4)]
    assert [place.address() for place in placements] == ["a.test", "::1", "a.test", "b.test"]
    assert [(place.local_rank, place.local_size) for place in placements] == [(0, 2), (0, 1), (1, 2), (0, 1)]
    assert [place.rank_variables()["NODE_RANK"] for place in placements] == ["0", "1", "0", "2"]
    assert placements[0].address(["absent0", interface_of("127.0.0.1")]) == "127.0.0.1"
    with pytest.raises(ValueError, match="absent0"):
        placements[0].address(["absent0"])


def test_threads_are_the_tasks_cores_or_a_share_of_the_host():
    assert Placement(0, ("a", "a"), cores=4).threads({}) == 4
    assert Placement(0, ("a", "b")).threads({}) == usable_cores()
    assert Placement(0, ("a",) * 10_000).threads({}) == 1


@pytest.mark.parametrize(
    ("master", "conf", "expected"),
    [
        ("local-cluster[2, 3, 1024]", {"task.cpus": "2"}, 2),
        ("local-cluster[2,5,1024]", {"executor.cores": "2"}, 8),
        ("spark://master.test:7077", {"cores.max": "10", "executor.cores": "4"}, 8),
        ("spark://master.test:7077", {"cores.max": "10", "task.cpus": "2"}, 5),
        ("spark://master.test:7077", {"executor.instances": "2"}, None),
        ("yarn", {"executor.instances": "3", "executor.cores": "4", "task.cpus": "2"}, 6),
        (
            "yarn",
            {
                "executor.instances": "3",
                "executor.cores": "8",
                "executor.resource.gpu.amount": "2",
                "task.resource.gpu.amount": "1",
            },
            6,
        ),
        ("yarn", {}, None),
    ],
)
def test_a_fixed_clusters_slots_follow_from_its_settings(master, conf, expected):
    assert configured_slots(master, {f"spark.{name}": value for name, value in conf.items()}) == expected


@pytest.mark.parametrize("backend", [SparkBackend, LocalBackend])
@pytest.mark.parametrize(
    "keywords",
    [
        {"num_proc": 0},
        {"num_proc": 1.5},
        {"timeout": 0},
        {"start_timeout": "1"},
        {"env": {"A": 1}},
        {"stdout": "f"},
        {"nmu_proc": 2},
    ],
    ids=str,
)
def test_a_bad_or_unknown_keyword_is_named(backend, keywords):
    with pytest.raises((TypeError, ValueError), match=next(iter(keywords))):
        backend(**keywords)


def test_mpi_keywords_are_refused_or_warn():
    with pytest.raises(ValueError, match="use_mpi"):
        SparkBackend(2, use_mpi=True)
    with pytest.warns(UserWarning, match="extra_mpi_args has no effect"):
        SparkBackend(2, extra_mpi_args="-x A", use_gloo=True)


def test_a_message_is_absent_until_it_is_whole(tmp_path):
    channel = Channel(str(tmp_path))
    channel.write("note", b"hello")
    whole = (tmp_path / "note").read_bytes()
    assert channel.read("note") == b"hello"
    for length in range(len(whole)):
        (tmp_path / "note").write_bytes(whole[:length])
        assert channel.read("note") is None


def test_a_payload_finds_the_senders_modules_last(tmp_path, monkeypatch):
    (tmp_path / "beside_the_script.py").write_text("def answer():\n    return 42\n")
    original = list(sys.path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *original])
    data = pickling.dump_payload(__import__("beside_the_script").answer)
    del sys.modules["beside_the_script"], sys.path[0]

    assert pickling.load_payload(data)() == 42
    assert sys.path.index(str(tmp_path)) >= len(original)
    del sys.modules["beside_the_script"]


def test_a_worker_error_survives_pickling():
    error = pickle.loads(pickle.dumps(WorkerError("text", 3, "trace")))
    assert (str(error), error.rank, error.traceback) == ("text", 3, "trace")
