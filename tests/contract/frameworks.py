"""One linear regression in each framework, and the same in NumPy."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.launch.jobs import InDriver

LR = 0.02
MOMENTUM = 0.5


class Framework:
    """`estimator` fits y = x . w + b from zeros, by SGD with momentum on the mean squared error."""

    def estimator(self, width=3, *, lr=LR, momentum=MOMENTUM, bias=True, dropout=0.0, **params):
        defaults = {
            "feature_cols": ["x"],
            "label_cols": ["y"],
            "batch_size": 4,
            "random_seed": 0,
            "verbose": 0,
            "collective": os.environ.get("TEST_COLLECTIVE"),
            "reader_engine": os.environ.get("TEST_READER"),
        }
        if "num_proc" not in params:
            defaults["backend"] = InDriver()
        return self.estimator_class()(**defaults | self.parts(width, lr, momentum, bias, dropout) | params)

    def model_class(self):
        return self.estimator_class()().get_model_class()


class Torch(Framework):
    name = "torch"

    def estimator_class(self):
        from horovod_spark_ext.torch import TorchEstimator

        return TorchEstimator

    def parts(self, width, lr, momentum, bias, dropout):
        import torch

        from tests.torch_api.networks import zero_linear

        model = zero_linear(width, bias, dropout)
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum)
        return {"model": model, "optimizer": optimizer, "loss": torch.nn.MSELoss()}

    def plain_parts(self):
        """A network that has no optimizer or loss of its own, and what it then needs."""
        return Torch.parts(self, 3, LR, MOMENTUM, True, 0.0)

    def normalized_parts(self, dropout=0.0):
        """The same with BatchNorm, whose statistics are not trained."""
        import torch

        from tests.torch_api.networks import zero_linear

        model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), zero_linear(3, True, dropout))
        return self.plain_parts() | {"model": model, "optimizer": torch.optim.SGD(model.parameters(), LR)}

    def weights(self, network):
        return np.concatenate([each.detach().numpy().ravel() for each in network.parameters()])

    def state(self, network):
        """The weights and the buffers."""
        return np.concatenate([each.numpy().ravel() for each in network.state_dict().values()])

    def dense(self, inputs, outputs, dropout=0.0):
        """A network with random weights, and its eval-mode function."""
        import torch

        network = torch.nn.Sequential(torch.nn.Linear(inputs, outputs), torch.nn.Dropout(dropout))
        weight, bias = (each.detach().numpy().copy() for each in network.parameters())
        return network, lambda x: x @ weight.T + bias


class Lightning(Torch):
    name = "lightning"

    def estimator_class(self):
        from horovod_spark_ext.lightning import LightningEstimator

        return LightningEstimator

    def parts(self, width, lr, momentum, bias, dropout):
        from tests.lightning_api.modules import Regression

        return {"model": Regression(width, lr, momentum, bias, dropout), "logger": False}


class Keras(Framework):
    name = "keras"

    def estimator_class(self):
        from horovod_spark_ext.keras import KerasEstimator

        return KerasEstimator

    def parts(self, width, lr, momentum, bias, dropout):
        import keras

        layers = [keras.layers.Dropout(dropout)] if dropout else []
        layers.append(keras.layers.Dense(1, use_bias=bias, kernel_initializer="zeros"))
        model = keras.Sequential([keras.Input((width,)), *layers])
        return {"model": model, "optimizer": keras.optimizers.SGD(lr, momentum), "loss": "mse"}

    def plain_parts(self):
        return {}

    def normalized_parts(self, dropout=0.0):
        import keras

        layers = self.parts(3, LR, MOMENTUM, True, dropout)["model"].layers
        return {"model": keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(), *layers])}

    def weights(self, network):
        return np.concatenate([each.ravel() for each in network.get_weights()])

    state = weights

    def dense(self, inputs, outputs, dropout=0.0):
        import keras

        layers = [keras.Input((inputs,)), keras.layers.Dense(outputs), keras.layers.Dropout(dropout)]
        network = keras.Sequential(layers)
        weight, bias = network.get_weights()
        return network, lambda x: x @ weight + bias


# Keras does not install on Python 3.10.
FRAMEWORKS = [Torch(), Lightning(), *([Keras()] if sys.version_info >= (3, 11) else [])]


def regression_rows(count, seed=0):
    """The first feature tells the rows apart: it is the row's number / 64."""
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)
    x[:, 0] = np.arange(count) / 64
    return x, (x @ [1.0, -2.0, 0.5] + 1).astype(np.float32)


def write_rows(folder, files=None, **columns):
    """`files` gives the rows of each row group of each file. Returns the folder's path."""
    table = pa.table(
        {
            name: list(values) if isinstance(values[0], np.ndarray) else values
            for name, values in columns.items()
        }
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    start = 0
    for number, groups in enumerate(files or [[len(table)]]):
        with pq.ParquetWriter(Path(folder) / f"{number}.parquet", table.schema) as writer:
            for rows in groups:
                writer.write_table(table.slice(start, rows))
                start += rows
    assert start == len(table)
    return str(folder)


def numpy_sgd(batches, x, y, lr=LR, momentum=MOMENTUM):
    """The weights, then the bias, after one process has trained on these lists of row numbers."""
    design = np.c_[x, np.ones(len(x))].astype(np.float64)
    weights, velocity = np.zeros(design.shape[1]), 0
    for rows in batches:
        velocity = momentum * velocity + 2 * design[rows].T @ (design[rows] @ weights - y[rows]) / len(rows)
        weights = weights - lr * velocity
    return weights


def squared_errors(weights, x, y):
    return (x @ weights[:-1] + weights[-1] - y) ** 2
