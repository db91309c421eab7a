"""The network of the seeded Keras fits, which shows its batches to the witness."""

import keras
import numpy as np

from horovod_spark_ext.keras import KerasEstimator
from tests.chaos.seeded import witness


class Shown(keras.layers.Layer):
    def __init__(self, folder, **options):
        super().__init__(**options)
        self.folder = folder

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        def show(rows):
            witness.see(self.folder, rows[:, 0].tolist(), bool(training))
            return rows

        if keras.config.backend() == "torch":
            return show(x)
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(show, [x], x.dtype), x.shape)


def estimator(fit, folder, **params):
    keras.utils.set_random_seed(0)
    layers = [Shown(folder), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    return KerasEstimator(
        model=keras.Sequential([keras.Input((3,)), *layers]),
        optimizer=keras.optimizers.SGD(0.01, 0.5),
        loss="mse",
        custom_objects={"Shown": Shown},
        **params,
    )


def weights(network):
    return np.concatenate([each.ravel() for each in network.get_weights()])
