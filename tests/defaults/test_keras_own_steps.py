"""A model's own `test_step` or `compute_loss` gives the whole set's loss, on any number of workers."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

from tests.defaults.test_keras_maths import backend_of
from tests.keras_api.fitting import Fitter, assert_same_weights, distance, rows


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 3 * super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(y_pred**2)


class AsInTheGuide(OwnLoss):
    def test_step(self, data):
        x, y = data
        self.metrics[0].update_state(self.compute_loss(y=y, y_pred=self(x)))
        return {each.name: each.result() for each in self.metrics}


class NoTracker(OwnLoss):
    def test_step(self, data):
        return {"loss": self.compute_loss(y=data[1], y_pred=self(data[0]))}


class EveryWay(AsInTheGuide):
    def test_step(self, data):
        logs = super().test_step(data)
        own = self.compute_loss(y=data[1], y_pred=self(data[0]))
        return {**logs, "batch_loss": own, "running_loss": 2 * logs["loss"] - logs["loss"]}


@pytest.mark.parametrize(
    ("kind", "reduction", "workers"),
    [
        (OwnLoss, "sum", 1),
        (AsInTheGuide, "mean", 1),
        (NoTracker, "mean", 1),
        (EveryWay, "mean", 1),
        pytest.param(EveryWay, "sum", 3, marks=[pytest.mark.release, pytest.mark.engine]),
    ],
)
def test_a_models_own_code_reports_the_loss_of_the_whole_validation_set(tmp_path, kind, reduction, workers):
    data = {**rows(11), "y": np.array([-1, -1, -1, -1, 0, -1, 1, 2, 2, 0, 1])}
    model = kind([keras.Input((3,)), layers.Dense(3)])
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1, reduction=reduction)
    model.compile(keras.optimizers.SGD(0.01), loss, run_eagerly=workers == 1)

    fitted = Fitter(tmp_path)(
        data, data, model=model, val_batch_size=3, epochs=2, backend=backend_of(workers)
    )

    kernel, bias = fitted.getModel().get_weights()
    logits, is_kept = data["x"] @ kernel + bias, data["y"] >= 0
    errors = np.log(np.exp(logits).sum(1)) - logits[np.arange(11), data["y"]]
    expected = 3 * getattr(errors[is_kept], reduction)() + np.mean(logits**2)
    reported = {name: values for name, values in fitted.getHistory().items() if name.startswith("val_")}
    assert len(reported) == (3 if kind is EveryWay else 1)
    for first, last in reported.values():
        assert last == pytest.approx(expected, rel=1e-5)
        assert first == pytest.approx(last, rel=0.3)


@pytest.mark.release
@pytest.mark.engine
def test_embeddings_with_repeated_ids_train_under_adam_as_in_one_process(tmp_path):
    def network():
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((3,), dtype="int64"), keras.Input((1,), dtype="int64")]
        tables = [layers.Embedding(4, 2), layers.Embedding(3, 5)]
        parts = [layers.Flatten()(table(ids)) for table, ids in zip(tables, inputs, strict=True)]
        model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(parts)))
        model.compile(keras.optimizers.Adam(0.05), "mse")
        return model

    random = np.random.default_rng(0)
    data = {"a": random.integers(4, size=(12, 3)), "b": random.integers(3, size=(12, 1)), "y": rows(12)["y"]}
    arguments = {"feature_cols": ["a", "b"], "batch_size": 4, "epochs": 3, "scale_lr": False}

    fitted = Fitter(tmp_path)(data, model=network(), backend=backend_of(3), **arguments)

    alone = network()
    alone.fit([data["a"], data["b"]], data["y"], epochs=3, verbose=0)
    assert_same_weights(fitted.getModel(), alone, 1e-6)
    assert distance(alone, network()) > 0.1
