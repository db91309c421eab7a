"""Whether a run and its checkpoint are of this model. Keras's loading ignores many differences."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import keras

from horovod_spark_ext.keras.configs import layers_in
from horovod_spark_ext.keras.optimizers import applied_optimizers, inner_optimizers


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


def outline(model: Any) -> dict[str, Any]:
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


def incompatibility(saved: Mapping[str, Any], model: Any, *, may_unfreeze: bool) -> str | None:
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
