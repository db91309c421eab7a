"""`mixed_precision` for PyTorch and Lightning, on the CPU. tests/keras_api has Keras's."""

from pathlib import Path

import numpy as np
import pytest
import torch

from horovod_spark_ext.common.backend import WorkerError
from tests.contract.frameworks import Lightning, Torch, numpy_sgd
from tests.contract.loaders import PlainLoader
from tests.recovery.loaders import preempted_after

pytestmark = pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)


class Probe(torch.nn.Linear):
    """In training, notes the type that it computed in."""

    seen = set()  # noqa: RUF012

    def forward(self, x):
        y = super().forward(x)
        if self.training:
            Probe.seen.add(y.dtype)
        return y


class WithoutForward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Probe(3, 1)

    def __call__(self, x):
        return self.layer(x)


def loss_in_32_bits(output, label):
    """On a GPU, `BCELoss` refuses autocast in the same way."""
    assert output.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return ((output - label) ** 2).mean()


def plain(framework, **params):
    model = Probe(3, 1)
    for each in model.parameters():
        torch.nn.init.zeros_(each)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.5)
    return framework.estimator(model=model, optimizer=optimizer, loss=loss_in_32_bits, **params)


def loss_scale(store):
    [path] = Path(store.get_localized_path(store.get_run_path("run"))).glob("checkpoint*")
    saved = torch.load(path, weights_only=False)
    return (saved.get("scaler") or saved["MixedPrecision"])["scale"]


@pytest.mark.parametrize(("name", "skipped"), [("bfloat16", 0), ("float16", 2)])
def test_forward_runs_in_16_bits_and_the_loss_and_weights_stay_in_32(framework, regression, name, skipped):
    x, y, Probe.seen = regression.x, regression.y, set()
    # In float16 a step overflows, and is skipped, while its largest gradient times the scale does.
    largest = np.abs(2 * np.c_[x, np.ones(24)].T @ y / 24).max()
    assert 2**16 * largest / 2**2 < torch.finfo(torch.float16).max < 2**16 * largest / 2

    fitted = plain(framework, mixed_precision=name, batch_size=24, epochs=6).fit_on_parquet(
        **regression.paths
    )

    weights = framework.weights(fitted.getModel())
    assert (Probe.seen, weights.dtype) == ({getattr(torch, name)}, np.float32)
    assert 1e-6 < np.abs(weights - numpy_sgd([range(24)] * (6 - skipped), x, y)).max() < 0.005


def test_a_module_that_defines_its_own_call_runs_in_16_bits_too(framework, regression):
    model, Probe.seen = WithoutForward(), set()
    parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.02), "loss": loss_in_32_bits}

    framework.estimator(mixed_precision="bfloat16", **parts).fit_on_parquet(**regression.paths)

    assert Probe.seen == {torch.bfloat16}


def test_a_resumed_float16_fit_keeps_its_loss_scale_and_ends_with_the_same_bits(framework, regression, store):
    estimator = framework.estimator(mixed_precision="float16", epochs=2, dropout=0.2)
    expected = estimator.fit_on_parquet({"data_loader_class": PlainLoader}, **regression.paths)
    estimator.setParams(store=store, run_id="run", checkpoint_every_n_steps=1)
    for steps in (1, 7):
        with pytest.raises(WorkerError, match="preempted"):
            estimator.fit_on_parquet({"data_loader_class": preempted_after(steps)}, **regression.paths)
    assert 1 < loss_scale(store) < 2**16

    resumed = estimator.fit_on_parquet({"data_loader_class": PlainLoader}, **regression.paths)

    assert framework.weights(expected.getModel()).all()
    np.testing.assert_array_equal(*(framework.weights(each.getModel()) for each in (resumed, expected)))
    assert resumed.getEpochMetrics() == expected.getEpochMetrics()


def test_weights_that_are_not_float32_are_refused(framework, regression):
    estimator = plain(framework, mixed_precision="bfloat16")
    estimator.getModel().double()
    with pytest.raises(ValueError, match=r"needs weights in float32, but 'weight' is torch\.float64"):
        estimator.fit_on_parquet(**regression.paths)
