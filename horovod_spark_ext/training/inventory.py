"""The runs in a store: listing and removing them. Nothing here loads a checkpoint."""

from __future__ import annotations

import contextlib
import datetime
import json
import logging
import posixpath
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from horovod_spark_ext.stores import Store, files, urls
from horovod_spark_ext.training import ownership
from horovod_spark_ext.training.checkpoints import FOLDER, Series
from horovod_spark_ext.training.run import FORMAT_VERSION, RECORD, check_version

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    run_id: str
    path: str
    framework: str
    state: str  # "running", "finished" or "interrupted".
    fits: int
    seed: int
    dataset: str | None
    checkpoints: int
    size_bytes: int
    last_used: datetime.datetime | None  # None on a file system that keeps no times.


def list_runs(store: Store) -> list[StoredRun]:
    """The latest first. Folders that are not runs of ours, or not understood, are left out."""
    runs = []
    for name in files.children(*store.locate(store.get_runs_path())):
        try:
            run = find_run(store, unquote(name)) if urls.file_name(unquote(name)) == name else None
        except ValueError as error:
            logger.warning("%s", error)
            continue
        runs += [run] if run else []
    return sorted(runs, key=lambda run: (-run.last_used.timestamp() if run.last_used else 0, run.run_id))


def find_run(store: Store, run_id: str) -> StoredRun | None:
    folder = store.get_run_path(run_id)
    damaged = ValueError(f"{urls.redact(urls.join(folder, RECORD))} is damaged.")
    try:
        record = json.loads(store.read(urls.join(folder, RECORD)))
        version = record.get("format_version")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, AttributeError):
        raise damaged from None
    check_version(f"Run {run_id!r}", version, FORMAT_VERSION)
    if not record.keys() >= {"framework", "finished", "fit_number", "seed"}:
        raise damaged
    fs, path = store.locate(folder)
    entries = fs.find(path, detail=True)
    # A long fit changes its checkpoints, and not its record.
    series = Series(store, urls.join(folder, FOLDER))
    checkpoints = series.newest_first()
    changed = [urls.join(folder, RECORD), *map(series.path, checkpoints[:1])]
    is_held = ownership.seems_held(store, run_id)
    return StoredRun(
        run_id=run_id,
        path=folder,
        framework=record["framework"],
        state="running" if is_held else "finished" if record["finished"] else "interrupted",
        fits=record["fit_number"],
        seed=record["seed"],
        dataset=(record.get("dataset") or {}).get("name"),
        checkpoints=len(checkpoints),
        size_bytes=sum(entry["size"] or 0 for entry in entries.values()),
        last_used=max(filter(None, (_modified(*store.locate(each)) for each in changed)), default=None),
    )


def latest_log(store: Store, run_id: str) -> list[str]:
    """The lines of rank 0 in the run's last launch that has ended."""
    folder = store.get_run_path(run_id)
    launches = [name for name in files.children(*store.locate(folder)) if name.startswith("workers_")]
    for launch in sorted(launches, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            return store.read(urls.join(folder, launch, "rank-0.log")).decode(errors="replace").splitlines()
    return []


def delete_run(store: Store, run_id: str) -> bool:
    """False if a fit holds the run."""
    folder = store.get_run_path(run_id)
    fs, path = store.locate(folder)
    try:
        with ownership.hold(store, run_id):
            # The record goes last, so that a run that is half deleted is still listed.
            for name in sorted(files.children(fs, path), key=RECORD.__eq__):
                if not name.startswith(ownership.PREFIX):
                    files.delete(fs, posixpath.join(path, name))
    except ownership.InUseError:
        return False
    with contextlib.suppress(OSError, ValueError):  # Object stores have no folder, and a fit may have come.
        fs.rmdir(path)
    return True


def _modified(fs: Any, path: str) -> datetime.datetime | None:
    try:
        time: datetime.datetime = fs.modified(path)
    except (NotImplementedError, FileNotFoundError):
        return None
    return time.astimezone(datetime.timezone.utc)
