"""The module paths in stored pickles: public ones for new files, and old ones kept importable.

A pickle names each class and function by the module that defined it. Spark's ``PipelineModel.load`` and a
plain ``torch.load`` import that module themselves, so a table in our own unpickler would not reach them.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# Each module that a release's pickles may name, and the module that has those names now.
MOVED = {
    "data_loaders.columns": "data_loaders",
    "data_loaders.dataset": "data_loaders",
    "data_loaders.opening": "data_loaders.parquet.opening",
    "data_loaders.petastorm_format.codecs": "data_loaders.petastorm_format.schema",
    "data_loaders.petastorm_format.errors": "data_loaders.petastorm.errors",
    "data_loaders.petastorm_format.spark_types": "data_loaders.petastorm_format.schema",
    "data_loaders.petastorm_format.unischema": "data_loaders.petastorm_format.schema",
    "data_loaders.readers": "data_loaders",
    "data_loaders.transformation": "data_loaders",
}


def public(package: str) -> Callable[[T], T]:
    """Name ``package``, a parent that exports the decorated object, as its module, so that it may move."""

    def rename(obj: T) -> T:
        obj.__module__ = package
        return obj

    return rename


def publish(name: str) -> None:
    """Name the public module ``name`` as the module of everything in its ``__all__``.

    That module calls this itself, since cloudpickle copies a class whose module has not been imported.
    """
    module = sys.modules[name]
    for each in module.__all__:
        getattr(module, each).__module__ = name


class MovedModules:
    """An import finder and loader whose modules look each name up in the module that has it now."""

    def __init__(self, moved: Mapping[str, str]) -> None:
        self._moved = moved

    def install(self) -> None:
        # It comes last, so that it costs nothing when a module exists.
        sys.meta_path.append(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_package = any(moved.startswith(f"{name}.") for moved in self._moved)
        if name in self._moved or is_package:
            return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def forward(name: str) -> Any:
            # Tools such as inspect probe every module for `__file__`, which must not import a framework.
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(importlib.import_module(self._moved[module.__name__]), name)

        if module.__name__ in self._moved:
            vars(module)["__getattr__"] = forward
