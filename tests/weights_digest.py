"""Prints a digest of what each estimator learns under a fixed seed: python tests/weights_digest.py

A change that only moves code must print the same lines before and after, on one machine. It uses public names
alone, so another commit can be put first on PYTHONPATH.
"""

import hashlib
import os
import sys
import tempfile

import keras
import numpy as np
import pytorch_lightning as pl
import torch
from pyspark.sql import SparkSession

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.keras import KerasEstimator
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import TorchEstimator

SETTINGS = {
    "feature_cols": ["x"],
    "label_cols": ["y"],
    "sample_weight_col": "weight",
    "validation": 0.2,
    "batch_size": 16,
    "backward_passes_per_step": 2,
    "epochs": 3,
    "random_seed": 7,
    "verbose": 0,
}


def torch_network():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


def plain_parts():
    network = torch_network()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    return {"model": network, "optimizer": optimizer, "loss": torch.nn.CrossEntropyLoss()}


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch_network()

    def forward(self, x):
        return self.network(x)

    def loss(self, batch):
        losses = torch.nn.functional.cross_entropy(self(batch["x"]), batch["y"], reduction="none")
        return (losses * batch["weight"]).mean()

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def keras_parts():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    network = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3, "softmax")])
    optimizer = keras.optimizers.Adam(0.01)
    return {"model": network, "optimizer": optimizer, "loss": "sparse_categorical_crossentropy"}


ESTIMATORS = {
    "torch": lambda: TorchEstimator(**plain_parts(), **SETTINGS),
    "lightning": lambda: LightningEstimator(model=Classifier(), logger=False, **SETTINGS),
    "lightning-plain": lambda: LightningEstimator(**plain_parts(), logger=False, **SETTINGS),
    "keras": lambda: KerasEstimator(**keras_parts(), **SETTINGS),
}


def digest(network):
    is_keras = isinstance(network, keras.Model)
    weights = network.get_weights() if is_keras else [each.numpy() for each in network.state_dict().values()]
    return hashlib.sha256(b"".join(each.tobytes() for each in weights)).hexdigest()[:16]


if __name__ == "__main__":
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    x = np.random.default_rng(0).normal(size=(503, 4))
    rows = [(row.tolist(), int(row[:3].argmax()), 1.0 + number % 3) for number, row in enumerate(x)]
    frame = spark.createDataFrame(rows, "x array<float>, y long, weight float")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ESTIMATORS:
            for workers in (1, 3):
                estimator = ESTIMATORS[name]().setStore(Store.create(folder))
                model = estimator.setBackend(LocalBackend(workers)).fit(frame)
                val_loss = model.getEpochMetrics()[-1]["val_loss"]
                print(name, workers, digest(model.getModel()), repr(val_loss), flush=True)
