"""Builds Horovod for the frameworks in this environment: python -m horovod_spark_ext.install_horovod"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from horovod_spark_ext.runtime.placement import usable_cores

REQUIREMENT = "horovod==0.28.1"
FRAMEWORKS = ("torch", "tensorflow")

# The newest on which Horovod's operations are known to compile. 2.22 lacks a header that they include.
_LAST_TENSORFLOW = (2, 18)
_PERCENT = re.compile(r"\[\s*(\d+)%\]")
_LINES_SHOWN = 30
_PIP_INSTALL = (sys.executable, "-m", "pip", "install")


class InstallError(SystemExit):
    """Ends the program with this message and the exit code 1."""


def default_frameworks() -> list[str]:
    found = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    if "tensorflow" in found and (version := _tensorflow_version()) > _LAST_TENSORFLOW:
        found.remove("tensorflow")
        print(
            f"Leaving out TensorFlow {version[0]}.{version[1]}: Horovod is known to build up to "
            f"{_LAST_TENSORFLOW[0]}.{_LAST_TENSORFLOW[1]}. Keras then uses the native engine."
        )
    return found


def install(frameworks: Sequence[str]) -> None:
    if not frameworks:
        raise InstallError(
            "Horovod needs a framework to build for. Install torch, or TensorFlow 2.18, first."
        )
    if absent := [name for name in frameworks if not importlib.util.find_spec(name)]:
        raise InstallError(
            f"Horovod builds against what is installed, so install {' and '.join(absent)} first."
        )
    compiler = _tool("a C++ compiler", os.environ.get("CXX") or "c++", "g++")
    _tool("CMake", os.environ.get("HOROVOD_CMAKE") or "cmake", "cmake")
    _tool("make", "make", "make")
    print(f"Building {REQUIREMENT} for {' and '.join(frameworks)}. This takes some minutes.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        env = {**_settings(frameworks), **os.environ, "CXX": _wrapper(Path(folder), compiler)}
        # Horovod's default is 8 jobs, and a calling make's flags name a job server that is closed here.
        env["MAKEFLAGS"] = f"-j{usable_cores()}"
        _run([*_PIP_INSTALL, "setuptools", "wheel", "packaging", "cffi", "pyyaml"], env)
        # pip's cache does not know which frameworks a wheel was built against.
        fresh = ["--no-cache-dir", "--no-build-isolation", "--no-deps", "--force-reinstall"]
        _run([*_PIP_INSTALL, "--verbose", *fresh, REQUIREMENT], env)
    for name in frameworks:
        _run([sys.executable, "-c", f"import horovod.{name} as hvd; assert hvd.gloo_built()"])
    print(f"Horovod is installed for {' and '.join(frameworks)}.")


def _settings(frameworks: Sequence[str]) -> dict[str, str]:
    """Horovod's build variables. The user's own win, such as HOROVOD_GPU_OPERATIONS=NCCL."""
    names = {"torch": "PYTORCH", "tensorflow": "TENSORFLOW"}
    chosen = {
        f"HOROVOD_{'WITH' if key in frameworks else 'WITHOUT'}_{name}": "1" for key, name in names.items()
    }
    return chosen | {
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo without it.
    }


def _wrapper(folder: Path, compiler: str) -> str:
    """Horovod asks for C++14 and torch's headers need 17. The last flag wins, and no debug data is faster."""
    path = folder / "c++"
    path.write_text(f'#!/bin/sh\nexec {shlex.quote(compiler)} "$@" -std=c++17 -g0\n')
    path.chmod(0o755)
    return str(path)


def _tool(what: str, name: str, package: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise InstallError(
            f"Building Horovod needs {what}, and {name!r} was not found. Install it (on Debian or Ubuntu: "
            f"apt-get install {package}), or do without: the native engine needs no compiler."
        )
    return found


def _tensorflow_version() -> tuple[int, ...]:
    [distribution, *_] = importlib.metadata.packages_distributions()["tensorflow"]
    return tuple(map(int, importlib.metadata.version(distribution).split(".")[:2]))


def _run(command: Sequence[str], env: dict[str, str] | None = None) -> None:
    """Show the build's progress, and the end of its output if it fails."""
    last: deque[str] = deque(maxlen=_LINES_SHOWN)
    errors: deque[str] = deque(maxlen=_LINES_SHOWN)
    shown = 0
    with subprocess.Popen(
        command, env=env, text=True, errors="replace", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or ():
            last.append(line)
            if "error" in line.lower():
                errors.append(line)
            if (match := _PERCENT.search(line)) and int(match[1]) >= shown + 10:
                shown = int(match[1])
                print(f"Compiling: {shown}%", flush=True)
    if process.returncode:
        raise InstallError(f"{shlex.join(command)} failed:\n{''.join(dict.fromkeys([*errors, *last]))}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m horovod_spark_ext.install_horovod", description=__doc__)
    parser.add_argument(
        "--frameworks", nargs="+", choices=FRAMEWORKS, help="by default, all that can be built"
    )
    install(parser.parse_args(arguments).frameworks or default_frameworks())


if __name__ == "__main__":
    main()
