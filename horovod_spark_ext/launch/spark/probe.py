"""What runs on an executor that may lack this package, and so imports only the standard library.

The probe travels by value, and reports what the executor has. In the archive that is shipped to executors,
this file also stands in for each package, under that package's name.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import pickle
import shutil
import socket
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGES = ("horovod_spark_ext", "data_loaders")
PURE_NEEDS = ("cloudpickle", "fsspec", "lazy_loader", "tenacity", "typing_extensions")
COMPILED_NEEDS = ("numpy", "psutil", "pyarrow")


def source_files(name: str) -> dict[str, Path]:
    """The files of an installed package or module, by their path in an archive. Empty if it is missing."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None or not os.path.isfile(spec.origin):
        return {}
    origin = Path(spec.origin)
    if not spec.submodule_search_locations:
        return {origin.name: origin}
    paths = (path for path in origin.parent.rglob("*") if path.suffix in (".py", ".pyi"))
    return {f"{name}/{path.relative_to(origin.parent).as_posix()}": path for path in sorted(paths)}


def installation() -> dict[str, Any]:
    """Which copy of the package this process would use, or what it lacks."""
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(PACKAGES[0])
    if spec is not None and spec.origin is not None and not spec.submodule_search_locations:
        importlib.import_module(PACKAGES[0])  # A shipped copy unpacks itself.
    missing = [name for name in PURE_NEEDS + COMPILED_NEEDS if importlib.util.find_spec(name) is None]
    found: dict[str, Any] = {"host": socket.gethostname(), "missing": missing}
    files = [source_files(name) for name in PACKAGES]
    if not files[0]:
        missing.append(PACKAGES[0])
        return found
    # A version number says too little: a checkout keeps its number while its code changes.
    digest = hashlib.sha256()
    for name, path in sorted((files[0] | files[1]).items()):
        digest.update(name.encode() + b"\0" + path.read_bytes().replace(b"\r\n", b"\n") + b"\0")
    folder = str(files[0][f"{PACKAGES[0]}/__init__.py"].parent.parent)
    records = importlib.metadata.distributions(name="horovod-spark-ext", path=[folder])
    version = next((record.version for record in records), None)
    return found | {"folder": folder, "version": version, "digest": digest.hexdigest()[:12]}


def is_same(found: dict[str, Any], of_driver: dict[str, Any]) -> bool:
    """Whether an executor has the driver's copy. A checkout may have been edited since that was made."""
    folder = found.get("folder", "")
    is_one_folder = (found["host"], folder) == (of_driver["host"], of_driver.get("folder"))
    is_shipped = os.path.basename(folder) == f"{of_driver.get('archive')}.unpacked"
    return is_one_folder or is_shipped or found.get("digest") == of_driver.get("digest")


def report(of_driver: dict[str, Any], pickled_check: bytes | None) -> Iterator[dict[str, Any]]:
    """Reply with the installation and, if it is the driver's, with what the check finds wrong."""
    found = installation()
    if pickled_check is not None and not found["missing"] and is_same(found, of_driver):
        found["problem"] = pickle.loads(pickled_check)()
    yield found


def _become(name: str, archive: str) -> None:
    """Put the installed package in this module's place, or else unpack the driver's copy.

    The packages read their own ``__init__.pyi``, so they cannot run zipped.
    """
    del sys.modules[name]
    # Spark put it ahead of what is installed.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != archive]
    spec = importlib.util.find_spec(name)
    with zipfile.ZipFile(archive) as files:
        packed = [each for each in files.namelist() if each.startswith("packages/")]
        if not all(map(_is_installed, {each.split("/")[1].removesuffix(".py") for each in packed})):
            sys.path.append(_unpacked(files, packed, f"{archive}.unpacked"))
    if spec is None or spec.origin is None:
        spec = importlib.util.find_spec(name)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # A mere folder of that name has no origin.


def _unpacked(files: zipfile.ZipFile, names: list[str], folder: str) -> str:
    if not os.path.isdir(folder):
        draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
        try:
            files.extractall(draft, names)
            os.rename(os.path.join(draft, "packages"), folder)
        except OSError:
            if not os.path.isdir(folder):  # Otherwise another task was quicker.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


if "." not in __name__:
    _become(__name__, os.path.dirname(os.path.abspath(__file__)))
