"""A run's checkpoint: a ``.keras`` file that also holds the course, the history and callbacks' progress."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from horovod_spark_ext.keras import likeness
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
from horovod_spark_ext.keras.freezing import Freezing
from horovod_spark_ext.keras.optimizers import LearningRates, applied_optimizers
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.progress import Progress
from horovod_spark_ext.training.course import STATE_KEY, Course
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.run import check_version
from horovod_spark_ext.training.timing import spending

# Version 2 added "outline", "rates", "loss_scale", "steps_of_fit", "has_chosen", "freezing" and ranks' parts.
FORMAT_VERSION = 2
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
        self.dataset = hashlib.sha256(f"{job.train_url} {job.reading.train.num_rows}".encode()).hexdigest()
        self.is_this_fit = self.state.get("fit_number") == run.fit_number
        self.steps_of_fit: int = self.state.get("steps_of_fit", 0) if self.is_this_fit else 0
        # A best score means nothing on other data, and patience that ran out must not end the next fit too.
        goes_on = self.state.get("dataset") == self.dataset and not self.state.get("stopped")
        self.progress: dict[str, Any] = self.state["callbacks"] if self.is_this_fit or goes_on else {}
        best_weights = read_member(self.data, _BEST_WEIGHTS) if self.data and self.progress else None
        self.best_weights = unpack_arrays(best_weights) if best_weights else {}

    def load_into(self, model: Any) -> None:
        if self.data is None:
            return
        outline = self.state.get("outline")
        if outline and (reason := likeness.difference(outline, model, may_unfreeze=not self.is_this_fit)):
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
    """Rank 0 writes them. ``chooser`` is the ``checkpoint_callback``, whose file goes in ``folder``."""

    def __init__(
        self,
        job: Job,
        saved: Saved,
        model: Any,
        rates: LearningRates,
        precision: Precision,
        callbacks: Sequence[Any],
        chooser: Any,
        folder: Path | None,
    ) -> None:
        self._run, self.saved, self._model = job.run, saved, model
        self._rates, self._precision = rates, precision
        self._writes = folder is not None and job.run.store.saving_runs()
        self.history: dict[str, list[Any]] = saved.state["history"] if saved.is_this_fit else {}
        self.progress = Progress(callbacks)
        self.freezing = Freezing(model, saved.state.get("freezing", {}) if saved.is_this_fit else {})
        self._chosen: Path | None = None
        self._copied: bytes | None = None
        if folder is not None and chooser is not None:
            self._place(chooser, folder)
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
    def write(self, course: Course, steps_of_fit: int, parts: Sequence[bytes] = ()) -> None:
        """Inside an epoch it takes the ``parts`` of the ranks."""
        if not self._writes:
            return
        # First, so that no checkpoint records a best score whose model is missing.
        self._copy_chosen()
        state = {
            "format_version": FORMAT_VERSION,
            "course": course.state(),
            "fit_number": self._run.fit_number,
            "dataset": self.saved.dataset,
            "stopped": course.state()["stopped"],
            "history": self.history,
            "callbacks": self.progress.state(),
            "rates": self._rates.state(),
            "loss_scale": self._precision.state(),
            "steps_of_fit": steps_of_fit,
            "has_chosen": self._copied is not None,
            "freezing": self.freezing.state(),
        }
        with self._as_given():
            state["outline"] = likeness.outline(self._model) | {"trained": self.freezing.given}
            data = Archive.of(self._model, check=False).data
        members = {_STATE: json.dumps(state).encode()}
        members |= {f"{_RANK}{rank}.npz": part for rank, part in enumerate(parts)}
        if best := self.progress.best_weights():
            members[_BEST_WEIGHTS] = pack_arrays(best)
        self._run.write_checkpoint(with_members(data, members), ends_epoch=not parts)

    def result(self, custom_objects: Mapping[str, Any]) -> Archive:
        """The model to return: the one that ``checkpoint_callback`` last saved, else as training left it."""
        with self._as_given():
            if self._chosen is not None and self._chosen.exists():
                self._model.load_weights(self._chosen)
            return Archive.of(self._model, custom_objects, check=False)

    def _place(self, chooser: Any, folder: Path) -> None:
        weights_only = getattr(chooser, "save_weights_only", False)
        self._chosen = folder / ("best.weights.h5" if weights_only else "best.keras")
        # ModelCheckpoint formats its path.
        chooser.filepath = str(self._chosen).replace("{", "{{").replace("}", "}}")
        key = next((key for key, each in self.progress.by_key.items() if each is chooser), None)
        # A file that an earlier fit left in the run is not this one's, until the callback has saved.
        goes_on = key in self.saved.progress and self.saved.state.get("has_chosen", True)
        if goes_on and (data := self._run.read(self._chosen.name)) is not None:
            self._chosen.write_bytes(data)
            self._copied = hashlib.sha256(data).digest()

    @contextmanager
    def _as_given(self) -> Iterator[None]:
        with self._rates.unscaled(), self._precision.undone():
            yield

    @contextmanager
    def _saving(self) -> Iterator[None]:
        with self._as_given(), saveable(self._model):
            yield

    def _copy_chosen(self) -> None:
        if self._chosen is not None and self._chosen.exists():
            data = self._chosen.read_bytes()
            if (digest := hashlib.sha256(data).digest()) != self._copied:
                self._run.write(self._chosen.name, data)
                self._copied = digest
