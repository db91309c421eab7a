"""Runs a step as several passes of Keras's ``train_step``, whose gradients make one call of the optimizer."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

import keras
import numpy as np
from keras import ops

from horovod_spark_ext.keras.configs import layers_in, overrides
from horovod_spark_ext.keras.internals import replaced
from horovod_spark_ext.keras.training.replicas import Replicas
from horovod_spark_ext.keras.training.steps import (
    Steps,
    TrainingBatches,
    TrainSteps,
    count_dtype,
    handling_losses,
)
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shares import Piece, Share
from horovod_spark_ext.training.weighting import Weighting


def train_steps(job: Job, replicas: Replicas, batches: TrainingBatches) -> TrainSteps:
    """Choose how the model's steps are run. Every rank must call it."""
    model, weighting, first = replicas.model, Weighting(job, replicas.collectives), batches.peek()
    if overrides(model, "train_step"):
        batches.shares.keep_whole("a train_step of your own")
    elif any(getattr(layer, "stateful", False) for layer in layers_in(model)):
        batches.shares.keep_whole("a stateful layer")
    elif (is_cut := batches.shares.piece_rows is not None) or job.steps_weighted_together > 1:
        counting = Counting(replicas, first)
        if is_cut or counting.losses:
            return PiecewiseSteps(replicas, weighting, first, counting)
    return TrainSteps(replicas, weighting, first)


class PiecewiseSteps(TrainSteps):
    """Trains a model that has Keras's own ``train_step``, so that an update is that of one large batch.

    A loss over masked items is a mean over a count that only a forward pass shows. So where there is such a
    loss, all the pieces of an update are first run forward, only to count.
    """

    _always_weighs = True

    def __init__(self, replicas: Replicas, weighting: Weighting, first: Any, counting: Counting) -> None:
        super().__init__(replicas, weighting, first)
        self._counting, self._counted = counting, 0
        self._scales = [
            keras.Variable(1.0, dtype=self._share.dtype, trainable=False) for _ in range(counting.losses)
        ]
        self._gradients = Steps(replicas, "train", first, self._gradient_step)
        self._update = Steps(replicas, "train", (), self._update_step)

    def train(self, share: Share, later: Iterable[Piece], place: int, steps: int) -> Any:
        replicas, pieces = self._replicas, share.pieces()
        if self._scales and not place:
            for scale, total in zip(self._scales, self._counting.totals(chain(pieces, later)), strict=True):
                scale.assign(replicas.size * steps / total if total else 0.0)
        if not pieces:
            return None
        row_factor = self._row_factor(share) / max(share.rows, 1)
        logs, sums = None, [None] * len(self._model.trainable_weights)
        # No pass communicates, so a filler is run only for the shapes of its gradients.
        for batch, rows in [piece for piece in pieces if piece.rows] or pieces[:1]:
            self._weigh(row_factor * rows)
            with self._measuring(rows):
                logs, gradients = self._gradients(batch)
            factor = self._weighting.sum_factor * bool(rows) if self._hides_sum else row_factor * rows
            sums = [
                replicas.add_gradient(total, each, factor)
                for total, each in zip(sums, gradients, strict=True)
            ]
            del gradients
        self._update(sums)
        return logs

    def _gradient_step(self, data: Any) -> tuple[Any, list[Any]]:
        gradients: list[Any] = []
        self._counted = 0
        with replaced(self._model.optimizer, "apply", lambda grads, *_: gradients.extend(grads)):
            return self._step(data), gradients

    def _update_step(self, gradients: list[Any]) -> dict[str, Any]:
        if gradients:
            self._model.optimizer.apply(gradients, self._model.trainable_weights)
        return {}

    def _factor(self) -> Any:
        return 1.0  # Each piece's gradient has been weighted.

    def _count_factor(self, count: Any) -> Any:
        scale, self._counted = self._scales[self._counted], self._counted + 1
        return ops.cast(count, scale.dtype) * scale


class Counting:
    """Finds what a model's masked or weighted losses divide by.

    Attributes:
        losses: How many of the compiled losses are a mean over something other than the rows.
    """

    def __init__(self, replicas: Replicas, first: Any) -> None:
        self._replicas, self._steps = replicas, Steps(replicas, "test", first, self._counting_step)
        self.losses = len(self._counts(first))

    def totals(self, pieces: Iterable[Piece]) -> list[float]:
        """Add up each loss's count over the pieces of all ranks. Every rank must call it."""
        own = sum((self._counts(batch) for batch, rows in pieces if rows), np.zeros(self.losses))
        return list(self._replicas.total(own))

    def _counts(self, batch: Any) -> Any:
        with self._replicas.discarding_metric_updates():
            return np.array([float(ops.convert_to_numpy(each)) for each in self._steps(batch)])

    def _counting_step(self, data: Any) -> list[Any]:
        model, counts = self._replicas.model, []

        def note(loss: Any, value: Any, count: Any) -> Any:
            if count is not None:
                counts.append(ops.cast(count, count_dtype(model.dtype)))
            return value

        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with handling_losses(model, note):
            model.compute_loss(x=x, y=y, y_pred=model(x, training=False), sample_weight=weights)
        return counts
