"""A file system like a FUSE mount of a bucket: no seeks, appends or renames, and it needs a token to open."""

import io
import os

from fsspec import AbstractFileSystem, register_implementation
from fsspec.implementations.local import LocalFileSystem

from horovod_spark_ext.stores.store import FilesystemStore

TOKEN = "the-secret-token"


class _WriteOnce(io.RawIOBase):
    def __init__(self, path):
        self._path, self._data = path, bytearray()

    def writable(self):
        return True

    def write(self, data):
        self._data += data
        return len(data)

    def tell(self):
        return len(self._data)

    def close(self):
        if not self.closed:
            with open(self._path, "wb") as file:
                file.write(self._data)
        super().close()


class SequentialFileSystem(AbstractFileSystem):
    protocol = "sequential"
    root_marker = "/"

    def __init__(self, token=None, **kwargs):
        super().__init__(**kwargs)
        if token != TOKEN:
            raise PermissionError("this file system needs its token")

    def ls(self, path, detail=True, **kwargs):
        return LocalFileSystem().ls(self._strip_protocol(path), detail)

    def info(self, path, **kwargs):
        return LocalFileSystem().info(self._strip_protocol(path))

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def rmdir(self, path):
        os.rmdir(path)

    def _rm(self, path):
        (os.rmdir if os.path.isdir(path) else os.remove)(path)

    def _open(self, path, mode="rb", **kwargs):
        return {"rb": io.FileIO, "wb": _WriteOnce}[mode](path)


register_implementation("sequential", SequentialFileSystem, clobber=True)


class SequentialStore(FilesystemStore):
    """Unpickling it imports this module, which registers the file system on workers too."""

    def __init__(self, folder):
        super().__init__(f"sequential://{folder}", storage_options={"token": TOKEN})
