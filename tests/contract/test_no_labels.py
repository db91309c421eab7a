"""Fits with no `label_cols`. Each network's loss is the squared error of predicting the first feature + 1."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import LR, MOMENTUM, Keras, Lightning, Torch, numpy_sgd, squared_errors
from tests.launch.jobs import InDriver
from tests.lightning_api.modules import Regression
from tests.torch_api.networks import zero_linear

IN_ORDER = np.arange(24).reshape(6, 4).tolist()


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = zero_linear(3, True, 0.0)

    def forward(self, x):
        return self.linear(x) - x[:, :1] - 1


class WithInputs(Residual):
    def forward(self, x):
        return {"residual": super().forward(x), "doubled": 2 * x}


class SelfSupervised(Regression):
    def forward(self, x):
        return self.network(x) - x[:, :1] - 1

    def errors(self, batch):
        return self(batch["x"])[:, 0] ** 2 * batch.get("weight", 1)


def plain(framework, network=Residual, loss=torch.square):
    model = network()
    parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), LR, MOMENTUM), "loss": loss}
    return framework, parts


def in_keras(way):
    import keras

    class Network(keras.Model):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.dense = keras.layers.Dense(1, kernel_initializer="zeros")

        def call(self, x):
            residual = self.dense(x) - x[:, :1] - 1
            if way == "add_loss":
                self.add_loss(keras.ops.mean(residual**2))
            return residual

    class OwnLoss(Network):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return keras.ops.mean(y_pred[:, 0] ** 2 * (1 if sample_weight is None else sample_weight))

    class OwnStep(Network):
        def train_step(self, data):  # As in Keras's example of a VAE, the data is the inputs themselves.
            return super().train_step((data[:, :],))

    kind = {"add_loss": Network, "compute_loss": OwnLoss, "train_step": OwnStep}[way]
    way = "add_loss" if way == "train_step" else way
    return Keras(), {"model": kind(), "loss": None, "custom_objects": {kind.__name__: kind}}


WAYS = {
    "torch": lambda: plain(Torch()),
    "plain_lightning": lambda: plain(Lightning()),
    "module": lambda: (Lightning(), {"model": SelfSupervised()}),
    "add_loss": lambda: in_keras("add_loss"),
    "compute_loss": lambda: in_keras("compute_loss"),
    "train_step": lambda: in_keras("train_step"),
}


def fit(way, regression, **params):
    framework, parts = way()
    estimator = framework.estimator(**{"label_cols": None, "shuffle": False} | parts | params)
    model = estimator.fit_on_parquet(**regression.paths)
    return model, framework.weights(model.getModel())


@pytest.mark.release_except("torch")
@pytest.mark.parametrize("way", WAYS)
def test_a_network_that_needs_no_label_trains_validates_and_scores(regression, way):
    model, weights = fit(WAYS[way], regression)
    x, val_x = regression.x, regression.val_x
    np.testing.assert_allclose(weights, numpy_sgd(IN_ORDER, x, x[:, 0] + 1), atol=1e-6)
    expected = squared_errors(weights, val_x, val_x[:, 0] + 1).mean()
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(expected, rel=1e-5)
    scored = model.predict(pa.table({"x": list(x)}))["output"]
    np.testing.assert_allclose(scored, x @ weights[:3] + weights[3] - x[:, 0] - 1, atol=1e-5)


@pytest.mark.release
@pytest.mark.parametrize("way", ["torch", "add_loss"])
def test_it_is_saved_transforms_and_evaluates(regression, spark, store, tmp_path, way):
    model, weights = fit(WAYS[way], regression)
    model.save(str(tmp_path / "model"))
    loaded, frame = (
        type(model).load(str(tmp_path / "model")),
        spark.read.parquet(regression.paths["val_path"]),
    )
    errors = squared_errors(weights, regression.val_x, regression.val_x[:, 0] + 1)
    np.testing.assert_allclose(
        [row.output**2 for row in loaded.transform(frame).collect()], errors, rtol=1e-4
    )
    found = loaded.evaluate(frame.select("x"), store=store, backend=InDriver())
    assert found["loss"] == pytest.approx(errors.mean(), rel=1e-5)


@pytest.mark.release
@pytest.mark.parametrize("way", ["torch", "add_loss"])
def test_three_workers_take_the_step_of_one(regression, way):
    model, weights = fit(
        WAYS[way], regression, backend=LocalBackend(3), batch_size=8, epochs=2, scale_lr=False
    )
    x, val_x = regression.x, regression.val_x
    np.testing.assert_allclose(weights, numpy_sgd([range(24)] * 2, x, x[:, 0] + 1), atol=1e-6)
    expected = squared_errors(weights, val_x, val_x[:, 0] + 1).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.release_except("torch")
@pytest.mark.parametrize(("way", "prefetch"), [("torch", 0), ("compute_loss", 0), ("compute_loss", 2)])
def test_sample_weights_scale_each_rows_loss(regression, way, prefetch):
    given = {"batch_size": 24, "tensorflow_dataset_prefetch_buffer_size": prefetch}
    _, weights = fit(WAYS[way], regression, sample_weight_col="weight", **given)
    design = np.c_[regression.x, np.ones(24)]
    step = 2 * LR * design.T @ (regression.weight * (regression.x[:, 0] + 1)) / 24
    np.testing.assert_allclose(weights, step, atol=1e-6)


def test_the_loss_gets_what_the_network_returns_and_several_outputs_are_numbered(regression):
    model, weights = fit(lambda: plain(Torch(), WithInputs, lambda out: out["residual"] ** 2), regression)
    np.testing.assert_allclose(weights, numpy_sgd(IN_ORDER, regression.x, regression.x[:, 0] + 1), atol=1e-6)
    assert model.getOutputCols() == ["output_0", "output_1"]
    scored = model.setOutputCols(["residual", "doubled"]).predict(pa.table({"x": [[1.0, 2.0, 3.0]]}))
    assert scored["residual"].to_pylist() == pytest.approx([weights @ [1, 2, 3, 1] - 2])


def test_a_train_fn_needs_no_labels(regression):
    def train(ctx):
        for _ in ctx.epochs():
            assert [list(batch) for batch in ctx.train_batches()] == [["x"]]
        return torch.nn.Identity()

    given = {"feature_cols": ["x"], "batch_size": 24, "backend": InDriver(), "verbose": 0}
    model = (
        Torch()
        .estimator_class()(train_fn=train, **given)
        .fit_on_parquet(train_path=regression.paths["train_path"])
    )
    assert model.getOutputCols() == ["output"]


@pytest.mark.parametrize(
    ("way", "params", "message"),
    [
        ("torch", {"metrics": ["accuracy"]}, "metrics takes labels, and label_cols is not set"),
        ("torch", {"loss": torch.mean, "sample_weight_col": "weight"}, "must give a value for each row"),
        ("torch", {"loss": lambda output: 1.0}, "loss must return a tensor"),
        pytest.param(
            "add_loss", {"sample_weight_col": "weight"}, "does not weight", marks=pytest.mark.release
        ),
        pytest.param("add_loss", {"metrics": ["mae"]}, "label_cols is not set", marks=pytest.mark.release),
    ],
)
def test_what_needs_a_label_is_refused(regression, way, params, message):
    with pytest.raises(ValueError, match=message):
        fit(WAYS[way], regression, **params)
