"""The layout of a store, and reading and writing in it."""

# MERGED The folders that this process's dataset handles stand for. Staging writes them and stores read them.

from __future__ import annotations

import copy
import functools
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from data_loaders.storage import urls
from horovod_spark_ext.stores import files
from horovod_spark_ext.stores.remote import FolderSync, RemoteStore

if TYPE_CHECKING:
    import fsspec
    import pyarrow.parquet as pq


_bound: dict[int, tuple[str, dict[str, str]]] = {}


def bind(dataset_idx: int, prefix_path: str, folders: dict[str, str]) -> None:
    _bound[dataset_idx] = (prefix_path, folders)


def unbind(dataset_idx: int) -> None:
    _bound.pop(dataset_idx, None)


def resolve(dataset_idx: int, prefix_path: str, split: str) -> str | None:
    owner, folders = _bound.get(dataset_idx, ("", {}))
    return folders.get(split) if owner == prefix_path else None


StrPath = str | os.PathLike[str]

OTHER_USER_REMEDY = (
    "A store's folder that this package created is open to its owner alone. If executors run as another "
    "user, create the folder yourself or change its mode, so that they can read and write in it."
)


class Store(ABC):
    """A folder that the driver and every executor can reach, holding staged data and runs.

    Args:
        prefix_path: The folder, as a local path or an fsspec URL.
        train_path, val_path: Where `fit_on_parquet` finds data. Staging writes to `<path>.<dataset_idx>`.
        test_path: Returned by `get_test_data_path`; nothing is written there.
        runs_path: The folder of the runs, `<prefix_path>/runs` by default.
        save_runs: Whether checkpoints and logs are kept.
        storage_options: Given to fsspec on the driver and on workers. Never logged or saved.
        checkpoint_filename: The name of a run's checkpoint.
        max_cached_datasets: How many staged datasets are kept. The least recently used go first.
        max_cached_bytes: A limit on their total size. Datasets in use are kept whatever the limits.
    """

    _default_checkpoint_filename = "checkpoint"

    def __init__(
        self,
        prefix_path: StrPath,
        train_path: StrPath | None = None,
        val_path: StrPath | None = None,
        test_path: StrPath | None = None,
        runs_path: StrPath | None = None,
        save_runs: bool = True,
        storage_options: dict[str, Any] | None = None,
        checkpoint_filename: str | None = None,
        *,
        max_cached_datasets: int = 5,
        max_cached_bytes: int | None = None,
    ) -> None:
        if not isinstance(prefix_path, str | os.PathLike) or not os.fspath(prefix_path):
            raise ValueError(
                f"prefix_path must be a path or a URL such as 's3://bucket/x', got {prefix_path!r}."
            )
        _check_limit("max_cached_datasets", max_cached_datasets)
        if max_cached_bytes is not None:
            _check_limit("max_cached_bytes", max_cached_bytes)
        self.prefix_path = urls.normalize(prefix_path)
        self.storage_options = None if storage_options is None else dict(storage_options)
        self.max_cached_datasets = max_cached_datasets
        self.max_cached_bytes = max_cached_bytes
        self._train_path = self._folder(train_path, "intermediate_train_data")
        self._val_path = self._folder(val_path, "intermediate_val_data")
        self._test_path = self._folder(test_path, "intermediate_test_data")
        self._runs_path = self._folder(runs_path, "runs")
        self._save_runs = save_runs
        self._checkpoint_filename = checkpoint_filename or self._default_checkpoint_filename

    @staticmethod
    def create(prefix_path: StrPath, *args: Any, **kwargs: Any) -> Store:
        """The store that suits the path: HDFS, DBFS on Databricks, or any other file system."""
        from horovod_spark_ext.stores.filesystem import store_class_for

        return store_class_for(prefix_path)(prefix_path, *args, **kwargs)

    @abstractmethod
    def locate(self, path: StrPath) -> tuple[fsspec.AbstractFileSystem, str]:
        """The file system that holds `path`, and the path as that file system spells it."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({urls.redact(self.prefix_path)!r})"

    # Paths

    def get_full_path(self, path: StrPath) -> str:
        """`path` as a URL. A bare path is on this store's file system."""
        return _full_path(self.prefix_path, path)

    def get_full_path_fn(self) -> Callable[[str], str]:
        return functools.partial(_full_path, self.prefix_path)

    def get_localized_path(self, path: StrPath) -> str:
        """`path` without its scheme."""
        return urls.localize(self.get_full_path(path))

    def get_train_data_path(self, idx: int | None = None) -> str:
        """The training data's folder; with a handle from `prepare_data`, that dataset's."""
        return self._data_path(self._train_path, "train", idx)

    def get_val_data_path(self, idx: int | None = None) -> str:
        """The validation data's folder; with a handle from `prepare_data`, that dataset's."""
        return self._data_path(self._val_path, "val", idx)

    def get_test_data_path(self, idx: int | None = None) -> str:
        return self._data_path(self._test_path, "test", idx)

    def saving_runs(self) -> bool:
        return self._save_runs

    def get_runs_path(self) -> str:
        return self._runs_path

    def get_run_path(self, run_id: str) -> str:
        """One folder directly inside the runs folder. Characters special in a path are escaped."""
        if run_id is None or not str(run_id):
            raise ValueError(f"run_id must be non-empty text, got {run_id!r}.")
        return urls.join(self.get_runs_path(), urls.file_name(str(run_id)))

    def get_checkpoint_path(self, run_id: str) -> str | None:
        """The folder that holds the run's checkpoints, or None if runs are not saved."""
        return self.get_run_path(run_id) if self.saving_runs() else None

    def get_checkpoint_filename(self) -> str:
        return self._checkpoint_filename

    def get_checkpoints(self, run_id: str, suffix: str = ".ckpt") -> list[str]:
        """The run's files that end in `suffix`, sorted, without their scheme."""
        folder = self.get_checkpoint_path(run_id)
        if folder is None:
            return []
        fs, path = self.locate(folder)
        return sorted(name for name in fs.find(path) if name.endswith(suffix))

    def get_logs_path(self, run_id: str) -> str | None:
        return urls.join(self.get_run_path(run_id), self.get_logs_subdir()) if self.saving_runs() else None

    def get_logs_subdir(self) -> str:
        return "logs"

    # Files

    def exists(self, path: StrPath) -> bool:
        fs, name = self.locate(path)
        return bool(fs.exists(name))

    def read(self, path: StrPath) -> bytes:
        fs, name = self.locate(path)
        return bytes(fs.cat_file(name))

    def write_bytes(self, path: StrPath, data: bytes) -> None:
        """Creates or replaces a file, and its parent folders. Readers see all of it or none of it."""
        self.make_root(path)
        files.write_bytes(*self.locate(path), data)

    def write_text(self, path: StrPath, text: str) -> None:
        self.write_bytes(path, text.encode())

    def delete(self, path: StrPath) -> None:
        """Removes a file or a whole folder, if it exists. The path is never read as a pattern."""
        files.delete(*self.locate(path))

    def make_root(self, path: StrPath) -> None:
        """Creates the store's folder, or its folder of runs, if `path` lies in it and it is absent.

        The new folder is its owner's alone, since rows and jobs go there. An existing one keeps its mode.
        """
        url = self.get_full_path(path) + "/"
        roots = (
            root for root in (self.prefix_path, self.get_runs_path()) if url.startswith(urls.join(root, ""))
        )
        if (root := min(roots, key=len, default=None)) is not None:
            self.make_private_folder(root)

    def make_private_folder(self, path: StrPath) -> None:
        """Creates a folder that only its owner can enter, unless it exists. Buckets have no modes."""
        if urls.is_local(url := self.get_full_path(path)):
            os.makedirs(urls.localize(url), mode=0o700, exist_ok=True)

    def is_parquet_dataset(self, path: StrPath) -> bool:
        try:
            return bool(self.get_parquet_dataset(path).files)
        except (FileNotFoundError, ValueError):
            return False

    def get_parquet_dataset(self, path: StrPath) -> pq.ParquetDataset:
        import pyarrow.parquet as pq

        fs, name = self.locate(path)
        return pq.ParquetDataset(name, filesystem=fs)

    # For workers

    def get_local_output_dir_fn(self, run_id: str) -> Callable[[], AbstractContextManager[str]]:
        """A factory of temporary folders on the calling machine, each removed when its `with` ends."""
        return functools.partial(tempfile.TemporaryDirectory, prefix=f"{urls.file_name(str(run_id))[:40]}-")

    def sync_fn(self, run_id: str) -> Callable[[str], None]:
        """A picklable function that copies the contents of a local folder into the run."""
        return FolderSync(self, self.get_run_path(run_id))

    def to_remote(self, run_id: str, dataset_idx: int | None) -> RemoteStore:
        return RemoteStore(
            train_data_path=self.get_train_data_path(dataset_idx),
            val_data_path=self.get_val_data_path(dataset_idx),
            test_data_path=self.get_test_data_path(dataset_idx),
            saving_runs=self.saving_runs(),
            runs_path=self.get_runs_path(),
            run_path=self.get_run_path(run_id),
            checkpoint_path=self.get_checkpoint_path(run_id),
            logs_path=self.get_logs_path(run_id),
            checkpoint_filename=self.get_checkpoint_filename(),
            logs_subdir=self.get_logs_subdir(),
            get_local_output_dir=self.get_local_output_dir_fn(run_id),
            sync=self.sync_fn(run_id),
        )

    def _without_runs(self) -> Store:
        same = copy.copy(self)
        same._save_runs = False
        return same

    def _folder(self, override: StrPath | None, name: str) -> str:
        return urls.join(self.prefix_path, name) if override is None else self.get_full_path(override)

    def _data_path(self, folder: str, split: str, idx: int | None) -> str:
        if idx is None:
            return folder
        if folder != self._folder(None, f"intermediate_{split}_data"):
            return f"{folder}.{idx}"
        return resolve(idx, self.prefix_path, split) or f"{folder}.{idx}"


def _full_path(prefix_url: str, path: StrPath) -> str:
    text = os.fspath(path)
    if urls.scheme_of(text) or urls.is_local(prefix_url):
        return urls.normalize(text)
    root = urls.root_of(prefix_url)
    scheme, _, authority = root.partition("://")
    prefix = urls.localize(prefix_url)
    if not authority or not prefix.lstrip("/").startswith(authority):
        # The authority names a host, as in hdfs://host:port/x.
        return urls.normalize(urls.join(root + "/", text.lstrip("/")))
    if text.startswith("/") and not prefix.startswith("/"):
        # Paths here start with a bucket, so an absolute one can only be local.
        return urls.normalize(text)
    return urls.normalize(f"{scheme}://{text.lstrip('/')}")


def _check_limit(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ValueError(f"{name} must be a whole number, 0 or more, got {value!r}.")
