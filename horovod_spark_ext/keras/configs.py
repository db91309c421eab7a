"""Guards against configs that leave out an argument, which Keras would silently set back to its default."""

# MERGED Finds the user's classes and functions in Keras objects, since a Keras config holds only their names.

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import keras

# Keras finds these by itself, or they are never part of a config.
_LIBRARIES = ("keras", "tensorflow", "torch", "builtins")
_renaming = threading.RLock()


@contextmanager
def named_objects(root: Any) -> Iterator[dict[str, Any]]:
    """The user's classes and functions in ``root``, by the names that Keras gives them within the block.

    Keras stores a lambda without its globals, and takes two functions of one name for the same. So for the
    length of the block such a function has a name of its own, and the result holds a copy under that name.
    """
    objects: dict[str, Any] = {}
    with _renaming, ExitStack() as undo:
        found = list(dict.fromkeys(_user_code(root)))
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
    """Repeat ``register_keras_serializable`` for what a script defined, whose decorator ran elsewhere."""
    for name, each in objects.items():
        if ">" in name:
            keras.saving.register_keras_serializable(*name.split(">", 1))(each)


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


def is_users(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] not in _LIBRARIES


def _user_code(root: Any) -> Iterator[Any]:
    return filter(is_users, (each if isinstance(each, FunctionType) else type(each) for each in parts(root)))


def _is_same(first: Any, second: Any) -> bool:
    """A notebook cell that is run twice defines its classes twice. Functions can be renamed instead."""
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


_PLAIN = (str, int, float, type(None))


def overrides(model: Any, method: str) -> bool:
    """Whether the model's class has a ``method`` of its own."""
    return getattr(type(model), method) is not getattr(keras.Model, method)


def layers_in(layer: Any) -> list[Any]:
    """``layer`` and the layers in it, parents first, in an order that saving and loading keep."""
    if isinstance(layer, keras.Model):
        children = layer.layers
    else:  # Keras's own layers rebuild their parts from their config.
        children = getattr(layer, "_layers", ()) if is_users(type(layer)) else ()
    return [layer, *(each for child in children for each in layers_in(child))]


def is_subclassed(layer: Any) -> bool:
    return isinstance(layer, keras.Model) and not isinstance(layer, keras.Sequential | keras.Function)


def freeze(model: Any, trainable: Sequence[bool]) -> None:
    """Give each of ``layers_in(model)`` its flag. Other layers than were saved are for ``check_layers``."""
    layers = layers_in(model)
    for layer, flag in zip(layers, trainable, strict=True) if len(layers) == len(trainable) else ():
        if layer.trainable != flag:
            layer.trainable = flag


def frozen_weights(model: Any) -> list[list[int]]:
    """The weights that were frozen singly, each as its layer's place in ``layers_in`` and its own in that."""
    return [
        [index, position]
        for index, layer in enumerate(layers_in(model))
        for position, weight in enumerate(_made_trainable(layer))
        if layer.trainable and not weight.trainable
    ]


def freeze_weights(model: Any, frozen: Sequence[Sequence[int]]) -> None:
    layers = layers_in(model)
    for index, position in frozen:
        _made_trainable(layers[index])[position].trainable = False


def _made_trainable(layer: Any) -> list[Any]:
    # Nothing public tells a frozen weight from one that never trains, such as a moving mean.
    return list(layer._trainable_variables)


@contextmanager
def completed_configs(model: Any) -> Iterator[None]:
    """Let each subclassed model with no ``get_config`` save the arguments that it kept as attributes.

    Keras records a layer's arguments by itself, but not a model's.
    """
    with ExitStack() as undo:
        for each in filter(is_subclassed, parts(model)):
            if type(each).get_config is keras.Model.get_config:
                vars(each)["get_config"] = functools.partial(_config_from_attributes, each)
                undo.callback(vars(each).pop, "get_config")
        yield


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


def check_attributes(original: Any, rebuilt: Any) -> None:
    """Raise unless a user's loss, metric or optimizer came back with the same numbers and texts."""
    for name, value in vars(original).items() if is_users(type(original)) else ():
        after = getattr(rebuilt, name, value)
        if isinstance(value, _PLAIN) and name in _arguments(original) and after != value:
            raise ValueError(
                f"{type(original).__name__}.{name} is {value!r}, but Keras rebuilds it as {after!r}. "
                f"Return {name} from the class's get_config()."
            )


def _arguments(instance: Any) -> dict[str, inspect.Parameter]:
    parameters = list(inspect.signature(type(instance).__init__).parameters.values())[1:]
    return {
        each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def _config_from_attributes(model: Any) -> dict[str, Any]:
    takes_more = inspect.getfullargspec(type(model).__init__).varkw is not None
    config = {"name": model.name} if takes_more else {}
    for name, parameter in _arguments(model).items():
        value = getattr(model, name, parameter)
        if all(isinstance(each, _PLAIN) for each in keras.tree.flatten(value)):
            config[name] = value
        elif parameter.default is parameter.empty:
            raise NotImplementedError(f"{type(model).__name__} has no way to save its argument {name!r}.")
    return config


def _layer_settings(model: Any) -> list[tuple[str, dict[str, Any]]]:
    settings = []
    for layer in layers_in(model):
        if not isinstance(layer, keras.Model) and not is_users(type(layer)):
            config = layer.get_config().items()
            plain = {key: value for key, value in config if key != "name" and isinstance(value, _PLAIN)}
            settings.append((type(layer).__name__, plain))
    return settings
