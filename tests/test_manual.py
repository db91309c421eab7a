"""The manual's code, run as it is written but for its buckets and the sizes of its clusters."""

# ruff: noqa: F811, F401
import re
import shlex
from types import SimpleNamespace

import mlflow
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits

from horovod_spark_ext.cli.main import main
from horovod_spark_ext.common.backend import SparkBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import list_cached_datasets
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import TorchEstimator
from tests.conftest import ROOT
from tests.contract.frameworks import FRAMEWORKS, LR, MOMENTUM, Keras, Torch, numpy_sgd, write_rows
from tests.docs.conftest import IN_ORDER, assert_has_learnt, digits, names
from tests.launch.jobs import InDriver
from tests.manual import blocks, run_page, run_part, runs, script
from tests.s3_server import s3

BATCHES = []


@runs("backends")
def test_backends(names, regression):
    assert run_page("backends", names) == [[10, 11]]
    assert_has_learnt(names["estimator"].setBackend(names["InDriver"]()).fit(names["df"]), regression)


@runs("cache")
def test_cache(names, store, capsys):
    run_page("cache", names)
    assert names["train_rows"] + names["val_rows"] == 24 and names["model"].getEpochMetrics()
    assert f" {names['train_rows']} " in capsys.readouterr().out and not list_cached_datasets(store)


@runs("checkpoints")
def test_checkpoints(names, store):
    names["given"]["backend"] = InDriver()
    run_page("checkpoints", names)
    assert names["model"].getRunId() == "churn-12" and store.exists(store.get_checkpoint_path("churn-12"))


@pytest.mark.release
@runs("clusters")
def test_clusters(names, regression, tmp_path):
    here = [("s3://bucket", tmp_path), ("(8,", "(2,"), ("eth1", "lo"), ("min_num_proc=4", "min_num_proc=1")]
    run_page("clusters", names, here)
    assert_has_learnt(names["estimator"].fit(names["df"]), regression)


class Watching(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, values):
        return values.sum(dim=1).float()

    def training_step(self, batch, batch_idx):
        BATCHES.append(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@runs("columns")
def test_columns(names, spark, tmp_path):
    path = write_rows(tmp_path / "rows", text=["abc"], pixels=np.array([[51.0, 255.0]]), label=[1])
    names["given"] = {"model": Watching(), "label_cols": ["label"], "batch_size": 1, "backend": InDriver()}
    names["vocabulary"] = SimpleNamespace(encode=lambda text, length: np.full(length, len(text)))
    *_, tokenising, scaling, mixing = run_page("columns", names)
    model = tokenising.fit_on_parquet(train_path=path)
    assert BATCHES[0]["tokens"].tolist() == [[3] * 64]
    scored = model.transform(spark.createDataFrame([("ab",), ("abcde",)], ["text"]))
    assert [row.label__output for row in scored.collect()] == [2 * 64, 5 * 64]
    scaling.fit_on_parquet(train_path=path)
    np.testing.assert_allclose(BATCHES[-1]["pixels"], [[0.2, 1]])
    mixing.fit_on_parquet(train_path=path)
    np.testing.assert_allclose(BATCHES[-1]["pixels"], [[51, 255]], rtol=1e-6)
    assert BATCHES[-1]["label"].is_floating_point()


def test_command_line(names, store, capsys):
    names["estimator"].setRunId("churn-12").fit(names["df"])
    printed = []
    for line in blocks("docs/command-line.md", "sh")[0].splitlines():
        assert main(shlex.split(line.replace("/mnt/shared/training", store.prefix_path))[1:]) == 0
        printed.append(capsys.readouterr().out)
    assert "churn-12" in printed[0] and "finished" in printed[1] and "Nothing to delete" in printed[2]
    assert not store.exists(store.get_run_path("churn-12"))


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
@runs("custom-loading")
def test_custom_loading(framework, regression):
    loader, *modules = blocks("docs/custom-loading.md")
    [module] = [
        each
        for each in modules
        if each.startswith(f"# {framework.estimator_class().__module__.split('.')[1]}")
    ]
    expected = numpy_sgd(IN_ORDER, np.clip(regression.x, -1, 1), regression.y)
    for code in (loader, module):
        estimator = framework.estimator(shuffle=False)
        run_part("custom-loading", code, {"__name__": "manual", "estimator": estimator})
        model = estimator.fit_on_parquet(**regression.paths)
        np.testing.assert_allclose(framework.weights(model.getModel()), expected, atol=1e-6)


@pytest.mark.release
@runs("failures")
def test_failures(names, regression):
    run_page("failures", names, [("num_proc=16", "num_proc=2"), ("num_proc=8", "num_proc=1")])
    assert_has_learnt(names["estimator"].fit(names["df"]), regression)


@pytest.mark.release
@runs("gpus")
def test_gpus(names, regression):
    run_page("gpus", names, [("num_proc=8", "num_proc=2")])
    assert_has_learnt(names["model"], regression)
    assert names["scored"].where("y__output is not null").count() == 24


@pytest.mark.release
@runs("keras")
def test_keras(names, digits, regression):
    history, scored = run_page("keras", names := names | {"train": digits, "test": digits})
    assert history["loss"][-1] < history["loss"][0] and "val_accuracy" in history
    assert len(scored.first().digit__output) == 10
    model = Keras().estimator(shuffle=False, data_module=names["Doubled"]).fit_on_parquet(**regression.paths)
    expected = numpy_sgd(IN_ORDER, 2 * regression.x, regression.y)
    np.testing.assert_allclose(Keras().weights(model.getModel()), expected, atol=1e-5)


@runs("lightning")
@pytest.mark.release
def test_lightning(digits):
    module = script("examples/digits.py")["Digits"]()
    names = {"module": module}
    run_page("lightning", names)
    model = names["estimator"].fit(digits, {"backend": InDriver(), "random_seed": 0})
    assert model.getEpochMetrics()[-1]["val_accuracy"] > 0.8


@runs("loaders")
def test_loaders(regression):
    run_page("loaders", names := {"url": regression.paths["train_path"]})
    assert isinstance(names["batch"]["x"], torch.Tensor) and names["batch"]["x"].shape == (32, 3)


@pytest.mark.parametrize("framework", [Torch(), Keras()], ids=lambda framework: framework.name)
@runs("migration")
def test_migration(framework, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (old, _), (network, _) = framework.dense(3, 2), framework.dense(3, 2)
    names = {"old_model": SimpleNamespace(getModel=lambda: old), "network": network}
    for line in "".join(blocks("docs/migration.md")).splitlines():
        # tests/moving_in runs the block that opens saved models.
        if '"weights.' in line and line.endswith("# Keras") == (framework.name == "keras"):
            run_part("migration", line, names | {"numpy": np, "torch": torch})
    np.testing.assert_array_equal(framework.weights(network), framework.weights(old))


@runs("models")
def test_models(names, regression, tmp_path):
    network, function = Torch().dense(3, 1)
    names |= {"network": network, "train": names["df"], "test": names["df"]}
    run_page("models", names, [("history.png", tmp_path / "history.png")])
    rows = names["scored"].collect()
    expected = function(np.array([row.x for row in rows])).ravel()
    np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-5)
    np.testing.assert_allclose(names["answers"]["prediction"], function(np.array([0.5, 1, 2])), atol=1e-5)
    weights = Torch().weights(names["model"].getModel())
    errors = regression.x @ weights[:-1] + weights[-1] - regression.y
    assert names["scores"] == {"loss": pytest.approx(np.mean(errors**2), rel=1e-5)}
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
@runs("progress")
def test_progress(names, tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    try:
        experiment = mlflow.create_experiment("manual", artifact_location=(tmp_path / "files").as_uri())
        run_page("progress", names, [("start_run()", f"start_run(experiment_id={experiment!r})")])
        metrics = mlflow.get_run(names["logged"].run_id).data.metrics
    finally:
        mlflow.set_tracking_uri(None)
    assert metrics["loss"] == names["model"].getEpochMetrics()[-1]["loss"]
    assert names["scored"].collect() == names["model"].transform(names["df"]).collect()


@runs("pytorch")
def test_pytorch(names, regression):
    [entry] = run_page("pytorch", names := names | {"torch": torch})
    assert [each.param_groups[0]["lr"] for each in names["fitted"].getOptimizer()] == [0, 0]
    params = {"train_minibatch_fn": names["step"], "metrics": [torch.nn.L1Loss()]}
    model = Torch().estimator(shuffle=False).fit_on_parquet(params, **regression.paths)
    [real] = model.getHistory()
    assert real.keys() == entry.keys() and real["train"].keys() == entry["train"].keys()
    assert real["train"]["all_metrics"][0].keys() == entry["train"]["all_metrics"][0].keys()
    # Clipped gradients have a norm of 1 at most, and momentum doubles that.
    assert 0 < np.linalg.norm(Torch().weights(model.getModel())) <= 6 * LR * 2


@runs("reading")
def test_reading(tmp_path, capsys):
    path = write_rows(tmp_path, features=np.ones((1138, 5)), label=[2.0] * 1138)
    run_page("reading", {}, [("events", path)])
    assert capsys.readouterr().out == "(256, 5) 2.0\n" * 2


@runs("stores")
def test_stores(s3, tmp_path):
    options = repr(s3.storage_options)
    here = [
        ("/mnt/shared", tmp_path),
        ("//bucket/", f"{s3.url.removeprefix('s3:')}/"),
        ('{"profile": "ml"}', options),
        ('{"key": ..., "secret": ..., "endpoint_url": "https://..."}', options),
    ]
    names = {}
    for store in (*run_page("stores", names, here), names["store"]):
        store.write_text(f"{store.prefix_path}/note", "kept")
        assert store.read(f"{store.prefix_path}/note") == b"kept"


@runs("train-fn")
def test_train_fn(names):
    run_page("train-fn", names, [("epochs=20,", "epochs=20, random_seed=0,")])
    epochs = names["model"].getEpochMetrics()
    assert len(epochs) == 20 and epochs[-1]["val_loss"] < epochs[0]["val_loss"] / 3


@runs("training")
def test_training(names, regression):
    paths = regression.paths
    run_page("training", names, [(f"s3://bucket/{each}", paths[f"{each}_path"]) for each in ("train", "val")])
    expected = numpy_sgd(IN_ORDER, regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(names["model"].getModel()), expected, atol=1e-6)
    losses = [each["val_loss"] for each in names["best"].getEpochMetrics()]
    assert names["best"].getBestEpoch() == np.argmin(losses) and len(names["grid"]) == 3


def test_troubleshooting_quotes_real_messages():
    source = "".join(
        path.read_text(encoding="utf-8")
        for package in ("horovod_spark_ext", "data_loaders")
        for path in (ROOT / package).rglob("*.py")
    )
    joined = re.sub(r'"\n +f?"', "", source)
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8").partition("## Other")[0]
    quotes = re.findall(r"^\| `(.+?)`", page, re.MULTILINE)
    assert quotes and [each for each in quotes if each not in joined] == []


def test_the_readme_example_learns_its_function(spark):
    names = {"__name__": "readme"}
    [example] = blocks("README.md")
    assert len(example.splitlines()) <= 20
    exec(example, names)
    errors = [row.y - row.y__output for row in names["model"].transform(names["df"]).collect()]
    assert np.abs(errors).mean() < 0.1
