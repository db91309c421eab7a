"""The runs in a store: listing and removing them. Nothing here loads a checkpoint."""

from __future__ import annotations

import datetime
import logging
import re
from dataclasses import dataclass
from urllib.parse import unquote

from data_loaders.storage import files, urls
from data_loaders.storage.retries import retried
from horovod_spark_ext.runs import model_files
from horovod_spark_ext.runs.parts import PART
from horovod_spark_ext.runs.record import HISTORY, NUMBERED, newest_first, read_record
from horovod_spark_ext.stores import access, leases, written
from horovod_spark_ext.stores.store import Store
from horovod_spark_ext.stores.written import RECORD

logger = logging.getLogger(__name__)

_BOOKKEEPING = re.compile(rf"{re.escape(RECORD)}|{written.MARK_PATTERN}|{leases.LOCK_NAME.pattern}")
# These have names that nobody else would choose, and so need no marks.
_UNMARKED = re.compile(
    rf"{NUMBERED.pattern}|{PART.pattern}|{HISTORY.pattern}|"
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
            if urls.file_name(unquote(name)) == name and (run := find_run(store, unquote(name))):
                runs.append(run)
        except ValueError as error:
            logger.warning("%s", error)
    return sorted(runs, key=lambda run: (-run.last_used.timestamp() if run.last_used else 0, run.run_id))


def find_run(store: Store, run_id: str) -> StoredRun | None:
    """The run, or None. Raises ``ValueError`` if its record is damaged or is from a later release."""
    if (record := read_record(store, run_id)) is None:
        return None
    folder, (sizes, _) = store.get_run_path(run_id), files_of(store, run_id)
    checkpoints = newest_first(sizes)
    # A long fit changes its checkpoints, and not its record.
    changed = [urls.join(folder, name) for name in (RECORD, *(each.name for each in checkpoints[:1]))]
    is_held = leases.seems_locked(store, run_id)
    return StoredRun(
        run_id=run_id,
        path=folder,
        framework=record["framework"],
        state="running" if is_held else "finished" if record["finished"] else "interrupted",
        fits=record["fit_number"],
        seed=record["seed"],
        dataset=(record["dataset"] or {}).get("name"),
        checkpoints=len(checkpoints),
        size_bytes=sum(sizes.values()),
        last_used=max(filter(None, (_modified(store, each) for each in changed)), default=None),
    )


def latest_log(store: Store, run_id: str) -> list[str]:
    """The lines of rank 0 in the run's last launch that has ended."""
    folder = store.get_run_path(run_id)
    launches = [name for name in access.children(store, folder) if name.startswith("workers_")]
    for launch in sorted(launches, reverse=True):
        if (log := access.read(store, urls.join(folder, launch, "rank-0.log"))) is not None:
            return log.decode(errors="replace").splitlines()
    return []


def delete_run(store: Store, run_id: str) -> bool:
    """Delete the files that fits wrote. Returns False, and deletes nothing, if a fit or a model uses them."""
    folder = store.get_run_path(run_id)
    fs, path = access.locate(store, folder)
    try:
        with leases.run_lock(store, run_id):
            if model_files.is_in_use(store, run_id):
                return False
            # The record and the marks go last, so that a run that is half deleted can be deleted again.
            own, _ = files_of(store, run_id)
            files.delete_own(fs, path, lambda name: name in own and not _BOOKKEEPING.fullmatch(name))
            access.delete(store, urls.join(folder, RECORD))
            files.delete_own(fs, path, re.compile(written.MARK_PATTERN).fullmatch)
    except leases.InUseError:
        return False
    files.remove_if_empty(fs, path)
    return True


def files_of(store: Store, run_id: str) -> tuple[dict[str, int], list[str]]:
    """Return the size of each file that fits are known to have written in a run, and the other files."""
    entries = files.tree(*access.locate(store, store.get_run_path(run_id)))
    sizes = {name: entry["size"] or 0 for name, entry in entries.items() if entry["type"] != "directory"}
    # The names of a file with several links share its size.
    sizes = {name: size // (entries[name].get("nlink") or 1) for name, size in sizes.items()}
    patterns = [_BOOKKEEPING, _UNMARKED, model_files.MODEL_FILE]
    patterns += [] if written.marks_all(sizes) else [_DEFAULT_NAMES]
    own = {
        name: size
        for name, size in sizes.items()
        if written.mark_of(name) in sizes or any(pattern.fullmatch(name) for pattern in patterns)
    }
    return own, sorted(sizes.keys() - own)


def _modified(store: Store, url: str) -> datetime.datetime | None:
    fs, path = access.locate(store, url)
    try:
        time: datetime.datetime = retried(lambda: fs.modified(path), path)
    except (NotImplementedError, FileNotFoundError):
        return None
    return time.astimezone(datetime.timezone.utc)
