"""Keeps one rank's record of its losses and weights, for the check that a fit has not diverged."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from horovod_spark_ext.training.divergence import LossRecord


class LossWatch:
    """Make it once the model has the weights that training starts from."""

    def __init__(self, model: Any) -> None:
        floating = [each for each in model.weights if keras.backend.is_float_dtype(each.dtype)]
        # A mask may hold infinities by design.
        self._weights = [
            each for each, is_finite in zip(floating, _finite(floating), strict=True) if is_finite
        ]
        self._first: float | None = None
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._mean: float | None = None
        self._bad_step: int | None = None

    def observe(self, logs: Any, step: int) -> None:
        """Note the logs of ``step``. Keras reads each step's for its callbacks, so this adds no wait."""
        if (loss := loss_in(logs)) is None:
            return
        self._mean = loss  # Keras logs the mean of the epoch so far.
        if self._first is None:
            self._first = loss
        if self._bad_step is None and not math.isfinite(loss):
            self._bad_step = step

    def record(self) -> LossRecord:
        return LossRecord(self._first, self._mean, self._bad_step, all(_finite(self._weights)))


def loss_in(logs: Any) -> float | None:
    """A step's loss. A custom step may log none, or several under other names, such as ``d_loss``."""
    if not isinstance(logs, Mapping):
        return None
    names = ["loss"] if "loss" in logs else [name for name in logs if name.endswith("loss")]
    values = [logs[name] for name in names if not isinstance(logs[name], Mapping | str | None)]
    return sum(float(ops.convert_to_numpy(each).mean()) for each in values) if values else None


def _finite(weights: Sequence[Any]) -> list[bool]:
    flags = [ops.all(ops.isfinite(each)) for each in weights]
    return list(ops.convert_to_numpy(ops.stack(flags))) if flags else []
