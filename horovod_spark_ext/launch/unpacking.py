"""Stands in for a package in the archive that is shipped to executors, under that package's name.

The packages read their own ``__init__.pyi``, so they cannot run from a zip file. Importing this unpacks them
beside the archive, and puts the real package in its place.
"""

import importlib.util
import os
import shutil
import sys
import tempfile
import zipfile


def _become(name: str, archive: str) -> None:
    folder = f"{archive}.unpacked"
    if not os.path.isdir(folder):
        draft = tempfile.mkdtemp(dir=os.path.dirname(archive))
        try:
            with zipfile.ZipFile(archive) as files:
                files.extractall(draft, [each for each in files.namelist() if each.startswith("packages/")])
            os.rename(os.path.join(draft, "packages"), folder)
        except OSError:
            if not os.path.isdir(folder):  # Otherwise another task was quicker.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, name, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if "." not in __name__:
    _become(__name__, os.path.dirname(os.path.abspath(__file__)))
