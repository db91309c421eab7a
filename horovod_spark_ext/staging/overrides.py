"""Data paths that the user chose, with `train_path=` or by replacing `get_train_data_path`.

They get a copy of the cached dataset. Fits read the cache's own files, so rewriting such a path, as the next
fit will, never disturbs a fit that is still running. Only the files of an earlier copy are ever replaced.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from fsspec.implementations.local import LocalFileSystem

from horovod_spark_ext.staging import catalog
from horovod_spark_ext.staging.manifest import Manifest
from horovod_spark_ext.stores import Store, files, urls

# It lists our files, and is written before them. In format version 1 it is empty.
_MARKER = "_STAGED"
_MARKER_VERSION = 2
_COPY_THREADS = 8
_lock = threading.Lock()


def chosen_paths(store: Store, dataset_idx: int) -> dict[str, str]:
    """The overridden folders, by split."""
    asked = {"train": store.get_train_data_path(dataset_idx), "val": store.get_val_data_path(dataset_idx)}
    chosen = {}
    for split, path in asked.items():
        url = store.get_full_path(path)
        default = urls.join(store.prefix_path, f"intermediate_{split}_data.{dataset_idx}")
        if url != default and catalog.name_in(store, url) is None:
            chosen[split] = url
    return chosen


def check_safe_to_replace(
    store: Store, chosen: dict[str, str], source_urls: Iterable[str], *, has_validation: bool = False
) -> None:
    """Raises, before anything is staged, if a copy would take the place of what must stay."""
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


def publish(store: Store, folder: str, manifest: Manifest, chosen: dict[str, str]) -> None:
    """Makes each chosen folder hold this dataset's files and no other data."""
    with _lock:
        for split, url in chosen.items():
            if manifest.files_of(split):
                _check_only_ours(store, split, url)
        for split, url in chosen.items():
            if manifest.files_of(split):
                _replace(store, urls.join(folder, split), url, manifest, split)
            elif _remove_copy(store, url):  # An earlier frame's validation rows would pass for this one's.
                files.remove_if_empty(*store.locate(url))


def _check_only_ours(store: Store, split: str, url: str) -> None:
    """Readers pass over a hidden file, so one may stay beside the copy."""
    fs, path = store.locate(url)
    if fs.isfile(path):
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
    """The names of an earlier copy's files, its marker included."""
    listed = files.children(*store.locate(url))
    if _MARKER not in listed:
        return set()
    if not (content := store.read(urls.join(url, _MARKER))):
        return {_MARKER, *filter(catalog.PART_NAME.fullmatch, listed)}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        marker = json.loads(content)
        if marker["format_version"] <= _MARKER_VERSION:
            return {_MARKER, *listed.keys() & marker["files"]}
    return set()


def _replace(store: Store, source: str, target: str, manifest: Manifest, split: str) -> None:
    if manifest.matches(store, split, target):
        return
    _remove_copy(store, target)
    names = [file.name for file in manifest.files_of(split)]
    store.make_root(target)
    store.make_private_folder(target)
    store.write_text(
        urls.join(target, _MARKER), json.dumps({"format_version": _MARKER_VERSION, "files": names})
    )
    try:
        with ThreadPoolExecutor(_COPY_THREADS) as pool:
            list(pool.map(lambda name: _copy(store, urls.join(source, name), urls.join(target, name)), names))
    except BaseException:
        with contextlib.suppress(OSError):
            _remove_copy(store, target)
        raise


def _remove_copy(store: Store, url: str) -> bool:
    """Returns whether there was one. The marker goes last, so that a killed driver's leavings stay ours."""
    own = _own_files(store, url)
    for name in sorted(own, key=_MARKER.__eq__):
        store.delete(urls.join(url, name))
    return bool(own)


def _copy(store: Store, source_url: str, target_url: str) -> None:
    (source_fs, source), (target_fs, target) = store.locate(source_url), store.locate(target_url)
    if source_fs is target_fs:
        # A hard link or a server-side copy, where the file system has one.
        with contextlib.suppress(OSError, NotImplementedError):
            (os.link if type(source_fs) is LocalFileSystem else source_fs.cp_file)(source, target)
            return
    with source_fs.open(source, "rb") as reader, target_fs.open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer)
