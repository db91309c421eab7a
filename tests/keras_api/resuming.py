"""A short fit with every kind of state, and ways to interrupt it. Both back ends' tests use it."""

import random

import keras
import numpy as np
import pytest
from keras import layers

from horovod_spark_ext.keras import BestModelCheckpoint
from horovod_spark_ext.keras.callbacks import LearningRateScheduleCallback, LearningRateWarmupCallback
from tests.keras_api.fitting import network, rows

STEPS = 3


class Unseeded(keras.Layer):
    def call(self, x, training=False):
        return x + keras.random.normal(keras.ops.shape(x), stddev=0.1, dtype=x.dtype) if training else x


class Jitter(keras.callbacks.Callback):
    """Moves BatchNorm's mean by Python's and NumPy's generators, the batch's number and its own count."""

    count = 0

    def move(self, amount):
        mean = self.model.non_trainable_weights[0]  # Trained weights must not differ between ranks.
        mean.assign(mean + 0.01 * amount)

    def on_train_begin(self, logs=None):
        self.move(1)

    def on_epoch_begin(self, epoch, logs=None):
        self.count += 1
        self.move(random.random())

    def on_train_batch_begin(self, batch, logs=None):
        self.count += 1
        self.move(random.random() + np.random.normal() + batch + self.count)

    def state_dict(self):
        return {"count": np.int64(self.count)}

    def load_state_dict(self, state):
        self.count = state["count"]


class FailsBefore(keras.callbacks.Callback):
    """`step` counts from 0 over the whole fit."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if self.epoch * self.params["steps"] + batch == self.step:
            raise RuntimeError("the power went")


def noisy_layers():
    return layers.Dropout(0.3), Unseeded(), layers.BatchNormalization(momentum=0.5)


def eventful(*callbacks, epochs=2):
    return {
        "model": network(*noisy_layers()),
        "optimizer": keras.optimizers.SGD(0.1, momentum=0.5),
        "loss": "binary_crossentropy",
        "metrics": [keras.metrics.AUC(name="auc")],
        "batch_size": 4,
        "train_steps_per_epoch": STEPS,
        "epochs": epochs,
        "callbacks": [
            *callbacks,
            Jitter(),
            LearningRateWarmupCallback(warmup_epochs=1),
            LearningRateScheduleCallback(None, 0.7, start_epoch=1, end_epoch=2),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9),
        ],
    }


def everything(fitted):
    """Plain data, in which two fits are equal only if every bit is."""
    model = fitted.getModel()
    return {
        "variables": [each.numpy().tolist() for each in (*model.weights, *model.optimizer.variables)],
        "history": fitted.getHistory(),
        "epoch metrics": fitted.getEpochMetrics(),
    }


def whole_and_resumed(fit, arguments, interruptions, every=1):
    """An undisturbed fit with no checkpoint inside an epoch, and one that fails before each of those steps.

    `arguments(*callbacks)` gives the estimator's. The 20 rows make epochs that end inside a pass.
    """
    paths = fit.write(rows(20)), fit.write(rows(6, 1))
    more = {"run_id": f"cut-{paths[0].stem}", "checkpoint_every_n_steps": every}
    for step in interruptions:
        with pytest.raises(Exception, match="the power went"):
            fit(*paths, **arguments(FailsBefore(step)), **more)
    return fit(*paths, **arguments()), fit(*paths, **arguments(), **more)


def stopping(*callbacks):
    """Only the first epoch counts as an improvement for EarlyStopping, so the third is the last."""
    early = keras.callbacks.EarlyStopping(patience=2, min_delta=9)
    best = BestModelCheckpoint("val_loss", mode="max")
    return {**eventful(*callbacks, early, epochs=9), "checkpoint_callback": best}
