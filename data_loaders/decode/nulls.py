"""What `on_null` means for one column, and the value that then takes a null's place.

A column's policy is "error", "drop", `KEEP`, a number or a `Text`. So one that is a `str` fills nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import as_arrow, element_type, is_bytes, is_nested, is_text, text_array

OnNull = str | float | int | bool | Mapping[str, str | float | int | bool]

KEEP = "keep"  # For a column that a built-in step encodes, nulls and all. Users cannot ask for it.
_WORDS = ("error", "drop")


@dataclass(frozen=True)
class Text:
    """Text to fill with, which must not be mistaken for the name of a policy."""

    value: str

    def __repr__(self) -> str:
        return repr(self.value)


def checked_on_null(name: str, value: Any) -> Any:
    """Return `on_null` as plain Python values, or raise a `ValueError`."""
    if isinstance(value, Mapping):
        if all(
            isinstance(key, str) and isinstance(each, str | Real | np.bool_) for key, each in value.items()
        ):
            return {key: _plain(each) for key, each in value.items()}
    elif isinstance(value, Real | np.bool_) or (isinstance(value, str) and value in _WORDS):
        return _plain(value)
    raise ValueError(
        f"{name} must be 'error', 'drop' or a number or bool to fill with, or a dict of those by column, in "
        f"which other text fills a text column; got {value!r}."
    )


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def policy_of(entry: Any) -> Any:
    """The policy that an entry of the dict stands for."""
    return Text(entry) if isinstance(entry, str) and entry not in _WORDS else entry


def check_entry(name: str, entry: Any, stored_type: pa.DataType) -> None:
    """Refuse text for a column of numbers, which may be a misspelt policy, and a number for one of text."""
    element = element_type(stored_type)[0]
    if entry is None or entry in _WORDS or pa.types.is_null(element) or is_nested(element):
        return
    holds_text = is_text(element) or is_bytes(element)
    if isinstance(entry, str) != holds_text:
        raise ValueError(
            f"on_null gives {entry!r} to column {name!r}, which holds {stored_type}. Give it 'error', 'drop' "
            f"or {'text' if holds_text else 'a number'} to fill with."
        )


def blank(element: pa.DataType) -> Any:
    """The value that pads a short array."""
    return "" if is_text(element) else b"" if is_bytes(element) else 0


def fill_value(name: str, fill: Any, element: pa.DataType, dtype: np.dtype[Any]) -> Any:
    """The value that replaces a null. Raises a ValueError if `dtype` cannot hold `fill`."""
    if dtype.kind == "O":
        if isinstance(fill, Text):
            return fill.value.encode() if is_bytes(element) else fill.value
        return blank(element)
    if not isinstance(fill, Text):
        if dtype.kind == "f":
            return fill
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low <= fill <= high and fill == int(fill):
            return fill
    raise ValueError(
        f"on_null={fill!r} cannot fill the nulls of column {name!r}, which is {dtype}. Pass a value of "
        f"that type, or column_dtypes={{{name!r}: 'float32'}}."
    )


def filled(name: str, array: pa.Array, fill: Any, dtype: np.dtype[Any]) -> pa.Array:
    """Fill scalars that stay in Arrow. `dtype` is the type that they would be decoded to."""
    if array.type.num_fields:
        raise ValueError(
            f"on_null cannot fill column {name!r}, whose arrays are encoded as they are. Take it out of "
            "on_null, or fill it in the DataFrame."
        )
    value = fill_value(name, fill, pa.string(), dtype)
    one = text_array([value]) if dtype.kind == "O" else as_arrow(np.array([value], dtype))
    if pa.types.is_null(array.type):
        return one.take(as_arrow(np.zeros(len(array), np.int32)))
    if pa.types.is_date(array.type):
        one = one.cast(pa.int32()).cast(pa.date32())
    elif pa.types.is_timestamp(array.type):
        one = one.cast(pa.timestamp("us", array.type.tz))
    elif pa.types.is_temporal(array.type):
        one = one.cast(pa.duration("us") if pa.types.is_duration(array.type) else pa.time64("us"))
    return array.fill_null(one.cast(array.type)[0])


def null_error(name: str, count: int, rows: int, *, exact: bool = True, can_drop: bool = True) -> ValueError:
    policy = 'on_null="drop" or a fill value' if can_drop else "a fill value as on_null"
    return ValueError(
        f"Column {name!r} has {'' if exact else 'at least '}{count:,} null value{'s' * (count != 1)} in "
        f"{rows:,} rows, and a tensor cannot hold nulls. Fill them (df.fillna) or pass {policy}."
    )
