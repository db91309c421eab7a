"""Resumes a fit from a checkpoint: checks that it is compatible, and restores the state that it holds.

A checkpoint is a ``.keras`` file with more members: the fit's state as JSON, the callbacks' best weights and,
if it was taken inside an epoch, each rank's own state.
"""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras import archive, internals
from horovod_spark_ext.keras.configs import freeze, layers_in, snapshot
from horovod_spark_ext.keras.optimizers import (
    LearningRates,
    applied_optimizers,
    averaged_optimizers,
)
from horovod_spark_ext.keras.training.compatibility import incompatibility
from horovod_spark_ext.keras.training.replicas import Replicas, metric_variables, share_of
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.training.fit_state import STATE_KEY, random_state, set_random_state
from horovod_spark_ext.training.job import Job

# What `keras.random` draws from when it is given no seed. Keras has no public name for it.

# Version 2 added "outline", "rates", "loss_scale", "steps_of_fit", "has_chosen", "freezing" and rank states.
# Version 3 added "given_rates", "skipped_steps", "waiting_files" and "waiting_copies".
FORMAT_VERSION = 3
STATE_MEMBER = f"{STATE_KEY}.json"
BEST_WEIGHTS_MEMBER = f"{STATE_KEY}.best_weights.npz"
RANK_MEMBER = f"{STATE_KEY}.rank_"
_MONITORS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
# Keras's callbacks reset these attributes in on_train_begin.
_MONITOR_STATE = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")


def state_in(checkpoint: bytes) -> dict[str, Any]:
    """What this package added to a checkpoint. It is empty for a file that another program wrote."""
    return dict(json.loads(archive.read_member(checkpoint, STATE_MEMBER) or b"{}"))


class SavedCheckpoint:
    """The checkpoint that this attempt starts from. It is empty if the run has none."""

    def __init__(self, job: Job) -> None:
        run, rows = job.run, job.reader_options.train.num_rows
        self._title = f"The checkpoint of run {run.run_id!r}"
        self.data = run.read_checkpoint()
        self.state: dict[str, Any] = {}
        self.rank_states: list[bytes] = []
        if self.data is not None:
            self.state = state_in(self.data)
            check_version(self._title, self.state.get("format_version"), FORMAT_VERSION)
            self.rank_states = archive.read_members(self.data, RANK_MEMBER)
        # The state again if this attempt finishes the fit that wrote it, and empty if it begins another.
        self.this_fit = self.state if self.state.get("fit_number") == run.fit_number else {}
        self.dataset = hashlib.sha256(f"{job.train_url} {rows}".encode()).hexdigest()
        # A best score means nothing on other data, and patience that ran out must not end the next fit too.
        is_same_data = run.repeats_rows or self.state.get("dataset") == self.dataset
        continues = bool(self.state) and is_same_data and not self.state.get("stopped")
        self.callbacks: dict[str, Any] = self.state["callbacks"] if self.this_fit or continues else {}
        best = archive.read_member(self.data, BEST_WEIGHTS_MEMBER) if self.data and self.callbacks else None
        self.best_weights = archive.unpack_arrays(best) if best else {}

    def needs_a_step(self, model: Any) -> bool:
        """Whether it holds variables of optimizers or metrics that only a custom ``train_step`` builds."""
        if self.data is not None and not all(each.built for each in averaged_optimizers(model)):
            return True
        next_metric = f"metric {len(metric_variables(model))}"
        return bool(self.rank_states) and next_metric in archive.unpack_arrays(self.rank_states[0])

    def load_into(self, model: Any, rates: LearningRates) -> None:
        """Load the variables of the model and its optimizers. Raises ``ValueError`` if they do not fit."""
        if self.data is None:
            return
        with rates.loading() as added:
            if saved := self.state.get("outline"):
                saved = saved | {"optimizer_variables": saved["optimizer_variables"] + added}
                if reason := incompatibility(saved, model, may_unfreeze=not self.this_fit):
                    raise self._refusal(reason)
            try:
                archive.load_weights(model, self.data)
            except ValueError as error:
                raise self._refusal(f"Keras said: {error}") from error
        self.data = None

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._title} does not fit this model and optimizer: {reason}. "
            "Use the ones that the run began with, or another run_id."
        )


class CallbackState:
    """What callbacks have built up in a fit: their own state, such as a best score, and the frozen layers.

    Make it once the checkpoint is loaded, and before any callback runs.
    """

    def __init__(self, model: Any, callbacks: Sequence[Any], saved: SavedCheckpoint) -> None:
        self._model, self._callbacks, self._saved = model, callbacks, saved
        self.by_key: dict[str, Any] = {}  # A later fit finds a callback by its key, even if others are added.
        for each in callbacks:
            if _is_built_in(each) or _has_state_dict(each) or hasattr(each, "filepath"):
                key = type(each).__name__
                key += f" {each.monitor} {each.mode}" if isinstance(each, _MONITORS) else ""
                while key in self.by_key:
                    key += "+"
                self.by_key[key] = each
        self.trained = [bool(each.trainable) for each in model.weights]  # The optimizer is built for these.
        self._at_first_step: list[bool] | None = saved.this_fit.get("freezing", {}).get("at_first_step")
        self._has_stepped = False
        variables = [
            *model.weights,
            *(each for outer in applied_optimizers(model) for each in outer.variables),
        ]
        repeats_hooks = callbacks and (saved.this_fit or saved.rank_states)
        self._restore_variables = snapshot(variables if repeats_hooks else [])

    def state_dict(self) -> dict[str, Any]:
        return {
            "callbacks": {key: _state_of(each) for key, each in self.by_key.items()},
            "freezing": {"now": self._trainable_layers(), "at_first_step": self._at_first_step},
        }

    def best_weights(self) -> dict[str, Any]:
        return {
            f"{key} {index}": weights
            for key, each in self.by_key.items()
            if getattr(each, "restore_best_weights", False)
            for index, weights in enumerate(each.best_weights or ())
        }

    def undo_repeated_hooks(self, *, is_last_time: bool) -> None:
        """Load the saved state over what a repeated ``on_train_begin`` or ``on_epoch_begin`` has done."""
        self._restore_variables()
        best = self._saved.best_weights
        for key, callback in self.by_key.items():
            for name, value in self._saved.callbacks.get(key, {}).items():
                if name != "state_dict":
                    setattr(callback, name, value)
                elif _has_state_dict(callback):
                    callback.load_state_dict(value)
            if getattr(callback, "restore_best_weights", False) and f"{key} 0" in best:
                callback.best_weights = [best[f"{key} {index}"] for index in range(len(self._model.weights))]
        if freezing := self._saved.this_fit.get("freezing"):
            freeze(self._model, freezing["now"])
        if is_last_time:  # Free the copies of the weights.
            self._restore_variables, self._saved.best_weights = snapshot([]), {}

    def resume_writers(self, steps_of_fit: int, step: int) -> None:
        """Make the callbacks that write files continue an interrupted fit, ``step`` steps into an epoch."""
        for each in self._callbacks:
            if isinstance(each, keras.callbacks.CSVLogger):
                each.append = True
            if isinstance(each, keras.callbacks.ModelCheckpoint) and isinstance(each.save_freq, int):
                internals.set_batch_count(each, steps_of_fit, step)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a training step. Its graph is traced with the layers frozen as at the fit's first step."""
        if self._has_stepped:
            yield
            return
        self._has_stepped, now = True, self._trainable_layers()
        self._at_first_step = self._at_first_step or now
        if keras.config.backend() == "tensorflow" and not self._model.run_eagerly:
            freeze(self._model, self._at_first_step)
        yield
        freeze(self._model, now)

    def _trainable_layers(self) -> list[bool]:
        return [bool(each.trainable) for each in layers_in(self._model)]


def _is_built_in(callback: Any) -> bool:
    return isinstance(callback, (*_MONITORS, keras.callbacks.SwapEMAWeights))


def _has_state_dict(callback: Any) -> bool:
    return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")


def _state_of(callback: Any) -> dict[str, Any]:
    names = (*_MONITOR_STATE, internals.EMA_SWAP_FLAG) if _is_built_in(callback) else ()
    values = {name: getattr(callback, name, None) for name in names}
    state = {name: np.asarray(value).item() for name, value in values.items() if value is not None}
    if _has_state_dict(callback):

        def as_plain(value: Any) -> Any:
            if isinstance(value, np.ndarray | np.generic):
                return value.tolist()
            raise ValueError(
                f"{type(callback).__name__}.state_dict() holds a {type(value).__name__}, and a checkpoint "
                "keeps it as JSON. Return numbers, text, lists and dicts."
            )

        state["state_dict"] = json.loads(json.dumps(callback.state_dict(), default=as_plain))
    return state


class RankState:
    """What differs between ranks inside an epoch: random state, metric state and layers' statistics.

    Each rank's is saved, since even a mean of the statistics would change the result.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._model, self._engine, self._replicas = replicas.model, replicas.engine, replicas

    def seed(self, seed: int) -> None:
        """Seed the generators for an epoch. Dropout would otherwise draw the same masks on every rank."""
        self._engine.seed(seed)
        states = self._generators().values()
        seeds = np.random.default_rng(seed).integers(2**30, size=len(states))
        for state, own in zip(states, seeds, strict=True):
            state.assign(np.array([own, 0], state.dtype))

    def state_dict(self) -> dict[str, Any]:
        """This rank's arrays. All ranks must call it."""
        differing = {id(each) for each in self._replicas.differing(self._model.non_trainable_weights)}
        weights = {name: each for name, each in self._weights().items() if id(each) in differing}
        arrays = {
            name: each.numpy() for name, each in (self._generators() | self._metrics() | weights).items()
        }
        arrays["random"] = np.frombuffer(json.dumps(random_state()).encode(), np.uint8)
        return arrays | _named("back end", self._engine.random_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _assign(state, self._generators(), all_or_none=True)
        _assign(state, self._metrics(), all_or_none=True)
        _assign(state, self._weights(), all_or_none=False)
        if of_back_end := [state[name] for name in state if name.startswith("back end ")]:
            self._engine.set_random_state(of_back_end)
        set_random_state(json.loads(state["random"].tobytes()))

    def load_resized_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Resume at a new world size: sum the metric counters and average the BatchNorm statistics."""
        metrics, weights, merged = self._metrics(), self._weights(), {}
        for name, variable in (metrics | weights).items():
            if name not in states[0]:
                continue
            values = [state[name] for state in states]
            if name in metrics:
                total = sum(share_of(variable, each, rank, len(states)) for rank, each in enumerate(values))
                merged[name] = total * (variable.aggregation != "sum" or self._replicas.rank == 0)
            else:
                is_float = keras.backend.is_float_dtype(variable.dtype)
                merged[name] = np.mean(values, 0) if is_float else values[0]
        _assign(merged, metrics, all_or_none=True)
        _assign(merged, weights, all_or_none=False)

    def _generators(self) -> dict[str, Any]:
        return _named("generator", [*internals.layer_seed_states(self._model), internals.global_seed_state()])

    def _metrics(self) -> dict[str, Any]:
        return _named("metric", metric_variables(self._model))

    def _weights(self) -> dict[str, Any]:
        return _named("weight", self._model.weights)


def _named(kind: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{kind} {index}": value for index, value in enumerate(values)}


def _assign(state: Mapping[str, Any], variables: Mapping[str, Any], *, all_or_none: bool) -> None:
    """Assign the values that fit. A fit may resume with other metrics, which then count from here."""
    names = [
        name for name, each in variables.items() if name in state and np.shape(state[name]) == each.shape
    ]
    for name in () if all_or_none and len(names) < len(variables) else names:
        variables[name].assign(np.asarray(state[name]).astype(variables[name].dtype))


@contextmanager
def global_generator_seeded(seed: int) -> Iterator[None]:
    """Seed ``keras.random`` for the block only, since the process may be the driver."""
    python = random.getstate()  # Keras makes the generator at its first use, with a draw from this.
    state = internals.global_seed_state()
    random.setstate(python)
    restore = snapshot([state])
    state.assign(np.array([seed % 2**30, 0], state.dtype))
    try:
        yield
    finally:
        restore()
