"""Rebuilds the network of a model that ``horovod.spark`` saved, which is an HDF5 file of Keras 2.

Keras 3.16's own reader of those files fails on recurrent layers, attention and nested models. It also gives
other results, with no error, for ``hard_sigmoid`` and for a layer with several axes. So the layers are built
from their configurations here, and called in the saved order.
"""

from __future__ import annotations

import inspect
import io
import json
import pickletools
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache, partial, reduce
from typing import Any

import h5py
import keras

from horovod_spark_ext.keras.internals import mask_of
from horovod_spark_ext.spark_ml.saving.horovod_saves import HorovodSave

_MODELS = ("Functional", "Model", "Sequential")
# These hold bytecode or TensorFlow's own operations.
_CODE = ("Lambda", "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
# Keras 3 gives these other values where their inputs are masked.
_MASKING_ANEW = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Softmax")
# These hand on another mask than they did, or none.
_OTHER_MASK = ("Concatenate", "TimeDistributed")
_WRAPPED = ("layer", "backward_layer", "cell", "cells", "activation")
_RENAMED = {("LeakyReLU", "alpha"): "negative_slope"}
# Keras 2 wrote these arguments, which had no effect on predictions, for the classes that begin so.
_UNUSED = {
    ("",): ("batch_input_shape", "trainable", "implementation", "input_length", "time_major"),
    ("Depthwise", "Separable"): ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"): ("groups",),
    ("SpatialDropout",): ("noise_shape",),
    ("MultiHeadAttention",): ("query_shape", "key_shape", "value_shape"),
}


def values_of(saved: HorovodSave) -> dict[str, Any]:
    weights_and_layers = cache(lambda: saved.value("model"))

    @cache
    def custom_objects() -> dict[str, Any]:
        try:
            return dict(saved.value("custom_objects"))
        except Exception as error:
            # Most are losses and metrics. The network needs only those that it names, which the user may have
            # ported and registered.
            texts = {str(each) for _, each, _ in pickletools.genops(saved.pickled("custom_objects"))}
            with h5py.File(io.BytesIO(weights_and_layers())) as file:
                named = texts.intersection(_names(_description(file)))
            if lacking := sorted(name for name in named if not keras.saving.get_registered_object(name)):
                raise ValueError(
                    f"its custom objects raised {error!r}. Write {', '.join(lacking)} for Keras 3, and load "
                    "within a keras.saving.custom_object_scope"
                ) from error
            return {}

    def network() -> Any:
        return _rebuilt(weights_and_layers(), custom_objects() if "custom_objects" in saved.encoded else {})

    return saved.values({"model": network, "custom_objects": custom_objects})


# Saved models name this function, so it must keep its name and its module.
def keras_2_hard_sigmoid(x: Any) -> Any:
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


def _rebuilt(data: bytes, custom_objects: Mapping[str, Any]) -> Any:
    with h5py.File(io.BytesIO(data)) as file:
        description = _description(file)
        if description["class_name"] not in _MODELS:
            raise ValueError(f"{description['class_name']} is a subclass of Keras 2's Model")
        # A scope hides the one around it, in which the user may have given ported classes.
        ported = {name: keras.saving.get_registered_object(name) for name in _names(description)}
        objects = {**custom_objects, **{name: each for name, each in ported.items() if each is not None}}
        with keras.saving.custom_object_scope(objects), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not support masking")  # Keras 2 dropped the mask too.
            # horovod.spark gave the columns to a dict of inputs in the order of its sorted keys.
            model = _layer(description, flat=True)
        # The order of the saved weights depends on which were frozen, also in layers that building has made.
        for layer in keras.tree.flatten(description):
            if isinstance(layer, keras.Layer) and not layer.trainable:
                layer.trainable = False
        _check_masks(description)
        for each in description["config"]["layers"]:
            if each["class_name"] != "InputLayer":
                _load_weights(each, file["model_weights"][each["config"]["name"]])
    return model


def _description(file: Any) -> Any:
    def untagged(value: dict[str, Any]) -> Any:
        if value.get("class_name") in ("__tuple__", "TensorShape"):
            return value["items"] and tuple(value["items"])
        return value["config"]["name"] if value.get("class_name") == "Policy" else value

    return json.loads(file.attrs["model_config"], object_hook=untagged)


def _names(value: Any) -> Iterator[str]:
    """List the names of classes and activations in a description."""
    for path, leaf in keras.tree.flatten_with_path(value):
        if isinstance(leaf, str) and any(
            str(key).endswith(("class_name", "activation")) for key in path[-2:]
        ):
            yield leaf


def _layer(description: dict[str, Any], *, flat: bool = False) -> Any:
    """Build a layer, an input or a model, and keep it in its description, under "built"."""
    kind, config = description["class_name"], description["config"]
    if (custom := keras.saving.get_registered_object(kind)) is not None:
        built = custom.from_config(
            {name: each for name, each in config.items() if name != "batch_input_shape"}
        )
    elif kind == "InputLayer":
        built = keras.Input(config["batch_input_shape"][1:], dtype=config["dtype"], name=config["name"])
    elif kind == "Sequential":
        built = keras.Sequential([_layer(each) for each in config["layers"]], name=config["name"])
    elif kind in _MODELS:
        built = _functional(config, flat=flat)
    elif kind in _CODE or not hasattr(keras.layers, kind):
        raise ValueError(f"Keras 3 cannot rebuild the layer {config['name']!r}, a {kind} of Keras 2")
    elif refused := [name for name in ("time_major", "stateful") if config.get(name)]:
        raise ValueError(
            f"the layer {config['name']!r} has {refused[0]}=True, so it does not score row by row"
        )
    else:
        unused = {name for kinds, names in _UNUSED.items() if kind.startswith(kinds) for name in names}
        kept = {name: _argument(name, each) for name, each in config.items() if name not in unused}
        built = getattr(keras.layers, kind)(**{_RENAMED.get((kind, key), key): kept[key] for key in kept})
    if kind not in _MODELS and not config.get("trainable", True):
        built.trainable = False
    description["built"] = built
    return built


def _argument(name: str, value: Any) -> Any:
    if name.endswith("activation") and isinstance(value, str):
        changed = keras_2_hard_sigmoid if value == "hard_sigmoid" else value
        return keras.saving.get_registered_object(value) or changed
    if name in _WRAPPED and isinstance(value, list):
        return [_layer(each) for each in value]
    if name in _WRAPPED and isinstance(value, dict) and isinstance(value["config"], dict):
        return _layer(value)
    return value[0] if name == "axis" and isinstance(value, list) and len(value) == 1 else value


def _functional(config: Mapping[str, Any], *, flat: bool) -> Any:
    layers = {each["name"]: _layer(each) for each in config["layers"]}
    ends = _connected(config, layers)
    return keras.Model(
        *(_single(keras.tree.flatten(each) if flat else each) for each in ends), name=config["name"]
    )


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _connected(config: Mapping[str, Any], layers: Mapping[str, Any]) -> list[Any]:
    """Make each saved call once its arguments are there, and return the inputs and the outputs.

    ``layers`` has an input or a function for each name. A tensor is named as [layer, call, output].
    """
    is_recurrent = {
        each["name"]: isinstance(each["built"], keras.layers.RNN | keras.layers.Bidirectional)
        for each in config["layers"]
    }
    outputs = {(name, 0): [each] for name, each in layers.items() if isinstance(each, keras.KerasTensor)}
    calls = [(each["name"], *call) for each in config["layers"] for call in enumerate(each["inbound_nodes"])]
    # Keras 2 counts the making of most nested models as their first call, and does not save that one.
    first: dict[str, int] = {}
    for name, number, *_ in _references([config["output_layers"], [call for *_, call in calls]]):
        first[name] = min(number, first.get(name, number))

    def tensors(value: Any) -> Any:
        if _is_reference(value):
            return outputs[value[0], value[1] - first.get(value[0], 0)][value[2]]
        if isinstance(value, dict):
            return {key: tensors(each) for key, each in value.items()}
        return type(value)(map(tensors, value)) if isinstance(value, list | tuple) else value

    waiting, put_off = deque(calls), 0
    while waiting and put_off <= len(waiting):
        name, number, call = waiting.popleft()
        try:
            # Each tensor of the first argument repeats the other arguments, as its fourth entry.
            argument, keywords = tensors(call), tensors(dict(*next(_references(call))[3:]))
        except KeyError:
            waiting.append((name, number, call))
            put_off += 1
        else:
            if is_recurrent[name] and len(argument) > 1:
                argument, keywords["initial_state"] = argument[:1], argument[1:]
            outputs[name, number] = keras.tree.flatten(layers[name](_single(argument), **keywords))
            put_off = 0
    if waiting:
        raise ValueError(
            f"the inputs of the layer {waiting[0][0]!r} are not known, as when a nested model shares a layer"
        )
    return [tensors(config[side]) for side in ("input_layers", "output_layers")]


def _is_reference(value: Any) -> bool:
    return isinstance(value, list) and [type(each) for each in value[:3]] == [str, int, int]


def _references(value: Any) -> Iterator[list[Any]]:
    if _is_reference(value):
        yield value
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _references(each)


def _leaves(description: Mapping[str, Any]) -> Iterator[Any]:
    """List the layers of a description in Keras 2's order."""
    if description["class_name"] in _MODELS:
        for each in description["config"]["layers"]:
            yield from _leaves(each)
    elif description["class_name"] != "InputLayer":
        yield description["built"]


def _check_masks(whole: Mapping[str, Any]) -> None:
    """Call the layers again as one flat model, since no symbolic mask enters or leaves a nested one."""
    calls: list[tuple[Any, bool]] = []

    def call(description: Mapping[str, Any], x: Any, **keywords: Any) -> Any:
        built, config = description["built"], description["config"]
        if description["class_name"] not in _MODELS:
            calls.append((built, any(mask_of(each) is not None for each in keras.tree.flatten(x))))
            return built(x, **keywords)
        parts = {
            each["config"]["name"]: partial(call, each)
            for each in config["layers"]
            if each["class_name"] != "InputLayer"
        }
        if description["class_name"] == "Sequential":
            return reduce(lambda x, part: part(x), parts.values(), x)
        inputs = dict(zip((each.name for each in built.inputs), keras.tree.flatten(x), strict=True))
        return _single(_connected(config, parts | inputs)[1])

    call(whole, _single(whole["built"].inputs))
    for index, (layer, is_masked) in enumerate(calls):
        later = (getattr(each, "layer", each) for each, _ in calls[index + 1 :])
        kind = type(layer).__name__
        # Keras 2's recurrent layers handed the mask on with their sequences.
        drops_mask = getattr(layer, "return_sequences", False) and not layer.supports_masking
        is_changed = kind in _MASKING_ANEW or (
            (drops_mask or kind in _OTHER_MASK)
            and any("mask" in inspect.signature(each.call).parameters for each in later)
        )
        if is_changed and is_masked:
            raise ValueError(f"the layer {layer.name!r} gets a mask, which Keras 3's {kind} treats otherwise")


def _load_weights(description: Mapping[str, Any], group: Any) -> None:
    """Set the weights of one of the model's own layers. Keras 2 wrote all the trainable ones first."""
    leaves = list(_leaves(description))
    variables = [each for layer in leaves for each in layer.trainable_weights]
    variables += [each for layer in leaves for each in layer.non_trainable_weights]
    values = [group[name][()] for name in group.attrs["weight_names"]]
    shapes, wanted = [each.shape for each in values], [tuple(each.shape) for each in variables]
    if shapes != wanted:
        raise ValueError(
            f"the layer {description['config']['name']!r} had weights of the shapes {shapes}, and has "
            f"{wanted} in Keras 3"
        )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    for layer in leaves:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
