"""Carries the summaries of Spark's tasks to the driver, and keeps their total with a staged dataset.

A small summary travels in its task's result. A large one goes through the store, so that the driver holds
one at a time however many tasks there were.
"""

from __future__ import annotations

import base64
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from data_loaders.preprocessing.statistics import Summary, Wanted, merged
from data_loaders.storage import urls
from horovod_spark_ext.staging import catalog
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

# This is part of a kept summary's name. Whatever changes a summary's meaning or layout needs a new one.
VERSION = 1

_FOLDER = "_statistics"
_TASK_FILE = re.compile(r"task-[0-9a-f]{32}\.arrow")
_INLINE_BYTES = 64 << 10


def post(store: Store, folder: str, summary: Summary) -> str:
    """In a task, return the text from which `collect` gets the summary."""
    if len(data := summary.to_bytes()) <= _INLINE_BYTES:
        return base64.b64encode(data).decode()
    name = f"task-{uuid.uuid4().hex}.arrow"
    access.write_bytes(store, urls.join(folder, _FOLDER, name), data)
    return name


def collect(store: Store, folder: str, wanted: Wanted, posted: Iterable[str]) -> Summary:
    """Merge the tasks' summaries, and delete their files and those of failed attempts."""

    def read(text: str) -> Summary:
        is_file = _TASK_FILE.fullmatch(text)
        data = store.read(urls.join(folder, _FOLDER, text)) if is_file else base64.b64decode(text)
        return Summary.from_bytes(wanted, data)

    try:
        return merged(wanted, map(read, posted))
    finally:
        access.delete_own(store, urls.join(folder, _FOLDER), _TASK_FILE.fullmatch)


def keep(store: Store, folder: str, summary: Summary, *, has_val: bool) -> None:
    """Store the finished summary of all of a staged dataset's rows."""
    access.write_bytes(store, _path(folder, summary.wanted, has_val), summary.to_bytes())


def kept(store: Store, folder: str, wanted: Wanted, *, has_val: bool) -> Summary | None:
    """Return what `keep` stored, unless it is absent or damaged."""
    if data := access.read(store, _path(folder, wanted, has_val)):
        with suppress(pa.ArrowException, OSError, ValueError, KeyError):
            return Summary.from_bytes(wanted, data)
    return None


def _path(folder: str, wanted: Wanted, has_val: bool) -> str:
    key = catalog.digest([VERSION, repr(wanted), has_val and bool(wanted.counted)])[: catalog.KEY_LENGTH]
    return urls.join(folder, _FOLDER, f"{key}.arrow")
