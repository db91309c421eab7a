"""The metrics that a Keras classifier takes by name, whatever its outputs are.

Keras's own want one probability a row, and would cut a logit at 0.5 or rank both of two outputs together.
"""

from __future__ import annotations

from typing import Any

import keras
from keras import metrics, ops

from data_loaders.stored_paths import public
from horovod_spark_ext.scoring.logits import PROBABILITIES

NAMES = ("accuracy", "acc", "auc", "f1", "precision", "recall")
# Keras's 200 would put all the probabilities of a rare class in the first few bins.
_BINARY_THRESHOLDS = 4000


@keras.saving.register_keras_serializable("horovod_spark_ext")
@public("horovod_spark_ext.keras")
class ClassMetric(metrics.Metric):  # type: ignore[misc]
    """A classifier's metric, on logits or probabilities, with class indices or soft labels.

    With two classes it is that of the second. With more, all but accuracy are means over the classes that
    occur. ``task="classification"`` makes one for each metric that is given by name.

    Args:
        name: "accuracy", "acc", "auc", "f1", "precision" or "recall".
        classes: The number of classes.
        from_logits: Whether the outputs are logits or log-probabilities, and not probabilities.
        dtype: The type of the result.
    """

    def __init__(self, name: str, classes: int, from_logits: bool, dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self._classes, self._from_logits = classes, from_logits
        if name != "auc":
            # For each class, its right guesses, all its guesses and its rows.
            self._counts = self.add_variable((3, classes), "zeros", name="counts")
        elif classes == 2:
            self._auc = metrics.AUC(_BINARY_THRESHOLDS)
        else:
            self._auc = metrics.AUC(multi_label=True, num_labels=classes)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count a batch.

        Args:
            y_true: Class indices, or probabilities, of which the highest counts.
            y_pred: One output a row for two classes, or one for each class.
            sample_weight: One weight a row.
        """
        scores, labels = self._rows(y_pred), self._rows(y_true)
        if scores.shape[1] == 1:
            scores = ops.concatenate([ops.zeros_like(scores) if self._from_logits else 1 - scores, scores], 1)
        scores = ops.softmax(scores) if self._from_logits else scores
        indices = ops.argmax(labels, 1) if labels.shape[1] > 1 else ops.cast(ops.round(labels[:, 0]), "int32")
        truth = ops.one_hot(indices, self._classes, dtype=self.dtype)
        weights = ops.ones_like(labels[:, :1]) if sample_weight is None else self._rows(sample_weight)
        if self.name == "auc":
            first = int(self._classes == 2)
            self._auc.update_state(truth[:, first:], scores[:, first:], weights)
            return
        guesses = ops.one_hot(ops.argmax(scores, 1), self._classes, dtype=self.dtype)
        self._counts.assign_add(ops.sum(ops.stack([guesses * truth, guesses, truth]) * weights, 1))

    def result(self) -> Any:
        """Return the metric over the batches so far."""
        name, is_binary = self.name, self._classes == 2
        if name == "auc":  # Keras gives a class that has no row an area of 0.
            rows = self._auc.true_positives[0] + self._auc.false_negatives[0]
            return self._auc.result() / (1 if is_binary else ops.mean(ops.cast(rows > 0, self.dtype)))
        hits, guesses, rows = ops.unstack(ops.convert_to_tensor(self._counts))
        if name in ("accuracy", "acc"):
            return ops.divide_no_nan(ops.sum(hits), ops.sum(rows))
        each = ops.divide_no_nan(
            hits, {"precision": guesses, "recall": rows, "f1": (guesses + rows) / 2}[name]
        )
        occurring = ops.sum(ops.cast(guesses + rows > 0, self.dtype))
        return each[1] if is_binary else ops.divide_no_nan(ops.sum(each), occurring)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {**super().get_config(), "classes": self._classes, "from_logits": self._from_logits}

    def _rows(self, values: Any) -> Any:
        values = ops.cast(values, self.dtype)
        return ops.reshape(values, (-1, values.shape[-1] if len(values.shape) > 1 else 1))


def for_classes(given: Any, classes: int, kind: str) -> Any:
    """Replace the names among an estimator's ``metrics``."""

    def metric(each: Any) -> Any:
        is_named = isinstance(each, str) and each.lower() in NAMES
        return ClassMetric(each.lower(), classes, kind != PROBABILITIES) if is_named else each

    return keras.tree.map_structure(metric, given)
