"""Carries the summaries of Spark's tasks to the driver, and keeps their total with a staged dataset.

A small summary travels in its task's result. A large one goes through the store, so that the driver holds
only a few however many tasks there were.
"""

from __future__ import annotations

import base64
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from data_loaders import ColumnOptions
from data_loaders.decode.columns import setting
from data_loaders.preprocessing.statistics import Summary, Wanted, merged
from data_loaders.storage import urls
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.plan import StagingPlan
from horovod_spark_ext.staging.request import DataRequest
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

# This is part of a kept summary's name. Whatever changes a summary's meaning or layout needs a new one.
VERSION = 1

_FOLDER = "_statistics"
_TASK_FILE = re.compile(r"task-[0-9a-f]{32}\.arrow")
_INLINE_BYTES = 64 << 10


def columns_for_tasks(plan: StagingPlan) -> dict[str, str]:
    """Return the stored name of each column to summarise, or nothing if only a reader has their values."""
    names = {name: plan.stored_names[name] for name in plan.request.statistics.columns("train")}
    specs = (spec for spec in plan.specs if spec.name in names.values())
    return {} if any(spec.depth or spec.is_hashed for spec in specs) else names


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


def reading_of(wanted: Wanted, options: ColumnOptions, *, has_val: bool) -> list[object]:
    """Describe what a summary depends on besides the files, since a reader may fill, pad or hash them."""
    names = wanted.columns("train")
    changes = [
        [
            options.null_policy(name),
            setting(options.pad_to, name),
            options.forms.get(name),
            options.hash_cols.get(name),
        ]
        for name in names
    ]
    return [VERSION, repr(wanted), repr(changes), has_val and bool(wanted.counted)]


def keep_total(store: Store, folder: str, request: DataRequest, posted: Iterable[str]) -> None:
    """Merge and keep the summaries of staging's tasks."""
    summary = collect(store, folder, request.statistics, posted)
    summary.finish()
    keep(
        store, folder, summary, reading_of(summary.wanted, request.options, has_val=bool(request.validation))
    )


def keep(store: Store, folder: str, summary: Summary, reading: list[object]) -> None:
    """Store the finished summary of all of a staged dataset's rows."""
    access.write_bytes(store, _path(folder, reading), summary.to_bytes())


def kept(store: Store, folder: str, wanted: Wanted, reading: list[object]) -> Summary | None:
    """Return what `keep` stored, unless it is absent or damaged."""
    if data := access.read(store, _path(folder, reading)):
        with suppress(pa.ArrowException, OSError, ValueError, KeyError):
            return Summary.from_bytes(wanted, data)
    return None


def _path(folder: str, reading: list[object]) -> str:
    return urls.join(folder, _FOLDER, f"{catalog.digest(reading)[: catalog.KEY_LENGTH]}.arrow")
