"""The columns that a model with a ``task`` adds, computed from the network's output with NumPy and Arrow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types

from data_loaders import ColumnOptions
from data_loaders.decode.arrow import Array, null_mask
from data_loaders.decode.columns import decode_batch
from horovod_spark_ext.scoring import logits
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.scorer import Scorer
from horovod_spark_ext.training import classes as kinds
from horovod_spark_ext.training.classes import Classes

# What a column holds. Each is also the parameter that names the column.
RAW, PROBABILITY, PREDICTION = "rawPredictionCol", "probabilityCol", "predictionCol"
PREDICTED_LABEL, LABEL_INDEX, NETWORK_OUTPUT = "predictedLabelCol", "labelIndexCol", "outputCols"

_LABEL_TYPES: dict[str, tuple[pa.DataType, types.DataType]] = {
    kinds.NUMBER: (pa.float64(), types.DoubleType()),
    kinds.BOOLEAN: (pa.bool_(), types.BooleanType()),
    kinds.STRING: (pa.string(), types.StringType()),
    kinds.BINARY: (pa.binary(), types.BinaryType()),
    kinds.DATE: (pa.date32(), types.DateType()),
    kinds.TIMESTAMP: (pa.timestamp("us", "UTC"), types.TimestampType()),
    kinds.TIMESTAMP_NTZ: (pa.timestamp("us"), types.TimestampNTZType()),
}


@dataclass(frozen=True)
class LabelOutput(Output):
    """A column of the label's own type, made from class indices."""

    labels: Any = None  # The classes, as an Arrow array.

    @classmethod
    def of(cls, name: str, classes: Classes) -> LabelOutput:
        values = map(float, classes.values) if classes.kind == kinds.NUMBER else classes.values
        return cls(name, classes.kind, labels=pa.array(list(values), _LABEL_TYPES[classes.kind][0]))

    @property
    def spark_type(self) -> types.DataType:
        return _LABEL_TYPES[self.kind][1]

    def array(self, values: Array, *_: Any) -> pa.Array:
        return self.labels.take(pa.array(values.astype(np.int64), mask=values == kinds.UNKNOWN))


@dataclass(frozen=True)
class Predictions:
    """Turns the network's output into the values of a task's columns.

    Attributes:
        roles: What each of the scoring's outputs holds.
        classes: None for a regression.
        given_kind: What the outputs are, if the user has said so.
        by_loss: What the fit's loss takes them for, if that is known.
        transforms_label: Whether the user's transformation gets the label, and so may change or make it.
    """

    roles: tuple[str, ...]
    classes: Classes | None = None
    given_kind: str | None = None
    by_loss: str | None = None
    transforms_label: bool = False

    def values(self, scorer: Scorer, batch: Mapping[str, Array]) -> list[Array]:
        """Score a batch, whose label is a class index if it has one."""
        [output] = scorer.predict(batch, 1)
        found = {NETWORK_OUTPUT: output, PREDICTION: output}
        if self.classes is not None:
            scores = logits.class_scores(output, self.classes)
            raw, probability = _from_scores(scores, self.kind_of(scores, scorer, batch))
            # A row whose scores are NaN has no class, and so gets a null.
            chosen = np.where(np.isnan(probability).any(1), kinds.UNKNOWN, probability.argmax(1))
            found |= {RAW: raw, PROBABILITY: probability, PREDICTION: chosen, PREDICTED_LABEL: chosen}
            found[LABEL_INDEX] = batch.get(self.classes.column, np.full(len(raw), np.nan))
        return [found[role] for role in self.roles]

    def kind_of(self, scores: Array, scorer: Scorer, batch: Mapping[str, Array]) -> str:
        """Name what a classifier's scores for this batch are, such as "logits"."""
        return self.given_kind or logits.output_kind(scores, scorer.output_kind(batch), self.by_loss)

    def with_label_index(self, results: list[pa.Array], columns: Mapping[str, pa.Array]) -> list[pa.Array]:
        """Take the label's index from the frame's own column, in which a null costs no prediction."""
        if self.classes is None or LABEL_INDEX not in self.roles:
            return results
        name, cells = self.classes.column, columns[self.classes.column]
        if self.transforms_label and not cells.null_count:
            return results
        is_null, indices = null_mask(cells), np.zeros(len(cells))
        if not is_null.all():
            present = decode_batch(pa.table({name: cells.drop_null()}), ColumnOptions())[name]
            indices[~is_null] = self.classes.indices(present)
        index = pa.array(indices, mask=is_null)
        return [
            index if role == LABEL_INDEX else each for role, each in zip(self.roles, results, strict=True)
        ]


def task_outputs(
    names: Mapping[str, str], classes: Classes | None, own: Output, *, is_single: bool
) -> dict[str, Output]:
    """Describe the columns with these names, by role. ``own`` describes the network's output as it is."""

    def output(role: str, name: str) -> Output:
        if role == NETWORK_OUTPUT or (classes is None and not is_single):
            return replace(own, name=name)
        if classes is None or role == LABEL_INDEX:
            return Output(name, "float64")
        if role in (RAW, PROBABILITY):
            return Output(name, "dense")
        is_index = role == PREDICTION and classes.kind != kinds.NUMBER
        return LabelOutput.of(name, classes.indexed() if is_index else classes)

    return {role: output(role, name) for role, name in names.items()}


def _from_scores(scores: Array, kind: str) -> tuple[Array, Array]:
    """Return the raw predictions and the probabilities, each with a value for each class.

    Two classes get the margin as ``[-m, m]``, as in Spark, whose evaluator ranks by the second value alone.
    """
    if kind == logits.LOG_PROBABILITIES and scores.shape[1] == 1:
        scores, kind = np.exp(scores), logits.PROBABILITIES
    if kind == logits.PROBABILITIES:
        scores = np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores
        scores = np.log(scores.clip(np.finfo(np.float64).tiny, 1))
    elif scores.shape[1] == 1:
        scores = np.hstack([np.zeros_like(scores), scores])
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(1, keepdims=True))
        raw = np.diff(scores) * [-1, 1] if scores.shape[1] == 2 else scores
    return raw, powers / powers.sum(1, keepdims=True)
