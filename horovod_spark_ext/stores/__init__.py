"""Where staged data, checkpoints and logs are kept. Nothing here imports pyspark."""

from horovod_spark_ext.stores.base import Store
from horovod_spark_ext.stores.filesystem import (
    AbstractFilesystemStore,
    DBFSLocalStore,
    FilesystemStore,
    HDFSStore,
    LocalStore,
)
from horovod_spark_ext.stores.remote import RemoteStore

__all__ = [
    "AbstractFilesystemStore",
    "DBFSLocalStore",
    "FilesystemStore",
    "HDFSStore",
    "LocalStore",
    "RemoteStore",
    "Store",
]
