"""Tries a model's own code on a few rows, on the driver, for what would otherwise be silently wrong."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from operator import itemgetter
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras.configs import is_users, layers_in, overrides, snapshot, untraced
from horovod_spark_ext.keras.inputs import as_tensors
from horovod_spark_ext.keras.internals import compiled_metrics, replaced
from horovod_spark_ext.keras.optimizers import averaged_optimizers

logger = logging.getLogger(__name__)


def check_weights_are_used(model: Any, batch: tuple[Any, ...], column: str) -> None:
    """Refuse a ``train_step`` or ``compute_loss`` whose gradients do not depend on the sample weights."""
    methods = [name for name in ("train_step", "compute_loss") if overrides(model, name)]
    if not methods:
        return
    x, y, weights = batch
    uneven = np.arange(weights.size, dtype=weights.dtype).reshape(weights.shape)
    try:
        first, second = (_gradients(model, (x, y, each)) for each in (np.ones_like(weights), uneven))
    except Exception:  # It may need what only a worker has. If not, a worker will raise the same error.
        logger.debug("The model's train_step does not run on the driver.", exc_info=True)
        return
    is_alike = len(first) == len(second) and all(map(np.array_equal, first, second))
    if is_alike and any(each.any() for each in first):
        raise ValueError(
            f"sample_weight_col {column!r} would have no effect: the {' and '.join(methods)} of "
            f"{type(model).__name__} gives the same gradients for any weights. Pass the third entry of a "
            "batch to the loss as sample_weight, or leave sample_weight_col out."
        )


def _gradients(model: Any, batch: tuple[Any, ...]) -> list[Any]:
    """The gradients of one step. The model's variables, its random state among them, do not change."""
    found: list[Any] = []
    restore = snapshot(model.variables)

    def record(grads: Any, trainable_variables: Any = None) -> None:
        dense = (keras.ops.convert_to_tensor(each) for each in grads if each is not None)
        found.extend(np.array(keras.ops.convert_to_numpy(each)) for each in dense)

    with ExitStack() as hooks:
        if keras.config.backend() == "torch":  # Dropout draws from torch's own generator there.
            import torch

            hooks.enter_context(torch.random.fork_rng())
        for optimizer in averaged_optimizers(model):
            hooks.enter_context(replaced(optimizer, "apply", record))
        untraced(model, "train_step")(as_tensors(batch))
    restore()
    return found


def check_no_synchronized_layer(model: Any) -> None:
    """Refuse synchronized BatchNorm, which needs ``tf.distribute``. The workers do not use that."""
    for layer in layers_in(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized and layer.trainable:
            raise ValueError(
                f"synchronized=True would have no effect on the layer {layer.name!r}: each worker normalizes "
                "its own share of a batch. Leave it out, or pass num_proc=1."
            )


def check_metrics_add_up(model: Any, batch: tuple[Any, ...]) -> None:
    """Refuse a user's metric whose variables, summed over two workers, are not those of one process."""
    compiled = compiled_metrics(model)
    metrics = [
        each
        for each in ([] if compiled is None else compiled.metrics)
        if is_users(type(each)) and all(variable.aggregation == "sum" for variable in each.variables)
    ]
    if not metrics or len(keras.tree.flatten(batch)[0]) < 2:
        return
    halves = []
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        half = as_tensors(keras.tree.map_structure(itemgetter(rows), batch))
        x, y, weights = keras.utils.unpack_x_y_sample_weight(half)
        halves.append((x, y, model(x), weights))

    def states(*parts: Any) -> list[list[Any]]:
        model.reset_metrics()
        for part in parts:
            model.compute_metrics(*part)
        return [[np.array(variable.numpy()) for variable in each.variables] for each in metrics]

    for metric, first, second, whole in zip(metrics, *map(states, halves), states(*halves), strict=True):
        expected = _result(metric, whole)
        if not np.allclose(_result(metric, map(np.add, first, second)), expected, 1e-3, 1e-6, equal_nan=True):
            raise ValueError(
                f"The variables of the metric {metric.name!r} do not add up over workers, so its value would "
                "depend on their number. Keep sums and counts in it, name another aggregation in "
                "add_variable, pass a plain function, which gets the whole validation set, or use num_proc=1."
            )


def _result(metric: Any, state: Any) -> Any:
    for variable, value in zip(metric.variables, state, strict=True):
        variable.assign(value)
    values = keras.tree.flatten(metric.result())
    return np.concatenate([np.ravel(keras.ops.convert_to_numpy(each)) for each in values]).astype(float)
