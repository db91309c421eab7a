"""A Lightning fit on any number of workers computes what one process computes on the same rows."""

import copy

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.lightning.legacy import to_lightning_module
from tests.contract.frameworks import Lightning, numpy_sgd, regression_rows, write_rows
from tests.launch.jobs import InDriver
from tests.lightning_api.modules import Regression
from tests.recovery.loaders import preempted_after, take_steps

RATE = 0.05
CLASS_WEIGHTS = torch.tensor([1.0, 10.0, 3.0], dtype=torch.float64)
LOSSES = {
    "mean": {},
    "class weights": {"weight": CLASS_WEIGHTS},
    "ignored labels": {"ignore_index": 2},
    "sum": {"reduction": "sum", "weight": CLASS_WEIGHTS},
}


def backend(workers):
    return InDriver() if workers == 1 else LocalBackend(workers)


def table(rows, seed=0):
    x, _ = regression_rows(rows, seed)
    random = np.random.default_rng(seed)
    return {"x": x.astype(np.float64), "y": random.integers(0, 3, rows), "w": random.uniform(0.5, 2, rows)}


def batch_of(columns, rows=slice(None)):
    return {name: torch.tensor(values[rows]) for name, values in columns.items()}


def entropy(network, batch, kind, is_weighted):
    """Written out, so that it owes nothing to the code under test."""
    options, labels = LOSSES[kind], batch["y"]
    counts = options.get("weight", torch.ones(3))[labels] * (labels != options.get("ignore_index", -1))
    losses = -network(batch["x"]).log_softmax(1)[range(len(labels)), labels] * counts
    total = (losses * (batch["w"] if is_weighted else 1)).sum()
    return total if kind == "sum" else total / counts.sum().clamp(min=1e-9)


def train_alone(network, loss, columns, steps, passes, rate):
    optimizer = torch.optim.SGD(network.parameters(), rate, momentum=0.5)
    for start in range(0, len(steps), passes):
        optimizer.zero_grad()
        torch.stack(
            [loss(batch_of(columns, rows)) for rows in steps[start : start + passes]]
        ).mean().backward()
        optimizer.step()


class Classifier(pl.LightningModule):
    def __init__(self, network, is_weighted=False):
        super().__init__()
        self.network, self.is_weighted = network, is_weighted

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        losses = nn.functional.cross_entropy(self(batch["x"]), batch["y"], reduction="none")
        return (losses * (batch["w"] if self.is_weighted else 1)).mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", Classifier.training_step(self, batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE, momentum=0.5)


class ByHand(Classifier):
    """Its odd batches take a bare backward, which fires no hook."""

    def __init__(self, network, is_weighted=False):
        super().__init__(network, is_weighted)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        loss = super().training_step(batch, batch_idx)
        loss.backward() if batch_idx % 2 else self.manual_backward(loss)
        self.optimizers().step()


def fit_once_through(folder, columns, val, workers, **params):
    """One pass at a whole batch of 6, and the rows of each step."""
    paths = {
        "train_path": write_rows(folder / "train", **columns),
        "val_path": write_rows(folder / "val", **val),
    }
    estimator = Lightning().estimator(
        backend=backend(workers),
        batch_size=6 // workers,
        loader_num_epochs=1,
        train_steps_per_epoch=99,
        data_loader_class=preempted_after(None, folder),
        **params,
    )
    model, steps = estimator.fit_on_parquet(**paths), take_steps(folder)
    assert sorted(row for step in steps for row in step) == list(range(len(columns["y"])))
    return model, steps


def check_agreement(folder, workers, form, kind, is_weighted, rows, passes):
    columns, val, network = table(rows), table(7, seed=1), nn.Linear(3, 3).double()
    optimizer, loss = torch.optim.SGD(network.parameters(), RATE, 0.5), nn.CrossEntropyLoss(**LOSSES[kind])
    weights = "w" if is_weighted else None
    if form == "plain":
        parts = {"model": network, "optimizer": optimizer, "loss": loss}
    elif form == "wrapped":
        parts = {"model": to_lightning_module(network, optimizer, loss, None, ["x"], ["y"], weights)}
    else:
        parts = {"model": form(network, is_weighted)}
    model, steps = fit_once_through(
        folder, columns, val, workers, **parts, sample_weight_col=weights, backward_passes_per_step=passes
    )

    if form == "plain" and kind != "sum":  # A loss that counts its labels counts them over the whole update.
        steps, passes = [np.concatenate(steps[at : at + passes]) for at in range(0, len(steps), passes)], 1
    # A sum grows with the batch by itself, so its rate is not scaled.
    rate = RATE * (1 if kind == "sum" else workers)
    train_alone(
        network, lambda batch: entropy(network, batch, kind, is_weighted), columns, steps, passes, rate
    )
    np.testing.assert_allclose(*map(Lightning().weights, (model.getModel(), network)), atol=1e-6, rtol=0)
    expected = entropy(network, batch_of(val), kind, is_weighted).item()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        (1, "plain", "class weights", True, 21, 16),
        (1, Classifier, "mean", True, 27, 3),
        pytest.param((2, Classifier, "mean", True, 27, 3), marks=pytest.mark.engine),
        pytest.param((3, "plain", "class weights", True, 22, 3), marks=pytest.mark.engine),
        pytest.param((2, "wrapped", "sum", False, 21, 1), marks=pytest.mark.release),
        pytest.param((2, "plain", "ignored labels", False, 21, 2), marks=pytest.mark.release),
        pytest.param((2, ByHand, "mean", False, 21, 1), marks=pytest.mark.release),
        pytest.param((3, ByHand, "mean", True, 28, 1), marks=pytest.mark.release),
    ],
    ids=lambda case: "-".join(getattr(each, "__name__", str(each)) for each in case),
)
def test_uneven_last_steps_partial_updates_and_weighted_losses_agree_with_one_process(tmp_path, case):
    check_agreement(tmp_path, *case)


@pytest.mark.release
@settings(max_examples=6, phases=[Phase.generate])
@given(
    form=st.sampled_from([*(("plain", kind) for kind in LOSSES), (Classifier, "mean")]),
    is_weighted=st.booleans(),
    rows=st.integers(13, 35),
    passes=st.integers(1, 7),
)
def test_one_two_and_three_workers_agree_with_one_process(tmp_path_factory, form, is_weighted, rows, passes):
    for workers in (1, 2, 3):
        check_agreement(tmp_path_factory.mktemp("fit"), workers, *form, is_weighted, rows, passes)


def normalized():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).double()


@pytest.mark.engine
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.release)])
def test_sync_batchnorm_gives_one_processs_weights_and_statistics(tmp_path, is_compiled):
    columns, network = table(21), normalized()
    module = torch.compile(Classifier(network), backend="eager") if is_compiled else Classifier(network)
    params = {"model": module, "scale_lr": False, "trainer_args": {"sync_batchnorm": True}}
    model, steps = fit_once_through(tmp_path, columns, table(7), 2, **params)
    train_alone(network, lambda batch: entropy(network, batch, "mean", False), columns, steps, 1, RATE)
    torch.testing.assert_close(model.getModel().network.state_dict(), network.state_dict(), atol=1e-6, rtol=0)
    assert not model.getModel().network[1]._forward_hooks


@pytest.mark.release
def test_batchnorm_survives_a_last_step_that_leaves_a_rank_one_row(tmp_path):
    model, steps = fit_once_through(tmp_path, table(21), table(7), 2, model=Classifier(normalized()))
    assert len(steps[-1]) == 3 and np.isfinite(model.getEpochMetrics()[-1]["val_loss"])


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_batchnorm_frozen_with_eval_keeps_its_statistics(tmp_path, is_plain):
    network = normalized()
    network[1].eval()
    before = copy.deepcopy(network)
    plain = {"optimizer": torch.optim.SGD(network.parameters(), RATE), "loss": nn.CrossEntropyLoss()}
    parts = {"model": network, **plain} if is_plain else {"model": Classifier(network)}
    rows = write_rows(tmp_path / "train", **table(12))
    fitted = (
        Lightning()
        .estimator(**parts, epochs=2)
        .fit_on_parquet(train_path=rows, val_path=write_rows(tmp_path / "val", **table(4)))
        .getModel()
    )
    torch.testing.assert_close(list(fitted.buffers()), list(before.buffers()), atol=0, rtol=0)
    assert not np.allclose(*map(Lightning().weights, (fitted, before)))


def test_a_last_partial_update_is_the_mean_of_its_batches_also_through_trainer_args(regression):
    estimator = Lightning().estimator(shuffle=False, trainer_args={"accumulate_grad_batches": 4})
    fitted = estimator.fit_on_parquet(**regression.paths).getModel()
    expected = numpy_sgd([range(16), range(16, 24)], regression.x, regression.y)
    np.testing.assert_allclose(Lightning().weights(fitted), expected, atol=1e-6)


def area_under_curve(scores, labels):
    """The share of pairs in order. It is 0 where one class is missing."""
    pairs = scores[labels > 0][:, None] > scores[labels <= 0]
    return float(pairs.sum() / max(1, pairs.numel()))


@pytest.mark.engine
def test_hooks_at_an_epochs_end_see_all_ranks_rows_when_those_are_sorted_by_label(tmp_path, regression):
    class Ranks(Regression):
        def __init__(self):
            super().__init__()
            self.seen = []

        def validation_step(self, batch, batch_idx):
            self.seen.append(torch.stack([batch["x"][:, 1], batch["y"]]))
            return self.seen[-1]

        def training_epoch_end(self, outputs):
            self.log("training_batches", float(len(outputs)))

        def validation_epoch_end(self, outputs):
            self.log("auc", area_under_curve(*torch.cat(outputs, 1)))

        def on_validation_epoch_end(self):
            seen = torch.cat(self.seen, 1)
            self.log_dict({"auc_from_list": area_under_curve(*seen), "rows": float(seen.shape[1])})
            self.seen.clear()

    # One row a batch, so the second rank ends with a stand-in.
    x, y = regression_rows(9)[0], np.float32([0] * 5 + [1] * 4)
    paths = regression.paths | {"val_path": write_rows(tmp_path, x=x, y=y)}
    estimator = Lightning().estimator(model=Ranks(), backend=LocalBackend(2), epochs=2, val_batch_size=1)
    with pytest.warns(FutureWarning):
        model = estimator.fit_on_parquet(**paths)
    auc = np.mean(x[5:, 1, None] > x[:5, 1])
    assert 0 < auc < 1
    expected = {"auc": auc, "auc_from_list": auc, "rows": 9, "training_batches": 6}
    for epoch in model.getEpochMetrics():
        assert {name: epoch[name] for name in expected} == pytest.approx(expected)


@pytest.mark.release
def test_a_hook_that_gathers_the_ranks_itself_gets_each_row_once(regression):
    class Gathers(Regression):
        def __init__(self):
            super().__init__()
            self.labels = []

        def validation_step(self, batch, batch_idx):
            self.labels += batch["y"].tolist()
            return batch["y"]

        def validation_epoch_end(self, outputs):
            self.log("rows", float(sum(map(len, outputs))), reduce_fx="sum")

        def on_validation_epoch_end(self):
            self.log("total", self.all_gather(torch.tensor(sum(self.labels))).sum())

    with pytest.warns(FutureWarning):
        model = (
            Lightning()
            .estimator(model=Gathers(), val_batch_size=1, backend=LocalBackend(2))
            .fit_on_parquet(**regression.paths)
        )
    [epoch] = model.getEpochMetrics()
    assert (epoch["rows"], epoch["total"]) == pytest.approx((5, regression.val_y.sum()))


@pytest.mark.release
def test_a_hook_gets_all_ranks_counters_beside_their_lists_whatever_else_the_module_does(
    tmp_path, regression
):
    class Counts(Regression):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()
            self.register_buffer("squares", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.all_gather(batch["y"])
            return super().training_step(batch, batch_idx)

        def on_validation_epoch_start(self):
            self.seen, self.rows, self.sums, self.by_class = [], 0, {"x": 0.0}, [0, 0]
            self.squares.zero_()

        def validation_step(self, batch, batch_idx):
            x, y = batch["x"][:, 1], batch["y"]
            self.seen.append(torch.stack([x, y]))
            self.mean.update(x)
            self.rows = self.rows + len(y)
            self.squares += x.square().sum()
            self.sums["x"] += x.sum().item()
            for label in y:
                self.by_class[int(label)] += 1

        def on_validation_epoch_end(self):
            scores, labels = torch.cat(self.seen, 1)
            values = {"auc": area_under_curve(scores, labels), "share": labels.sum() / self.rows}
            values.update(rms=(self.squares / self.rows).sqrt(), mean=self.mean.compute())
            if self.global_rank == 0:
                print(values)
            self.log_dict(values | {"sum": self.sums["x"], "odds": self.by_class[1] / self.by_class[0]})

    class ByBatches(pl.Callback):
        def on_validation_epoch_start(self, trainer, module):
            self.total = 0

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.total += 3.0
            self.batches = batch_idx + 1

        def on_validation_epoch_end(self, trainer, module):
            self.log("three", self.total / self.batches)

    x, y = regression_rows(9)[0], np.float32([0] * 5 + [1] * 4)
    paths = regression.paths | {"val_path": write_rows(tmp_path, x=x, y=y)}
    estimator = Lightning().estimator(
        model=Counts(), callbacks=[ByBatches()], backend=LocalBackend(2), epochs=2, val_batch_size=1
    )
    x = x[:, 1]
    expected = {"auc": np.mean(x[5:, None] > x[:5]), "share": 4 / 9, "odds": 4 / 5, "three": 3}
    expected |= {"rms": np.sqrt(np.mean(x**2)), "mean": x.mean(), "sum": x.sum()}
    for epoch in estimator.fit_on_parquet(**paths).getEpochMetrics():
        assert {name: epoch[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def rmse(output, label):
    return (output - label).square().mean().sqrt()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.release)])
def test_a_plain_modules_metric_function_is_that_of_the_whole_validation_set(request, regression, workers):
    network = nn.Linear(3, 1)
    plain = {"model": network, "optimizer": torch.optim.SGD(network.parameters(), RATE), "loss": nn.MSELoss()}
    estimator = Lightning().estimator(**plain, metrics=[rmse], backend=backend(workers), val_batch_size=2)
    model = estimator.fit_on_parquet(**regression.paths)
    weights = Lightning().weights(model.getModel())
    error = np.mean((regression.val_x @ weights[:-1] + weights[-1] - regression.val_y) ** 2)
    assert model.getEpochMetrics()[0]["val_rmse"] == pytest.approx(np.sqrt(error), rel=1e-5)
    if workers > 1:
        scores = model.evaluate(request.getfixturevalue("spark").read.parquet(regression.paths["val_path"]))
        assert scores == pytest.approx({"loss": error, "rmse": np.sqrt(error)}, rel=1e-5)
