"""A run's checkpoint: a ``.keras`` file that also holds the fit state, history and callbacks' progress."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from horovod_spark_ext.keras.chosen import Chosen, Copies
from horovod_spark_ext.keras.freezing import Freezing
from horovod_spark_ext.keras.optimizers import GivenRates, LearningRates, applied_optimizers
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.progress import Progress
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState
from horovod_spark_ext.training.job import Job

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
                if reason := likeness.difference(outline, model, may_unfreeze=not self.is_this_fit):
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
