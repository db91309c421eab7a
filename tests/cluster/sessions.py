"""Spark sessions with executor processes. Each has a JVM of its own, and leaves no process behind."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import psutil
import pyspark
from pyspark import SparkContext
from pyspark.sql import SparkSession

SMALL_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@contextlib.contextmanager
def local_cluster(folder, **conf):
    """Two executors with a slot each, on loopback. ``conf`` adds or replaces Spark's settings."""
    with session(folder, "127.0.0.1", {"spark.master": "local-cluster[2,1,1024]", **conf}) as spark:
        yield spark


@contextlib.contextmanager
def session(folder, address, conf):
    """A session whose driver listens at ``address`` and keeps its files in ``folder``."""
    assert SparkContext._gateway is None, "This process already has a JVM, whose settings would apply."
    folder = Path(folder)
    env = {
        "SPARK_HOME": str(spark_home(folder)),
        "SPARK_LOCAL_IP": address,
        "SPARK_LOCAL_DIRS": str(folder / "scratch"),
        "PYSPARK_PYTHON": conf.get("spark.pyspark.python", os.environ.get("PYSPARK_PYTHON", sys.executable)),
    }
    conf = {
        "spark.driver.extraJavaOptions": SMALL_JVM,
        "spark.executor.extraJavaOptions": SMALL_JVM,
        "spark.log.level": "ERROR",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        **conf,
    }
    spark = None
    try:
        with mock.patch.dict(os.environ, env):
            spark = SparkSession.builder.config(map=conf).getOrCreate()
        yield spark
    finally:
        _stop(spark)


def spark_home(folder):
    """Links to the installed Spark. Its workers always write into their home."""
    home, installed = Path(folder, "spark-home"), Path(pyspark.__file__).parent
    home.mkdir(parents=True, exist_ok=True)
    for name in ("bin", "jars", "python"):
        if not (home / name).exists():
            (home / name).symlink_to(installed / name)
    return home


def executors():
    """The executor processes of this process's local cluster."""
    found = []
    for child in psutil.Process(SparkContext._gateway.proc.pid).children():
        with contextlib.suppress(psutil.Error):
            if "--executor-id" in child.cmdline():
                found.append(child)
    return found


def end(processes):
    """Kill these processes, and wait until they have gone."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)  # An orphan that nobody reaps would never count as gone.


def _stop(spark):
    gateway = SparkContext._gateway
    if gateway is None:
        return
    jvm = psutil.Process(gateway.proc.pid)
    family = jvm.children(recursive=True)
    try:
        if spark is not None:
            spark.stop()
    finally:
        gateway.shutdown()
        SparkContext._gateway = SparkContext._jvm = None
        with contextlib.suppress(psutil.NoSuchProcess):
            family += jvm.children(recursive=True)
        gateway.proc.stdin.close()  # The JVM then removes its temporary files and exits.
        psutil.wait_procs([jvm], timeout=20)
        end([jvm, *family])
