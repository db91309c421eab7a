"""Data paths that the user chose, with `train_path=` or by replacing `get_train_data_path`.

They get a copy of the cached dataset. Fits read the cache's own files, so rewriting such a path, as the next
fit will, never disturbs a fit that is still running.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from fsspec.implementations.local import LocalFileSystem

from horovod_spark_ext.staging import catalog
from horovod_spark_ext.staging.manifest import Manifest
from horovod_spark_ext.stores import Store, files, urls

# Written last, and tells our copies from the user's own files.
_MARKER = "_STAGED"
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


def check_safe_to_replace(store: Store, chosen: dict[str, str], source_urls: Iterable[str]) -> None:
    kept = {"the store's cache": catalog.root(store), "the store's runs": store.get_runs_path()}
    for split, url in chosen.items():
        others = {f"its {other} data": path for other, path in chosen.items() if other != split}
        inside = [what for what, path in (kept | others).items() if urls.contains(url, path)]
        inside += ["the files that the DataFrame reads" for path in source_urls if urls.contains(url, path)]
        if inside:
            raise ValueError(
                f"Staging would replace the store's {split} data path, {urls.redact(url)}, which holds "
                f"{inside[0]}. Choose another path, or train on Parquet that is already there with "
                "fit_on_parquet."
            )


def publish(store: Store, folder: str, manifest: Manifest, chosen: dict[str, str]) -> None:
    """Makes each chosen folder hold this dataset's files and nothing else."""
    for split, url in chosen.items():
        with _lock:
            if manifest.files_of(split):
                _replace(store, urls.join(folder, split), url, manifest, split)
            elif store.exists(urls.join(url, _MARKER)):
                store.delete(url)  # An earlier frame's validation rows would pass for this one's.


def _replace(store: Store, source: str, target: str, manifest: Manifest, split: str) -> None:
    if manifest.matches(store, split, target) and store.exists(urls.join(target, _MARKER)):
        return
    store.delete(target)
    names = [file.name for file in manifest.files_of(split)]
    try:
        with ThreadPoolExecutor(_COPY_THREADS) as pool:
            list(pool.map(lambda name: _copy(store, urls.join(source, name), urls.join(target, name)), names))
        store.write_bytes(urls.join(target, _MARKER), b"")
    except BaseException:
        with contextlib.suppress(OSError):
            store.delete(target)
        raise


def _copy(store: Store, source_url: str, target_url: str) -> None:
    (source_fs, source), (target_fs, target) = store.locate(source_url), store.locate(target_url)
    files.make_parents(target_fs, target)
    if source_fs is target_fs:
        # A hard link or a server-side copy, where the file system has one.
        with contextlib.suppress(OSError, NotImplementedError):
            (os.link if type(source_fs) is LocalFileSystem else source_fs.cp_file)(source, target)
            return
    with source_fs.open(source, "rb") as reader, target_fs.open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer)
