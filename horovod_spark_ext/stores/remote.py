"""A store as one run's workers see it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from data_loaders.storage import urls
from horovod_spark_ext.stores import files, written

if TYPE_CHECKING:
    from horovod_spark_ext.stores.base import Store


@dataclass(frozen=True)
class RemoteStore:
    """The paths of one run and one dataset, fixed on the driver. Picklable."""

    train_data_path: str
    val_data_path: str
    test_data_path: str
    saving_runs: bool
    runs_path: str
    run_path: str
    checkpoint_path: str | None
    logs_path: str | None
    checkpoint_filename: str
    logs_subdir: str
    get_local_output_dir: Callable[[], AbstractContextManager[str]] = field(repr=False)
    sync: Callable[[str], None] = field(repr=False)


class FolderSync:
    """Copies a local folder's contents into a store, each file whole, and only those that changed."""

    def __init__(self, store: Store, target: str) -> None:
        self._store = store
        self._target = target
        self._copied: dict[str, tuple[object, ...]] = {}

    def __call__(self, local_dir: str | os.PathLike[str]) -> None:
        root = Path(local_dir)
        if not root.is_dir():
            raise FileNotFoundError(f"Cannot copy {str(root)!r} into the run: it is not a folder.")
        fs, target = self._store.locate(self._target)
        for source in sorted(filter(Path.is_file, root.rglob("*"))):
            try:
                name, stat = source.relative_to(root).as_posix(), source.stat()
                version = (source, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                if self._copied.get(name) != version:
                    path, was_copied = urls.join(target, name), self._copied.get(name, ())[:1] == (source,)
                    if name not in self._copied:
                        self._claim(name)
                    if not (was_copied and urls.is_local(self._target) and _extend_events(source, path)):
                        files.upload(fs, str(source), path)
                    self._copied[name] = version
            except FileNotFoundError:
                if source.exists():  # Otherwise a logger, which goes on working, has removed it.
                    raise

    def _claim(self, name: str) -> None:
        self._store.make_root(self._target)
        if written.is_recorded(self._store, self._target):
            written.claim(self._store, self._target, name)


def _extend_events(source: Path, path: str) -> bool:
    """TensorBoard holds a local event file open, and would not see one that took its place."""
    if ".tfevents." not in source.name:
        return False
    try:
        with open(source, "rb") as grown, open(path, "r+b") as copy:
            grown.seek(copy.seek(0, os.SEEK_END))
            shutil.copyfileobj(grown, copy)
    except OSError:  # Some mounts cannot add to a file.
        return False
    return True
