"""Column names as text: found the way Spark finds them, and never parsed as an expression."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import StructField

from data_loaders.decode.columns import unquoted

_NAMES_SHOWN = 20


def quoted(name: str) -> Column:
    """The column of exactly this name, whatever dots or backticks it has."""
    return functions.col("`" + name.replace("`", "``") + "`")


def resolve_columns(df: DataFrame, names: Iterable[str], argument: str) -> list[StructField]:
    """The frame's field for each name. `argument` is the parameter that errors blame."""
    fields = df.schema.fields
    return [fields[position] for position in column_positions(df, names, argument)]


def column_positions(df: DataFrame, names: Iterable[str], argument: str) -> list[int]:
    """An exact match wins; then letter case is ignored, unless `spark.sql.caseSensitive` is set."""
    columns = df.columns
    exact: dict[str, list[int]] = {}
    for position, column in enumerate(columns):
        exact.setdefault(column, []).append(position)
    positions = []
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"{argument} must hold column names, got {name!r}.")
        matches = exact.get(name) or _loose_matches(df, columns, name)
        if not matches:
            raise ValueError(_missing(name, columns, argument))
        if len(matches) > 1:
            raise ValueError(
                f"{argument} names the column {name!r}, but the DataFrame has {len(matches)} that match: "
                f"{[columns[position] for position in matches]}. Drop or rename all but one."
            )
        positions.append(matches[0])
    return positions


def _loose_matches(df: DataFrame, columns: Sequence[str], name: str) -> list[int]:
    name = unquoted(name)
    matches = [position for position, column in enumerate(columns) if column == name]
    if matches or str(df.sparkSession.conf.get("spark.sql.caseSensitive")).lower() == "true":
        return matches
    return [position for position, column in enumerate(columns) if column.lower() == name.lower()]


def _missing(name: str, columns: Sequence[str], argument: str) -> str:
    shown = ", ".join(map(repr, columns[:_NAMES_SHOWN]))
    if len(columns) > _NAMES_SHOWN:
        shown += f" and {len(columns) - _NAMES_SHOWN:,} more"
    near = difflib.get_close_matches(name, columns, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"{argument} names the column {name!r}, which the DataFrame does not have. It has {shown}.{hint}"
