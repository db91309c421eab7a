"""Everything that differs between the supported versions of pyspark, from 3.5 on."""

from __future__ import annotations

from typing import Any

from pyspark.sql import SparkSession, functions


def has_arrow_udf() -> bool:
    """From pyspark 4.1."""
    return hasattr(functions, "arrow_udf")


def ml_context(spark: SparkSession) -> Any:
    """What Spark ML's metadata functions take. pyspark 3 wants a SparkContext, and Spark Connect has none."""
    return spark.sparkContext if spark.version.startswith("3.") else spark


def session_settings(session: Any) -> dict[str, str]:
    """Every setting that was given a value."""
    if hasattr(type(session.conf), "getAll"):
        return dict(session.conf.getAll)
    return {row[0]: row[1] for row in session.sql("SET").collect()}  # Before pyspark 4.


def session_tags(session: Any) -> set[str]:
    """This thread's tags. Before pyspark 4, only Connect sessions have any."""
    try:
        return set(session.getTags())
    except RuntimeError:
        return set()
