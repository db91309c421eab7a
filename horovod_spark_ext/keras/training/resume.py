"""What callbacks have learnt in a fit, such as a best score, which a checkpoint must keep for them."""

# MERGED What differs between the ranks inside an epoch: random state, metric state and layers' statistics.
# MERGED Which layers are frozen. Callbacks may change that, and a resumed fit must find it as they left it.
# MERGED Whether a checkpoint is of this model and optimizer. Keras's loading passes over much that is not.

from __future__ import annotations

import itertools
import json
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from horovod_spark_ext.keras.archive import pack_arrays
from horovod_spark_ext.keras.configs import freeze, layers_in
from horovod_spark_ext.keras.optimizers import applied_optimizers, inner_optimizers
from horovod_spark_ext.keras.training.replicas import Replicas, metric_variables, share_of
from horovod_spark_ext.keras.training.steps import Engine
from horovod_spark_ext.training.fit_state import random_state, set_random_state

# Keras's callbacks forget these in on_train_begin.
_ATTRIBUTES = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch", "_ema_weights_in_model")
_MONITORS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
_OWN = "state_dict"


class Progress:
    """Of Keras's callbacks, and of those that have ``state_dict`` and ``load_state_dict``."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        # By these keys a later fit knows a callback, even if others were added.
        self.by_key: dict[str, Any] = {}
        for each in callbacks:
            if _is_keras_own(each) or _keeps_state(each) or hasattr(each, "filepath"):
                key = type(each).__name__
                key += f" {each.monitor} {each.mode}" if isinstance(each, _MONITORS) else ""
                while key in self.by_key:
                    key += "+"
                self.by_key[key] = each

    def state(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {key: _state_of(each) for key, each in self.by_key.items()}

    def best_weights(self) -> dict[str, Any]:
        return {
            f"{key} {index}": weights
            for key, each in self.by_key.items()
            if getattr(each, "restore_best_weights", False)
            for index, weights in enumerate(each.best_weights or ())
        }

    def restore(self, state: Mapping[str, Any], best_weights: Mapping[str, Any], model: Any) -> None:
        for key, callback in self.by_key.items():
            for name, value in state.get(key, {}).items():
                if name != _OWN:
                    setattr(callback, name, value)
                elif _keeps_state(callback):
                    callback.load_state_dict(value)
            if getattr(callback, "restore_best_weights", False) and f"{key} 0" in best_weights:
                callback.best_weights = [best_weights[f"{key} {n}"] for n in range(len(model.weights))]

    def go_on(self, steps_of_fit: int, step: int) -> None:
        """Let the callbacks that write take up an interrupted fit, ``step`` steps into an epoch."""
        for each in self._callbacks:
            if isinstance(each, keras.callbacks.CSVLogger):
                each.append = True
            if isinstance(each, keras.callbacks.ModelCheckpoint) and isinstance(each.save_freq, int):
                # Keras has no public way to set its count of batches.
                each._batches_seen_since_last_saving = steps_of_fit % each.save_freq
                each._last_batch_seen = step - 1 if step else None


def _is_keras_own(callback: Any) -> bool:
    return isinstance(callback, (*_MONITORS, keras.callbacks.SwapEMAWeights))


def _keeps_state(callback: Any) -> bool:
    return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")


def _state_of(callback: Any) -> dict[str, Any]:
    values = {name: getattr(callback, name, None) for name in _ATTRIBUTES if _is_keras_own(callback)}
    state = {name: np.asarray(value).item() for name, value in values.items() if value is not None}
    if _keeps_state(callback):

        def as_plain(value: Any) -> Any:
            if isinstance(value, np.ndarray | np.generic):
                return value.tolist()
            raise ValueError(
                f"{type(callback).__name__}.state_dict() holds a {type(value).__name__}, and a checkpoint "
                "keeps it as JSON. Return numbers, text, lists and dicts."
            )

        state[_OWN] = json.loads(json.dumps(callback.state_dict(), default=as_plain))
    return state


# What `keras.random` draws from when it is given no seed. Keras has no public name for it.


Part = Mapping[str, Any]


class RankState:
    """It is kept apart for each rank, since even a mean of the statistics would change the result."""

    def __init__(self, model: Any, engine: Engine, replicas: Replicas) -> None:
        self._model, self._engine, self._replicas = model, engine, replicas

    def seed(self, seed: int) -> None:
        """For an epoch. Left alone, dropout's generators would give every rank the same masks."""
        self._engine.seed(seed)
        states = self._generators()
        seeds = np.random.default_rng(seed).integers(2**30, size=len(states))
        for state, own in zip(states, seeds, strict=True):
            state.assign(np.array([own, 0], state.dtype))

    def gather(self) -> list[bytes]:
        """Every rank's part, as an ``.npz`` file. All ranks must call it."""
        differing = {id(each) for each in self._replicas.differing(self._model.non_trainable_weights)}
        variables = {
            **_named("generator", self._generators()),
            **_named("metric", metric_variables(self._model)),
            **{name: each for name, each in self._weights().items() if id(each) in differing},
        }
        arrays = {name: each.numpy() for name, each in variables.items()}
        arrays["random"] = np.frombuffer(json.dumps(random_state()).encode(), np.uint8)
        arrays |= _named("back end", self._engine.random_state())
        return self._engine.collectives.allgather_object(pack_arrays(arrays))

    def take_up(self, part: Part) -> None:
        """Go on as the rank that left ``part``."""
        self._assign(part, _named("generator", self._generators()), all_or_none=True)
        self._assign(part, _named("metric", metric_variables(self._model)), all_or_none=True)
        self._assign(part, self._weights(), all_or_none=False)
        if of_back_end := [part[name] for name in part if name.startswith("back end ")]:
            self._engine.set_random_state(of_back_end)
        set_random_state(json.loads(part["random"].tobytes()))

    def take_over(self, parts: Sequence[Part]) -> None:
        """Go on after another number of ranks, with their counts and the mean of their statistics."""
        metrics, weights, merged = _named("metric", metric_variables(self._model)), self._weights(), {}
        for name, variable in (metrics | weights).items():
            if name not in parts[0]:
                continue
            values = [part[name] for part in parts]
            if name in metrics:
                total = sum(share_of(variable, each, rank, len(parts)) for rank, each in enumerate(values))
                merged[name] = total * (variable.aggregation != "sum" or self._replicas.rank == 0)
            else:
                merged[name] = (
                    np.mean(values, 0) if keras.backend.is_float_dtype(variable.dtype) else values[0]
                )
        self._assign(merged, metrics, all_or_none=True)
        self._assign(merged, weights, all_or_none=False)

    def _generators(self) -> list[Any]:
        of_layers = [each for each in self._model.variables if each.name == "seed_generator_state"]
        return [*of_layers, global_seed_generator().state]

    def _weights(self) -> dict[str, Any]:
        return _named("weight", self._model.weights)

    @staticmethod
    def _assign(part: Part, variables: Mapping[str, Any], *, all_or_none: bool) -> None:
        """A fit may be finished with other metrics than it began with. They then count from here."""
        fitting = [
            name for name, each in variables.items() if name in part and np.shape(part[name]) == each.shape
        ]
        for name in () if all_or_none and len(fitting) < len(variables) else fitting:
            variables[name].assign(np.asarray(part[name]).astype(variables[name].dtype))


def lacks_metrics(model: Any, part: Part) -> bool:
    """Whether ``part`` has the state of metrics that only a step will build."""
    return f"metric {len(metric_variables(model))}" in part


@contextmanager
def global_generator_seeded(seed: int) -> Iterator[None]:
    """For the block only, since the process may be the driver."""
    python = random.getstate()  # Keras makes the generator at its first use, with a draw from this.
    state = global_seed_generator().state
    random.setstate(python)
    before = np.array(state.numpy())
    state.assign(np.array([seed % 2**30, 0], state.dtype))
    try:
        yield
    finally:
        state.assign(before)


def _named(kind: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{kind} {index}": value for index, value in enumerate(values)}


class Freezing:
    """Make it before any callback runs. ``saved`` is the ``state()`` of the fit that this one finishes."""

    def __init__(self, model: Any, saved: Mapping[str, Any]) -> None:
        self._model, self._saved = model, saved
        self.given = [bool(each.trainable) for each in model.weights]  # The optimizer is built for these.
        self._at_first_step: list[bool] | None = saved.get("at_first_step")
        self._has_stepped = False

    def state(self) -> dict[str, Any]:
        return {"now": self._flags(), "at_first_step": self._at_first_step}

    def restore(self) -> None:
        if self._saved:
            freeze(self._model, self._saved["now"])

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a training step. A graph keeps the flags with which it was traced, in the fit's first."""
        if self._has_stepped:
            yield
            return
        self._has_stepped, now = True, self._flags()
        self._at_first_step = self._at_first_step or now
        if keras.config.backend() == "tensorflow" and not self._model.run_eagerly:
            freeze(self._model, self._at_first_step)
        yield
        freeze(self._model, now)

    def _flags(self) -> list[bool]:
        return [bool(each.trainable) for each in layers_in(self._model)]


def layer_kinds(model: Any) -> str:
    """The kinds of layer and their activations, in order, as text that is the same in any process."""
    return ", ".join(map(_kind_of, _operations(model)))


def loss_kinds(losses: Any) -> str:
    """The same for what ``compile`` takes as ``loss``. A name, a function and a class may be one loss."""

    def kind(loss: Any) -> str:
        if isinstance(loss, str):
            with suppress(ValueError):  # It may name a custom object.
                loss = keras.losses.get(loss)
        return loss if isinstance(loss, str) else _name_of(getattr(loss, "fn", loss))

    return (
        ", ".join(kind(each) for each in keras.tree.flatten(losses) if each is not None) or "the model's own"
    )


def _operations(layer: Any) -> list[Any]:
    """A functional model also has operations that are not layers, such as ``keras.ops.relu``."""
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


def outline(model: Any) -> dict[str, Any]:
    """Plain data, fit for JSON. It has no names, since Keras numbers them anew for each model."""
    layers = [each for each in layers_in(model) if each.weights and not isinstance(each, keras.Model)]
    optimizers = applied_optimizers(model)
    return {
        "layers": [f"{type(each).__name__} {[tuple(w.shape) for w in each.weights]}" for each in layers],
        "weights": len(model.weights),
        "trained": [bool(each.trainable) for each in model.weights],
        "optimizers": [type(each).__name__ for outer in optimizers for each in inner_optimizers(outer)],
        "optimizer_variables": sum(len(each.variables) for each in optimizers),
    }


def difference(saved: Mapping[str, Any], model: Any, *, may_unfreeze: bool) -> str | None:
    """How ``model`` differs from the ``outline`` in a checkpoint, if it does.

    ``may_unfreeze`` lets other layers train than did. Keras then starts the optimizer afresh, and warns.
    """
    own = outline(model)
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
