"""Finds out what a transformation does with each of ``source_cols``, by trying it on a few training rows.

A frame to score lacks the columns that only the labels come from, and the function was written for rows that
have them. A column counts as one of those only on evidence. Where the trials leave doubt, scoring needs it.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders import Dataset, Ragged, Struct, Transformation
from data_loaders.decode.arrow import Array, objects
from data_loaders.decode.rows import Rows, between, join, row_count, take
from data_loaders.decode.structs import length_of
from horovod_spark_ext.scoring.task import row_hashes
from horovod_spark_ext.staging.metadata import Metadata, parquet_metadata
from horovod_spark_ext.training.columns import seeded
from horovod_spark_ext.training.job import Job

logger = logging.getLogger(__name__)

_ROW_GROUPS = 4
_READ_ROWS, _READ_BYTES = 1 << 16, 16 << 20
_TRIAL_ROWS, _DISTINCT_ROWS = 32, 128


@dataclass(frozen=True)
class Sources:
    """What the trials showed.

    Attributes:
        optional: The columns that no feature comes from. Each has one or two rows to stand in for it, or None
            if the transformation runs without it.
        of_labels: The columns that the labels may come from.
    """

    optional: dict[str, Any] = field(default_factory=dict)
    of_labels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class WithStandIns:
    """Runs the user's ``functions`` on a batch that may lack columns, whose stand-ins are in ``rows``.

    The trials saw few rows, so each batch is also tried with a second stand-in, which must change no feature.
    """

    functions: Transformation
    rows: Rows
    features: Sequence[str]

    def __call__(self, batch: Rows) -> Rows:
        absent = {name: rows for name, rows in self.rows.items() if name not in batch}
        result = self._run(batch, absent, 0)
        if (
            any(length_of(rows) > 1 for rows in absent.values())
            and self._differ(result, self._run(batch, absent, -1))
            # A function that draws random numbers differs from itself too, and so shows nothing.
            and not self._differ(result, self._run(batch, absent, 0))
        ):
            raise ValueError(
                f"The rows lack {list(absent)} of source_cols, or have a null there, and the transformation "
                "makes a feature of some of them from it. Give every row that value."
            )
        return result

    def _run(self, batch: Rows, absent: Rows, choice: int) -> Rows:
        if not absent:
            return self.functions(batch)
        copies = {name: values.copy() for name, values in batch.items()}  # A function may write into them.
        return self.functions(copies | _repeated(absent, choice, row_count(batch)))

    def _differ(self, one: Rows, other: Rows) -> bool:
        # Dropping a row by its label changes no feature.
        if row_count(one) != row_count(other):
            return False
        return not all(_are_equal(one[name], other[name]) for name in self.features if name in one)


def _repeated(rows: Rows, choice: int, count: int) -> Rows:
    return {name: values[np.full(count, choice % length_of(values))] for name, values in rows.items()}


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and one.dtype.kind in "biuf":
        return np.array_equal(one, other, equal_nan=True)
    return row_hashes([one]) == row_hashes([other])


def _candidates(values: Any) -> Iterator[Any]:
    """Yield rows that could stand in for a column. The model saves them, so none is one row's own data."""
    yield from (_made_up(values[:1], number) for number in (0, 1))
    if _is_scalar(values):  # A function that looks its values up takes only a category that occurs.
        _, firsts, counts = np.unique(values, return_index=True, return_counts=True)
        for at in np.argsort(-counts, kind="stable")[:2]:
            if counts[at] > 1:
                yield values[firsts[[at]]]


def _made_up(values: Any, number: int) -> Any:
    """The same types and shapes, with this number, or its digit, in each place."""
    if isinstance(values, Struct):
        return values.map_fields(lambda field: _made_up(field, number))
    if isinstance(values, Ragged):
        return values.with_values(_made_up(values.values, number))
    if isinstance(values, str | bytes):
        return str(number) if isinstance(values, str) else str(number).encode()
    if values.dtype.kind != "O":
        return np.full_like(values, number)
    return objects([_made_up(cell, number) for cell in values.flat]).reshape(values.shape)


def _is_scalar(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 1 and np.isscalar(values[0])


def sources_of(job: Job, source_cols: Sequence[str] | None, sample: Mapping[str, Any] | None) -> Sources:
    """Try the job's transformation without each source column, and with its values in other rows.

    Raises:
        ValueError: The transformed ``sample`` lacks a column that the network or the loss takes.
    """
    if not source_cols:
        return Sources({}, list(job.label_cols))
    if sample is not None and not job.has_custom_batches:
        _check_made(job, sample)
    targets = [*job.label_cols, *filter(None, [job.sample_weight_col])]
    named = [name for name in source_cols if name in targets and name not in job.feature_cols]
    first, rest = job.reader_options.transformation.split()
    trial = _Trial(rest, job.feature_cols, targets)
    read = first(_spread(job.reader_options.train))
    rows = trial.kept(_varied(read))
    if not row_count(rows) or (plain := trial.features(rows)) is None:
        return Sources(dict.fromkeys(named), list(source_cols))
    is_random = trial.features(rows) != plain  # It draws from a generator of its own.

    def stand_ins(name: str, most: int) -> Rows:
        def suits(row: Any) -> bool:
            features = trial.features(rows | _repeated({name: row}, 0, row_count(rows)))
            return bool(features) if is_random else features == plain

        return join([{name: row} for row in islice(filter(suits, _candidates(read[name])), most)])

    optional: dict[str, Any] = {}
    if is_random:  # No trial can then tell what a feature comes from.
        for name in named:
            optional |= stand_ins(name, 1)
        return Sources(optional, list(source_cols))

    of_labels, plain_targets = [], trial.targets(rows)
    for name in (name for name in source_cols if name in rows):
        moved = rows | take({name: rows[name]}, np.roll(np.arange(row_count(rows)), 1))
        features = trial.features(moved)
        makes_target = name in named or trial.targets(moved) not in (plain_targets, None)
        if makes_target or features in (plain, None):
            of_labels.append(name)
        if name in job.feature_cols or features not in (plain, None):
            continue
        if trial.features({other: values for other, values in rows.items() if other != name}) == plain:
            optional[name] = None
        elif makes_target:
            optional |= stand_ins(name, 2)
    return Sources(optional, of_labels)


def _check_made(job: Job, sample: Mapping[str, Any]) -> None:
    weight = filter(None, [job.sample_weight_col])
    roles = {"feature_cols": job.feature_cols, "label_cols": job.label_cols, "sample_weight_col": weight}
    for parameter, names in roles.items():
        for name in (name for name in names if name not in sample):
            raise ValueError(
                f"{parameter} names {name!r}, but the rows that are read from source_cols and transformed "
                f"have only {list(sample)}. Return it from a transformation, or add it to source_cols."
            )


def made_metadata(job: Job, sample: Mapping[str, Any] | None) -> Metadata:
    """Describe the labels that a transformation makes, as staging describes those that are read."""
    made = (name for name in job.label_cols if name not in job.reader_options.train.columns)
    arrays = {name: sample[name] for name in made if sample and isinstance(sample.get(name), np.ndarray)}
    return parquet_metadata(
        {
            name: SimpleNamespace(shape=values.shape[1:], stored_type=pa.from_numpy_dtype(values.dtype))
            for name, values in arrays.items()
            if values.dtype.kind in "biuf"
        }
    )


def for_scoring(
    transformation: Transformation, optional: Mapping[str, Any], features: Sequence[str]
) -> Transformation:
    """Adapt the fit's transformation to frames that may lack any of the ``optional`` columns."""
    rows = {name: row for name, row in optional.items() if row is not None}
    edits = [edit for edit in transformation.edit_fields or () if edit[0] in features]
    if rows:
        functions = Transformation(transformation.row_fn, transformation.batch_fn)
        transformation = replace(
            transformation, row_fn=None, batch_fn=WithStandIns(functions, rows, features)
        )
    return replace(transformation, edit_fields=edits)


class _Trial:
    """Runs a transformation with fixed random numbers. A result is its rows' hashes, or None if it raised."""

    def __init__(
        self, transformation: Transformation, features: Sequence[str], targets: Sequence[str]
    ) -> None:
        self._whole, self._features, self._targets = transformation, features, targets
        self._for_features = for_scoring(transformation, {}, features)

    def features(self, rows: Rows) -> list[int] | None:
        return _hashes(self._for_features, rows, self._features)

    def targets(self, rows: Rows) -> list[int] | None:
        return _hashes(self._whole, rows, self._targets)

    def kept(self, rows: Rows) -> Rows:
        """Leave out the rows that the transformation drops, so that a result's rows are those given."""
        if (whole := self.features(rows)) is None or len(whole) == row_count(rows):
            return rows
        alone = (self.features(between(rows, row, row + 1)) for row in range(row_count(rows)))
        return take(rows, np.flatnonzero([each != [] for each in alone]))


def _hashes(transformation: Transformation, rows: Rows, names: Sequence[str]) -> list[int] | None:
    try:
        with seeded(0):
            result = transformation(copy.deepcopy(rows))
        return row_hashes(result[name] for name in names) if row_count(result) else []
    except Exception:  # It needs the column that was changed, or something that only a worker has.
        logger.debug("A trial of the transformation failed.", exc_info=True)
        return None


def rows_made_per_row(dataset: Dataset, transformation: Transformation) -> float:
    """Estimate how many rows the user's functions make of one. It is 1 if the driver cannot run them."""
    if transformation.row_fn is None and transformation.batch_fn is None:
        return 1
    try:
        rows = _spread(dataset)
        # Evenly spaced rows could fall in step with a function that keeps every tenth.
        picked = np.random.default_rng(0).permutation(row_count(rows))[:_DISTINCT_ROWS]
        with seeded(0):
            return row_count(transformation(take(rows, picked))) / len(picked)
    except Exception:  # It needs something that only a worker has, or a worker will raise the same error.
        logger.debug("A trial of the transformation failed.", exc_info=True)
        return 1


def _spread(dataset: Dataset) -> Rows:
    """Read the first rows of a few row groups, because in a sorted table one may hold a single class."""
    groups = _evenly(np.flatnonzero(dataset.group_rows), _ROW_GROUPS)
    rows = min(_READ_ROWS, max(_TRIAL_ROWS, _READ_BYTES // max(dataset.row_bytes, dataset.avg_row_size, 1)))
    numbers = np.arange(len(dataset.group_rows))
    alone = (replace(dataset, group_rows=dataset.group_rows * (numbers == group)) for group in groups)
    return join([each.head(int(rows) // len(groups)) for each in alone])


def _varied(rows: Rows) -> Rows:
    """Pick rows from all over, and rows with each scalar column's distinct values, since some may be rare."""
    scalars = list(filter(_is_scalar, rows.values()))
    picked = [_evenly(np.arange(row_count(rows)), _TRIAL_ROWS)]
    for values in scalars[: _DISTINCT_ROWS // 2]:
        firsts = np.unique(values, return_index=True)[1]
        picked.append(_evenly(firsts, max(2, _DISTINCT_ROWS // len(scalars))))
    return take(rows, np.unique(np.concatenate(picked)))


def _evenly(values: Array, most: int) -> Array:
    picked: Array = values[np.linspace(0, len(values) - 1, min(len(values), most)).astype(int)]
    return picked
