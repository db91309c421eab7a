"""What a column's values count, and the conversion of a frame's columns to the units of a fit.

A date reaches a network as days and a timestamp as microseconds, so the network takes one for the other
without any error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types

import data_loaders.decode.columns
from data_loaders.decode.arrow import element_type
from horovod_spark_ext.compat import TIME_TYPES
from horovod_spark_ext.staging.plan import by_position, column_positions, is_vector

Conversion = Callable[[Column], Column]

# Saved models hold these names.
NUMBER, DATE, DURATION, TIME = "number", "date", "duration", "time of day"
TIMESTAMP, TIMESTAMP_NTZ = "timestamp", "timestamp_ntz"
# Arrow reads the timestamps that Spark writes by default, which have a time zone, as having none.
MICROSECONDS = "timestamp of either kind"

_UNITS: dict[type, str] = {
    types.DateType: DATE,
    types.TimestampType: TIMESTAMP,
    types.TimestampNTZType: TIMESTAMP_NTZ,
    types.DayTimeIntervalType: DURATION,
    **dict.fromkeys(TIME_TYPES, TIME),
}
_CONVERTIBLE = {DATE, TIMESTAMP, TIMESTAMP_NTZ}
_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")


def unit_in_fit(column: data_loaders.decode.columns.Column, spark_type: Any) -> str | None:
    """The unit of a training column, or None for text. ``spark_type`` is the class in the fit's metadata."""
    if column.dtype.kind == "O":
        return None
    element = element_type(column.stored_type)[0]
    if pa.types.is_timestamp(element):
        if spark_type is types.TimestampNTZType:
            return TIMESTAMP_NTZ
        return MICROSECONDS if element.tz is None else TIMESTAMP
    tests = ((pa.types.is_date, DATE), (pa.types.is_duration, DURATION), (pa.types.is_time, TIME))
    return next((unit for test, unit in tests if test(element)), NUMBER)


def unit_in_metadata(spark_type: Any) -> str | None:
    """The unit as far as the metadata tells, which is all that a model of format version 1 or 2 has."""
    if not isinstance(spark_type, type):
        return None
    if issubclass(spark_type, types.NumericType | types.BooleanType):
        return NUMBER
    return MICROSECONDS if spark_type is types.TimestampType else _UNITS.get(spark_type)


def conversions(
    df: DataFrame, units: Mapping[str, str], names: Sequence[str], *, is_prepared: bool = False
) -> dict[int, Conversion]:
    """What brings each named column to its unit, by the column's position. Raises where nothing can.

    Args:
        is_prepared: Whether the user has already preprocessed the frame, which turns times into numbers.
    """
    found: dict[int, Conversion] = {}
    fields = df.schema.fields
    for name, position in zip(names, column_positions(df, names, "The model"), strict=True):
        data_type, depth = fields[position].dataType, 0
        while isinstance(data_type, types.ArrayType):
            data_type, depth = data_type.elementType, depth + 1
        wanted, given = units.get(name), _unit_of(data_type)
        if wanted is None or given in (None, wanted) or (is_prepared and given == NUMBER):
            continue
        if wanted == MICROSECONDS and given not in (NUMBER, DATE):
            continue
        if wanted == MICROSECONDS and df.sparkSession.conf.get("spark.sql.session.timeZone") in _UTC:
            wanted = TIMESTAMP  # Both kinds count the same there.
        if not {wanted, given} <= _CONVERTIBLE:
            raise ValueError(
                f"Column {name!r} is {fields[position].dataType.simpleString()}, but the model was trained "
                f"on a {units[name]}, and would take its values in the wrong unit. Convert the column to the "
                "type that it had in the fit."
            )
        found[position] = partial(_converted, name=name, source=data_type, unit=wanted, depth=depth)
    return found


def converted(df: DataFrame, changes: Mapping[int, Conversion]) -> DataFrame:
    """``df`` with the columns at these positions changed."""
    if not changes:
        return df
    columns = [functions.col(f"c{position}") for position in range(len(df.columns))]
    for position, change in changes.items():
        columns[position] = change(columns[position])
    return by_position(df).select(*columns).toDF(*df.columns)


def _unit_of(data_type: types.DataType) -> str | None:
    is_number = is_vector(data_type) or isinstance(data_type, types.NumericType | types.BooleanType)
    return NUMBER if is_number else _UNITS.get(type(data_type))


def _converted(column: Column, *, name: str, source: types.DataType, unit: str, depth: int) -> Column:
    if depth:
        return functions.transform(
            column, lambda each: _converted(each, name=name, source=source, unit=unit, depth=depth - 1)
        )
    cast = column.cast(unit)
    if unit != DATE:
        return cast
    refusal = functions.raise_error(
        f"Column {name!r} has a timestamp with a time of day, but the model was trained on a date. Cut the "
        "time off with to_date."
    )
    return functions.when(cast.cast(source) != column, refusal).otherwise(cast)
