"""Compiles a copy of a model that has a ``compile`` of its own, as the original was compiled.

Keras saves only what reaches its own ``compile``. Whatever the model's method kept for itself, such as a
loss's weight or a second optimizer, is found among the attributes of the model and of the user's layers.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras.configs import is_users, layers_in, overrides

FORMAT_VERSION = 1
_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic)
_SETTINGS = (*_DATA, keras.Optimizer, keras.Loss, keras.optimizers.schedules.LearningRateSchedule)
_TRACKED = (keras.Layer, keras.Variable, keras.random.SeedGenerator, keras.callbacks.Callback)

Loads = Callable[[bytes], Any]


def state_of(model: Any, dumps: Callable[..., bytes]) -> dict[str, Any] | None:
    """What a compiled model's own ``compile`` has left, as plain data and pickles. Otherwise None."""
    if not model.compiled or not overrides(model, "compile"):
        return None
    attributes, layers = [], layers_in(model)
    for index, layer in enumerate(layers):
        for name, value in _own_attributes(layer) if is_users(type(layer)) else ():
            leaves = keras.tree.flatten(value)
            if not leaves or any(isinstance(each, _TRACKED) for each in leaves):
                continue
            is_argument = layer is model and name.lstrip("_") in _parameters(model)
            try:
                pickled = dumps(value)
            except Exception:
                if is_argument:
                    raise
                continue  # Such as a lock or an open file, which the copy's constructor makes again.
            is_data = all(isinstance(each, _DATA) for each in leaves) or bool(keras.ops.is_tensor(value))
            is_setting = is_data or is_argument or all(isinstance(each, _SETTINGS) for each in leaves)
            attributes.append((index, name, pickled, is_data, is_setting))
    # These two are pickled whole, since the attributes refer to the model's optimizer and not to a copy.
    inner = {
        index: dumps(dict(each._compile_config.config), refers=False)
        for index, each in enumerate(layers)
        if index and getattr(each, "compiled", False)
    }
    optimizer = dumps(model.optimizer, refers=False)  # The method may have set it after Keras's compile.
    return {
        "format_version": FORMAT_VERSION,
        "layers": len(layers),
        "attributes": attributes,
        "optimizer": optimizer,
        "inner": inner,
    }


def restore_data(model: Any, state: Mapping[str, Any], loads: Loads) -> None:
    """Give a copy the numbers and texts in ``state``, since its ``call`` may read them."""
    layers = layers_in(model)
    for index, name, pickled, is_data, _ in state["attributes"]:
        # Until it is built, the copy may lack layers, and the places of the others are then not known.
        if is_data and (not index or len(layers) == state["layers"]):
            setattr(layers[index], name, loads(pickled))


def compile_copy(
    model: Any,
    inherited: Mapping[str, Any],
    given: Mapping[str, Any],
    state: Mapping[str, Any] | None,
    loads: Loads,
) -> None:
    """Compile ``model`` as its original was, but for the arguments that are ``given``.

    ``inherited`` is what reached Keras's ``compile``, and ``state`` the ``state_of`` the original.
    """
    if not overrides(model, "compile"):
        model.compile(**{**inherited, **given})
        return
    signature, parameters = inspect.signature(model.compile), _parameters(model)
    takes_more = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    kept = {}
    if state is not None:
        inherited = {**inherited, "optimizer": loads(state["optimizer"])}
        model.optimizer = inherited["optimizer"]  # An attribute may refer to it.
        kept = {name.lstrip("_"): pickled for index, name, pickled, *_ in state["attributes"] if not index}
    arguments = {name: value for name, value in inherited.items() if takes_more or name in parameters}
    arguments |= {name: loads(kept[name]) for name in parameters if name in kept and name != "optimizer"}
    arguments |= given
    is_known = state is None or all(name in arguments for name in parameters)
    with _unlocked(model):
        try:
            signature.bind(**arguments)
        except TypeError as error:
            if given or state is None:
                raise ValueError(
                    f"{type(model).__name__}.compile cannot be called with {sorted(arguments)}: {error}. "
                    "Compile the model yourself, and leave optimizer, loss, loss_weights and metrics out of "
                    "the estimator."
                ) from error
        else:
            weights = [] if state is None else [(each, each.numpy().copy()) for each in model.weights]
            model.compile(**arguments)
            for variable, value in weights:  # The method may have set one from an argument's default.
                variable.assign(value)
        if state is not None:
            _restore(model, {**inherited, **given}, given, state, loads, is_stale=not (given and is_known))


def _restore(
    model: Any,
    arguments: Mapping[str, Any],
    given: Mapping[str, Any],
    state: Mapping[str, Any],
    loads: Loads,
    *,
    is_stale: bool,
) -> None:
    """If ``is_stale``, what the model's method has just made gives way to the original's."""
    layers, given_ids = layers_in(model), {id(each) for each in keras.tree.flatten(dict(given))}
    if is_stale:
        # A model's own get_compile_config may add arguments that Keras does not know.
        accepted = inspect.signature(keras.Model.compile).parameters
        keras.Model.compile(model, **{name: each for name, each in arguments.items() if name in accepted})
        for index, pickled in state["inner"].items():
            if not (given and layers[index].compiled):
                keras.Model.compile(layers[index], **loads(pickled))
    for index, name, pickled, _, is_setting in state["attributes"]:
        present = getattr(layers[index], name, None)
        is_given = name.lstrip("_") in given or any(id(x) in given_ids for x in keras.tree.flatten(present))
        is_argument = not index and name.lstrip("_") in _parameters(model)
        has_metric = any(isinstance(each, keras.Metric) for each in keras.tree.flatten(present))
        if present is None or (is_setting and (is_stale or is_argument) and not is_given and not has_metric):
            setattr(layers[index], name, loads(pickled))


def _parameters(model: Any) -> list[str]:
    parameters = inspect.signature(model.compile).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def _own_attributes(layer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(layer).items():
        # A model may keep a loss under Keras's name for it, without handing it to Keras.
        is_own_loss = name == "loss" and value is not None and getattr(layer, "_compile_loss", 0) is None
        if is_own_loss or not (name in _keras_attributes() or name.startswith("_self_")):
            yield name, _untracked(value)


@functools.cache
def _keras_attributes() -> frozenset[str]:
    inputs = keras.Input((1,), name="probe")
    models = keras.Model(inputs, inputs * 1, name="probe"), keras.Sequential(name="probe")
    for each in models:
        each.compile(None)
    set_by_fit = "history", "stop_evaluating", "_eval_epoch_iterator"
    return frozenset([*dir(keras.Model), *set_by_fit, *(name for each in models for name in vars(each))])


def _untracked(value: Any) -> Any:
    """Keras wraps an attribute's containers in classes that refer to the whole model."""
    if isinstance(value, dict) and type(value).__module__.startswith(("keras.", "tensorflow.")):
        return {key: _untracked(each) for key, each in value.items()}
    for kind in (list, set, tuple):
        if isinstance(value, kind) and not hasattr(value, "_fields"):
            return kind(map(_untracked, value))
    return value


@contextmanager
def _unlocked(model: Any) -> Iterator[None]:
    """A built model takes no new metric. The original may have been compiled before it was built."""
    was_locked = model._tracker.locked
    model._tracker.unlock()
    try:
        yield
    finally:
        if was_locked:
            model._tracker.lock()
