"""The checks of numeric arguments, for the loaders and for the estimators that are built on them."""

import math
import reprlib
from numbers import Integral, Real
from typing import Any


def is_whole_number(value: Any, minimum: float = -math.inf) -> bool:
    """Whether `value` is an integer of at least `minimum`. NumPy's integers count, and bools do not."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def whole_number(argument: str, value: Any, minimum: int) -> int:
    """Return `value` as an int, or raise an error that names `argument`."""
    if not is_whole_number(value, minimum):
        raise ValueError(f"{argument} must be an integer of at least {minimum}, but got {value!r}.")
    return int(value)


def optional_whole_number(argument: str, value: Any, minimum: int) -> int | None:
    """Like `whole_number`, but None passes."""
    return None if value is None else whole_number(argument, value, minimum)


def fraction(argument: str, value: Any) -> float:
    """Return a part of a whole as a float, or raise an error that names `argument`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{argument} must be at least 0 and below 1; got {reprlib.repr(value)}.")
    return float(value)


def seconds(argument: str, value: Any) -> float:
    """Return a time limit as a float, or raise an error that names `argument`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(
            f"{argument} must be a positive, finite number of seconds, but got {reprlib.repr(value)}."
        )
    return float(value)
