"""Turns a failed import into advice: the extra to install, or the user's file that is in the way."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The top-level modules that each extra brings.
_BROUGHT = {
    "torch": ("torch", "safetensors"),
    "lightning": (
        "torch",
        "safetensors",
        "pytorch_lightning",
        "lightning_fabric",
        "lightning_utilities",
        "torchmetrics",
    ),
    "keras": ("keras", "tensorflow"),
    "keras-torch": ("keras", "torch"),
    "huggingface": ("torch", "safetensors", "transformers", "huggingface_hub", "peft"),
    "onnx": ("onnx", "onnxruntime", "onnxscript", "tf2onnx"),
    "plot": ("matplotlib",),
    "s3": ("s3fs",),
    "azure": ("adlfs",),
    "gcs": ("gcsfs",),
}
_OLDEST_KERAS = "3.16"
# Petastorm's own requirements hold setuptools at a version that torch refuses, so it cannot be an extra.
_PETASTORM_COMMAND = (
    'pip install "pyarrow<15" "numpy<2" dill diskcache future packaging pandas pyzmq six'
    " && pip install --no-deps petastorm==0.13.1"
)


def install_command(extra: str) -> str:
    command = f'pip install "horovod-spark-ext[{extra}]"'
    if extra.startswith("keras") and sys.version_info < (3, 11):
        return f"{command} under Python 3.11 or newer, which Keras {_OLDEST_KERAS} needs"
    return command


@contextmanager
def needing(*extras: str) -> Iterator[None]:
    """Turn a failed import in the block or the wrapped function into advice to install one of ``extras``."""
    try:
        yield
    except ImportError as error:
        # fsspec wraps the error of a file system's import.
        cause = error if error.name else error.__cause__
        missing = (cause.name or "").partition(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
        extra = next((each for each in extras if missing in _BROUGHT[each]), None)
        if extra is None or importlib.util.find_spec(missing) is not None or "pip install" in str(error):
            raise
        raise ModuleNotFoundError(
            f"This needs the {extra!r} extra of horovod-spark-ext, and {missing} is not installed. Run: "
            f"{install_command(extra)}",
            name=missing,
        ) from None


def refuse_old_keras() -> None:
    """Raise ImportError for a Keras that pip never checked, such as the one in a cluster's image."""
    try:
        found = importlib.metadata.version("keras")
    except importlib.metadata.PackageNotFoundError:
        return
    own, oldest = (list(map(int, re.findall(r"\d+", each))) for each in (found, _OLDEST_KERAS))
    if own < oldest:
        raise ImportError(
            f"horovod-spark-ext needs Keras {_OLDEST_KERAS} or newer, and {sys.executable} has {found}. "
            f"On the driver and every executor, run: {install_command('keras')}"
        )


def require_petastorm() -> None:
    """Raise ImportError with the cause and the remedy, unless the real Petastorm library imports."""
    import numpy as np
    import pyarrow as pa

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            importlib.import_module("petastorm")
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "petastorm"
        cause = "it is not installed" if is_absent else f"importing it fails with {error!r}"
        raise ImportError(
            f"reader_engine='petastorm' needs Petastorm, and {cause}. It runs on pyarrow 14, NumPy 1 and so "
            f"pyspark 3.5; this is pyarrow {pa.__version__} with NumPy {np.__version__}. Leave reader_engine "
            "out to use the native reader, or run this on the driver and every executor: "
            f"{_PETASTORM_COMMAND}"
        ) from error


def refuse_shadowing() -> None:
    """Raise ImportError if the user's own ``data_loaders`` is found before ours, which every part needs."""
    try:
        spec = importlib.util.find_spec("data_loaders")
    except ValueError:
        return
    places = [] if spec is None else list(spec.submodule_search_locations or filter(None, [spec.origin]))
    # The copy that is shipped to executors lies in an archive until it is imported.
    if places and os.path.exists(places[0]) and not os.path.exists(os.path.join(places[0], "async_mixin.py")):
        raise ImportError(
            f"{places[0]} shadows the data_loaders package, which is part of horovod-spark-ext. Rename it, "
            "and change your imports of it."
        )
