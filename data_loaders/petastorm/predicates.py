"""Conditions on rows, for a reader's `predicate`."""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

__all__ = [
    "PredicateBase",
    "in_intersection",
    "in_lambda",
    "in_negate",
    "in_pseudorandom_split",
    "in_reduce",
    "in_set",
]


class PredicateBase(ABC):
    """Says which rows a reader keeps."""

    @abstractmethod
    def get_fields(self) -> set[str]:
        """The columns that `do_include` needs."""

    @abstractmethod
    def do_include(self, values: Any) -> Any:
        """A bool for a dict that holds one row, or a bool for each row of a pandas DataFrame.

        `make_batch_reader` passes a DataFrame, unless all the fields are partition columns.
        """


class _OnOneField(PredicateBase):
    def __init__(self, field: str) -> None:
        self._field = field

    @abstractmethod
    def _accepts(self, value: Any) -> bool: ...

    def get_fields(self) -> set[str]:
        return {self._field}

    def do_include(self, values: Any) -> Any:
        column = values[self._field]
        return column.map(self._accepts) if _is_frame(values) else self._accepts(column)


class in_set(_OnOneField):
    """Keeps the rows whose value is one of `inclusion_values`.

    Args:
        inclusion_values: The values to keep.
        predicate_field: The column's name.
    """

    def __init__(self, inclusion_values: Iterable[Any], predicate_field: str) -> None:
        super().__init__(predicate_field)
        self._wanted = frozenset(inclusion_values)

    def _accepts(self, value: Any) -> bool:
        return value in self._wanted


class in_intersection(in_set):
    """Keeps the rows whose array holds at least one of `inclusion_values`."""

    def _accepts(self, value: Any) -> bool:
        if value is not None and not np.ndim(value):
            raise ValueError(
                f"in_intersection needs arrays, but {self._field!r} holds {value!r}. Use in_set."
            )
        return value is not None and not self._wanted.isdisjoint(np.ravel(value).tolist())


class in_pseudorandom_split(_OnOneField):
    """Keeps part `subset_index` of a split by the hash of a field. Rows fall where Petastorm puts them.

    Args:
        fraction_list: The share of each part.
        subset_index: The part to keep.
        predicate_field: The column whose values are hashed.

    Raises:
        ValueError: There is no such part.
    """

    def __init__(self, fraction_list: Sequence[float], subset_index: int, predicate_field: str) -> None:
        super().__init__(predicate_field)
        if not 0 <= subset_index < len(fraction_list):
            raise ValueError(f"subset_index must be an index into {list(fraction_list)}; got {subset_index}.")
        self._bounds = [sum(fraction_list[:end]) * sys.maxsize for end in (subset_index, subset_index + 1)]

    def _accepts(self, value: Any) -> bool:
        digest = hashlib.md5(str(value).encode(), usedforsecurity=False).digest()
        return self._bounds[0] <= int.from_bytes(digest, "big") % sys.maxsize < self._bounds[1]


class in_lambda(PredicateBase):
    """Keeps the rows for which `predicate_func(*fields)` is true.

    Args:
        predicate_fields: The names of the columns that the function gets.
        predicate_func: A function of their values.
        state_arg: A last argument for it.

    Raises:
        ValueError: `predicate_fields` is one text, and not a list.
    """

    def __init__(
        self, predicate_fields: Sequence[str], predicate_func: Callable[..., Any], state_arg: Any = None
    ) -> None:
        if isinstance(predicate_fields, str):
            raise ValueError(f"predicate_fields must be a list of names; got the text {predicate_fields!r}.")
        self._fields = list(predicate_fields)
        self._function = predicate_func
        self._state = () if state_arg is None else (state_arg,)

    def get_fields(self) -> set[str]:
        return set(self._fields)

    def do_include(self, values: Any) -> Any:
        return self._function(*(values[name] for name in self._fields), *self._state)


class in_reduce(PredicateBase):
    """Combines predicates: `reduce_func`, such as `all` or `any`, gets their answers for one row.

    Raises:
        ValueError: An entry of `predicate_list` is not a `PredicateBase`.
    """

    def __init__(
        self, predicate_list: Iterable[PredicateBase], reduce_func: Callable[[list[Any]], Any]
    ) -> None:
        self._parts = list(predicate_list)
        self._reduce = reduce_func
        for part in self._parts:
            if not isinstance(part, PredicateBase):
                raise ValueError(f"Expected a PredicateBase, got {part!r}. Wrap a function in in_lambda.")

    def get_fields(self) -> set[str]:
        return {name for part in self._parts for name in part.get_fields()}

    def do_include(self, values: Any) -> Any:
        answers = [part.do_include(values) for part in self._parts]
        if _is_frame(values):
            return np.array([self._reduce(list(row)) for row in zip(*answers, strict=True)], bool)
        return self._reduce(answers)


class in_negate(in_reduce):
    """Keeps the rows that `predicate` leaves out."""

    def __init__(self, predicate: PredicateBase) -> None:
        super().__init__([predicate], _none)


def _none(answers: list[Any]) -> bool:
    return not any(answers)


def _is_frame(values: Any) -> bool:
    return hasattr(values, "iloc")
