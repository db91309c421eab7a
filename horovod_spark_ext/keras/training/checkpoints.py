"""Reads and writes a run's checkpoints, and brings the files that checkpoint callbacks save to the driver.

A checkpoint is a ``.keras`` file with more members: the fit's state as JSON, the best weights so far and,
if it was taken inside an epoch, each rank's own state.
"""

from __future__ import annotations

import glob
import hashlib
import itertools
import json
import logging
import math
import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import keras

from data_loaders.storage import files
from horovod_spark_ext.keras import archive, internals
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.callbacks import UserCallbacks
from horovod_spark_ext.keras.configs import layers_in, saveable, snapshot, untraced
from horovod_spark_ext.keras.optimizers import (
    LearningRates,
    applied_optimizers,
    averaged_optimizers,
    inner_optimizers,
)
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.training.best_weights import BestWeights
from horovod_spark_ext.keras.training.replicas import Replicas
from horovod_spark_ext.runs.history import History
from horovod_spark_ext.runs.record import Run, check_version
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState, random_state, set_random_state
from horovod_spark_ext.training.job import Job

logger = logging.getLogger(__name__)

# Version 2 added "outline", "rates", "loss_scale", "steps_of_fit", "has_chosen", "freezing" and rank states.
# Version 3 added "given_rates", "skipped_steps", "waiting_files" and "waiting_copies".
# Version 4 has "logged", "recent_logs" and "earlier_logs" in place of "history".
# Version 5 added the member that `BestWeights` keeps.
FORMAT_VERSION = 5
_STATE_MEMBER = f"{STATE_KEY}.json"
_BEST_WEIGHTS_MEMBER = f"{STATE_KEY}.best_weights.npz"
_RANK_MEMBER = f"{STATE_KEY}.rank_"
# The run's folder for files that are on their way from another host to the driver.
_FOLDER = "checkpoint_callback"


def state_in(checkpoint: bytes) -> dict[str, Any]:
    """What this package added to a checkpoint. It is empty for a file that another program wrote."""
    return dict(json.loads(archive.read_member(checkpoint, _STATE_MEMBER) or b"{}"))


class Checkpoints:
    """Resumes a fit from the run's checkpoint, if it has one, and writes the later checkpoints on rank 0.

    Once the model is built, call ``load_weights``. Rank 0 then calls ``follow_files``.

    Attributes:
        this_fit: The checkpoint's state if this attempt finishes the fit that wrote it, and otherwise empty.
        rank_states: What a checkpoint inside an epoch holds for each rank, until ``load_rank_state``.
    """

    def __init__(self, job: Job, replicas: Replicas) -> None:
        self._job, self._run, self._replicas, self._model = job, job.run, replicas, replicas.model
        self._title = f"The checkpoint of run {job.run.run_id!r}"
        self._data = job.run.read_checkpoint()
        self._state = state_in(self._data) if self._data else {}
        if self._data is not None:
            check_version(self._title, self._state.get("format_version"), FORMAT_VERSION)
        self.fit_state = FitState(job, replicas.collectives, self._state.get("course"))
        self.best_weights = BestWeights(replicas, self.fit_state, self._data)
        self.this_fit = self._state if self._state.get("fit_number") == job.run.fit_number else {}
        self.rank_states = archive.read_members(self._data, _RANK_MEMBER) if self._data else []
        recent = self.this_fit.get("recent_logs") or _by_epoch(self.this_fit.get("history", {}))
        self._logs = History(job.run, recent, self.this_fit.get("earlier_logs"), writes=replicas.rank == 0)
        self._logged = set(self.history)
        self.steps_of_fit: int = self.this_fit.get("steps_of_fit", 0)
        rows = job.reader_options.train.num_rows
        self._dataset = hashlib.sha256(f"{job.train_url} {rows}".encode()).hexdigest()
        self._selected: SelectedModel | None = None
        self._copies: list[SavedFiles] = []

    @property
    def history(self) -> dict[str, list[Any]]:
        """This fit's logs by name, as Keras's ``History`` has them."""
        history: dict[str, list[Any]] = {}
        for name, value in (item for epoch in self._logs.epochs for item in epoch.items()):
            history.setdefault(name, []).append(value)
        return history

    def load_weights(self, callbacks: UserCallbacks, batch: Any) -> None:
        """Load the model's and optimizers' variables, scale the rates, and make all ranks' weights equal.

        Raises:
            ValueError: If the checkpoint is of another model or optimizer.
        """
        model, state = self._model, self._state
        self._callbacks, self._callback_state = callbacks, self._saved_callback_state()
        self.rates = LearningRates(model, self._job.lr_scale, state)
        if self._needs_a_step():
            # A train_step that is a tf.function would keep this step's graph, which averages nothing.
            with internals.replaced(model, "train_step", untraced(model, "train_step")):
                model.train_on_batch(*batch)  # Loading undoes it.
        # This calls the model, which changes a stateful layer, so it comes before loading.
        self._precision = Precision(model, self._job.mixed_precision, batch[0])
        if self._data is not None:
            with self._precision.disabled(), self.rates.loading() as added:
                self._load_archive(self._data, added)
        self._data = None
        self._precision.load_state_dict(state)
        has_logged_rate = not {"learning_rate", "lr"}.isdisjoint(
            state.get("logged", state.get("history", ()))
        )
        may_have_moved = has_logged_rate or callbacks.may_set_rates
        self.rates.load_state_dict(state, self.fit_state.lr_factor, may_have_moved=may_have_moved)
        self._replicas.broadcast_weights()
        self.fit_state.timer.weight_bytes = 4 * sum(math.prod(each.shape) for each in model.weights)

        self._trained = [bool(each.trainable) for each in model.weights]  # The optimizer is built for these.
        optimizers = [each for outer in applied_optimizers(model) for each in outer.variables]
        repeats_hooks = callbacks.on_this_rank and (self.this_fit or self.rank_states)
        self._restore_variables = snapshot([*model.weights, *optimizers] if repeats_hooks else [])
        # What a callback saves is a plain Keras file too, with the user's own rate and types.
        for method in ("save", "save_weights"):
            setattr(model, method, self._saving()(getattr(model, method)))

    def _saved_callback_state(self) -> dict[str, Any]:
        # A best score means nothing on other data, and patience that ran out must not end the next fit too.
        if (is_same_data := self._run.repeats_rows) is None:
            is_same_data = self._state.get("dataset") == self._dataset
        if self._data is None or not (self.this_fit or (is_same_data and not self._state.get("stopped"))):
            return {}
        best = archive.read_member(self._data, _BEST_WEIGHTS_MEMBER)
        state = {"callbacks": self._state["callbacks"], "freezing": self.this_fit.get("freezing")}
        return state | {"best_weights": archive.unpack_arrays(best) if best else {}}

    def _needs_a_step(self) -> bool:
        """Whether the checkpoint has variables of optimizers or metrics that only ``train_step`` builds."""
        if self._data is not None and not all(each.built for each in averaged_optimizers(self._model)):
            return True
        next_metric = f"metric {len(self._replicas.metric_variables())}"
        return bool(self.rank_states) and next_metric in archive.unpack_arrays(self.rank_states[0])

    def _load_archive(self, data: bytes, added_variables: int) -> None:
        if saved := self._state.get("outline"):  # Keras's loading ignores many differences.
            saved = saved | {"optimizer_variables": saved["optimizer_variables"] + added_variables}
            if reason := _difference(saved, _outline(self._model), may_unfreeze=not self.this_fit):
                raise self._refusal(reason)
        try:
            with archive.local_file(data) as path:
                self._model.load_weights(path)
        except ValueError as error:
            raise self._refusal(f"Keras said: {error}") from error

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._title} does not fit this model and optimizer: {reason}. "
            "Use the ones that the run began with, or another run_id."
        )

    def follow_files(self, saved_files: Mapping[int, SavedFiles], folder: Path) -> None:
        """Pass on what the callbacks at these indices save from now on. ``folder`` is a temporary one."""
        for index, each in saved_files.items():
            callback = self._callbacks.all[index]
            if not isinstance(each, SelectedModel):
                each.follow(callback, self.this_fit.get("waiting_copies", ()))
                self._copies.append(each)
                continue
            self._selected = each
            each.redirect(callback, folder)
            # A model that an earlier fit left in the run counts only if its best score carries over.
            resumed = map(self._callbacks.by_key.get, self._callback_state.get("callbacks", ()))
            if self._state.get("has_chosen", True) and any(other is callback for other in resumed):
                each.resume(self._run, self.this_fit.get("waiting_files", ()))

    def undo_repeated_hooks(self) -> None:
        """Load the saved state over what a repeated ``on_train_begin`` or ``on_epoch_begin`` has done."""
        self._restore_variables()
        self._callbacks.load_state_dict(self._callback_state)

    def load_rank_state(self) -> None:
        """Call it before an epoch's first step. It ends the resuming, and frees the copies of the weights."""
        states, self.rank_states = self.rank_states, []
        self._restore_variables, self._callback_state = snapshot([]), {}
        if len(states) == self._replicas.size:
            self._replicas.load_state_dict(archive.unpack_arrays(states[self._replicas.rank]))
        elif states:
            self._replicas.load_resized_state([archive.unpack_arrays(each) for each in states])

    def add_logs(self, logs: dict[str, Any]) -> None:
        """Record an epoch's logs. Call it before the epoch's checkpoint."""
        self._logs.append(logs)
        self._logged.update(logs)

    def write(self, *, ends_epoch: bool, step_logs: dict[str, Any] | None = None) -> None:
        """Write a checkpoint. All ranks must call it. One after an epoch's last step has that step's logs."""
        self._step_logs = step_logs
        with self.fit_state.checkpointing():
            self._write(ends_epoch=ends_epoch)

    def _write(self, *, ends_epoch: bool) -> None:
        own = None if ends_epoch else archive.pack_arrays(self._replicas.state_dict())
        rank_states = [] if own is None else self._replicas.collectives.allgather_object(own)
        if self._replicas.rank == 0:
            state = random_state()  # A layer's get_config may draw, and the other ranks do not call it.
            with spending("checkpoints"):
                # The files come first, so that no checkpoint records a best score whose model is missing.
                for each in filter(None, [self._selected, *self._copies]):
                    each.collect(self._run)
                if self._run.store.saving_runs():
                    self._run.write_checkpoint(self._to_bytes(rank_states), ends_epoch=ends_epoch)
            set_random_state(state)

    def _to_bytes(self, rank_states: Sequence[bytes]) -> bytes:
        state: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "course": self.fit_state.state_dict(),
            "fit_number": self._run.fit_number,
            "dataset": self._dataset,
            "stopped": self.fit_state.stopped,
            "logged": sorted(self._logged),
            "recent_logs": self._logs.recent,
            "earlier_logs": self._logs.earlier,
            "steps_of_fit": self.steps_of_fit,
            "step_logs": self._step_logs,
            "has_chosen": self._selected is not None and self._selected.digest_in_run is not None,
            "waiting_files": [] if self._selected is None else list(self._selected.waiting),
            "waiting_copies": [name for each in self._copies for name in each.waiting],
        }
        state |= self._callbacks.state_dict() | self.rates.state_dict() | self._precision.state_dict()
        best = state.pop("best_weights")
        with self._as_given():
            state["outline"] = _outline(self._model) | {"trained": self._trained}
            data = Archive.of(self._model, check=False).data
        members = {_STATE_MEMBER: json.dumps(state).encode()} | self.best_weights.members()
        members |= {f"{_RANK_MEMBER}{rank}.npz": each for rank, each in enumerate(rank_states)}
        if best:
            members[_BEST_WEIGHTS_MEMBER] = archive.pack_arrays(best)
        return archive.with_members(data, members)

    def result(self, custom_objects: Mapping[str, Any]) -> Archive:
        """The model to return: the one that ``checkpoint_callback`` last saved, else as training left it."""
        with self._as_given():
            if self._selected is not None and (path := self._selected.collect(self._run)) is not None:
                self._model.load_weights(path)
            return Archive.of(self._model, custom_objects, check=False)

    @contextmanager
    def _as_given(self) -> Iterator[None]:
        with self.rates.unscaled(), self._precision.disabled():
            yield

    @contextmanager
    def _saving(self) -> Iterator[None]:
        with self._as_given(), saveable(self._model):
            yield


def _by_epoch(history: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """The logs of a checkpoint before format version 4, which has them by name."""
    numbers = range(max(map(len, history.values()), default=0))
    return [
        {name: each[number] for name, each in history.items() if number < len(each)} for number in numbers
    ]


class SavedFiles:
    """Brings the files that a ``ModelCheckpoint`` saves on rank 0 to its ``filepath``, as the driver sees it.

    The driver makes it. Rank 0 calls ``follow`` and ``collect``, and sends it back for ``fetch``.

    Attributes:
        waiting: The files that the driver must write, by name. None stands for one that is in the run.
    """

    _must_arrive = False  # An ordinary callback's path may be meant for the executors.

    def __init__(self, callback: Any) -> None:
        path = os.fspath(callback.filepath or "")
        end = path.partition("{")[0].rfind("/") + 1  # The folder ends before any field that is filled in.
        self._folder = path[:end] if "://" in path else os.path.join(os.path.abspath(path[:end]), "")
        self._pattern, self._has_path, self._driver = path[end:], bool(path), _machine()
        # In the run, it tells this callback's files from another's.
        self._prefix = hashlib.sha256(f"{self._folder}{self._pattern}".encode()).hexdigest()[:8] + "/"
        self._watch(Path(), None)

    def _watch(self, source: Path, names: str | None) -> None:
        """Start afresh, with the files in ``source`` that match the glob ``names``."""
        self._source, self._names = source, names
        self._seen = self._times()
        self.waiting: dict[str, bytes | None] = {}

    def follow(self, callback: Any, waiting: Iterable[str]) -> None:
        """Watch the callback's files. It still writes them itself, since another callback may read them."""
        is_local, is_on_driver = "://" not in self._folder, self._driver == _machine()
        if is_local and is_on_driver:  # The worker's working folder may not be the driver's.
            callback.filepath = _escaped(self._folder) + self._pattern
        elif is_local:
            source = Path(os.fspath(callback.filepath).removesuffix(self._pattern)).absolute()
            self._watch(source, re.sub(r"(\{.*?\})+", "*", glob.escape(self._pattern)))
        self.waiting = {name: None for name in waiting if name.startswith(self._prefix)}

    def collect(self, run: Run) -> Path | None:
        """Pass on the files that are new since the last call, and return the newest of them."""
        seen, times = self._seen, self._times()
        new = sorted((each for each in times if times[each] != seen.get(each)), key=times.__getitem__)
        self._seen = times
        for path in new if self._has_path else ():
            name, data = self._prefix + path.relative_to(self._source).as_posix(), path.read_bytes()
            if self._driver == _machine():
                self._write(name, data)
                self.waiting.pop(name, None)
            else:
                run.write(f"{_FOLDER}/{name}", data)
                self.waiting[name] = None if run.store.saving_runs() else data
        return new[-1] if new else None

    def fetch(self, run: Run) -> None:
        """On the driver, write the files that rank 0 could not."""
        for name, held in self.waiting.items() if self._has_path else ():
            if (data := held or run.read(f"{_FOLDER}/{name}")) is not None:
                try:
                    self._write(name, data)
                except OSError as error:
                    if self._must_arrive:
                        raise
                    logger.warning("A ModelCheckpoint's file stays on rank 0's host: %s", error)

    def _times(self) -> dict[Path, int]:
        found = self._source.glob(self._names) if self._names else ()
        return {each: each.stat().st_mtime_ns for each in found if each.is_file()}

    def _write(self, name: str, data: bytes) -> None:
        path = self._folder + name.removeprefix(self._prefix)
        fs, path = files.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)
        files.write_bytes(fs, path, data)


class SelectedModel(SavedFiles):
    """The files of ``checkpoint_callback``. The latest is the fit's result, so the run keeps it too."""

    _must_arrive = True

    def redirect(self, callback: Any, folder: Path) -> None:
        """Make the callback save in rank 0's temporary ``folder``."""
        suffix = ".h5" if self._pattern.endswith(".h5") else ".keras"  # Keras tells the format by the name.
        suffix = ".weights.h5" if getattr(callback, "save_weights_only", False) else suffix
        self._best, self._prefix = folder / f"best{suffix}", ""
        self._latest: Path | None = None
        self.digest_in_run: bytes | None = None
        (source := folder / _FOLDER).mkdir()
        self._watch(source, "**/*")
        callback.filepath = f"{_escaped(str(source))}/{self._pattern if self._has_path else self._best.name}"

    def resume(self, run: Run, waiting: Iterable[str]) -> None:
        """Start from the model that the callback had selected at the run's checkpoint."""
        self.waiting = dict.fromkeys(waiting)
        # Checkpoints of format version 2 had no file in the older format.
        older = [self._best.with_name("best.keras")] if self._best.name == "best.h5" else []
        for path in (self._best, *older):
            if (data := run.read(path.name)) is not None:
                path.write_bytes(data)
                self._latest, self.digest_in_run = path, hashlib.sha256(data).digest()
                return

    def collect(self, run: Run) -> Path | None:
        """Pass on the files that are new since the last call, and return the one that was saved last."""
        if (path := super().collect(run)) is not None:
            self._latest, data = path, path.read_bytes()
            if (digest := hashlib.sha256(data).digest()) != self.digest_in_run:
                name = path.relative_to(self._source).as_posix()
                is_in_run = self._has_path and name in self.waiting
                run.write(self._best.name, data, same_as=f"{_FOLDER}/{name}" if is_in_run else None)
                self.digest_in_run = digest
        return self._latest


def saved_files(others: Sequence[Any], selector: Any) -> dict[int, SavedFiles]:
    """Each checkpoint callback's files, by its index among those that ``split_callbacks`` returned."""
    found = {
        index: SavedFiles(each)
        for index, each in enumerate(others)
        if isinstance(each, keras.callbacks.ModelCheckpoint) and each.filepath
    }
    return found if selector is None else found | {len(others): SelectedModel(selector)}


def _escaped(folder: str) -> str:
    """Escape braces, since a callback calls ``format`` on its path."""
    return folder.replace("{", "{{").replace("}", "}}")


def _machine() -> tuple[Any, ...]:
    """Identify this file system. Containers may share a host's name, but not its root folder."""
    root = os.stat("/")
    return socket.gethostname(), os.getuid(), root.st_dev, root.st_ino


def layer_kinds(model: Any) -> str:
    """The kinds of layer and their activations, in order, as text that is the same in any process."""
    return ", ".join(map(_kind_of, _operations(model)))


def loss_kinds(losses: Any) -> str:
    """The kinds of the losses given to ``compile``. A name, a function and a class may be one kind."""

    def kind(loss: Any) -> str:
        if isinstance(loss, str):
            with suppress(ValueError):  # It may name a custom object.
                loss = keras.losses.get(loss)
        return loss if isinstance(loss, str) else _name_of(getattr(loss, "fn", loss))

    kinds = [kind(each) for each in keras.tree.flatten(losses) if each is not None]
    return ", ".join(kinds) or "the model's own"


def _operations(layer: Any) -> list[Any]:
    """The layers in order, with a functional model's other operations, such as ``keras.ops.relu``."""
    if not isinstance(layer, keras.Model):
        return layers_in(layer) if isinstance(layer, keras.Layer) else [layer]
    inner = layer.operations if isinstance(layer, keras.Function) else layer.layers
    kept = (each for each in inner if not isinstance(each, keras.layers.InputLayer))
    return [each for operation in kept for each in _operations(operation)]


def _kind_of(operation: Any) -> str:
    functions = (
        getattr(operation, name, None) for name in ("activation", "recurrent_activation", "function")
    )
    names = [_name_of(each) for each in functions if callable(each)]
    return type(operation).__name__ + (f"({' '.join(names)})" if names and names != ["linear"] else "")


def _name_of(code: Any) -> str:
    code = getattr(code, "func", code)  # That of a functools.partial.
    name: str = getattr(code, "__name__", type(code).__name__)
    # Saving gives a lambda, or the second function of one name, a number.
    return re.sub(r"_\d+$", "", name).strip("<>")


def _outline(model: Any) -> dict[str, Any]:
    """The shapes of a model and its optimizers, as JSON. It has no names, which Keras numbers anew."""
    layers = [each for each in layers_in(model) if each.weights and not isinstance(each, keras.Model)]
    optimizers = applied_optimizers(model)
    return {
        "layers": [f"{type(each).__name__} {[tuple(w.shape) for w in each.weights]}" for each in layers],
        "weights": len(model.weights),
        "trained": [bool(each.trainable) for each in model.weights],
        "optimizers": [type(each).__name__ for outer in optimizers for each in inner_optimizers(outer)],
        "optimizer_variables": sum(len(each.variables) for each in optimizers),
    }


def _difference(saved: Mapping[str, Any], own: Mapping[str, Any], *, may_unfreeze: bool) -> str | None:
    """How the model's ``own`` outline differs from that in a checkpoint, if it does.

    ``may_unfreeze`` lets other layers train than did. Keras then starts the optimizer afresh, and warns.
    """
    pairs = itertools.zip_longest(saved["layers"], own["layers"], fillvalue="absent")
    for number, (theirs, ours) in enumerate(pairs, 1):
        if theirs != ours:
            return f"of the layers with weights, number {number} is {theirs} there and {ours} here"
    if saved["weights"] != own["weights"]:
        return f"the model has {saved['weights']} weights there and {own['weights']} here"
    if saved["optimizers"] != own["optimizers"]:
        theirs, ours = (" and ".join(each["optimizers"]) or "absent" for each in (saved, own))
        return f"the optimizer is {theirs} there and {ours} here"
    if saved["trained"] != own["trained"]:
        return None if may_unfreeze else "other layers were frozen in the fit that is to be finished"
    if saved["optimizer_variables"] != own["optimizer_variables"]:
        return (
            f"the optimizer has {saved['optimizer_variables']} variables there and "
            f"{own['optimizer_variables']} here, as happens when momentum, a schedule or "
            "backward_passes_per_step is added or dropped"
        )
    return None
