"""Asks the executors, before any data is written, whether they have this package and can use the store.

Executors that lack the package are sent the driver's copy, and so are those that come later.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import io
import logging
import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pyspark import cloudpickle

from data_loaders.storage import urls
from horovod_spark_ext.internals import executor_count, is_connect
from horovod_spark_ext.launch.channel import JOB, Channel
from horovod_spark_ext.launch.child import try_stores
from horovod_spark_ext.launch.spark import probe
from horovod_spark_ext.launch.spark.probe import COMPILED_NEEDS, PACKAGES, PURE_NEEDS, is_same, source_files
from horovod_spark_ext.launch.spark.slots import Cluster
from horovod_spark_ext.launch.spark.stage import SparkJob, without_java_stack
from horovod_spark_ext.launch.spec import Options, Spec, options_of
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

cloudpickle.register_pickle_by_value(probe)

# For each session, what its executors have been seen to do. None stands for having the package.
_passed: weakref.WeakKeyDictionary[Any, set[str | None]] = weakref.WeakKeyDictionary()
_served: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()

_PROBE = "import importlib.util as u; print(u.find_spec('horovod_spark_ext') is None)"
_PROBE_SECONDS = 20


def check_executors(
    backend: Any,
    spark: Any,
    store: Store,
    env: Mapping[str, str] | None = None,
    start_timeout: float | None = None,
) -> None:
    """Raise unless executors can do their part of a fit. ``spark`` is the session that stages, if any.

    Executors that lack the package are sent it. A local master is not asked, and nor is a session that has
    passed with the same store. ``env`` and ``start_timeout`` are the estimator's.
    """
    options = options_of(backend)
    trains_on_spark = options.runs_on_spark
    if spark is None and not trains_on_spark:
        return
    if (cluster := Cluster(spark)).is_local:
        check_local_python(cluster.spark)
        return
    # Staging alone waits for its turn as any Spark job does.
    timeout = options.start_limit if trains_on_spark else start_timeout or math.inf
    options = options if trains_on_spark else Options()
    folders = [store.prefix_path] if spark is not None or not store.saving_runs() else []
    runs = store.get_runs_path()
    if trains_on_spark and store.saving_runs() and not (folders and urls.contains(folders[0], runs)):
        folders.append(runs)
    specs = [options.spec(Channel(folder, access.options_for(store, folder)), 1, env) for folder in folders]
    key = repr((folders, store.storage_options, specs[0].env, specs[0].executable))
    if key in _passed.get(cluster.spark, ()):
        return
    for folder in folders:
        with contextlib.suppress(OSError):  # The check names the store's fault.
            access.make_root(store, folder)
    with contextlib.ExitStack() as stack:
        _check(cluster, options, [stack.enter_context(_marked(spec)) for spec in specs], timeout)
    _passed[cluster.spark].add(key)


def offer_package(spark: Any) -> None:
    """Send the package to executors that may lack it, with no Spark job to ask them."""
    if Cluster(spark).is_local:
        check_local_python(spark)
    elif None not in _passed.get(spark, ()):
        try:
            ship(spark)
        except Exception as error:  # Such a cluster may well have it installed.
            logger.debug("Spark refused the driver's copy of the package: %s", without_java_stack(error))


def check_package(spark: Any, options: Options | None = None) -> None:
    """Raise unless executors have the driver's version of this package, or can be sent it."""
    if (cluster := Cluster(spark)).is_local:
        check_local_python(spark)
    elif None not in _passed.get(spark, ()):
        _check(cluster, options or Options(), [], options.start_limit if options else math.inf)


@contextlib.contextmanager
def _marked(spec: Spec) -> Iterator[Spec]:
    """The spec with a new folder inside its own, which holds a file for executors to find."""
    outer = spec.channel
    try:
        channel = outer.create("check-")
        channel.write(JOB)
    except Exception as error:
        reason = outer.redact(f"{type(error).__name__}: {error}")
        raise OSError(f"The driver cannot write to {outer.location}: {reason}") from None
    try:
        yield dataclasses.replace(spec, channel=channel)
    finally:
        with contextlib.suppress(Exception):  # A failing store is reported by what needs it.
            channel.remove()


def _check(cluster: Cluster, options: Options, specs: Sequence[Spec], timeout: float) -> None:
    spark, check = cluster.spark, pickle.dumps(partial(try_stores, specs)) if specs else None

    def ask() -> list[dict[str, Any]]:
        own = probe.installation() | {"archive": archive().name if _served else None}
        # Spark deals tasks to executors in turn, so each that has a free slot gets one.
        size = (0 if cluster.is_connect else executor_count(spark)) or options.num_proc or 1
        job = SparkJob(spark, size, partial(probe.report, own, check))
        if not job.finish(timeout, "A first task on the executors failed."):
            raise TimeoutError(
                f"No answer came from the executors within {timeout:g} s. Free some task slots, check "
                "that Spark can get executors and that they can reach the store, or raise start_timeout."
            )
        for report in job.replies:
            _refuse_unusable(report, own)
        return job.replies

    reports = ask()
    if lacking := [report for report in reports if report["missing"]]:
        if not options.ship_package:
            raise RuntimeError(_lacks(lacking[0], "or leave ship_package on, so that the driver sends it"))
        logger.info("Sending horovod_spark_ext to the executors, since %s lacks it.", lacking[0]["host"])
        try:
            ship(spark)
        except Exception as error:
            reason = f"since Spark refused the driver's copy ({without_java_stack(error)})"
            raise RuntimeError(_lacks(lacking[0], reason)) from None
        reports = ask()
    for report in reports:
        if report["missing"]:
            raise RuntimeError(_lacks(report, "since the driver's copy did not reach it"))
        if problem := report.get("problem"):
            # Staging refuses an unusable store with ValueError too.
            raise (ValueError if problem.is_of_store else RuntimeError)(problem.text)
    _passed.setdefault(spark, set()).add(None)


def _refuse_unusable(report: dict[str, Any], own: dict[str, Any]) -> None:
    if compiled := [name for name in report["missing"] if name in COMPILED_NEEDS]:
        raise RuntimeError(
            f"The executor on {report['host']} lacks {' and '.join(compiled)}, which the driver cannot "
            "send. Run `pip install horovod-spark-ext` in the executors' Python."
        )
    if "digest" in report and not is_same(report, own):
        raise RuntimeError(
            f"The executor on {report['host']} has another version of horovod_spark_ext: "
            f"{_describe(report)}, and the driver has {_describe(own)}. Install the same one on both, or "
            "remove the executors' copy so that the driver sends its own."
        )


def _describe(found: dict[str, Any]) -> str:
    version = f"{found['version']} with " if found["version"] else ""
    return f"{version}source {found['digest']} in {found['folder']}"


def _lacks(report: dict[str, Any], remark: str) -> str:
    return (
        f"The executor on {report['host']} lacks {', '.join(report['missing'])}. Run `pip install "
        f"horovod-spark-ext` in the executors' Python, {remark}."
    )


def check_local_python(spark: Any) -> None:
    """Raise if a local master's tasks could not import this package.

    They run with the ``python3`` on the PATH, which is not always the driver's, and Spark would bury the
    error in a Java stack trace.
    """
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
    """Whether this Python certainly cannot find the package."""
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


def ship(spark: Any) -> None:
    """Give every later task the package and its pure-Python needs. What an executor has installed wins."""
    owner = spark if is_connect(spark) else spark.sparkContext
    with _lock:
        if owner in _served:
            return
        path = archive()
        if is_connect(spark):
            spark.addArtifacts(str(path), pyfile=True)
        else:
            owner.addPyFile(str(path))
            # Spark also puts it on the driver's path, which workers are told.
            sys.path[:] = [entry for entry in sys.path if os.path.basename(entry) != path.name]
        _served.add(owner)


@functools.cache
def archive() -> Path:
    """A zip file from which the packages can be imported. The same sources give the same bytes."""
    files = {f"{package}.py": Path(probe.__file__) for package in PACKAGES}
    for package in PACKAGES + PURE_NEEDS:
        files |= {f"packages/{name}": path for name, path in source_files(package).items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, path in sorted(files.items()):
            zipped.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    # Spark serves the file from here for as long as executors may come.
    folder = tempfile.mkdtemp(prefix="horovod-spark-ext-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, f"horovod_spark_ext-{hashlib.sha256(data).hexdigest()[:12]}.zip")
    path.write_bytes(data)
    return path
