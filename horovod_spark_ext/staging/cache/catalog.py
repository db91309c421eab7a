"""The datasets staged in a store: writing, finding, leasing, listing and removing them.

A dataset is a folder of Parquet files and a manifest, which is written last.
Each has a folder of its own, `<key>-<random>`, so writers never contend. Two rules keep a dataset in use
safe from other drivers: a user writes its lease and then reads the manifest, while a remover deletes the
manifest and then reads the leases. Whichever comes second sees the other.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import logging
import re
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from data_loaders.parquet.footers import KnownFile
from data_loaders.storage import files, urls
from data_loaders.storage.files import Listing
from horovod_spark_ext import internals
from horovod_spark_ext.staging.request import ColumnStats
from horovod_spark_ext.stores import access, leases
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

# Of the manifest. Version 2 added fields to `ColumnStats`, and version 3 added `most_tasks`.
FORMAT_VERSION = 3
SPLITS = ("train", "val")
KEY_LENGTH = 32

_MANIFEST = "_manifest.json"
_NAME = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}-[0-9a-f]{{8}}")
_LEASES = "_leases"
_LAST_USED = "_last_used"
_EVALUATED = "_evaluated"
_KEPT_BY = "_kept_by."
PART_NAME = re.compile(r"part-\d{5,}-\d{3,}-[0-9a-f]{12}\.parquet")
_KEEPER_NAME = re.compile(rf"{re.escape(_KEPT_BY)}[0-9a-f]{{16}}")
# Every file that staging writes in a dataset's folder. Any other is the user's, and is never deleted.
_OWN_FILE = re.compile(
    rf"(train|val)/{PART_NAME.pattern}|{re.escape(_MANIFEST)}|{_LAST_USED}|{_KEEPER_NAME.pattern}|_staging|"
    rf"{_EVALUATED}|"
    r"_progress/\d+-\d+|_scratch/\d+-\d+\.arrow|_statistics/(task-)?[0-9a-f]{32}\.arrow"
)

_key_locks: weakref.WeakValueDictionary[tuple[str, str], threading.Lock] = weakref.WeakValueDictionary()
_key_locks_guard = threading.Lock()
# The datasets that a running tuner's trials have used, for as long as it is on that fold.
_of_folds: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


class NewerFormatError(ValueError):
    """A later release wrote this dataset."""


@dataclass(frozen=True)
class StagedFile(KnownFile):
    """A file in a split's folder. Its `row_group_bytes` are sizes in memory, whatever the compression."""

    split: str


@dataclass(frozen=True)
class Manifest:
    """A dataset's files and column statistics. It holds no path, option or row of the source."""

    created: float
    files: list[StagedFile]
    columns: dict[str, ColumnStats]
    dropped_rows: int = 0
    reusable: bool = True  # False if the sources changed while they were read.
    # The limit on the tasks that wrote it, which its files follow from. None if an earlier release did, whose
    # row groups followed Spark's batches.
    most_tasks: int | None = None

    def files_of(self, split: str) -> list[StagedFile]:
        return [file for file in self.files if file.split == split]

    def rows(self, split: str) -> int:
        return sum(sum(file.row_group_rows) for file in self.files_of(split))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def matches(self, split: str, listed: Listing) -> bool:
        """Return whether a folder's listing has exactly this split's files, at their sizes."""
        sizes = {name: entry["size"] for name, entry in listed.items() if not name.startswith(("_", "."))}
        return sizes == {file.name: file.size for file in self.files_of(split)}


@dataclass(frozen=True)
class Entry:
    """A finished dataset in a store's cache."""

    name: str
    folder: str
    manifest: Manifest
    is_only_evaluated: bool = False  # As `use` found it.

    @property
    def folders(self) -> dict[str, str]:
        """The folder of each split that has rows."""
        return {split: urls.join(self.folder, split) for split in SPLITS if self.manifest.files_of(split)}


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
    """List the finished datasets that any driver has staged in a store.

    Args:
        store: The store.

    Returns:
        The datasets, the most recently used first.
    """
    return _describe(store, _manifests(store))


def delete_cached_datasets(store: Store, names: Iterable[str] | None = None) -> list[str]:
    """Delete staged datasets. Files that you put in a dataset's folder stay there.

    A dataset that any driver is using is left alone. A killed driver's hold ends within two minutes.

    Args:
        store: The store.
        names: Names from `list_cached_datasets`, or None for every dataset.

    Returns:
        The names of the datasets that were deleted.

    Raises:
        ValueError: The store has no dataset of one of the names.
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


def digest(facts: object) -> str:
    """Hash plain data. The first `KEY_LENGTH` characters of a digest make a dataset's key."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def lock_for(store: Store, key: str) -> threading.Lock:
    """Return the lock on which parallel fits wait while the first of them writes this key's dataset."""
    with _key_locks_guard:
        return _key_locks.setdefault((store.prefix_path, key), threading.Lock())


def name_in(store: Store, url: str) -> str | None:
    """Return the name of this store's dataset that `url` lies in, if any."""
    match = _NAME.search(url)
    return match[0] if match and urls.contains(folder_of(store, match[0]), url) else None


def lease(store: Store, name: str) -> contextlib.AbstractContextManager[str]:
    if (fold := internals.model_iterator_of_trial()) is not None:
        with _key_locks_guard:
            _of_folds.setdefault(fold, set()).add(name)
    return leases.lease(store, urls.join(root(store), _LEASES), name)


def use(store: Store, name: str, held: contextlib.ExitStack) -> Entry | None:
    """Lease a dataset on `held` and return it, or return None if it is not there whole."""
    folder = folder_of(store, name)
    held.enter_context(lease(store, name))
    manifest = read_manifest(store, name)
    if manifest is None or not _lists_all(tree := files.tree(*access.locate(store, folder)), manifest):
        return None
    store.write_text(urls.join(folder, _LAST_USED), repr(time.time()))
    return Entry(name, folder, manifest, _EVALUATED in tree)


def find(
    store: Store, key: str, held: contextlib.ExitStack, like: dict[str, Any] | None = None
) -> Entry | None:
    """Return a whole, reusable dataset with this key, if there is one. Its lease goes on `held`.

    `like` is a run's record of its dataset. One that was cut into other files is then passed over.
    """
    for name in (name for name in _names(store) if name.startswith(key)):
        with contextlib.ExitStack() as attempt:
            entry = use(store, name, attempt)
            if entry is not None and entry.manifest.reusable:
                if like is not None and entry.manifest.most_tasks != like.get("most_tasks"):
                    continue
                held.enter_context(attempt.pop_all())
                return entry
        discard(store, name)
    return None


def add(store: Store, key: str, held: contextlib.ExitStack, write: Callable[[str], Manifest]) -> Entry:
    """Add a dataset, leased on `held`, and trim the cache. `write` fills the folder that it is given."""
    name = f"{key}-{uuid.uuid4().hex[:8]}"
    folder = folder_of(store, name)
    held.enter_context(lease(store, name))
    try:
        manifest = write(folder)
        access.write_record(store, urls.join(folder, _MANIFEST), FORMAT_VERSION, asdict(manifest))
    except BaseException:
        # If this fails too, the next staging removes the folder, which has no manifest.
        with contextlib.suppress(Exception):
            delete_files(store, name)
        raise
    trim(store)
    return Entry(name, folder, manifest)


def read_manifest(store: Store, name: str) -> Manifest | None:
    """Return a dataset's manifest, or None if the dataset is unfinished, deleted or damaged.

    Raises:
        NewerFormatError: A later release wrote it.
    """
    folder = folder_of(store, name)
    fields = access.read_record(store, urls.join(folder, _MANIFEST)) or {}
    try:
        version = fields.pop("format_version")
        if version <= FORMAT_VERSION:
            fields["files"] = [StagedFile(**file) for file in fields["files"]]
            fields["columns"] = {name: ColumnStats(**stats) for name, stats in fields["columns"].items()}
            return Manifest(**fields)
    except (KeyError, TypeError, AttributeError):
        return None
    raise NewerFormatError(
        f"The dataset at {urls.redact(folder)} has format version {version}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade horovod-spark-ext, or delete that folder."
    )


def is_intact(store: Store, folder: str, manifest: Manifest) -> bool:
    """Return whether a dataset's folder has exactly the manifest's files, at their sizes."""
    # An object store lists both splits in one request.
    return _lists_all(files.tree(*access.locate(store, folder)), manifest)


def _lists_all(tree: Listing, manifest: Manifest) -> bool:
    listings: dict[str, Listing] = {split: {} for split in SPLITS}
    for name, entry in tree.items():
        parent, _, child = name.rpartition("/")
        if parent in listings:
            listings[parent][child] = entry
    return all(manifest.matches(split, listed) for split, listed in listings.items())


def discard(store: Store, name: str) -> None:
    """Remove a dataset that cannot be reused, unless someone else is writing, using or keeping it."""
    with contextlib.suppress(OSError):
        if not keepers(store, name):
            _remove(store, name)


def delete_files(store: Store, name: str) -> None:
    """Remove the files that we wrote in a dataset's folder, whoever holds it."""
    access.delete_own(store, folder_of(store, name), _OWN_FILE.fullmatch)


def mark_use(store: Store, folder: str, *, for_evaluation: bool) -> None:
    """Record that a dataset is staged only to be evaluated, or that a fit has trained on it after all."""
    path = urls.join(folder, _EVALUATED)
    if for_evaluation:
        access.write_bytes(store, path, b"")
    else:
        access.delete(store, path)


def keep(store: Store, name: str, run_id: str) -> None:
    """Exempt a dataset from the store's limits, until `let_go` or until the run is deleted."""
    store.write_text(_keeper_path(store, name, run_id), run_id)


def keepers(store: Store, name: str) -> list[str]:
    """Return the ids of the unfinished runs that keep the dataset."""
    folder = folder_of(store, name)
    marks = filter(_KEEPER_NAME.fullmatch, access.children(store, folder))
    run_ids = (store.read(urls.join(folder, mark)).decode() for mark in marks)
    return [run_id for run_id in run_ids if run_id and store.exists(store.get_run_path(run_id))]


def let_go(store: Store, run_id: str) -> None:
    """Undo `keep` for every dataset of this run."""
    paths = [access.locate(store, _keeper_path(store, name, run_id))[1] for name in _names(store)]
    files.delete_many(access.locate(store, root(store))[0], paths)


def trim(store: Store, spare: Collection[str] = ()) -> None:
    """Remove what killed drivers left, then the least recently used, down to the store's limits.

    The datasets named in `spare` stay, as do those that are leased or kept for a run. Those of a tuner's
    present fold are not counted, or a grid of many sets of features would push each out before its next use.
    Those that were only evaluated are counted apart and go first, so that they push out no training set.
    """
    try:
        manifests = _manifests(store)
        for name in (name for name, manifest in manifests.items() if manifest is None):
            _remove(store, name, only_unfinished=True)
        sizes = {name: manifest.size for name, manifest in manifests.items() if manifest is not None}
        if _fits(store, sizes, sizes):
            return  # This is the usual case, and it needs no request for leases or times of use.
        datasets = list(reversed(_describe(store, manifests)))
        evaluated = {each.name for each in datasets if store.exists(urls.join(each.path, _EVALUATED))}
        for kind in (evaluated, sizes.keys() - evaluated):
            for dataset in (each for each in datasets if each.name in kind):
                if _fits(store, sizes, kind):
                    break
                is_needed = dataset.in_use or dataset.name in spare or keepers(store, dataset.name)
                if not is_needed and _remove(store, dataset.name):
                    del sizes[dataset.name]
            sizes = {name: size for name, size in sizes.items() if name not in evaluated}
    except Exception as error:
        # A fit must not fail over housekeeping, such as another user's files that we may not delete.
        logger.warning("Could not remove old datasets from %r: %s", store, error)


def _fits(store: Store, sizes: dict[str, int], kind: Iterable[str]) -> bool:
    """Whether all the datasets are within the limit of bytes, and those of one kind within that of number."""
    too_large = store.max_cached_bytes is not None and sum(sizes.values()) > store.max_cached_bytes
    with _key_locks_guard:
        counted = (sizes.keys() & kind).difference(*_of_folds.values())
    return len(counted) <= store.max_cached_datasets and not too_large


def _manifests(store: Store) -> dict[str, Manifest | None]:
    """Read each dataset's manifest, which an unfinished one lacks. Those of a later release are left out."""
    manifests = {}
    for name in _names(store):
        try:
            manifests[name] = read_manifest(store, name)
        except NewerFormatError as error:
            logger.warning("%s", error)
    return manifests


def _describe(store: Store, manifests: dict[str, Manifest | None]) -> list[CachedDataset]:
    """Describe the finished datasets, the most recently used first."""
    datasets, held = [], _leased(store)
    for name, manifest in manifests.items():
        if manifest is None:
            continue
        try:
            last_used = float(store.read(urls.join(folder_of(store, name), _LAST_USED)))
        except (FileNotFoundError, ValueError):
            last_used = manifest.created
        dataset = CachedDataset(
            name=name,
            path=folder_of(store, name),
            columns=tuple(manifest.columns),
            train_rows=manifest.rows("train"),
            val_rows=manifest.rows("val"),
            size_bytes=manifest.size,
            created=datetime.datetime.fromtimestamp(manifest.created, datetime.timezone.utc),
            last_used=datetime.datetime.fromtimestamp(last_used, datetime.timezone.utc),
            in_use=name in held,
        )
        datasets.append(dataset)
    return sorted(datasets, key=lambda dataset: dataset.last_used, reverse=True)


def _remove(store: Store, name: str, only_unfinished: bool = False) -> bool:
    """Remove a dataset unless it is leased, in the order that the module's docstring explains."""
    if name in _leased(store):
        return False
    path = urls.join(folder_of(store, name), _MANIFEST)
    if (content := access.read(store, path)) is not None:
        if only_unfinished and read_manifest(store, name) is not None:
            return False
        access.delete(store, path)
    if name in _leased(store):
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


def _leased(store: Store) -> set[str]:
    return leases.held_names(store, urls.join(root(store), _LEASES))
