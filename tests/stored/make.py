"""Adds the files of each stored format whose present version has none yet: python -m tests.stored.make

Files that exist are never written again, since they stand for what users have. Two folders of runs in format
version 2 have other settings, which their tests give: default-size-runs-2 and shuffled-run-2.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import prepare_data
from horovod_spark_ext.runs import record
from horovod_spark_ext.spark_ml.saving import persistence
from horovod_spark_ext.staging.cache import catalog
from tests.contract.frameworks import FRAMEWORKS, regression_rows, write_rows
from tests.recovery.loaders import preempted_after
from tests.stored import embeddings, raw_tables

FILES = Path(__file__).with_name("files")
X, Y = regression_rows(24)
# An interrupted run goes on only with the very files that it began with, and each pyarrow writes other bytes.
ROWS = str(FILES / "rows")
SCHEMA = "x array<float>, y float"
# 6 steps make an epoch, so the last checkpoint is after step 2 of the third.
INTERRUPTED = {"epochs": 3, "shuffle": False, "checkpoint_every_n_steps": 2, "keep_checkpoints": 1}
# It is interrupted after 35 epochs, of which the first 32 are in the history's files.
LONG = {"epochs": 36, "shuffle": False, "batch_size": 24, "keep_checkpoints": 1}
STAGED = {"label_columns": ["y"], "feature_columns": ["x"], "validation": 0.25, "cache_key": "stored"}


def dataset(spark, target, scratch):
    frame = spark.createDataFrame(list(zip(X.tolist(), Y.tolist(), strict=True)), SCHEMA)
    with prepare_data(1, Store.create(scratch), frame, **STAGED):
        pass
    shutil.copytree(scratch / "staged_datasets", target, ignore=shutil.ignore_patterns("_leases"))


def runs(spark, target, scratch, settings=INTERRUPTED, steps=15):
    for framework in FRAMEWORKS:
        estimator = framework.estimator(store=Store.create(scratch), run_id=framework.name, **settings)
        with contextlib.suppress(WorkerError):
            estimator.fit_on_parquet({"data_loader_class": preempted_after(steps)}, train_path=ROWS)
    shutil.copytree(scratch / "runs", target, ignore=shutil.ignore_patterns("workers_*", "logs"))


def folder_runs(spark, target, scratch):
    from tests.stored import folders

    for kind in folders.KINDS:
        # The own loop's folder is written by two ranks, which each take half of the batch.
        sharded = (
            {"sharding": "full", "backend": LocalBackend(2), "batch_size": 2} if kind == "own-loop" else {}
        )
        estimator = folders.estimator(
            kind, store=Store.create(scratch), run_id=kind, **INTERRUPTED, **sharded
        )
        with contextlib.suppress(WorkerError):
            estimator.fit_on_parquet({"data_loader_class": preempted_after(15)}, train_path=ROWS)
    shutil.copytree(scratch / "runs", target, ignore=shutil.ignore_patterns("workers_*", "logs"))


def saved(spark, target, scratch):
    import torch

    for framework in FRAMEWORKS:
        metrics = {"torch": {"metrics": [torch.nn.L1Loss()]}, "keras": {"metrics": ["mae"]}}
        estimator = framework.estimator(shuffle=False, **metrics.get(framework.name, {}))
        estimator.save(str(scratch / "saved" / framework.name / "estimator"))
        estimator.fit_on_parquet(train_path=ROWS).save(str(scratch / "saved" / framework.name / "model"))
    shutil.copytree(scratch / "saved", target, ignore=shutil.ignore_patterns("*.crc"))


def petastorm(spark, target, scratch):
    from pyspark.sql.types import IntegerType

    from data_loaders.petastorm.codecs import NdarrayCodec, ScalarCodec
    from data_loaders.petastorm.etl.dataset_metadata import materialize_dataset
    from data_loaders.petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row

    number = UnischemaField("number", np.int32, (), ScalarCodec(IntegerType()))
    schema = Unischema("Stored", [number, UnischemaField("x", np.float32, (3,), NdarrayCodec())])
    rows = [dict_to_spark_row(schema, {"number": n, "x": x}) for n, x in enumerate(X)]
    url = (scratch / "rows").as_uri()
    with materialize_dataset(spark, url, schema):
        spark.createDataFrame(rows, schema.as_spark_schema()).coalesce(1).write.parquet(url)
    shutil.copytree(scratch / "rows", target, ignore=shutil.ignore_patterns("*.crc"))


WRITERS = {
    "rows": lambda spark, target, scratch: write_rows(target, x=X, y=Y),
    f"dataset-{catalog.FORMAT_VERSION}": dataset,
    f"runs-{record.FORMAT_VERSION}": runs,
    f"long-runs-{record.FORMAT_VERSION}": partial(runs, settings=LONG, steps=35),
    f"folder-runs-{record.FORMAT_VERSION}": folder_runs,
    f"saved-{persistence.FORMAT_VERSION}": saved,
    f"raw-tables-{persistence.FORMAT_VERSION}": raw_tables.write,
    f"embeddings-{record.FORMAT_VERSION}": embeddings.write,
    "petastorm": petastorm,
}

if __name__ == "__main__":
    from pyspark.sql import SparkSession

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    session = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    for name, write in WRITERS.items():
        if not (FILES / name).exists():
            with tempfile.TemporaryDirectory() as folder:
                write(session, FILES / name, Path(folder))
