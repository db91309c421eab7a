"""What a frame reads, from the leaves of its plan in the JVM, and what state that is in now."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from horovod_spark_ext.staging.jvm import array_texts, class_name, leaves_of, load, serialized_digest
from horovod_spark_ext.staging.outside_inputs import holds_its_rows
from horovod_spark_ext.stores import urls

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
        elif kind == "LogicalRDD" and holds_its_rows(jvm, leaf.rdd()):
            sources.doubt = "its rows come from a Python list or a checkpoint"
        elif kind not in _SELF_CONTAINED:
            name = class_name(leaf.relation()) if kind == "LogicalRelation" else kind
            sources.unchecked = f"it reads a {name}, whose changes cannot be seen"
    return sources


def cache_entry(jvm: Any, leaf: Any) -> str:
    """Names one filling of Spark's cache. Caching again, or a refresh, plans anew and takes the next id."""
    builder = leaf.cacheBuilder()
    return f"{builder.cachedPlan().id()} {jvm.System.identityHashCode(builder)}"


def file_states(session: Any, uris: Iterable[str]) -> dict[str, object]:
    """For each file, values that change whenever it is written; None where that cannot be told."""
    states: dict[str, object] = {}
    remote = []
    for uri in uris:
        if _is_local(uri):
            states[uri] = _local_state(uri)
        else:
            remote.append(uri)
    listed = _hadoop_states(session, remote) if remote and hasattr(session, "_jsparkSession") else {}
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
    """Asks Hadoop, which has the credentials that Spark reads with. One listing serves a whole folder."""
    jvm, configuration = session._jvm, session._jsparkSession.sessionState().newHadoopConf()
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
