"""The datasets staged in a store: finding, leasing, listing and removing them.

Each has a folder of its own, `<key>-<random>`, so writers never contend. Two rules keep a dataset in use
safe from other drivers: a user writes its lease and then reads the manifest, while a remover deletes the
manifest and then reads the leases. Whichever comes second sees the other.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import logging
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from data_loaders.storage import files, urls
from horovod_spark_ext.staging.manifest import FILE_NAME, Manifest, NewerFormatError, read_manifest
from horovod_spark_ext.stores import access, leases
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

KEY_LENGTH = 32
_NAME = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}-[0-9a-f]{{8}}")
_LAST_USED = "_last_used"
_KEPT_BY = "_kept_by."
PART_NAME = re.compile(r"part-\d{5,}-\d{3,}-[0-9a-f]{12}\.parquet")
_KEEPER_NAME = re.compile(rf"{re.escape(_KEPT_BY)}[0-9a-f]{{16}}")
# Every file that staging writes in a dataset's folder. Any other is the user's, and is never deleted.
_OWN_FILE = re.compile(
    rf"(train|val)/{PART_NAME.pattern}|{re.escape(FILE_NAME)}|{_LAST_USED}|{_KEEPER_NAME.pattern}|_staging|"
    r"_progress/\d+-\d+|_scratch/\d+-\d+\.arrow"
)


@dataclass(frozen=True)
class CachedDataset:
    """A staged dataset. `path` holds a `train` folder and, if there was a split, a `val` folder."""

    name: str
    path: str
    columns: tuple[str, ...]
    train_rows: int
    val_rows: int
    size_bytes: int
    created: datetime.datetime
    last_used: datetime.datetime
    in_use: bool


def list_cached_datasets(store: Store) -> list[CachedDataset]:
    """The store's finished datasets, from any driver, the most recently used first."""
    return _survey(store)[0]


def delete_cached_datasets(store: Store, names: Iterable[str] | None = None) -> list[str]:
    """Deletes the named datasets, or all of them, and returns the names of those deleted.

    One that is in use, by any driver, is left alone. A killed driver's hold ends within two minutes.
    Files that you put in a dataset's folder stay there.
    """
    present = _names(store)
    wanted = present if names is None else [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in wanted if name not in present]:
        raise ValueError(
            f"{store!r} has no dataset named {unknown[0]!r}. list_cached_datasets gives the names."
        )
    return [name for name in wanted if _has_files(store, name) and _remove(store, name)]


def root(store: Store) -> str:
    return urls.join(store.prefix_path, "staged_datasets")


def folder_of(store: Store, name: str) -> str:
    return urls.join(root(store), name)


def new_name(key: str) -> str:
    return f"{key}-{uuid.uuid4().hex[:8]}"


def names_for(store: Store, key: str) -> list[str]:
    return [name for name in _names(store) if name.startswith(key)]


def name_in(store: Store, url: str) -> str | None:
    """The dataset of this store that `url` lies in, if any."""
    match = _NAME.search(url)
    return match[0] if match and urls.contains(folder_of(store, match[0]), url) else None


def lease(store: Store, name: str) -> contextlib.AbstractContextManager[None]:
    return leases.lease(store, _lease_folder(store), name)


@contextlib.contextmanager
def use(store: Store, name: str) -> Iterator[Manifest | None]:
    """Leases a dataset and gives its manifest, or None if it is not there whole."""
    folder = folder_of(store, name)
    with lease(store, name):
        manifest = read_manifest(store, folder)
        if manifest is None or not manifest.is_intact(store, folder):
            yield None
            return
        store.write_text(urls.join(folder, _LAST_USED), repr(time.time()))
        yield manifest


def discard(store: Store, name: str) -> None:
    """Removes a dataset that cannot be reused, unless someone else is writing, using or keeping it."""
    with contextlib.suppress(OSError):
        if not keepers(store, name):
            _remove(store, name)


def delete_files(store: Store, name: str) -> None:
    """Removes the files that we wrote in a dataset's folder, whoever holds it."""
    access.delete_own(store, folder_of(store, name), _OWN_FILE.fullmatch)


def keep(store: Store, name: str, run_id: str) -> None:
    """Exempts a dataset from the store's limits, until `let_go` or until the run is deleted."""
    store.write_text(_keeper_path(store, name, run_id), run_id)


def keepers(store: Store, name: str) -> list[str]:
    """The unfinished runs that keep the dataset."""
    folder = folder_of(store, name)
    marks = filter(_KEEPER_NAME.fullmatch, access.children(store, folder))
    run_ids = (store.read(urls.join(folder, mark)).decode() for mark in marks)
    return [run_id for run_id in run_ids if run_id and store.exists(store.get_run_path(run_id))]


def let_go(store: Store, run_id: str) -> None:
    for name in _names(store):
        access.delete(store, _keeper_path(store, name, run_id))


def trim(store: Store, spare: Iterable[str] = ()) -> None:
    """Removes what killed drivers left, then the least recently used, down to the store's limits."""
    spared = set(spare)
    try:
        datasets, unfinished = _survey(store)
        for name in unfinished:
            _remove(store, name, only_unfinished=True)
        count, size = len(datasets), sum(dataset.size_bytes for dataset in datasets)
        for dataset in reversed(datasets):
            too_large = store.max_cached_bytes is not None and size > store.max_cached_bytes
            if count <= store.max_cached_datasets and not too_large:
                break
            is_needed = dataset.in_use or dataset.name in spared or keepers(store, dataset.name)
            if not is_needed and _remove(store, dataset.name):
                count, size = count - 1, size - dataset.size_bytes
    except Exception as error:
        # A fit must not fail over housekeeping, such as another user's files that we may not delete.
        logger.warning("Could not remove old datasets from %r: %s", store, error)


def _survey(store: Store) -> tuple[list[CachedDataset], list[str]]:
    """Finished datasets, and the names of unfinished ones that nobody holds."""
    names = _names(store)
    held = leases.held_names(store, _lease_folder(store))
    datasets, unfinished = [], []
    for name in names:
        try:
            manifest = read_manifest(store, folder_of(store, name))
        except NewerFormatError as error:
            logger.warning("%s", error)
            continue
        if manifest is not None:
            datasets.append(_describe(store, name, manifest, name in held))
        elif name not in held:
            unfinished.append(name)
    return sorted(datasets, key=lambda dataset: dataset.last_used, reverse=True), unfinished


def _describe(store: Store, name: str, manifest: Manifest, in_use: bool) -> CachedDataset:
    folder = folder_of(store, name)
    try:
        last_used = float(store.read(urls.join(folder, _LAST_USED)))
    except (FileNotFoundError, ValueError):
        last_used = manifest.created
    return CachedDataset(
        name=name,
        path=folder,
        columns=tuple(manifest.columns),
        train_rows=manifest.rows("train"),
        val_rows=manifest.rows("val"),
        size_bytes=manifest.size,
        created=datetime.datetime.fromtimestamp(manifest.created, datetime.timezone.utc),
        last_used=datetime.datetime.fromtimestamp(last_used, datetime.timezone.utc),
        in_use=in_use,
    )


def _remove(store: Store, name: str, only_unfinished: bool = False) -> bool:
    folder = folder_of(store, name)
    if name in leases.held_names(store, _lease_folder(store)):
        return False
    path = urls.join(folder, FILE_NAME)
    try:
        content = store.read(path)
    except FileNotFoundError:
        content = None
    if content is not None:
        if only_unfinished and read_manifest(store, folder) is not None:
            return False
        access.delete(store, path)
    if name in leases.held_names(store, _lease_folder(store)):
        if content is not None:
            access.write_bytes(store, path, content)
        return False
    delete_files(store, name)
    return True


def _has_files(store: Store, name: str) -> bool:
    """False for the folder of a deleted dataset, which the user's files have kept in place."""
    return any(map(_OWN_FILE.fullmatch, files.tree(*access.locate(store, folder_of(store, name)))))


def _keeper_path(store: Store, name: str, run_id: str) -> str:
    return urls.join(folder_of(store, name), _KEPT_BY + hashlib.sha256(run_id.encode()).hexdigest()[:16])


def _names(store: Store) -> list[str]:
    return sorted(filter(_NAME.fullmatch, access.children(store, root(store))))


def _lease_folder(store: Store) -> str:
    return urls.join(root(store), "_leases")
