"""Keeps a label's padding out of a Keras model's loss and metrics.

A step gets only ``(x, y, sample_weight)``, so the padding travels inside ``y`` as minus infinity. The model's
``compute_loss`` and ``compute_metrics`` are wrapped to turn that back into zeros and a mask.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import named_parameters

PADDING = -math.inf
# Keras's losses that compare the values along the last axis with each other, by their names in lower case.
_OVER_LISTS = ("categorical", "kl", "cosine", "dice", "tversky", "circle")


def is_own(function: Any) -> bool:
    """Whether a loss or a metric, as ``compile`` takes it, is one of Keras's."""
    code = function if hasattr(function, "__name__") else type(function)
    is_wrapper = code is keras.metrics.MeanMetricWrapper
    return isinstance(function, str) or (code.__module__.startswith("keras.") and not is_wrapper)


def is_by_item(loss: Any) -> bool:
    """Whether this is one of Keras's losses that take each value by itself."""
    if loss is None or not is_own(loss):
        return False
    loss = keras.losses.get(loss)
    return not getattr(loss, "__name__", type(loss).__name__).lower().startswith(_OVER_LISTS)


class PaddedLabels:
    """Wraps a model's ``compute_loss`` and ``compute_metrics``.

    Args:
        model: A compiled copy that belongs to the fit.
        losses: The loss of each output that has a value for each item of a padded label, by its place among
            the flattened outputs.
    """

    def __init__(self, model: Any, losses: dict[int, Any]) -> None:
        self._model, self._losses = model, losses
        arguments = internals.compile_arguments(model) if model.compiled else {}
        given = keras.tree.flatten([arguments.get("metrics"), arguments.get("weighted_metrics")])
        self._are_metrics_own = {is_own(each) for each in given if each is not None}
        for name, wrapper in (("compute_loss", self._loss), ("compute_metrics", self._metrics)):
            vars(model)[name] = functools.partial(wrapper, getattr(type(model), name))

    def _loss(
        self,
        compute: Any,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        **rest: Any,
    ) -> Any:
        labels, outputs, weights, masks = self._leaves(y, y_pred, sample_weight)
        for at, mask in masks.items():
            if len(outputs[at].shape) == 2 and is_by_item(self._losses[at]):
                # Keras averages a loss over the last axis before it applies a mask.
                labels[at], outputs[at] = ops.expand_dims(labels[at], -1), ops.expand_dims(outputs[at], -1)
            if len(outputs[at].shape) == 2:
                if self._losses[at] is not None and is_own(self._losses[at]):
                    outputs[at] = _without_padded_scores(outputs[at], mask, self._losses[at])
            elif not takes_mask(self._losses[at]):
                outputs[at] = internals.with_mask(outputs[at], mask)
                weights[at] = (
                    None if weights[at] is None else weights[at][:, None] * ops.cast(mask, weights[at].dtype)
                )

        def give_mask(call_loss: Any, loss: Any, y_true: Any, *arguments: Any) -> Any:
            mask = next((masks[at] for at in masks if labels[at] is y_true), None)
            if mask is None or not takes_mask(loss):
                return call_loss(loss, y_true, *arguments)
            name = "fn" if hasattr(loss, "fn") else "call"
            with internals.replaced(loss, name, functools.partial(getattr(loss, name), mask=mask)):
                return call_loss(loss, y_true, *arguments)

        with internals.intercepting_losses(self._model, give_mask):
            return compute(self._model, x, *_packed(y_pred, labels, outputs, weights), **rest)

    def _metrics(self, compute: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        labels, outputs, weights, masks = self._leaves(y, y_pred, sample_weight)
        for at, mask in masks.items():
            is_flat = len(outputs[at].shape) == 2
            if is_flat and len(self._are_metrics_own) > 1:
                raise ValueError(
                    "Keras's metrics take a padded label item by item, and yours take it list by list, so "
                    "one model cannot have both. Keep one kind, or give the output a last axis of length 1"
                )
            if not is_flat or False not in self._are_metrics_own:
                # Several of Keras's metrics ignore a mask, so they get the real items as rows.
                places = ops.nonzero(ops.reshape(mask, [-1]))[0]
                labels[at], outputs[at] = _items(labels[at], places), _items(outputs[at], places)
                if weights[at] is not None:
                    weights[at] = ops.take(
                        weights[at], places // ops.cast(ops.shape(mask)[1], places.dtype), 0
                    )
        return compute(self._model, x, *_packed(y_pred, labels, outputs, weights))

    def _leaves(
        self, y: Any, y_pred: Any, weight: Any
    ) -> tuple[list[Any], list[Any], list[Any], dict[int, Any]]:
        """Flatten the labels, the outputs and their weights, and take each padded label's mask out of it."""
        labels, outputs, masks = keras.tree.flatten(y), keras.tree.flatten(y_pred), {}
        for at in self._losses:
            is_real = ops.not_equal(labels[at], PADDING)
            labels[at] = ops.where(is_real, labels[at], ops.zeros_like(labels[at]))
            masks[at] = (
                ops.any(is_real, tuple(range(2, len(is_real.shape)))) if len(is_real.shape) > 2 else is_real
            )
        return labels, outputs, [weight] * len(outputs), masks


def _packed(like: Any, labels: Sequence[Any], outputs: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    pack: Callable[[Sequence[Any]], Any] = functools.partial(keras.tree.pack_sequence_as, like)
    return [pack(labels), pack(outputs), None if weights[0] is None else pack(weights)]


def _items(values: Any, places: Any) -> Any:
    return ops.take(ops.reshape(values, [-1, *(tuple(values.shape[2:]) or [1])]), places, 0)


def takes_mask(loss: Any) -> bool:
    function = getattr(loss, "fn", type(loss).call) if isinstance(loss, keras.Loss) else loss
    return callable(function) and "mask" in named_parameters(function)


def _without_padded_scores(output: Any, mask: Any, loss: Any) -> Any:
    """Give padding no share in one of Keras's losses over a row's items."""
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    if config.get("label_smoothing"):
        raise ValueError("label_smoothing would give a padded label's padding a share. Leave it out")
    return ops.where(mask, output, -1e9 if config.get("from_logits") else 0.0)
