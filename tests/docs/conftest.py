"""What the manual's pages take for granted."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from horovod_spark_ext.common.backend import SparkBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import TorchEstimator
from tests.contract.frameworks import LR, MOMENTUM, Torch, write_rows

# The batches of the `regression` rows, unshuffled.
IN_ORDER = np.arange(24).reshape(6, 4).tolist()


@pytest.fixture
def names(spark, store, regression):
    given = Torch().parts(3, LR, MOMENTUM, True, 0) | {"feature_cols": ["x"], "label_cols": ["y"]}
    return {
        "given": given | {"batch_size": 4, "shuffle": False, "verbose": 0},
        "df": spark.read.parquet(regression.paths["train_path"]),
        "estimator": Torch().estimator(store=store, shuffle=False),
        "store": store,
        "LightningEstimator": LightningEstimator,
        **{each.__name__: each for each in (SparkBackend, Store, TorchEstimator)},
    }


@pytest.fixture(scope="module")
def digits(spark, tmp_path_factory):
    pixels, digit = (each[:300] for each in load_digits(return_X_y=True))
    return spark.read.parquet(write_rows(tmp_path_factory.mktemp("digits"), pixels=pixels, digit=digit))


def assert_has_learnt(model, regression):
    weights = Torch().weights(model.getModel())
    errors = regression.x @ weights[:-1] + weights[-1] - regression.y
    assert np.mean(errors**2) < 0.8 * np.mean(regression.y**2), "the error of the zeros that it starts from"
