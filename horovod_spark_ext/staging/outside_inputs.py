"""Finds what a frame depends on that nobody can check: a database, a table format, the user's own code.

Such a frame may give other rows each time that it runs, so not even the same frame object hits the cache.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from horovod_spark_ext.staging.jvm import UncheckedError, class_name, load, scala_items, with_subqueries

_TREE_PATTERNS = "org.apache.spark.sql.catalyst.trees.TreePattern"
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


def check_no_user_code(jvm: Any, plan: Any, plan_json: str) -> None:
    """A function may read a file or a service. Those of Spark ML hold all that they need."""
    patterns = load(jvm, _TREE_PATTERNS)
    if plan.containsPattern(patterns.PYTHON_UDF()):
        raise UncheckedError("it calls a Python function, which may read anything")
    for name in filter(_CALLS_CODE.search, _CLASS_IN_JSON.findall(plan_json)):
        raise UncheckedError(f"it uses {name.rpartition('.')[2]}, which may read anything")
    scala_udf = patterns.SCALA_UDF()
    for part in with_subqueries(plan):
        for operator in _containing(part, scala_udf):
            for root in scala_items(operator.expressions()):
                for udf in (each for each in _containing(root, scala_udf) if class_name(each) == "ScalaUDF"):
                    if not str(udf.function().getClass().getName()).startswith(_SPARKS_FUNCTIONS):
                        raise UncheckedError("it calls a JVM function, which may read anything")


def holds_its_rows(jvm: Any, rdd: Any) -> bool:
    """True for the RDD of a Python list, a pandas frame or a checkpoint, with no user's function on top."""
    while not rdd.isCheckpointed() and (kind := class_name(rdd)) != "ParallelCollectionRDD":
        if not (kind == "MapPartitionsRDD" or (kind == "PythonRDD" and _only_pickles(jvm, rdd))):
            return False
        rdd = rdd.dependencies().apply(0).rdd()
    return True


def check_explained_plan(physical_plan: str) -> bool:
    """For Spark Connect, which shows a plan only as text. Returns whether the plan reads files."""
    lines = physical_plan.partition("== Physical Plan ==\n")[2].splitlines()
    matches = filter(None, map(_OPERATOR.fullmatch, filter(str.strip, lines)))
    operators = [(len(match["indent"]), match["text"]) for match in matches]
    if not operators:
        raise UncheckedError("its plan could not be inspected")
    reads_files, cached_at = False, None
    for (depth, text), (next_depth, _) in zip(operators, [*operators[1:], (0, "")], strict=True):
        if cached_at is not None and depth > cached_at:
            continue  # What lies beneath Spark's cache is not run again.
        cached_at = depth if text.startswith(CACHED_LEAVES) else None
        if _RUNS_PYTHON.match(text):
            raise UncheckedError("it calls a Python function, which may read anything")
        if _PLAIN_FILES.match(text):
            reads_files = True
        elif (next_depth <= depth or "Scan" in text.partition(" ")[0]) and not _CHECKED_LEAF.match(text):
            raise UncheckedError("it reads a source that Spark Connect cannot check")
    if reads_files and any("Subquery" in text.partition(" ")[0] for _, text in operators):
        raise UncheckedError("Spark Connect does not name the files of a subquery")
    return reads_files


def _containing(node: Any, pattern: Any) -> Iterator[Any]:
    """The nodes of a tree that have the pattern at or below them."""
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
    return b"RDD._reserialize" in command and b"pipeline_func" not in command
