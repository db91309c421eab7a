"""What a module's own code names. That is all that can be known of a step before it has run."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = ("torch", "torchmetrics", "pytorch_lightning", "lightning", "horovod_spark_ext")
_RANKS = {"global_rank", "local_rank", "rank", "get_rank"}
_OPERATORS = ("BINARY_", "INPLACE_")
_BETWEEN_STATEMENTS = ("STORE_", "POP_", "JUMP_", "RETURN_", "RESUME", "NOT_TAKEN")


def names_in(owner: Any, *methods: str) -> set[str]:
    """The attributes and globals in these methods, and in the methods and nearby functions that they use.

    With no ``methods``, the owner is itself the function.
    """
    return {name for code, held in _reached(owner, methods) for name in (*code.co_names, *held)}


def texts_in(owner: Any, *methods: str) -> set[str]:
    """The string constants there, which include the names of keywords in calls."""
    constants = (each for code, _ in _reached(owner, methods) for each in code.co_consts)
    flat = (each for constant in constants for each in (constant if type(constant) is tuple else [constant]))
    return {each for each in flat if isinstance(each, str)}


def mentions(module: Any, text: str) -> bool:
    """Whether ``text`` is a constant in any of the module's methods, an attribute or a hyperparameter."""
    names = [name for base in type(module).__mro__ for name in vars(base)]
    attributes = [getattr(type(module), name, None) for name in names]
    values = [*texts_in(module, *names), *attributes, *vars(module).values()]
    return any(type(each) is str and each == text for each in (*values, *module.hparams.values()))


def counters_in(owner: Any, *methods: str) -> set[str]:
    """The attributes that these methods add to: ``a.n += x``, ``a.n[key] += x`` or ``a.n = a.n + x``."""
    found = set()
    for name, statement in _assignments(owner, methods):
        # Python 3.10 has an instruction for each operator, and later ones an argument.
        signs = [each.argrepr or each.opname for each in statement if each.opname.startswith(_OPERATORS)]
        first = next((each.argval for each in statement[:3] if each.opname == "LOAD_ATTR"), None)
        if {"+=", "INPLACE_ADD"} & set(signs) or (name == first and {"+", "BINARY_ADD"} & set(signs[-1:])):
            found.add(name or first)
    return set(filter(None, found))


def set_from(variable: str, owner: Any, *methods: str) -> set[str]:
    """The attributes to which these methods assign something that is computed from a local variable."""
    return {
        name
        for name, statement in _assignments(owner, methods)
        if name and any("LOAD_FAST" in each.opname and variable in each.argrepr for each in statement)
    }


def uses_rank(owner: Any, *methods: str) -> bool:
    """Whether these methods do more with the rank than ask whether it is 0, as code that prints does."""
    for code, _ in _reached(owner, methods):
        steps = [each for each in dis.get_instructions(code) if "CALL" not in each.opname]
        for each, after in itertools.pairwise(steps):
            if each.opcode in dis.hasname and each.argval in _RANKS and after.argval != 0:
                return True
    return False


def _assignments(owner: Any, methods: Sequence[str]) -> Iterator[tuple[str | None, list[dis.Instruction]]]:
    """The name of each attribute that is assigned, or None for an item, with the statement's instructions."""
    for code, _ in _reached(owner, methods):
        statement: list[dis.Instruction] = []
        for each in dis.get_instructions(code):
            if each.opname in ("STORE_ATTR", "STORE_SUBSCR"):
                yield each.argval, statement
            statement = [] if each.opname.startswith(_BETWEEN_STATEMENTS) else [*statement, each]


def _reached(owner: Any, methods: Sequence[str]) -> Iterator[tuple[CodeType, list[str]]]:
    """Each piece of code, with the names of the functions that it finds in the owner's attributes."""
    waiting, seen = [getattr(type(owner), name, None) for name in methods] or [owner], set()
    while waiting:
        function = waiting.pop()
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen or _is_a_librarys(function):
            continue
        seen.add(function)
        for code in _nested(function.__code__):
            held = [each for name in code.co_names if inspect.isroutine(each := vars(owner).get(name))]
            yield code, [getattr(each, "__name__", "") for each in held]
            waiting += held
            for name in code.co_names:
                # Every class's version, since a method may call the one that it overrides.
                waiting += [vars(base).get(name) for base in type(owner).__mro__]
                if getattr(used := function.__globals__.get(name), "__module__", "") == function.__module__:
                    waiting.append(used)


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(part for each in code.co_consts if isinstance(each, CodeType) for part in _nested(each))]


def _is_a_librarys(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in _LIBRARIES
