"""`dataset_idx`: the small numbers that stand for staged datasets in this process, and their folders.

A handle's folders are normally the cache's own. Where the user chose a data path, with `train_path=` or by
replacing `get_train_data_path`, it gets a copy. Fits read the cache's files, so rewriting that path never
disturbs a fit that is still running. Only the files of an earlier copy are ever replaced.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from data_loaders.storage import files, urls
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.cache.catalog import Entry
from horovod_spark_ext.staging.cache.fingerprint import forget_frames
from horovod_spark_ext.staging.metadata import Metadata, staged_metadata
from horovod_spark_ext.staging.plan import StagingPlan
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store, staged_folders

# This file lists the files of a copy, and is written before them. In format version 1 it is empty.
_MARKER = "_STAGED"
_MARKER_VERSION = 2
_COPY_THREADS = 8


@dataclass(frozen=True)
class Binding:
    """What a handle stands for once its data is staged."""

    prefix_path: str
    entry: Entry
    plan: StagingPlan
    query: dict[str, Any]

    def metadata(self) -> Metadata:
        return staged_metadata(self.plan, self.entry.manifest.columns)

    def origin(self) -> dict[str, Any]:
        """Return what a run records, to find these rows again and to tell another frame from theirs."""
        plan, most_tasks = catalog.digest(self.plan.describe()), self.entry.manifest.most_tasks
        return {"name": self.entry.name, "plan": plan, "query": self.query, "most_tasks": most_tasks}


@dataclass
class Handle:
    idx: int
    owner: tuple[str, ...]
    holders: int = 0
    binding: Binding | None = None


_lock = threading.Lock()
_handles: dict[int, Handle] = {}
_open_blocks: list[tuple[int, int, str]] = []  # Thread, handle and store of each open prepare_data.


def get_dataset_properties(dataset_idx: int) -> tuple[int, int, Metadata, float]:
    """Describe a dataset that `prepare_data` has staged.

    Args:
        dataset_idx: Its handle, which stays valid after the block, until another frame takes it.

    Returns:
        `(train_rows, val_rows, metadata, avg_row_size)`. The size is in uncompressed bytes.

    Raises:
        ValueError: The handle stands for no dataset in this process.
    """
    handle = _handles.get(dataset_idx)
    if handle is None or handle.binding is None:
        raise ValueError(
            f"dataset_idx={dataset_idx!r} stands for no dataset in this process. Use the value that "
            "`with prepare_data(...) as dataset_idx` gives."
        )
    manifest = handle.binding.entry.manifest
    train_rows, val_rows = manifest.rows("train"), manifest.rows("val")
    row_size = sum(sum(file.row_group_bytes) for file in manifest.files) / (train_rows + val_rows)
    return train_rows, val_rows, handle.binding.metadata(), row_size


def clear_training_cache() -> None:
    """Forget every handle that is not in use, and which frame objects were staged. No file is deleted."""
    forget_frames()
    with _lock:
        for handle in [handle for handle in _handles.values() if not handle.holders]:
            del _handles[handle.idx]
            staged_folders.pop(handle.idx, None)


@contextlib.contextmanager
def hold(owner: tuple[str, ...]) -> Iterator[Handle]:
    """Hold the handle that `owner` had last, or the lowest free one if another owner has taken that."""
    with _lock:
        handle = next((handle for handle in _handles.values() if handle.owner == owner), None)
        if handle is None:
            idx = next(i for i in itertools.count() if i not in _handles or not _handles[i].holders)
            handle = _handles[idx] = Handle(idx, owner)
            staged_folders.pop(idx, None)
        handle.holders += 1
    try:
        yield handle
    finally:
        with _lock:
            handle.holders -= 1


def bind(handle: Handle, binding: Binding) -> None:
    with _lock:
        handle.binding = binding
        staged_folders[handle.idx] = binding.prefix_path, binding.entry.folders


def binding_of(store: Store, dataset_idx: int | None) -> Binding | None:
    handle = None if dataset_idx is None else _handles.get(dataset_idx)
    binding = handle.binding if handle else None
    return binding if binding and binding.prefix_path == store.prefix_path else None


@contextlib.contextmanager
def open_block(store: Store, dataset_idx: int) -> Iterator[None]:
    """Make this the handle that `fit_on_parquet` uses when it is given none."""
    block = (threading.get_ident(), dataset_idx, store.prefix_path)
    with _lock:
        _open_blocks.append(block)
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[max(i for i, other in enumerate(_open_blocks) if other is block)]


def innermost(store: Store) -> int | None:
    """Return the handle of this thread's innermost `prepare_data` on the store, or of the only open one."""
    with _lock:
        blocks = [(thread, idx) for thread, idx, prefix in _open_blocks if prefix == store.prefix_path]
    own = [idx for thread, idx in blocks if thread == threading.get_ident()]
    others = sorted({idx for _, idx in blocks})
    if not own and len(others) > 1:
        raise ValueError(
            f"Other threads have prepared the datasets {others} on {store!r}. Choose with dataset_idx."
        )
    return own[-1] if own else next(iter(others), None)


def chosen_paths(store: Store, dataset_idx: int) -> dict[str, str]:
    """Return the data paths that the user chose in place of the defaults, by split."""
    asked = {"train": store.get_train_data_path(dataset_idx), "val": store.get_val_data_path(dataset_idx)}
    chosen = {}
    for split, path in asked.items():
        url = store.get_full_path(path)
        default = urls.join(store.prefix_path, f"intermediate_{split}_data.{dataset_idx}")
        if url != default and catalog.name_in(store, url) is None:
            chosen[split] = url
    return chosen


def check_safe_to_replace(
    store: Store, chosen: dict[str, str], source_urls: Iterable[str], *, has_validation: bool
) -> None:
    """Raise `ValueError`, before anything is staged, if a copy would take the place of what must stay."""
    kept = {"the store's cache": catalog.root(store), "the store's runs": store.get_runs_path()}
    for split, url in chosen.items():
        others = {f"its {other} data": path for other, path in chosen.items() if other != split}
        inside = [what for what, path in (kept | others).items() if urls.contains(url, path)]
        inside += ["the files that the DataFrame reads" for path in source_urls if urls.contains(url, path)]
        if inside:
            raise _in_the_way(split, url, inside[0])
        if split == "train" or has_validation:
            with _lock:
                _check_only_ours(store, split, url)


def publish(store: Store, entry: Entry, chosen: dict[str, str]) -> None:
    """Make each chosen folder hold this dataset's files and no other data."""
    with _lock:
        for split, url in chosen.items():
            if split in entry.folders:
                _check_only_ours(store, split, url)
        for split, url in chosen.items():
            if split in entry.folders:
                _replace(store, entry, split, url)
            elif _remove_copy(store, url):  # An earlier frame's validation rows would pass for this one's.
                files.remove_if_empty(*access.locate(store, url))


def _check_only_ours(store: Store, split: str, url: str) -> None:
    """Refuse a folder that holds the user's files. Hidden ones may stay, since readers skip them."""
    fs, path = access.locate(store, url)
    if files.is_file(fs, path):
        raise _in_the_way(split, url, "a file that staging did not write")
    own = _own_files(store, url)
    for name in sorted(files.children(fs, path).keys() - own):
        if not urls.is_hidden(name) or name == _MARKER:
            raise _in_the_way(split, url, f"{name!r}, which staging did not write")


def _in_the_way(split: str, url: str, what: str) -> ValueError:
    return ValueError(
        f"Staging would replace the store's {split} data path, {urls.redact(url)}, which holds {what}. "
        "Choose another path, or train on Parquet that is already there with fit_on_parquet."
    )


def _own_files(store: Store, url: str) -> set[str]:
    """Return the names of an earlier copy's files, its marker included."""
    listed = access.children(store, url)
    if _MARKER not in listed:
        return set()
    if not (content := store.read(urls.join(url, _MARKER))):
        return {_MARKER, *filter(catalog.PART_NAME.fullmatch, listed)}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        marker = json.loads(content)
        if marker["format_version"] <= _MARKER_VERSION:
            return {_MARKER, *listed.keys() & marker["files"]}
    return set()


def _replace(store: Store, entry: Entry, split: str, target: str) -> None:
    if entry.manifest.matches(split, access.children(store, target)):
        return
    _remove_copy(store, target)
    source, names = entry.folders[split], [file.name for file in entry.manifest.files_of(split)]
    access.make_root(store, target)
    access.make_private_folder(store, target)
    access.write_record(store, urls.join(target, _MARKER), _MARKER_VERSION, {"files": names})
    try:
        with ThreadPoolExecutor(_COPY_THREADS) as pool:
            list(pool.map(lambda name: _copy(store, urls.join(source, name), urls.join(target, name)), names))
    except BaseException:
        with contextlib.suppress(OSError):
            _remove_copy(store, target)
        raise


def _remove_copy(store: Store, url: str) -> bool:
    """Remove an earlier copy, and return whether there was one."""
    own = _own_files(store, url)
    # The marker goes last, so that files left by a killed driver are still known to be ours.
    for name in sorted(own, key=_MARKER.__eq__):
        access.delete(store, urls.join(url, name))
    return bool(own)


def _copy(store: Store, source_url: str, target_url: str) -> None:
    source_fs, source = access.locate(store, source_url)
    target_fs, target = access.locate(store, target_url)
    if source_fs is target_fs:
        # A hard link or a server-side copy, where the file system has one.
        with contextlib.suppress(OSError, NotImplementedError):
            (os.link if type(source_fs) is LocalFileSystem else source_fs.cp_file)(source, target)
            return
    with source_fs.open(source, "rb") as reader, target_fs.open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer)
