"""Tells which of the user's modules have been edited while this process has been running.

A pickle names a class by its module. After an edit, each process may have another version under that name:
the driver's is as last imported, a new worker reads the file, and Spark's Python workers keep what they had.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_NOT_THE_USERS = ("__main__", "horovod_spark_ext", "data_loaders")
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_IMPORTED_AT = time.time()

_first_digests: dict[str, str] = {}
_edited_paths: set[str] = set()
_parsing = threading.Lock()


@dataclass(frozen=True)
class _Source:
    path: str
    modified: float
    text: str
    digest: str  # Of the syntax tree, so comments and layout do not count.
    imports: frozenset[str]
    late_imports: frozenset[str]  # Those of them that are inside functions.


def imported_digests(name: str) -> dict[str, str]:
    """The digests of the user's modules that a process imports by name to run this module's code.

    Those are the module unless it is edited, and what functions import, which no pickle can carry.
    """
    late = {each for _, source in _used_by(name) for each in source.late_imports}
    sources = {each: _source_of(each) for each in (late if is_edited(name) else {name, *late})}
    return {each: source.digest for each, source in sources.items() if source is not None}


def is_edited(name: str) -> bool:
    """Whether another process may have other code than this one for the module, or for one that it uses."""
    # It goes on after a find, so that each module's present version is noted.
    return sum(_has_changed(module, source) for module, source in _used_by(name)) > 0


def _used_by(name: str) -> Iterator[tuple[ModuleType, _Source]]:
    """The module and all that it imports, as far as they are the user's own."""
    pending, seen = [name], {name}
    while pending:
        if (source := _source_of(each := pending.pop())) is not None:
            yield sys.modules[each], source
            pending += source.imports - seen
            seen |= source.imports


def differing(digests: Mapping[str, str]) -> list[str]:
    """List those of these modules that this process has imported, and whose files have other digests now."""
    sources = {name: _source_of(name) for name in digests}
    return [name for name, source in sources.items() if source is not None and source.digest != digests[name]]


def check_same(digests: Mapping[str, str]) -> None:
    """Raise if this process has other code for a module than the driver, whose digests these are."""
    for name, digest in digests.items():
        source = _source_of(name, even_installed=True)
        if source is None:
            continue
        is_stale = source.modified > _started() and _has_other_code(sys.modules[name], source)
        if is_stale or {source.digest, _first_digests.setdefault(source.path, source.digest)} != {digest}:
            raise RuntimeError(
                f"This executor has other code for the module {name!r} ({source.path}) than the driver had "
                "when transform was called. If you have edited it since, call transform again. Otherwise "
                "give the executors the driver's version, and start a new Spark session."
            )


def describe_function(function: Any) -> str:
    """Name a callable in a way that is the same in any process, and changes with its code or its numbers.

    What it calls, and the objects that it refers to, do not count.
    """
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        function, bound = function.func, [*bound, *function.args, *function.keywords.values()]
    name = str(getattr(function, "__name__", type(function).__name__))
    function = function if hasattr(function, "__code__") else getattr(function, "__call__", None)  # noqa: B004
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return name
    with suppress(ValueError):  # A cell may be empty.
        bound += [
            *(function.__defaults__ or ()),
            *(cell.cell_contents for cell in function.__closure__ or ()),
        ]
    facts: list[object] = [each for each in bound if isinstance(each, int | float)]
    for each in nested_code(code):
        constants = (value for value in each.co_consts if not isinstance(value, CodeType | frozenset))
        facts += [each.co_code, each.co_names, *constants]
    return f"{name} {hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def _has_changed(module: ModuleType, source: _Source) -> bool:
    if source.path not in _first_digests:
        _first_digests[source.path] = source.digest
        # The file may have been edited between its import and now.
        if source.modified > _started() and (
            _has_other_code(module, source) or _has_other_constants(module, _parse(source.text).body)
        ):
            _edited_paths.add(source.path)
    elif _first_digests[source.path] != source.digest:
        _edited_paths.add(source.path)
    return source.path in _edited_paths


def _source_of(name: str, *, even_installed: bool = False) -> _Source | None:
    module = sys.modules.get(name)
    path = inspect.getattr_static(module, "__file__", None)
    if not isinstance(path, str) or not path.endswith(".py") or name.partition(".")[0] in _NOT_THE_USERS:
        return None
    if not even_installed and (path.startswith(_STANDARD_LIBRARY) or _INSTALLED & set(path.split(os.sep))):
        return None
    try:
        status = os.stat(path)
        return _read(path, getattr(module, "__package__", None), status.st_mtime_ns, status.st_size)
    except OSError:  # It lies in an archive, or is gone.
        return None


@functools.lru_cache(maxsize=4096)
def _read(path: str, package: str | None, modified_ns: int, size: int) -> _Source:
    data = Path(path).read_bytes()
    try:
        text = importlib.util.decode_source(data)
        tree = _parse(text)
    except (SyntaxError, ValueError):  # The user is in the middle of an edit.
        text, tree = "", _parse("")
    digest = hashlib.sha256(ast.dump(tree).encode()).hexdigest()
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    late = frozenset(name for function in functions for name in _imports(function, package))
    return _Source(path, modified_ns / 1e9, text, digest, frozenset(_imports(tree, package)), late)


def _parse(text: str) -> ast.Module:
    # A tuner fits in several threads, and ast.parse is not thread-safe in Python 3.11 (CPython gh-106905).
    with _parsing:
        return ast.parse(text)


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _has_other_code(module: ModuleType, source: _Source) -> bool:
    """Whether the module has a function or a method that its file would not give now."""
    compiled = set(nested_code(compile(source.text, source.path, "exec", dont_inherit=True)))
    members = list(vars(module).values())
    classes = [each for each in members if issubclass(type(each), type)]
    members += [each for cls in classes if cls.__module__ == module.__name__ for each in vars(cls).values()]
    codes = (function.__code__ for member in members for function in _functions(member))
    return any(code.co_filename == source.path and code not in compiled for code in codes)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _functions(member: Any) -> Iterator[FunctionType]:
    if type(member) is FunctionType:
        yield member
    if type(member) is property:
        yield from _functions(member.fget)
    elif type(member) in (FunctionType, staticmethod, classmethod) and hasattr(member, "__wrapped__"):
        yield from _functions(member.__wrapped__)


def _has_other_constants(owner: object, body: list[ast.stmt]) -> bool:
    """Whether a literal that the body of a module or a class assigns differs from the present value."""
    for node in body:
        if isinstance(node, ast.ClassDef) and node.name in vars(owner):
            if isinstance(cls := vars(owner)[node.name], type) and _has_other_constants(cls, node.body):
                return True
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with suppress(ValueError, TypeError):
                value, present = ast.literal_eval(node.value), vars(owner).get(getattr(target, "id", ""))
                if type(present) is type(value) and present != value:
                    return True
    return False


@functools.cache
def _started() -> float:
    """When this process began. Only Linux tells, and elsewhere the import of this package stands in."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return _IMPORTED_AT
    return min(time.time() - age, _IMPORTED_AT)
