"""Finds the user's classes and functions in Keras objects, since a Keras config holds only their names."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import keras

# Keras finds these by itself, or they are never part of a config.
_LIBRARIES = ("keras", "tensorflow", "torch", "builtins")
_renaming = threading.RLock()


@contextmanager
def named_objects(root: Any) -> Iterator[dict[str, Any]]:
    """The user's classes and functions in ``root``, by the names that Keras gives them within the block.

    Keras stores a lambda without its globals, and takes two functions of one name for the same. So for the
    length of the block such a function has a name of its own, and the result holds a copy under that name.
    """
    objects: dict[str, Any] = {}
    with _renaming, ExitStack() as undo:
        found = list(dict.fromkeys(_user_code(root)))
        taken = {keras.saving.get_registered_name(each) for each in found}
        for each in found:
            name = keras.saving.get_registered_name(each)
            if name == "<lambda>" or not _is_same(objects.get(name, each), each):
                if not isinstance(each, FunctionType) or name != each.__name__:
                    raise ValueError(
                        f"Keras would save both {objects[name]!r} and {each!r} as {name!r}, and could not "
                        "tell them apart. Rename one."
                    )
                name = _free_name(name.strip("<>"), taken)
                undo.callback(setattr, each, "__name__", each.__name__)
                each.__name__ = name
                each = _copy(each)
            objects[name] = each
        yield objects


def register(objects: Mapping[str, Any]) -> None:
    """Repeat ``register_keras_serializable`` for what a script defined, whose decorator ran elsewhere."""
    for name, each in objects.items():
        if ">" in name:
            keras.saving.register_keras_serializable(*name.split(">", 1))(each)


def parts(root: Any) -> Iterator[Any]:
    """Every function, and every object with a config, that ``root`` holds at any depth."""
    pending, seen = [root], {}
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, dict | list | tuple):
            pending.extend(reversed(list(each.values() if isinstance(each, dict) else each)))
        elif isinstance(each, FunctionType):
            yield each
        elif hasattr(type(each), "get_config"):
            yield each
            pending.extend(reversed(list(getattr(each, "__dict__", {}).values())))


def is_users(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] not in _LIBRARIES


def _user_code(root: Any) -> Iterator[Any]:
    return filter(is_users, (each if isinstance(each, FunctionType) else type(each) for each in parts(root)))


def _is_same(first: Any, second: Any) -> bool:
    """A notebook cell that is run twice defines its classes twice. Functions can be renamed instead."""
    if isinstance(second, FunctionType):
        return first is second
    return (first.__module__, first.__qualname__) == (second.__module__, second.__qualname__)


def _free_name(stem: str, taken: set[str]) -> str:
    name = next(name for number in range(1, len(taken) + 2) if (name := f"{stem}_{number}") not in taken)
    taken.add(name)
    return name


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
