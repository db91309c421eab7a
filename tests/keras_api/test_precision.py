"""`mixed_precision` on the TensorFlow back end."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from horovod_spark_ext.keras import BestModelCheckpoint
from horovod_spark_ext.keras.precision import Precision
from tests.keras_api import precision
from tests.keras_api.fitting import network, rows

PLAIN = {"optimizer": "sgd", "loss": "mse", "batch_size": 8}


@pytest.mark.parametrize("dtype", precision.DTYPES)
def test_mixed_precision_computes_in_16_bits_and_returns_a_float32_model(fit, dtype):
    precision.check(precision.observe(fit, dtype), dtype)


def test_a_resumed_float16_fit_keeps_its_loss_scale(fit):
    precision.check_resume(precision.observe_resume(fit))


def test_every_saved_file_is_the_float32_model_so_a_run_may_change_its_precision(fit):
    path = fit.write(rows(8))
    arguments = {**PLAIN, "model": network(), "run_id": "both", "callbacks": [BestModelCheckpoint("loss")]}
    fit(path, mixed_precision="float16", **arguments)

    files = fit.store.get_checkpoints("both", suffix=".keras")
    saved = [keras.models.load_model(fit.store.get_localized_path(each)) for each in files]

    assert [each.layers[0].compute_dtype for each in saved] == ["float32", "float32"]
    assert [type(each.optimizer) for each in saved] == [keras.optimizers.SGD] * 2
    assert int(fit(path, **arguments).getModel().optimizer.iterations) == 2


class Tower(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.last = layers.Dense(3), layers.Dense(1)

    def call(self, x):
        return self.last(tf.add(self.hidden(x), x))


def with_ids():
    ids = keras.Input((1,))
    embedded = layers.Embedding(1002, 8)(layers.Flatten()(ids))
    return keras.Model(ids, layers.Dense(1)(layers.Flatten()(embedded)))


def with_raw_values():
    scaled = layers.Normalization(mean=1e6, variance=1.0)
    return keras.Sequential([keras.Input((1,)), scaled, layers.Dense(4), layers.Dense(1)])


@pytest.mark.parametrize("dtype", precision.DTYPES)
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (Tower, [[0.1, 0.2, 0.3]]),
        (with_ids, [[1001.0]]),
        (with_raw_values, [[1e6 + 0.75]]),
        (lambda: keras.Sequential([keras.Input((1,)), layers.Dense(1)]), [[0.3]]),
        (lambda: keras.Sequential([keras.Input((2, 1)), layers.LSTM(4), layers.Dense(1)]), [[[0.3], [0.7]]]),
    ],
)
def test_outputs_are_float32_and_ids_and_raw_values_are_not_rounded(make, x, dtype):
    keras.utils.set_random_seed(0)
    model, x = make(), tf.constant(x)
    model.compile("sgd", "mse")
    exact = model(x).numpy()

    Precision(model, dtype, x)

    assert model(x).dtype == "float32"
    assert 0 < abs(model(x).numpy() - exact).max() < 0.03 * abs(exact).max()


class OnlyFloat32(keras.Layer):
    def call(self, x):
        return tf.add(x, tf.constant(1.0))


def test_a_model_that_cannot_compute_in_16_bits_is_refused_before_any_worker_starts(fit):
    reasons = {
        "it fails in that type": network(OnlyFloat32()),
        "'wide' has the dtype policy 'float64'": network(layers.Dense(2, dtype="float64", name="wide")),
    }
    for reason, model in reasons.items():
        with pytest.raises(ValueError, match=f"mixed_precision='bfloat16' cannot be applied.*{reason}"):
            fit(rows(8), model=model, mixed_precision="bfloat16", **PLAIN)


class Unscaled(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


def test_float16_refuses_a_train_step_that_does_not_scale_its_loss_and_bfloat16_takes_it(fit):
    model = Unscaled([keras.Input((3,)), layers.Dense(4), layers.Dense(1)])
    with pytest.raises(Exception, match="does not scale its loss"):
        fit(rows(8), model=model, mixed_precision="float16", **PLAIN)

    losses = fit(rows(8), model=model, mixed_precision="bfloat16", epochs=3, **PLAIN).getHistory()["error"]

    assert (np.diff(losses) < 0).all()
