"""Turns a state into plain data and back, so that loading a checkpoint runs no code that it holds.

Plain data is None, numbers, text, tensors, and lists, tuples and dicts of those. Any other value becomes a
dict with a tag. Decoding imports nothing, and calls no function that the data names. It builds the standard
library's value types, and fills in instances of classes that the program has already defined.
"""

from __future__ import annotations

import argparse
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import io
import os
import pathlib
import pickle
import random
import sys
import sysconfig
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np

from data_loaders.user_warnings import warn
from horovod_spark_ext.runtime import pickling

TAG = "horovod_spark_ext.kind"
_SHARED = "shared"  # In a tagged dict: a name that all occurrences of one object have.
Path = tuple[Any, ...]  # The keys and indices that lead to a value.

# What becomes of a value that only code could load. "omit" leaves it to the running program. "compare" does
# so too, but only if the program's is the same, since a changed value would otherwise be lost unnoticed.
Fallback = Literal["refuse", "omit", "compare"]

_REMEDY = (
    "Give it as tensors, arrays, numbers, text and containers of those, and build it again when the state is "
    "loaded. Or, in a module that the workers import, pass its class to torch.serialization.add_safe_globals."
)
_ATOMS = (type(None), bool, int, float, str)
_NEW_OBJECT = vars(copyreg)["__newobj__"]
_CONTAINERS = (dict, list, tuple, set, frozenset, OrderedDict, Counter, defaultdict, deque)
_VALUE_TYPES = (
    *(*_CONTAINERS, bool, int, float, str, complex, bytearray, range, slice),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, uuid.UUID, types.SimpleNamespace, argparse.Namespace),
    *(pathlib.PosixPath, pathlib.PurePosixPath, random.Random),
)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial, np.ufunc, type)
# With one of these, a library's instance could act on attributes that a checkpoint gave it.
_ACTIVE_METHODS = ("__setstate__", "__del__", "__call__", "__getattr__")


@dataclass(frozen=True)
class Omitted:
    """Stands for a function, or for another value that the running program has to supply."""

    name: str
    # The numbers and texts that a partial has bound, by position or keyword.
    bound: dict[int | str, Any] = field(default_factory=dict, hash=False)
    owner: Any = field(default=None, hash=False)  # A method's object, unless that saves its own state.

    @classmethod
    def of(cls, code: Any) -> Omitted:
        """Describe a function by what a checkpoint holds of it."""
        if isinstance(code, functools.partial):
            given: dict[Any, Any] = dict(enumerate(code.args)) | code.keywords
            bound = {key: each for key, each in given.items() if type(each) in _ATOMS}
            return cls(cls.of(code.func).name, bound)
        if type(code) is cls:
            return code
        owner = getattr(code, "__self__", None)
        if isinstance(owner, type | types.ModuleType) or hasattr(owner, "state_dict"):
            owner = None
        return cls(getattr(code, "__name__", f"a {type(code).__name__}"), owner=owner)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"A checkpoint holds no code, so it could not restore {self.name}. Leave that out of the "
            "state_dict, or save a name for it, and set it again in load_state_dict."
        )


@dataclass(frozen=True)
class Lost:
    """Stands for a value that only code could load, and that the running program does not have."""

    description: str
    digest: str

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{self.description}, so the resumed fit does not have it. {_REMEDY}")

    __getitem__ = __setitem__ = __iter__ = __len__ = __call__


class UnstorableError(TypeError):
    """A value could be loaded only by running code."""


class _CycleError(Exception):
    """The object with this id contains itself, which plain data cannot express."""


def encode(
    value: Any, path: Path = (), *, is_leaf: Callable[[Any], bool], fallback: Fallback = "refuse"
) -> Any:
    """Return ``value`` as plain data.

    Args:
        value: The state.
        path: Where it is, for errors.
        is_leaf: Tells the values that the caller can store as they are, such as tensors.
        fallback: What becomes of a value that could be loaded only by running code.

    Raises:
        UnstorableError: If such a value is refused. The error names it.
    """
    return _Encoder(is_leaf, fallback).encode(value, path)


def describe(path: Path) -> str:
    return "".join(f"[{key!r}]" if index else repr(key) for index, key in enumerate(path)) or "of the fit"


@dataclass(frozen=True)
class _Encoder:
    is_leaf: Callable[[Any], bool]
    fallback: Fallback
    open_objects: set[int] = field(default_factory=set)  # The ids of those that contain the current value.
    # By id, each object so far, its number and its data. While it is here, no other can have that id.
    done: dict[int, tuple[Any, int, dict[str, Any]]] = field(default_factory=dict)

    def encode(self, value: Any, path: Path) -> Any:
        kind = type(value)
        # A layer needs its parameters as such, whereas a state_dict has only their values.
        if kind in _ATOMS or (self.is_leaf(value) and not (self.open_objects and _is_parameter(value))):
            return value
        if kind is np.float64:  # It is a float, and a scheduler's rate often is one.
            return float(value)
        if kind in (list, tuple):
            return kind(self.encode(each, (*path, index)) for index, each in enumerate(value))
        if kind in (dict, OrderedDict) and TAG not in value and all(map(_is_plain_key, value)):
            encoded = kind((key, self.encode(each, (*path, key))) for key, each in value.items())
            for name, each in getattr(value, "__dict__", {}).items():  # A module's versions are there.
                setattr(encoded, name, self.encode(each, (*path, name)))
            return encoded
        if id(value) in self.open_objects:
            raise _CycleError(id(value))
        if id(value) in self.done:
            _, number, encoded = self.done[id(value)]
            encoded[_SHARED] = f"{describe(path[:1])} {number}"
            return encoded
        self.open_objects.add(id(value))
        try:
            tag, *fields = _special(value) or _reduced(value) or self._without_code(value, path)
            encoded = {TAG: tag, "fields": [self.encode(each, path) for each in fields]}
            if tag == "object" or tag in _DECODERS:
                self.done[id(value)] = value, len(self.done), encoded
            return encoded
        except _CycleError as cycle:
            if cycle.args != (id(value),):
                raise
            tag, *fields = self._without_code(value, path)
            return {TAG: tag, "fields": fields}
        finally:
            self.open_objects.remove(id(value))

    def _without_code(self, value: Any, path: Path) -> tuple[Any, ...]:
        name = _name_of(type(value))
        if self.fallback == "omit":
            return "omitted", f"a {name}"
        problem = (
            f"The state {describe(path)} holds a {name}, which a checkpoint could load only by running code"
        )
        if self.fallback == "refuse":
            raise UnstorableError(f"{problem}. {_REMEDY}")
        warn(f"{problem}. A resumed fit has it only if the program makes the same again. {_REMEDY}")
        return "compared", problem, _digest(value)


def _is_plain_key(key: Any) -> bool:
    return type(key) in _ATOMS or (type(key) is tuple and all(map(_is_plain_key, key)))


def _is_parameter(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.nn.Parameter


def _special(value: Any) -> tuple[Any, ...] | None:
    """The tag and the fields of a value that has a rule of its own."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind is bytes:
        return "bytes", value.decode("latin-1")
    if kind is dict:
        return "dict", list(value.items())
    if kind is Lost:
        return "compared", value.description, value.digest
    if isinstance(value, enum.Enum):
        return "member", *_reference(kind), value.value
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind == "O":
            return "objects", tuple(value.shape), list(value.flat)
        if not value.dtype.hasobject:
            descr = np.lib.format.dtype_to_descr(value.dtype)
            return "array", descr, tuple(value.shape), value.tobytes(), kind is not np.ndarray
    if isinstance(value, np.dtype):
        return "dtype", np.lib.format.dtype_to_descr(value)
    if kind is np.random.Generator:
        return "generator", value.bit_generator.state, False
    if kind is np.random.RandomState:
        return "generator", value.get_state(legacy=False), True
    if kind.__module__.partition(".")[0] in ("pandas", "pyarrow"):
        return _table(value)
    if torch is not None:
        if kind is torch.Generator:
            return "torch generator", str(value.device), value.get_state()
        if kind is torch.nn.Parameter:
            return "parameter", value.detach(), value.requires_grad
        if kind is torch.Tensor and value.layout == torch.strided:
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return "tensor", str(value.dtype), tuple(value.shape), str(value.device), data
        if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            return "omitted", "a lazy layer's weight"
    if isinstance(value, type) and (value in _VALUE_TYPES or _may_fill(value)):
        return "class", *_reference(value)
    if isinstance(value, (*_CODE, Omitted)):
        return "omitted", *vars(Omitted.of(value)).values()
    return None


def _table(value: Any) -> tuple[Any, ...] | None:
    """The tag and the fields of an Arrow table, or of a pandas frame that comes back from one as it is."""
    import pyarrow as pa

    is_frame = type(value).__name__ == "DataFrame"
    if not (is_frame or isinstance(value, pa.Table)):
        return None
    try:
        table, sink = pa.table(value), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        data = sink.getvalue().to_pybytes()
        return ("table", data, is_frame) if not is_frame or value.equals(_from_table(data, True)) else None
    except (pa.ArrowException, ValueError):
        return None


def _from_table(data: bytes, is_frame: bool) -> Any:
    import pyarrow as pa

    table = pa.ipc.open_stream(data).read_all()
    return table.to_pandas().copy() if is_frame else table


def _digest(value: Any) -> str:
    return hashlib.sha256(pickling.dumps(value)).hexdigest()


def _reduced(value: Any) -> tuple[Any, ...] | None:
    """The tag and the fields of an object whose pickle would only build a class that may be built."""
    kind = type(value)
    try:
        recipe = value.__reduce_ex__(2)
    except (TypeError, pickle.PicklingError):
        return None
    if isinstance(recipe, str):
        return None
    build, arguments, *rest = recipe
    state, items, pairs = (*rest, None, None, None)[:3]
    is_new = build is _NEW_OBJECT and arguments[0] is kind
    if not (_may_fill(kind) if is_new else build is kind and _may_call(kind)):
        return None
    contents = list(arguments[is_new:]), state, list(items or ()), list(pairs or ())
    return "object", *_reference(kind), is_new, *contents


def _may_call(kind: type) -> bool:
    return kind in _VALUE_TYPES or _is_the_programs(kind)


def _may_fill(kind: type) -> bool:
    """Whether an instance may be made without its constructor, and be given stored attributes."""
    torch = sys.modules.get("torch")
    if _may_call(kind) or (torch is not None and issubclass(kind, torch.nn.Module)):
        return True
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    if issubclass(kind, _CONTAINERS):
        return True
    return kind.__new__ is object.__new__ and not any(
        name in vars(base) for base in kind.__mro__ for name in _ACTIVE_METHODS
    )


def _is_the_programs(kind: type) -> bool:
    """Whether the user wrote this class or has vouched for it, so that it is no library's."""
    torch = sys.modules.get("torch")
    if torch is not None and kind in torch.serialization.get_safe_globals():
        return True
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("horovod_spark_ext", "data_loaders"):
        return False
    if package == "__main__" or package not in sys.modules:  # It came to this worker by value.
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    folders = set(os.path.normpath(file or "").split(os.sep))
    is_installed = {"site-packages", "dist-packages"} & folders
    return file is not None and not is_installed and not file.startswith(sysconfig.get_path("stdlib"))


def _reference(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _find_class(module: str, name: str, is_allowed: Callable[[type], bool]) -> Any:
    """Find a class among those that exist. One that came by value is in no module."""
    # Python 3.13 moved pathlib's classes to a module inside it.
    package = module.partition(".")[0]
    known = (each for each in _VALUE_TYPES if each.__module__.partition(".")[0] == package)
    found: Any = next((each for each in known if each.__name__ == name), None)
    names = name.split(".")
    found = found or functools.reduce(
        lambda owner, each: getattr(owner, "__dict__", {}).get(each), names, sys.modules.get(module)
    )
    if not isinstance(found, type):
        matches = [each for each in _classes() if (each.__module__, each.__name__) == (module, names[-1])]
        found = matches[-1] if matches else None
    if found is None or not is_allowed(found):
        reason = "this program has not defined or imported" if found is None else "could run code"
        raise ValueError(f"The checkpoint holds a {module}.{name}, which {reason}, so it cannot be loaded.")
    return found


def _classes() -> Iterator[type]:
    waiting, seen = deque([object]), set()
    while waiting:
        for each in type.__subclasses__(waiting.popleft()):
            if id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)
                yield each


def decode(data: Any, like: Any = None, leaf: Callable[[Any, Any], Any] = lambda value, like: value) -> Any:
    """Undo ``encode``.

    Args:
        data: The plain data. Values of other types pass through ``leaf``.
        like: The running program's version of the state. It supplies what was omitted.
        leaf: Gets each such value and its counterpart in ``like``, and returns what takes its place.

    Raises:
        ValueError: If the data names a class that does not exist or may not be built.
    """
    return _decode(data, like, leaf, {})


def _decode(data: Any, like: Any, leaf: Callable[[Any, Any], Any], shared: dict[str, Any]) -> Any:
    kind, decode = type(data), functools.partial(_decode, leaf=leaf, shared=shared)
    if kind in _ATOMS:
        return data
    if kind in (list, tuple):
        others = like if isinstance(like, list | tuple) and len(like) == len(data) else [None] * len(data)
        return kind(decode(each, other) for each, other in zip(data, others, strict=True))
    if kind is Omitted:  # It was decoded before the program had its own.
        return _supplied(data, like)
    if kind not in (dict, OrderedDict):
        return leaf(data, like)
    if TAG not in data:
        named = like if isinstance(like, dict) else {}
        decoded = kind((key, decode(each, named.get(key))) for key, each in data.items())
        for name, each in getattr(data, "__dict__", {}).items():
            setattr(decoded, name, decode(each, None))
        return decoded
    if data[TAG] == "omitted":
        return _supplied(
            Omitted(*decode(data["fields"], [None, None, getattr(like, "__self__", None)])), like
        )
    if data[TAG] == "compared":
        lost = Lost(*data["fields"])
        return like if like is not None and _digest(like) == lost.digest else lost
    if data.get(_SHARED) in shared:
        return shared[data[_SHARED]]
    if data[TAG] == "object":
        # Its functions come from the same places in the program's own object.
        own = None if like is None else _reduced(like)
        module, name, is_new, *contents = decode(data["fields"], own and list(own[1:]))
        # Classes that came by value may have the same name, so the program's own object has the first say.
        is_own = own is not None and own[1:4] == (module, name, is_new)
        kind = type(like) if is_own else _find_class(module, name, _may_fill if is_new else _may_call)
        value = _object(kind, is_new, *contents)
    else:
        value = _DECODERS[data[TAG]](*decode(data["fields"], [like, None] if _is_parameter(like) else None))
    if _SHARED in data:
        shared[data[_SHARED]] = value
    return value


def _supplied(omitted: Omitted, like: Any) -> Any:
    """Take the program's value, unless the fit had gone on to another function than it began with."""
    if like is None or (isinstance(like, _CODE) and Omitted.of(like).name != omitted.name):
        return omitted
    if omitted.owner is not None and type(omitted.owner) is type(getattr(like, "__self__", None)):
        return getattr(omitted.owner, like.__name__)
    if type(like) is not functools.partial or Omitted.of(like) == omitted:
        return like
    given = dict(enumerate(like.args)) | like.keywords | omitted.bound
    keywords = {key: given.pop(key) for key in list(given) if isinstance(key, str)}
    return functools.partial(like.func, *given.values(), **keywords)


def _object(kind: Any, is_new: bool, arguments: Any, state: Any, items: Any, pairs: Any) -> Any:
    value = kind.__new__(kind, *arguments) if is_new else kind(*arguments)
    if state is not None and hasattr(kind, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            vars(value).update(attributes)
        for slot, each in (slots or {}).items():
            object.__setattr__(value, slot, each)
    for each in items:
        value.append(each)
    for key, each in pairs:
        value[key] = each
    return value


def _array(descr: Any, shape: tuple[int, ...], data: bytes, is_scalar: bool) -> Any:
    dtype = np.lib.format.descr_to_dtype(descr)
    array = np.frombuffer(data, dtype).reshape(shape).copy() if data else np.zeros(shape, dtype)
    return array[()] if is_scalar else array


def _objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _generator(state: dict[str, Any], is_legacy: bool) -> Any:
    bits = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])])()
    if not is_legacy:
        bits.state = state
        return np.random.Generator(bits)
    generator = np.random.RandomState(bits)
    generator.set_state(state)
    return generator


def _torch_generator(device: str, state: Any) -> Any:
    import torch

    return torch.Generator(device).set_state(state.cpu())


def _tensor(dtype: str, shape: tuple[int, ...], device: str, data: Any) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=vars(torch)[dtype.removeprefix("torch.")])
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor.to(device)


def _parameter(values: Any, requires_grad: bool) -> Any:
    import torch

    return torch.nn.Parameter(values, requires_grad) if torch.is_tensor(values) else values


_DECODERS: dict[str, Callable[..., Any]] = {
    "bytes": lambda text: text.encode("latin-1"),
    "dict": dict,
    "member": lambda module, name, value: _find_class(module, name, lambda each: issubclass(each, enum.Enum))(
        value
    ),
    "class": lambda module, name: _find_class(module, name, _may_fill),
    "array": _array,
    "objects": _objects,
    "dtype": np.lib.format.descr_to_dtype,
    "generator": _generator,
    "torch generator": _torch_generator,
    "tensor": _tensor,
    "parameter": _parameter,
    "table": _from_table,
}


def map_leaves(data: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Copy plain data, with ``change(path, value)`` in place of each value that is not Python's own."""
    kind = type(data)
    if kind in _ATOMS:
        return data
    if kind in (list, tuple):
        return kind(map_leaves(each, change, (*path, index)) for index, each in enumerate(data))
    if kind not in (dict, OrderedDict):
        return change(path, data)
    copy = kind((key, map_leaves(each, change, (*path, key))) for key, each in data.items())
    if kind is OrderedDict:
        vars(copy).update(vars(data))
    return copy


def is_tagged(data: Any, tag: str | None = None) -> bool:
    """Whether any value in plain data had to be rewritten, or with ``tag`` was rewritten as that."""
    if type(data) in (dict, OrderedDict):
        return (TAG in data and tag in (None, data[TAG])) or is_tagged(list(data.values()), tag)
    return type(data) in (list, tuple) and any(is_tagged(each, tag) for each in data)


def dumps(value: Any, path: Path) -> bytes:
    """Serialise a state without torch's help. Raises as ``encode``."""
    return pickle.dumps(encode(value, path, is_leaf=lambda each: type(each) is bytes))


def loads(data: bytes, current: Callable[[], Any] = lambda: None) -> Any:
    """Undo ``dumps``. ``current`` gives ``decode``'s ``like``, and is called only if something was omitted.

    Raises:
        pickle.UnpicklingError: If ``data`` is a pickle that would run code.
    """
    plain = _PlainUnpickler(io.BytesIO(data)).load()
    return decode(plain, current() if is_tagged(plain, "omitted") else None)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("collections", "OrderedDict"):
            raise pickle.UnpicklingError(f"The checkpoint names {module}.{name}, and may hold only data.")
        return OrderedDict
