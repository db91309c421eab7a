"""Keras's `model_fn`."""

import keras
import numpy as np
import pytest
from keras import layers

from horovod_spark_ext.keras import KerasEstimator
from horovod_spark_ext.launch.failure import WorkerError
from tests.keras_api.fitting import assert_same_weights, distance, eager, rows, train_alone


def build(columns, activation="tanh"):
    inputs = {
        name: keras.Input(each.shape, dtype=each.dtype, name=name) for name, each in columns.features.items()
    }
    model = keras.Model(inputs, layers.Dense(columns["y"].size)(layers.Dense(4, activation)(inputs["x"])))
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def test_model_fn_gets_the_columns_in_keras_types(fit):
    def show(columns):
        raise LookupError(columns)

    data = rows(4) | {"id": np.arange(4), "word": np.array(list("abcd"))}
    with pytest.raises(LookupError) as raised:
        fit(data, model_fn=show, feature_cols=["word", "x", "id"], optimizer="sgd", loss="mse")
    [columns] = raised.value.args
    assert [(name, each.dtype, each.shape) for name, each in columns.features.items()] == [
        ("word", "string", ()),
        ("x", "float32", (3,)),
        ("id", "int64", ()),
    ]
    assert list(columns.labels) == ["y"]


@pytest.mark.release
def test_the_built_network_trains_as_it_does_alone(fit):
    data = rows(8)
    trained = fit(data, model_fn=eager, batch_size=8, epochs=2).getModel()
    assert_same_weights(trained, train_alone(eager(), data["x"], data["y"], 2, optimizer="sgd", loss="mse"))


@pytest.mark.release
def test_the_seed_decides_the_first_weights(fit):
    first, again, other = (fit(rows(8), model_fn=build, random_seed=seed).getModel() for seed in (1, 1, 2))
    assert distance(first, again) == 0 < distance(first, other)


@pytest.mark.release
def test_a_saved_estimator_continues_its_run_and_refuses_another_network(fit, spark, tmp_path):
    data = fit.write(rows(8))
    fit(data, model_fn=build, run_id="run")
    fit.estimator(model_fn=build, run_id="run").save(str(tmp_path / "saved"))
    loaded = KerasEstimator.load(str(tmp_path / "saved"))
    again = fit(data, model_fn=loaded.getModelFn(), run_id="run")
    assert_same_weights(again.getModel(), fit(data, model_fn=build, epochs=2).getModel())
    with pytest.raises(WorkerError, match="another network"):
        fit(data, model_fn=lambda columns: build(columns, "relu"), run_id="run")


def test_mistakes_are_refused(fit):
    with pytest.raises(ValueError, match="already built"):
        fit.estimator(model_fn=eager())
    for message, parameters in {
        "not both": {"model_fn": build, "model": eager()},
        "must return a Keras 3 model": {"model_fn": lambda: layers.Dense(1)},
        "needs a loss": {"model_fn": lambda: keras.Sequential([layers.Dense(1)]), "optimizer": "sgd"},
    }.items():
        with pytest.raises(ValueError, match=message):
            fit(rows(4), **parameters)
