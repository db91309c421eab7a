"""The pieces of a step, and the steps of an update, add up to one large batch."""

import copy
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import LR, Lightning, Torch, numpy_sgd, regression_rows, write_rows
from tests.global_batch import parts
from tests.launch.jobs import InDriver
from tests.lightning_api.modules import Regression
from tests.sequences import networks
from tests.sequences.test_fits import MSE, START, after_a_step, errors_of

release = pytest.mark.release
WORKERS = [1, pytest.param(3, marks=[release, pytest.mark.engine])]


def backend_of(workers):
    return InDriver() if workers == 1 else LocalBackend(workers)


@pytest.mark.release_except("torch")
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", ["torch", "lightning", "keras"])
@pytest.mark.parametrize("way", ["pieces", "steps", "both"])
def test_padded_labels_give_the_update_of_one_batch(tmp_path, kind, workers, way):
    sizes = {
        "pieces": {"global_batch_size": 12, "batch_size": 3},
        "steps": {"batch_size": 3 // workers, "backward_passes_per_step": 4, "scale_lr": False},
        "both": {"global_batch_size": 4, "batch_size": 1, "backward_passes_per_step": 3},
    }
    pq.write_table(networks.TABLE, path := tmp_path / "rows.parquet")
    given = {"model": networks.scores(kind), "loss": MSE[kind], "backend": backend_of(workers), **sizes[way]}
    model = networks.estimator(kind, **given).fit_on_parquet(train_path=path)
    np.testing.assert_allclose(networks.weights_of(model), after_a_step(), 0, 1e-6)
    assert parts.training_loss(model) == pytest.approx(np.mean(errors_of(START) ** 2), rel=1e-5)


class Heads(nn.Module):
    """It refuses more rows than batch_size allows, and its table is sparse."""

    def __init__(self):
        super().__init__()
        self.table, self.first, self.second = (
            nn.Embedding(40, 3, sparse=True),
            nn.Linear(3, 3),
            nn.Linear(3, 3),
        )

    def forward(self, item):
        assert len(item) <= 2 or not self.training
        rows = self.table(item)
        return self.first(rows), self.second(rows), rows.sum(1)


@pytest.mark.release_except("torch")
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", ["torch", "lightning"])
def test_each_loss_is_divided_by_its_own_count_over_the_update(tmp_path, kind, workers):
    rng = np.random.default_rng(0)
    columns = {
        "item": rng.integers(40, size=28),
        "a": rng.integers(3, size=28),
        "b": rng.choice([-100, 1, 2], 28),
    }
    columns["c"] = rng.normal(size=28).astype(np.float32)
    losses = [
        nn.CrossEntropyLoss(torch.tensor([0.1, 1, 5])),
        nn.CrossEntropyLoss(),
        nn.MSELoss(reduction="sum"),
    ]
    network = Heads()
    estimator = networks.estimator(
        kind,
        model=network,
        loss=losses,
        loss_weights=[1, 1, 0.1],
        feature_cols=["item"],
        label_cols=["a", "b", "c"],
        pad_to=None,
        shuffle=False,
        global_batch_size=7,
        batch_size=2,
        backward_passes_per_step=2,
        backend=backend_of(workers),
    )
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path, **columns))
    optimizer = torch.optim.SGD(network.eval().parameters(), networks.LR)
    for rows in (slice(14), slice(14, 28)):
        item, *labels = (torch.tensor(each[rows]) for each in columns.values())
        a, b, c = (loss(*pair) for loss, *pair in zip(losses, network(item), labels, strict=True))
        optimizer.zero_grad()
        (a + b + 0.1 * c / 2).backward()  # The sums of an update's two steps are averaged.
        optimizer.step()
    torch.testing.assert_close(model.getModel().state_dict(), network.state_dict(), rtol=0, atol=1e-6)


@release
@pytest.mark.parametrize("workers", [1, 3])
def test_a_keras_table_with_a_mask_and_clipping_gets_the_gradient_of_one_batch(tmp_path, workers):
    import keras

    rng = np.random.default_rng(0)
    ids = rng.integers(1, 9, (14, 4)) * (np.arange(4) < rng.integers(1, 5, (14, 1)))
    tags = rng.integers(3, size=(14, 4))
    layers = [
        keras.layers.Embedding(9, 2, mask_zero=True),
        keras.layers.Dense(3, "softmax", kernel_regularizer="l2"),
    ]
    network = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    given = {"loss": "sparse_categorical_crossentropy"}
    estimator = networks.estimator(
        "keras",
        model=network,
        optimizer=keras.optimizers.SGD(0.5, 0.5, clipvalue=0.01),
        feature_cols=["ids"],
        label_cols=["tags"],
        pad_to=None,
        shuffle=False,
        global_batch_size=7,
        batch_size=2,
        backend=backend_of(workers),
        **given,
    )
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path, ids=ids, tags=tags))
    network.compile(keras.optimizers.SGD(0.5, 0.5, clipvalue=0.01), **given)
    history = network.fit(ids, tags, batch_size=7, shuffle=False, verbose=0).history
    for found, expected in zip(model.getModel().get_weights(), network.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, 0, 1e-6)
    assert parts.training_loss(model) == pytest.approx(history["loss"][0], rel=1e-5)


@release
@pytest.mark.timeout(900)
def test_keras_does_the_same_on_its_torch_back_end():
    chosen = (
        "keras and not back_end and not goes_from and not 1_2_3 and not steps-keras-1 and not pieces-keras-1"
    )
    command = [sys.executable, "-m", "pytest", "-qx", os.path.dirname(__file__), "-k", chosen]
    ended = subprocess.run(
        command, env={**os.environ, "KERAS_BACKEND": "torch"}, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout[-5000:]


class Scheduled(Regression):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.error = folder, torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        assert len(batch["y"]) <= 2
        loss = self.errors(batch).mean()
        self.error(self(batch["x"])[:, 0], batch["y"])
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log("step_loss", loss)
        self.log("rows", float(len(batch["y"])), reduce_fx="sum")
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Watch(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        logged = [float(trainer.callback_metrics[name]) for name in ("step_loss", "error", "rows")]
        parts.note(module.folder, [batch_idx, trainer.global_step, *logged])


@release
@pytest.mark.parametrize("workers", [1, 3])
def test_lightnings_hooks_schedulers_and_logs_count_whole_steps(tmp_path, workers):
    x, y = regression_rows(28)
    given = {"model": Scheduled(tmp_path), "callbacks": [Watch()], "backend": backend_of(workers)}
    estimator = Lightning().estimator(
        global_batch_size=7, batch_size=2, backward_passes_per_step=2, shuffle=False, **given
    )
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path / "rows", x=x, y=y))
    design, weights, expected = np.c_[x, np.ones(28)], np.zeros(4), []
    for update, rows in enumerate(np.arange(28).reshape(2, 2, 7)):
        errors = design[rows] @ weights - y[rows]
        expected += [
            [2 * update + n, update + n, np.mean(each**2), np.mean(abs(each)), 7]
            for n, each in enumerate(errors)
        ]
        weights = weights - LR * 0.5**update * 2 * np.tensordot(errors, design[rows]) / 14
    np.testing.assert_allclose(parts.take_notes(tmp_path), [expected] * workers, 1e-5)
    np.testing.assert_allclose(Torch().weights(model.getModel()), weights, 0, 1e-6)


@release
def test_pieces_and_steps_without_rows_train_in_float16(framework, tmp_path):
    x, y = regression_rows(80)
    estimator = framework.estimator(
        global_batch_size=8,
        batch_size=3,
        shuffle=False,
        mixed_precision="float16",
        batch_transformation_fn=parts.dropping,
    )
    # Small labels keep the scaled gradients finite, so that no update is skipped.
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=y / 100))
    steps = [list(filter(parts.is_kept, range(start, start + 8))) for start in range(0, 80, 8)]
    expected = numpy_sgd(filter(None, steps), x, y / 100)
    np.testing.assert_allclose(framework.weights(model.getModel()), expected, 0.02, 2e-5)


@release
@pytest.mark.parametrize("loop", [Torch(), parts.PlainLightning()], ids=lambda each: each.name)
def test_a_closure_runs_all_the_pieces(loop, tmp_path):
    x, y = regression_rows(7)
    network = nn.Linear(3, 1).double()
    given = {"model": network, "optimizer": torch.optim.LBFGS(network.parameters(), 0.1, max_iter=3)}
    estimator = loop.estimator(global_batch_size=7, batch_size=2, backend=LocalBackend(3), **given)
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=y))
    alone = copy.deepcopy(network)
    optimizer = torch.optim.LBFGS(alone.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(alone(torch.tensor(x).double())[:, 0], torch.tensor(y).double())
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(model.getModel().state_dict(), alone.state_dict(), rtol=0, atol=1e-6)
