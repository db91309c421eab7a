"""Fits on Parquet written by pyarrow, so that most tests need neither Spark nor a worker process."""

import itertools
import os

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from horovod_spark_ext.common.store import Store


class InDriver:
    def num_processes(self):
        return 1

    def run(self, fn, args=(), kwargs=None, env=None):
        self.env = env
        return [fn(*args)]


class Fitter:
    """`fit(columns, val=columns, **parameters)`, with one store for all its fits."""

    def __init__(self, folder):
        self.folder = folder
        self.store = Store.create(str(folder / "store"))
        self._numbers = itertools.count()

    def write(self, columns):
        path = self.folder / f"data{next(self._numbers)}.parquet"
        arrays = {name: list(v) if np.ndim(v) == 2 else np.asarray(v).tolist() for name, v in columns.items()}
        pq.write_table(pa.table(arrays), path)
        return path

    def estimator(self, **parameters):
        from horovod_spark_ext.keras import KerasEstimator  # Workers import this file, and need no pyspark.

        defaults = {"feature_cols": ["x"], "label_cols": ["y"], "backend": InDriver(), "verbose": 0}
        defaults["collective"] = os.environ.get("TEST_COLLECTIVE")
        return KerasEstimator(**{"store": self.store, "random_seed": 1, **defaults, **parameters})

    def __call__(self, train, val=None, **parameters):
        train, val = (self.write(each) if isinstance(each, dict) else each for each in (train, val))
        estimator = self.estimator(validation=None if val is None else 0.5, **parameters)
        return estimator.fit_on_parquet(train_path=train, val_path=val)


def rows(count, seed=0):
    """Three features, and a label that is 1 where their sum is positive."""
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype("float32")
    return {"x": x, "y": (x.sum(axis=1) > 0).astype("float32")}


def network(*middle, seed=0):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(4, "tanh")
    return keras.Sequential([keras.Input((3,)), hidden, *middle, keras.layers.Dense(1, "sigmoid")])


def eager(*middle, optimizer="sgd", **arguments):
    """Tracing a graph takes longer than a few steps do."""
    model = network(*middle)
    model.compile(optimizer, "mse", run_eagerly=True, **arguments)
    return model


def train_alone(model, x, y, steps, sample_weight=None, traced=False, **compile_arguments):
    """Plain Keras in this process: each step sees all the rows. It changes and returns `model`."""
    model.compile(**compile_arguments)
    model.run_eagerly = not traced
    for _ in range(steps):
        model.train_on_batch(x, y, sample_weight)
    return model


def assert_same_weights(first, second, tolerance=1e-5):
    first, second = (each if isinstance(each, list) else each.get_weights() for each in (first, second))
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)


def distance(first, second):
    return max(np.abs(a - b).max() for a, b in zip(first.get_weights(), second.get_weights(), strict=True))
