"""Local files behind an object store's interface, where every request takes 30 ms longer."""

import os
import time
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem, register_implementation
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from horovod_spark_ext.common.store import FilesystemStore

DELAY_SECONDS = 0.03


class _File(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.fs.cat_file(self.path, start, end)

    def _upload_chunk(self, final: bool = False) -> bool:
        if final:
            self.fs.pipe_file(self.path, self.buffer.getvalue())
        return final


class SlowFileSystem(AbstractFileSystem):
    """It makes the requests that s3fs would: opening a file to read it asks for its size."""

    protocol = "slow"
    root_marker = "/"

    def _request(self, path: str) -> str:
        time.sleep(DELAY_SECONDS)
        return self._strip_protocol(path)

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> Any:
        return LocalFileSystem().ls(self._request(path), detail)

    def info(self, path: str, **kwargs: Any) -> Any:
        return LocalFileSystem().info(self._request(path))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        return LocalFileSystem().cat_file(self._request(path), start, end)

    def pipe_file(self, path: str, value: bytes, **kwargs: Any) -> None:
        target = Path(self._request(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(value)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        LocalFileSystem(auto_mkdir=True).cp_file(self._request(path1), self._strip_protocol(path2))

    def _rm(self, path: str) -> None:
        (os.rmdir if os.path.isdir(path) else os.remove)(self._request(path))

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **kwargs: Any) -> _File:
        return _File(self, path, mode, block_size, **kwargs)


register_implementation("slow", SlowFileSystem, clobber=True)


class SlowStore(FilesystemStore):
    """Unpickling it imports this module, which registers the file system on workers too."""

    def __init__(self, folder: str) -> None:
        super().__init__(f"slow://{folder}")
