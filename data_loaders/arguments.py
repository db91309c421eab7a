"""Checks of the numbers that loaders are given."""

from numbers import Integral


def whole_number(argument: str, value: object, minimum: int) -> int:
    """Return `value` as an int, or raise an error that names `argument`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{argument} must be an integer of at least {minimum}, but got {value!r}.")
    return int(value)
