"""Networks with known weights, for the tests of `transform`."""

import numpy as np

from tests.contract.frameworks import Torch


def outputs(df, column="y__output"):
    return [row[0] for row in df.select(column).collect()]


def frame(spark, schema, *columns):
    return spark.createDataFrame(list(zip(*columns, strict=True)), schema).coalesce(1)


def identity(framework, loss=None, *, sigmoid=False, **params):
    """An estimator that learns nothing, of a network whose output is its one input, or the sigmoid of it."""
    if framework.name == "keras":
        import keras

        layer = keras.layers.Dense(1, "sigmoid" if sigmoid else None, kernel_initializer="ones")
        network = keras.Sequential([keras.Input((1,)), layer])
        return framework.estimator(model=network, lr=0.0, loss=loss or "mse", **params)
    import torch

    network = torch.nn.Sequential(torch.nn.Linear(1, 1), *[torch.nn.Sigmoid()] * sigmoid)
    network[0].weight.data.fill_(1)
    network[0].bias.data.fill_(0)
    return plain(network, framework, loss, **params)


def plain(network, framework=None, loss=None, **params):
    """An estimator of a plain module that learns nothing."""
    import torch

    optimizer = torch.optim.SGD(network.parameters(), 0.0)
    return (framework or Torch()).estimator(
        model=network, optimizer=optimizer, loss=loss or torch.nn.MSELoss(), **params
    )


def module(function):
    """A torch module whose `forward` is the function, and which has a weight for an optimizer to hold."""
    import torch

    class Function(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.zero = torch.nn.Parameter(torch.zeros(()))

        def forward(self, *columns):
            return function(*columns) + self.zero

    return Function()


def linear(framework, model, x):
    weights = framework.weights(model.getModel())
    return (np.asarray(x) @ weights[:-1] + weights[-1]).tolist()
