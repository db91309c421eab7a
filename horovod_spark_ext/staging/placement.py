"""Refuses a store that lies in the folder of the data, where its files would be taken for data."""

from __future__ import annotations

import logging
import posixpath
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from horovod_spark_ext.staging.jvm import class_name, leaves_of
from horovod_spark_ext.stores import Store, urls

logger = logging.getLogger(__name__)


def check_outside_sources(store: Store, df: Any, copies: Iterable[str] = ()) -> None:
    """`copies` are the folders that get a copy of the staged rows."""
    try:
        folders = _source_folders(df)
    except Exception:
        # Plans are Spark's internals, and vendors change them.
        logger.debug("Could not find the folders that the frame reads.", exc_info=True)
        return
    check_outside(store, folders, copies)


def check_outside(store: Store, data_urls: Iterable[str], copies: Iterable[str] = ()) -> None:
    """A store below a hidden folder is accepted, since Spark and our readers pass over those."""
    places = [("store", store.prefix_path), *(("store's data path", url) for url in copies)]
    places += [("store's runs_path", store.get_runs_path())] if store.saving_runs() else []
    for folder in data_urls:
        for what, url in places:
            below = urls.relative(folder, url) if _kind(folder) == _kind(url) else None
            if below is not None and not any(map(urls.is_hidden, below.split("/"))):
                raise ValueError(
                    f"The {what}, {urls.redact(url)}, lies in the data's folder, {urls.redact(folder)}, so "
                    "its files would be read as data. Put it elsewhere, or in a folder whose name starts "
                    "with '_' or '.'."
                )


def _source_folders(df: Any) -> list[str]:
    if not hasattr(df.sparkSession, "_jsparkSession"):
        return sorted(set(filter(None, map(_partitioned_root, df.inputFiles()))))
    leaves = leaves_of(df._jdf.queryExecution().analyzed())
    relations = (leaf.relation() for leaf in leaves if leaf.nodeName() == "LogicalRelation")
    roots = (each.location().rootPaths() for each in relations if class_name(each) == "HadoopFsRelation")
    return [path for each in roots for path in str(each.mkString("\0")).split("\0") if path]


def _partitioned_root(uri: str) -> str | None:
    """Spark Connect names only files. Any other than a partition's may have been read by its own name."""
    folder = root = posixpath.dirname(unquote(uri))
    while "=" in posixpath.basename(root):
        root = posixpath.dirname(root)
    return None if root == folder else root


def _kind(url: str) -> str | None:
    scheme = "file" if urls.is_local(url) else urls.scheme_of(url)
    return {"s3a": "s3", "s3n": "s3", "gcs": "gs", "abfss": "abfs"}.get(scheme or "", scheme)
