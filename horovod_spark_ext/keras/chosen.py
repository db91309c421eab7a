"""The files of ``checkpoint_callback``: the model that it chose, and the copies at its own ``filepath``."""

from __future__ import annotations

import hashlib
import os
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from typing_extensions import Self

from horovod_spark_ext.stores import files
from horovod_spark_ext.training.run import Run

# The run's folder for files that are on their way from another host to the driver.
FOLDER = "checkpoint_callback"


@dataclass(frozen=True)
class Destination:
    """A callback's ``filepath``, as the driver sees it.

    Attributes:
        folder: The part before any field that the callback fills in: an absolute path or a URL.
        pattern: The rest.
        machine: What tells the driver's file system from an executor's.
    """

    folder: str
    pattern: str
    machine: tuple[Any, ...]

    @classmethod
    def of(cls, chooser: Any) -> Self | None:
        if not getattr(chooser, "filepath", None):
            return None
        path = os.fspath(chooser.filepath)
        end = path.partition("{")[0].rfind("/") + 1
        folder = path[:end] if "://" in path else os.path.join(os.path.abspath(path[:end]), "")
        return cls(folder, path[end:], _machine())

    def write(self, name: str, data: bytes) -> None:
        path = self.folder + name
        fs, path = fsspec.core.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)
        files.write_bytes(fs, path, data)

    def fetch(self, run: Run, waiting: Mapping[str, bytes | None]) -> None:
        """On the driver, write the ``Chosen.waiting`` of a worker on another host."""
        for name, held in waiting.items():
            if (data := held or run.read(f"{FOLDER}/{name}")) is not None:
                self.write(name, data)


class Chosen:
    """Points ``chooser`` at rank 0's temporary ``folder``, and passes on what it saves there.

    Attributes:
        waiting: By name, the files that the driver must write. None stands for one that is in the run.
    """

    def __init__(self, run: Run, chooser: Any, folder: Path, destination: Destination | None) -> None:
        self._run, self.chooser, self._destination = run, chooser, destination
        self._folder = folder / FOLDER
        suffix = ".weights.h5" if getattr(chooser, "save_weights_only", False) else ".keras"
        if suffix == ".keras" and destination is not None and destination.pattern.endswith(".h5"):
            suffix = ".h5"  # Keras tells the older format by the file's name.
        self._path = folder / f"best{suffix}"
        self._folder.mkdir()
        escaped = str(self._folder).replace("{", "{{").replace("}", "}}")  # The callback formats its path.
        chooser.filepath = f"{escaped}/{self._path.name if destination is None else destination.pattern}"
        self._seen: dict[Path, int] = {}
        self._latest: Path | None = None
        self._digest_in_run: bytes | None = None
        self.waiting: dict[str, bytes | None] = {}

    @property
    def is_in_run(self) -> bool:
        return self._digest_in_run is not None

    def resume(self, waiting: Iterable[str]) -> None:
        """Go on from the model that the callback had chosen at the run's checkpoint."""
        self.waiting = dict.fromkeys(waiting)
        # Checkpoints of format version 2 had no file in the older format.
        older = [self._path.with_name("best.keras")] if self._path.name == "best.h5" else []
        for path in (self._path, *older):
            if (data := self._run.read(path.name)) is not None:
                path.write_bytes(data)
                self._latest, self._digest_in_run = path, hashlib.sha256(data).digest()
                return

    def collect(self) -> Path | None:
        """Pass on the files that are new since the last call, and return the one that was saved last."""
        times = {each: each.stat().st_mtime_ns for each in self._folder.rglob("*") if each.is_file()}
        new = sorted((each for each in times if times[each] != self._seen.get(each)), key=times.__getitem__)
        self._seen = times
        for path in new:
            self._latest, data = path, path.read_bytes()
            self._deliver(path.relative_to(self._folder).as_posix(), data)
            if path is new[-1] and (digest := hashlib.sha256(data).digest()) != self._digest_in_run:
                self._run.write(self._path.name, data)
                self._digest_in_run = digest
        return self._latest

    def _deliver(self, name: str, data: bytes) -> None:
        if self._destination is None:
            return
        if self._destination.machine == _machine():
            self._destination.write(name, data)
            self.waiting.pop(name, None)
        else:
            self._run.write(f"{FOLDER}/{name}", data)
            self.waiting[name] = None if self._run.store.saving_runs() else data


def _machine() -> tuple[Any, ...]:
    """Containers may share a host's name, but not its root folder."""
    root = os.stat("/")
    return socket.gethostname(), os.getuid(), root.st_dev, root.st_ino
