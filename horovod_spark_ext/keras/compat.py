"""What differs between the versions of NumPy under Keras."""

from __future__ import annotations

import inspect
from typing import Any

import keras
import numpy as np


def mend_variables() -> None:
    """Keras 3.16 hands NumPy ``copy=None``, which NumPy 1 refuses, so that no model can be saved there."""
    # The class that defines the method is not public.
    owner: Any = next(base for base in keras.Variable.__mro__ if "__array__" in vars(base))
    original = owner.__array__
    copy = inspect.signature(original).parameters.get("copy")
    if not np.__version__.startswith("1.") or copy is None or copy.default is not None:
        return

    def as_array(self: Any, dtype: Any = None, *, copy: bool | None = False) -> Any:
        return original(self, dtype, copy=bool(copy))

    owner.__array__ = as_array
