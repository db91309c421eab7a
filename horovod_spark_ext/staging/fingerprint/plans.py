"""Reads a frame's analysed plan through Py4J, as plain data that is equal for equal queries in any driver.

Spark's plan strings are truncated, and its `semanticHash` has 32 bits. Its JSON form is whole except for
values of types that it does not know, which it writes as null, among them the one that tells `try_cast` from
`cast`. Those are fetched from the JVM, and a plan with one that is not understood has no description.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

# Returns the JVM object behind a part of the JSON.
Fetch = Callable[[], Any]

_MOST_OPERATORS = 300
_SPARK_CLASS = re.compile(
    r"org\.apache\.spark\.sql\."
    r"(catalyst\.|execution\.(datasources\.LogicalRelation|columnar\.InMemoryRelation)$)"
)
# Spark calls these deterministic, though they run the user's code or depend on how rows are partitioned.
_UNSETTLED = re.compile(
    r"UDF|UDAF|UDTF|Python|Pandas|Arrow|Scala(?!r)|Typed|Reflect|Script|VariableReference|Partition(s|ID)|"
    r"\.objects\.(?!StaticInvoke$|AssertNotNull$)"
)
# Described elsewhere (the first three, by `sources`), or of no consequence to the rows.
_SKIPPED = {
    ("LogicalRelation", "relation"),
    ("LocalRelation", "data"),
    ("InMemoryRelation", "cacheBuilder"),
    ("LogicalRelation", "catalogTable"),
    ("View", "desc"),
    ("View", "options"),
    ("Join", "hint"),
    ("ResolvedHint", "hints"),
    ("ScalaUDF", "inputEncoders"),
    ("ScalaUDF", "outputEncoder"),
    ("NamedLambdaVariable", "name"),
    ("NamedLambdaVariable", "value"),
}
_PRINTS_WHOLE = re.compile(r"scala\.Enumeration\$Val|.*\.NumericEvalContext|.*\.Deduplicate\w*|.*\.DedupSpec")
# VectorAssembler labels its inputs with its random uid, and then reads them by position.
_ASSEMBLER_UID = re.compile(r"(?<=_double_VectorAssembler_)[0-9a-f]{12}$")
_EXACT_LITERAL = re.compile(r"boolean|byte|short|integer|long|float|double|decimal.*|string.*|void")
_CATALYST = "org.apache.spark.sql.catalyst"
# Spark builds vectors with UDFs of its own, which depend on nothing but their input and their closure.
_VECTOR_FUNCTIONS = (
    "org.apache.spark.ml.feature.VectorAssembler$",
    "org.apache.spark.ml.functions$",
    "org.apache.spark.sql.ml.InternalFunctionRegistration$",
)


class UnsettledError(Exception):
    """The plan alone does not decide the rows. The message says why."""


class UncheckedError(UnsettledError):
    """The rows depend on something that may have changed since the same frame last ran."""


def load(jvm: Any, name: str) -> Any:
    """Return the class of this full name, in one round trip. `jvm.a.b.C` makes one for each dot."""
    return getattr(jvm, name)


def with_subqueries(plan: Any) -> list[Any]:
    return [plan, *scala_items(plan.subqueriesAll())]


def leaves_of(plan: Any) -> Iterator[Any]:
    for part in with_subqueries(plan):
        yield from scala_items(part.collectLeaves())


def scala_items(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]


def array_texts(jvm: Any, array: Any) -> list[str]:
    """Return each item as it prints, in one round trip rather than several an item."""
    text = load(jvm, "scala.Predef").genericWrapArray(array).mkString("\0")
    return str(text).split("\0") if text else []


def class_name(jvm_object: Any) -> str:
    return str(jvm_object.getClass().getSimpleName())


def serialized_digest(jvm: Any, jvm_object: Any) -> str:
    """Return the SHA-256 of the object's serialised form, which never leaves the JVM."""
    buffer = load(jvm, "org.apache.commons.io.output.ByteArrayOutputStream")()
    stream = load(jvm, "java.io.ObjectOutputStream")(buffer)
    stream.writeObject(jvm_object)
    stream.close()
    return str(load(jvm, "org.apache.commons.codec.digest.DigestUtils").sha256Hex(buffer.toInputStream()))


# MERGED Whether a plan gives the same rows each time that it runs over the same sources.


def reads_clock(jvm: Any, plan: Any) -> bool:
    """True for `current_date()` and its kin, and for text such as 'today' that is cast to a time."""
    if plan.containsPattern(load(jvm, f"{_CATALYST}.trees.TreePattern").CURRENT_LIKE()):
        return True
    to_casts = load(jvm, f"{_CATALYST}.optimizer.ReplaceExpressions")
    to_times = load(jvm, f"{_CATALYST}.optimizer.SpecialDatetimeValues")
    parts = map(to_casts.apply, with_subqueries(plan))
    return not all(to_times.apply(part).fastEquals(part) for part in parts)


def check_not_random(plan: Any) -> None:
    """Raise `UnsettledError` for a random draw. Even a seeded one depends on how rows are partitioned."""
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


def plan_json(plan: Any) -> str:
    """Return the plan as JSON, or "" if it is too large to compare."""
    return "" if plan.toString().count("\n") > _MOST_OPERATORS else str(plan.toJSON())


def describe_plan(jvm: Any, plan: Any, text: str, relations: int) -> object:
    """Turn a plan and its JSON `text` into plain data.

    Raises:
        UnsettledError: A part is not understood, or it has other than `relations` data sources.
    """
    if not text:
        raise UnsettledError("its plan is too large to compare")
    reader = _PlanReader(jvm)
    described = reader.read(json.loads(text), lambda: plan)
    if reader.relations != relations:
        raise UnsettledError("not all of its sources were found")
    return described


class _PlanReader:
    """Walks the JSON. It fetches the JVM's own object only where the JSON has null in place of a value."""

    def __init__(self, jvm: Any) -> None:
        self._jvm = jvm
        self.relations = 0
        self._ids: dict[tuple[object, ...], int] = {}

    def read(self, value: Any, fetch: Fetch) -> object:
        if value is None:
            return self._read_gap(fetch())
        if isinstance(value, list) and value and isinstance(value[0], dict) and "num-children" in value[0]:
            return self._read_tree(value, fetch)
        if isinstance(value, list):
            return [self.read(item, _step(fetch, "apply", index)) for index, item in enumerate(value)]
        if isinstance(value, dict) and "product-class" in value:
            if "jvmId" in value:
                return self._renumber(value["jvmId"], value["id"])
            return self._read_fields(value, value["product-class"], fetch)
        if isinstance(value, str) and re.search(r"\.\.\. \d+ more field", value):
            raise UnsettledError("a list in its plan is truncated")
        return value

    def _read_tree(self, nodes: list[dict[str, Any]], fetch: Fetch) -> list[object]:
        """Read a tree, whose nodes come parent first, each with its number of children."""
        described, waiting = [], [fetch]
        has_udf = any(node["class"].endswith(".ScalaUDF") for node in nodes)
        for node in nodes:
            if has_udf and isinstance(node.get("value"), str):
                node = {**node, "value": _ASSEMBLER_UID.sub("", node["value"])}
            twin = waiting.pop()
            children = _step(twin, "children")
            waiting += [_step(children, "apply", index) for index in reversed(range(node["num-children"]))]
            described.append(self._read_node(node, twin))
        return described

    def _read_node(self, node: dict[str, Any], fetch: Fetch) -> object:
        kind = node["class"].rpartition(".")[2]
        if kind == "ScalaUDF" and is_vector_function(fetch()):
            function = serialized_digest(self._jvm, fetch().function())
            return self._read_fields({**node, "function": function}, node["class"], fetch)
        if not _SPARK_CLASS.match(node["class"]) or _UNSETTLED.search(node["class"]):
            raise UnsettledError(f"it uses {kind}")
        if kind == "StaticInvoke" and not str(node["staticObject"]).startswith("org.apache.spark."):
            raise UnsettledError(f"it calls {node['staticObject']}")
        if kind == "Literal":
            return ["Literal", node["dataType"], _literal(node, fetch)]
        self.relations += kind in ("LogicalRelation", "LocalRelation", "InMemoryRelation")
        if kind in ("CTERelationDef", "CTERelationRef"):
            name = "id" if "id" in node else "cteId"
            node = {**node, name: self._renumber("cte", node[name])}
        return self._read_fields(node, node["class"], fetch)

    def _read_fields(self, fields: dict[str, Any], owner: str, fetch: Fetch) -> dict[str, object]:
        kind = owner.rpartition(".")[2]
        kept = {name: value for name, value in fields.items() if (kind, name) not in _SKIPPED}
        return {name: self.read(value, _step(fetch, name)) for name, value in kept.items()}

    def _read_gap(self, value: Any) -> object:
        if not hasattr(value, "getClass"):
            return repr(value)
        name = value.getClass().getName()
        if name.endswith(".CommonExpressionId"):
            return self._renumber("common", value.id())
        if not _PRINTS_WHOLE.fullmatch(name):
            raise UnsettledError(f"its plan holds a {name}")
        return value.toString()

    def _renumber(self, *identity: object) -> int:
        """Number ids in order of appearance, since Spark's own count up for as long as the JVM lives."""
        return self._ids.setdefault(identity, len(self._ids))


def _step(fetch: Fetch, method: str, *args: int) -> Fetch:
    fetched: list[Any] = []

    def fetch_next() -> Any:
        if not fetched:
            value = getattr(fetch(), method)(*args)
            fetched.append(value if method in ("apply", "children") else _unwrap(value))
        return fetched[0]

    return fetch_next


def _unwrap(value: Any) -> Any:
    """Return the content of a Scala Option, which is what the JSON shows in its place."""
    is_some = hasattr(value, "getClass") and value.getClass().getName() == "scala.Some"
    return value.get() if is_some else value


def _literal(node: dict[str, Any], fetch: Fetch) -> object:
    value, data_type = node["value"], node["dataType"]
    if value is None:
        return None
    if not isinstance(data_type, str):
        raise UnsettledError("it has a constant of a nested type")
    if _EXACT_LITERAL.fullmatch(data_type):
        return value
    # Times print in the JVM's zone, where an hour a year has two meanings, and bytes print as an address.
    return fetch().sql() if data_type == "binary" else str(fetch().value())
