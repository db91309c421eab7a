"""Reads and writes a pickle as plain data, without importing or calling anything that it names.

`pickle.Unpickler` with a restricted `find_class` is not enough: a few bytes can still make it set attributes
on an allowed class, allocate gigabytes of memo, or hash a tuple for ever. And `pickle.Pickler` writes only
names that it can import, whereas Petastorm need not be installed.
"""

import pickle
import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

# These keep a small damaged or hostile file from using up a worker's memory or time.
MAX_SCHEMA_BYTES = 8 * 2**20
MAX_SCHEMA_OPCODES = 1_000_000  # About 25,000 fields.
MAX_SCHEMA_DEPTH = 64

_LITERALS = frozenset(
    {
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
        *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
    }
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Global:
    """A class or function, by name only."""

    name: str


@dataclass(eq=False, repr=False)
class Instance:
    """An object that the pickle would have made: `maker(*arguments)`, then given `items` and `state`."""

    maker: Global
    arguments: tuple[Any, ...]
    items: dict[str, Any] = field(default_factory=dict)
    state: Any = None


def assemble(value: Any) -> bytes:
    """The reverse of `parse`, for values of None, integers, text, tuples, `Global`s and `Instance`s."""
    return pickle.PROTO + b"\x02" + _instructions(value) + pickle.STOP


def _instructions(value: Any) -> bytes:
    match value:
        case Global(name):
            module, _, attribute = name.rpartition(".")
            return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
        case Instance(maker, arguments, items, None):
            made = _instructions(maker) + _instructions(arguments) + pickle.REDUCE
            return made + _set_items(items) if items else made
        case Instance(maker, arguments, _, state):
            made = _instructions(maker) + _instructions(arguments) + pickle.NEWOBJ
            return made + pickle.EMPTY_DICT + _set_items(state) + pickle.BUILD
        case tuple():
            return pickle.MARK + b"".join(map(_instructions, value)) + pickle.TUPLE
        case str():
            return pickle.BINUNICODE + len(value.encode()).to_bytes(4, "little") + value.encode()
        case None | bool():
            return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
    return pickle.INT + f"{int(value)}\n".encode()


def _set_items(items: dict[str, Any]) -> bytes:
    pairs = (_instructions(key) + _instructions(value) for key, value in items.items())
    return pickle.MARK + b"".join(pairs) + pickle.SETITEMS


def parse(data: bytes, allow: Callable[[str, str], str]) -> Any:
    """Return the pickle's value as literals, lists, tuples, dicts, `Global`s and `Instance`s.

    `allow(module, name)` returns a global's name, or raises. Any fault is a `ValueError`.
    """
    if len(data) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it has {len(data):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    machine = _Machine(allow)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count == MAX_SCHEMA_OPCODES:
                raise ValueError(f"it has more pickle instructions than the limit of {count:,}")
            machine.step(opcode.name, argument)
        (value,) = machine.stack
    except LookupError:
        raise ValueError("its pickle refers to a value that it never made") from None
    _check_depth(value)
    return value


class _Machine:
    def __init__(self, allow: Callable[[str, str], str]) -> None:
        self.allow = allow
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
        elif opcode in _CONSTANTS:
            self.stack.append(_CONSTANTS[opcode])
        elif opcode in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else _memo_index(argument)] = self.stack[-1]
        elif opcode == "MARK":
            if len(self.outer_stacks) == MAX_SCHEMA_DEPTH:
                raise _too_deep()
            self.outer_stacks.append(self.stack)
            self.stack = []
        elif opcode in ("APPEND", "APPENDS"):
            values = self.pop(1) if opcode == "APPEND" else self.pop_marked()
            expect(self.stack[-1], list).extend(values)
        elif opcode in ("SETITEM", "SETITEMS"):
            values = self.pop(2) if opcode == "SETITEM" else self.pop_marked()
            target = self.stack[-1]
            (target.items if isinstance(target, Instance) else expect(target, dict)).update(_pairs(values))
        elif opcode == "BUILD":
            state = self.stack.pop()
            expect(self.stack[-1], Instance).state = state
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            value = self.make(opcode, argument)
            self.stack.append(value)

    def make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "LIST":
                return self.pop_marked()
            case "DICT":
                return _pairs(self.pop_marked())
            case "TUPLE":
                return tuple(self.pop_marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.pop(int(opcode[-1])))
            case "GLOBAL":
                module, _, name = argument.partition(" ")
                return Global(self.allow(module, name))
            case "STACK_GLOBAL":
                return Global(self.allow(*(expect(part, str) for part in self.pop(2))))
            case "REDUCE" | "NEWOBJ":
                maker, arguments = self.pop(2)
                return Instance(expect(maker, Global), expect(arguments, tuple))
        raise ValueError(f"it uses the pickle instruction {opcode}, which a schema has no need of")

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_marked(self) -> list[Any]:
        values, self.stack = self.stack, self.outer_stacks.pop()
        return values


def expect(value: Any, kind: type) -> Any:
    """Return `value` if it is a `kind`. The error leaves the value out, since its repr may be huge."""
    if not isinstance(value, kind):
        raise ValueError(f"it has a value of type {type(value).__name__} where {kind.__name__} belongs")
    return value


def _memo_index(index: int) -> int:
    # Unbounded integers can be chosen so that they all collide in a dict.
    if not 0 <= index < 2**32:
        raise ValueError("its pickle has a memo index out of range")
    return index


def _pairs(values: list[Any]) -> dict[str, Any]:
    if len(values) % 2:
        raise ValueError("its pickle has a key with no value")
    return {expect(key, str): value for key, value in zip(values[::2], values[1::2], strict=True)}


def _check_depth(value: Any) -> None:
    """Level by level, so that shared parts are visited once a level and a cycle counts as too deep."""
    level = [value]
    visits_left = 4 * MAX_SCHEMA_OPCODES  # or a wide cycle would be walked in full at every level
    for _ in range(MAX_SCHEMA_DEPTH):
        parts = [part for whole in level for part in _parts(whole)]
        if not parts:
            return
        visits_left -= len(parts)
        if visits_left < 0:
            break
        level = list({id(part): part for part in parts}.values())
    raise _too_deep()


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Instance):
        return value.arguments, value.items, value.state
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else ()


def _too_deep() -> ValueError:
    return ValueError(f"it is nested deeper than the limit of {MAX_SCHEMA_DEPTH} levels")
