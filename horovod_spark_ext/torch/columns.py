"""Describes a fit's columns to the user's code, so that it can size a network by them."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from data_loaders.decode.rows import between, row_count
from data_loaders.stored_paths import public
from data_loaders.tensors import to_tensor
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shapes import row_shape

Shape = tuple[int | None, ...]

_TRIAL_ROWS, _TRIAL_BYTES = 64, 16 << 20
_MOST_TRIAL_ROWS = 1 << 16


@public("horovod_spark_ext.torch")
@dataclass(frozen=True, kw_only=True)
class ColumnSpec:
    """One column as a batch has it, after the transformations, ``column_dtypes`` and ``input_shapes``.

    Attributes:
        name: The column's name.
        dtype: The type of its tensors. None for text and bytes, which a batch has as a list.
        shape: The shape of one row, without the batch axis: ``()`` for a scalar. An axis is None if its
            length differs between rows or between batches.
    """

    name: str
    dtype: torch.dtype | None
    shape: tuple[int | None, ...]

    @property
    def size(self) -> int:
        """The number of values in a row: 1 for a scalar.

        Raises:
            ValueError: If the rows differ in length.
        """
        if None in self.shape:
            raise ValueError(
                f"Column {self.name!r} has rows of shape {self.shape}, whose length varies, so it has no "
                "size. Pad it with pad_to, or in a transformation."
            )
        return math.prod(length or 0 for length in self.shape)


def columns_of(job: Job) -> dict[str, ColumnSpec]:
    """Describe each column of the training batches. The result is the same on every rank."""
    options = job.reader_options
    columns = _transformed(job) if options.transformation else _stored(job)
    for parameter, names in (("input_shapes", job.feature_cols), ("label_shapes", job.label_cols)):
        for name, wanted in zip(names, getattr(job, parameter) or (), strict=False):
            if wanted is not None and name in columns and None not in (shape := columns[name].shape):
                stored = tuple(length or 0 for length in shape)
                shape = row_shape(parameter, name, stored, wanted, options.batch_size)
                columns[name] = replace(columns[name], shape=shape)
    return columns


def _stored(job: Job) -> dict[str, ColumnSpec]:
    return {
        name: ColumnSpec(
            name=name, dtype=_tensor_type(name, np.empty(0, each.dtype)), shape=tuple(each.shape)
        )
        for name, each in job.reader_options.train.columns.items()
    }


def _transformed(job: Job) -> dict[str, ColumnSpec]:
    """Run the transformation on batches of the first rows. Only a length that they all have is known."""
    train, transformation = job.reader_options.train, job.reader_options.transformation
    most = min(train.num_rows, _MOST_TRIAL_ROWS, max(2, _TRIAL_BYTES // max(train.row_bytes, 1)))
    # Single rows show a length that follows the batch's longest row.
    for count in dict.fromkeys((min(_TRIAL_ROWS, most), most)):
        rows = train.head(count)
        trials = [between(rows, row, row + 1) for row in range(min(count, 8))] + [rows]
        if batches := _results(transformation, trials):
            break
    else:
        raise ValueError(
            f"The transformation drops each of the first {most:,} training rows, so the columns that it "
            "makes are not known. Filter those rows out of the frame instead."
        )
    declared = {edit[0]: tuple(edit[2]) for edit in transformation.edit_fields or ()}
    columns = {}
    for name, values in batches[-1].items():
        cells = [cell for batch in batches for cell in batch.get(name, ())]
        shape = declared.get(name, _common_shape([np.shape(cell) for cell in cells]))
        is_ragged = values.dtype.kind == "O" and isinstance(cells[0], np.ndarray)
        columns[name] = ColumnSpec(
            name=name, dtype=_tensor_type(name, cells[0] if is_ragged else values), shape=shape
        )
    return columns


def _results(transformation: Any, trials: list[dict[str, Any]]) -> list[Mapping[str, Any]]:
    """Transform each batch with the same random numbers on every rank, and leave the fit's as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    results = []
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            for trial in trials:
                try:
                    results.append(transformation({name: each.copy() for name, each in trial.items()}))
                except Exception:
                    if trial is trials[-1]:  # A function for batches need not take a single row.
                        raise
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
    return [each for each in results if row_count(each)]


def _common_shape(shapes: list[tuple[int, ...]]) -> Shape:
    lengths = zip(*(shape for shape in shapes if len(shape) == len(shapes[-1])), strict=True)
    return tuple(axis[0] if len(set(axis)) == 1 else None for axis in lengths)


def _tensor_type(name: str, values: Any) -> torch.dtype | None:
    return getattr(to_tensor(name, values), "dtype", None)
