"""When two frames are known to come from different queries.

This is the opposite of `identity`, which must never call different frames equal. Here a program that is run
again must never be called different, though its files have grown and its ids and drawn seeds differ.
"""

from __future__ import annotations

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame

from horovod_spark_ext.staging.identity import FrameIdentity, digest
from horovod_spark_ext.stores import urls

logger = logging.getLogger(__name__)

_MOST_SOURCES = 100
_TREE_MARGIN = " :+-"
# These operators change no row.
_NEUTRAL = re.compile(r"Repartition|RebalancePartitions|ResolvedHint|SubqueryAlias|View ")
# Counters, uids, addresses, drawn seeds, and partition counts that follow the machine. A day such as
# 20240601 is no seed.
_VOLATILE = re.compile(
    r"#\d+L?|(?<=CTERelationDef )\d+|(?<=CTERelationRef )\d+|(?<=_)\d+\b|@[0-9a-f]+|\$\$Lambda[$/\w]*"
    r"|[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{12,}"
    r"|(?<![.\d])-?(?!(?:19|20)\d\d[01]\d[0-3]\d\b)\d{8,}|(?:splits|numPartitions|plan_id)=[\w(]+"
)
_ANALYSED = re.compile(r"== Analyzed Logical Plan ==\n(.*?)\n== Optimized", re.DOTALL)
_PARTITIONS = re.compile(r"(/[^/]*=[^/]*)+$")


def describe_query(
    df: DataFrame, identity: Callable[[], FrameIdentity], cache_key: str | None
) -> dict[str, Any]:
    """Plain data for `query_difference`. What cannot be told is left out."""
    if cache_key is not None:
        return {"cache_key": digest(cache_key)}
    facts = identity()
    query: dict[str, Any] = {"sources": _sources(facts.source_urls)}
    try:
        is_classic = hasattr(df.sparkSession, "_jsparkSession")
        if is_classic:
            text = df._jdf.queryExecution().analyzed().toString()
        else:
            text = _ANALYSED.findall(df._explain_string(extended=True))[0]  # type: ignore[operator]
        query |= {"spark": [df.sparkSession.version, is_classic], "plan": digest(_normalised(text))}
        # The rows of a frame from pandas are in its plan, and the identity of a cached one is its process's.
        if "LocalRelation" in text and facts.doubt is None and not facts.source_urls:
            cached = df.alias("frame")._jdf.queryExecution().withCachedData().toString()
            query |= {} if "InMemoryRelation" in cached else {"rows": facts.digest}
    except Exception:
        # Plans are Spark's internals, and vendors change them.
        logger.debug("Could not describe the frame's query.", exc_info=True)
    return query


def query_difference(earlier: Mapping[str, Any], query: Mapping[str, Any]) -> str | None:
    """How `query` is known to differ from `earlier`, if it is."""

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
    """The tables that the files belong to. A lone file with a name of the user's is a table of its own."""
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
