"""What ``task="classification"`` needs of Keras: what the outputs are, a loss, and its labels."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from data_loaders.decode.arrow import Array
from horovod_spark_ext.keras.configs import snapshot
from horovod_spark_ext.scoring.logits import (
    LOG_PROBABILITIES,
    LOGITS,
    PROBABILITIES,
    check_kind,
    kind_by_loss,
)

# It saturates any activation, and does not overflow float16.
_PUSH = 100.0
_MOST_PUSHED = 4
_ROUNDING = 1e-3


def only_output(model: Any, x: Any) -> Array:
    """Call the network in inference mode, and return its first output."""
    return np.asarray(keras.ops.convert_to_numpy(keras.tree.flatten(model(x))[0]))


def kind_by_network(model: Any, x: Any) -> str:
    """Name what the last activation makes. The model's weights change during the call.

    The last weights are pushed far both ways, and an output that still keeps its bounds has been squashed.
    The layers alone would not show an activation in a ``Lambda`` or in a subclass's ``call``.
    """
    outputs = [only_output(model, x)]
    width, variables = outputs[0][0].size, model.trainable_variables or model.variables
    heads = [each for each in variables if tuple(each.shape)[-1:] in ((), (width,))] or variables
    for variable in heads[-_MOST_PUSHED:]:
        restore, start = snapshot([variable]), variable.numpy()
        push = _PUSH * np.random.default_rng(0).choice([-1, 1], start.shape)
        for moved in (start + push, start - push):
            variable.assign(moved.astype(start.dtype))
            outputs.append(only_output(model, x))
        restore()
    values = np.concatenate(outputs).astype(np.float64)
    if (values > 1 + _ROUNDING).any():
        return LOGITS
    if not (values < -_ROUNDING).any():
        return PROBABILITIES
    return LOGITS if (values > _ROUNDING).any() else LOG_PROBABILITIES


def settled_kind(by_network: str, width: int, loss: Any) -> str:
    """Name what the outputs are when ``loss`` trains them, and refuse a loss that mistakes them."""
    [loss] = keras.tree.flatten(loss)
    loss = keras.losses.get(loss)
    function = getattr(loss, "fn", loss)
    wanted = None
    if getattr(function, "__module__", "").startswith("keras.") and "crossentropy" in function.__name__:
        settings = loss.get_config() if isinstance(loss, keras.Loss) else {}
        wanted = LOGITS if settings.get("from_logits") else PROBABILITIES
    check_kind(by_network, width, wanted, getattr(function, "__name__", loss))
    if loss is None or width > 1 or by_network != LOGITS:
        return by_network

    def loss_at(output: float, label: int) -> float:
        pair = (keras.ops.full((2, 1), each, "float32") for each in (label, output))
        return float(keras.ops.mean(loss(*pair)))

    return kind_by_loss(loss_at) or LOGITS


def default_loss(width: int, kind: str, *, may_be_soft: bool) -> Any:
    losses = keras.losses
    by_class = losses.CategoricalCrossentropy if may_be_soft else losses.SparseCategoricalCrossentropy
    return (losses.BinaryCrossentropy if width == 1 else by_class)(from_logits=kind != PROBABILITIES)


def as_probabilities(labels: Array, width: int) -> Array:
    """Give class indices, or soft labels, a value for each of the network's outputs."""
    rows = labels.reshape(len(labels), -1)
    if width == 1 or rows.shape[1] > 1:
        return rows[:, -1:].astype(np.float32) if width == 1 else rows.astype(np.float32)
    if width == 2:
        return np.hstack([1 - rows, rows]).astype(np.float32)
    if (rows % 1).any():
        raise ValueError(
            f"A label holds fractions of class indices. A soft label has a probability for each of the "
            f"{width} classes, so mix the rows of np.eye(classes)[label] in augment_fn."
        )
    return np.asarray(rows == np.arange(width), np.float32)
