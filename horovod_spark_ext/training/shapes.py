"""What ``input_shapes`` and ``label_shapes`` mean for one row."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

Shape = tuple[int, ...]


def row_shape(
    parameter: str, column: str, stored: Shape, wanted: Sequence[int | None], batch_size: int | None = None
) -> Shape:
    """Find the shape of one row of a column, from a shape that the user gave with or without a batch axis.

    Args:
        parameter, column: The names that an error shows.
        stored: The shape that a row has in the data.
        wanted: The user's shape, in which None or -1 is an open axis.
        batch_size: A first axis of this length may be the batch's.

    Raises:
        ValueError: If ``wanted`` cannot hold the values of a row.
    """
    size = math.prod(stored)
    shape = tuple(-1 if length is None else length for length in wanted)
    known = math.prod(length for length in shape if length != -1)
    if shape[:1] == (-1,) and known == size and -1 not in shape[1:]:
        return shape[1:]
    if -1 not in shape and known == size:
        return shape
    if shape[:1] == (batch_size,) and math.prod(shape[1:]) == size:
        return shape[1:]
    # An open axis that cannot be the batch's takes up the rest of the row.
    per_row = shape[1:] if shape[:1] == (-1,) and len(shape) > 1 else shape
    if per_row.count(-1) == 1 and size % known == 0:
        return tuple(size // known if length == -1 else length for length in per_row)
    raise ValueError(
        f"Column {column!r} has rows of shape {stored}, which hold {size} values, but {parameter} asks for "
        f"{list(wanted)}. Give a shape of {size} values a row, such as {[-1, *stored]}."
    )


def shape_of(column: Any) -> Shape:
    """Return the shape of one row of an array, a tensor or a list of texts."""
    return tuple(getattr(column, "shape", (0,))[1:])


def check_count(parameter: str, given: Sequence[Any] | None, owner: str, columns: Sequence[str]) -> None:
    """Raise ``ValueError`` unless ``given`` is None or has one entry for each of ``columns``."""
    if given is not None and len(given) != len(columns):
        raise ValueError(
            f"{parameter} has {len(given)} entries, but {owner} has {len(columns)} columns: {list(columns)}. "
            "Give one entry for each column."
        )


def describe(batch: Mapping[str, Any], columns: Sequence[str]) -> str:
    """List columns with the types and shapes of their batches, for an error."""
    parts = []
    for name in columns:
        kind = str(getattr(batch[name], "dtype", "list")).removeprefix("torch.")
        parts.append(f"{name!r} ({kind}, shape {batch_shape(shape_of(batch[name]))})")
    return ", ".join(parts)


def batch_shape(row: Sequence[int | None]) -> str:
    """Write a row's shape with the batch axis in front, for an error."""
    return f"[{', '.join(['batch', *map(str, row)])}]"
