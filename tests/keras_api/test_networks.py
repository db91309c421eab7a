"""Every kind of Keras model trains as it does under plain Keras."""

import functools
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from horovod_spark_ext.keras import BestModelCheckpoint, KerasModel
from tests.keras_api.fitting import assert_same_weights, distance, network, rows, train_alone

DATA = rows(8)


def sgd(**arguments):
    return keras.optimizers.SGD(0.5, **arguments)


def test_a_compiled_model_brings_its_optimizer_state_loss_and_metrics_and_is_not_changed(fit):
    arguments = {"loss": "binary_crossentropy", "metrics": ["accuracy"], "steps_per_execution": 4}
    arguments |= {"optimizer": keras.optimizers.Adam(0.1), "traced": True}
    model = train_alone(network(), DATA["x"], DATA["y"], 2, **arguments)
    before = model.get_weights()

    fitted = fit(DATA, rows(5, 1), model=model, epochs=3, batch_size=8)

    assert_same_weights(model, before, 0)
    assert int(model.optimizer.iterations) == 2
    for _ in range(3):
        model.train_on_batch(DATA["x"], DATA["y"])
    assert_same_weights(fitted.getModel(), model)
    assert int(fitted.getModel().optimizer.iterations) == 5
    history = fitted.getHistory()
    assert {name: len(values) for name, values in history.items()} == dict.fromkeys(
        ["accuracy", "loss", "val_accuracy", "val_loss"], 3
    )
    assert [each["val_loss"] for each in fitted.getEpochMetrics()] == history["val_loss"]


def two_heads(as_dicts):
    keras.utils.set_random_seed(0)
    wide, narrow = keras.Input((3,), name="wide"), keras.Input((1,), name="narrow")
    hidden = layers.Dense(4, "tanh")(layers.Concatenate()([wide, narrow]))
    value, kind = layers.Dense(1, name="value")(hidden), layers.Dense(3, "softmax", name="kind")(hidden)
    if as_dicts:
        return keras.Model({"wide": wide, "narrow": narrow}, {"value": value, "kind": kind})
    return keras.Model([wide, narrow], [value, kind])


LOSSES = {"value": "mse", "kind": "sparse_categorical_crossentropy"}


@pytest.mark.parametrize(
    ("as_dicts", "features", "labels", "loss", "loss_weights"),
    [
        (False, ["x", "n"], ["y", "k"], list(LOSSES.values()), [0.25, 2.0]),
        (False, ["x", "n"], ["y", "k"], LOSSES, {"value": 0.25, "kind": 2.0}),
        (True, ["x", "n"], ["y", "k"], LOSSES, {"value": 0.25, "kind": 2.0}),
        (True, ["narrow", "wide"], ["kind", "value"], LOSSES, {"value": 0.25, "kind": 2.0}),
    ],
    ids=["lists", "losses by name", "dicts by position", "dicts by name"],
)
def test_several_inputs_and_outputs_train_with_loss_and_sample_weights(
    fit, as_dicts, features, labels, loss, loss_weights
):
    n, k, w = np.linspace(-1, 1, 8, dtype="float32"), np.arange(8) % 3, np.arange(8, dtype="float32") / 4
    data = {**DATA, "n": n, "k": k, "w": w, "wide": DATA["x"], "narrow": n, "value": DATA["y"], "kind": k}

    fitted = fit(
        data,
        model=two_heads(as_dicts),
        feature_cols=features,
        label_cols=labels,
        sample_weight_col="w",
        optimizer=sgd(),
        loss=loss,
        loss_weights=loss_weights,
        epochs=2,
        batch_size=8,
    )

    alone = {"optimizer": sgd(), "loss": list(LOSSES.values()), "loss_weights": [0.25, 2.0]}
    expected = train_alone(two_heads(False), [DATA["x"], n], [DATA["y"], k], 2, w, **alone)
    for name in ("value", "kind"):
        assert_same_weights(fitted.getModel().get_layer(name), expected.get_layer(name))
    assert set(fitted.getHistory()) == {"loss", "value_loss", "kind_loss"}


class Towers(keras.Model):
    def __init__(self, width, **arguments):
        super().__init__(**arguments)
        self.width = width
        self.embedding = layers.Embedding(4, width)
        self.head = layers.Dense(1)

    def call(self, inputs):
        vector, ids = inputs
        return self.head(ops.concatenate([vector, self.embedding(ids)[:, 0]], axis=1))


def test_an_unbuilt_subclassed_model_is_built_from_the_columns_and_the_seed(fit):
    data = {**DATA, "id": np.arange(8) % 4}
    model = Towers(2)
    arguments = {"feature_cols": ["x", "id"], "optimizer": "adam", "loss": "mse", "epochs": 2}

    keras.utils.set_random_seed(0)  # Only the first fit then has to make Keras's global generator.
    first, second = (fit(data, model=model, **arguments).getModel() for _ in range(2))

    assert not model.built
    assert type(first) is Towers
    assert [each.shape for each in first.get_weights()] == [(4, 2), (5, 1), (1,)]
    assert_same_weights(first, second, 0)


class Plain(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = layers.Dense(2), layers.Dense(1)

    def call(self, x):
        return self.head(self.body(x))


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_subclassed_model_with_no_config_keeps_its_frozen_layer_and_can_be_checkpointed(fit):
    model = Plain()
    model(DATA["x"])
    model.body.trainable = False
    best = BestModelCheckpoint("loss")

    fitted = fit(DATA, model=model, optimizer=sgd(momentum=0.5), loss="mse", batch_size=8, callbacks=[best])

    expected = train_alone(model, DATA["x"], DATA["y"], 1, optimizer=sgd(momentum=0.5), loss="mse")
    assert_same_weights(fitted.getModel(), expected)
    assert not fitted.getModel().body.trainable
    assert int(fitted.getModel().optimizer.iterations) == 1


def test_custom_layers_lambdas_and_closures_need_no_custom_objects(fit):
    class Gain(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=shape[1:], initializer="ones")

        def call(self, x):
            return x * self.gain

    def times(factor):
        def scale(x):
            return x * factor

        return scale

    def make():
        return network(Gain(), layers.Lambda(lambda x: tf.sin(x)), *map(layers.Lambda, (times(2), times(-3))))

    def pinball(y, predicted, level):
        return ops.maximum(level * (y - predicted), (level - 1) * (y - predicted))

    loss, model = functools.partial(pinball, level=0.9), make()
    fitted = fit(DATA, model=model, optimizer=sgd(), loss=loss, epochs=2, batch_size=8)

    expected = train_alone(make(), DATA["x"], DATA["y"][:, None], 2, optimizer=sgd(), loss=loss)
    assert_same_weights(fitted.getModel(), expected)
    np.testing.assert_allclose(fitted.getModel()(DATA["x"]), expected(DATA["x"]), atol=1e-5)
    assert [layer.function.__name__ for layer in model.layers[2:5]] == ["<lambda>", "scale", "scale"]


def test_custom_objects_resolves_a_loss_given_by_name(fit):
    def quartic(y, predicted):
        return (y - predicted) ** 4

    arguments = {"model": network(), "optimizer": sgd(), "loss": "quartic", "batch_size": 8}
    with pytest.raises(ValueError, match="quartic"):
        fit(DATA, **arguments)

    fitted = fit(DATA, custom_objects={"quartic": quartic}, **arguments)

    expected = train_alone(network(), DATA["x"], DATA["y"][:, None], 1, optimizer=sgd(), loss=quartic)
    assert_same_weights(fitted.getModel(), expected)
    assert fitted.getCustomObjects()["quartic"] is quartic


def test_frozen_layers_stay_and_excluded_weights_do_not_decay(fit):
    def make():
        keras.utils.set_random_seed(0)
        model, optimizer = network(layers.Dense(2)), keras.optimizers.AdamW(0.1, weight_decay=2.0)
        model.layers[0].trainable = False
        optimizer.exclude_from_weight_decay([model.layers[1].kernel], ["bias"])
        return model, optimizer

    model, optimizer = make()
    trained = fit(DATA, model=model, optimizer=optimizer, loss="mse", epochs=3, batch_size=8).getModel()

    assert_same_weights(trained.layers[0], model.layers[0], 0)
    model, optimizer = make()
    assert_same_weights(trained, train_alone(model, DATA["x"], DATA["y"], 3, optimizer=optimizer, loss="mse"))


def test_backward_passes_per_step_gives_the_update_of_one_larger_batch(fit):
    fitted = fit(DATA, model=network(), optimizer=sgd(), loss="mse", batch_size=4, backward_passes_per_step=2)

    expected = train_alone(network(), DATA["x"], DATA["y"], 1, optimizer=sgd(), loss="mse")
    assert_same_weights(fitted.getModel(), expected)


class TwoOptimizers(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.first, self.second = layers.Dense(2), layers.Dense(1)

    def compile(self, optimizer):
        super().compile(optimizer=optimizer)
        self.second_optimizer = keras.optimizers.SGD(0.01)

    def call(self, x):
        return self.second(self.first(x))

    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            error = ops.mean((self(data[0]) - data[1]) ** 2)
        for optimizer, layer in ((self.optimizer, self.first), (self.second_optimizer, self.second)):
            optimizer.apply(tape.gradient(error, layer.trainable_weights), layer.trainable_weights)
        return {"error": error}


@pytest.mark.filterwarnings("ignore:`compile\\(\\)` was not called")
def test_a_model_with_its_own_compile_and_train_step_needs_no_loss_and_resumes(fit):
    model, path = TwoOptimizers(), fit.write(DATA)
    model(DATA["x"])

    for _ in range(2):
        fitted = fit(path, model=model, optimizer=sgd(momentum=0.9), batch_size=8, run_id="own")

    expected = train_alone(model, DATA["x"], DATA["y"][:, None], 2, optimizer=sgd(momentum=0.9))
    assert_same_weights(fitted.getModel(), expected)
    assert list(fitted.getHistory()) == ["error"]


def test_mixed_precision_trains_under_loss_scaling(fit):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = network()
    finally:
        keras.config.set_dtype_policy("float32")

    trained = fit(DATA, model=model, optimizer=sgd(), loss="mse", epochs=3).getModel()

    assert isinstance(trained.optimizer, keras.optimizers.LossScaleOptimizer)
    assert trained.layers[0].compute_dtype == "float16"
    assert distance(trained, model) > 1e-3


def test_a_float64_model_gets_every_digit(fit):
    model = keras.Sequential([keras.Input((1,), dtype="float64"), layers.Dense(1, dtype="float64")])
    model.set_weights([np.ones((1, 1)), np.array([-1.0])])
    loss = keras.losses.MeanAbsoluteError(dtype="float64")

    history = fit({"x": [1 + 1e-9], "y": [0.0]}, model=model, optimizer=sgd(), loss=loss).getHistory()

    assert history["loss"] == pytest.approx([1e-9], rel=1e-3)


def test_ids_above_two_to_the_24_reach_a_lookup_layer_unchanged(fit):
    ids = [2**40, 2**40 + 1]
    model = keras.Sequential(
        [
            keras.Input((), dtype="int64"),
            layers.IntegerLookup(vocabulary=ids),
            layers.Embedding(3, 1, embeddings_initializer="zeros"),
        ]
    )

    fitted = fit({"x": ids, "y": [1.0, -1.0]}, model=model, optimizer=sgd(), loss="mse", batch_size=2)

    assert fitted.getModel().get_weights()[0].ravel().tolist() == [0, 0.5, -0.5]


def test_a_later_transform_sends_the_same_bytes_unless_the_network_has_changed():
    trained = network(layers.Dropout(0.5))
    trained.compile("adam", "mse")
    model = KerasModel(model=trained, feature_columns=["x"], label_columns=["y"])
    first = model._packed_scorer().digest

    time.sleep(2)  # A zip file's times have steps of 2 s.

    assert model._packed_scorer().digest == first
    trained.layers[0].bias.assign(np.ones(4))
    assert model._packed_scorer().digest != first
