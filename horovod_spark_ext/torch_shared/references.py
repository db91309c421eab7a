"""Objects that refer to a module, such as a loss with a penalty on its weights, moved to a copy of it."""

from __future__ import annotations

import io
import pickle
from typing import Any

from torch import nn

from horovod_spark_ext.torch_shared import bundle


def detached(value: Any, module: nn.Module) -> bytes:
    """A pickle that has the names of the module's parts in place of the parts."""
    file = io.BytesIO()
    _Pickler(file, module).dump(value)
    return file.getvalue()


def attached(data: bytes, module: nn.Module) -> Any:
    return _Unpickler(io.BytesIO(data), module).load()


def moved(value: Any, old: nn.Module, new: nn.Module) -> Any:
    """``value`` itself, or if it refers to ``old``, a copy that refers to ``new``."""
    file = io.BytesIO()
    pickler = _Pickler(file, old, among=_parts(new))
    pickler.dump(value)
    return attached(file.getvalue(), new) if pickler.has_references else value


def _parts(module: nn.Module) -> dict[str, Any]:
    return dict([*module.named_modules(), *module.named_parameters(), *module.named_buffers()])


class _Pickler(bundle.Pickler):
    def __init__(self, file: io.BytesIO, module: nn.Module, among: dict[str, Any] | None = None) -> None:
        super().__init__(file, None)
        self.has_references = False
        self._parts = _parts(module)  # Kept, or their ids could pass to other objects.
        self._names = {id(part): name for name, part in self._parts.items() if among is None or name in among}

    def persistent_id(self, obj: Any) -> str | None:
        self.has_references |= id(obj) in self._names
        return self._names.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, module: nn.Module) -> None:
        super().__init__(file)
        self._parts = _parts(module)

    def persistent_load(self, pid: Any) -> Any:
        return self._parts[pid]
