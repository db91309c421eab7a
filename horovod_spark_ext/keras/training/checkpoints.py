"""A run's checkpoint: a ``.keras`` file that also holds the fit state, history and callbacks' progress."""

# MERGED The files of checkpoint callbacks: the model that one chose, and what each saves at its ``filepath``.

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
import numpy as np
from typing_extensions import Self

from data_loaders.storage import files
from horovod_spark_ext.keras.archive import (
    Archive,
    load_weights,
    pack_arrays,
    read_member,
    read_members,
    saveable,
    unpack_arrays,
    with_members,
)
from horovod_spark_ext.keras.optimizers import GivenRates, LearningRates, applied_optimizers
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.training import resume
from horovod_spark_ext.keras.training.resume import Freezing, Progress
from horovod_spark_ext.runs.record import Run, check_version
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState
from horovod_spark_ext.training.job import Job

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


# Version 2 added "outline", "rates", "loss_scale", "steps_of_fit", "has_chosen", "freezing" and ranks' parts.
# Version 3 added "given_rates", "skipped_steps", "waiting_files" and "waiting_copies".
FORMAT_VERSION = 3
_STATE = f"{STATE_KEY}.json"
_BEST_WEIGHTS = f"{STATE_KEY}.best_weights.npz"
_RANK = f"{STATE_KEY}.rank_"


def state_in(checkpoint: bytes) -> dict[str, Any]:
    """What this package added to a checkpoint. It is empty for a file that another program wrote."""
    state: dict[str, Any] = json.loads(read_member(checkpoint, _STATE) or b"{}")
    return state


class Saved:
    """What the checkpoint that this attempt starts from holds, if there is one."""

    def __init__(self, job: Job) -> None:
        self._run = run = job.run
        self.data = run.read_checkpoint()
        self.state: dict[str, Any] = {}
        # Each rank's own state, if it was taken inside an epoch.
        self.parts: list[bytes] = []
        if self.data is not None:
            self.state = state_in(self.data)
            what = f"The checkpoint of run {run.run_id!r}"
            check_version(what, self.state.get("format_version"), FORMAT_VERSION)
            self.parts = read_members(self.data, _RANK)
        self.dataset = hashlib.sha256(
            f"{job.train_url} {job.reader_options.train.num_rows}".encode()
        ).hexdigest()
        self.is_this_fit = self.state.get("fit_number") == run.fit_number
        self.steps_of_fit: int = self.state.get("steps_of_fit", 0) if self.is_this_fit else 0
        # A best score means nothing on other data, and patience that ran out must not end the next fit too.
        is_same_data = run.repeats_rows or self.state.get("dataset") == self.dataset
        goes_on = bool(self.state) and is_same_data and not self.state.get("stopped")
        self.progress: dict[str, Any] = self.state["callbacks"] if self.is_this_fit or goes_on else {}
        best_weights = read_member(self.data, _BEST_WEIGHTS) if self.data and self.progress else None
        self.best_weights = unpack_arrays(best_weights) if best_weights else {}

    def load_into(self, model: Any, given: GivenRates) -> None:
        if self.data is None:
            return
        with given.loading() as added:
            if outline := self.state.get("outline"):
                outline = outline | {"optimizer_variables": outline["optimizer_variables"] + added}
                if reason := resume.difference(outline, model, may_unfreeze=not self.is_this_fit):
                    raise self._refusal(reason)
            try:
                load_weights(model, self.data)
            except ValueError as error:
                raise self._refusal(f"Keras said: {error}") from error
        self.data = None

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint of run {self._run.run_id!r} does not fit this model and optimizer: {reason}. "
            "Use the ones that the run began with, or another run_id."
        )


class Checkpoints:
    """Rank 0 writes them. Only there does a ``checkpoint_callback`` have its ``chosen``."""

    def __init__(
        self,
        job: Job,
        saved: Saved,
        model: Any,
        given: GivenRates,
        rates: LearningRates,
        precision: Precision,
        callbacks: Sequence[Any],
        chosen: Chosen | None,
        copies: Copies,
        *,
        writes: bool,
    ) -> None:
        self._run, self.saved, self._model = job.run, saved, model
        self._given, self._rates, self._precision = given, rates, precision
        self._writes = writes and job.run.store.saving_runs()
        self.history: dict[str, list[Any]] = saved.state["history"] if saved.is_this_fit else {}
        self.progress = Progress(callbacks)
        self.freezing = Freezing(model, saved.state.get("freezing", {}) if saved.is_this_fit else {})
        self._chosen, self._copies = chosen, copies
        if chosen is not None:
            key = next((key for key, each in self.progress.by_key.items() if each is chosen.chooser), None)
            # A file that an earlier fit left in the run is not this one's, until the callback has saved.
            if key in saved.progress and saved.state.get("has_chosen", True):
                chosen.resume(saved.state.get("waiting_files", ()) if saved.is_this_fit else ())
        # What a callback saves is a plain Keras file too, with the user's own rate and types.
        for method in ("save", "save_weights"):
            setattr(model, method, self._saving()(getattr(model, method)))
        self._loaded: list[tuple[Any, Any]] = []
        if callbacks and (saved.is_this_fit or saved.parts):
            of_optimizers = [each for optimizer in applied_optimizers(model) for each in optimizer.variables]
            self._loaded = [(each, np.array(each.numpy())) for each in (*model.weights, *of_optimizers)]

    def undo_repeated_hooks(self, *, for_good: bool) -> None:
        """Take back what callbacks did to the model on being told of a beginning for the second time."""
        for variable, value in self._loaded:
            variable.assign(value)
        self.progress.restore(self.saved.progress, self.saved.best_weights, self._model)
        self.freezing.restore()
        if for_good:
            self._loaded, self.saved.best_weights = [], {}

    def record(self, logs: Mapping[str, Any]) -> None:
        for name, value in logs.items():
            self.history.setdefault(name, []).append(value)

    @spending("checkpoints")
    def write(self, fit_state: FitState, steps_of_fit: int, parts: Sequence[bytes] = ()) -> None:
        """Inside an epoch it takes the ``parts`` of the ranks."""
        if self._chosen is not None:
            # First, so that no checkpoint records a best score whose model is missing.
            self._chosen.collect()
        self._copies.collect()
        if not self._writes:
            return
        state = {
            "format_version": FORMAT_VERSION,
            "course": fit_state.state_dict(),
            "fit_number": self._run.fit_number,
            "dataset": self.saved.dataset,
            "stopped": fit_state.state_dict()["stopped"],
            "history": self.history,
            "callbacks": self.progress.state(),
            "rates": self._rates.state(),
            "loss_scale": self._precision.state(),
            "steps_of_fit": steps_of_fit,
            "given_rates": self._given.rates,
            "skipped_steps": self._rates.skipped(),
            "has_chosen": self._chosen is not None and self._chosen.is_in_run,
            "waiting_files": [] if self._chosen is None else list(self._chosen.waiting),
            "waiting_copies": list(self._copies.waiting),
            "freezing": self.freezing.state(),
        }
        with self._as_given():
            state["outline"] = resume.outline(self._model) | {"trained": self.freezing.given}
            data = Archive.of(self._model, check=False).data
        members = {_STATE: json.dumps(state).encode()}
        members |= {f"{_RANK}{rank}.npz": part for rank, part in enumerate(parts)}
        if best := self.progress.best_weights():
            members[_BEST_WEIGHTS] = pack_arrays(best)
        self._run.write_checkpoint(with_members(data, members), ends_epoch=not parts)

    def result(self, custom_objects: Mapping[str, Any]) -> Archive:
        """The model to return: the one that ``checkpoint_callback`` last saved, else as training left it."""
        with self._as_given():
            if self._chosen is not None and (path := self._chosen.collect()) is not None:
                self._model.load_weights(path)
            return Archive.of(self._model, custom_objects, check=False)

    @contextmanager
    def _as_given(self) -> Iterator[None]:
        with self._rates.unscaled(), self._precision.undone():
            yield

    @contextmanager
    def _saving(self) -> Iterator[None]:
        with self._as_given(), saveable(self._model):
            yield
