"""Stores, under the import path that `horovod.spark` users know."""

from data_loaders.stored_paths import publish
from horovod_spark_ext.stores.store import (
    AbstractFilesystemStore,
    DBFSLocalStore,
    FilesystemStore,
    HDFSStore,
    LocalStore,
    Store,
)

__all__ = ["AbstractFilesystemStore", "DBFSLocalStore", "FilesystemStore", "HDFSStore", "LocalStore", "Store"]

publish(__name__)
