"""Finds out what a transformation does with each of ``source_cols``, by trying it on a few training rows.

A frame to score lacks the columns that only the labels come from, and the function was written for rows that
have them. A column counts as one of those only on evidence. Where the trials leave doubt, scoring needs it.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders import Dataset, Transformation
from data_loaders.decode.arrow import Array
from data_loaders.decode.rows import Rows, between, join, row_count, take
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
        optional: The columns that no feature comes from. Each has one row to stand in for it, or None if the
            transformation runs without it.
        of_labels: The columns that the labels may come from.
    """

    optional: dict[str, Any] = field(default_factory=dict)
    of_labels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StandIns:
    """A built-in step of scoring. It adds the columns that a batch lacks, each from its one row."""

    rows: Rows

    def __call__(self, batch: Rows) -> Rows:
        absent = {name: row for name, row in self.rows.items() if name not in batch}
        return batch | take(absent, np.zeros(row_count(batch), np.int64))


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
    rows = trial.kept(_varied(first(_spread(job.reader_options.train))))
    if not row_count(rows) or (plain := trial.features(rows)) is None:
        return Sources(dict.fromkeys(named), list(source_cols))
    if trial.features(rows) != plain:  # It draws from a generator of its own, so no trial can tell anything.
        return Sources(take({name: rows[name] for name in named}, np.zeros(1, np.int64)), list(source_cols))

    optional: dict[str, Any] = {}
    of_labels, plain_targets = [], trial.targets(rows)
    for name in (name for name in source_cols if name in rows):
        moved = rows | take({name: rows[name]}, np.roll(np.arange(row_count(rows)), 1))
        features = trial.features(moved)
        makes_target = name in named or trial.targets(moved) not in (plain_targets, None)
        if makes_target or features in (plain, None):
            of_labels.append(name)
        if name in job.feature_cols or features not in (plain, None):
            continue
        others = {other: values for other, values in rows.items() if other != name}
        stand_in = take({name: rows[name]}, np.zeros(1, np.int64))
        if trial.features(others) == plain:
            optional[name] = None
        elif makes_target and trial.features(StandIns(stand_in)(others)) == plain:
            optional |= stand_in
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
    before = list(transformation.before)
    if rows:
        before.append(StandIns(rows))
    edits = [edit for edit in transformation.edit_fields or () if edit[0] in features]
    return replace(transformation, before=before, edit_fields=edits)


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


def _spread(dataset: Dataset) -> Rows:
    """Read the first rows of a few row groups, because in a sorted table one may hold a single class."""
    groups = _evenly(np.flatnonzero(dataset.group_rows), _ROW_GROUPS)
    rows = min(_READ_ROWS, max(_TRIAL_ROWS, _READ_BYTES // max(dataset.row_bytes, dataset.avg_row_size, 1)))
    numbers = np.arange(len(dataset.group_rows))
    alone = (replace(dataset, group_rows=dataset.group_rows * (numbers == group)) for group in groups)
    return join([each.head(int(rows) // len(groups)) for each in alone])


def _varied(rows: Rows) -> Rows:
    """Pick rows from all over, and rows with each scalar column's distinct values, since some may be rare."""
    scalars = [
        values
        for values in rows.values()
        if isinstance(values, np.ndarray) and values.ndim == 1 and np.isscalar(values[0])
    ]
    picked = [_evenly(np.arange(row_count(rows)), _TRIAL_ROWS)]
    for values in scalars[: _DISTINCT_ROWS // 2]:
        firsts = np.unique(values, return_index=True)[1]
        picked.append(_evenly(firsts, max(2, _DISTINCT_ROWS // len(scalars))))
    return take(rows, np.unique(np.concatenate(picked)))


def _evenly(values: Array, most: int) -> Array:
    picked: Array = values[np.linspace(0, len(values) - 1, min(len(values), most)).astype(int)]
    return picked
