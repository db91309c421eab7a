"""Stands in for a package in the archive that is shipped to executors, under that package's name.

The archive only fills gaps, so importing this puts the installed package in its place, if there is one.
Otherwise it unpacks the driver's copy: the packages read their own ``__init__.pyi``, and cannot run zipped.
"""

import importlib.util
import os
import shutil
import sys
import tempfile
import zipfile


def _become(name: str, archive: str) -> None:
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
