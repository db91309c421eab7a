"""Writes files whose pickles name our modules: python tests/stored/make_pickles.py FOLDER

It uses public names alone, so it runs on any release: put that release first on PYTHONPATH.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

from data_loaders import ColumnOptions, Transformation
from horovod_spark_ext import Compression, rank, size
from horovod_spark_ext.common.backend import LocalBackend, SparkBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.lightning.legacy import to_lightning_module
from horovod_spark_ext.torch import TorchEstimator

A, B = np.random.default_rng(0).normal(size=(2, 24)).astype(np.float32)
Y = 2 * A - B + 1
SETTINGS = {
    "feature_cols": ["x"],
    "label_cols": ["y"],
    "batch_size": 4,
    "shuffle": False,
    "random_seed": 0,
    "verbose": 0,
}


def frames(spark):
    """The rows with a column for each feature, and with both features in an array."""
    rows = list(zip(A.tolist(), B.tolist(), Y.tolist(), strict=True))
    plain = spark.createDataFrame(rows, "a float, b float, y float").coalesce(1)
    return plain, plain.selectExpr("array(a, b) AS x", "y")


def plain_parts():
    network = torch.nn.Linear(2, 1)
    for parameter in network.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(network.parameters(), 0.02, 0.5)
    return {"model": network, "optimizer": optimizer, "loss": torch.nn.MSELoss()}


def write(spark, target, store):
    def scaled_by_place(batch):
        return batch | {"x": batch["x"] * (rank() + size() + 1)}

    plain, arrays = frames(spark)
    settings = SETTINGS | {"backend": LocalBackend(1)}

    module = to_lightning_module(*plain_parts().values(), None, ["x"], ["y"])
    estimator = LightningEstimator(model=module, logger=False, **settings)
    estimator.save(str(target / "lightning_module" / "estimator"))
    model = estimator.fit(arrays, {"store": store, "run_id": "lightning"})
    model.save(str(target / "lightning_module" / "model"))

    TorchEstimator(
        **plain_parts(),
        **settings,
        batch_transformation_fn=scaled_by_place,
        gradient_compression=Compression.none,
    ).save(str(target / "calls_rank"))

    stages = [
        VectorAssembler(inputCols=["a", "b"], outputCol="x"),
        TorchEstimator(**plain_parts(), **settings, store=store, run_id="torch"),
    ]
    Pipeline(stages=stages).fit(plain).save(str(target / "pipeline"))

    for run_id in ("lightning", "torch"):
        [checkpoint] = Path(store.get_localized_path(store.get_run_path(run_id))).glob("checkpoint*")
        shutil.copy(checkpoint, target / f"{run_id}.ckpt")
    # A user's own checkpoint may hold any of our public objects, as Lightning's hyperparameters do.
    ours = [rank, Compression.fp16, LocalBackend, ColumnOptions(), Transformation]
    torch.save(ours, target / "public_objects.pt")
    torch.save([LocalBackend(2, env={"MARK": "a"}), SparkBackend(env={"MARK": "b"})], target / "backends.pt")


if __name__ == "__main__":
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    session = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch) / "written"
        write(session, written, Store.create(f"{scratch}/store"))
        shutil.copytree(written, sys.argv[1], ignore=shutil.ignore_patterns("*.crc"))
