"""Decides whether two frames give the same rows, and whether they come from different queries.

The two answers err in opposite directions. `identify` serves the cache, and must never call different frames
equal. `query_difference` serves a resumed run, and must never call a program that is run again different,
though its files have grown and its ids and drawn seeds differ.
"""

from __future__ import annotations

import contextlib
import logging
import os
import posixpath
import re
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrame, functions

from data_loaders.storage import urls
from horovod_spark_ext import internals
from horovod_spark_ext.staging.cache import query_plans
from horovod_spark_ext.staging.cache.catalog import digest
from horovod_spark_ext.staging.cache.query_plans import CACHED, CACHED_LEAVES, UncheckedError, UnsettledError
from horovod_spark_ext.staging.plan import by_position

logger = logging.getLogger(__name__)

# Any other SQL setting is taken to change what a query means.
_HARMLESS_SETTING = re.compile(
    r"spark\.sql\.(adaptive\.|artifact\.|autoBroadcast|broadcastTimeout|codegen\.|debug\.|execution\.|"
    r"pyspark\.|repl\.|shuffle\.|streaming\.|ui\.|warehouse\.dir)"
)
# Spark also hands its settings to Hadoop's readers.
_HADOOP_SETTING = (
    r"(parquet|orc|avro|textinputformat|mapred(uce)?\.input|io\.compression|hive\.(exec\.)?(orc|parquet))\."
)
_READ_SETTING = re.compile(rf"spark\.sql\.|(spark\.hadoop\.)?{_HADOOP_SETTING}")
# These have defaults that come from the machine.
_ALWAYS_READ = ("spark.sql.session.timeZone", "spark.sql.ansi.enabled")
_CLOCK = re.compile(r"\b(current_(date|time|timestamp)|now|localtimestamp|curdate)\(")

_MOST_SOURCES = 100
_TREE_MARGIN = " :+-"
# These operators change no row.
_NEUTRAL = re.compile(r"Repartition|RebalancePartitions|ResolvedHint|SubqueryAlias|View ")
# These differ between runs: counters, uids, addresses, drawn seeds and partition counts. A day such as
# 20240601 is no seed.
_VOLATILE = re.compile(
    r"#\d+L?|(?<=CTERelationDef )\d+|(?<=CTERelationRef )\d+|(?<=_)\d+\b|@[0-9a-f]+|\$\$Lambda[$/\w]*"
    r"|[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{12,}"
    r"|(?<![.\d])-?(?!(?:19|20)\d\d[01]\d[0-3]\d\b)\d{8,}|(?:splits|numPartitions|plan_id)=[\w(]+"
)
_ANALYSED = re.compile(r"== Analyzed Logical Plan ==\n(.*?)\n== Optimized", re.DOTALL)
_PARTITIONS = re.compile(r"(/[^/]*=[^/]*)+$")
_STATUS = re.compile(
    r"path=(?P<path>.*); isDirectory=false; (?P<state>length=.*modification_time=\d+); "
    r"access_time=\d+(?P<tags>.*)"
)
_LISTING_THREADS = 16

_PROCESS = uuid.uuid4().hex
_lock = threading.Lock()
# Weak, so that no frame is kept alive, and by object, so that a recycled id() means nothing.
_tokens: weakref.WeakKeyDictionary[DataFrame, str] = weakref.WeakKeyDictionary()
# A frame's plan changes only with the cache entries in it, and a thousand columns take a second to read.
_plan_digests: weakref.WeakKeyDictionary[DataFrame, tuple[list[str], str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class FrameIdentity:
    """A frame's fingerprint. Equal digests mean equal rows.

    `doubt` says why only the same frame object can match the digest. If `is_checked` is false, nothing can,
    since the frame may give other rows each time that it runs.
    """

    digest: str
    doubt: str | None
    file_states: dict[str, object] = field(repr=False)
    is_checked: bool = True

    @property
    def advice(self) -> str | None:
        """What to tell the user who has just staged this frame, if a later fit may have to do so again."""
        if not self.is_checked:
            return f"Each fit stages them again, because {self.doubt}. Use df.cache() or a cache_key."
        return (
            self.doubt and f"Another DataFrame cannot reuse them without a cache_key, because {self.doubt}."
        )

    @property
    def source_urls(self) -> list[str]:
        return [unquote(uri) for uri in self.file_states]

    def is_current(self, df: DataFrame) -> bool:
        """Whether the source files are still as they were when the digest was taken."""
        return _file_states(df.sparkSession, list(self.file_states)) == self.file_states


def identify(df: DataFrame) -> FrameIdentity:
    """Read a frame's plan and list its files. No Spark job runs, except for a cached frame on Connect."""
    facts: dict[str, object] = {"settings": _meaningful_settings(df.sparkSession)}
    files: set[str] = set()
    # These are read whenever the frame runs, unlike the files beneath Spark's cache.
    live_files: set[str] = set()
    doubt: str | None = None
    is_checked = True
    try:
        if not internals.is_connect(df.sparkSession):
            _inspect_plan(df, facts, files, live_files)
        else:
            _inspect_connect_plan(df, facts, live_files)
    except UnsettledError as error:
        doubt, is_checked = str(error), not isinstance(error, UncheckedError)
    except Exception as error:
        # Plans are Spark's internals, and vendors change them. That may cost a cache hit, but not the fit.
        logger.debug("Could not inspect the frame's plan.", exc_info=True)
        doubt, is_checked = f"its plan could not be inspected ({type(error).__name__})", False
    if "sources" not in facts:
        with _best_effort("list the frame's files"):  # Spark's guess also covers table formats such as Delta.
            files.update(df.select("*").inputFiles())
    facts["files"] = states = _file_states(df.sparkSession, sorted(files | live_files))
    if is_checked and any(states[uri] is None for uri in live_files):
        doubt, is_checked = "the driver cannot check its files", False
    if doubt is not None:
        facts["frame"] = frame_token(df) if is_checked else uuid.uuid4().hex
    return FrameIdentity(digest(facts), doubt, states, is_checked)


@contextlib.contextmanager
def _best_effort(action: str) -> Iterator[None]:
    """Log and drop the block's error. Plans are Spark's internals, and vendors change them."""
    try:
        yield
    except Exception:
        logger.debug("Could not %s.", action, exc_info=True)


def source_folders(df: DataFrame) -> list[str]:
    """Return the folders that a frame reads, as far as Spark tells."""
    with _best_effort("find the folders that the frame reads"):
        if internals.is_connect(df.sparkSession):
            # It names only files. A partition's shows its table, but another may have been read by name.
            folders = {posixpath.dirname(unquote(uri)) for uri in df.inputFiles()}
            return sorted({_PARTITIONS.sub("", folder) for folder in folders if _PARTITIONS.search(folder)})
        leaves = query_plans.leaves_of(internals.analyzed_plan(df))
        roots = (leaf.relation().location().rootPaths() for leaf in leaves if query_plans.reads_files(leaf))
        return [path for each in roots for path in str(each.mkString("\0")).split("\0") if path]
    return []


def frame_token(df: DataFrame) -> str:
    """Return a random name for this frame object, which no other has in any process."""
    with _lock:
        return _tokens.setdefault(df, uuid.uuid4().hex)


def forget_frames() -> None:
    with _lock:
        _tokens.clear()


def _meaningful_settings(session: Any) -> dict[str, str]:
    settings = internals.session_settings(session) | {name: session.conf.get(name) for name in _ALWAYS_READ}
    kept = (name for name in settings if _READ_SETTING.match(name) and not _HARMLESS_SETTING.match(name))
    return {"version": session.version} | {name: settings[name] for name in kept} | _hadoop_settings(session)


def _hadoop_settings(session: Any) -> dict[str, str]:
    """Return the readers' settings in `hadoopConfiguration()`, which Spark's own do not show."""
    if internals.is_connect(session):
        return {}
    configuration = internals.context_hadoop_configuration(session)
    return {
        f"spark.hadoop.{name}": configuration.get(name)
        for name in configuration.getValByRegex(f"^{_HADOOP_SETTING}")
        # Hadoop adds its files of defaults as their classes are loaded, so they come and go.
        if not any(source.endswith("-default.xml") for source in configuration.getPropertySources(name) or ())
    }


def _inspect_plan(df: Any, facts: dict[str, object], files: set[str], live_files: set[str]) -> None:
    """Add what is known to `facts` and the sets of files, and raise if that does not settle the rows."""
    jvm = internals.jvm(df.sparkSession)
    plan = internals.analyzed_plan(df)
    effective = internals.plan_with_cached_data(df)
    cached = [
        query_plans.cache_entry(jvm, leaf)
        for leaf in query_plans.leaves_of(effective)
        if leaf.nodeName() == CACHED
    ]
    if cached:
        # Spark's cache may be older than the files, and it fixes the random draws that were made for it.
        facts["cached"] = [_PROCESS, *cached]
    if query_plans.reads_clock(jvm, effective):
        raise UncheckedError("it reads the clock or the session")
    sources = query_plans.find_sources(jvm, plan)
    files.update(sources.files)
    if cached:
        # Whatever lies beneath a cache entry is not run again, so only the part above needs to be settled.
        plan, sources = effective, query_plans.find_sources(jvm, effective)
    live_files.update(sources.files)
    if sources.unchecked:
        raise UncheckedError(sources.unchecked)
    known = _plan_digests.get(df)
    if known is None or known[0] != cached:
        known, text = None, query_plans.plan_json(plan)
        query_plans.check_no_user_code(jvm, plan, text)
    if sources.doubt:
        raise UnsettledError(sources.doubt)
    facts["sources"] = sources.leaves
    query_plans.check_not_random(effective)
    if known is None:
        described = query_plans.describe_plan(jvm, plan, text, len(sources.leaves))
        known = _plan_digests[df] = cached, digest(described)
    facts["plan"] = known[1]


def _inspect_connect_plan(df: Any, facts: dict[str, object], live_files: set[str]) -> None:
    # The server resolves names anew for each action, so one frame object can change its meaning.
    # 32 bits cannot name a dataset, but they do notice that. A frame remembers its answers, so ask a new one.
    fresh = df.select("*")
    facts["hash"] = fresh.semanticHash()
    if not df.is_cached and _CLOCK.search(internals.explain_text(fresh, extended=True)):
        raise UncheckedError("it reads the clock or the session")
    physical_plan = "" if df.is_cached else internals.explain_text(fresh)
    if not df.is_cached and query_plans.check_explained_plan(physical_plan):
        live_files.update(fresh.inputFiles())
    if df.is_cached or any(leaf in physical_plan for leaf in CACHED_LEAVES):
        facts["rows"] = _checksum(fresh)
    raise UnsettledError("Spark Connect does not show its plan")


def _checksum(df: DataFrame) -> str:
    """Hash the cached rows in one job, since Spark Connect does not show that its cache was refilled."""
    # Spark hashes no map, and staging takes none.
    kinds = [field.dataType.simpleString() for field in df.schema.fields]
    names = [f"c{position}" for position, kind in enumerate(kinds) if "map<" not in kind]
    # The hash passes over a null, so it would not see a value that moved to the next column.
    hashes = functions.xxhash64(*names, *map(functions.isnull, names)).cast("decimal(20, 0)")
    return str(by_position(df).agg(functions.sum(hashes)).collect()[0][0])


def _file_states(session: Any, uris: list[str]) -> dict[str, object]:
    """Return, for each file, values that change whenever it is written; None where that cannot be told."""
    states: dict[str, object] = dict.fromkeys(uris)
    remote = [uri for uri in uris if not _is_local(uri)]
    with _best_effort("check the frame's files"):
        listed = _hadoop_states(session, remote) if remote and not internals.is_connect(session) else {}
        states |= listed | {uri: _local_state(uri) for uri in filter(_is_local, uris)}
    return states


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
    to_path = query_plans.load(jvm, "org.apache.hadoop.fs.Path")
    to_uri = query_plans.load(jvm, "java.net.URI")

    def list_folder(folder: str) -> dict[str, str]:
        path = to_path(to_uri(folder))
        # A status prints its size, its time and any ETag. Reading changes its access time.
        statuses = query_plans.array_texts(jvm, path.getFileSystem(configuration).listStatus(path))
        found = filter(None, map(_STATUS.search, statuses))
        return {posixpath.basename(match["path"]): match["state"] + match["tags"] for match in found}

    folders = sorted(set(map(posixpath.dirname, uris)))
    with ThreadPoolExecutor(_LISTING_THREADS) as pool:
        listings = dict(zip(folders, pool.map(list_folder, folders), strict=True))
    return {uri: listings[posixpath.dirname(uri)].get(unquote(posixpath.basename(uri))) for uri in uris}


def describe_query(
    df: DataFrame, identity: Callable[[], FrameIdentity], cache_key: str | None
) -> dict[str, Any]:
    """Describe a frame as plain data for `query_difference`. What cannot be found out is left out."""
    if cache_key is not None:
        return {"cache_key": digest(cache_key)}
    facts = identity()
    query: dict[str, Any] = {"sources": _sources(facts.source_urls)}
    with _best_effort("describe the frame's query"):
        is_classic = not internals.is_connect(df.sparkSession)
        if is_classic:
            text = internals.analyzed_plan(df).toString()
        else:
            text = _ANALYSED.findall(internals.explain_text(df, extended=True))[0]
        query |= {"spark": [df.sparkSession.version, is_classic], "plan": digest(_normalised(text))}
        # The rows of a frame from pandas are in its plan, and the identity of a cached one is its process's.
        if "LocalRelation" in text and facts.doubt is None and not facts.source_urls:
            cached = internals.plan_with_cached_data(df).toString()
            query |= {} if "InMemoryRelation" in cached else {"rows": facts.digest}
    return query


def query_difference(earlier: Mapping[str, Any], query: Mapping[str, Any]) -> str | None:
    """Say how `query` is known to differ from `earlier`, or return None."""

    def differs(name: str) -> bool:
        return name in earlier and name in query and earlier[name] != query[name]

    if differs("cache_key"):
        return "has another cache_key"
    there, here = earlier.get("sources", []), query.get("sources", [])
    if (gone := _unmatched(there, here)) and (new := _unmatched(here, there)):
        return f"reads {new[0]} in place of {gone[0]}"
    if not differs("spark") and differs("plan"):
        return "comes from another query"
    return "holds other rows" if not differs("spark") and differs("rows") else None


def _normalised(plan: str) -> list[str]:
    lines = (line.lstrip(_TREE_MARGIN) for line in plan.splitlines())
    return [_VOLATILE.sub("", line) for line in lines if not _NEUTRAL.match(line)]


def _sources(file_urls: Sequence[str]) -> list[str]:
    """Return the tables that the files belong to. A lone file that the user named is a table itself."""
    counts = Counter(map(posixpath.dirname, file_urls))
    tables = set()
    for url in file_urls:
        folder, name = posixpath.split(url)
        is_lone = counts[folder] == 1 and not name.startswith("part-") and not _PARTITIONS.search(folder)
        tables.add(url if is_lone else _PARTITIONS.sub("", folder))
    return sorted(map(urls.redact, tables)) if len(tables) <= _MOST_SOURCES else []


def _unmatched(sources: Sequence[str], others: Sequence[str]) -> list[str]:
    def is_related(one: str, other: str) -> bool:
        return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")

    return [each for each in sources if not any(is_related(each, other) for other in others)]
