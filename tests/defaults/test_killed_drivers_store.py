"""The temporary store of a driver that could not clean up goes with the next fit."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.stores import scratch
from tests.contract.frameworks import Torch

# These stop in the middle of their work, say so, and wait for a line.
WITH_A_RUN = """
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.spark_ml.defaults import store_for
from horovod_spark_ext.stores.leases import run_lock
from horovod_spark_ext.tracking import TensorBoardTracker

store = store_for(None, None, None, must_last=False)
with run_lock(store, "run"):
    run = Run.begin(store, "run", "torch", ".ckpt", 0).next_attempt()
    run.write_checkpoint(b"", ends_epoch=True)
    (tracker := TensorBoardTracker(run)).begin()
    print("waiting", flush=True)
    input()
"""
IN_A_FIT = """
import time
from pyspark.sql import SparkSession
from tests.contract.frameworks import Torch
from tests.contract.loaders import PlainLoader

class Waiting(PlainLoader):
    given = 0

    def _process_batch(self, batch):
        self.given += 1
        if self.given == 3:
            print("waiting", flush=True)
            time.sleep(600)
        return batch

spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
frame = spark.createDataFrame([([1.0, 2.0, 3.0], 1.0)] * 4, "x array<float>, y float")
Torch().estimator(num_proc=1, epochs=5, verbose=1, grace_period=1, data_loader_class=Waiting).fit(frame)
"""


@pytest.mark.parametrize(
    "program",
    [pytest.param(WITH_A_RUN, id="run"), pytest.param(IN_A_FIT, id="fit", marks=pytest.mark.release)],
)
def test_the_next_fit_removes_a_terminated_drivers_store_and_spares_a_live_ones(
    program, regression, tmp_path, monkeypatch
):
    def fit_and_list():
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(tmp_path))
            Torch().estimator(run_id=tmp_path.name).fit_on_parquet(**regression.paths)
        return {path for path in tmp_path.glob("horovod-spark-ext-*/**/*") if path.is_file()}

    mine = tmp_path / "horovod-spark-ext-mine/runs/run/run.json"
    mine.parent.mkdir(parents=True)
    mine.write_text("{}")
    command, env = [sys.executable, "-c", program], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as driver:
        try:
            assert any("waiting" in line for line in driver.stdout)
            [record] = set(tmp_path.glob("horovod-spark-ext-*/runs/*/run.json")) - {mine}
            logs = set(tmp_path.glob("horovod-spark-ext-*/logs/*/*"))
            assert logs
            assert {record, *logs} <= fit_and_list()
        finally:
            driver.terminate()
            driver.wait()
    assert driver.returncode == -signal.SIGTERM
    assert record.exists()
    assert fit_and_list() == {mine}
    assert not record.parents[2].exists()


def test_a_killed_drivers_store_stays_if_it_is_another_hosts_a_copy_or_named_by_a_fit(
    regression, tmp_path, monkeypatch
):
    def fit_and_list(**params):
        Torch().estimator(run_id=tmp_path.name, **params).fit_on_parquet(**regression.paths)
        return {path for path in tmp_path.glob("horovod-spark-ext-*/**/*") if path.is_file()}

    killed = WITH_A_RUN.replace("input()", "import os; os.kill(os.getpid(), 15)")
    subprocess.run([sys.executable, "-c", killed], env=os.environ | {"TMPDIR": str(tmp_path)})
    [record] = tmp_path.glob("horovod-spark-ext-*/runs/*/run.json")
    [log] = tmp_path.glob("horovod-spark-ext-*/logs/*/*")
    folder = record.parents[2]
    backup = shutil.copytree(folder, folder.with_suffix(".saved")) / record.relative_to(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    (tmp_path / "boot_id").write_text("that of another host")
    with monkeypatch.context() as patch:
        patch.setattr(scratch, "_BOOT_ID", tmp_path / "boot_id")
        assert {record, log, backup} <= fit_and_list()
    fit_and_list(store=Store.create(folder))
    left = fit_and_list()
    assert {record, backup, folder / "runs" / tmp_path.name / "checkpoint"} <= left and log not in left


def test_a_forked_child_that_exits_leaves_its_parents_store(tmp_path):
    forking = WITH_A_RUN.partition("    (tracker")[0] + (
        "import os, sys\nos.wait() if os.fork() else sys.exit()\nassert store.exists(run.path('run.json'))"
    )
    subprocess.run([sys.executable, "-c", forking], env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)
    assert not list(tmp_path.glob("horovod-spark-ext-*"))
