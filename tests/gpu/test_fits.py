"""Each kind of fit trains, resumes and scores on the device, in mixed precision."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import TorchEstimator
from horovod_spark_ext.training.torch_worker import sent_ahead
from tests.contract.frameworks import write_rows
from tests.gpu.modules import Classifier
from tests.gpu.networks import (
    DEVICE,
    FEATURES,
    MAX_GRAD_NORM,
    Network,
    adamw,
    decay,
    own_loop,
    two_optimizers,
)

ROWS, BATCH, EPOCHS = 256, 32, 3
STEPS = EPOCHS * ROWS // BATCH
each_precision = pytest.mark.parametrize("precision", ["bfloat16", "float16"])


def built_in(build, **params):
    parts = {"optimizer_fn": adamw, "loss": torch.nn.BCEWithLogitsLoss()}
    return TorchEstimator(**parts | ({} if "model" in params else {"model_fn": build}) | params)


def with_options(build):
    options = {"optimizer_fn": two_optimizers, "scheduler_fn": decay, "max_grad_norm": MAX_GRAD_NORM}
    return built_in(build, model=build(), metrics=["accuracy", "auc", "f1", "mse"], **options)


def train_fn(build, **params):
    return TorchEstimator(train_fn=partial(own_loop, build), **params)


def lightning(build, **params):
    return LightningEstimator(model_fn=partial(Classifier, build), logger=False, **params)


def frozen(kind):
    return lambda build: kind(partial(build, is_frozen=True))


# Each makes an estimator from a function that builds the network.
KINDS = {
    "options": with_options,
    "accumulation and early stopping": partial(built_in, backward_passes_per_step=2, patience=EPOCHS),
    "model_fn": built_in,
    "two workers": built_in,
    "sharded": partial(built_in, sharding="full", scheduler_fn=decay, max_grad_norm=MAX_GRAD_NORM),
    "frozen base": frozen(built_in),
    "train_fn": train_fn,
    "train_fn sharded": partial(train_fn, sharding="full"),
    "lightning": lambda build: LightningEstimator(model=Classifier(build), logger=False),
    "lightning model_fn": lightning,
    "lightning sharded": partial(lightning, sharding="full"),
    "lightning frozen base": frozen(lightning),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    x = np.random.default_rng(0).standard_normal((ROWS, FEATURES), np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.float32)
    return SimpleNamespace(x=x, y=y, path=write_rows(tmp_path_factory.mktemp("rows"), x=x, y=y))


def fit(estimator, rows, folder, precision, workers=1):
    return estimator.setParams(
        feature_cols=["x"],
        label_cols=["y"],
        batch_size=BATCH // workers,
        epochs=EPOCHS,
        mixed_precision=precision,
        checkpoint_every_n_steps=2,
        max_retries=1,
        random_seed=0,
        backend=LocalBackend(workers),
        use_gpu=DEVICE == "cuda",
        store=Store.create(str(folder)),
        verbose=0,
    ).fit_on_parquet(train_path=rows.path, val_path=rows.path)


@each_precision
@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_learns_resumes_with_the_same_bits_and_scores(kind, precision, rows, tmp_path):
    def fit_with(name, **params):
        estimator = KINDS[kind](partial(Network, tmp_path / name, **params))
        return fit(estimator, rows, tmp_path / f"{name}-store", precision, 2 if kind == "two workers" else 1)

    expected, model = fit_with("whole"), fit_with("killed", killed_at=STEPS // 2)

    steps = (tmp_path / "killed").read_text().splitlines()
    assert set(steps) == {f"{DEVICE} torch.{precision}"}
    # It went on from inside the second epoch. A checkpoint that was still being written may have been lost.
    assert STEPS < len(steps) <= STEPS + 4
    network = model.getModel()
    torch.testing.assert_close(network.state_dict(), expected.getModel().state_dict(), rtol=0, atol=0)
    assert model.getEpochMetrics() == expected.getEpochMetrics()
    assert {(each.device.type, each.dtype) for each in network.parameters()} == {("cpu", torch.float32)}
    base = getattr(network, "network", network).base[0].weight
    assert torch.equal(base, Network(tmp_path / "new").base[0].weight) == ("frozen" in kind)

    # This is what a task of `transform` runs, which itself needs a JVM.
    [scores] = model.setUseGpu(DEVICE == "cuda")._packed_scorer().shared()({"x": rows.x})
    assert (tmp_path / "killed.eval").read_text() == f"{DEVICE} torch.float32"
    with torch.no_grad():
        logits = network(torch.tensor(rows.x))
    np.testing.assert_allclose(scores.ravel(), logits, atol=1e-4)
    assert ((scores.ravel() > 0) == rows.y).mean() > 0.85
    loss = functional.binary_cross_entropy_with_logits(logits, torch.tensor(rows.y)).item()
    # A GPU draws other dropout masks, so there the last epoch need not be the best.
    epoch = -1 if model.getBestEpoch() is None else model.getBestEpoch()
    assert model.getEpochMetrics()[epoch]["val_loss"] == pytest.approx(loss, rel=0.05)


@each_precision
def test_a_fit_with_two_optimizers_schedules_and_clipping_equals_a_plain_loop(precision, rows, tmp_path):
    build = partial(Network, tmp_path / "notes", dropout=0)
    model = fit(with_options(build).setShuffle(False), rows, tmp_path / "store", precision)

    network, x, y = build().to(DEVICE), torch.tensor(rows.x).to(DEVICE), torch.tensor(rows.y).to(DEVICE)
    optimizers = two_optimizers(network)
    schedulers = [decay(each, STEPS) for each in optimizers]
    scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "float16")
    for some_x, some_y in [*zip(x.split(BATCH), y.split(BATCH), strict=True)] * EPOCHS:
        network.zero_grad()
        with torch.autocast(DEVICE, getattr(torch, precision)):
            logits = network(some_x)
        scaler.scale(functional.binary_cross_entropy_with_logits(logits.float(), some_y)).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        if torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRAD_NORM).isfinite():
            for each in (*optimizers, *schedulers):
                each.step()
        scaler.update()
    with torch.no_grad(), torch.autocast(DEVICE, getattr(torch, precision)):
        logits = network.eval()(x).float()

    torch.testing.assert_close(model.getModel().state_dict(), network.cpu().state_dict())
    positives, negatives = logits[y == 1, None], logits[None, y == 0]
    expected = {
        "val_accuracy": ((logits > 0) == y).float().mean().item(),
        "val_auc": ((positives > negatives) + (positives == negatives) / 2).mean().item(),
        "val_mse": (logits.sigmoid() - y).square().mean().item(),
    }
    assert {name: model.getEpochMetrics()[-1][name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_batches_reach_the_device_whole_though_the_loader_fills_the_same_memory_again():
    def refilling_loader():
        memory = torch.zeros(1 << 22)
        for number in range(20):
            yield {"x": [memory.fill_(number)], "name": "text"}

    extremes = []
    for batch in sent_ahead(refilling_loader(), torch.zeros(0, device=DEVICE).device):
        assert (batch["name"], batch["x"][0].device.type) == ("text", DEVICE)
        extremes.append(torch.stack(batch["x"][0].aminmax()))  # Nothing here waits for the device.
    assert torch.stack(extremes).tolist() == [[number, number] for number in range(20)]
