"""Pickles that carry the user's functions and classes to another process."""

from __future__ import annotations

import io
import os
import pickle
import sys
from typing import Any

from horovod_spark_ext.runtime.pickling import Pickler

_VERSION = 1


def dumps(obj: Any) -> bytes:
    """Pickle ``obj``: what a script or notebook defines by value, what a module defines by name."""
    buffer = io.BytesIO()
    pickle.dump((_VERSION, sys.version_info[:2], [os.path.abspath(entry) for entry in sys.path]), buffer)
    Pickler(buffer).dump(obj)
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
