"""Pickles a module together with the objects that refer to it, such as its optimizer and its losses.

Saved models hold these pickles, which may name this module by an earlier path in ``stored_paths``.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from horovod_spark_ext.runs.blobs import Blob, Folder, LocalFolder, MemoryBlob
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.saving import tensor_files, unsharded
from horovod_spark_ext.torch.saving.table_files import StoredRows, rebuild_table
from horovod_spark_ext.torch.saving.tables import Table, tables_of
from horovod_spark_ext.torch.saving.tensor_files import Mode

# The names of a bundle's files: its pickle, and the groups of its tensors.
OBJECTS = "objects"
WEIGHTS, TENSORS, OPTIMIZER = "weights", "tensors", "optimizer"
_HOLLOW_BYTES = 64 << 10
# The pickles of format version 4 hold this key.
_ATTRIBUTES = "horovod_spark_ext.tensor_attributes"


@dataclass(frozen=True)
class Bundle:
    """A module and related objects as files.

    They are pickled together, so that an optimizer or a closure refers to the same parameters after loading.

    Attributes:
        files: "objects" is a pickle of everything but the tensors. The others are safetensors: "weights" and
            "weights-1" onwards have the module's parameters and buffers by name, and "tensors" the rest.
            "table-0-0" and its like have the rows of sharded layers.
        network: The bundle that has the module, if that was already packed.
    """

    files: Mapping[str, Blob]
    network: Bundle | None = None

    @staticmethod
    def of(parts: Mapping[str, Any], optimizer: Any = None) -> Bundle:
        """Pickle ``parts``, in which the key "model" holds the module or its bundle, if there is one.

        Large files go to this host's disk. ``optimizer`` is packed apart, and opens as a part of that name.
        """
        if isinstance(network := parts.get("model"), Bundle):
            return replace(Bundle.of({**parts, "model": None}, optimizer), network=network)
        packed = Packed.of(parts, optimizer)
        return Bundle(packed.write(None if packed.is_small else LocalFolder()))

    def open(self, mode: Mode = "copied") -> dict[str, Any]:
        """Load a new copy of the parts, with the module on the CPU. Its tables stay in their files."""
        parts, load_optimizer = self.open_in_turn(mode)
        return parts | load_optimizer()

    def open_in_turn(self, mode: Mode = "copied") -> tuple[dict[str, Any], Callable[[], dict[str, Any]]]:
        """Load the parts but for an optimizer that was packed apart. The function loads that, once."""
        file = io.BytesIO(self.files[OBJECTS].read())
        layout, files = pickle.load(file), None if mode == "hollow" else self.files
        tables = {name: StoredRows(entry, files) for name, entry in layout.items() if "files" in entry}
        unpickler = _Unpickler(file, tensor_files.Reader(layout, self.files, mode), tables)
        parts = unpickler.load()
        if self.network is not None:
            parts["model"] = self.network.open_in_turn(mode)[0]["model"]
        return parts, unpickler.load


@dataclass(frozen=True)
class Packed:
    """What a bundle's files will hold. The tensors are still the originals."""

    objects: bytes
    contents: dict[str, dict[str, torch.Tensor]]
    tables: Sequence[Table] = ()  # Those that are still to be written.

    @classmethod
    def of(cls, parts: Mapping[str, Any], optimizer: Any = None, written: Sequence[Table] = ()) -> Packed:
        """Pickle the parts, and then ``optimizer`` in such a way that it can be loaded later.

        ``written`` are the module's tables, if the ranks have written their files.
        """
        file, tables = io.BytesIO(), written or tables_of(parts.get("model"))
        pickler = _TensorPickler(file, parts.get("model"), tables)
        pickler.dump(dict(parts))
        # A pickler remembers what it has written, so the second pickle refers to the objects of the first.
        pickler.group = OPTIMIZER
        pickler.dump({} if optimizer is None else {"optimizer": optimizer})
        layout, contents = tensor_files.lay_out(pickler.groups)
        layouts = {**layout, **{table.name: table.layout() for table in tables}}
        return cls(pickle.dumps(layouts) + file.getvalue(), contents, () if written else tables)

    @property
    def is_small(self) -> bool:
        tensors = (tensor for content in self.contents.values() for tensor in content.values())
        sizes = [*map(tensor_files.size_of, tensors), *(each.size * each.row_bytes for each in self.tables)]
        return len(self.objects) + sum(sizes) <= tensor_files.SMALL_BYTES

    def write(
        self, folder: Folder | None, whole: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    ) -> dict[str, Blob]:
        """Write the files, to memory if there is no folder. ``whole`` gets each tensor when it is due."""
        files: dict[str, Blob] = {}
        for name, content in chain(self.contents.items(), *(table.contents() for table in self.tables)):
            tensors = {key: whole(tensor) for key, tensor in content.items()}
            if folder is None:
                files[name] = MemoryBlob.of(tensor_files.to_bytes(tensors))
            else:
                files[name] = folder.add(name, partial(tensor_files.write, tensors))
            del tensors  # Gathered tensors must go before the next ones come.
        if folder is None:
            return files | {OBJECTS: MemoryBlob.of(self.objects)}
        return files | {OBJECTS: folder.add(OBJECTS, lambda path: path.write_bytes(self.objects))}


def open_version_4(objects: bytes, weights: bytes) -> dict[str, Any]:
    """Load the parts of format versions 1 to 4, whose weights are as ``torch.save`` writes them."""
    named = torch.load(io.BytesIO(weights), map_location="cpu", weights_only=True)
    parts: dict[str, Any] = _Unpickler(io.BytesIO(objects), named).load()
    for name, attributes in parts.pop(_ATTRIBUTES, {}).items():
        vars(named[name]).update(attributes)
    return parts


class Pickler(pickling.Pickler):
    """Writes names in place of the objects in ``named``, and handles torch objects that pickle badly.

    With a ``module``, those objects are its plain tensors.
    """

    def __init__(self, file: io.BytesIO, module: Any, named: dict[str, Any] | None = None) -> None:
        super().__init__(file)
        self.named, self.has_references = named or {}, False
        self._in_scripts: dict[int, tuple[nn.Module, str, torch.Tensor]] = {}
        if isinstance(module, nn.Module):
            for script in _scripts(module):
                self._in_scripts |= {
                    id(each): (script, name, each) for name, each in script.named_parameters()
                }
            self.named = {
                name: tensor
                for name, tensor in (*module.named_parameters(), *module.named_buffers())
                if type(tensor) in (torch.Tensor, nn.Parameter)
            }
        self._names = {id(each): name for name, each in self.named.items()}

    def persistent_id(self, obj: Any) -> str | None:
        self.has_references |= id(obj) in self._names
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
        if isinstance(obj, nn.Module) and unsharded.is_managed(obj):
            state = vars(obj) if is_parametrized(obj) else obj.__getstate__()
            return object.__new__, (unsharded.own_class(obj),), unsharded.own_state(state)
        if isinstance(obj, nn.Module) and is_parametrized(obj):  # Its __getstate__ raises.
            return object.__new__, (type(obj),), vars(obj)
        if isinstance(obj, Optimizer) and type(obj).__getstate__ is Optimizer.__getstate__:
            return object.__new__, (type(obj),), _whole_state(obj)
        return super().reducer_override(obj)


class _Stored(NamedTuple):
    """Stands for a tensor's values in a pickle."""

    name: str


class _TensorPickler(Pickler):
    """Leaves the values of all tensors out, and collects them in ``groups``."""

    def __init__(self, file: io.BytesIO, module: Any, tables: Iterable[Table]) -> None:
        super().__init__(file, module)
        self._tables = {id(table.weight): table.name for table in tables}
        named = [*module.named_parameters(), *module.named_buffers()] if isinstance(module, nn.Module) else []
        self._weight_names = {id(tensor): name for name, tensor in named}
        self.groups: dict[str, dict[str, torch.Tensor]] = {WEIGHTS: {}, TENSORS: {}, OPTIMIZER: {}}
        self.group = TENSORS  # That of the tensors which are not the module's.

    def persistent_id(self, obj: Any) -> str | None:
        return obj.name if type(obj) is _Stored else None

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._tables:
            return rebuild_table, (_Stored(self._tables[id(obj)]), obj.requires_grad)
        if not tensor_files.is_storable(obj) or id(obj) in self._in_scripts:
            return super().reducer_override(obj)
        group = WEIGHTS if id(obj) in self._weight_names else self.group
        name = self._weight_names.get(id(obj)) or f"{group}#{len(self.groups[group])}"
        is_sharded = tensor_files.is_sharded(obj)
        self.groups[group][name] = obj if is_sharded else obj.detach().resolve_conj().resolve_neg()
        # Moving a module does not move its plain attributes, such as a cached mask.
        device = str(obj.device) if group == TENSORS else "cpu"
        arguments = _Stored(name), isinstance(obj, nn.Parameter), obj.requires_grad, device
        # Libraries mark tensors with attributes, which may be any object and so belong in the pickle.
        attributes = None if is_sharded else vars(obj) or None
        return rebuild_tensor, arguments, attributes, None, None, set_attributes


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        file: io.BytesIO,
        named: Mapping[str, Any] | tensor_files.Reader,
        tables: Mapping[str, StoredRows] | None = None,
    ) -> None:
        super().__init__(file)
        self._named, self._tables = named, tables or {}

    def persistent_load(self, pid: Any) -> Any:
        return self._tables.get(pid) or self._named[pid]

    def find_class(self, module: str, name: str) -> Any:
        # A tensor outside the weights, such as a loss's or a cached mask, may come from a worker's GPU.
        if (module, name) == internals.STORAGE_LOADER and not torch.cuda.is_available():
            return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        return super().find_class(module, name)


def _whole_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return an optimizer's attributes. torch's own pickle drops those that a subclass has set.

    Methods that were replaced on the instance, as a scheduler replaces ``step``, are left out, because they
    are bound to the original object.
    """
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not callable(getattr(type(optimizer), name, None)) and not name.endswith(internals.HOOKS_SUFFIX)
    }


def _scripts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        yield module
    else:
        for child in module.children():
            yield from _scripts(child)


# Saved models name these four functions, so they must keep their names and their module.
def rebuild_tensor(
    values: torch.Tensor, is_parameter: bool, requires_grad: bool, device: str
) -> torch.Tensor:
    if device.startswith("cuda") and (torch.device(device).index or 0) < torch.cuda.device_count():
        values = values.to(device)
    return nn.Parameter(values, requires_grad) if is_parameter else values.requires_grad_(requires_grad)


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def load_script(data: bytes) -> Any:
    return torch.jit.load(io.BytesIO(data), map_location="cpu")


def script_parameter(script: nn.Module, name: str) -> torch.Tensor:
    return dict(script.named_parameters())[name]


def dump_by_reference(value: Any, module: nn.Module | None) -> bytes:
    """Pickle ``value`` with names in place of the module's layers, parameters and buffers."""
    file = io.BytesIO()
    Pickler(file, None, _parts(module)).dump(value)
    return file.getvalue()


def load_by_reference(data: bytes, module: nn.Module | None) -> Any:
    """Load a pickle from ``dump_by_reference``, and look its names up in ``module``."""
    return _Unpickler(io.BytesIO(data), _parts(module)).load()


def hollow_copy(module: nn.Module) -> Any:
    """Copy a module without the values of its large tensors, which take no memory until they are written."""
    file = io.BytesIO()
    pickler = Pickler(file, module)
    pickler.dump(module)

    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        is_large = tensor.layout == torch.strided and tensor.nbytes > _HOLLOW_BYTES
        values = torch.empty_like(tensor, device="cpu") if is_large else tensor.detach().to("cpu", copy=True)
        copy = rebuild_tensor(values, isinstance(tensor, nn.Parameter), tensor.requires_grad, "cpu")
        set_attributes(copy, vars(tensor))
        return copy

    file.seek(0)
    return _Unpickler(file, {name: hollow(each) for name, each in pickler.named.items()}).load()


def rebound(value: Any, old: nn.Module, new: nn.Module) -> Any:
    """Return a copy of ``value`` that refers to ``new`` in place of ``old``, or itself if it does not."""
    file, in_new = io.BytesIO(), _parts(new)
    pickler = Pickler(file, None, {name: part for name, part in _parts(old).items() if name in in_new})
    pickler.dump(value)
    return load_by_reference(file.getvalue(), new) if pickler.has_references else value


def _parts(module: nn.Module | None) -> dict[str, Any]:
    if module is None:
        return {}
    return dict([*module.named_modules(), *module.named_parameters(), *module.named_buffers()])
