"""Whole programs: DataFrames in, `transform` out, with `save` and `load` between."""

import runpy
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from pyspark.ml.linalg import Vectors, VectorUDT

from horovod_spark_ext.keras import BestModelCheckpoint, KerasEstimator, KerasModel
from tests.keras_api.fitting import InDriver, assert_same_weights, distance

EXAMPLE = Path(__file__).parents[2] / "examples" / "keras_transfer_learning.py"
XOR = [([0.0, 0.0], 0.0), ([0.0, 1.0], 1.0), ([1.0, 0.0], 1.0), ([1.0, 1.0], 0.0)]


@pytest.fixture
def xor(spark):
    data = [(Vectors.dense(x), y, 0.5 + index) for index, (x, y) in enumerate(XOR)]
    return spark.createDataFrame(data, ["x", "y", "weight"])


def xor_network():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((2,)), layers.Dense(8, "tanh"), layers.Dense(1, "sigmoid")])


def stacked(rows, name):
    return np.array([row[name].toArray() if hasattr(row[name], "toArray") else row[name] for row in rows])


@pytest.fixture(scope="module")
def transferred(spark, tmp_path_factory):
    # Two workers, fitted first on fewer partitions than that and then on more.
    main = runpy.run_path(str(EXAMPLE))["main"]
    return main(spark, str(tmp_path_factory.mktemp("transfer")), rows=300, workers=2, partitions=(1, 7))


def local_prediction(model, rows):
    return model.getModel().predict([stacked(rows, name) for name in model.getFeatureColumns()], verbose=0)


@pytest.mark.parametrize("partitions", [1, 6, 7, 8, 200])
@pytest.mark.release
def test_the_new_head_scores_every_row_as_local_predict_does(transferred, partitions):
    _, regressor, test = transferred

    scored = regressor.transform(test.repartition(partitions)).collect()

    assert sorted(row.visit for row in scored) == sorted(row.visit for row in test.collect())
    expected = local_prediction(regressor, scored)[:, 0]
    np.testing.assert_allclose(stacked(scored, "spend__output"), expected, atol=1e-4)
    assert np.mean((expected - stacked(scored, "spend")) ** 2) < stacked(scored, "spend").var() / 2


@pytest.mark.release
def test_the_loaded_model_keeps_both_heads_and_its_frozen_body_is_not_trained_again(transferred):
    pretrained, regressor, test = transferred

    scored = pretrained.transform(test).collect()

    reconstruction, segment = local_prediction(pretrained, scored)
    np.testing.assert_allclose(stacked(scored, "readings__output"), reconstruction, atol=1e-4)
    np.testing.assert_allclose(stacked(scored, "segment__output"), segment, atol=1e-4)
    assert np.mean(segment.argmax(axis=1) == stacked(scored, "segment")) > 0.7
    assert_same_weights(*(each.getModel().get_layer("code") for each in (pretrained, regressor)), 0)


@pytest.mark.release
def test_a_convolutional_model_takes_a_64_value_vector_and_a_vector_label(spark, fit):
    data = [(Vectors.dense(np.repeat(x, 32)), Vectors.dense([1 - y, y])) for x, y in XOR]
    frame = spark.createDataFrame(data, ["x", "y"])
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3, activation="tanh"),
            layers.Flatten(),
            layers.Dense(2, "softmax"),
        ]
    )
    estimator = fit.estimator(
        model=model,
        optimizer=keras.optimizers.Adam(0.03),
        loss="categorical_crossentropy",
        batch_size=4,
        train_steps_per_epoch=150,
    )

    fitted = estimator.fit(frame).setOutputCols(["label_prob"])
    result = fitted.transform(frame)

    scored = result.collect()
    assert result.schema["label_prob"].dataType == VectorUDT()
    expected = fitted.getModel()(stacked(scored, "x").reshape(-1, 8, 8, 1))
    np.testing.assert_allclose(stacked(scored, "label_prob"), expected, atol=1e-5)
    assert stacked(scored, "label_prob").round().tolist() == stacked(scored, "y").tolist()
    with pytest.raises(ValueError, match="already exist"):
        fitted.transform(result)


def test_batches_of_one_weighted_row_train_while_a_callback_counts_the_epochs(xor, fit, capsys):
    model = xor_network()
    counter = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: print("epoch", epoch, "step", int(model.optimizer.iterations))
    )

    fitted = fit.estimator(
        model=model,
        optimizer=keras.optimizers.SGD(0.0),
        loss="mse",
        batch_size=1,
        input_shapes=[[2]],
        sample_weight_col="weight",
        epochs=3,
        callbacks=[counter],
    ).fit(xor)

    assert capsys.readouterr().out.splitlines() == ["epoch 0 step 4", "epoch 1 step 8", "epoch 2 step 12"]
    x, y = map(np.array, zip(*XOR, strict=True))
    expected = np.mean((model(x).numpy()[:, 0] - y) ** 2 * (0.5 + np.arange(4)))
    assert fitted.getHistory()["loss"] == pytest.approx([expected] * 3)
    assert counter.model is None
    assert not model.compiled


def test_a_saved_estimator_fits_as_the_original_does(xor, fit, tmp_path):
    estimator = fit.estimator(
        model=xor_network(),
        optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 10)),
        loss=lambda y, predicted: keras.ops.abs(y - predicted),
        metrics=[keras.metrics.AUC(name="area")],
        checkpoint_callback=BestModelCheckpoint("loss"),
        epochs=3,
    )
    estimator.save(str(tmp_path / "estimator"))

    loaded = KerasEstimator.load(str(tmp_path / "estimator"))
    fitted = loaded.fit(xor, params={loaded.backend: InDriver(), loaded.store: fit.store})

    original = estimator.fit(xor)
    assert (loaded.getStore(), loaded.getBackend()) == (None, None)
    assert fitted.getHistory() == original.getHistory()
    assert set(fitted.getHistory()) == {"loss", "area"}
    assert_same_weights(fitted.getModel(), original.getModel(), 0)
    assert distance(fitted.getModel(), estimator.getModel()) > 0.01


def test_a_lookup_layer_survives_fit_save_and_load_in_a_native_file(spark, fit, tmp_path):
    frame = spark.createDataFrame([("red", 1.0), ("grün", -1.0), ("blue", 3.0)], ["x", "y"])
    lookup = layers.StringLookup()
    lookup.adapt(["red", "grün", "blue"])
    embedding = layers.Embedding(4, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, embedding, layers.Flatten()])
    # At this rate one step of three rows puts each embedding on its label.
    estimator = fit.estimator(model=model, optimizer=keras.optimizers.SGD(1.5), loss="mse", batch_size=3)

    estimator.fit(frame).save(str(tmp_path / "model"))
    loaded = KerasModel.load(str(tmp_path / "model"))

    scored = loaded.transform(frame.union(spark.createDataFrame([("unseen", 0.0)]))).collect()
    assert stacked(scored, "y__output") == pytest.approx([1, -1, 3, 0], abs=1e-6)
    (chunk,) = spark.read.parquet(str(tmp_path / "model" / "model.keras")).collect()
    (tmp_path / "native.keras").write_bytes(chunk.data)
    assert zipfile.is_zipfile(tmp_path / "native.keras")
    native = keras.models.load_model(tmp_path / "native.keras")
    assert native.layers[0].get_vocabulary() == lookup.get_vocabulary()


def test_a_model_made_from_a_network_scores_under_its_floatx_in_inference_mode(spark):
    class Third(layers.Layer):
        def call(self, x):
            third = keras.ops.ones_like(x, keras.config.floatx()) / 3
            return keras.ops.cast(third, "float64") * keras.ops.cast(x, "float64")

    network = keras.Sequential([keras.Input((1,)), layers.Dropout(0.5), Third()])
    frame = spark.createDataFrame([(1.0,)] * 5, ["x"])

    def scores(**parameters):
        model = KerasModel(
            model=network, feature_columns=["x"], label_columns=["y"], batch_size=2, **parameters
        )
        return {row.y__output for row in model.transform(frame).collect()}

    assert scores(_floatx="float64") == {1 / 3}
    assert scores() == {float(np.float32(1 / 3))}
