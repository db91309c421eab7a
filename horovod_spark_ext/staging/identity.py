"""When two frames are known to give the same rows."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import threading
import uuid
import weakref
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrame

from horovod_spark_ext.compat import session_settings
from horovod_spark_ext.staging.jvm import UnsettledError, leaves_of
from horovod_spark_ext.staging.plan_text import describe_plan
from horovod_spark_ext.staging.repeatability import check_not_random, reads_clock
from horovod_spark_ext.staging.sources import CACHED, cache_entry, file_states, find_sources

logger = logging.getLogger(__name__)

# Any other SQL setting is taken to change what a query means.
_HARMLESS_SETTING = re.compile(
    r"spark\.sql\.(adaptive\.|artifact\.|autoBroadcast|broadcastTimeout|codegen\.|debug\.|execution\.|"
    r"pyspark\.|repl\.|shuffle\.|streaming\.|ui\.|warehouse\.dir)"
)
# Spark also hands its settings to Hadoop's readers.
_READ_SETTING = re.compile(
    r"spark\.sql\.|(spark\.hadoop\.)?(parquet|orc|avro|textinputformat|mapred(uce)?\.input|io\.compression)\."
)
# These have defaults that come from the machine.
_ALWAYS_READ = ("spark.sql.session.timeZone", "spark.sql.ansi.enabled")
_CLOCK = re.compile(r"\b(current_(date|time|timestamp)|now|localtimestamp|curdate)\(")

_PROCESS = uuid.uuid4().hex
_lock = threading.Lock()
# Weak, so that no frame is kept alive, and by object, so that a recycled id() means nothing.
_tokens: weakref.WeakKeyDictionary[DataFrame, str] = weakref.WeakKeyDictionary()
# A frame's plan changes only with the cache entries in it, and a thousand columns take a second to read.
_plan_digests: weakref.WeakKeyDictionary[DataFrame, tuple[list[str], str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class FrameIdentity:
    """Equal digests mean equal rows. With a `doubt`, only the same frame object can match the digest."""

    digest: str
    doubt: str | None
    file_states: dict[str, object] = field(repr=False)

    @property
    def source_urls(self) -> list[str]:
        return [unquote(uri) for uri in self.file_states]

    def is_current(self, df: DataFrame) -> bool:
        """Whether the source files are still as they were when the digest was taken."""
        return _states(df, list(self.file_states)) == self.file_states


def identify(df: DataFrame) -> FrameIdentity:
    """Reads the plan and lists the source files. Runs no Spark job."""
    facts: dict[str, object] = {"settings": _meaningful_settings(df.sparkSession)}
    files: set[str] = set()
    doubt: str | None = None
    try:
        if hasattr(df.sparkSession, "_jsparkSession"):
            _inspect_plan(df, facts, files)
        else:
            _inspect_connect_plan(df, facts)
    except UnsettledError as error:
        doubt = str(error)
    except Exception as error:
        # Plans are Spark's internals, and vendors change them. That may cost a cache hit, but not the fit.
        logger.debug("Could not inspect the frame's plan.", exc_info=True)
        doubt = f"its plan could not be inspected ({type(error).__name__})"
    if "sources" not in facts:
        files.update(_input_files(df))
    facts["files"] = states = _states(df, sorted(files))
    if doubt is None and None in states.values():
        doubt = "the driver cannot check its files"
    if doubt is not None:
        facts["frame"] = frame_token(df)
    return FrameIdentity(digest(facts), doubt, states)


def frame_token(df: DataFrame) -> str:
    """Stands for this frame object and no other, in any process, ever."""
    with _lock:
        return _tokens.setdefault(df, uuid.uuid4().hex)


def forget_frames() -> None:
    with _lock:
        _tokens.clear()


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _meaningful_settings(session: Any) -> dict[str, str]:
    settings = session_settings(session) | {name: session.conf.get(name) for name in _ALWAYS_READ}
    kept = (name for name in settings if _READ_SETTING.match(name) and not _HARMLESS_SETTING.match(name))
    return {"version": session.version} | {name: settings[name] for name in kept}


def _inspect_plan(df: Any, facts: dict[str, object], files: set[str]) -> None:
    """Adds what is known to `facts` and `files`, and raises if that does not settle the rows."""
    jvm = df.sparkSession._jvm
    plan = df._jdf.queryExecution().analyzed()
    # A frame remembers what was cached when it first ran. A new one, like staging's own, looks again.
    # Not select("*"), which could match a cache entry that the frame itself does not use.
    effective = df.alias("frame")._jdf.queryExecution().withCachedData()
    cached = [cache_entry(jvm, leaf) for leaf in leaves_of(effective) if leaf.nodeName() == CACHED]
    if cached:
        # Spark's cache may be older than the files, and it fixes the random draws that were made for it.
        facts["cached"] = [_PROCESS, *cached]
    if reads_clock(jvm, effective):
        facts["moment"] = uuid.uuid4().hex
        raise UnsettledError("it reads the clock or the session")
    sources = find_sources(jvm, plan)
    files.update(sources.files)
    if cached:
        # Whatever lies beneath a cache entry is not run again, so only the part above needs to be settled.
        plan, sources = effective, find_sources(jvm, effective)
    if sources.doubt:
        raise UnsettledError(sources.doubt)
    facts["sources"] = sources.leaves
    check_not_random(effective)
    known = _plan_digests.get(df)
    if known is None or known[0] != cached:
        known = _plan_digests[df] = cached, digest(describe_plan(jvm, plan, len(sources.leaves)))
    facts["plan"] = known[1]


def _inspect_connect_plan(df: Any, facts: dict[str, object]) -> None:
    # The server resolves names anew for each action, so one frame object can change its meaning.
    # 32 bits cannot name a dataset, but they do notice that. A frame remembers its answers, so ask a new one.
    fresh = df.select("*")
    facts["hash"] = fresh.semanticHash()
    if not df.is_cached and _CLOCK.search(fresh._explain_string(extended=True)):
        facts["moment"] = uuid.uuid4().hex
    raise UnsettledError("Spark Connect does not show its plan")


def _input_files(df: DataFrame) -> list[str]:
    """Spark's best effort, which also covers table formats such as Delta."""
    try:
        return df.select("*").inputFiles()
    except Exception:
        logger.debug("Could not list the frame's files.", exc_info=True)
        return []


def _states(df: DataFrame, uris: list[str]) -> dict[str, object]:
    try:
        return file_states(df.sparkSession, uris)
    except Exception:
        logger.debug("Could not check the frame's files.", exc_info=True)
        return dict.fromkeys(uris)
