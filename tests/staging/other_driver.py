"""A second driver process. It stages what its arguments name, reports, and holds on until its input ends."""

import contextlib
import json
import sys

from pyspark.sql import SparkSession

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.staging import stage_frame
from tests.staging.frames import assembled, request, rows


def start_session(builder):
    options = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    builder = builder.config("spark.driver.extraJavaOptions", options).config("spark.ui.enabled", "false")
    return builder.config("spark.sql.session.timeZone", "UTC").getOrCreate()


def from_files(spark, source):
    return assembled(spark.read.parquet(source).where("x >= 0"), ["x"])


def main(store_path, source):
    spark, store = start_session(SparkSession.builder.master("local[1]")), LocalStore(store_path)
    from_rdd = spark.createDataFrame([(9,)], ["x"])
    with contextlib.ExitStack() as held:
        files = held.enter_context(stage_frame(from_files(spark, source), store, request("v")))
        keyed = held.enter_context(stage_frame(from_rdd, store, request("x", cache_key="monday")))
        jobs = spark.sparkContext.statusTracker().getJobIdsForGroup()
        own = held.enter_context(stage_frame(from_rdd, store, request("x")))
        print(json.dumps([files.train_url, keyed.train_url, len(jobs), own.train_url]), flush=True)
        sys.stdin.read()
        print(json.dumps(rows(own.train)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
