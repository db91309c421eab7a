"""What learning vocabularies, means and deviations adds to staging a raw table, in time and in memory."""

import shutil
import statistics
import time
from dataclasses import replace
from typing import Any

import psutil

from benchmarks import trial
from benchmarks.workloads import WORKERS, peak_mebibytes

ROWS = {"1 million": 1_000_000, "10 million": 10_000_000}
# Each table has these, and "ids" also has a column that differs in every row and one with a long tail.
_CATEGORICAL = {
    "carrier": "concat('c', pmod(hash(1, id), 16))",
    "origin": "concat('airport ', pmod(hash(2, id), 300))",
    "month": "pmod(hash(3, id), 12)",
    "item": "nullif(cast(pow(20000, rand(4)) as long), 7)",
}
_IDS = {"session": "concat('s', hex(xxhash64(id)))", "user": "cast(pow(1e9, rand(5)) as long)"}
_CONTINUOUS = {
    **{f"x{number}": f"randn({number}) * 100" for number in range(4)},
    "delay": "nullif(pmod(hash(6, id), 500), 0)",
    "time": "timestamp_seconds(1700000000 + pmod(hash(7, id), 30000000))",
}
TABLES = {"categories": _CATEGORICAL, "ids": _CATEGORICAL | _IDS}


def table(data: str, rows: int, folder: str) -> dict[str, Any]:
    columns = _CATEGORICAL | _IDS | _CONTINUOUS | {"label": "cast(id % 2 as double)"}
    df = trial.session().range(rows, numPartitions=8)
    df.selectExpr(*(f"{sql} as {name}" for name, sql in columns.items())).write.parquet(f"{data}/raw-{rows}")
    return {}


def staging(data: str, rows: int, name: str, folder: str) -> dict[str, Any]:
    """Stage the same columns without learning and with it, in turn, and compare the medians."""
    from data_loaders import ColumnOptions
    from data_loaders.preprocessing.statistics import Wanted
    from horovod_spark_ext.common.store import LocalStore
    from horovod_spark_ext.staging.request import DataRequest
    from horovod_spark_ext.staging.stage import stage_frame
    from horovod_spark_ext.staging.statistics import learn

    spark, wanted = trial.session(), Wanted(tuple(TABLES[name]), tuple(_CONTINUOUS))
    df = spark.read.parquet(f"{data}/raw-{rows}")
    options = ColumnOptions(categorical_cols=wanted.categorical, continuous_cols=wanted.continuous)
    request = DataRequest(tuple(wanted.columns("train")), ("label",), validation=0.1, options=options)

    def seconds(frame: Any, asked: Wanted) -> float:
        store, began = LocalStore(f"{folder}/store"), time.perf_counter()
        with stage_frame(frame, store, replace(request, num_processes=WORKERS, statistics=asked)) as staged:
            learnt, taken = learn(staged, asked, store, spark), time.perf_counter() - began
        assert not asked or len(learnt.vocabularies["origin"]) == 300
        shutil.rmtree(f"{folder}/store")
        return taken

    seconds(df.limit(300_000), Wanted())  # The JVM compiles, and Python's workers start.
    peak = _peaks()
    pairs = [(seconds(df, Wanted()), seconds(df, wanted)) for _ in range(1 if rows > 2_000_000 else 3)]
    plain, learning = map(statistics.median, zip(*pairs, strict=True))
    rises = {f"{who} rise": now - peak[who] for who, now in _peaks().items()}
    return {"plain": plain, "learning": learning, **rises}


def _peaks() -> dict[str, float]:
    """The most MiB that the driver's Python, and any of Spark's Python workers, has had."""
    driver = psutil.Process()
    tasks = [each for each in driver.children(recursive=True) if "python" in each.name()]
    return {"driver": peak_mebibytes(driver.pid), "task": max(peak_mebibytes(each.pid) for each in tasks)}
