"""The code of the Concepts and the contributor's pages, as written but for its buckets and cluster sizes."""

import importlib
import re
from types import SimpleNamespace

import mlflow
import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from data_loaders import open_dataset
from horovod_spark_ext.common.util import list_cached_datasets
from tests.conftest import ROOT
from tests.contract.frameworks import Torch, numpy_sgd, write_rows
from tests.docs.conftest import IN_ORDER, assert_has_learnt
from tests.launch.jobs import InDriver
from tests.manual import run_page, run_shell, runs
from tests.s3_server import s3  # noqa: F401

PACKAGES = [ROOT / "horovod_spark_ext", ROOT / "data_loaders"]
BATCHES = []


@runs("concepts/fit")
def test_fit(names, regression):
    paths = regression.paths
    here = [(f"s3://bucket/{each}", paths[f"{each}_path"]) for each in ("train", "val")]
    run_page("concepts/fit", names, here)
    expected = numpy_sgd(IN_ORDER, regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(names["model"].getModel()), expected, atol=1e-6)
    losses = [each["val_loss"] for each in names["best"].getEpochMetrics()]
    assert names["best"].getBestEpoch() == np.argmin(losses) and len(names["grid"]) == 3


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


@runs("concepts/columns", only=[0, 1, 2])
def test_columns(names, spark, tmp_path):
    """tests/nested/test_fits.py fits Spark's image column with the page's third block."""
    path = write_rows(tmp_path / "rows", text=["abc"], pixels=np.array([[51.0, 255.0]]), label=[1])
    names["given"] = {"model": Watching(), "label_cols": ["label"], "batch_size": 1, "backend": InDriver()}
    names["vocabulary"] = SimpleNamespace(encode=lambda text, length: np.full(length, len(text)))
    tokenising, scaling, mixing = run_page("concepts/columns", names, only=[0, 1, 2])
    model = tokenising.fit_on_parquet(train_path=path)
    assert BATCHES[0]["tokens"].tolist() == [[3] * 64]
    scored = model.transform(spark.createDataFrame([("ab",), ("abcde",)], ["text"]))
    assert [row.label__output for row in scored.collect()] == [2 * 64, 5 * 64]
    scaling.fit_on_parquet(train_path=path)
    np.testing.assert_allclose(BATCHES[-1]["pixels"], [[0.2, 1]])
    mixing.fit_on_parquet(train_path=path)
    np.testing.assert_allclose(BATCHES[-1]["pixels"], [[51, 255]], rtol=1e-6)
    assert BATCHES[-1]["label"].is_floating_point()


@runs("concepts/columns", only=[3])
def test_looking_at_batches(tmp_path, capsys):
    path = write_rows(tmp_path, features=np.ones((1138, 5)), label=[2.0] * 1138)
    run_page("concepts/columns", {}, [("events", path)], only=[3])
    assert capsys.readouterr().out == "(256, 5) 2.0\n" * 2


@runs("concepts/cache")
def test_cache(names, store, capsys):
    run_page("concepts/cache", names)
    assert names["train_rows"] + names["val_rows"] == 24 and names["model"].getEpochMetrics()
    assert f" {names['train_rows']} " in capsys.readouterr().out and not list_cached_datasets(store)


@runs("concepts/stores")
def test_stores(s3, tmp_path):  # noqa: F811
    options = repr(s3.storage_options)
    here = [
        ("/mnt/shared", tmp_path),
        ("//bucket/", f"{s3.url.removeprefix('s3:')}/"),
        ('{"profile": "ml"}', options),
        ('{"key": ..., "secret": ..., "endpoint_url": "https://..."}', options),
    ]
    names = {}
    for store in (*run_page("concepts/stores", names, here), names["store"]):
        store.write_text(f"{store.prefix_path}/note", "kept")
        assert store.read(f"{store.prefix_path}/note") == b"kept"


@runs("concepts/failures", only=[0])
def test_a_named_run(names, store):
    names["given"]["backend"] = InDriver()
    run_page("concepts/failures", names, only=[0])
    assert names["model"].getRunId() == "churn-12" and store.exists(store.get_checkpoint_path("churn-12"))


@pytest.mark.release
@runs("concepts/failures", only=[1])
def test_fewer_workers(names, regression):
    here = [("num_proc=16", "num_proc=2"), ("num_proc=8", "num_proc=1"), ("size=512", "size=8")]
    run_page("concepts/failures", names, here, only=[1])
    assert_has_learnt(names["elastic"].fit(names["df"]), regression)


@pytest.mark.release
@runs("concepts/clusters", only=[0])
def test_a_backend_with_options(names, regression, tmp_path):
    here = [("s3://bucket", tmp_path), ("(8,", "(2,"), ("eth1", "lo")]
    run_page("concepts/clusters", names, here, only=[0])
    assert_has_learnt(names["estimator"].fit(names["df"]), regression)


@runs("concepts/clusters", only=[1])
def test_a_backend_runs_a_function(names):
    assert run_page("concepts/clusters", names, only=[1]) == [[10, 11]]


@pytest.mark.release
@runs("concepts/progress")
def test_mlflow(names, tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    try:
        experiment = mlflow.create_experiment("manual", artifact_location=(tmp_path / "files").as_uri())
        run_page("concepts/progress", names, [("start_run()", f"start_run(experiment_id={experiment!r})")])
        metrics = mlflow.get_run(names["logged"].run_id).data.metrics
    finally:
        mlflow.set_tracking_uri(None)
    assert metrics["loss"] == names["model"].getEpochMetrics()[-1]["loss"]
    assert names["scored"].collect() == names["model"].transform(names["df"]).collect()


@pytest.mark.release
@runs("concepts/progress", language="sh")
def test_tensorboard_finds_the_curves(store, regression):
    Torch().estimator(store=store).fit_on_parquet(**regression.paths)
    # With --inspect it lists what it would serve, and ends.
    printed = run_shell(
        "concepts/progress", [("/mnt/shared/training/runs", f"{store.get_runs_path()} --inspect")]
    )
    assert "epochs/val_loss" in printed


@runs("concepts/troubleshooting")
def test_training_in_the_driver(names, regression):
    run_page("concepts/troubleshooting", names)
    assert_has_learnt(names["model"], regression)


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text(encoding="utf-8") for each in PACKAGES for path in each.rglob("*.py"))
    joined = re.sub(r'"\n +f?"', "", source)
    page = (ROOT / "docs/concepts/troubleshooting.md").read_text(encoding="utf-8").partition("## Other")[0]
    quotes = re.findall(r"^\| `(.+?)`", page, re.MULTILINE)
    assert quotes and [each for each in quotes if each not in joined] == []


@runs("contributing/row-order")
def test_a_step_has_the_same_rows_on_seven_ranks_as_on_one(tmp_path):
    names = {"train": open_dataset(write_rows(tmp_path, label=np.arange(500)))}
    run_page("contributing/row-order", names)
    assert len(set(names["first_step"](7))) == 60


def test_the_contributors_pages_name_real_files_and_make_targets():
    pages = [ROOT / "docs/contributing.md", *(ROOT / "docs/contributing").glob("*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py|\w+\.txt)?|tests/[\w/]+)`", text)
    roots = [ROOT, *PACKAGES]
    assert paths and [path for path in paths if not any((root / path).exists() for root in roots)] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)[` ]", text)) - set(targets) == set()


def test_the_stored_formats_page_has_the_current_versions():
    page = (ROOT / "docs/contributing/formats.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\|.+?\| (`.+?`) \| (\d+) \|", page, re.MULTILINE)
    assert rows
    for files, version in rows:
        for path in re.findall(r"`(.+?)\.py`", files):
            module = importlib.import_module(f"horovod_spark_ext.{path.replace('/', '.')}")
            assert int(version) == module.FORMAT_VERSION, path
