"""Reads a frame's analysed plan through Py4J, as plain data that is equal for equal queries in any driver.

Spark's plan strings are truncated, and its `semanticHash` has 32 bits. Its JSON form is whole except for
values of types that it does not know, which it writes as null, among them the one that tells `try_cast` from
`cast`. Those are fetched from the JVM, and a plan with one that is not understood has no description.

Some sources cannot be checked: a database, a table format, the user's own code. A frame that depends on one
may give other rows each time that it runs, so not even the same frame object hits the cache.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from horovod_spark_ext import internals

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
# These UDFs of Spark's depend on nothing but their input and their closure, which holds any fitted labels.
_CLOSED_FUNCTIONS = (
    "org.apache.spark.ml.feature.Bucketizer$",
    "org.apache.spark.ml.feature.OneHotEncoderModel$",
    "org.apache.spark.ml.feature.StringIndexerModel$",
    "org.apache.spark.ml.feature.VectorAssembler$",
    "org.apache.spark.ml.functions$",
    "org.apache.spark.sql.ml.InternalFunctionRegistration$",
)
_SPARKS_FUNCTIONS = ("org.apache.spark.ml.", "org.apache.spark.sql.ml.")
_CLASS_IN_JSON = re.compile(r'\{"class":"([\w.$]+)","num-children"')
_CALLS_CODE = re.compile(r"Reflect|Script|Hive\w*UD|\.(MapElements|MapPartitions|MapGroups|TypedFilter)$")
_OPERATOR = re.compile(r"(?P<indent>[ :+-]*)(?:\*\(\d+\) |!)?(?P<text>.*)")
_CHECKED_LEAF = re.compile(
    r"LocalTableScan|Range \(|Scan OneRowRelation|EmptyRelation|Reused|InMemoryTableScan|Scan In-memory"
)
CACHED_LEAVES = ("InMemoryTableScan", "Scan In-memory")
_PLAIN_FILES = re.compile(r"FileScan .* Location: (InMemory|Catalog|MetadataLog)FileIndex")
_RUNS_PYTHON = re.compile(r"\w*(Python|InPandas|InArrow|ArrowEval)|\w*ScriptTransformation")
CACHED = "InMemoryRelation"
# Users' words for the sources that cannot be checked.
_SOURCE_NAMES = {"LogicalRDD": "an RDD", "JDBCRelation": "a database", "DataSourceV2Relation": "a table"}
# Leaves whose whole meaning is in the plan.
_SELF_CONTAINED = {"Range", "OneRowRelation", "CTERelationRef"}
_PLAIN_INDEXES = {"InMemoryFileIndex", "MetadataLogFileIndex"}
# Delta Lake's classes are in one of Spark's packages too.
_SPARKS_FORMAT = re.compile(r"org\.apache\.spark\.(?!sql\.delta\.)")
# Options that name another file, which decides how the data is read.
_NAMES_A_FILE = re.compile(r"(schemaurl|xsdpath|descfile\w*)$")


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


def _function_name(expression: Any) -> str:
    """Return the class of a JVM UDF's function, or "" for any other expression."""
    return str(expression.function().getClass().getName()) if class_name(expression) == "ScalaUDF" else ""


def _is_pure(expression: Any) -> bool:
    if expression.deterministic():
        return True
    # Spark ML's UDFs call themselves non-deterministic only to keep filters in their place (SPARK-22446).
    passes_on = class_name(expression) == "Alias" or _function_name(expression).startswith(_SPARKS_FUNCTIONS)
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
        if kind == "ScalaUDF":
            if not (name := _function_name(fetch())).startswith(_CLOSED_FUNCTIONS):
                owner = name.partition("$")[0].rpartition(".")[2]
                raise UnsettledError(f"it uses {owner}, whose function cannot be compared with another")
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


@dataclass
class Sources:
    """What the leaves of a plan read."""

    leaves: list[object] = field(default_factory=list)  # One for each relation, in the plan's order.
    files: set[str] = field(default_factory=set)  # As Spark spells them: percent-encoded URIs.
    doubt: str | None = None  # Why the leaves and files do not settle what is read.
    unchecked: str | None = None  # Why even this very frame may read something else next time.


def find_sources(jvm: Any, plan: Any) -> Sources:
    sources = Sources()
    for leaf in leaves_of(plan):
        kind = leaf.nodeName()
        if kind == "LocalRelation":
            sources.leaves.append(serialized_digest(jvm, leaf.data().toList()))
        elif kind == CACHED:
            sources.leaves.append(cache_entry(jvm, leaf))
        elif reads_files(leaf):
            _add_file_relation(jvm, leaf.relation(), sources)
        elif kind == "LogicalRDD" and _holds_its_rows(jvm, leaf.rdd()):
            sources.doubt = "its rows come from a Python list or a checkpoint"
        elif kind not in _SELF_CONTAINED:
            name = class_name(leaf.relation()) if kind == "LogicalRelation" else kind
            sources.unchecked = (
                f"it reads {_SOURCE_NAMES.get(name, f'a {name}')}, whose changes cannot be seen"
            )
    return sources


def reads_files(leaf: Any) -> bool:
    return bool(leaf.nodeName() == "LogicalRelation" and class_name(leaf.relation()) == "HadoopFsRelation")


def cache_entry(jvm: Any, leaf: Any) -> str:
    """Name one filling of Spark's cache. Caching again, or a refresh, plans anew and takes the next id."""
    builder = leaf.cacheBuilder()
    return f"{builder.cachedPlan().id()} {jvm.System.identityHashCode(builder)}"


def _add_file_relation(jvm: Any, relation: Any, sources: Sources) -> None:
    index = relation.location()
    if class_name(index) == "CatalogFileIndex":
        index = index.filterPartitions(jvm.PythonUtils.toSeq([]))
    listed = array_texts(jvm, index.inputFiles())
    sources.files.update(listed)
    file_format = relation.fileFormat().getClass().getName()
    options = sorted(relation.options().mkString("\0").split("\0"))
    if class_name(index) not in _PLAIN_INDEXES or not _SPARKS_FORMAT.match(file_format):
        # A table format can delete rows and leave its data files as they are.
        sources.unchecked = f"it reads files through {class_name(index)} and {file_format}"
    elif any(_NAMES_A_FILE.search(option.partition(" -> ")[0].lower()) for option in options):
        sources.unchecked = "a read option names another file"
    elif class_name(index) != "InMemoryFileIndex":
        sources.doubt = "it reads the files of a streaming sink"
    else:
        # The sizes are those that Spark listed and will read, which may be older than the files.
        layout = sorted(index.partitionSpec().partitions().mkString("\0").split("\0"))
        schema = relation.schema().json()
        sources.leaves.append([file_format, options, schema, layout, sorted(listed), index.sizeInBytes()])


def check_no_user_code(jvm: Any, plan: Any, plan_json: str) -> None:
    """Raise `UncheckedError` for a function that may read a file or a service, as Spark ML's never do."""
    patterns = load(jvm, f"{_CATALYST}.trees.TreePattern")
    if plan.containsPattern(patterns.PYTHON_UDF()):
        raise UncheckedError("it calls a Python function, which may read anything")
    for name in filter(_CALLS_CODE.search, _CLASS_IN_JSON.findall(plan_json)):
        raise UncheckedError(f"it uses {name.rpartition('.')[2]}, which may read anything")
    scala_udf = patterns.SCALA_UDF()
    for part in with_subqueries(plan):
        for operator in _containing(part, scala_udf):
            for root in scala_items(operator.expressions()):
                for udf in (each for each in _containing(root, scala_udf) if class_name(each) == "ScalaUDF"):
                    if not _function_name(udf).startswith(_SPARKS_FUNCTIONS):
                        raise UncheckedError("it calls a JVM function, which may read anything")


def _holds_its_rows(jvm: Any, rdd: Any) -> bool:
    """True for the RDD of a Python list, a pandas frame or a checkpoint, with no user's function on top."""
    while not rdd.isCheckpointed() and (kind := class_name(rdd)) != "ParallelCollectionRDD":
        if not (kind == "MapPartitionsRDD" or (kind == "PythonRDD" and _only_pickles(jvm, rdd))):
            return False
        rdd = rdd.dependencies().apply(0).rdd()
    return True


def check_explained_plan(physical_plan: str) -> bool:
    """Check a Spark Connect plan, which comes only as text, and return whether it reads files."""
    lines = physical_plan.partition("== Physical Plan ==\n")[2].splitlines()
    matches = filter(None, map(_OPERATOR.fullmatch, filter(str.strip, lines)))
    operators = [(len(match["indent"]), match["text"]) for match in matches]
    if not operators:
        raise UncheckedError("its plan could not be inspected")
    has_files, cached_at = False, None
    for (depth, text), (next_depth, _) in zip(operators, [*operators[1:], (0, "")], strict=True):
        if cached_at is not None and depth > cached_at:
            continue  # What lies beneath Spark's cache is not run again.
        cached_at = depth if text.startswith(CACHED_LEAVES) else None
        if _RUNS_PYTHON.match(text):
            raise UncheckedError("it calls a Python function, which may read anything")
        if _PLAIN_FILES.match(text):
            has_files = True
        elif (next_depth <= depth or "Scan" in text.partition(" ")[0]) and not _CHECKED_LEAF.match(text):
            raise UncheckedError("it reads a source that Spark Connect cannot check")
    if has_files and any("Subquery" in text.partition(" ")[0] for _, text in operators):
        raise UncheckedError("Spark Connect does not name the files of a subquery")
    return has_files


def _containing(node: Any, pattern: Any) -> Iterator[Any]:
    """Yield the nodes of a tree that have the pattern at or below them."""
    waiting = [node]
    while waiting:
        if (node := waiting.pop()).containsPattern(pattern):
            yield node
            waiting += scala_items(node.children())


def _only_pickles(jvm: Any, python_rdd: Any) -> bool:
    """Whether this is the step in which pyspark hands a list to the JVM, with no other joined to it.

    `parallelize(paths).map(read)` has the same lineage as a list, and differs only in the pickled function.
    """
    field = python_rdd.getClass().getDeclaredField("func")
    field.setAccessible(True)
    as_bytes = getattr(load(jvm, "scala.reflect.ClassTag$"), "MODULE$").Byte()
    command = bytes(field.get(python_rdd).command().toArray(as_bytes))
    return internals.only_reserializes(command)
