"""Staging beside Spark's own Parquet writer, as a Markdown table: python -m benchmarks.staging [--small]"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession, functions

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.common.util import prepare_data

REPEATS = 3


def make_frame(spark: SparkSession, rows: int, width: int, as_vector: bool) -> DataFrame:
    label = (functions.col("id") % 2).cast("double").alias("label")
    if as_vector:
        values = functions.expr(f"transform(sequence(1, {width}), i -> hash(i, id) / 2e9)")
        features = [array_to_vector(values).alias("features")]
    else:
        features = [functions.expr(f"hash({i}, id) / 2e9").alias(f"x{i}") for i in range(width)]
    return spark.range(rows, numPartitions=4).select(label, *features)


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure(df: DataFrame, folder: Path) -> list[float]:
    """Spark's writer, a first staging, and a cache hit."""

    def stage() -> None:
        with prepare_data(2, LocalStore(folder / "store"), df, ["label"], None, validation=0.1):
            pass

    times = [seconds(lambda: df.write.parquet(str(folder / "spark"))), seconds(stage), seconds(stage)]
    shutil.rmtree(folder)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tenth of the rows")
    divisor = 10 if parser.parse_args().small else 1
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "4g")
    builder = builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false")
    print(f"| Seconds, median of {REPEATS} | `df.write.parquet` | Staging | Cache hit |\n|---|---|---|---|")
    with builder.getOrCreate() as spark, tempfile.TemporaryDirectory() as temporary:
        spark.sparkContext.setLogLevel("ERROR")
        for rows, width, as_vector in ((100_000, 846, True), (1_000_000, 39, True), (1_000_000, 39, False)):
            source = f"{temporary}/source"
            make_frame(spark, rows // divisor, width, as_vector).write.parquet(source, mode="overwrite")
            runs = [measure(spark.read.parquet(source), Path(temporary, "output")) for _ in range(REPEATS)]
            medians = " | ".join(f"{statistics.median(times):.2f}" for times in zip(*runs, strict=True))
            shape = f"a vector of {width}" if as_vector else f"{width} scalars"
            print(f"| {rows // divisor:,} rows of {shape} | {medians} |", flush=True)


if __name__ == "__main__":
    main()
