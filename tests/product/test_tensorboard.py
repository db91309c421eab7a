"""A run's logs, read by TensorBoard itself."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from horovod_spark_ext.common.backend import WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.stores import access
from tests.contract.frameworks import Lightning, Torch
from tests.contract.loaders import PlainLoader
from tests.recovery.loaders import preempted_after


class Looks(PlainLoader):
    look = None

    def _iterate(self):
        if self.name == "validation":
            self.look()
        return super()._iterate()


def logs_of(store, run_id="run"):
    return Path(store.get_localized_path(store.get_logs_path(run_id)))


def curve(folder, tag):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def history(model, name):
    return [(each["epoch"], pytest.approx(each[name])) for each in model.getEpochMetrics()]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A store, and a function that asks a running TensorBoard for a curve's values."""
    store = Store.create(str(tmp_path_factory.mktemp("store")))
    runs = Path(store.get_localized_path(store.get_runs_path()))
    runs.mkdir()
    options = ["--logdir", runs, "--host", "127.0.0.1", "--port", "0", "--reload_interval", "1"]
    command = [sys.executable, "-m", "tensorboard.main", *options, "--load_fast", "false"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            address = next(filter(None, found))[0]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def values(run, tag):
                query = urllib.parse.urlencode({"run": run, "tag": tag})
                try:
                    with direct.open(f"{address}/data/plugin/scalars/scalars?{query}") as answer:
                        return [value for _, _, value in json.load(answer)]
                except urllib.error.HTTPError:
                    return []

            yield store, values
        finally:
            process.kill()


@pytest.mark.release
def test_a_running_tensorboard_shows_each_epoch_before_the_next_is_validated(
    framework, server, regression, monkeypatch
):
    store, values = server
    curves = [(f"{framework.name}/logs/epochs", "epochs/val_loss")]
    curves += [("lightning/logs/epoch_0", "val_loss")] * (framework.name == "lightning")

    def shown(count):
        deadline = time.monotonic() + 30
        while any(len(values(*each)) < count for each in curves) and time.monotonic() < deadline:
            time.sleep(0.1)
        return [values(*each) for each in curves]

    seen = []

    monkeypatch.setattr(Looks, "look", lambda _: seen.append([len(each) for each in shown(len(seen))]))
    estimator = framework.estimator(store=store, run_id=framework.name, epochs=3, data_loader_class=Looks)
    if framework.name == "lightning":
        estimator.setLogger(None)
    model = estimator.fit_on_parquet(**regression.paths)
    assert seen == [[count] * len(curves) for count in range(3)]
    assert shown(3) == [[value for _, value in history(model, "val_loss")]] * len(curves)


def test_an_interrupted_and_a_continued_fit_make_one_curve(regression, store):
    estimator = Torch().estimator(store=store, run_id="run", epochs=3)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(15)}, **regression.paths)
    assert [step for step, _ in curve(logs_of(store) / "epochs", "epochs/loss")] == [0, 1]
    models = [estimator.fit_on_parquet(**regression.paths) for _ in range(2)]
    expected = history(models[0], "loss") + history(models[1], "loss")
    assert len(expected) == 6 and curve(logs_of(store) / "epochs", "epochs/loss") == expected


def test_logs_reach_an_object_store(regression, s3, tmp_path):
    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    model = Torch().estimator(store=store, run_id="run", epochs=3).fit_on_parquet(**regression.paths)
    store.fs.get(store.get_localized_path(store.get_logs_path("run")), str(tmp_path / "logs"), recursive=True)
    assert curve(tmp_path / "logs" / "epochs", "epochs/val_loss") == history(model, "val_loss")


def test_lightning_without_a_logger_writes_no_logs(regression, store):
    Lightning().estimator(store=store, run_id="run", logger=False).fit_on_parquet(**regression.paths)
    assert not logs_of(store).exists()


def test_logs_that_cannot_be_written_cost_one_warning_and_not_the_model(regression, store, caplog):
    access.write_bytes(store, store.get_logs_path("run"), b"a file is in the way")
    model = Torch().estimator(store=store, run_id="run", epochs=3).fit_on_parquet(**regression.paths)
    assert len(model.getEpochMetrics()) == 3
    assert caplog.text.count("Could not write to the TensorBoard logs") == 1


KERAS_FIT = """
import json, sys
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.keras import KerasEstimator
import keras

store, rows = sys.argv[1:]
network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model = KerasEstimator(
    model=network, optimizer="sgd", loss="mse", feature_cols=["x"], label_cols=["y"], epochs=2, verbose=0,
    store=Store.create(store), run_id="run", backend=LocalBackend(1, keep_warm=0),
).fit_on_parquet(train_path=rows)
print(json.dumps(["torch" in sys.modules, model.getHistory()["loss"]]))
"""


@pytest.mark.release
def test_a_keras_fit_writes_its_logs_without_importing_torch(tmp_path):
    pq.write_table(pa.table({"x": [0.0, 1.0] * 32, "y": [1.0, 3.0] * 32}), rows := tmp_path / "rows.parquet")
    command = [sys.executable, "-c", KERAS_FIT, tmp_path / "store", rows]
    printed = subprocess.check_output(command, env={**os.environ, "KERAS_BACKEND": "tensorflow"})
    has_torch, losses = json.loads(printed.splitlines()[-1])
    assert not has_torch
    logs = logs_of(Store.create(str(tmp_path / "store")))
    assert [value for _, value in curve(logs / "epochs", "epochs/loss")] == pytest.approx(losses)
    assert len(losses) == 2


TORCH_FIT = """
import sys, torch
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.torch import TorchEstimator

store, rows = sys.argv[1:]
network = torch.nn.Linear(3, 1)
TorchEstimator(
    model=network, optimizer=torch.optim.SGD(network.parameters()), loss=torch.nn.MSELoss(), verbose=0,
    feature_cols=["x"], label_cols=["y"], store=Store.create(store), run_id="run",
    backend=LocalBackend(1, keep_warm=0),
).fit_on_parquet(train_path=rows)
print("tensorflow" in sys.modules)
"""


@pytest.mark.release
def test_a_pytorch_fit_writes_its_logs_without_importing_tensorflow(regression, store):
    command = [sys.executable, "-c", TORCH_FIT, store.prefix_path, regression.paths["train_path"]]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "False"
    assert [step for step, _ in curve(logs_of(store) / "epochs", "epochs/loss")] == [0]
