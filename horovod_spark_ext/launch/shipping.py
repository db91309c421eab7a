"""Sends the driver's copy of this package to a session's executors, present and future."""

from __future__ import annotations

import atexit
import functools
import hashlib
import io
import os
import shutil
import sys
import tempfile
import threading
import weakref
import zipfile
from pathlib import Path
from typing import Any

from horovod_spark_ext.launch.executor_survey import PACKAGES, PURE_NEEDS, source_files
from horovod_spark_ext.launch.spark_slots import is_connect

_served: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


def ship(spark: Any) -> None:
    """Give every later task the package and its pure-Python needs. What an executor has installed wins."""
    owner = spark if is_connect(spark) else spark.sparkContext
    with _lock:
        if owner in _served:
            return
        path = _archive_file()
        if is_connect(spark):
            spark.addArtifacts(str(path), pyfile=True)
        else:
            owner.addPyFile(str(path))
            # Spark also puts it on the driver's path, which workers are told.
            sys.path[:] = [entry for entry in sys.path if os.path.basename(entry) != path.name]
        _served.add(owner)


def archive_name() -> str | None:
    """The name of the file that this process sends, once it has sent one."""
    return _archive_file().name if _served else None


def archive() -> bytes:
    """A zip file from which the packages can be imported. The same sources give the same bytes."""
    files = {f"{package}.py": Path(__file__).with_name("unpacking.py") for package in PACKAGES}
    for package in PACKAGES + PURE_NEEDS:
        files |= {f"packages/{name}": path for name, path in source_files(package).items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, path in sorted(files.items()):
            zipped.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@functools.cache
def _archive_file() -> Path:
    data = archive()
    # Spark serves the file from here for as long as executors may come.
    folder = tempfile.mkdtemp(prefix="horovod-spark-ext-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, f"horovod_spark_ext-{hashlib.sha256(data).hexdigest()[:12]}.zip")
    path.write_bytes(data)
    return path
