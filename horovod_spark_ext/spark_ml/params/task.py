"""The parameters of ``task``, which an estimator hands on to its model, and the columns that they name."""

from __future__ import annotations

import datetime
import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from horovod_spark_ext.scoring import logits, predictions
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Declared, Option, option
from horovod_spark_ext.training.classes import MAX_CLASSES, NUMBER, SUBJECT, Classes

CLASSIFICATION, REGRESSION = "classification", "regression"
_ALWAYS_ADDED = (predictions.RAW, predictions.PROBABILITY, predictions.PREDICTION)
_FOR_CLASSES = (
    *(predictions.RAW, predictions.PROBABILITY, predictions.PREDICTED_LABEL, predictions.LABEL_INDEX),
    *("output_kind", "classes"),
)


def _column_name(name: str, value: Any) -> str:
    return value if isinstance(value, str) else checks.refuse(name, "a column's name, or '' for none", value)


def check_classes(name: str, value: Any) -> list[Any]:
    classes = [_plain(each) for each in checks.list_of()(name, value)]
    kinds = {
        Real if isinstance(each, Real) and not isinstance(each, bool) else type(each) for each in classes
    }
    is_usable = len(kinds) == 1 and kinds <= {Real, bool, str, bytes, datetime.date, datetime.datetime}
    if not is_usable or not 2 <= len(set(classes)) == len(classes) <= MAX_CLASSES:
        checks.refuse(name, f"from 2 to {MAX_CLASSES:,} distinct values of one type", value)
    if kinds == {Real} and classes != sorted(classes):  # Spark's evaluator takes the second for positive.
        checks.refuse(name, "in ascending order if they are numbers", value)
    return classes


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return float(value) if isinstance(value, Decimal) else value


def check_class_weight(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        is_balanced = isinstance(value, str) and value == "balanced"
        return value if is_balanced else checks.refuse(name, "'balanced' or a dict by class", value)
    for key, weight in value.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            checks.refuse(f"{name}[{key!r}]", "a finite number of 0 or more", weight)
    return {_plain(key): float(weight) for key, weight in value.items()}


class TaskParams(Declared):
    """What the network predicts, and the columns in which ``transform`` gives that."""

    task: Option[str] = option(
        "`'classification'` or `'regression'`. It brings a default loss and optimizer, encodes the classes, "
        "and makes `transform` add the columns of Spark's own models.",
        checks.one_of(CLASSIFICATION, REGRESSION),
    )
    output_kind: Option[str] = option(
        "Whether a classifier gives `'logits'`, `'probabilities'` or `'log_probabilities'`. If absent, its "
        "last activation or its loss tells. Failing those, the values do, or the model asks for this. A "
        "loss that would mistake the outputs is refused.",
        checks.one_of(logits.LOGITS, logits.PROBABILITIES, logits.LOG_PROBABILITIES),
    )
    predictionCol: Option[str] = option(
        "The column of a task's prediction. Here and below, `''` leaves the column out.",
        _column_name,
        default="prediction",
    )
    probabilityCol: Option[str] = option(
        "The column of the classes' probabilities.", _column_name, default="probability"
    )
    rawPredictionCol: Option[str] = option(
        "The column of the classes' logits.", _column_name, default="rawPrediction"
    )
    predictedLabelCol: Option[str] = option(
        "The column of the predicted class. If absent, `predictedLabel` for a label that is not a number.",
        _column_name,
    )
    labelIndexCol: Option[str] = option(
        "The column of the label's class index, where the frame has the label. If absent, `<label>__index` "
        "for a label that is not a number. It is -1 for a value that is no class. With numeric classes "
        "other than 0 to n - 1, set it for Spark's `logLoss` and binary evaluator.",
        _column_name,
    )

    def _task(self) -> str | None:
        task: str | None = self.getOrDefault("task")
        return task

    def _output_kind(self) -> str | None:
        kind: str | None = self.getOrDefault("output_kind")
        return kind

    def _about_task(self) -> Mapping[str, Any]:
        return (self.getOrDefault("_learnt") or {}).get(SUBJECT) or {}

    def _classes(self) -> Classes | None:
        """Return a classifier's classes, once the fit has learnt them."""
        stored = self._about_task().get("classes") if self._task() == CLASSIFICATION else None
        return stored and Classes.from_stored(stored)

    def _check_task(self, labels: list[str]) -> None:
        """Refuse the settings that would have no effect, and labels that a task cannot have."""
        task = self._task()
        for name in filter(
            self._is_given, filter(self.hasParam, () if task == CLASSIFICATION else _FOR_CLASSES)
        ):
            raise ValueError(f'{name} would have no effect without task="classification". Leave it out.')
        if task is None and self._is_given(predictions.PREDICTION):
            raise ValueError("predictionCol would have no effect without a task. Pass task, or leave it out.")
        if task is not None and len(labels) != 1:
            raise ValueError(
                f"task={task!r} gives one prediction, and so needs one label, but label_cols is {labels}. "
                "Name one column, or leave task out and pass a loss."
            )

    def _check_task_columns(self, added: Mapping[str, str], present: list[str]) -> None:
        """Refuse to score unless each of the ``added`` columns, by parameter, has a name of its own."""
        if self._task() == CLASSIFICATION and self._classes() is None:
            raise ValueError("The model has no classes, which only a fit finds. Give task to the estimator.")
        if not added:
            raise ValueError("Every output column is left out. Give predictionCol a name.")
        taken = {name.lower() for name in present}
        for param, name in added.items():
            if name.lower() in taken:
                raise ValueError(
                    f"The output column {name!r} already exists in the DataFrame or among the outputs. Drop "
                    f"it, or choose another name with {param} or set{param[0].upper()}{param[1:]}."
                )
            taken.add(name.lower())

    def _task_columns(self, *, has_label: bool) -> dict[str, str]:
        """Name the columns that the task adds, by the parameter that names each."""
        if (classes := self._classes()) is None:
            names = {predictions.PREDICTION: self.getPredictionCol()}
        else:
            usual = {
                predictions.PREDICTED_LABEL: "predictedLabel",
                predictions.LABEL_INDEX: f"{classes.column}__index",
            }
            names = {role: self.getOrDefault(role) for role in _ALWAYS_ADDED}
            names |= ({} if classes.kind == NUMBER else usual) | self._given(*usual)
            names |= {} if has_label else {predictions.LABEL_INDEX: ""}
        return {role: name for role, name in names.items() if name}
