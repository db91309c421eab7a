"""Importing this module imports TensorFlow without Keras, in a Spark Python worker that may score later.

The worker also runs the user's other code, so Keras's back end has to stay open.
"""

import importlib.util
import os
import sys

# TensorFlow's last step imports this module, and does without it if that fails.
_EAGER_IMPORT = "keras.src.optimizers"


def _import_tensorflow() -> None:
    # Once TensorFlow is loaded, PyTorch's import of triton crashes the process (tensorflow issue 124205).
    if "keras" in sys.modules or importlib.util.find_spec("triton") is not None:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # A task has no log of its own for these notices.
    sys.modules[_EAGER_IMPORT] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tensorflow")
    finally:
        del sys.modules[_EAGER_IMPORT]


_import_tensorflow()
