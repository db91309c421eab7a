"""Decides between Horovod and a framework's own collectives."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from horovod_spark_ext.runtime.reports import Report, send
from horovod_spark_ext.runtime.worker_context import WorkerContext

_NATIVE = {"torch": "torch.distributed", "tensorflow": "TCP sockets"}
_REMEDY = (
    "Run `python -m horovod_spark_ext.install_horovod` on the driver and on every executor, or pass "
    'collective="native".'
)


def why_absent(framework: str) -> str | None:
    """None if Horovod's library for the framework is there. Nothing is imported."""
    spec = importlib.util.find_spec("horovod")
    folders = spec.submodule_search_locations if spec else None
    if not folders:
        return "Horovod is not installed"
    if not any(any(Path(folder, framework).glob("mpi_lib*.so")) for folder in folders):
        return f"Horovod was built without its {framework} operations"
    return None


def on_driver(collective: str, framework: str) -> str:
    """``collective`` for the workers. It stays "auto" only if they have to try Horovod to know."""
    absent = None if collective == "native" else why_absent(framework)
    if absent and collective == "horovod":
        raise ValueError(f'collective="horovod" cannot be used: {absent}. {_REMEDY}')
    return "native" if absent else collective


def load_horovod(framework: str) -> Any:
    """``horovod.torch`` or ``horovod.tensorflow``. Raises ImportError with the cause and the remedy."""
    hvd, problem = _try(framework)
    if problem:
        raise ImportError(f"{problem}. {_REMEDY}")
    return hvd


def on_worker(collective: str, framework: str, context: WorkerContext) -> Any:
    """Horovod's module, or None for the native engine. Every rank gets the same answer."""
    hvd = None
    if collective != "native":
        hvd, own = _try(framework)
        problems = [(rank, each) for rank, each in enumerate(context.exchange("horovod", own)) if each]
        if problems:
            hvd, cause = None, "On rank {}, {}".format(*problems[0])
            if collective == "horovod":
                raise ImportError(f'collective="horovod" cannot be used. {cause}. {_REMEDY}')
            if context.rank == 0:
                # A worker's standard error is its channel to the driver's screen.
                print(f"Warning: using the native engine. {cause}. {_REMEDY}", file=sys.stderr, flush=True)
    if context.rank == 0:
        engine = _NATIVE[framework] if hvd is None else "Horovod"
        send(Report(f"{context.size} worker{'s' * (context.size > 1)}, on {engine}"))
    return hvd


def _try(framework: str) -> tuple[Any, str]:
    if absent := why_absent(framework):
        return None, absent
    try:
        hvd = importlib.import_module(f"horovod.{framework}")
        return (hvd, "") if hvd.gloo_built() else (None, "Horovod was built without Gloo")
    except Exception as error:
        return None, f"importing horovod.{framework} raised {type(error).__name__}: {str(error).rstrip('.')}"
