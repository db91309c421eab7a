"""cloudpickle, except that file names survive and a process's own classes stay as they are.

Loading a class from a script into the process that defined it makes cloudpickle overwrite the live class with
the pickled methods, whose globals are copies. A notebook's later edits would then never reach the class.

What an edited module defines goes by value as well, so that the sender's code is what runs.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import methodcaller
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from horovod_spark_ext.runtime import edited_code
from horovod_spark_ext.runtime.worker_context import bound

_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_borrowed: ContextVar[list[type] | None] = ContextVar("borrowed_classes", default=None)
_originals: dict[type, dict[str, Any]] = {}
_borrowers: Counter[type] = Counter()
_borrowing = threading.Lock()
_named: ContextVar[dict[str, str] | None] = ContextVar("named_modules", default=None)
_registering = threading.RLock()


class Reduced:
    """Pickles as ``recipe``, a function and its arguments, and so loads as that call's result."""

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Any:
        return self._recipe


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._edited: dict[str, bool] = {}

    def dump(self, obj: Any) -> None:
        try:
            super().dump(obj)
        except (pickle.PicklingError, TypeError) as error:
            if not (edited := [name for name, is_edited in self._edited.items() if is_edited]):
                raise
            raise pickle.PicklingError(
                f"The modules {edited} were edited while this program ran, so their code is sent by value, "
                f"and pickling failed: {error}. Start the program again."
            ) from error

    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle 3.1.3 drops file names, so a traceback could not show the lines of the user's script.
        if type(obj) is CodeType:
            code = Reduced(self.dispatch_table[CodeType](obj))
            return methodcaller("replace", co_filename=obj.co_filename), (code,)
        if (module := self._edited_module(obj)) is None:
            recipe = super().reducer_override(obj)
        else:
            with _by_value(module):
                is_module = obj is module
                recipe = self.dispatch_table[ModuleType](obj) if is_module else super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(recipe, tuple) and len(recipe) == 6:
            _own_classes.add(obj)
            return (*recipe[:5], partial(set_class_state, recipe[5]))
        return recipe

    def _edited_module(self, obj: Any) -> ModuleType | None:
        if type(obj) is ModuleType:
            name = obj.__name__
        elif type(obj) is FunctionType or issubclass(type(obj), type):
            name = obj.__module__
        else:
            return None
        if name not in self._edited:
            self._edited[name] = edited_code.is_edited(name)
            if (named := _named.get()) is not None:
                named |= edited_code.imported_digests(name)
        return sys.modules[name] if self._edited[name] else None


@contextmanager
def _by_value(module: ModuleType) -> Iterator[None]:
    """cloudpickle keeps this setting for the whole process, whose other pickles should stay as they are."""
    with _registering:
        was_registered = module.__name__ in cloudpickle.list_registry_pickle_by_value()
        cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            if not was_registered:
                cloudpickle.unregister_pickle_by_value(module)


@contextmanager
def noting_modules() -> Iterator[dict[str, str]]:
    """Yields the digests of the user's modules that pickles made in the block import by name."""
    named: dict[str, str] = {}
    with bound(_named, named):
        yield named


def note_modules(digests: Mapping[str, str]) -> None:
    """Add the digests of a pickle that was made earlier to those of the enclosing ``noting_modules``."""
    if (named := _named.get()) is not None:
        named |= digests


def dumps(obj: Any) -> bytes:
    """What a script or notebook defines goes by value, and what an unedited module defines by name."""
    buffer = io.BytesIO()
    Pickler(buffer).dump(obj)
    return buffer.getvalue()


# Saved models name this function, so it must keep its name and its module.
def set_class_state(setter: Callable[[type, Any], None], cls: type, state: Any) -> None:
    if cls in _own_classes:
        borrowed = _borrowed.get()
        if borrowed is None:
            return
        with _borrowing:
            _originals.setdefault(cls, dict(vars(cls)))
            _borrowers[cls] += 1
        borrowed.append(cls)
    setter(cls, state)


@contextmanager
def borrowing_classes() -> Iterator[None]:
    """Let loads overwrite this process's classes until the block ends.

    A worker in the driver needs that: a method may refer to the user's model, and must mean the copy.
    """
    borrowed: list[type] = []
    try:
        with bound(_borrowed, borrowed):
            yield
    finally:
        with _borrowing:
            for cls in borrowed:
                _borrowers[cls] -= 1
                if not _borrowers[cls]:
                    del _borrowers[cls]
                    for name, value in _originals.pop(cls).items():
                        if vars(cls).get(name) is not value:
                            setattr(cls, name, value)


def dump_payload(obj: Any) -> bytes:
    """Like ``dumps``, with this process's import folders, for another process of the same program."""
    folders = [os.path.abspath(entry) for entry in sys.path]
    return pickle.dumps((sys.version_info[:2], folders)) + dumps(obj)


def load_payload(data: bytes) -> Any:
    """Undo ``dump_payload``. Like any pickle, ``data`` must be trusted.

    Those of the sender's import folders that exist here go to the end of ``sys.path``, so a module that
    lies beside the user's script is found, and never hides one that is installed here.
    """
    buffer = io.BytesIO(data)
    python, folders = pickle.load(buffer)
    if python == sys.version_info[:2]:  # Another Python's libraries would only fail in stranger ways.
        for folder in folders:
            if folder not in sys.path and os.path.exists(folder):
                sys.path.append(folder)
    return pickle.load(buffer)
