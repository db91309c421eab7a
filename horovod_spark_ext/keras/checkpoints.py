"""A run's checkpoint: a ``.keras`` file that also holds the course, the history and callbacks' progress."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras.archive import Archive, load_weights, read_member, saveable, with_members
from horovod_spark_ext.keras.optimizers import LearningRates
from horovod_spark_ext.training.course import STATE_KEY, Course
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.run import check_version

FORMAT_VERSION = 1
_STATE = f"{STATE_KEY}.json"
_BEST_WEIGHTS = f"{STATE_KEY}.best_weights.npz"

# Keras's callbacks forget these in on_train_begin.
_PROGRESS = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")
_WITH_PROGRESS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)


class Saved:
    """What the run's checkpoint holds, if it has one."""

    def __init__(self, job: Job) -> None:
        self._run = run = job.run
        self.data = run.read(run.checkpoint_name)
        self.state: dict[str, Any] = {}
        if self.data is not None:
            self.state = json.loads(read_member(self.data, _STATE) or b"{}")
            what = f"The checkpoint of run {run.run_id!r}"
            check_version(what, self.state.get("format_version"), FORMAT_VERSION)
        self.dataset = hashlib.sha256(f"{job.train_url} {job.reading.train.num_rows}".encode()).hexdigest()
        self.is_this_fit = self.state.get("fit_number") == run.fit_number
        # A best score means nothing on other data, and patience that ran out must not end the next fit too.
        goes_on = self.state.get("dataset") == self.dataset and not self.state.get("stopped")
        self.progress: dict[str, Any] = self.state["callbacks"] if self.is_this_fit or goes_on else {}
        self._best_weights = read_member(self.data, _BEST_WEIGHTS) if self.data and self.progress else None

    def load_into(self, model: Any) -> None:
        if self.data is None:
            return
        try:
            load_weights(model, self.data)
        except ValueError as error:
            raise ValueError(
                f"The checkpoint of run {self._run.run_id!r} does not fit this model and optimizer. Use the "
                f"ones that the run began with, or another run_id. Keras said: {error}"
            ) from error
        self.data = None

    def best_weights(self, key: str, model: Any) -> list[Any] | None:
        with np.load(io.BytesIO(self._best_weights or _npz({}))) as arrays:
            names = [f"{key} {index}" for index in range(len(model.weights))]
            return [arrays[name] for name in names] if names and names[0] in arrays else None


class Checkpoints:
    """Rank 0 writes them. ``chooser`` is the ``checkpoint_callback``, whose file goes in ``folder``."""

    def __init__(
        self,
        job: Job,
        saved: Saved,
        model: Any,
        rates: LearningRates,
        callbacks: Sequence[Any],
        chooser: Any,
        folder: Path | None,
    ) -> None:
        self._run, self._saved, self._model, self._rates = job.run, saved, model, rates
        self._writes = folder is not None
        self.history: dict[str, list[Any]] = saved.state["history"] if saved.is_this_fit else {}
        self._tracked = _by_key(callbacks)
        self._chosen: Path | None = None
        self._copied: bytes | None = None
        if folder is not None and chooser is not None:
            self._chosen = folder / ("best.weights.h5" if _weights_only(chooser) else "best.keras")
            # ModelCheckpoint formats its path.
            chooser.filepath = str(self._chosen).replace("{", "{{").replace("}", "}}")
            goes_on = any(each is chooser and key in saved.progress for key, each in self._tracked.items())
            if goes_on and (data := self._run.read(self._chosen.name)) is not None:
                self._chosen.write_bytes(data)
                self._copied = hashlib.sha256(data).digest()
        # What a callback saves is a plain Keras file too, with the rate that the user would set.
        for method in ("save", "save_weights"):
            setattr(model, method, self._saving()(getattr(model, method)))

    def restore_callbacks(self) -> None:
        for key, callback in self._tracked.items():
            for name, value in self._saved.progress.get(key, {}).items():
                setattr(callback, name, value)
            if getattr(callback, "restore_best_weights", False):
                callback.best_weights = self._saved.best_weights(key, self._model)

    def end_epoch(self, course: Course, logs: Mapping[str, Any]) -> None:
        for name, value in logs.items():
            self.history.setdefault(name, []).append(value)
        if not (self._writes and self._run.store.saving_runs()):
            return
        # First, so that no checkpoint records a best score whose model is missing.
        self._copy_chosen()
        state = {
            "format_version": FORMAT_VERSION,
            "course": course.state(),
            "fit_number": self._run.fit_number,
            "dataset": self._saved.dataset,
            "stopped": course.state()["stopped"],
            "history": self.history,
            "callbacks": {key: _progress(each) for key, each in self._tracked.items()},
        }
        members = {_STATE: json.dumps(state).encode()}
        best = {
            f"{key} {index}": weights
            for key, each in self._tracked.items()
            for index, weights in enumerate(getattr(each, "best_weights", None) or ())
        }
        if best:
            members[_BEST_WEIGHTS] = _npz(best)
        with self._rates.unscaled():
            data = Archive.of(self._model, check=False).data
        self._run.write(self._run.checkpoint_name, with_members(data, members))

    def result(self, custom_objects: Mapping[str, Any]) -> Archive:
        """The model to return: the one that ``checkpoint_callback`` last saved, else as training left it."""
        with self._rates.unscaled():
            if self._chosen is not None and self._chosen.exists():
                self._model.load_weights(self._chosen)
            return Archive.of(self._model, custom_objects, check=False)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        with self._rates.unscaled(), saveable(self._model):
            yield

    def _copy_chosen(self) -> None:
        if self._chosen is not None and self._chosen.exists():
            data = self._chosen.read_bytes()
            if (digest := hashlib.sha256(data).digest()) != self._copied:
                self._run.write(self._chosen.name, data)
                self._copied = digest


def _by_key(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Keys by which a later fit knows a callback, even if others were added."""
    tracked: dict[str, Any] = {}
    for each in callbacks:
        if isinstance(each, _WITH_PROGRESS):
            key = f"{type(each).__name__} {each.monitor} {each.mode}"
            while key in tracked:
                key += "+"
            tracked[key] = each
    return tracked


def _progress(callback: Any) -> dict[str, Any]:
    values = {name: getattr(callback, name, None) for name in _PROGRESS}
    return {name: np.asarray(value).item() for name, value in values.items() if value is not None}


def _weights_only(callback: Any) -> bool:
    return bool(getattr(callback, "save_weights_only", False))


def _npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
