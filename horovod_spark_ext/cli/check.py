"""Tries each part of an installation, and says how to mend those that fail."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from horovod_spark_ext import __version__
from horovod_spark_ext.cli.probes import FRAMEWORKS, in_new_process, package_of, version_of
from horovod_spark_ext.cli.report import AbsentError, Report
from horovod_spark_ext.collectives import horovod_engine
from horovod_spark_ext.extras import install_command
from horovod_spark_ext.launch.backend import LocalBackend, SparkBackend
from horovod_spark_ext.runtime import worker_context

NO_FRAMEWORK = f"No framework works, and a fit needs one. Run, for example: {install_command('torch')}"

_SECONDS = 120


def check_installation() -> bool:
    """Print a line for each part, and return whether none has failed."""
    report = Report()
    attempt = report.attempt
    attempt("Package", package)
    with contextlib.ExitStack() as stack:
        has_spark = attempt("Java", java) and attempt("Spark", partial(_spark, stack))
        works = [attempt(name, partial(_framework, extra)) for extra, (name, *_) in FRAMEWORKS.items()]
        if not any(works):
            attempt("Frameworks", _no_framework)
        libraries = [name for name in ("torch", "tensorflow") if importlib.util.find_spec(name)]
        attempt("Horovod", partial(_horovod, libraries))
        attempt("Petastorm", _petastorm)
        for library in libraries:
            attempt("Allreduce", partial(_allreduce, SparkBackend if has_spark else LocalBackend, library))
    return report.conclude()


def package() -> str:
    return f"{__version__}, on Python {platform.python_version()} ({sys.executable})"


def java() -> str:
    home = os.environ.get("JAVA_HOME")
    program = os.path.join(home, "bin", "java") if home else "java"
    least = 8 if version_of("pyspark").startswith("3.") else 17
    advice = f"Spark needs Java {least} or newer. Install it, or set JAVA_HOME to where it is."
    try:
        said = subprocess.run([program, "-version"], capture_output=True, text=True, timeout=_SECONDS).stderr
    except OSError:
        raise RuntimeError(f"There is no {program}. {advice}") from None
    match = re.search(r'version "((?:1\.)?(\d+)[^"]*)"', said)
    if match is None or int(match[2]) < least:
        raise RuntimeError(f"{program} is version {match[1] if match else 'unknown'}. {advice}")
    return match[1]


def _spark(stack: contextlib.ExitStack) -> str:
    from pyspark.sql import SparkSession

    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.log.level", "ERROR")
    builder = builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false")
    spark = stack.enter_context(builder.getOrCreate())
    return f"{spark.version}, with pyarrow {version_of('pyarrow')}"


def _framework(extra: str) -> str:
    module = package_of(extra)
    backend = ", 'on', module.config.backend()" if module == "keras" else ""
    code = (
        f"import horovod_spark_ext.{extra}.estimator, {module} as module; print(module.__version__{backend})"
    )
    return in_new_process(code, _SECONDS)


def _no_framework() -> str:
    raise RuntimeError(NO_FRAMEWORK)


def _horovod(libraries: list[str]) -> str:
    built = [library for library in libraries if horovod_engine.why_absent(library) is None]
    if not built:
        raise AbsentError("Optional. Run: python -m horovod_spark_ext.install_horovod")
    code = f"import {horovod_engine.__name__} as engine; list(map(engine.load_horovod, {built}))"
    in_new_process(code, _SECONDS)
    return f"{version_of('horovod')}, for {' and '.join(built)}"


def _petastorm() -> str:
    if importlib.util.find_spec("petastorm") is None:
        raise AbsentError("Optional. Only reader_engine='petastorm' needs it.")
    in_new_process("from horovod_spark_ext import extras; extras.require_petastorm()", _SECONDS)
    return version_of("petastorm")


def _allreduce(backend_class: Callable[..., Any], library: str) -> str:
    output = io.StringIO()
    backend = backend_class(2, stdout=output, stderr=output, start_timeout=_SECONDS, timeout=_SECONDS)
    results = backend.run(_sum_of_ranks, args=(library,))
    if [total for total, _ in results] != [3, 3]:
        raise RuntimeError(f"1 + 2 came to {[total for total, _ in results]} in {library}.")
    where = "Spark" if backend_class is SparkBackend else "local"
    return f"2 {where} workers added {library} tensors, through {results[0][1]}"


def _sum_of_ranks(library: str) -> tuple[float, str]:
    context, module = worker_context.current(), importlib.import_module(library)
    collective = horovod_engine.on_driver("auto", library)
    opened: contextlib.AbstractContextManager[Any]
    if library == "torch":
        from horovod_spark_ext.collectives.torch_engines import open_collectives

        opened, tensor = open_collectives(collective, context, module.device("cpu")), module.tensor
    else:
        from horovod_spark_ext.collectives.tensorflow_engines import open_tensorflow_collectives

        opened, tensor = open_tensorflow_collectives(collective, context), module.constant
    with opened as collectives:
        total = float(collectives.allreduce(tensor([context.rank + 1.0]))[0])
        collectives.barrier()
        return total, collectives.name
