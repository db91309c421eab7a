"""Stores on fsspec file systems."""

from __future__ import annotations

import os
import re
import warnings
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from data_loaders.storage import urls
from horovod_spark_ext.stores import files
from horovod_spark_ext.stores.base import Store, StrPath

if TYPE_CHECKING:
    import fsspec

_DBFS_PATH = re.compile(r"(?:dbfs:(?!//)|(?:file:(?://)?)?/dbfs)(/.*)", re.DOTALL)


class AbstractFilesystemStore(Store):
    """A store reached through fsspec. It connects at first use, once in each process, and is picklable."""

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        return self._connect(self.prefix_path)

    def locate(self, path: StrPath) -> tuple[fsspec.AbstractFileSystem, str]:
        url = self.get_full_path(path)
        on_own_fs = urls.root_of(url) == urls.root_of(self.prefix_path)
        return self.fs if on_own_fs else self._connect(url), urls.localize(url)

    def _connect(self, url: str) -> fsspec.AbstractFileSystem:
        connections = self.__dict__.setdefault("_connections", {})
        # A client's sockets and event loop do not survive a fork.
        key = (os.getpid(), urls.root_of(url))
        if key not in connections:
            connections[key] = files.connect(url, options_for(self, url))
        return connections[key]

    def __getstate__(self) -> dict[str, Any]:
        # Data paths are resolved on the driver, and a method patched there is often a mock or a lambda.
        driver_only = {"_connections", "get_train_data_path", "get_val_data_path", "get_test_data_path"}
        return {name: value for name, value in self.__dict__.items() if name not in driver_only}


class FilesystemStore(AbstractFilesystemStore):
    """A store at a local path or at any fsspec URL. See `Store` for the arguments."""


class LocalStore(FilesystemStore):
    """A store on a local or mounted disk. On a cluster, every node must mount it at the same path."""


class DBFSLocalStore(FilesystemStore):
    """A store on Databricks' file system, through its mount at /dbfs."""

    _default_checkpoint_filename = "checkpoint.tf"

    def __init__(self, prefix_path: StrPath, *args: Any, **kwargs: Any) -> None:
        super().__init__(self.normalize_path(prefix_path), *args, **kwargs)

    @classmethod
    def matches_dbfs(cls, path: StrPath) -> bool:
        return _DBFS_PATH.fullmatch(os.fspath(path)) is not None

    @staticmethod
    def normalize_path(path: StrPath) -> str:
        """The path under /dbfs for any spelling of a DBFS path."""
        match = _DBFS_PATH.fullmatch(os.fspath(path))
        if match is None:
            raise ValueError(
                f"{os.fspath(path)!r} is not a DBFS path. Write it as 'dbfs:/x', '/dbfs/x', 'file:/dbfs/x' "
                "or 'file:///dbfs/x', or use FilesystemStore."
            )
        return "/dbfs" + match[1]

    def get_full_path(self, path: StrPath) -> str:
        return super().get_full_path(self.normalize_path(path) if self.matches_dbfs(path) else path)


class HDFSStore(AbstractFilesystemStore):
    """A store on HDFS, through pyarrow's libhdfs binding.

    `prefix_path` is `hdfs://host:port/x`, `hdfs:///x` or `/x`. `host` and `port` win over the URL; with
    neither, Hadoop's `fs.defaultFS` is used. Other arguments are those of `Store`.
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
        text = os.fspath(prefix_path)
        if not text.startswith(("hdfs://", "/")):
            raise ValueError(
                f"prefix_path of an HDFSStore must be 'hdfs://host:port/x', 'hdfs:///x' or '/x', got "
                f"{urls.redact(text)!r}. Use Store.create for other file systems."
            )
        if driver != "libhdfs":
            warnings.warn(f"driver={driver!r} has no effect: pyarrow has only libhdfs.", stacklevel=2)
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
        return super().get_full_path(re.sub(r"^hdfs:///", "/", os.fspath(path)))

    def make_private_folder(self, path: StrPath) -> None:
        url = self.get_full_path(path)
        if urls.scheme_of(url) != "hdfs":
            return super().make_private_folder(path)
        fs, name = self.locate(url)
        if not fs.exists(name):
            files.make_parents(fs, name)
            # pyarrow cannot set a mode, so a connection with a stricter umask creates this one folder.
            options = dict(self.storage_options or {})
            options["extra_conf"] = {**(options.get("extra_conf") or {}), "fs.permissions.umask-mode": "077"}
            files.connect(url, options).makedirs(name, exist_ok=True)
        return None


def store_class_for(prefix_path: StrPath) -> type[Store]:
    if not isinstance(prefix_path, str | os.PathLike):
        return FilesystemStore  # Its constructor explains what is wrong.
    if urls.scheme_of(os.fspath(prefix_path)) == "hdfs":
        return HDFSStore
    if "DATABRICKS_RUNTIME_VERSION" in os.environ and DBFSLocalStore.matches_dbfs(prefix_path):
        return DBFSLocalStore
    return FilesystemStore


def options_for(store: Store, url: str) -> dict[str, Any] | None:
    """The store's options, unless they are meant for another kind of file system than the URL's."""
    if urls.is_local(url):
        return None
    own, other = (re.sub(r"^s3a$", "s3", urls.scheme_of(path) or "") for path in (store.prefix_path, url))
    return store.storage_options if own == other or urls.is_local(store.prefix_path) else None
