"""Turns one declaration of a parameter into its Param, keyword, getter and setter."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex, TypeVar, overload

from pyspark.ml.param import Param, Params
from typing_extensions import Self, dataclass_transform

from horovod_spark_ext import internals

T = TypeVar("T")
Check = Callable[[str, Any], Any]

_SETTER_DOC = """Args:
    value: The new value, or None for the default.

Returns:
    This object.

Raises:
    ValueError: If the value is not valid."""


class Option(Param[T]):
    """A Param that knows its default, its check and the stem of its accessors."""

    owner: type = object  # The class that declares it.

    def __init__(self, doc: str, check: Check | None, default: Any, stem: str | None) -> None:
        super().__init__(internals.unbound_parent(), "", doc, self._checked)
        self.check, self.default, self.stem = check, default, stem
        self.annotation: Any = inspect.Parameter.empty

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.owner = name, owner
        self.stem = self.stem or "".join(word[:1].upper() + word[1:] for word in name.split("_"))
        annotation = inspect.get_annotations(owner).get(name)
        if isinstance(annotation, str):
            self.annotation = _Text(annotation.removeprefix("Option[").removesuffix("]"))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A check may be a closure, which plain pickle refuses. A user's class may be pickled by value, and
        # then has its options only once they are loaded.
        if not self.owner.__module__.startswith("horovod_spark_ext."):
            return super().__reduce_ex__(protocol)
        return declared_option, (self.owner, self.name, self.parent)

    def _checked(self, value: Any) -> Any:
        return value if value is None or self.check is None else self.check(self.name, value)

    if TYPE_CHECKING:
        # A type checker takes a keyword's type from __set__, and the attribute's from __get__.
        @overload
        def __get__(self, instance: None, owner: Any) -> Self: ...
        @overload
        def __get__(self, instance: object, owner: Any) -> Param[T]: ...
        def __get__(self, instance: object, owner: Any) -> Any: ...
        def __set__(self, instance: object, value: T | None) -> None: ...


def declared_option(owner: type, name: str, parent: str) -> Option[Any]:
    """Copy a class's option for the object whose uid is ``parent``. Pickled models name this function."""
    copy = object.__new__(Option)
    # Since the pickle was written, the declaration may have moved to a base of the class.
    vars(copy).update(vars(getattr(owner, name)), parent=parent)
    return copy


class _Text(str):
    """An annotation that ``help()`` shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def option(doc: str, check: Check | None = None, *, default: Any = None, stem: str | None = None) -> Any:
    """Declare a parameter. ``check(name, value)`` raises ValueError or returns the value to keep."""
    return Option(doc, check, default, stem)


# `option` is not named as a field specifier, so type checkers take every keyword to be optional.
@dataclass_transform(kw_only_default=True, eq_default=False)
class Declared(internals.NoneClearsParam, Params):
    """Params whose constructor takes each declared option as a keyword. None stands for the default."""

    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, declared in list(vars(cls).items()):
            if isinstance(declared, Option) and not name.startswith("_"):
                for accessor in _accessors(declared):
                    if accessor.__name__ not in vars(cls):
                        setattr(cls, accessor.__name__, accessor)
        if cls.__init__ is Declared.__init__:
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters = [
                inspect.Parameter(name, keyword, default=declared.default, annotation=declared.annotation)
                for name, declared in options_of(cls).items()
            ]
            cls.__signature__ = inspect.Signature(parameters)
        else:
            cls.__signature__ = None  # type: ignore[assignment]

    def __init__(self, **values: Any) -> None:
        super().__init__()
        internals.set_defaults(self, {name: each.default for name, each in options_of(type(self)).items()})
        self.setParams(**values)

    def setParams(self, **values: Any) -> Self:
        """Set several parameters by keyword, as the constructor does.

        Args:
            **values: The new values by name. None restores a parameter's default.

        Returns:
            This object.

        Raises:
            TypeError: If there is no parameter with one of the names.
            ValueError: If a value is not valid for its parameter.
        """
        for name in values:
            if not self.hasParam(name):
                similar = difflib.get_close_matches(name, [param.name for param in self.params], n=1)
                hint = f" Did you mean {similar[0]!r}?" if similar else " explainParams() lists them all."
                raise TypeError(f"{title_of(type(self))} has no parameter {name!r}.{hint}")
        return self._set(**values)

    def copy(self, extra: Mapping[Any, Any] | None = None) -> Self:
        """Copy this object, with the same uid.

        Args:
            extra: Values to set on the copy, by Param or by name. Another stage's Params are passed over,
                because a Pipeline hands each stage those of all its stages.

        Returns:
            The copy. It shares the network and the other values with this object.

        Raises:
            TypeError: If there is no parameter with one of the names.
            ValueError: If a value is not valid for its parameter.
        """
        others = dict(extra or {})
        own = [key for key in others if isinstance(key, str) or key in self.params]
        values = {getattr(key, "name", key): others.pop(key) for key in own}
        return super().copy(others).setParams(**values)

    def _given(self, *names: str) -> dict[str, Any]:
        """The values of those of these parameters that are set."""
        return {name: self.getOrDefault(name) for name in names if self.isSet(name)}

    def _is_given(self, name: str) -> bool:
        """Whether the user set the parameter to something other than its default."""
        declared = options_of(type(self))[name]
        return self.isSet(name) and bool(self.getOrDefault(name) != declared.typeConverter(declared.default))

    if TYPE_CHECKING:

        def __getattr__(self, accessor: str) -> Callable[..., Any]: ...


def title_of(cls: type) -> str:
    """A class's name in messages. Lightning's classes set ``_title``, since they share PyTorch's names."""
    return str(vars(cls).get("_title", cls.__name__))


def options_of(cls: type) -> dict[str, Option[Any]]:
    """A class's options in the order of their declaration, those of its bases first."""
    return {
        name: declared
        for base in reversed(cls.__mro__)
        for name, declared in vars(base).items()
        if isinstance(declared, Option)
    }


def _accessors(declared: Option[Any]) -> list[Callable[..., Any]]:
    name = declared.name

    def getter(self: Declared) -> Any:
        return self.getOrDefault(name)

    def setter(self: Declared, value: Any) -> Declared:
        return self._set(**{name: value})

    for verb, accessor in (("get", getter), ("set", setter)):
        accessor.__name__ = accessor.__qualname__ = f"{verb}{declared.stem}"
    getter.__doc__ = f"Get ``{name}``: {declared.doc}\n\nReturns:\n    Its value, or else its default."
    setter.__doc__ = f"Set ``{name}``: {declared.doc}\n\n{_SETTER_DOC}"
    getter.__annotations__ = {"return": declared.annotation}
    setter.__annotations__ = {"value": declared.annotation, "return": _Text("Self")}
    return [getter, setter]
