"""Makes the ranks' copies of a model train as one: their gradients, weights, metrics and losses."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import snapshot
from horovod_spark_ext.keras.optimizers import averaged_optimizers
from horovod_spark_ext.keras.training.steps import Engine
from horovod_spark_ext.training.weighting import Weighting

# A loss with no reduction is a vector, and its gradient is that of its sum.
_SUMS = ("sum", "none", None)


class Replicas:
    """This rank's copy of a model, among the others. All ranks must make the same calls in the same order."""

    def __init__(self, model: Any, engine: Engine) -> None:
        self.model, self.engine, self.collectives = model, engine, engine.collectives
        self.rank, self.size = engine.collectives.rank, engine.collectives.size
        # After `reduce_metrics`, it gives the metrics this rank's own state again, to go on counting.
        self.restore_local_metrics = snapshot([])
        self._is_applying = False

    def average_gradients(self, factor: Callable[[], Any]) -> None:
        """From now on the optimizers get the mean gradient, so they clip and scale what one process would.

        ``factor`` gives this rank's weight in that mean, during a step.
        """
        for optimizer in averaged_optimizers(self.model) if self.size > 1 else ():
            optimizer.apply = functools.partial(self._apply, optimizer.apply, factor)

    def _apply(
        self, apply: Any, factor: Callable[[], Any], grads: Sequence[Any], trainable_variables: Any = None
    ) -> Any:
        variables = list(
            self.model.trainable_variables if trainable_variables is None else trainable_variables
        )
        if len(variables) != len(grads):
            raise ValueError("Pass the variables to optimizer.apply along with their gradients.")
        if self._is_applying:  # A model may keep the optimizer that another of its optimizers wraps.
            return apply(grads, variables)
        means = self.engine.average(list(grads), variables, factor())
        self._is_applying = True
        try:
            return apply(means, variables)
        finally:
            self._is_applying = False

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.engine.total(np.array([float(flag)]))[0])

    def broadcast_weights(self, root: int = 0) -> None:
        self._broadcast(self.differing(self.model.weights), root)

    def average_statistics(self) -> None:
        """Agree on the weights that layers update themselves, such as BatchNorm's moving averages."""
        differing = self.differing(self.model.non_trainable_weights)
        floating = [each for each in differing if keras.backend.is_float_dtype(each.dtype)]
        for variable, total in zip(floating, self._totals([each.numpy() for each in floating]), strict=True):
            variable.assign((total / self.size).astype(variable.dtype))
        self._broadcast([each for each in differing if not keras.backend.is_float_dtype(each.dtype)], 0)

    def average_logs(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """The mean over the ranks of each number or array that all of them have."""
        own = {name: np.asarray(value) for name, value in logs.items()}
        own = {name: value for name, value in own.items() if value.dtype.kind in "biuf"}
        every = self.collectives.allgather_object(own)
        shared = [name for name in own if all(name in each for each in every)]
        return {name: np.mean([each[name] for each in every], axis=0, dtype=float) for name in shared}

    def reduce_metrics(self, logs: Mapping[str, Any] | None) -> dict[str, Any]:
        """Give the metrics the state of all ranks together, and return the logs that follow from it.

        ``logs`` is what this rank's latest step returned, or None if it had only filler batches.
        """
        if self.size == 1:
            return dict(logs or {})
        own = flattened(self.model.get_metrics_result())
        # A custom step may log values that no metric holds. Keras reports those of the latest batch.
        logged = flattened(logs or {})
        is_custom = logs is not None and logged.keys() != own.keys()
        extra = {
            name: value
            for name, value in (logged if is_custom else {}).items()
            if name not in own or not np.array_equal(value, own[name], equal_nan=True)
        }
        variables = metric_variables(self.model)
        self.restore_local_metrics = snapshot(variables)
        shares = [share_of(each, np.asarray(each.numpy()), self.rank, self.size) for each in variables]
        *totals, custom = self._totals([*shares, np.array(is_custom)])
        for variable, total in zip(variables, totals, strict=True):
            variable.assign(total.astype(variable.dtype))
        results = self.model.get_metrics_result()
        if not custom:
            return dict(results)
        every = self.collectives.allgather_object((list(logged), extra))
        results = flattened(results)
        return {
            name: np.mean(values, axis=0)
            if (values := [of[name] for _, of in every if name in of])
            else results[name]
            for name in max((names for names, _ in every), key=len)
        }

    @contextmanager
    def discarding_metric_updates(self) -> Iterator[None]:
        """Undo what the block does to the metrics."""
        restore = snapshot(metric_variables(self.model))
        yield
        self.model.reset_metrics()  # For those that the block built.
        restore()

    def _totals(self, arrays: Sequence[Any]) -> list[Any]:
        if not arrays:
            return []
        flat = self.engine.total(np.concatenate([np.ravel(each).astype(np.float64) for each in arrays]))
        pieces = np.split(flat, np.cumsum([np.size(each) for each in arrays])[:-1])
        return [piece.reshape(np.shape(each)) for piece, each in zip(pieces, arrays, strict=True)]

    def differing(self, variables: Sequence[Any]) -> list[Any]:
        """The variables that differ between ranks. Checksums avoid sending and averaging frozen ones."""
        if self.size == 1 or not variables:
            return []
        own = [zlib.crc32(np.asarray(variable.numpy()).tobytes()) for variable in variables]
        every = self.collectives.allgather_object(own)
        return [variable for variable, *sums in zip(variables, *every, strict=True) if len(set(sums)) > 1]

    def _broadcast(self, variables: Sequence[Any], root: int) -> None:
        for variable in variables:
            variable.assign(self.collectives.broadcast_object(variable.numpy(), root))


class WeightedSteps:
    """Weights a rank's losses and gradients, so that all ranks take the step that one process would.

    Keras weights a batch's loss by its rows in every metric, so the gradients are weighted by rows too. That
    is also right for regularizers and custom losses. A compiled loss that is a sum, or a mean over something
    else, is corrected so that its mean by rows is the whole batch's loss.
    """

    def __init__(self, model: Any, weighting: Weighting) -> None:
        self._model, self._weighting = model, weighting
        self._share: Any = 1.0  # This rank's rows, as a multiple of the mean over ranks.
        if weighting.rows_may_differ:
            self._share = keras.Variable(1.0, dtype=count_dtype(model.dtype), trainable=False)
        self._is_summed = sums_loss(model.loss)
        self._has_seen_losses = False

    @contextmanager
    def step(self, data: Any) -> Iterator[None]:
        """Run each training step in this block. A graph that is traced in it keeps the weighting."""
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


def metric_variables(model: Any) -> list[Any]:
    return list({id(each): each for each in model.metrics_variables}.values())


def share_of(variable: Any, value: Any, rank: int, size: int) -> Any:
    """What this rank adds to a metric's variable, by the ``aggregation`` that it was made with."""
    if variable.aggregation == "only_first_replica":
        return value * (rank == 0)
    return value if variable.aggregation == "sum" else value / size


def flattened(logs: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in logs.items():
        flat.update(
            flattened(value) if isinstance(value, dict) else {name: keras.ops.convert_to_numpy(value)}
        )
    return flat


def sums_loss(losses: Any) -> bool:
    """Whether ``losses``, as given to ``compile``, are all sums over rows."""
    given = [each for each in keras.tree.flatten(losses) if each is not None]
    return bool(given) and all(isinstance(each, keras.Loss) and each.reduction in _SUMS for each in given)


def rows_in(data: Any) -> Any:
    """A batch's rows: a number, or in a graph a tensor."""
    return ops.shape(next(each for each in keras.tree.flatten(data) if each is not None))[0]


def count_dtype(dtype: Any) -> str:
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"


@contextmanager
def handling_losses(model: Any, handle: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Within the block, each compiled loss's value is replaced by ``handle(loss, value, count)``."""

    def intercept(call_loss: Any, loss: Any, y_true: Any, y_pred: Any, weights: Any, *rest: Any) -> Any:
        call, unreduced = loss.call, []

        def record(*args: Any, **kwargs: Any) -> Any:
            unreduced.append(call(*args, **kwargs))
            return unreduced[-1]

        with internals.replaced(loss, "call", record):
            value = call_loss(loss, y_true, y_pred, weights, *rest)
        count = _count(loss, [y_pred, *unreduced[-1:]], weights, count_dtype(value.dtype))
        return handle(loss, value, count if unreduced else None)

    with internals.intercepting_losses(model, intercept):
        yield


def _count(loss: Any, masked: list[Any], weights: Any, dtype: str) -> Any:
    """What Keras divided the loss by, or None if that is a multiple of the rows, or the loss is a sum.

    Padding puts a mask on the predictions, and ``ignore_class`` puts one on the unreduced loss.
    """
    if loss.reduction in _SUMS:
        return None
    parts = [mask for each in masked if (mask := internals.mask_of(each)) is not None]
    if loss.reduction == "mean_with_sample_weight" and weights is not None:
        parts.append(weights)
    if not parts:
        return None
    return ops.stop_gradient(ops.sum(functools.reduce(_product, [ops.cast(each, dtype) for each in parts])))


def _product(first: Any, second: Any) -> Any:
    """Multiply as Keras does, which drops a last axis of length 1 that only one of the two has."""
    lower, higher = sorted((first, second), key=lambda each: len(each.shape))
    if len(higher.shape) == len(lower.shape) + 1 and higher.shape[-1] == 1:
        higher = ops.squeeze(higher, -1)
    return lower * higher
