"""Compiles a copy of a model that has a ``compile`` of its own, as the original was compiled.

Keras saves only what reaches its own ``compile``. Whatever the model's method kept for itself, such as a
loss's weight or a second optimizer, is found among the attributes of the model and of the user's layers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import is_users, layers_in, named_parameters, overrides, snapshot

FORMAT_VERSION = 1
_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic)
_SETTINGS = (*_DATA, keras.Optimizer, keras.Loss, keras.optimizers.schedules.LearningRateSchedule)
_TRACKED = (keras.Layer, keras.Variable, keras.random.SeedGenerator, keras.callbacks.Callback)

Loads = Callable[[bytes], Any]


def state_of(model: Any, dumps: Callable[..., bytes]) -> dict[str, Any] | None:
    """What a model's own ``compile`` has set, as plain data and pickles. None if it has no such method."""
    if not model.compiled or not overrides(model, "compile"):
        return None
    attributes, layers = [], layers_in(model)
    for index, layer in enumerate(layers):
        for name, tracked in internals.user_attributes(layer) if is_users(type(layer)) else ():
            value = _untracked(tracked)
            leaves = keras.tree.flatten(value)
            if not leaves or any(isinstance(each, _TRACKED) for each in leaves):
                continue
            is_argument = layer is model and name.lstrip("_") in named_parameters(model.compile)
            try:
                pickled = dumps(value)
            except Exception:
                if is_argument:
                    raise
                continue  # Such as a lock or an open file, which the copy's constructor makes again.
            # Data is restored before the copy is built. A setting may replace what its `compile` makes.
            is_data = all(isinstance(each, _DATA) for each in leaves) or bool(keras.ops.is_tensor(value))
            is_setting = is_data or is_argument or all(isinstance(each, _SETTINGS) for each in leaves)
            attributes.append((index, name, pickled, is_data, is_setting))
    # These two are pickled whole, since the attributes refer to the model's optimizer and not to a copy.
    inner = {
        index: dumps(internals.compile_arguments(each), refers=False)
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
    signature, parameters = inspect.signature(model.compile), named_parameters(model.compile)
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
    with internals.unlocked(model):  # The original may have been compiled before it was built.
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
            restore_weights = snapshot([] if state is None else model.weights)
            model.compile(**arguments)
            restore_weights()  # The method may have set one from an argument's default.
        if state is not None:
            _restore(
                model, {**inherited, **given}, given, state, loads, prefers_saved=not (given and is_known)
            )


def _restore(
    model: Any,
    arguments: Mapping[str, Any],
    given: Mapping[str, Any],
    state: Mapping[str, Any],
    loads: Loads,
    *,
    prefers_saved: bool,
) -> None:
    """Set the original's attributes. With ``prefers_saved`` they replace what ``compile`` just made."""
    layers, given_ids = layers_in(model), {id(each) for each in keras.tree.flatten(dict(given))}
    if prefers_saved:
        # A model's own get_compile_config may add arguments that Keras does not know.
        accepted = inspect.signature(keras.Model.compile).parameters
        keras.Model.compile(model, **{name: each for name, each in arguments.items() if name in accepted})
        for index, pickled in state["inner"].items():
            if not (given and layers[index].compiled):
                keras.Model.compile(layers[index], **loads(pickled))
    for index, name, pickled, _, is_setting in state["attributes"]:
        present = getattr(layers[index], name, None)
        is_given = name.lstrip("_") in given or any(id(x) in given_ids for x in keras.tree.flatten(present))
        is_argument = not index and name.lstrip("_") in named_parameters(model.compile)
        has_metric = any(isinstance(each, keras.Metric) for each in keras.tree.flatten(present))
        if present is None or (
            is_setting and (prefers_saved or is_argument) and not is_given and not has_metric
        ):
            setattr(layers[index], name, loads(pickled))


def _untracked(value: Any) -> Any:
    """``value`` in plain containers. Keras wraps them in classes that refer to the whole model."""
    if isinstance(value, dict) and type(value).__module__.startswith(("keras.", "tensorflow.")):
        return {key: _untracked(each) for key, each in value.items()}
    for kind in (list, set, tuple):
        if isinstance(value, kind) and not hasattr(value, "_fields"):
            return kind(map(_untracked, value))
    return value
