"""The files of checkpoint callbacks: the model that one chose, and what each saves at its ``filepath``."""

from __future__ import annotations

import glob
import hashlib
import logging
import os
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from typing_extensions import Self

from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.stores import files

logger = logging.getLogger(__name__)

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

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.folder}{self.pattern}".encode()).hexdigest()[:8]

    def write(self, name: str, data: bytes) -> None:
        path = self.folder + name
        fs, path = fsspec.core.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)
        files.write_bytes(fs, path, data)

    def fetch(self, run: Run, waiting: Mapping[str, bytes | None]) -> None:
        """On the driver, write the ``Chosen.waiting`` of a worker on another host."""
        for name, held in waiting.items():
            if (data := held or run.read(f"{FOLDER}/{name}")) is not None:
                self.write(name, data)

    def fetch_copies(self, run: Run, waiting: Mapping[str, bytes | None]) -> None:
        """The same for ``Copies.waiting``. The path may be meant for the executors, so it may fail here."""
        for name, held in waiting.items():
            key, _, own_name = name.partition("/")
            if key == self.key and (data := held or run.read(f"{FOLDER}/{name}")) is not None:
                try:
                    self.write(own_name, data)
                except OSError as error:
                    logger.warning("A ModelCheckpoint's file stays on rank 0's host: %s", error)


class Copies:
    """Brings the files of the ``ModelCheckpoint``s in ``callbacks`` to the driver's side, from rank 0.

    They still write for themselves, since another callback may read what they have just saved.

    Attributes:
        waiting: As in ``Chosen``. Each name begins with its ``Destination.key``.
    """

    def __init__(
        self, run: Run, callbacks: Sequence[tuple[Any, Destination]], waiting: Iterable[str]
    ) -> None:
        self._run = run
        self._places: list[tuple[str, Path, str]] = []
        for callback, destination in callbacks:
            if "://" in destination.folder:
                continue
            if destination.machine == _machine():  # The worker's working folder may not be the driver's.
                callback.filepath = _escaped(destination.folder) + destination.pattern
            else:
                folder = Path(os.fspath(callback.filepath).removesuffix(destination.pattern)).absolute()
                pattern = re.sub(r"(\{.*?\})+", "*", glob.escape(destination.pattern))
                self._places.append((destination.key, folder, pattern))
        self._seen = self._files()
        self.waiting: dict[str, bytes | None] = dict.fromkeys(waiting)

    def collect(self) -> None:
        seen, self._seen = self._seen, self._files()
        for name, path, _ in self._seen - seen:
            self._run.write(f"{FOLDER}/{name}", data := path.read_bytes())
            self.waiting[name] = None if self._run.store.saving_runs() else data

    def _files(self) -> set[tuple[str, Path, int]]:
        return {
            (f"{key}/{path.relative_to(folder).as_posix()}", path, path.stat().st_mtime_ns)
            for key, folder, pattern in self._places
            for path in folder.glob(pattern)
            if path.is_file()
        }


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
        name = self._path.name if destination is None else destination.pattern
        chooser.filepath = f"{_escaped(str(self._folder))}/{name}"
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


def _escaped(folder: str) -> str:
    """A callback formats its path."""
    return folder.replace("{", "{{").replace("}", "}}")


def _machine() -> tuple[Any, ...]:
    """Containers may share a host's name, but not its root folder."""
    root = os.stat("/")
    return socket.gethostname(), os.getuid(), root.st_dev, root.st_ino
