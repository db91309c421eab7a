"""What a fit learns about its label before it trains: the classes and their weights, or its mean."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark.sql import types

from data_loaders import Transformation
from data_loaders.decode.arrow import element_type
from data_loaders.preprocessing.statistics import Statistics, ValueCounts, Wanted
from horovod_spark_ext.runs.learnt import read_learnt
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.spark_ml.params.task import CLASSIFICATION, REGRESSION
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.staging.statistics import learn
from horovod_spark_ext.training import classes as kinds
from horovod_spark_ext.training.classes import MAX_CLASSES, SUBJECT, Classes, WeighClasses, listed, one_a_row
from horovod_spark_ext.training.job import Job

# A label of fractions with more values than this is taken for an amount.
_MOST_FRACTIONS = 100
_TRIAL_ROWS = 16
_KINDS = {"text": kinds.STRING, "bytes": kinds.BINARY, "bool": kinds.BOOLEAN}
_PYTHON_KINDS = {str: kinds.STRING, bytes: kinds.BINARY, bool: kinds.BOOLEAN, datetime.date: kinds.DATE}


@dataclass(frozen=True)
class Label:
    """The only label of a fit that has a ``task`` or a ``class_weight``.

    Attributes:
        classes: Those that the user has given.
        is_made: Whether a transformation may make or change it, so that only its result can be counted.
        needs_moments: Whether the user's code can see a regression label's mean and deviation.
    """

    name: str
    task: str | None
    classes: Sequence[Any] | None
    class_weight: str | Mapping[Any, float] | None
    is_made: bool
    needs_moments: bool

    def asking(self, wanted: Wanted) -> Wanted:
        """Add the label to the statistics that staging gathers, if it is stored as the network gets it."""
        return wanted if self.is_made else self._added_to(wanted)

    def learn(
        self, data: PreparedData, run: Run, spark: Any, stored: Statistics, transformation: Transformation
    ) -> dict[str, Any]:
        """Return the task's part of ``_learnt``. ``stored`` has the statistics of ``asking``."""
        earlier = read_learnt(run).get(SUBJECT, {})
        _check_values(self, data, transformation)
        statistics = stored
        if self.is_made and (self.classes is None or self.class_weight == "balanced"):
            statistics = learn(data, self._added_to(Wanted()), run.store, spark, transformation)
        if self.task == REGRESSION:
            found = statistics.moments.get(self.name)
            return dict(earlier) or ({} if found is None else {"mean": found.mean, "std": found.std})
        classes = self._fixed_classes(data, run, earlier.get("classes"))
        if (train := statistics.counts.get(self.name)) is not None:
            values = _values_in(self.name, statistics)
            classes = classes or self._found_classes(values, train.kind, data)
            _check_among(values, classes)
        assert classes is not None
        weights = None if self.class_weight is None else _weights(self.class_weight, classes, train)
        return {"classes": classes.stored(), "weights": weights}

    def check_known(self, classes: Classes, data: PreparedData, run: Run, spark: Any) -> None:
        """Refuse rows to evaluate whose label is none of the classes. A worker checks one that is made."""
        if not self.is_made:
            found = learn(data, self._added_to(Wanted()), run.store, spark).counts[self.name]
            _check_among(found.values, classes)

    def bound(self, job: Job, learnt: Mapping[str, Any]) -> Job:
        """Give the job the label's facts for ``columns``, and its training rows their class weights."""
        if "classes" not in learnt:
            return job.with_facts(self.name, mean=learnt.get("mean"), std=learnt.get("std"))
        classes, options = Classes.from_stored(learnt["classes"]), job.reader_options
        if self.task == CLASSIFICATION:
            job, classes = job.with_facts(self.name, classes=tuple(classes.labels)), classes.indexed()
        if self.class_weight is None or job.sample_weight_col is None:
            return job
        weigh = WeighClasses(classes, tuple(learnt["weights"]), job.sample_weight_col, options.augment_fn)
        return replace(job, reader_options=replace(options, augment_fn=weigh))

    def _fixed_classes(
        self, data: PreparedData, run: Run, stored: Mapping[str, Any] | None
    ) -> Classes | None:
        """Return the classes that the run's checkpoint was trained with, or else those that are given."""
        given = self.classes and _given_classes(self.name, self.classes, data)
        if self.task != CLASSIFICATION or not run.has_checkpoint():
            return given or None
        if stored is None:
            raise ValueError(
                f"Run {run.run_id!r} has a checkpoint, but has lost the classes that it was trained with. "
                "Restore its learnt.json, or choose another run_id."
            )
        earlier = Classes.from_stored(stored)
        if given and given.values != earlier.values:
            raise ValueError(
                f"Run {run.run_id!r} was trained with the classes {listed(earlier.labels)}, and classes is "
                f"{listed(given.labels)}. Give it the same, or choose another run_id."
            )
        return earlier

    def _found_classes(self, values: list[Any], kind: str, data: PreparedData) -> Classes:
        has_fractions = any(isinstance(each, float) and not each.is_integer() for each in values)
        if len(values) > (most := _MOST_FRACTIONS if has_fractions else MAX_CLASSES):
            raise ValueError(
                f"The label {self.name!r} has {len(values):,} distinct values, such as {listed(values)}, and "
                f"a label{' with fractions' * has_fractions} may have at most {most:,} classes. If it is an "
                'amount, use task="regression".'
            )
        classes = Classes(
            self.name, _KINDS.get(kind) or _kind_of_numbers(self.name, values, data), tuple(values)
        )
        if len(classes) < 2 and self.task == CLASSIFICATION:
            raise ValueError(
                f'task="classification" needs two classes or more, but the label {self.name!r} has only '
                f"{listed(classes.labels)}. Check label_cols, and the frame's filters."
            )
        return classes

    def _added_to(self, wanted: Wanted) -> Wanted:
        if self.task != REGRESSION:
            return replace(wanted, counted=(self.name,))
        return replace(wanted, continuous=(*wanted.continuous, self.name)) if self.needs_moments else wanted


def _check_values(label: Label, data: PreparedData, transformation: Transformation) -> None:
    """Refuse classes that are arrays, and amounts that are text, if the driver can tell."""
    try:
        values = transformation(data.train.head(2))[label.name]
    except Exception:  # It may need what only executors have. The first batch is checked too.
        return
    if label.task != REGRESSION:
        one_a_row(label.name, values)
    elif values.dtype.kind == "O" and isinstance(values[0], str | bytes):
        raise ValueError(
            f'task="regression" needs a number, but the label {label.name!r} holds text. Cast it, or use '
            'task="classification".'
        )


def _values_in(label: str, statistics: Statistics) -> list[Any]:
    """List the label's values in the training and the validation rows, and refuse a null or a NaN."""
    found = [each[label] for each in (statistics.counts, statistics.val_counts) if label in each]
    if missing := sum(each.missing for each in found):
        raise ValueError(
            f"The label {label!r} is null or NaN in {missing:,} rows, and neither is a class. Filter those "
            "rows out, or fill the label."
        )
    return sorted({value for each in found for value in each.values})


def _given_classes(label: str, given: Sequence[Any], data: PreparedData) -> Classes:
    is_timestamp = isinstance(given[0], datetime.datetime)
    kind = _timestamp_kind(label, data) if is_timestamp else _PYTHON_KINDS.get(type(given[0]), kinds.NUMBER)
    return Classes.from_labels(label, kind, [_as_label(each, kind) for each in given])


def _weights(given: str | Mapping[Any, float], classes: Classes, train: ValueCounts | None) -> list[float]:
    """Compute each class's weight as scikit-learn does. A class that has no weight, or no row, gets 1.

    Raises:
        ValueError: If a key is not a class, or every training row would weigh 0.
    """
    counts = dict(zip(train.values, train.counts, strict=True)) if train else dict.fromkeys(classes.values, 1)
    if isinstance(given, str):
        share = sum(counts.values()) / len(counts)
        return [share / counts.get(value, share) for value in classes.values]
    by_label, labels = {_as_label(key, classes.kind): weight for key, weight in given.items()}, classes.labels
    known = set(labels)
    # If every class has its weight, a further key is one that this fold or this sample happens to lack.
    if (unknown := [key for key in by_label if key not in known]) and not known <= by_label.keys():
        raise ValueError(
            f"class_weight names {listed(unknown)}, but the classes of the label {classes.column!r} are "
            f"{listed(labels)}. Use the label's own values as keys."
        )
    weights = [by_label.get(label, 1.0) for label in labels]
    if not any(weight for value, weight in zip(classes.values, weights, strict=True) if value in counts):
        raise ValueError(
            "class_weight is 0 for every class of the training rows, so nothing would be learnt."
        )
    return weights


def _check_among(values: Sequence[Any], classes: Classes) -> None:
    if unknown := sorted(set(values).difference(classes.values)):
        raise classes.unknown_error(unknown)


def _as_label(value: Any, kind: str) -> Any:
    """Read a timestamp as Spark's ``collect`` gives one, which is in the driver's time zone.

    Spark saves a tuner's grid as JSON, which turns a key that is a number or a boolean into text.
    """
    if isinstance(value, str) and kind in (kinds.NUMBER, kinds.BOOLEAN):
        with suppress(ValueError):
            return parsed if isinstance(parsed := json.loads(value), int | float) else value
    is_instant = isinstance(value, datetime.datetime) and kind == kinds.TIMESTAMP
    return value.astimezone(datetime.timezone.utc) if is_instant else value


def _kind_of_numbers(label: str, values: Sequence[Any], data: PreparedData) -> str:
    """Tell dates and timestamps from numbers. A transformation gets them as numbers, and may change them."""
    column = data.train.columns.get(label)
    stored = pa.null() if column is None else element_type(column.stored_type)[0]
    is_time = pa.types.is_date(stored) or pa.types.is_timestamp(stored)
    if not is_time or set(values).isdisjoint(data.train.head(_TRIAL_ROWS)[label].reshape(-1).tolist()):
        return kinds.NUMBER
    return kinds.DATE if pa.types.is_date(stored) else _timestamp_kind(label, data)


def _timestamp_kind(label: str, data: PreparedData) -> str:
    is_local = data.metadata.get(label, {}).get("spark_data_type") is types.TimestampNTZType
    return kinds.TIMESTAMP_NTZ if is_local else kinds.TIMESTAMP
