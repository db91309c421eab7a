"""Sends the driver's copy of this package to a session's executors, present and future."""

from __future__ import annotations

import atexit
import hashlib
import io
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from horovod_spark_ext.launch.executor_survey import PACKAGES, PURE_NEEDS, source_files
from horovod_spark_ext.launch.spark_slots import is_connect


def ship(spark: Any, missing: Iterable[str]) -> None:
    """Add the package, and those of its pure-Python needs that are ``missing``, to every later task."""
    data = archive(missing)
    # Spark serves the file from here for as long as executors may come.
    folder = tempfile.mkdtemp(prefix="horovod-spark-ext-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, f"horovod_spark_ext-{hashlib.sha256(data).hexdigest()[:12]}.zip")
    path.write_bytes(data)
    if is_connect(spark):
        spark.addArtifacts(str(path), pyfile=True)
        return
    spark.sparkContext.addPyFile(str(path))
    # Spark also puts it on the driver's path, ahead of the original.
    for entry in [entry for entry in sys.path if os.path.basename(entry) == path.name]:
        sys.path.remove(entry)


def archive(missing: Iterable[str]) -> bytes:
    """A zip file from which the packages can be imported. The same sources give the same bytes."""
    files = {f"{package}.py": Path(__file__).with_name("unpacking.py") for package in PACKAGES}
    for package in PACKAGES:
        files |= {f"packages/{name}": path for name, path in source_files(package).items()}
    for need in set(missing) & set(PURE_NEEDS):
        files |= source_files(need)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, path in sorted(files.items()):
            zipped.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
