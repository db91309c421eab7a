"""Preprocessing layers are adapted to the training rows. The expected states come from NumPy."""

from collections import Counter

import keras
import numpy as np
import pytest
from keras import layers

from data_loaders.numpy_data_loaders import NumpyDataLoader
from horovod_spark_ext.common.backend import LocalBackend

WORDS = np.array(["red", "green", "blue", "grün"])


def table(count, seed=0, shift=0.0):
    """Rows in the order of `x`, so that no batch stands for all."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.normal([1e3, -5, 0], [30, 0.1, 1], (count, 3)), axis=0).astype("float32") + shift
    words = rng.choice(WORDS, (count, 2), p=[0.5, 0.3, 0.15, 0.05])
    return {
        "x": x,
        "word": words[:, 0],
        "text": np.array([" ".join(each).title() for each in words]),
        "id": rng.geometric(0.6, count) * 1000,
        "y": rng.normal(size=count),
    }


def by_frequency(values):
    return [each for each, _ in sorted(Counter(values).items(), key=lambda item: item[::-1], reverse=True)]


def compiled(model):
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def normalized(**arguments):
    return compiled(keras.Sequential([keras.Input((3,)), layers.Normalization(**arguments), layers.Dense(1)]))


def assert_moments(layer, values, axis=0):
    mean, variance, _ = layer.get_weights()
    np.testing.assert_allclose(mean, values.astype("float64").mean(axis), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(variance, values.astype("float64").var(axis), rtol=1e-4)


def every_kind():
    x = keras.Input((3,), name="x")
    word, text = (keras.Input((1,), dtype="string", name=name) for name in ("word", "text"))
    ids = keras.Input((1,), dtype="int64", name="id")
    inner = keras.Sequential([layers.Rescaling(2.0), layers.Normalization(name="first")], name="inner")
    standard = inner(x)
    encoded = {"max_tokens": 8, "pad_to_max_tokens": True}
    parts = [
        layers.Normalization(name="second")(keras.ops.square(standard)),
        layers.Discretization(num_bins=4, output_mode="count", name="bins")(standard[:, :1]),
        layers.StringLookup(output_mode="one_hot", name="words", **encoded)(word),
        layers.Embedding(4, 2)(layers.IntegerLookup(max_tokens=4, name="ids")(ids)),
        layers.Embedding(8, 2)(layers.TextVectorization(8, output_sequence_length=2, name="tokens")(text)),
    ]
    joined = layers.concatenate([layers.Flatten()(keras.ops.cast(each, "float32")) for each in parts])
    return compiled(keras.Model([x, word, text, ids], layers.Dense(1)(joined)))


ALL = {"feature_cols": ["x", "word", "text", "id"], "train_steps_per_epoch": 1}


def assert_every_kind(network, rows):
    x = rows["x"].astype("float64")
    standard = (x - x.mean(0)) / x.std(0)
    assert_moments(network.get_layer("inner").get_layer("first"), 2 * x)
    assert_moments(network.get_layer("second"), standard**2)
    shares = [(standard[:, 0] < each).mean() for each in network.get_layer("bins").bin_boundaries]
    np.testing.assert_allclose(shares, [0.25, 0.5, 0.75], atol=0.02)
    assert network.get_layer("words").get_vocabulary(False) == by_frequency(rows["word"])
    assert network.get_layer("ids").get_vocabulary(False) == by_frequency(rows["id"])[:3]
    assert network.get_layer("tokens").get_vocabulary(False) == by_frequency(
        " ".join(rows["text"]).lower().split()
    )


@pytest.mark.release
def test_nested_and_chained_layers_learn_from_the_training_rows_and_a_continued_run_keeps_that(fit):
    rows, other, given = table(9000), table(50, seed=1, shift=100), every_kind()
    other["word"][:], other["id"][:] = "new", 7
    assert_every_kind(fit(rows, other, model=given, run_id="run", **ALL).getModel(), rows)
    assert not given.get_layer("words").get_vocabulary(False)
    assert not given.get_layer("second").get_weights()[0].any()

    assert_every_kind(fit(other, model=given, run_id="run", **ALL).getModel(), rows)


@pytest.mark.release
def test_three_workers_train_with_the_same_states(fit):
    rows = table(500)
    assert_every_kind(fit(rows, model_fn=every_kind, backend=LocalBackend(3), **ALL).getModel(), rows)


class Shared(keras.Model):
    """It is not built, and has one layer for two inputs and another behind trained weights."""

    def __init__(self, first=None, **arguments):
        super().__init__(**arguments)
        self.both = layers.Normalization(axis=None) if first is None else first
        self.hidden, self.late = layers.Dense(2, trainable=False), layers.Normalization()
        self.head = layers.Dense(1)

    def call(self, x):
        joined = keras.ops.concatenate([self.both(x[:, :1]), self.both(x[:, 1:2])], axis=1)
        return self.head(self.late(self.hidden(joined)))


def test_a_subclassed_model_is_adapted_after_the_transformation(fit):
    rows = table(300)

    def halve(batch):
        return batch | {"x": batch["x"] / 2}

    for data in (rows, table(20, shift=9)):
        arguments = {"loss": "mse", "optimizer": "sgd", "batch_transformation_fn": halve, "run_id": "run"}
        trained, x = fit(data, model=Shared(), **arguments).getModel(), rows["x"][:, :2] / 2
        assert_moments(trained.both, x, axis=None)
        assert_moments(trained.late, (x - x.mean()) / x.std() @ trained.hidden.get_weights()[0])


@pytest.mark.release
def test_a_state_that_the_user_gave_stays(fit):
    rows, earlier = table(40), table(40, shift=5)["x"]
    given = normalized()
    given.layers[0].adapt(earlier)
    assert_moments(fit(rows, model=given).getModel().layers[0], earlier)
    assert fit(rows, model=normalized(mean=1e3, variance=1e6)).getModel().layers[0].input_mean == 1e3

    base = keras.Sequential([keras.Input((3,)), layers.Normalization(), layers.Dense(2, "tanh")])
    base.trainable = False
    trained = fit(rows, model=compiled(keras.Sequential([keras.Input((3,)), base, layers.Dense(1)])))
    assert not trained.getModel().layers[0].layers[0].get_weights()[0].any()


class Piped(Shared):
    """On TensorFlow, Keras fails to build it when it is loaded."""

    def __init__(self, **arguments):
        super().__init__(layers.Pipeline([layers.Normalization(axis=None)]), **arguments)


@pytest.mark.release
@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="Only TensorFlow builds in a graph.")
@pytest.mark.filterwarnings("ignore:Model .* had a build config")
def test_a_model_that_would_lose_its_weights_is_refused(fit):
    with pytest.raises(ValueError, match="Give it a build method"):
        fit(table(40), model=Piped(), loss="mse", optimizer="sgd")


class OwnLoader(NumpyDataLoader):
    pass


class Unused(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.unused, self.head = layers.Discretization(num_bins=2), layers.Dense(1)

    def call(self, x):
        return self.head(x)


class MakesItLate(layers.Layer):
    def build(self, shape):
        self.inner = layers.Normalization()
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)


def test_a_layer_that_cannot_be_adapted_is_refused(fit):
    rows, arguments = table(8), {"loss": "mse", "optimizer": "sgd"}
    open_width = keras.Sequential([layers.IntegerLookup(output_mode="one_hot"), layers.Dense(1)])
    for message, parameters in {
        "invert=True": {"model": normalized(invert=True)},
        "pad_to_max_tokens=True": {"model": open_width, "feature_cols": ["id"]},
        "idf weights": {"model": keras.Sequential([layers.IntegerLookup(output_mode="tf_idf")])},
        "your own loader": {"model": normalized(), "data_loader_class": OwnLoader},
        "does not call it": {"model": Unused()},
        "Build the model": {"model": keras.Sequential([MakesItLate(), layers.Dense(1)])},
    }.items():
        with pytest.raises(ValueError, match=f"has not been adapted.*{message}"):
            fit(rows, **arguments, **parameters)
    rows["x"][3, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        fit(rows, model=normalized())
