"""Linear classifiers that start from zeros in each framework, and the same descent in NumPy."""

import numpy as np
import torch
from torch import nn

from tests.launch.jobs import InDriver

LR = 0.5
ACTIVATIONS = {
    None: nn.Identity,
    "sigmoid": nn.Sigmoid,
    "softmax": lambda: nn.Softmax(1),
    "log_softmax": lambda: nn.LogSoftmax(1),
}


def torch_network(width, activation=None):
    linear = nn.Linear(2, width)
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(linear, ACTIVATIONS[activation]())


def keras_network(width, activation=None):
    import keras

    dense = keras.layers.Dense(width, activation, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((2,)), dense, keras.layers.Flatten()])


def estimator(framework, width=None, activation=None, **params):
    """With a `width`, it descends by plain SGD on whole batches."""
    defaults = {"feature_cols": ["x"], "label_cols": ["y"], "task": "classification", "batch_size": 24}
    defaults |= {"verbose": 0, "random_seed": 0} | ({} if "num_proc" in params else {"backend": InDriver()})
    if framework.name == "lightning":
        defaults["logger"] = False
    if width and framework.name == "keras":
        import keras

        defaults |= {"model": keras_network(width, activation), "optimizer": keras.optimizers.SGD(LR)}
    elif width:
        network = torch_network(width, activation)
        defaults |= {"model": network, "optimizer": torch.optim.SGD(network.parameters(), LR)}
    return framework.estimator_class()(**defaults | params)


def rows(classes, count=24, seed=0):
    """Features that tell the classes apart, though not always, and indices of which 0 is the most common."""
    random = np.random.default_rng(seed)
    indices = np.arange(count) % (classes + 1) % classes
    angles = 2 * np.pi * indices / classes
    x = np.c_[np.cos(angles), np.sin(angles)] + random.normal(0, 0.8, (count, 2))
    return x.astype(np.float32), indices


def probabilities(weights, x):
    logits = np.c_[x, np.ones(len(x))] @ weights
    logits = np.c_[np.zeros(len(x)), logits] if logits.shape[1] == 1 else logits
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def descend(x, soft_labels, width, steps, row_weights=1.0):
    """The weights after steps on the mean of each row's cross-entropy times its weight."""
    weights, design = np.zeros((3, width)), np.c_[x, np.ones(len(x))]
    for _ in range(steps):
        errors = (probabilities(weights, x) - soft_labels)[:, -width:] * np.reshape(row_weights, (-1, 1))
        weights -= LR * design.T @ errors / len(x)
    return weights
