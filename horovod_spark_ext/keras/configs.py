"""Walks over a model's parts, and makes up for what Keras's configs leave out.

A config holds only the names of the user's classes and functions, and Keras silently gives an argument that
a config lacks its default.
"""

from __future__ import annotations

import functools
import inspect
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras import internals

# Keras finds these by itself, or they are never part of a config.
_LIBRARIES = ("keras", "tensorflow", "torch", "builtins")
_PLAIN = (str, int, float, type(None))
_renaming = threading.RLock()
LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
# The only token of a lookup layer that was saved before its adapt. Saved estimators hold these.
_NO_TOKEN = {"string": "[NOT ADAPTED]", "int64": -(2**62)}


def is_users(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] not in _LIBRARIES


def is_subclassed(layer: Any) -> bool:
    return isinstance(layer, keras.Model) and not isinstance(layer, keras.Sequential | keras.Function)


def overrides(model: Any, method: str) -> bool:
    """Whether the model's class has a ``method`` of its own."""
    return getattr(type(model), method) is not getattr(keras.Model, method)


def named_parameters(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a bound method, without ``*args`` and ``**kwargs``."""
    found = inspect.signature(method).parameters.values()
    return {each.name: each for each in found if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}


def untraced(model: Any, name: str) -> Callable[[Any], Any]:
    """The model's step of that name, without the ``tf.function`` that the user may have put around it."""
    step: Callable[[Any], Any] = getattr(model, name)
    if (function := getattr(getattr(type(model), name), "python_function", None)) is None:
        return step
    import tensorflow as tf

    # The step may branch on a tensor. Like tf.function, this leaves alone what it cannot convert.
    with suppress(Exception):
        function = tf.autograph.to_graph(function)
    return MethodType(function, model)


def layers_in(layer: Any) -> list[Any]:
    """``layer`` and the layers in it, parents first, in an order that saving and loading keep."""
    if isinstance(layer, keras.Model):
        children = layer.layers
    else:  # Keras's own layers rebuild their parts from their config.
        children = internals.sublayers(layer) if is_users(type(layer)) else ()
    return [layer, *(each for child in children for each in layers_in(child))]


def parts(root: Any) -> Iterator[Any]:
    """Every function, and every object with a config, that ``root`` holds at any depth."""
    pending, seen = [root], {}
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, dict | list | tuple):
            pending.extend(reversed(list(each.values() if isinstance(each, dict) else each)))
        elif isinstance(each, FunctionType):
            yield each
        elif hasattr(type(each), "get_config"):
            yield each
            pending.extend(reversed(list(getattr(each, "__dict__", {}).values())))


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    """Copy the values of ``variables``, and return a function that assigns them again."""
    values = [(each, np.array(each.numpy())) for each in variables]

    def restore() -> None:
        for variable, value in values:
            variable.assign(value)

    return restore


def state_of(model: Any) -> list[Any]:
    """Describe the layers' attributes and weights, in a small part of the time that saving takes."""
    attributes = (
        {name: each if isinstance(each, _PLAIN) else id(each) for name, each in vars(layer).items()}
        for layer in layers_in(model)
    )
    return [*attributes, *(zlib.crc32(each.numpy().tobytes()) for each in model.weights)]


def freeze(model: Any, trainable: Sequence[bool], weights: Sequence[Sequence[int]] = ()) -> None:
    """Set ``trainable`` on each of ``layers_in(model)``, and freeze the ``frozen_weights`` in ``weights``."""
    layers = layers_in(model)
    if len(layers) == len(trainable):  # If not, `check_layers` reports it.
        for layer, flag in zip(layers, trainable, strict=True):
            if layer.trainable != flag:
                layer.trainable = flag
    for index, position in weights:
        internals.weights_created_trainable(layers[index])[position].trainable = False


def frozen_weights(model: Any) -> list[list[int]]:
    """The weights that were frozen singly, each as its layer's index and its index in that layer."""
    return [
        [index, position]
        for index, layer in enumerate(layers_in(model))
        for position, weight in enumerate(internals.weights_created_trainable(layer))
        if layer.trainable and not weight.trainable
    ]


@contextmanager
def named_objects(root: Any) -> Iterator[dict[str, Any]]:
    """The user's classes and functions in ``root``, by the names that Keras gives them within the block.

    Keras stores a lambda without its globals, and takes two functions of one name for the same. So for the
    length of the block such a function has a name of its own, and the result holds a copy under that name.
    """
    objects: dict[str, Any] = {}
    with _renaming, ExitStack() as undo:
        code = (each if isinstance(each, FunctionType) else type(each) for each in parts(root))
        found = list(dict.fromkeys(filter(is_users, code)))
        taken = {keras.saving.get_registered_name(each) for each in found}
        for each in found:
            name = keras.saving.get_registered_name(each)
            if name == "<lambda>" or not _is_same(objects.get(name, each), each):
                if not isinstance(each, FunctionType) or name != each.__name__:
                    raise ValueError(
                        f"Keras would save both {objects[name]!r} and {each!r} as {name!r}, and could not "
                        "tell them apart. Rename one."
                    )
                name = _free_name(name.strip("<>"), taken)
                undo.callback(setattr, each, "__name__", each.__name__)
                each.__name__ = name
                each = _copy(each)
            objects[name] = each
        yield objects


def register(objects: Mapping[str, Any]) -> None:
    """Repeat ``register_keras_serializable`` for a script's objects, since it ran only on the driver."""
    for name, each in objects.items():
        if ">" in name:
            keras.saving.register_keras_serializable(*name.split(">", 1))(each)


def _is_same(first: Any, second: Any) -> bool:
    """Whether one may stand for the other, as the classes of a notebook cell that ran twice may."""
    if isinstance(second, FunctionType):
        return first is second
    return (first.__module__, first.__qualname__) == (second.__module__, second.__qualname__)


def _free_name(stem: str, taken: set[str]) -> str:
    name = next(name for number in range(1, len(taken) + 2) if (name := f"{stem}_{number}") not in taken)
    taken.add(name)
    return name


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def saveable(model: Any) -> Iterator[dict[str, Any]]:
    """Within the block Keras can save ``model`` faithfully. Yields the custom objects for loading it."""
    with named_objects(model) as objects, ExitStack() as undo:
        # Keras records a layer's arguments by itself, but not a model's. Those are read from its attributes.
        for each in filter(is_subclassed, parts(model)):
            if type(each).get_config is keras.Model.get_config:
                get_config = functools.partial(_config_from_attributes, each)
                undo.enter_context(internals.replaced(each, "get_config", get_config))
        for each in parts(model):
            if isinstance(each, LOOKUPS) and not each.lookup_table.size():
                _lend_vocabulary(each, undo)
        yield objects


def lacks_vocabulary(lookup: Any) -> bool:
    """Whether a lookup layer has not been adapted. It may have been saved and loaded in that state."""
    size = int(lookup.lookup_table.size())
    return not size or (size == 1 and lookup.get_vocabulary()[-1] == _NO_TOKEN[lookup.vocabulary_dtype])


def _lend_vocabulary(lookup: Any, undo: ExitStack) -> None:
    """Keras cannot load a lookup layer that has no token."""
    tokens = [*lookup.get_vocabulary(), _NO_TOKEN[lookup.vocabulary_dtype]]
    undo.enter_context(internals.replaced(lookup, "get_vocabulary", lambda *_, **__: tokens))


def _config_from_attributes(model: Any) -> dict[str, Any]:
    takes_more = inspect.getfullargspec(type(model).__init__).varkw is not None
    config = {"name": model.name} if takes_more else {}
    for name, parameter in named_parameters(model.__init__).items():
        value = getattr(model, name, parameter)
        if all(isinstance(each, _PLAIN) for each in keras.tree.flatten(value)):
            config[name] = value
        elif parameter.default is parameter.empty:
            raise NotImplementedError(f"{type(model).__name__} has no way to save its argument {name!r}.")
    return config


def check_layers(original: Any, rebuilt: Any) -> None:
    """Raise unless Keras's own layers in the two models have the same settings."""
    before, after = _layer_settings(original), _layer_settings(rebuilt)
    if before != after:
        first = next(([a, b] for a, b in zip(before, after, strict=False) if a != b), None)
        raise ValueError(
            f"Keras rebuilds the model {original.name!r} with other layers"
            f"{f': {first[0]} becomes {first[1]}' if first else ''}. Give each subclassed model a "
            "get_config() that returns the arguments of its constructor."
        )


def _layer_settings(model: Any) -> list[tuple[str, dict[str, Any]]]:
    settings = []
    for layer in layers_in(model):
        if not isinstance(layer, keras.Model) and not is_users(type(layer)):
            config = layer.get_config().items()
            plain = {key: value for key, value in config if key != "name" and isinstance(value, _PLAIN)}
            settings.append((type(layer).__name__, plain))
    return settings


def check_attributes(original: Any, rebuilt: Any) -> None:
    """Raise unless a user's loss, metric or optimizer came back with the same numbers and texts."""
    for name, value in vars(original).items() if is_users(type(original)) else ():
        after = getattr(rebuilt, name, value)
        if isinstance(value, _PLAIN) and name in named_parameters(original.__init__) and after != value:
            raise ValueError(
                f"{type(original).__name__}.{name} is {value!r}, but Keras rebuilds it as {after!r}. "
                f"Return {name} from the class's get_config()."
            )
