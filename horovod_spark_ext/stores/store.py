"""The stores: where in a folder data and runs lie, and what differs between kinds of file system."""

from __future__ import annotations

import copy
import functools
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from data_loaders.arguments import optional_whole_number, whole_number
from data_loaders.storage import files, urls
from data_loaders.user_warnings import warn
from horovod_spark_ext.stores import access, written
from horovod_spark_ext.stores.access import StrPath

if TYPE_CHECKING:
    import fsspec
    import pyarrow.parquet as pq

# For each `dataset_idx` of this process, its store's prefix and the folder of each split. Staging fills it.
staged_folders: dict[int, tuple[str, dict[str, str]]] = {}


class Store:
    """A folder that the driver and every executor can reach, holding staged data and runs.

    Paths are plain text, in which `*`, `[` and `%` mean nothing special. Hadoop's spellings such as `s3a://`
    and `abfss://container@account.dfs.core.windows.net/x` work, but `viewfs://` does not. Pass a URL as a
    string, since `pathlib` drops a slash.

    A throttled or lost request is repeated for 60 seconds for checkpoints and results, and for 15 in staging.
    A refused permission or a missing bucket raises at once. If only Hadoop's configuration has keys, a fit
    stops and names the option to pass; to use the machine's role on S3 all the same, pass
    `storage_options={"anon": False}`.

    Only files that this package wrote are overwritten or deleted, and a fit is refused if one of yours is in
    the way. A store may lie inside the data's folder only under a name that starts with `_` or `.`.

    Args:
        prefix_path: The folder, as a local path or an fsspec URL.
        train_path, val_path: Where `fit_on_parquet` finds data. Staging writes to `<path>.<dataset_idx>`.
        test_path: Returned by `get_test_data_path`; nothing is written there.
        runs_path: The folder of the runs, `<prefix_path>/runs` by default.
        save_runs: Whether checkpoints and logs are kept.
        storage_options: Given to fsspec on the driver and on workers. Never logged or saved.
        checkpoint_filename: The name of a run's checkpoint.
        max_cached_datasets: How many training sets are kept, and how many that were only evaluated. The
            least recently used go first.
        max_cached_bytes: A limit on their total size. Datasets in use are kept whatever the limits.

    Raises:
        ValueError: `prefix_path` is not a path, or a limit is not a whole number of 0 or more.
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
        self.prefix_path = urls.normalize(prefix_path)
        self.storage_options = None if storage_options is None else dict(storage_options)
        self.max_cached_datasets = whole_number("max_cached_datasets", max_cached_datasets, 0)
        self.max_cached_bytes = optional_whole_number("max_cached_bytes", max_cached_bytes, 0)
        self._train_path = self._folder(train_path, "intermediate_train_data")
        self._val_path = self._folder(val_path, "intermediate_val_data")
        self._test_path = self._folder(test_path, "intermediate_test_data")
        self._runs_path = self._folder(runs_path, "runs")
        self._save_runs = save_runs
        self._checkpoint_filename = checkpoint_filename or self._default_checkpoint_filename

    @staticmethod
    def create(prefix_path: StrPath, *args: Any, **kwargs: Any) -> Store:
        """Make the kind of store that suits a path.

        Args:
            prefix_path: The folder, as a local path or an fsspec URL.
            *args, **kwargs: The other arguments of the store's class.

        Returns:
            An `HDFSStore`, a `DBFSLocalStore` for a DBFS path on Databricks, or else a `FilesystemStore`.

        Raises:
            ValueError: The class refuses an argument.
        """
        kind: type[Store] = FilesystemStore
        if isinstance(prefix_path, str | os.PathLike):  # Otherwise the constructor explains what is wrong.
            if os.fspath(prefix_path).startswith("hdfs:/"):
                kind = HDFSStore
            elif urls.is_databricks() and DBFSLocalStore.matches_dbfs(prefix_path):
                kind = DBFSLocalStore
        return kind(prefix_path, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # Data paths are resolved on the driver, and a method patched there is often a mock or a lambda.
        driver_only = {access.CONNECTIONS, "get_train_data_path", "get_val_data_path", "get_test_data_path"}
        return {name: value for name, value in self.__dict__.items() if name not in driver_only}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({urls.redact(self.prefix_path)!r})"

    # Paths

    def get_full_path(self, path: StrPath) -> str:
        """Return `path` as a URL. A bare path is on this store's file system."""
        return _full_path(self.prefix_path, path)

    def get_full_path_fn(self) -> Callable[[str], str]:
        """Return a picklable function that turns a path into a URL on this store's file system."""
        return functools.partial(_full_path, self.prefix_path)

    def get_localized_path(self, path: StrPath) -> str:
        """Return `path` without its scheme."""
        return urls.localize(self.get_full_path(path))

    def get_train_data_path(self, idx: int | None = None) -> str:
        """Return the folder of the training data, or of the dataset `idx` that `prepare_data` gave."""
        return self._data_path(self._train_path, "train", idx)

    def get_val_data_path(self, idx: int | None = None) -> str:
        """Return the folder of the validation data, or of the dataset `idx` that `prepare_data` gave."""
        return self._data_path(self._val_path, "val", idx)

    def get_test_data_path(self, idx: int | None = None) -> str:
        """Return the folder of the test data. This package writes nothing there."""
        return self._data_path(self._test_path, "test", idx)

    def saving_runs(self) -> bool:
        """Return whether checkpoints and logs are kept."""
        return self._save_runs

    def get_runs_path(self) -> str:
        """Return the folder that holds a folder for each run."""
        return self._runs_path

    def get_run_path(self, run_id: str) -> str:
        """Return the run's folder, directly inside the runs folder, with special characters escaped.

        Raises:
            ValueError: `run_id` is None or empty.
        """
        if run_id is None or not str(run_id):
            raise ValueError(f"run_id must be non-empty text, got {run_id!r}.")
        return urls.join(self.get_runs_path(), urls.file_name(str(run_id)))

    def get_checkpoint_path(self, run_id: str) -> str | None:
        """Return the folder that holds the run's checkpoints, or None if runs are not saved."""
        return self.get_run_path(run_id) if self.saving_runs() else None

    def get_checkpoint_filename(self) -> str:
        """Return the name of a run's checkpoint, to which a framework may add its suffix."""
        return self._checkpoint_filename

    def get_checkpoints(self, run_id: str, suffix: str = ".ckpt") -> list[str]:
        """Return the run's files that end in `suffix`, sorted, without their scheme."""
        folder = self.get_checkpoint_path(run_id)
        if folder is None:
            return []
        fs, path = access.locate(self, folder)
        names = (name for name, entry in files.tree(fs, path).items() if entry["type"] != "directory")
        return sorted(urls.join(path, name) for name in names if name.endswith(suffix))

    def get_logs_path(self, run_id: str) -> str | None:
        """Return the folder of the run's logs, or None if runs are not saved."""
        return urls.join(self.get_run_path(run_id), self.get_logs_subdir()) if self.saving_runs() else None

    def get_logs_subdir(self) -> str:
        """Return the name of the logs' folder within a run."""
        return "logs"

    # Files

    def exists(self, path: StrPath) -> bool:
        """Return whether there is a file or a folder at `path`."""
        fs, name = access.locate(self, path)
        # On a disk, what this user may not look at counts as absent.
        return files.exists(fs, name) if files.has_server(fs) else bool(fs.exists(name))

    def read(self, path: StrPath) -> bytes:
        """Return a file's content, or raise `FileNotFoundError`."""
        return files.read(*access.locate(self, path))

    def write_text(self, path: StrPath, text: str) -> None:
        """Create or replace a UTF-8 file and its parent folders. Readers see all of it or none of it."""
        access.write_bytes(self, path, text.encode())

    def is_parquet_dataset(self, path: StrPath) -> bool:
        """Return whether `path` is a Parquet file, or a folder of them."""
        try:
            return bool(self.get_parquet_dataset(path).files)
        except (FileNotFoundError, ValueError):
            return False

    def get_parquet_dataset(self, path: StrPath) -> pq.ParquetDataset:
        """Open a Parquet file or folder with pyarrow, which raises if it is absent or not Parquet."""
        import pyarrow.parquet as pq

        fs, name = access.locate(self, path)
        return pq.ParquetDataset(name, filesystem=fs)

    # For workers

    def get_local_output_dir_fn(self, run_id: str) -> Callable[[], AbstractContextManager[str]]:
        """Return a factory of local temporary folders, each removed when its `with` ends."""
        return functools.partial(tempfile.TemporaryDirectory, prefix=f"{urls.file_name(str(run_id))[:40]}-")

    def sync_fn(self, run_id: str) -> Callable[[str], None]:
        """Return a picklable function that copies the contents of a local folder into the run."""
        return written.FolderSync(self, self.get_run_path(run_id))

    def to_remote(self, run_id: str, dataset_idx: int | None) -> SimpleNamespace:
        """Return the paths of one run and one dataset as the attributes of a picklable object."""
        return SimpleNamespace(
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

    def _folder(self, override: StrPath | None, name: str) -> str:
        return urls.join(self.prefix_path, name) if override is None else self.get_full_path(override)

    def _data_path(self, folder: str, split: str, idx: int | None) -> str:
        if idx is None:
            return folder
        is_default = folder == self._folder(None, f"intermediate_{split}_data")
        prefix_path, staged = staged_folders.get(idx, (None, {}))
        is_staged = is_default and prefix_path == self.prefix_path and split in staged
        return staged[split] if is_staged else f"{folder}.{idx}"


class AbstractFilesystemStore(Store):
    """A store reached through fsspec. It connects at first use, once in each process, and is picklable."""

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        """The store's file system. A subclass may override this to connect in its own way."""
        return access.connection(self, self.prefix_path)


class FilesystemStore(AbstractFilesystemStore):
    """A store at a local path or at any fsspec URL. See `Store` for the arguments.

    A subclass may override `fs` for the store's own reads and writes. Staged rows are still read by URL, with
    `storage_options`.
    """


class LocalStore(FilesystemStore):
    """A store on a local or mounted disk. On a cluster, every node must mount it at the same path."""


class DBFSLocalStore(FilesystemStore):
    """A store on Databricks' file system, through /dbfs and /Volumes. It takes `Store`'s arguments."""

    _default_checkpoint_filename = "checkpoint.tf"

    def __init__(self, prefix_path: StrPath, *args: Any, **kwargs: Any) -> None:
        super().__init__(self.normalize_path(prefix_path), *args, **kwargs)

    @classmethod
    def matches_dbfs(cls, path: StrPath) -> bool:
        """Return whether `path` is any spelling of a DBFS path."""
        return urls.dbfs_mount_path(os.fspath(path)) is not None

    @staticmethod
    def normalize_path(path: StrPath) -> str:
        """Return the path under /dbfs or /Volumes for any spelling of a DBFS path, or raise `ValueError`."""
        mounted = urls.dbfs_mount_path(os.fspath(path))
        if mounted is None:
            raise ValueError(
                f"{os.fspath(path)!r} is not a DBFS path. Write it as 'dbfs:/x', '/dbfs/x', 'file:/dbfs/x' "
                "or 'file:///dbfs/x', or use FilesystemStore."
            )
        return mounted

    def get_full_path(self, path: StrPath) -> str:
        return super().get_full_path(self.normalize_path(path) if self.matches_dbfs(path) else path)


class HDFSStore(AbstractFilesystemStore):
    """A store on HDFS, through pyarrow's libhdfs binding.

    Args:
        prefix_path: `hdfs://host:port/x`, `hdfs:///x` or `/x`.
        host, port: They win over the URL. With neither, Hadoop's `fs.defaultFS` is used.
        user: The user to connect as.
        kerb_ticket: The path of a Kerberos ticket cache.
        driver: It has no effect, and any other value warns.
        extra_conf: Further settings for Hadoop.
        *args, **kwargs: The other arguments of `Store`.

    Raises:
        ValueError: `prefix_path` is on another file system.
    """

    def __init__(
        self,
        prefix_path: StrPath,
        host: str | None = None,
        port: int | None = None,
        user: str | None = None,
        kerb_ticket: str | None = None,
        driver: str = "libhdfs",
        extra_conf: dict[str, str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        text = re.sub(r"^hdfs:/(?!/)", "hdfs:///", os.fspath(prefix_path))
        if not text.startswith(("hdfs://", "/")):
            raise ValueError(
                f"prefix_path of an HDFSStore must be 'hdfs://host:port/x', 'hdfs:///x' or '/x', got "
                f"{urls.redact(text)!r}. Use Store.create for other file systems."
            )
        if driver != "libhdfs":
            warn(f"driver={driver!r} has no effect: pyarrow has only libhdfs.")
        root = urls.root_of(text) if text.startswith("hdfs://") else ""
        named = urlsplit(root)
        # Not `hostname`, which is lower-cased: the name of an HA service is case-sensitive.
        url_host = re.sub(r"^.*@|:\d*$", "", named.netloc)
        self.host = host or url_host or "default"
        self.port = port or named.port or 0
        authority = f"{self.host}:{self.port}" if self.port else "" if self.host == "default" else self.host
        super().__init__(f"hdfs://{authority}{text[len(root) :]}", *args, **kwargs)
        given = {"user": user or named.username, "kerb_ticket": kerb_ticket, "extra_conf": extra_conf}
        options = {name: value for name, value in given.items() if value is not None}
        self.storage_options = {**(self.storage_options or {}), **options}

    def get_full_path(self, path: StrPath) -> str:
        return super().get_full_path(re.sub(r"^hdfs:(///|/(?!/))", "/", os.fspath(path)))


def without_runs(store: Store) -> Store:
    """Return a copy of the store that keeps no checkpoints or logs."""
    same = copy.copy(store)
    same._save_runs = False  # noqa: SLF001 (A method would become a part of the public API.)
    return same


def _full_path(prefix_url: str, path: StrPath) -> str:
    text = os.fspath(path)
    if re.match(r"\w+:/", text) or urls.scheme_of(text) or urls.is_local(prefix_url):
        return urls.normalize(text)
    root = urls.root_of(prefix_url)
    scheme, _, authority = root.partition("://")
    prefix = urls.localize(prefix_url)
    account = authority.partition("@")[2]
    is_azure = bool(account) and urls.kind_of(root) == "abfs"  # As in abfss://container@account/x.
    if is_azure and not text.startswith("/"):
        container, slash, rest = text.partition("/")
        return urls.normalize(f"{scheme}://{container}@{account}{slash}{rest}")
    if not is_azure and (not authority or not prefix.lstrip("/").startswith(authority)):
        # The authority names a host, as in hdfs://host:port/x.
        return urls.normalize(urls.join(root + "/", text.lstrip("/")))
    if text.startswith("/") and not prefix.startswith("/"):
        # Paths here start with a bucket, so an absolute one can only be local.
        return urls.normalize(text)
    return urls.normalize(f"{scheme}://{text.lstrip('/')}")
