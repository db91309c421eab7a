"""A local master runs tasks with the ``python3`` on the PATH, which is not always the driver's."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_PROBE = "import importlib.util as u; print(u.find_spec('horovod_spark_ext') is None)"
_PROBE_SECONDS = 20


def check_local_python(spark: Any) -> None:
    """Raise if tasks could not import this package, which Spark would bury in a Java stack trace."""
    context = spark.sparkContext
    python = shutil.which(context.pythonExec)
    if python is None or Path(python).parent == Path(sys.executable).parent:
        return
    # Spark adds the files of addPyFile to the driver's path too.
    added = [entry for entry in sys.path if entry and not entry.startswith((sys.prefix, sys.base_prefix))]
    given = [context.environment.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    if _lacks_package(python, os.pathsep.join(filter(None, [*given, *added]))):
        raise RuntimeError(
            f"Spark runs its tasks with {python}, which lacks horovod_spark_ext. Activate the environment of "
            f"{sys.executable}, or set os.environ['PYSPARK_PYTHON'] = sys.executable before the Spark "
            "session is made."
        )


@functools.cache
def _lacks_package(python: str, path: str) -> bool:
    """False where that cannot be told."""
    try:
        answer = subprocess.run(
            [python, "-c", _PROBE],
            env={**os.environ, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return answer.stdout.strip() == b"True"
