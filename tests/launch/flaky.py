"""A file system that is down for a while on request, in every process. Importing this is cheap."""

import errno
import time
from pathlib import Path

from fsspec import register_implementation

from tests.launch.jobs import SequentialFileSystem

OPTIONS = {"token": "open-sesame"}


def go_down(folder, seconds):
    """For the launches in ``folder / "mail"``."""
    Path(folder, "draft").write_text(str(time.time() + seconds))
    Path(folder, "draft").rename(Path(folder, "down-until"))


class FlakyFileSystem(SequentialFileSystem):
    protocol = "flaky"

    def _check(self, path):
        mark = Path(path.partition("/mail")[0], "down-until")
        if mark.exists() and time.time() < float(mark.read_text()):
            raise OSError(errno.EIO, "The store is down", path)

    def _open(self, path, mode="rb", **kwargs):
        self._check(path)
        return super()._open(path, mode)

    def ls(self, path, detail=True, **kwargs):
        self._check(path)
        return super().ls(path, detail)


register_implementation("flaky", FlakyFileSystem, clobber=True)
