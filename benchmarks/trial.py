"""One measurement in a process of its own, which may be the peers' Python."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.workloads import ONE_THREAD, WORKERS

ROOT = Path(__file__).resolve().parent.parent
PEERS = ROOT / ".venv-peers" / "bin" / "python"
WITH_TRANSFORMERS = ROOT / ".venv" / "bin" / "python"

_LIMIT_SECONDS = 1200


def run(function: str, *, python: Path | str = sys.executable, **arguments: Any) -> dict[str, Any]:
    """What `benchmarks.<function>` returns. It also gets an empty `folder`."""
    env = {
        **os.environ,
        "PYSPARK_PYTHON": str(python),
        "PYTHONPATH": str(ROOT),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",  # horovod.spark's checkpoints hold whole objects.
    }
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # Its JVM may still be ending.
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        command = [python, "-m", "benchmarks.trial", function, json.dumps({**arguments, "folder": folder})]
        subprocess.run(command, env=env, cwd=folder, stdout=log, stderr=log, timeout=_LIMIT_SECONDS)
        if not (result := Path(folder, "result.json")).exists():
            log.seek(0)
            raise RuntimeError(f"{function}({arguments}) failed:\n{log.read()[-6000:]}")
        return json.loads(result.read_text())


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def session() -> Any:
    """A session that has run a first job, as a user's has by the time of a fit."""
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master(f"local[{WORKERS}]").config("spark.driver.memory", "6g")
    builder = builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false")
    # Else the peers' Python workers each take every core, and a row's score can cost ten times as much.
    for name, value in ONE_THREAD.items():
        builder = builder.config(f"spark.executorEnv.{name}", value)
    spark = builder.getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    spark.range(WORKERS).count()
    return spark


def run_out(df: Any) -> None:
    """Compute every column of every row, and keep none."""
    df.write.format("noop").mode("overwrite").save()


def error_of(scored: Any) -> float:
    """The mean squared error of a few scored rows, by which a fast but wrong transform would show."""
    rows = scored.select("label", "label__output").collect()
    return statistics.fmean((label - output) ** 2 for label, output in rows)


if __name__ == "__main__":
    module, name = sys.argv[1].split(".")
    given = json.loads(sys.argv[2])
    measured = getattr(importlib.import_module(f"benchmarks.{module}"), name)(**given)
    Path(given["folder"], "result.json").write_text(json.dumps(measured))
    os._exit(0)  # Petastorm's threads may never end.
