"""The store and the run name of a fit that was given none."""

from __future__ import annotations

import atexit
import functools
import inspect
import secrets
import shutil
import tempfile
import threading
import time
from typing import Any

from pyspark.sql import SparkSession

from horovod_spark_ext.launch import SparkBackend
from horovod_spark_ext.stores import Store

_making_store = threading.Lock()


def temporary_store(spark: SparkSession | None, backend: Any) -> Store:
    """One folder for all the fits of this process, so that they share a cache. It goes with the process."""
    if spark is None and isinstance(backend, SparkBackend):
        spark = SparkSession.active()
    master = "local" if spark is None else str(spark.conf.get("spark.master", "remote"))
    if not master.startswith("local"):
        raise ValueError(
            f"store is required, because Spark's master is {master!r} and executors cannot see the driver's "
            "disk. Pass store=Store.create(path), with a path that the driver and every executor can reach."
        )
    with _making_store:
        return _store_of_process()


@functools.cache
def _store_of_process() -> Store:
    folder = tempfile.mkdtemp(prefix="horovod-spark-ext-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Store.create(folder)


def unique_name(stem: str) -> str:
    return f"{stem}_{int(time.time())}_{secrets.token_hex(4)}"


def is_under_tuner() -> bool:
    """Whether CrossValidator or TrainValidationSplit is calling.

    Through a Pipeline, and for the final fit, they call plain ``fit``. Only the stack tells them from a user.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "pyspark.ml.tuning":
        frame = frame.f_back
    return frame is not None
