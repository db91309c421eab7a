"""What a frame reads, from the leaves of its plan, and what state that is in now.

Some things cannot be checked: a database, a table format, the user's own code. A frame that depends on one
may give other rows each time that it runs, so not even the same frame object hits the cache.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from data_loaders.storage import urls
from horovod_spark_ext import internals
from horovod_spark_ext.staging.fingerprint.plans import (
    UncheckedError,
    array_texts,
    class_name,
    leaves_of,
    load,
    scala_items,
    serialized_digest,
    with_subqueries,
)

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

CACHED = "InMemoryRelation"
# Leaves whose whole meaning is in the plan.
_SELF_CONTAINED = {"Range", "OneRowRelation", "CTERelationRef"}
_PLAIN_INDEXES = {"InMemoryFileIndex", "MetadataLogFileIndex"}
# Delta Lake's classes are in one of Spark's packages too.
_SPARKS_FORMAT = re.compile(r"org\.apache\.spark\.(?!sql\.delta\.)")
# Options that name another file, which decides how the data is read.
_NAMES_A_FILE = re.compile(r"(schemaurl|xsdpath|descfile\w*)$")
_STATUS = re.compile(
    r"path=(?P<path>.*); isDirectory=false; (?P<state>length=.*modification_time=\d+); "
    r"access_time=\d+(?P<tags>.*)"
)
_LISTING_THREADS = 16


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
        elif kind == "LogicalRelation" and class_name(leaf.relation()) == "HadoopFsRelation":
            _add_file_relation(jvm, leaf.relation(), sources)
        elif kind == "LogicalRDD" and _holds_its_rows(jvm, leaf.rdd()):
            sources.doubt = "its rows come from a Python list or a checkpoint"
        elif kind not in _SELF_CONTAINED:
            name = class_name(leaf.relation()) if kind == "LogicalRelation" else kind
            sources.unchecked = f"it reads a {name}, whose changes cannot be seen"
    return sources


def cache_entry(jvm: Any, leaf: Any) -> str:
    """Name one filling of Spark's cache. Caching again, or a refresh, plans anew and takes the next id."""
    builder = leaf.cacheBuilder()
    return f"{builder.cachedPlan().id()} {jvm.System.identityHashCode(builder)}"


def file_states(session: Any, uris: Iterable[str]) -> dict[str, object]:
    """Return, for each file, values that change whenever it is written; None where that cannot be told."""
    states: dict[str, object] = {}
    remote = []
    for uri in uris:
        if _is_local(uri):
            states[uri] = _local_state(uri)
        else:
            remote.append(uri)
    listed = _hadoop_states(session, remote) if remote and not internals.is_connect(session) else {}
    return states | {uri: listed.get(uri) for uri in remote}


def _is_local(uri: str) -> bool:
    return uri.startswith(("file:", "/"))


def _local_state(uri: str) -> object:
    try:
        stat = os.stat(urls.localize(unquote(uri)))
    except OSError:
        return None
    # The change time gives away a rewrite that put the old time back, and the inode a swapped folder.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def _hadoop_states(session: Any, uris: list[str]) -> dict[str, object]:
    """Ask Hadoop, which has the credentials that Spark reads with. One listing serves a whole folder."""
    jvm, configuration = internals.jvm(session), internals.session_hadoop_configuration(session)
    to_path, to_uri = load(jvm, "org.apache.hadoop.fs.Path"), load(jvm, "java.net.URI")

    def list_folder(folder: str) -> dict[str, str]:
        path = to_path(to_uri(folder))
        # A status prints its size, its time and any ETag. Reading changes its access time.
        statuses = array_texts(jvm, path.getFileSystem(configuration).listStatus(path))
        found = filter(None, map(_STATUS.search, statuses))
        return {posixpath.basename(match["path"]): match["state"] + match["tags"] for match in found}

    folders = sorted(set(map(posixpath.dirname, uris)))
    with ThreadPoolExecutor(_LISTING_THREADS) as pool:
        listings = dict(zip(folders, pool.map(list_folder, folders), strict=True))
    return {uri: listings[posixpath.dirname(uri)].get(unquote(posixpath.basename(uri))) for uri in uris}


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
