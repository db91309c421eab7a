"""Pickles that carry the user's functions and classes to another process."""

from __future__ import annotations

import io
import os
import pickle
import sys
from operator import methodcaller
from types import CodeType
from typing import Any

import cloudpickle

_VERSION = 1


class _Reduced:
    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Any:
        return self._recipe


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle 3.1.3 drops file names, so a traceback could not show the lines of the user's script.
        if type(obj) is CodeType:
            code = _Reduced(self.dispatch_table[CodeType](obj))
            return methodcaller("replace", co_filename=obj.co_filename), (code,)
        return super().reducer_override(obj)


def dumps(obj: Any) -> bytes:
    """Pickle ``obj``: what a script or notebook defines by value, what a module defines by name."""
    buffer = io.BytesIO()
    pickle.dump((_VERSION, sys.version_info[:2], [os.path.abspath(entry) for entry in sys.path]), buffer)
    _Pickler(buffer).dump(obj)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """Undo :func:`dumps`. Like any pickle, ``data`` must be trusted.

    Those of the sender's import folders that exist here go to the end of ``sys.path``, so a module that
    lies beside the user's script is found, and never hides one that is installed here.
    """
    buffer = io.BytesIO(data)
    version, *header = pickle.load(buffer)
    if version > _VERSION:
        raise ValueError(
            f"This payload has format version {version}, and this horovod_spark_ext reads up to {_VERSION}. "
            "Install the same version on the driver and the executors."
        )
    python, folders = header
    if python == sys.version_info[:2]:  # Another Python's libraries would only fail in stranger ways.
        for folder in folders:
            if folder not in sys.path and os.path.exists(folder):
                sys.path.append(folder)
    return pickle.load(buffer)
