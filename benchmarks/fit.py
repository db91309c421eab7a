"""Times `fit` and `transform` beside their floors, as Markdown tables: python -m benchmarks.fit --help"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks import floors
from benchmarks.lightning_module import Regression
from benchmarks.workloads import EPOCHS, LEARNING_RATE, VALIDATION, WORKERS, WORKLOADS, Workload
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import TorchEstimator

FRAMEWORKS = ("lightning", "torch", "keras")


def write_source(spark: SparkSession, workload: Workload, path: str) -> DataFrame:
    """Random vectors of doubles in Parquet, with a label that can be learnt."""
    width = workload.width

    def random_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            x = np.random.default_rng(batch["id"][0].as_py()).standard_normal((len(batch), width))
            lists = pa.ListArray.from_arrays(np.arange(len(x) + 1, dtype=np.int32) * width, x.ravel())
            yield pa.RecordBatch.from_arrays([lists, pa.array(x[:, 0] - x[:, 1])], ["features", "label"])

    rows = spark.range(workload.rows, numPartitions=8).mapInArrow(
        random_rows, "features array<double>, label double"
    )
    rows.withColumn("features", array_to_vector("features")).write.parquet(path)
    return spark.read.parquet(path)


def estimator(framework: str, workload: Workload, folder: str, **params: Any) -> Any:
    params = {
        "feature_cols": ["features"],
        "label_cols": ["label"],
        "store": Store.create(tempfile.mkdtemp(dir=folder)),
        "num_proc": WORKERS,
        "batch_size": workload.batch_size,
        "epochs": EPOCHS,
        "validation": VALIDATION,
        "random_seed": 0,
        "verbose": 0,
        **params,
    }
    network = workload.network()
    if framework == "lightning":
        return LightningEstimator(model=Regression(network), **params)
    if framework == "torch":
        optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
        return TorchEstimator(model=network, optimizer=optimizer, loss=torch.nn.MSELoss(), **params)
    import keras

    from horovod_spark_ext.keras import KerasEstimator

    layers = [keras.Input((workload.width,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    optimizer = keras.optimizers.Adam(LEARNING_RATE)
    return KerasEstimator(model=keras.Sequential(layers), optimizer=optimizer, loss="mse", **params)


def run_out(df: DataFrame) -> None:
    """Compute every column of every row, and keep none."""
    df.write.format("noop").mode("overwrite").save()


def compare(
    spark: SparkSession, name: str, workload: Workload, options: argparse.Namespace, folder: str
) -> None:
    df = write_source(spark, workload, f"{folder}/{name}")
    seconds: dict[str, list[float]] = defaultdict(list)
    losses = {}

    def timed(what: str, function: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = function()
        seconds[what].append(time.perf_counter() - start)
        return result

    for repeat in range(options.repeats):
        timed("stage", partial(floors.stage, df, f"{folder}/{name}-floor-{repeat}"))
        timed("train", partial(floors.train, spark, name, workload.rows, f"{folder}/{name}-meeting-{repeat}"))
        timed("score", lambda: run_out(floors.score(df, workload.network())))
        for framework in options.frameworks:
            fitter = estimator(framework, workload, folder)
            timed(f"{framework} first", partial(fitter.fit, df))
            model = timed(f"{framework} second", partial(fitter.fit, df))
            timed(f"{framework} score", lambda model=model: run_out(model.transform(df)))
            losses[framework] = model.getEpochMetrics()[-1]["val_loss"]

    median = {what: statistics.median(each) for what, each in seconds.items()}
    floor = {"first": median["stage"] + median["train"], "second": median["train"], "score": median["score"]}
    print(f"| {name} | floor | " + " | ".join(f"{each:.1f}" for each in floor.values()) + " | |")
    for framework in options.frameworks:
        times = [(median[f"{framework} {what}"], bare) for what, bare in floor.items()]
        cells = " | ".join(f"{ours:.1f} ({ours / bare:.2f} x)" for ours, bare in times)
        print(f"| {name} | {framework} | {cells} | {losses[framework]:.4f} |", flush=True)


def memory(spark: SparkSession, workload: Workload, folder: str) -> None:
    """A Lightning worker's peak over one epoch, at the rows of "wide" and at ten times as many."""
    df = spark.read.parquet(f"{folder}/wide")
    print("\n| Rows of wide | Seconds for one epoch, with staging | A worker's peak, MiB |\n|---|---|---|")
    for copies in (1, 10):
        frame = df.withColumn(
            "copy", functions.explode(functions.sequence(functions.lit(1), functions.lit(copies)))
        )
        start = time.perf_counter()
        [epoch] = estimator("lightning", workload, folder, epochs=1).fit(frame).getEpochMetrics()
        seconds = time.perf_counter() - start
        print(f"| {copies * workload.rows:,} | {seconds:.1f} | {epoch['peak_mebibytes']:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="a smoke run on a hundredth of the rows")
    options = parser.parse_args()
    root = str(Path(__file__).parent.parent)
    os.environ.update(
        PYSPARK_PYTHON=sys.executable, PYTHONPATH=root, SPARK_LOCAL_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    builder = SparkSession.builder.master(f"local[{WORKERS}]").config("spark.driver.memory", "6g")
    spark = (
        builder.config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    scale = 100 if options.small else 1
    workloads = {name: replace(each, rows=max(1024, each.rows // scale)) for name, each in WORKLOADS.items()}
    print("| Workload | Seconds | First fit | Second fit | Transform | Final val_loss |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            compare(spark, name, workloads[name], options, folder)
        if "wide" in options.workloads:
            memory(spark, workloads["wide"], folder)


if __name__ == "__main__":
    main()
