"""cloudpickle, except that file names survive and a process's own classes stay as they are.

Loading a class from a script into the process that defined it makes cloudpickle overwrite the live class with
the pickled methods, whose globals are copies. A notebook's later edits would then never reach the class.
"""

from __future__ import annotations

import io
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import methodcaller
from types import CodeType
from typing import Any

import cloudpickle

_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_borrowed: ContextVar[list[type] | None] = ContextVar("borrowed_classes", default=None)
_originals: dict[type, dict[str, Any]] = {}
_borrowers: Counter[type] = Counter()
_borrowing = threading.Lock()


class _Reduced:
    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Any:
        return self._recipe


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle 3.1.3 drops file names, so a traceback could not show the lines of the user's script.
        if type(obj) is CodeType:
            code = _Reduced(self.dispatch_table[CodeType](obj))
            return methodcaller("replace", co_filename=obj.co_filename), (code,)
        recipe = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(recipe, tuple) and len(recipe) == 6:
            _own_classes.add(obj)
            return (*recipe[:5], partial(set_class_state, recipe[5]))
        return recipe


def dumps(obj: Any) -> bytes:
    """What a script or notebook defines goes by value, and what a module defines by name."""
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
    token = _borrowed.set(borrowed)
    try:
        yield
    finally:
        _borrowed.reset(token)
        with _borrowing:
            for cls in borrowed:
                _borrowers[cls] -= 1
                if not _borrowers[cls]:
                    del _borrowers[cls]
                    for name, value in _originals.pop(cls).items():
                        if vars(cls).get(name) is not value:
                            setattr(cls, name, value)
