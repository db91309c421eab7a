"""What differs between the versions of NumPy under Keras."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from horovod_spark_ext.keras import internals


def mend_variables() -> None:
    """Make saving work under NumPy 1, which refuses the ``copy=None`` that Keras 3.16 hands it."""
    owner = internals.variable_base()
    original = owner.__array__
    copy = inspect.signature(original).parameters.get("copy")
    if not np.__version__.startswith("1.") or copy is None or copy.default is not None:
        return

    def as_array(self: Any, dtype: Any = None, *, copy: bool | None = False) -> Any:
        return original(self, dtype, copy=bool(copy))

    owner.__array__ = as_array
