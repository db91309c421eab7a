"""Whether a plan gives the same rows each time that it runs over the same sources."""

from __future__ import annotations

from typing import Any

from horovod_spark_ext.staging.jvm import UnsettledError, class_name, load, scala_items, with_subqueries

_CATALYST = "org.apache.spark.sql.catalyst"
# Spark builds vectors with UDFs of its own, which depend on nothing but their input and their closure.
_VECTOR_FUNCTIONS = (
    "org.apache.spark.ml.feature.VectorAssembler$",
    "org.apache.spark.ml.functions$",
    "org.apache.spark.sql.ml.InternalFunctionRegistration$",
)


def reads_clock(jvm: Any, plan: Any) -> bool:
    """True for `current_date()` and its kin, and for text such as 'today' that is cast to a time."""
    if plan.containsPattern(load(jvm, f"{_CATALYST}.trees.TreePattern").CURRENT_LIKE()):
        return True
    to_casts = load(jvm, f"{_CATALYST}.optimizer.ReplaceExpressions")
    to_times = load(jvm, f"{_CATALYST}.optimizer.SpecialDatetimeValues")
    parts = map(to_casts.apply, with_subqueries(plan))
    return not all(to_times.apply(part).fastEquals(part) for part in parts)


def check_not_random(plan: Any) -> None:
    """Raises for a seeded draw too, since its result depends on how the rows are partitioned."""
    waiting = with_subqueries(plan)
    while waiting:
        operator = waiting.pop()
        if operator.nodeName() == "Sample":
            raise UnsettledError("it is a random sample")
        if not operator.deterministic() and not all(map(_is_pure, scala_items(operator.expressions()))):
            raise UnsettledError("it has a random or otherwise non-deterministic expression")
        waiting += scala_items(operator.children())


def is_vector_function(expression: Any) -> bool:
    if class_name(expression) != "ScalaUDF":
        return False
    return str(expression.function().getClass().getName()).startswith(_VECTOR_FUNCTIONS)


def _is_pure(expression: Any) -> bool:
    if expression.deterministic():
        return True
    # VectorAssembler calls itself non-deterministic only to keep filters in their place (SPARK-22446).
    passes_on = class_name(expression) == "Alias" or is_vector_function(expression)
    return passes_on and all(map(_is_pure, scala_items(expression.children())))
