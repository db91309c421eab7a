import os
import signal
import subprocess
import sys
import uuid

import psutil
import pytest
import torch

from horovod_spark_ext.common.backend import LocalBackend, SparkBackend, WorkerError
from horovod_spark_ext.runtime.placement import usable_cores
from horovod_spark_ext.torch import TorchEstimator
from tests.launch import jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers start warm only on Linux")

LIBRARY = """
import os, threading, time
import numpy.random

IMPORTER, SETTING, calls = os.getpid(), os.environ.get("SETTING"), []
if SETTING == "thread":
    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs workers that report on a library, which stands for a framework."""
    (tmp_path / "library.py").write_text(LIBRARY)
    env = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}

    def report():
        import library

        library.calls.append(1)
        seen = {"importer": library.IMPORTER, "setting": library.SETTING, "calls": len(library.calls)}
        return seen | {"pid": os.getpid(), "rank": os.environ["RANK"]}

    def run(backend, function=report, **more):
        folder = tmp_path / uuid.uuid4().hex
        return jobs.launch(backend, function, folder, env=env | more, preload=("library",))

    return run


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_share_one_import_and_nothing_else(launch):
    workers = [each for _ in range(2) for each in launch(LocalBackend(2, keep_warm=5))]
    (importer,) = {each["importer"] for each in workers}
    assert len({importer, os.getpid(), *(each["pid"] for each in workers)}) == 6
    assert [(each["rank"], each["calls"]) for each in workers] == [("0", 1), ("1", 1)] * 2


def test_a_fork_has_no_arguments_plain_pipes_and_random_numbers_of_its_own(launch):
    def look():
        import random

        import numpy as np

        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8")
        return sys.argv[1:], np.random.random(), random.random()

    arguments, *draws = zip(*launch(LocalBackend(2, keep_warm=5), look), strict=True)
    assert arguments == ([], [])
    assert [len(set(each)) for each in draws] == [2, 2]


def test_a_wrapper_that_stays_pythons_parent_starts_warm(launch, tmp_path):
    (wrapper := tmp_path / "python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    wrapper.chmod(0o755)
    (worker,) = launch(LocalBackend(executable=str(wrapper), keep_warm=2))
    assert worker["importer"] != worker["pid"]


def test_the_tasks_of_an_executor_share_one_import(launch, spark):
    workers = launch(SparkBackend(2, keep_warm=2))
    (importer,) = {each["importer"] for each in workers}
    assert importer not in {each["pid"] for each in workers}


@pytest.mark.release
@pytest.mark.parametrize("backend", [LocalBackend, SparkBackend])
def test_the_framework_is_imported_while_the_frame_is_staged(backend, spark, store):
    mark = uuid.uuid4().hex

    def once_a_fork_server_runs(batches):
        def is_running():
            found = psutil.process_iter(["environ"])
            return any((each.info["environ"] or {}).get("MARK") == mark for each in found)

        jobs.wait_for(is_running)
        yield from batches

    rows = spark.range(64, numPartitions=1).selectExpr("id / 64 as x", "id / 32 as y")
    rows = rows.mapInArrow(once_a_fork_server_runs, rows.schema)
    estimator = TorchEstimator(
        model=torch.nn.Linear(1, 1),
        loss=torch.nn.MSELoss(),
        learning_rate=0.1,
        feature_cols=["x"],
        label_cols=["y"],
        backend=backend(2, {"MARK": mark}, keep_warm=30),
        store=store,
    )
    assert len(estimator.fit(rows).getHistory()) == 1
    servers = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == mark]
    assert len(servers) == 1  # The workers came from that one.


@pytest.mark.skipif(usable_cores() < 2, reason="one worker must leave a core idle")
@pytest.mark.parametrize(("threads", "module"), [(1, "tabnanny"), (usable_cores(), "pyclbr")])
def test_tasks_import_what_scoring_needs_only_on_an_idle_core(spark, tmp_path, threads, module):
    def look(batches):
        import pyarrow as pa

        for _ in batches:
            yield pa.record_batch({"has": [module in sys.modules]})

    env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
    options = {"preload": ("json",), "scoring_preload": (module,), "env": env}
    jobs.launch(SparkBackend(1, keep_warm=2), os.getpid, tmp_path, **options)
    rows = spark.range(16, numPartitions=16).mapInArrow(look, "has boolean").collect()
    assert any(row.has for row in rows) == (threads == 1)


@pytest.mark.release
def test_a_library_that_the_network_names_is_imported_early_and_changes_no_weight(spark, store):
    import transformers

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("is_shared", torch.tensor(False))
            config = transformers.BertConfig(
                vocab_size=4, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
            )
            self.bert = transformers.BertModel(config)

        def forward(self, x):
            # A forked worker has its server's command line, which lists what that imported.
            self.is_shared.fill_(any("modeling_bert" in word for word in psutil.Process().cmdline()))
            return self.bert(inputs_embeds=x.reshape(-1, 1, 1) * torch.arange(4.0)).pooler_output[:, :1]

    rows = spark.range(32).selectExpr("float(id / 32) as x", "float(id % 2) as y")
    given = {"feature_cols": ["x"], "label_cols": ["y"], "store": store, "random_seed": 1, "batch_size": 8}
    estimator = TorchEstimator(model=Network(), loss=torch.nn.MSELoss(), learning_rate=0.1, **given)
    backends = (LocalBackend(2, {"CUDA_VISIBLE_DEVICES": ""}, keep_warm=seconds) for seconds in (5, 0))
    warm, cold = (estimator.setBackend(each).fit(rows).getModel() for each in backends)
    assert warm.is_shared and not cold.is_shared
    torch.testing.assert_close(warm.bert.state_dict(), cold.bert.state_dict(), rtol=0, atol=0)


def test_a_changed_variable_is_seen_by_imports(launch):
    backend = LocalBackend(keep_warm=5)
    assert [launch(backend, SETTING=each)[0]["setting"] for each in "aba"] == ["a", "b", "a"]


@pytest.mark.parametrize(("keep_warm", "setting"), [(0, ""), (5, "thread")])
def test_a_worker_starts_cold_on_request_or_if_an_import_starts_a_thread(launch, keep_warm, setting):
    (worker,) = launch(LocalBackend(keep_warm=keep_warm), SETTING=setting)
    assert worker["importer"] == worker["pid"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_fork_server_that_idled_or_was_killed_is_replaced(launch, is_killed):
    backend = LocalBackend(keep_warm=60 if is_killed else 0.5)
    first = launch(backend)[0]["importer"]
    if is_killed:
        os.kill(first, signal.SIGKILL)
    jobs.wait_for(lambda: is_gone(first))
    (worker,) = launch(backend)
    assert worker["importer"] not in (first, worker["pid"])


def test_workers_die_with_their_fork_server_and_that_is_an_error(launch, tmp_path):
    def kill_fork_server():
        import library

        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(library.IMPORTER, signal.SIGKILL)
        signal.pause()

    with pytest.raises(WorkerError, match="SIGKILL"):
        launch(LocalBackend(keep_warm=5), kill_fork_server)
    jobs.wait_for(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_fork_server_does_not_outlive_a_killed_driver(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    program = """
import os, sys
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.runtime.placement import usable_cores
from horovod_spark_ext.torch import TorchEstimator
from tests.launch.jobs import launch
importer = lambda: __import__("library").IMPORTER
print(*launch(LocalBackend(), importer, sys.argv[1], preload=("library",)), flush=True)
os.kill(os.getpid(), 9)
"""
    command = [sys.executable, "-c", program, tmp_path / "mail"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    driver = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert driver.returncode == -signal.SIGKILL, driver.stderr
    jobs.wait_for(lambda: is_gone(int(driver.stdout)))


@pytest.mark.parametrize("value", [-1, True, "60"])
def test_keep_warm_must_be_seconds(value):
    with pytest.raises(ValueError, match="keep_warm"):
        LocalBackend(keep_warm=value)
