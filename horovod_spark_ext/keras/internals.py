"""Everything that this package uses of Keras and that Keras does not make public.

Each entry says why nothing public serves. ``tests/keras_api/test_internals.py`` fails when one of them moves.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator
from keras.src.saving.serialization_lib import ObjectSharingScope

# SwapEMAWeights notes only in this attribute that the model holds the averaged weights.
EMA_SWAP_FLAG = "_ema_weights_in_model"
# An optimizer saves its variables by position: its step counter, and then its rate if that is a number.
RATE_POSITION = 1
# A scope in which a layer that a config names twice is made once. Only `load_model` enters it.
sharing_objects = ObjectSharingScope


@contextmanager
def replaced(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute within the block, without ``setattr``, which would make Keras track the value."""
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def variable_base() -> Any:
    """The class that defines ``__array__`` for the variables of every back end, which is not exported."""
    return next(base for base in keras.Variable.__mro__ if "__array__" in vars(base))


def mend_variables() -> None:
    """Make saving work under NumPy 1, which refuses the ``copy=None`` that Keras 3.16 hands it."""
    owner = variable_base()
    original = owner.__array__
    copy = inspect.signature(original).parameters.get("copy")
    if not np.__version__.startswith("1.") or copy is None or copy.default is not None:
        return

    def as_array(self: Any, dtype: Any = None, *, copy: bool | None = False) -> Any:
        return original(self, dtype, copy=bool(copy))

    owner.__array__ = as_array


def global_seed_state() -> Any:
    """The variable that ``keras.random`` draws from without a seed. Keras has no way to read it."""
    return global_seed_generator().state


def layer_seed_states(model: Any) -> list[Any]:
    """The states of the layers' seed generators. Only their name tells them from other variables."""
    return [each for each in model.variables if each.name == "seed_generator_state"]


def sublayers(layer: Any) -> list[Any]:
    """The layers directly inside ``layer``. Only a model has a public ``layers``."""
    return list(getattr(layer, "_layers", ()))


def weights_created_trainable(layer: Any) -> list[Any]:
    """Nothing public tells a frozen weight from one that never trains, such as a moving mean."""
    return list(layer._trainable_variables)


def is_preprocessing(layer: Any) -> bool:
    """Preprocessing layers have no public base class, so only their module tells."""
    return any(".layers.preprocessing." in kind.__module__ for kind in type(layer).__mro__)


def mask_of(tensor: Any) -> Any:
    """The mask that a layer or a loss attached to ``tensor``, or None. Keras hands it only to layers."""
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Any, mask: Any) -> Any:
    """The tensor's values with a mask that losses apply. In public, only a layer can attach one."""
    masked = tensor * 1
    masked._keras_mask = mask
    return masked


def user_attributes(layer: Any) -> Iterator[tuple[str, Any]]:
    """The attributes of ``layer`` that neither Keras nor TensorFlow set. Neither lists its own."""
    for name, value in vars(layer).items():
        # A model may keep a loss under Keras's name for it, without handing it to Keras.
        is_own_loss = name == "loss" and value is not None and getattr(layer, "_compile_loss", 0) is None
        if is_own_loss or not (name in _keras_attributes() or name.startswith("_self_")):
            yield name, value


@functools.cache
def _keras_attributes() -> frozenset[str]:
    inputs = keras.Input((1,), name="probe")
    models = keras.Model(inputs, inputs * 1, name="probe"), keras.Sequential(name="probe")
    for each in models:
        each.compile(None)
    set_by_fit = "history", "stop_evaluating", "_eval_epoch_iterator"
    return frozenset([*dir(keras.Model), *set_by_fit, *(name for each in models for name in vars(each))])


@contextmanager
def unlocked(model: Any) -> Iterator[None]:
    """Let a built model take new metrics within the block. Building locks it for good."""
    was_locked = model._tracker.locked
    model._tracker.unlock()
    try:
        yield
    finally:
        if was_locked:
            model._tracker.lock()


def compile_arguments(model: Any) -> dict[str, Any]:
    """The objects that ``compile`` got. ``get_compile_config`` serializes them, and may be overridden."""
    return dict(model._compile_config.config)


def compiled_metrics(model: Any) -> Any:
    """The container of the metrics that ``compile`` got, or None. ``model.metrics`` may be overridden."""
    return model._compile_metrics


def metric_modes(model: Any) -> dict[str, str]:
    """Whether "min" or "max" is best for each compiled metric that says so, by its name.

    Keras reads this from a private attribute, and only once an epoch has built the metrics.
    """
    arguments = {} if compiled_metrics(model) is None else compile_arguments(model)
    modes = {}
    for given in keras.tree.flatten([arguments.get("metrics"), arguments.get("weighted_metrics")]):
        # Only compile knows these spellings, for which it chooses an accuracy that suits the labels.
        metric = keras.metrics.get("accuracy" if str(given).lower() in ("acc", "accuracy") else given)
        if callable(metric) and not isinstance(metric, keras.Metric):
            name = getattr(metric, "name", None) or getattr(metric, "__name__", "")
            metric = keras.metrics.MeanMetricWrapper(metric, name)
        if direction := getattr(metric, "_direction", None):
            modes[given if isinstance(given, str) else metric.name] = "max" if direction == "up" else "min"
    return modes


def loss_metrics(model: Any) -> list[Any]:
    """The metric of the total loss, then each output's if there are several. Users' may share the names."""
    return [model._loss_tracker, *model._compile_loss.metrics]


def loss_weights(model: Any) -> list[Any]:
    """Each output's loss weight or None, in the order in which Keras calls the losses."""
    return [each.loss_weights for each in model._compile_loss._flat_losses]


def intercepting_losses(model: Any, intercept: Callable[..., Any]) -> AbstractContextManager[None]:
    """Compute each output's loss by ``intercept(original, loss, y_true, y_pred, weights, ...)``.

    Keras has no public hook between one output's loss and the total.
    """
    if (compiled := model._compile_loss) is None:
        return nullcontext()
    return replaced(compiled, "_call_loss", functools.partial(intercept, compiled._call_loss))


def disable_ddp(model: Any) -> None:
    """Keras on torch has no option for this, but it wraps a model only while the attribute is None."""
    model.ddp_model = False


def step_counter(optimizer: Any) -> Any:
    """The variable that counts steps. Under accumulation, ``iterations`` is a computed count of updates."""
    return optimizer.variables[0]


def velocities(optimizer: Any) -> list[Any]:
    """The momentum variables. SGD and RMSprop keep them in different attributes, of which one is private."""
    return [each for each in optimizer.variables if each.name.endswith("momentum")]


def decay_exclusions(model: Any, optimizer: Any) -> tuple[list[int], list[str]]:
    """The positions and name patterns given to ``exclude_from_weight_decay``, which has no getter."""
    keys = getattr(optimizer, "_exclude_from_weight_decay", None) or ()
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    variables = model.trainable_variables if keys else ()
    positions = [index for index, each in enumerate(variables) if optimizer._var_key(each) in keys]
    return positions, [pattern.pattern] if pattern else []


def set_batch_count(checkpoint: Any, steps_of_fit: int, step: int) -> None:
    """Tell a ``ModelCheckpoint`` that saves every few batches where a resumed fit is. It has no setter."""
    checkpoint._batches_seen_since_last_saving = steps_of_fit % checkpoint.save_freq
    checkpoint._last_batch_seen = step - 1 if step else None
