"""What a check measures in a worker: its libraries, its limits, and whether it reaches the other workers."""

from __future__ import annotations

import contextlib
import glob
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import resource
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from horovod_spark_ext.cli.report import AbsentError
from horovod_spark_ext.extras import install_command
from horovod_spark_ext.runtime import placement, progress, worker_context
from horovod_spark_ext.runtime.worker_context import WorkerContext

# By extra: the framework's name, the packages that it comes as, and the module of ours that trains with it.
FRAMEWORKS = {
    "torch": ("PyTorch", ("torch",), "torch.training.trainer"),
    "lightning": ("Lightning", ("pytorch_lightning", "lightning"), "lightning.trainer"),
    "keras": ("Keras", ("keras",), "keras.training.trainer"),
}
SHARED_MEMORY = "/dev/shm"

_CONNECT_SECONDS = 10.0
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Imported:
    """A framework, in a process that has imported it and done nothing else."""

    versions: dict[str, str]  # Its own, and that of the library whose tensors it uses.
    library: str  # "torch" or "tensorflow".
    gpus: int
    is_cpu_build: bool
    resident_bytes: int
    virtual_bytes: int


@dataclass(frozen=True)
class Worker:
    """What one worker has found."""

    host: str
    address: str
    local_size: int
    versions: dict[str, str]
    frameworks: dict[str, Imported]
    import_errors: dict[str, str]
    unreached: list[str]
    assigned_gpus: tuple[str, ...]
    gpu_problem: str | None
    has_gpu_device: bool
    shared_bytes: int  # What is free in /dev/shm, or 0 if that cannot be written.
    memory_bytes: int  # The host's, or its container's.
    address_space_limit: int | None


def examine(keras_backend: str | None, extras: Sequence[str], seconds: float, *, any_port: bool) -> Worker:
    """Run on every worker of a launch.

    Args:
        keras_backend: The driver's, which a fit's workers take over.
        extras: The frameworks to import.
        seconds: The limit on each import.
        any_port: Whether the engine also listens outside ``port_range``.
    """
    progress.enter(progress.Phase.UNWATCHED)  # Each wait below has a limit of its own.
    context = worker_context.current()
    unreached = _unreached(context, any_port=any_port)
    if keras_backend is not None:
        os.environ["KERAS_BACKEND"] = keras_backend
    frameworks, errors = {}, {}
    for extra in extras:
        try:
            frameworks[extra] = try_framework(extra, seconds)
        except AbsentError:
            errors[extra] = "it is not installed"
        except Exception as error:
            errors[extra] = str(error)
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return Worker(
        host=socket.gethostname(),
        address=context.host,
        local_size=context.local_size,
        versions=base_versions(),
        frameworks=frameworks,
        import_errors=errors,
        unreached=unreached,
        assigned_gpus=context.gpus,
        gpu_problem=_gpu_problem(context, frameworks),
        has_gpu_device=bool(glob.glob("/dev/nvidia[0-9]*")),
        shared_bytes=shutil.disk_usage(SHARED_MEMORY).free if os.access(SHARED_MEMORY, os.W_OK) else 0,
        memory_bytes=_memory_bytes(),
        address_space_limit=None if limit == resource.RLIM_INFINITY else limit,
    )


def version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def base_versions() -> dict[str, str]:
    """The versions of Python and of the compiled libraries that every fit uses."""
    return {"Python": platform.python_version()} | {name: version_of(name) for name in ("numpy", "pyarrow")}


def package_of(extra: str) -> str:
    """The name under which a framework is installed."""
    if (package := next(filter(importlib.util.find_spec, FRAMEWORKS[extra][1]), None)) is None:
        raise AbsentError(f"Run: {install_command(extra)}")
    return package


def try_framework(extra: str, seconds: float) -> Imported:
    """Import a framework as a worker does, in a process of its own."""
    code = f"import {__name__} as probes; probes.print_imported({extra!r}, {package_of(extra)!r})"
    return Imported(**json.loads(in_new_process(code, seconds)))


def print_imported(extra: str, package: str) -> None:
    module = importlib.import_module(package)
    library = module.config.backend() if extra == "keras" else "torch"
    tensors = importlib.import_module(library)
    importlib.import_module(f"horovod_spark_ext.{FRAMEWORKS[extra][2]}")
    if library == "tensorflow":
        gpus, is_built = (
            len(tensors.config.list_physical_devices("GPU")),
            tensors.test.is_built_with_gpu_support(),
        )
    else:
        gpus = tensors.cuda.device_count() if tensors.cuda.is_available() else 0
        is_built = tensors.backends.cuda.is_built()
    versions = {package: str(module.__version__), library: str(tensors.__version__)}
    memory = psutil.Process().memory_info()
    print(json.dumps(asdict(Imported(versions, library, gpus, not is_built, memory.rss, memory.vms))))


def in_new_process(code: str, seconds: float) -> str:
    """Return the last line that ``code`` prints. A broken library may crash the process that imports it."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        ended = subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"Its import took more than {seconds:g} s.") from None
    if ended.returncode:
        raise RuntimeError(
            (ended.stderr.strip() or f"Its import ended with code {ended.returncode}.").splitlines()[-1]
        )
    return ended.stdout.strip().rpartition("\n")[2]


def _gpu_problem(context: WorkerContext, frameworks: Mapping[str, Imported]) -> str | None:
    """Why a fit would refuse this worker's GPU."""
    try:
        for each in frameworks.values():
            worker_context.require_gpu(context, each.gpus, each.library, is_cpu_build=each.is_cpu_build)
            worker_context.choose_gpu(context, each.gpus)
    except RuntimeError as error:
        return str(error)
    return None


def _memory_bytes() -> int:
    limits = [int(psutil.virtual_memory().total)]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Where there is no limit, the file says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _unreached(context: WorkerContext, *, any_port: bool) -> list[str]:
    """Connect to one worker at each address, and describe the connections that fail.

    A listener answers with a token, because an address such as Docker's bridge exists on every host.
    """
    token = secrets.token_hex(8)
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(placement.listen(context.host))]
        address = listeners[0].getsockname()[0]
        if any_port:
            listeners.append(stack.enter_context(placement.listen_at(address, 0)))
        for listener in listeners:
            threading.Thread(target=_answer, args=(listener, token), daemon=True).start()
        own = [socket.gethostname(), address, [each.getsockname()[1] for each in listeners], token]
        peers = {
            (each[0], each[1]): each for each in map(json.loads, context.exchange("check", json.dumps(own)))
        }
        targets = [(host, at, port, sign) for host, at, ports, sign in peers.values() for port in ports]
        with ThreadPoolExecutor(32) as pool:
            failures = list(pool.map(lambda target: _call(*target), targets))
        context.exchange("check", "")  # The listeners stay open until every worker has called.
    return list(filter(None, failures))


def _answer(listener: socket.socket, token: str) -> None:
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as connection:
                connection.sendall(token.encode())


def _call(host: str, address: str, port: int, token: str) -> str | None:
    try:
        with socket.create_connection((address, port), _CONNECT_SECONDS) as connection:
            if connection.recv(len(token), socket.MSG_WAITALL) == token.encode():
                return None
            reason = "another program answered"
    except OSError as error:
        reason = error.strerror or f"no answer in {_CONNECT_SECONDS:g} s"
    return f"{host} at {address}, port {port} ({reason})"
