"""A trained table's way from the workers to scoring, saves, exports and further fits."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from pyspark.ml import PipelineModel
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.lightning import LightningEstimator, LightningModel
from horovod_spark_ext.torch import ShardedEmbedding, TorchEstimator, TorchModel
from horovod_spark_ext.torch.saving import tables
from tests.contract.frameworks import write_rows
from tests.embeddings.numbered import estimator
from tests.launch.jobs import InDriver
from tests.s3_server import s3  # noqa: F401

ROWS, WIDTH = 13, 4
# One step on 24 rows, in which each of these ids comes twice with the label id + 1.
IDS = np.repeat(np.delete(np.arange(ROWS), 5), 2)
# The mean's gradient gives each value of a row 2 * 2 * error / 24 / WIDTH, so this rate halves the error.
RATE = 12.0
TABLE = pd.DataFrame({"id": np.arange(ROWS)[::-1]})


def after(steps):
    """Each row's value."""
    return np.arange(ROWS) + (1 - 0.5**steps) * (np.arange(ROWS) != 5)


def on(workers):
    backend = InDriver() if workers == 1 else LocalBackend(workers)
    return {"backend": backend, "batch_size": 24 // workers, "scale_lr": False}


def assert_predicts(model, expected):
    np.testing.assert_allclose(model.predict(TABLE).y__output, expected[::-1], atol=1e-5)


def assert_exports(frame, expected):
    rows = frame.sort("row").collect()
    assert [each.row for each in rows] == list(range(len(expected)))
    np.testing.assert_allclose([each.vector for each in rows], np.tile(expected, (WIDTH, 1)).T, atol=1e-5)


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "rows", id=IDS, y=IDS + 1.0)


@pytest.mark.parametrize(
    ("loop", "workers"),
    [
        ("built-in", 1),
        *(
            pytest.param(*each, marks=pytest.mark.release)
            for each in (("built-in", 8), ("train_fn", 3), ("lightning", 1), ("lightning", 3))
        ),
    ],
)
def test_the_workers_rows_reach_predict_a_save_a_pickle_and_the_module(loop, workers, path, store, tmp_path):
    model = estimator(loop, ROWS, WIDTH, RATE, store=store, **on(workers)).fit_on_parquet(train_path=path)
    assert_predicts(model, after(1))
    with pytest.raises(IndexError, match="got the id 13"):
        model.predict(pd.DataFrame({"id": [ROWS]}))
    model.save(tmp_path / "model")
    model.write().overwrite().save(tmp_path / "model")
    assert_predicts(type(model).load(tmp_path / "model"), after(1))
    assert_predicts(pickle.loads(pickle.dumps(model)), after(1))

    network = model.getModel()
    assert network.tied.weight is network.table.weight
    np.testing.assert_allclose(network.table.weight.detach()[:, 0], after(1), atol=1e-5)
    with torch.no_grad():
        network.table.weight.neg_()
    assert_predicts(model, -after(1))
    model.save(tmp_path / "changed")
    assert_predicts(type(model).load(tmp_path / "changed"), -after(1))


@pytest.mark.parametrize(
    ("loop", "workers"),
    [
        ("built-in", 1),
        *(pytest.param(each, 3, marks=pytest.mark.release) for each in ("built-in", "lightning")),
    ],
)
def test_a_further_fit_starts_from_the_trained_rows(loop, workers, path):
    network = estimator(loop, ROWS, WIDTH, RATE, **on(1)).fit_on_parquet(train_path=path).getModel()
    given = {"model": network, "feature_cols": ["id"], "label_cols": ["y"], "verbose": 0, **on(workers)}
    if loop == "lightning":
        further = LightningEstimator(**given)
    else:
        further = TorchEstimator(
            optimizer=torch.optim.SGD(network.parameters(), RATE), loss=nn.MSELoss(), **given
        )
    assert_predicts(further.fit_on_parquet(train_path=path), after(2))
    np.testing.assert_allclose(network.table.weight.detach()[:, 0], after(1), atol=1e-5)


@pytest.mark.release
@pytest.mark.spark_version
@pytest.mark.parametrize("loop", ["built-in", "lightning"])
def test_a_table_in_a_bucket_is_scored_evaluated_exported_and_saved(loop, spark, s3, path, tmp_path):  # noqa: F811
    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    model = estimator(loop, ROWS, WIDTH, RATE, store=store, **on(2)).fit_on_parquet(train_path=path)
    df = spark.range(ROWS).selectExpr("id", "float(id) as y")
    PipelineModel([model]).save(str(tmp_path / "pipeline"))
    loaded = PipelineModel.load(str(tmp_path / "pipeline")).stages[0]
    for each in (model, loaded):
        scores = [row.y__output for row in each.transform(df).collect()]
        np.testing.assert_allclose(scores, after(1), atol=1e-5)
        assert_exports(each.export_table("tied"), after(1))
        scores = each.evaluate(df, backend=LocalBackend(2), store=Store.create(str(tmp_path / "store")))
        assert scores["loss"] == pytest.approx(0.25 * 12 / 13, rel=1e-4)


@pytest.mark.release
def test_a_save_in_a_bucket_predicts_with_no_java(s3, path, monkeypatch):  # noqa: F811
    model, url = (
        estimator("built-in", ROWS, WIDTH, RATE, **on(1)).fit_on_parquet(train_path=path),
        s3.folder(),
    )
    program = (
        "import pickle, sys, pandas; model = pickle.load(sys.stdin.buffer); model.save(sys.argv[1]); "
        "print(type(model).load(sys.argv[1]).predict(pandas.DataFrame({'id': [12]})).y__output[0])"
    )
    monkeypatch.setenv("FSSPEC_S3", json.dumps(s3.storage_options))
    monkeypatch.setenv("JAVA_HOME", "/nonexistent")
    printed = subprocess.check_output([sys.executable, "-c", program, url], input=pickle.dumps(model))
    assert float(printed) == pytest.approx(12.5)


class Lookup(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.items = kind.from_pretrained(torch.arange(4.0)[:, None].repeat(1, WIDTH))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, categorical):
        return self.items(categorical[:, 0]).mean(dim=1) + 0 * self.bias


@pytest.mark.release
@pytest.mark.spark_version
@pytest.mark.parametrize(
    ("kind", "values"),
    [(ShardedEmbedding, ["b", "é"]), (nn.Embedding, [datetime.date(2020, 1, day) for day in (1, 2)])],
)
def test_an_export_names_the_value_that_the_network_looks_up_in_each_row(spark, tmp_path, kind, values):
    path = write_rows(tmp_path / "rows", **{"item.id": values[::-1] * 2, "y": [0.0] * 4})
    model = TorchEstimator(
        model_fn=lambda: Lookup(kind),
        task="regression",
        categorical_cols=["item.id"],
        label_cols=["y"],
        backend=InDriver(),
    ).fit_on_parquet(train_path=path)
    assert model.predict(pd.DataFrame({"item.id": values})).prediction.tolist() == [1, 2]
    frame = model.export_table("items", vocabulary="item.id")
    assert_exports(frame, np.arange(4))
    assert [row["item.id"] for row in frame.sort("row").collect()] == [None, *values, None]
    with pytest.raises(ValueError, match=r"Its embeddings are \['items'\]"):
        model.export_table("users")
    with pytest.raises(ValueError, match="must be one of the fit's categorical_cols"):
        model.export_table("items", vocabulary="y")


class Retrieval(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = ShardedEmbedding.from_pretrained(torch.tensor([[1.0, 0], [0, 1], [2, 3]]))

    def forward(self, id):
        return self.items(id) @ self.items.weight.T


def test_a_network_that_reads_the_weight_itself_scores_with_all_of_it():
    model = TorchModel(model=Retrieval(), feature_columns=["id"], label_columns=["y"])
    scored = model.predict(pd.DataFrame({"id": [2, 0]}))
    np.testing.assert_array_equal(np.stack(scored.y__output), [[2, 3, 13], [1, 0, 2]])


class LateRetrieval(pl.LightningModule):
    def setup(self, stage):
        self.network = Retrieval()
        if stage != "fit":
            self.network.items.weight.zero_()

    def forward(self, id):
        return self.network(id)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch["id"]).mean())


@pytest.mark.release
def test_evaluate_has_the_trained_rows_where_setup_builds_the_table_and_forward_reads_it(spark):
    df, columns = (
        spark.range(3).selectExpr("id", "0.0 as y"),
        {"feature_columns": ["id"], "label_columns": ["y"]},
    )
    (module := LateRetrieval()).setup("fit")
    scores = LightningModel(model=module, **columns).evaluate(df, backend=InDriver())
    assert scores["loss"] == pytest.approx(25 / 9)


@pytest.mark.release
def test_evaluate_reads_only_the_rows_that_it_needs(spark, path, monkeypatch):
    monkeypatch.setattr(tables, "_load", None)
    for loop in ("built-in", "lightning"):
        model = estimator(loop, ROWS, WIDTH, RATE, **on(1)).fit_on_parquet(train_path=path)
        assert model.evaluate(spark.read.parquet(path))["loss"] == pytest.approx(0.25)


@pytest.mark.release
@pytest.mark.parametrize("loop", ["built-in", "lightning"])
def test_a_table_beside_fully_sharded_layers_is_scored_and_evaluated(loop, spark, path):
    model = estimator(loop, ROWS, WIDTH, RATE, sharding="full", **on(2)).fit_on_parquet(train_path=path)
    assert_predicts(model, after(1))
    assert model.evaluate(spark.read.parquet(path))["loss"] == pytest.approx(0.25)


def test_a_table_of_several_files_in_a_type_that_numpy_lacks_is_scored():
    rows = torch.arange(300_000) % 251
    table = ShardedEmbedding.from_pretrained(rows.bfloat16()[:, None].repeat(1, 128))
    ids = np.array([299_999, 0, 131_072, 131_071, 262_144, 0])
    model = TorchModel(model=table, feature_columns=["id"], label_columns=["y"])
    np.testing.assert_array_equal(
        np.stack(model.predict(pd.DataFrame({"id": ids})).y__output)[:, -1], ids % 251
    )
