"""What cannot work fails on the driver, with its cause."""

import keras
import numpy as np
import pytest
from keras import layers

from horovod_spark_ext.keras import BestModelCheckpoint
from horovod_spark_ext.keras.callbacks import LearningRateWarmupCallback
from horovod_spark_ext.keras.datamodule import NVTabularDataModule
from horovod_spark_ext.keras.scorer import Settings
from tests.keras_api.fitting import InDriver, network, rows

DATA = {
    **rows(8),
    "wide": np.ones((8, 5), "float32"),
    "text": ["a"] * 8,
    "id": np.full(8, 2**24 + 1),
    "huge": np.full(8, 2**31),
    "double_id": np.full(8, 2.0**24 + 1),
    "half": np.full(8, 0.5),
}


class NeverRuns(InDriver):
    def run(self, *arguments, **keywords):
        raise AssertionError("A worker was started.")


class Margin(keras.Loss):
    def __init__(self, margin=1.0, **arguments):
        super().__init__(**arguments)
        self.margin = margin

    def call(self, y, predicted):
        return keras.ops.relu(self.margin - y * predicted)


class NoConfig(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1


class NeedsThree(keras.Model):
    def call(self, x):
        return keras.ops.matmul(x, keras.ops.ones((3, 1)))


class Forgetful(keras.Model):
    def __init__(self, rate=0.1):
        super().__init__()
        self.dropout, self.head = layers.Dropout(rate), layers.Dense(1)

    def call(self, x):
        return self.head(self.dropout(x))


def dense(shape, units=1, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), layers.Dense(units)])


def decay():
    return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))


CASES = {
    "too many features": (lambda: {"feature_cols": ["x", "wide"]}, r"1 inputs.*\[batch, 3\].*'x', 'wide'"),
    "too many labels": (lambda: {"label_cols": ["y", "half"]}, r"1 outputs.*\[batch, 1\].*'y', 'half'"),
    "feature shape": (lambda: {"feature_cols": ["wide"]}, r"'wide' has shape \[batch, 5\].*\[batch, 3\]"),
    "label shape": (lambda: {"label_cols": ["wide"]}, r"'wide' has shape \[batch, 5\].*\[batch, 1\]"),
    "label that would broadcast": (
        lambda: {"model": dense((3,), 4)},
        r"'y' has shape \[batch\].*\[batch, 4\]",
    ),
    "label for a custom loss": (
        lambda: {"model": dense((3,), 4), "label_cols": ["wide"], "loss": Margin()},
        r"'wide' \(float32, shape \[batch, 5\]\).*\[batch, 4\]",
    ),
    "subclassed model": (
        lambda: {"model": NeedsThree(), "feature_cols": ["wide"]},
        r"(?s)'wide' \(float32, shape \[batch, 5\]\).*\[3,1\]",
    ),
    "input_shapes": (lambda: {"input_shapes": [[-1, 2, 2]]}, r"'x'.*\(3,\).*input_shapes"),
    "label_shapes": (lambda: {"label_shapes": [[2]]}, r"'y'.*label_shapes"),
    "text": (lambda: {"model": dense((1,)), "feature_cols": ["text"]}, "'text' holds text.*float32"),
    "numbers for text": (
        lambda: {"model": keras.Sequential([keras.Input((3,), dtype="string"), layers.Hashing(4)])},
        "'x' holds float32.*string",
    ),
    "id for a float": (lambda: {"model": dense((1,)), "feature_cols": ["id"]}, "'id'.*16777217.*float32"),
    "id too large": (
        lambda: {"model": dense((1,), dtype="int32"), "feature_cols": ["huge"]},
        "'huge'.*2147483648.*int32",
    ),
    "id read as a float": (
        lambda: {"model": dense((1,), dtype="int64"), "feature_cols": ["double_id"]},
        "'double_id'.*column_dtypes",
    ),
    "fraction for an id": (lambda: {"model": dense((1,), dtype="int64"), "feature_cols": ["half"]}, "0.5"),
    "not a model": (lambda: {"model": layers.Dense(1)}, "must be a Keras 3 model"),
    "no optimizer": (lambda: {"optimizer": None}, "needs an optimizer"),
    "not an optimizer": (lambda: {"optimizer": keras.optimizers.SGD}, "optimizer must be"),
    "no loss": (lambda: {"loss": None}, "needs a loss"),
    "loss that forgets an argument": (lambda: {"loss": Margin(2.0)}, r"Margin.margin is 2.0.*get_config"),
    "model that forgets an argument": (lambda: {"model": Forgetful(0.5)}, "'rate': 0.5.*0.1.*get_config"),
    "schedule with no config": (lambda: {"optimizer": keras.optimizers.SGD(NoConfig())}, "get_config"),
    "warm-up of a schedule": (
        lambda: {"optimizer": decay(), "callbacks": [LearningRateWarmupCallback()]},
        "not a schedule",
    ),
    "two accumulations": (
        lambda: {
            "optimizer": keras.optimizers.SGD(gradient_accumulation_steps=3),
            "backward_passes_per_step": 2,
        },
        "gradient_accumulation_steps=3",
    ),
    "not a callback": (lambda: {"callbacks": [print]}, "must be a keras.callbacks.Callback"),
    "not a checkpoint": (lambda: {"checkpoint_callback": "best"}, "checkpoint_callback must be"),
    "two choosers": (
        lambda: {"checkpoint_callback": BestModelCheckpoint(), "callbacks": [BestModelCheckpoint("loss")]},
        "Only one callback",
    ),
    "BackupAndRestore": (lambda: {"callbacks": [keras.callbacks.BackupAndRestore("unused")]}, "run_id"),
    "NVTabular": (lambda: {"data_module": NVTabularDataModule}, "does not offer NVTabular"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fit_that_cannot_work_is_refused_before_any_worker_starts(fit, case):
    arguments, message = CASES[case]
    usual = {"model": network(), "optimizer": "sgd", "loss": "mse", "backend": NeverRuns()}

    with pytest.raises(ValueError, match=message):
        fit(DATA, **{**usual, **arguments()})


def test_axes_are_never_silently_reordered(fit):
    model = keras.Sequential([keras.Input((3, 2)), layers.Flatten(), layers.Dense(1)])
    data = {"x": np.ones((2, 6), "float32"), "y": [0.0, 1.0]}

    with pytest.raises(ValueError, match=r"\[batch, 2, 3\] after input_shapes.*\[batch, 3, 2\]"):
        fit(data, model=model, optimizer="sgd", loss="mse", input_shapes=[[2, 3]])


def test_a_process_with_another_back_end_says_so():
    with pytest.raises(RuntimeError, match=r"'torch' back end.*already imported Keras with 'tensorflow'"):
        Settings("torch", "float32", "float32", "off").import_keras()
