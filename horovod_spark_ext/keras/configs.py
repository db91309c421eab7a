"""Guards against configs that leave out an argument, which Keras would silently set back to its default."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from horovod_spark_ext.keras.custom_objects import is_users, parts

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
