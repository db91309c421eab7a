"""Finds the libraries that a worker will import to load the user's objects, so that it can do so early."""

from __future__ import annotations

import contextlib
import os
from types import FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

# These take seconds to import, and leave a process safe to fork. Any other module might start threads, open a
# connection or draw random numbers, which all of the workers would then share.
_FORK_SAFE = ("peft", "torchmetrics", "transformers")


def library_modules(*objects: Any) -> list[str]:
    """Return the modules of well-known libraries that a pickle of these objects would name."""
    with open(os.devnull, "wb") as nowhere:
        finder = _ModuleFinder(nowhere)
        with contextlib.suppress(Exception):  # The real pickling explains what is wrong.
            finder.dump(objects)
    return sorted(name for name in finder.modules if name.partition(".")[0] in _FORK_SAFE)


class _ModuleFinder(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes where each class and function comes from, and passes over the values of arrays and tensors."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> str | None:
        kind = type(value)
        if issubclass(kind, ModuleType):
            self.modules.add(value.__name__)
        elif issubclass(kind, type | FunctionType):
            self.modules.add(str(value.__module__))
        return "array" if hasattr(kind, "__dlpack__") else None
