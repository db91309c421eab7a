"""What a frame reads, from the leaves of its plan in the JVM, and what state that is in now."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from horovod_spark_ext.staging.jvm import class_name, leaves_of, load, serialized_digest
from horovod_spark_ext.stores import urls

# Leaves whose whole meaning is in the plan.
_SELF_CONTAINED = {"Range", "OneRowRelation", "CTERelationRef"}
# Options that name another file, which decides how the data is read.
_NAMES_A_FILE = re.compile(r"(schemaurl|xsdpath|descfile\w*)$")


@dataclass
class Sources:
    leaves: list[object] = field(default_factory=list)  # One for each relation, in the plan's order.
    files: set[str] = field(default_factory=set)  # As Spark spells them: percent-encoded URIs.
    doubt: str | None = None  # Why the leaves and files do not settle what is read.


def find_sources(jvm: Any, plan: Any) -> Sources:
    sources = Sources()
    for leaf in leaves_of(plan):
        kind = leaf.nodeName()
        if kind == "LocalRelation":
            sources.leaves.append(serialized_digest(jvm, leaf.data().toList()))
        elif kind == "LogicalRelation" and class_name(leaf.relation()) == "HadoopFsRelation":
            _add_file_relation(jvm, leaf.relation(), sources)
        elif kind not in _SELF_CONTAINED:
            name = class_name(leaf.relation()) if kind == "LogicalRelation" else kind
            sources.doubt = f"it reads a {name}"
    return sources


def file_states(session: Any, uris: Iterable[str]) -> dict[str, object]:
    """For each file, values that change whenever it is written; None where that cannot be told."""
    states: dict[str, object] = {}
    remote: dict[str, list[str]] = {}
    for uri in uris:
        states[uri] = _local_state(uri) if urls.is_local(uri) else None
        if not urls.is_local(uri):
            remote.setdefault(posixpath.dirname(uri), []).append(uri)
    if hasattr(session, "_jsparkSession"):
        for folder, wanted in remote.items():
            listed = _hadoop_states(session, folder)
            states.update({uri: listed.get(unquote(posixpath.basename(uri))) for uri in wanted})
    return states


def _local_state(uri: str) -> object:
    try:
        stat = os.stat(urls.localize(unquote(uri)))
    except OSError:
        return None
    # The change time gives away a rewrite that put the old time back, and the inode a swapped folder.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def _hadoop_states(session: Any, folder: str) -> dict[str, object]:
    """Asks Hadoop, which has the credentials that Spark reads with. One listing serves a whole folder."""
    jvm = session._jvm
    path = load(jvm, "org.apache.hadoop.fs.Path")(load(jvm, "java.net.URI")(folder))
    statuses = path.getFileSystem(session._jsparkSession.sessionState().newHadoopConf()).listStatus(path)
    states: dict[str, object] = {}
    has_etag = None
    for status in statuses:
        if has_etag is None:
            has_etag = "getEtag" in dir(status)
        etag = status.getEtag() if has_etag else None
        states[status.getPath().getName()] = (status.getLen(), status.getModificationTime(), etag)
    return states


def _add_file_relation(jvm: Any, relation: Any, sources: Sources) -> None:
    index = relation.location()
    if class_name(index) == "CatalogFileIndex":
        index = index.filterPartitions(jvm.PythonUtils.toSeq([]))
    # One call, where reading the array would make one for each file. A URI has no line break.
    listed = load(jvm, "scala.Predef").genericWrapArray(index.inputFiles()).mkString("\n").split()
    sources.files.update(listed)
    file_format = relation.fileFormat().getClass().getName()
    options = sorted(relation.options().mkString("\0").split("\0"))
    if class_name(index) != "InMemoryFileIndex" or not file_format.startswith("org.apache.spark."):
        sources.doubt = f"it reads files through {class_name(index)} and {file_format}"
    elif any(_NAMES_A_FILE.search(option.partition(" -> ")[0].lower()) for option in options):
        sources.doubt = "a read option names another file"
    else:
        # The sizes are those that Spark listed and will read, which may be older than the files.
        layout = sorted(index.partitionSpec().partitions().mkString("\0").split("\0"))
        schema = relation.schema().json()
        sources.leaves.append([file_format, options, schema, layout, sorted(listed), index.sizeInBytes()])
