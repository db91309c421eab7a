"""Makes the named fields of a frame's structs columns of their own, so that Spark reads no other field."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, functions, types

from data_loaders.decode.arrow import VECTOR_FIELDS
from data_loaders.decode.columns import unquoted


class FrameField(NamedTuple):
    position: int  # Its column's.
    steps: tuple[tuple[str, int], ...]  # At each depth, its name and the number of arrays around its struct.
    data_type: types.DataType
    depth: int = 0  # The arrays around `data_type`, once the field is a column.


def frame_fields(schema: types.StructType) -> dict[str, FrameField]:
    """List the fields at any depth by dotted name. Of two with one name, a column or the outer field wins."""
    taken = {name.lower() for name in schema.names}
    found: dict[str, FrameField] = {}
    level = [(each.name, FrameField(at, (), each.dataType)) for at, each in enumerate(schema.fields)]
    while level := [(f"{name}.{each.steps[-1][0]}", each) for name, outer in level for each in _inner(outer)]:
        found |= {name: each for name, each in level if name.lower() not in taken and name not in found}
    return found


def _inner(outer: FrameField) -> list[FrameField]:
    element, depth = outer.data_type, outer.depth
    while isinstance(element, types.ArrayType):
        element, depth = element.elementType, depth + 1
    if not isinstance(element, types.StructType) or element.names == VECTOR_FIELDS:
        return []
    return [
        FrameField(outer.position, (*outer.steps, (each.name, depth)), each.dataType, depth)
        for each in element
    ]


def with_fields(df: DataFrame, names: Iterable[object]) -> DataFrame:
    """Append a column for each of the names that means a field, and ignore the other names."""
    dotted = {unquoted(name).lower() for name in names if isinstance(name, str) and "." in name}
    fields = frame_fields(df.schema) if dotted else {}
    if not (fields := {name: field for name, field in fields.items() if name.lower() in dotted}):
        return df
    columns = df.columns
    if len({name.lower() for name in (*columns, *fields)}) == len(columns) + len(fields):
        return df.withColumns(
            {name: _value(quoted(columns[each.position]), each) for name, each in fields.items()}
        )
    # Spark cannot tell `x` from `X` by name. Other frames keep their columns, which users may refer to.
    added = (_value(functions.col(f"c{each.position}"), each) for each in fields.values())
    return by_position(df).select("*", *added).toDF(*columns, *fields)


def _value(column: Column, field: FrameField) -> Column:
    for name, depth in field.steps:
        column = _field_of(column, name=name, depth=depth)
    return column


def _field_of(column: Column, *, name: str, depth: int) -> Column:
    if depth <= 1:  # Spark itself looks inside one array, and then prunes the scan.
        return column.getField(name)
    inner = partial(_field_of, name=name, depth=depth - 1)
    return functions.transform(column, lambda each: inner(each))  # pyspark counts a function's parameters.


def by_position(df: DataFrame) -> DataFrame:
    """Return the frame with its columns named c0, c1 and so on."""
    return df.toDF(*(f"c{position}" for position in range(len(df.columns))))


def quoted(name: str) -> Column:
    """Return the column of exactly this name, whatever dots or backticks it has."""
    return functions.col("`" + name.replace("`", "``") + "`")
