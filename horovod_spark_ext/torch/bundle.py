"""A module and the objects that refer to it, as bytes."""

# MERGED Objects that refer to a module, such as a loss with a penalty on its weights, moved to a copy of it.

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from horovod_spark_ext.runtime import pickling


@dataclass(frozen=True)
class Bundle:
    """``weights`` is a state dict as ``torch.save`` writes it, and ``objects`` a pickle of everything else.

    They travel together, so that an optimizer or a closure still means the same parameters on arrival.
    """

    objects: bytes = field(repr=False)
    weights: bytes = field(repr=False)

    @classmethod
    def of(cls, parts: Mapping[str, Any]) -> Bundle:
        """``parts["model"]`` is the module, if there is one."""
        objects, weights = io.BytesIO(), io.BytesIO()
        pickler = Pickler(objects, parts.get("model"))
        pickler.dump(dict(parts))
        torch.save(pickler.weights, weights)
        return cls(objects.getvalue(), weights.getvalue())

    def open(self) -> dict[str, Any]:
        """A new copy of the parts, with the module on the CPU."""
        weights = torch.load(io.BytesIO(self.weights), map_location="cpu", weights_only=True)
        parts: dict[str, Any] = _Unpickler(io.BytesIO(self.objects), weights).load()
        return parts


class Pickler(pickling.Pickler):
    def __init__(self, file: io.BytesIO, module: Any) -> None:
        super().__init__(file)
        self.weights: dict[str, torch.Tensor] = {}
        self._in_scripts: dict[int, tuple[nn.Module, str, torch.Tensor]] = {}
        if isinstance(module, nn.Module):
            for script in _scripts(module):
                self._in_scripts |= {
                    id(each): (script, name, each) for name, each in script.named_parameters()
                }
            self.weights = {
                name: tensor
                for name, tensor in (*module.named_parameters(), *module.named_buffers())
                if type(tensor) in (torch.Tensor, nn.Parameter) and not vars(tensor)
            }
        self._names = {id(tensor): name for name, tensor in self.weights.items()}

    def persistent_id(self, obj: Any) -> str | None:
        return None if id(obj) in self._in_scripts else self._names.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.jit.ScriptModule):
            buffer = io.BytesIO()
            torch.jit.save(obj, buffer)
            return load_script, (buffer.getvalue(),)
        if id(obj) in self._in_scripts:
            return script_parameter, self._in_scripts[id(obj)][:2]
        if type(obj) in (nn.UninitializedParameter, nn.UninitializedBuffer):  # Its pickle forgets the type.
            return type(obj), (obj.requires_grad, None, obj.dtype)
        if isinstance(obj, nn.Module) and is_parametrized(obj):  # It refuses to give its state.
            return object.__new__, (type(obj),), vars(obj)
        if isinstance(obj, Optimizer) and type(obj).__getstate__ is Optimizer.__getstate__:
            return object.__new__, (type(obj),), _whole_state(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__(file)
        self._weights = weights

    def persistent_load(self, pid: Any) -> torch.Tensor:
        return self._weights[pid]

    def find_class(self, module: str, name: str) -> Any:
        # A tensor that is no weight, such as a loss's or a cached mask, may come from a worker's GPU.
        if (module, name) == ("torch.storage", "_load_from_bytes") and not torch.cuda.is_available():
            return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        return super().find_class(module, name)


def _whole_state(optimizer: Optimizer) -> dict[str, Any]:
    """torch's own pickle drops what a subclass's constructor set.

    A method that was replaced on the instance, as a scheduler does to ``step``, means the original object.
    """
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not callable(getattr(type(optimizer), name, None)) and not name.endswith("_hooks")
    }


def _scripts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        yield module
    else:
        for child in module.children():
            yield from _scripts(child)


# Saved models name these two functions, so they must keep their names and their module.
def load_script(data: bytes) -> Any:
    return torch.jit.load(io.BytesIO(data), map_location="cpu")


def script_parameter(script: nn.Module, name: str) -> torch.Tensor:
    return dict(script.named_parameters())[name]


def detached(value: Any, module: nn.Module) -> bytes:
    """A pickle that has the names of the module's parts in place of the parts."""
    file = io.BytesIO()
    _Pickler(file, module).dump(value)
    return file.getvalue()


def attached(data: bytes, module: nn.Module) -> Any:
    return _ReferenceUnpickler(io.BytesIO(data), module).load()


def moved(value: Any, old: nn.Module, new: nn.Module) -> Any:
    """``value`` itself, or if it refers to ``old``, a copy that refers to ``new``."""
    file = io.BytesIO()
    pickler = _Pickler(file, old, among=_parts(new))
    pickler.dump(value)
    return attached(file.getvalue(), new) if pickler.has_references else value


def _parts(module: nn.Module) -> dict[str, Any]:
    return dict([*module.named_modules(), *module.named_parameters(), *module.named_buffers()])


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO, module: nn.Module, among: dict[str, Any] | None = None) -> None:
        super().__init__(file, None)
        self.has_references = False
        self._parts = _parts(module)  # Kept, or their ids could pass to other objects.
        self._names = {id(part): name for name, part in self._parts.items() if among is None or name in among}

    def persistent_id(self, obj: Any) -> str | None:
        self.has_references |= id(obj) in self._names
        return self._names.get(id(obj))


class _ReferenceUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, module: nn.Module) -> None:
        super().__init__(file)
        self._parts = _parts(module)

    def persistent_load(self, pid: Any) -> Any:
        return self._parts[pid]
