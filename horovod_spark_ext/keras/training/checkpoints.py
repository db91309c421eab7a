"""Writes a run's checkpoints, and brings the files that checkpoint callbacks save to the driver."""

from __future__ import annotations

import glob
import hashlib
import json
import logging
import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from typing_extensions import Self

from data_loaders.storage import files
from horovod_spark_ext.keras.archive import Archive, pack_arrays, saveable, with_members
from horovod_spark_ext.keras.optimizers import LearningRates
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.training import resume
from horovod_spark_ext.keras.training.compatibility import outline
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.training.fit_state import FitState

logger = logging.getLogger(__name__)
# The run's folder for files that are on their way from another host to the driver.
_FOLDER = "checkpoint_callback"


class Checkpoints:
    """Writes the run's checkpoints on rank 0. Only that rank has a ``selected`` model."""

    def __init__(
        self,
        run: Run,
        saved: resume.SavedCheckpoint,
        model: Any,
        rates: LearningRates,
        precision: Precision,
        callbacks: Sequence[Any],
        selected: SelectedModel | None,
        copies: CopiedFiles,
    ) -> None:
        self._run, self.saved, self._model = run, saved, model
        self._rates, self._precision, self._selected, self._copies = rates, precision, selected, copies
        self.history: dict[str, list[Any]] = saved.this_fit.get("history", {})
        self.callback_state = resume.CallbackState(model, callbacks, saved)
        # A model that an earlier fit left in the run counts only if the callback's best score carries over.
        if selected is not None and saved.state.get("has_chosen", True):
            by_key = self.callback_state.by_key
            if any(by_key.get(key) is selected.callback for key in saved.callbacks):
                selected.resume(saved.this_fit.get("waiting_files", ()))
        # What a callback saves is a plain Keras file too, with the user's own rate and types.
        for method in ("save", "save_weights"):
            setattr(model, method, self._saving()(getattr(model, method)))

    def record(self, logs: Mapping[str, Any]) -> None:
        for name, value in logs.items():
            self.history.setdefault(name, []).append(value)

    @spending("checkpoints")
    def write(self, fit_state: FitState, steps_of_fit: int, rank_states: Sequence[bytes] = ()) -> None:
        """Write a checkpoint. Only one inside an epoch has ``rank_states``."""
        if self._selected is not None:
            # This comes first, so that no checkpoint records a best score whose model is missing.
            self._selected.collect()
        self._copies.collect()
        if worker_context.rank() != 0 or not self._run.store.saving_runs():
            return
        position = fit_state.state_dict()
        state = {
            "format_version": resume.FORMAT_VERSION,
            "course": position,
            "fit_number": self._run.fit_number,
            "dataset": self.saved.dataset,
            "stopped": position["stopped"],
            "history": self.history,
            "steps_of_fit": steps_of_fit,
            "has_chosen": self._selected is not None and self._selected.is_in_run,
            "waiting_files": [] if self._selected is None else list(self._selected.waiting),
            "waiting_copies": list(self._copies.waiting),
        }
        state |= self.callback_state.state_dict() | self._rates.state_dict() | self._precision.state_dict()
        with self._as_given():
            state["outline"] = outline(self._model) | {"trained": self.callback_state.trained}
            data = Archive.of(self._model, check=False).data
        members = {resume.STATE_MEMBER: json.dumps(state).encode()}
        members |= {f"{resume.RANK_MEMBER}{rank}.npz": each for rank, each in enumerate(rank_states)}
        if best := self.callback_state.best_weights():
            members[resume.BEST_WEIGHTS_MEMBER] = pack_arrays(best)
        self._run.write_checkpoint(with_members(data, members), ends_epoch=not rank_states)

    def result(self, custom_objects: Mapping[str, Any]) -> Archive:
        """The model to return: the one that ``checkpoint_callback`` last saved, else as training left it."""
        with self._as_given():
            if self._selected is not None and (path := self._selected.collect()) is not None:
                self._model.load_weights(path)
            return Archive.of(self._model, custom_objects, check=False)

    @contextmanager
    def _as_given(self) -> Iterator[None]:
        with self._rates.unscaled(), self._precision.disabled():
            yield

    @contextmanager
    def _saving(self) -> Iterator[None]:
        with self._as_given(), saveable(self._model):
            yield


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
    def of(cls, callback: Any) -> Self | None:
        if not getattr(callback, "filepath", None):
            return None
        path = os.fspath(callback.filepath)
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
        """On the driver, write the ``SelectedModel.waiting`` of a worker on another host."""
        for name, held in waiting.items():
            if (data := held or run.read(f"{_FOLDER}/{name}")) is not None:
                self.write(name, data)

    def fetch_copies(self, run: Run, waiting: Mapping[str, bytes | None]) -> None:
        """Write ``CopiedFiles.waiting``. The path may be meant for executors, so a failure only warns."""
        for name, held in waiting.items():
            key, _, own_name = name.partition("/")
            if key == self.key and (data := held or run.read(f"{_FOLDER}/{name}")) is not None:
                try:
                    self.write(own_name, data)
                except OSError as error:
                    logger.warning("A ModelCheckpoint's file stays on rank 0's host: %s", error)


class SelectedModel:
    """Makes ``checkpoint_callback`` save in rank 0's temporary ``folder``, and passes those files on.

    ``waiting`` has the files that the driver must write, by name. None stands for one that is in the run.
    """

    def __init__(self, run: Run, callback: Any, folder: Path, destination: Destination | None) -> None:
        self._run, self.callback, self._destination = run, callback, destination
        self._folder = folder / _FOLDER
        suffix = ".weights.h5" if getattr(callback, "save_weights_only", False) else ".keras"
        if suffix == ".keras" and destination is not None and destination.pattern.endswith(".h5"):
            suffix = ".h5"  # Keras tells the older format by the file's name.
        self._path = folder / f"best{suffix}"
        self._folder.mkdir()
        name = self._path.name if destination is None else destination.pattern
        callback.filepath = f"{_escaped(str(self._folder))}/{name}"
        self._seen: dict[Path, int] = {}
        self._latest: Path | None = None
        self._digest_in_run: bytes | None = None
        self.waiting: dict[str, bytes | None] = {}

    @property
    def is_in_run(self) -> bool:
        return self._digest_in_run is not None

    def resume(self, waiting: Iterable[str]) -> None:
        """Start from the model that the callback had selected at the run's checkpoint."""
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
            self._run.write(f"{_FOLDER}/{name}", data)
            self.waiting[name] = None if self._run.store.saving_runs() else data


class CopiedFiles:
    """Copies the files of the ``ModelCheckpoint``s in ``callbacks`` from rank 0's host to the driver's.

    The callbacks still write for themselves, since another one may read what they have just saved.
    ``waiting`` is as in ``SelectedModel``, and each name in it begins with its ``Destination.key``.
    """

    def __init__(self, run: Run, savers: Sequence[tuple[Any, Destination]], waiting: Iterable[str]) -> None:
        self._run = run
        self._places: list[tuple[str, Path, str]] = []
        for callback, destination in savers:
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
            self._run.write(f"{_FOLDER}/{name}", data := path.read_bytes())
            self.waiting[name] = None if self._run.store.saving_runs() else data

    def _files(self) -> set[tuple[str, Path, int]]:
        return {
            (f"{key}/{path.relative_to(folder).as_posix()}", path, path.stat().st_mtime_ns)
            for key, folder, pattern in self._places
            for path in folder.glob(pattern)
            if path.is_file()
        }


def _escaped(folder: str) -> str:
    """Escape braces, since a callback calls ``format`` on its path."""
    return folder.replace("{", "{{").replace("}", "}}")


def _machine() -> tuple[Any, ...]:
    """Identify this file system. Containers may share a host's name, but not its root folder."""
    root = os.stat("/")
    return socket.gethostname(), os.getuid(), root.st_dev, root.st_ino
