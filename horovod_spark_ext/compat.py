"""Everything that differs between the supported versions of pyspark, from 3.5 on."""

from __future__ import annotations

from typing import Any

from pyspark.sql import SparkSession, functions, types

# The time of day, from pyspark 4.1.
TIME_TYPES: tuple[type[types.DataType], ...] = (types.TimeType,) if hasattr(types, "TimeType") else ()


def find_arrow_udf() -> Any:
    """``functions.arrow_udf``, or None before pyspark 4.1."""
    return getattr(functions, "arrow_udf", None)


def arrow_carrier(data_type: types.DataType) -> types.DataType:
    """A type that pyspark 3.5 can send through Arrow, and that casts to and from this one without loss."""
    if isinstance(data_type, types.YearMonthIntervalType):
        return types.IntegerType()
    if isinstance(data_type, types.ArrayType):
        return types.ArrayType(arrow_carrier(data_type.elementType), data_type.containsNull)
    if isinstance(data_type, types.MapType):
        key, value = arrow_carrier(data_type.keyType), arrow_carrier(data_type.valueType)
        return types.MapType(key, value, data_type.valueContainsNull)
    if isinstance(data_type, types.StructType):
        repeats = len(set(data_type.names)) < len(data_type)
        return types.StructType(
            [
                types.StructField(
                    f"f{n}" if repeats else each.name, arrow_carrier(each.dataType), each.nullable
                )
                for n, each in enumerate(data_type.fields)
            ]
        )
    return data_type


def ml_context(spark: SparkSession) -> Any:
    """What Spark ML's metadata functions take. pyspark 3 wants a SparkContext, and Spark Connect has none."""
    return spark.sparkContext if spark.version.startswith("3.") else spark


def session_settings(session: Any) -> dict[str, str]:
    """Every Spark setting that has been given a value in this session."""
    if hasattr(type(session.conf), "getAll"):
        return dict(session.conf.getAll)
    return {row[0]: row[1] for row in session.sql("SET").collect()}  # Before pyspark 4.


def session_tags(session: Any) -> set[str]:
    """This thread's tags. Before pyspark 4, only Connect sessions have any."""
    try:
        return set(session.getTags())
    except RuntimeError:
        return set()
