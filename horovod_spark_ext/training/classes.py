"""A label's classes, and the steps that turn a batch's labels into class indices and into weights."""

from __future__ import annotations

import datetime
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from data_loaders.decode.arrow import Array
from data_loaders.decode.rows import row_count
from data_loaders.reading.augmentation import AugmentFn
from data_loaders.reading.transformation import checked_batch
from horovod_spark_ext.training.job import Job

# The key in `_learnt`. It has "has_default_loss", and "classes" and "weights" or "mean" and "std".
SUBJECT = "task"
MAX_CLASSES = 100_000
# The index of a label that is none of the classes. Spark's evaluators count it as a miss.
UNKNOWN = -1
# The column of a batch that has the class weights, if the fit has no sample_weight_col.
WEIGHT_COLUMN = "class_weight"

# Saved models and runs hold these names.
NUMBER, BOOLEAN, STRING, BINARY = "number", "boolean", "string", "binary"
DATE, TIMESTAMP, TIMESTAMP_NTZ = "date", "timestamp", "timestamp_ntz"

_EPOCHS = {
    DATE: datetime.date(1970, 1, 1),
    TIMESTAMP: datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc),
    TIMESTAMP_NTZ: datetime.datetime(1970, 1, 1),
}


class UnknownClassError(ValueError):
    """A label holds a value that the network has no output for."""


@dataclass(frozen=True)
class Classes:
    """The distinct values of a label, in the order of the network's outputs. Numbers ascend.

    Attributes:
        column: The label's name.
        kind: The label's type, as one of this module's names.
        values: The values as a batch has them, so a date is a number of days.
    """

    column: str
    kind: str
    values: tuple[Any, ...]

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Classes:
        values = stored["values"]
        values = map(bytes.fromhex, values) if stored["kind"] == BINARY else values
        return cls(stored["column"], stored["kind"], tuple(values))

    @classmethod
    def from_labels(cls, column: str, kind: str, labels: Sequence[Any]) -> Classes:
        """Take the Python values that the frame has, in this order."""
        if kind in _EPOCHS:
            labels = [(each - _EPOCHS[kind]) // _unit(kind) for each in labels]
        return cls(column, kind, tuple(labels))

    def stored(self) -> dict[str, Any]:
        """Return the classes in a form that JSON can hold."""
        values = map(bytes.hex, self.values) if self.kind == BINARY else self.values
        return {"column": self.column, "kind": self.kind, "values": list(values)}

    def __len__(self) -> int:
        return len(self.values)

    def indexed(self) -> Classes:
        """Return the classes as a batch has them once the label is encoded."""
        return Classes(self.column, NUMBER, tuple(range(len(self))))

    def as_label(self, value: Any) -> Any:
        """Turn a batch's value into the Python value that the frame has."""
        if self.kind not in _EPOCHS or not isinstance(value, int):
            return value
        return _EPOCHS[self.kind] + value * _unit(self.kind)

    @property
    def labels(self) -> list[Any]:
        return [self.as_label(each) for each in self.values]

    def indices(self, values: Array) -> Array:
        """Look up each value's class. One that has none gets ``UNKNOWN``."""
        values = one_a_row(self.column, values)
        if values.dtype.kind == "O" or self.kind in (STRING, BINARY):
            return np.fromiter(map(self._positions.get, values, repeat(UNKNOWN)), np.int64, len(values))
        # A column of floats may have been rounded since the classes were read.
        known, order = self._array_and_order
        known = known.astype(values.dtype) if values.dtype.kind == "f" else known
        found = order[np.searchsorted(known, values, sorter=order).clip(max=len(known) - 1)]
        return np.where(known[found] == values, found, UNKNOWN).astype(np.int64, copy=False)

    def known_indices(self, values: Array) -> Array:
        """Look up each value's class, and raise ``ValueError`` for one that has none."""
        indices = self.indices(values)
        if (indices == UNKNOWN).any():
            raise self.unknown_error(values.reshape(-1)[indices == UNKNOWN].tolist())
        return indices

    def unknown_error(self, values: Sequence[Any]) -> ValueError:
        unknown = [self.as_label(each) for each in dict.fromkeys(values)]
        return UnknownClassError(
            f"The label {self.column!r} holds {listed(unknown)}, and the network's classes are "
            f"{listed(self.labels)}. Filter those rows out, or begin a new run that has every class."
        )

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.values)}

    @cached_property
    def _array_and_order(self) -> tuple[Array, Array]:
        return np.array(self.values), np.argsort(self.values)


@dataclass(frozen=True)
class EncodeLabel:
    """Replaces a batch's label with its class index. Scoring ``allows_unknown`` ones, and training not."""

    classes: Classes
    allows_unknown: bool = False

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if (name := self.classes.column) not in batch:
            return batch
        encode = self.classes.indices if self.allows_unknown else self.classes.known_indices
        return batch | {name: encode(batch[name])}


def _unit(kind: str) -> datetime.timedelta:
    return datetime.timedelta(days=1) if kind == DATE else datetime.timedelta(microseconds=1)


def classes_of(job: Job) -> Classes | None:
    """Return the classes of a job with ``task="classification"``."""
    is_classifier = any("classes" in facts for facts in job.column_facts.values())
    return Classes.from_stored(job.learnt[SUBJECT]["classes"]) if is_classifier else None


def add_unit_weights(batch: dict[str, Any]) -> dict[str, Any]:
    """Give each row the weight 1, so that a validation batch has the columns of a training batch."""
    return batch | {WEIGHT_COLUMN: np.ones(row_count(batch), np.float32)}


@dataclass(frozen=True)
class WeighClasses:
    """Multiplies each row's weight by that of its class. A soft label gets the mean by its probabilities.

    A training reader runs it as its ``augment_fn``, so validation rows keep their weights.

    Attributes:
        classes: The values that the batch's label has, which are indices if it is encoded.
        weights: One for each of those.
        column: The column of the rows' weights.
        augment_fn: The user's own. It runs first, since it may change labels.
    """

    classes: Classes
    weights: tuple[float, ...]
    column: str
    augment_fn: AugmentFn | None

    def __call__(self, batch: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        if self.augment_fn is not None:
            batch = checked_batch(self.augment_fn(batch, rng), "augment_fn")
        if missing := [name for name in (self.classes.column, self.column) if name not in batch]:
            raise ValueError(
                f"class_weight needs the column {missing[0]!r}, and a training batch has only {list(batch)}. "
                "Return it from the transformation and from augment_fn."
            )
        given = batch[self.column]
        factors = self._factors(batch[self.classes.column]).reshape(-1, *[1] * (given.ndim - 1))
        return batch | {self.column: (given * factors).astype(np.result_type(given, np.float32))}

    def _factors(self, labels: Array) -> Array:
        weights = np.array(self.weights)
        if labels.shape[1:] == weights.shape and len(weights) > 1:
            return np.asarray(labels @ weights)
        if labels.dtype.kind == "f" and self.classes.values == (0, 1):
            return np.asarray(np.interp(one_a_row(self.classes.column, labels), (0, 1), weights))
        return np.asarray(weights[self.classes.known_indices(labels)])


def weight_parameter(column: str | None) -> str:
    """Name the parameter from which a batch's column of weights comes, for a message."""
    return "class_weight" if column == WEIGHT_COLUMN else "sample_weight_col"


def weight_source(column: str) -> str:
    """Name that parameter, with the column if the user has named one."""
    return "class_weight" if column == WEIGHT_COLUMN else f"sample_weight_col {column!r}"


def one_a_row(column: str, values: Any) -> Array:
    """Return a label as a flat array, and raise ``ValueError`` unless it has one value a row."""
    is_flat = isinstance(values, np.ndarray) and values.size == len(values)
    if not is_flat or (values.size and isinstance(values.flat[0], np.ndarray)):
        raise ValueError(
            f"The label {column!r} has several values in a row, and a class is one value. Give each row one, "
            "or leave task and class_weight out and pass a loss of your own."
        )
    flat: Array = values.reshape(-1)
    return flat


def listed(values: Sequence[Any]) -> str:
    """Quote the first few values for a message."""
    shown = ", ".join(
        reprlib.repr(each) if isinstance(each, str | bytes) else str(each) for each in values[:8]
    )
    return f"[{shown}{f' and {len(values) - 8:,} more' if len(values) > 8 else ''}]"
