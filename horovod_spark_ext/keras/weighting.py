"""Weights a rank's losses and gradients, so that the ranks together take the step that one process would.

Keras weights a batch's loss by its rows, in every metric. So the gradients are weighted by rows too, which is
also right for regularizers and for a loss that cannot be seen into. A compiled loss that is a mean over
something else, or a sum, is corrected so that its mean by rows is the whole batch's loss.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from horovod_spark_ext.keras.patching import replaced
from horovod_spark_ext.training.weighting import Weighting

# A loss with no reduction is a vector, and its gradient is that of its sum.
_SUMS = ("sum", "none", None)

# From a loss, its value and its count (see `_count`) to the value that Keras goes on with.
LossHandler = Callable[[Any, Any, Any], Any]


class WeightedSteps:
    """Run each training step inside ``step``. A graph is traced there, and so keeps the weighting."""

    def __init__(self, model: Any, weighting: Weighting) -> None:
        self._model, self._weighting = model, weighting
        self._share: Any = 1.0  # This rank's rows, as a multiple of the mean over ranks.
        if weighting.rows_may_differ:
            self._share = keras.Variable(1.0, dtype=count_dtype(model.dtype), trainable=False)
        self._is_summed = sums_loss(model.loss)
        self._has_seen_losses = False

    @contextmanager
    def step(self, data: Any) -> Iterator[None]:
        if self._weighting.collectives.size == 1:
            yield
            return
        if self._weighting.rows_may_differ:
            rows = ops.convert_to_tensor([rows_in(data)], self._share.dtype)
            self._share.assign(self._weighting.factors(rows)[0])
        self._has_seen_losses = False
        with handling_losses(self._model, self._corrected):
            yield

    def gradient_factor(self) -> Any:
        """What this rank's gradients must be multiplied by before they are averaged."""
        if self._is_summed and not self._has_seen_losses:  # The model's own step calls the compiled loss.
            return float(self._weighting.sum_factor)
        return self._share.value if self._weighting.rows_may_differ else 1.0

    def _corrected(self, loss: Any, value: Any, count: Any) -> Any:
        self._has_seen_losses = True
        share = ops.cast(self._share, value.dtype)
        if loss.reduction in _SUMS:
            # The logs show the whole batch's sum, whatever the rate. Of a vector, Keras shows the mean.
            shows_mean = len(value.shape) or self._weighting.averages_sums
            shown = value if shows_mean else value * self._weighting.collectives.size / share
            trained = value * self._weighting.sum_factor / share
            return ops.stop_gradient(shown) + (trained - ops.stop_gradient(trained))
        if count is None:
            return value
        return value * (ops.cast(self._weighting.factors(ops.reshape(count, [1]))[0], value.dtype) / share)


def sums_loss(losses: Any) -> bool:
    """Whether ``losses``, as given to ``compile``, are all sums over rows."""
    given = [each for each in keras.tree.flatten(losses) if each is not None]
    return bool(given) and all(isinstance(each, keras.Loss) and each.reduction in _SUMS for each in given)


def rows_in(data: Any) -> Any:
    """A batch's rows: a number, or in a graph a tensor."""
    return ops.shape(next(each for each in keras.tree.flatten(data) if each is not None))[0]


@contextmanager
def handling_losses(model: Any, handle: LossHandler) -> Iterator[None]:
    """Within the block, each of the model's compiled losses passes through ``handle``."""
    # Keras has no public hook between one output's loss and the total.
    if (compiled := model._compile_loss) is None:
        yield
        return
    call_loss = compiled._call_loss

    def intercept(loss: Any, y_true: Any, y_pred: Any, weights: Any, *rest: Any) -> Any:
        call, unreduced = loss.call, []

        def record(*args: Any, **kwargs: Any) -> Any:
            unreduced.append(call(*args, **kwargs))
            return unreduced[-1]

        with replaced(loss, "call", record):
            value = call_loss(loss, y_true, y_pred, weights, *rest)
        count = _count(loss, [y_pred, *unreduced[-1:]], weights, count_dtype(value.dtype))
        return handle(loss, value, count if unreduced else None)

    with replaced(compiled, "_call_loss", intercept):
        yield


def _count(loss: Any, masked: list[Any], weights: Any, dtype: str) -> Any:
    """What Keras divided the loss by, or None if that is a multiple of the rows, or the loss is a sum.

    Padding puts a mask on the predictions, and ``ignore_class`` puts one on the unreduced loss.
    """
    if loss.reduction in _SUMS:
        return None
    parts = [mask for each in masked if (mask := getattr(each, "_keras_mask", None)) is not None]
    if loss.reduction == "mean_with_sample_weight" and weights is not None:
        parts.append(weights)
    if not parts:
        return None
    return ops.stop_gradient(ops.sum(functools.reduce(_product, [ops.cast(each, dtype) for each in parts])))


def _product(first: Any, second: Any) -> Any:
    """As Keras does, it passes over a last axis of length 1 that only one of the two has."""
    lower, higher = sorted((first, second), key=lambda each: len(each.shape))
    if len(higher.shape) == len(lower.shape) + 1 and higher.shape[-1] == 1:
        higher = ops.squeeze(higher, -1)
    return lower * higher


def count_dtype(dtype: Any) -> str:
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"
