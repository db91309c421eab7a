"""A second driver process, with a JVM of its own. It runs one of these functions for each line of input."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.staging.stage import stage_frame
from tests.staging.frames import assembled, request, rows, staged_rows, staged_url, write_parquet

_held = contextlib.ExitStack()


def from_files(spark, source):
    return assembled(spark.read.parquet(source).where("x >= 0"), ["x"])


def stage_and_hold(spark, store, source):
    files, rdd = from_files(spark, source), spark.createDataFrame([(9,)], ["x"])
    spark.sparkContext.setJobGroup("hits", "")
    hits = [staged_url(files, store, "v"), staged_url(rdd, store, cache_key="monday")]
    spark.sparkContext.setJobGroup("miss", "")
    own = _held.enter_context(stage_frame(rdd, store, request("x")))
    jobs = [len(spark.sparkContext.statusTracker().getJobIdsForGroup(name)) for name in ("hits", "miss")]
    return hits, jobs, own.train_url


def release(spark, store):
    _held.close()


@mock.patch.dict(os.environ, SPARK_CONNECT_MODE_ENABLED="1")
def through_connect(spark, store, folder):
    port = spark.conf.get("spark.connect.grpc.binding.port")
    client = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").create()
    df = client.createDataFrame([(Vectors.dense(1, 2), 0), (Vectors.sparse(2, [1], [3]), 1)], ["v", "held"])
    seen = {"urls": [], "view": [], "file": []}
    for _ in range(2):
        with stage_frame(df, store, request("v", validation="held")) as data:
            seen["rows"] = [rows(data.train)["v"], rows(data.val)["v"]]
            seen["urls"].append(data.train_url)
    view, files, clock = client.table("numbers"), client.read.parquet(folder), client.sql("select now() t")
    for number in (1, 2):
        client.createDataFrame([(number,)], ["x"]).createOrReplaceTempView("numbers")
        write_parquet(Path(folder, "a.parquet"), x=[number])
        seen["view"] += staged_rows(view, store)["x"]
        seen["file"] += staged_rows(files, store)["x"]
    seen["times"] = [staged_rows(clock, store)["t"] for _ in range(2)]
    return seen


def main():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    spark = (
        SparkSession.builder.master("local[1]")
        .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
        .config("spark.plugins", "org.apache.spark.sql.connect.SparkConnectPlugin")
        .config("spark.connect.grpc.binding.address", "127.0.0.1")
        .config("spark.connect.grpc.binding.port", port)
        .config("spark.sql.session.timeZone", "UTC")
        .config("spark.ui.enabled", "false")
        .getOrCreate()
    )
    for line in sys.stdin:
        name, store_path, *arguments = json.loads(line)
        print(json.dumps(globals()[name](spark, LocalStore(store_path), *arguments)), flush=True)


if __name__ == "__main__":
    main()
