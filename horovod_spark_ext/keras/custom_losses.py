"""The whole validation set's loss, where the user's ``test_step`` or ``compute_loss`` makes or reports it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.keras.engine import Engine
from horovod_spark_ext.keras.replicas import Replicas, flattened, metric_variables
from horovod_spark_ext.keras.weighting import count_dtype
from horovod_spark_ext.training.weighting import Term

# The calls of compiled losses in one step. A graph must have their scales before it is traced.
_MAX_TERMS = 256


class LossScales:
    """Scales each compiled loss that is not a mean over rows, so that its mean by rows is the whole set's.

    That holds whatever the user's code adds to the loss or multiplies it by. The scales depend on the counts
    of the whole set, so the first validation that has such a loss runs twice.
    """

    def __init__(self, model: Any, engine: Engine) -> None:
        self._engine = engine
        # The set's rows for each unit of a term's count, or 0 while that is not known.
        self._scales = keras.Variable(np.zeros(_MAX_TERMS), dtype=count_dtype(model.dtype), trainable=False)

    def begin(self) -> None:
        self._totals = np.zeros((2, _MAX_TERMS))  # Each term's rows and count.

    def scaled(self, index: int, value: Any, count: Any, rows: Any) -> Any:
        """In a step, the value to go on with. A sum has no ``count``."""
        if index >= _MAX_TERMS:
            return value
        scale = self._scales[index]
        factor = scale * ops.cast(1 if count is None else count, scale.dtype) / ops.cast(rows, scale.dtype)
        return value * ops.cast(ops.where(scale > 0, factor, 1), value.dtype)

    def add(self, terms: Sequence[Term], rows: int) -> None:
        for index, term in enumerate(terms[:_MAX_TERMS]):
            self._totals[:, index] += rows, term.count or 0

    def update(self) -> bool:
        """After a validation, take its scales, and say whether it ran with others. All ranks must call it."""
        rows, counts = self._engine.total(self._totals)
        scales = rows / np.where(counts, counts, 1)
        if np.allclose(scales, self._scales.numpy(), rtol=3e-7, atol=0):
            return False
        self._scales.assign(scales)
        return True


class LoggedLosses:
    """The losses that a step returns past its metrics. Of those, Keras would report the last batch's."""

    def __init__(self, model: Any, replicas: Replicas) -> None:
        self._model, self._replicas = model, replicas

    def begin(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._latest: dict[str, float] = {}
        self._loose: set[str] = set()
        self._rows = 0

    def add(self, logs: Any, rows: int) -> None:
        self._latest = _losses_in(logs)
        self._rows += rows
        for name, value in self._latest.items():
            self._sums[name] += value * rows

    def close(self, repeat_step: Callable[[], Any]) -> None:
        """Call it after this rank's last step, while the metrics hold its own state."""
        of_metrics = _losses_in(self._model.get_metrics_result())
        self._loose = {name for name, value in self._latest.items() if value != of_metrics.get(name)}
        running = self._latest.keys() - self._loose
        if self._loose:
            # A value that is made from metrics, such as a mean under another name, is NaN if they are.
            with self._replicas.uncounted():
                for variable in metric_variables(self._model):
                    if keras.backend.is_float_dtype(variable.dtype):
                        variable.assign(np.full(variable.shape, np.nan))
                running |= {name for name, value in _losses_in(repeat_step()).items() if math.isnan(value)}
        self._sums.update({name: self._latest[name] * self._rows for name in running & self._latest.keys()})

    def finish(self, collectives: Collectives) -> dict[str, float]:
        """The mean over rows of each. All ranks must call it."""
        loose, sums, rows = zip(
            *collectives.allgather_object((self._loose, self._sums, self._rows)), strict=True
        )
        return {name: sum(each[name] for each in sums) / sum(rows) for name in sorted(set().union(*loose))}


def _losses_in(logs: Any) -> dict[str, float]:
    names = [name for name in logs if name.endswith("loss")] if isinstance(logs, Mapping) else []
    values = flattened({name: logs[name] for name in names if logs[name] is not None})
    return {name: float(value) for name, value in values.items() if not value.ndim}
