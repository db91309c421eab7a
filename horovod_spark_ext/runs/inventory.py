"""The runs in a store: listing and removing them. Nothing here loads a checkpoint."""

from __future__ import annotations

import contextlib
import datetime
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote

from data_loaders.storage import files, urls
from horovod_spark_ext.runs import lock
from horovod_spark_ext.runs.checkpoints import FOLDER, CheckpointFolder
from horovod_spark_ext.runs.record import FORMAT_VERSION, RECORD, check_version
from horovod_spark_ext.stores import access, written
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

_BOOKKEEPING = re.compile(rf"{re.escape(RECORD)}|{written.MARK_PATTERN}|{lock.LEASE_NAME.pattern}")
# These have names that nobody else would choose, and so need no marks.
_UNMARKED = re.compile(
    rf"{FOLDER}/\d+-\d+-[0-9a-f]{{64}}|"
    rf"workers_\d+_[0-9a-f]{{8}}/({written.LAUNCH_FILE.pattern})"
)
# What a run that began before there were marks is sure to have written, if the files are there.
_DEFAULT_NAMES = re.compile(
    r"checkpoint(\.tf)?(\.ckpt|\.keras)?|best\.(keras|weights\.h5)|"
    r"checkpoints/(epoch=\d+-step=\d+|last)(-v\d+)?\.ckpt|"
    r"logs/(epochs|epoch_\d+|train|validation)/(events\.out\.tfevents\.[^/]+|hparams\.yaml|metrics\.csv)"
)


@dataclass(frozen=True)
class StoredRun:
    """What the command line shows of a run."""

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
    """The store's runs, the latest first. Folders that are not our runs, or are damaged, are left out."""
    runs = []
    for name in access.children(store, store.get_runs_path()):
        try:
            run = find_run(store, unquote(name)) if urls.file_name(unquote(name)) == name else None
        except ValueError as error:
            logger.warning("%s", error)
            continue
        runs += [run] if run else []
    return sorted(runs, key=lambda run: (-run.last_used.timestamp() if run.last_used else 0, run.run_id))


def find_run(store: Store, run_id: str) -> StoredRun | None:
    """The run, or None. Raises ``ValueError`` if its record is damaged or is from a later release."""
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
    is_own = _is_own_file(store, folder)
    # A long fit changes its checkpoints, and not its record.
    numbered = CheckpointFolder(store, urls.join(folder, FOLDER))
    checkpoints = numbered.newest_first()
    changed = [urls.join(folder, RECORD), *map(numbered.path, checkpoints[:1])]
    is_held = lock.seems_held(store, run_id)
    return StoredRun(
        run_id=run_id,
        path=folder,
        framework=record["framework"],
        state="running" if is_held else "finished" if record["finished"] else "interrupted",
        fits=record["fit_number"],
        seed=record["seed"],
        dataset=(record.get("dataset") or {}).get("name"),
        checkpoints=len(checkpoints),
        size_bytes=sum(size for name, size in _sizes(store, folder).items() if is_own(name)),
        last_used=max(filter(None, (_modified(store, each) for each in changed)), default=None),
    )


def latest_log(store: Store, run_id: str) -> list[str]:
    """The lines of rank 0 in the run's last launch that has ended."""
    folder = store.get_run_path(run_id)
    launches = [name for name in access.children(store, folder) if name.startswith("workers_")]
    for launch in sorted(launches, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            return store.read(urls.join(folder, launch, "rank-0.log")).decode(errors="replace").splitlines()
    return []


def delete_run(store: Store, run_id: str) -> bool:
    """Delete the files that fits wrote. Returns False, and deletes nothing, if a fit holds the run's lock."""
    folder = store.get_run_path(run_id)
    fs, path = access.locate(store, folder)
    try:
        with lock.hold(store, run_id):
            # The record and the marks go last, so that a run that is half deleted can be deleted again.
            is_own = _is_own_file(store, folder)
            files.delete_own(fs, path, lambda name: is_own(name) and not _BOOKKEEPING.fullmatch(name))
            access.delete(store, urls.join(folder, RECORD))
            files.delete_own(fs, path, re.compile(written.MARK_PATTERN).fullmatch)
    except lock.InUseError:
        return False
    files.remove_if_empty(fs, path)
    return True


def other_files(store: Store, run_id: str) -> list[str]:
    """The files in the run's folder that no fit is known to have written."""
    folder = store.get_run_path(run_id)
    is_own = _is_own_file(store, folder)
    return sorted(name for name in _sizes(store, folder) if not is_own(name))


def _sizes(store: Store, folder: str) -> dict[str, int]:
    entries = files.tree(*access.locate(store, folder))
    return {name: entry["size"] or 0 for name, entry in entries.items() if entry["type"] != "directory"}


def _is_own_file(store: Store, folder: str) -> Callable[[str], bool]:
    """A function that tells by a file's path within the run whether we wrote it."""
    is_marked = written.marked(store, folder)
    patterns = [_BOOKKEEPING, _UNMARKED] + ([] if written.is_complete(store, folder) else [_DEFAULT_NAMES])
    return lambda name: is_marked(name) or any(pattern.fullmatch(name) for pattern in patterns)


def _modified(store: Store, url: str) -> datetime.datetime | None:
    fs, path = access.locate(store, url)
    try:
        time: datetime.datetime = fs.modified(path)
    except (NotImplementedError, FileNotFoundError):
        return None
    return time.astimezone(datetime.timezone.utc)
