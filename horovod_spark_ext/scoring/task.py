"""What a Spark task does in ``transform``: it turns Arrow columns into output columns, row for row."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders import ColumnOptions, Ragged, Transformation
from data_loaders.decode.arrow import is_list, is_vector
from data_loaders.decode.columns import count_nulls, decode_batch, null_error, rows_with_nulls
from data_loaders.decode.nulls import KEEP
from data_loaders.decode.rows import row_count, take
from data_loaders.decode.structs import flattened
from data_loaders.reading.length_groups import by_length
from horovod_spark_ext.runtime import edited_code
from horovod_spark_ext.scoring.outputs import Output, with_cut_items
from horovod_spark_ext.scoring.padding import padded_parts, unpadded
from horovod_spark_ext.scoring.predictions import Predictions
from horovod_spark_ext.scoring.scorer import Array, PackedScorer, check_lengths, is_ragged
from horovod_spark_ext.training.shapes import Shape

# Sparse vectors become dense, so a batch is bounded in bytes as well as in rows.
_BATCH_BYTES = 64 << 20
_ROWS_FOR_ORDER = 32


@dataclass(frozen=True)
class Scoring:
    """All that a task needs to score its rows. The driver makes it, and it travels in the UDF."""

    scorer: PackedScorer
    columns: tuple[str, ...]  # What is read: the features, and whatever else a transformation gets.
    features: tuple[str, ...]
    outputs: tuple[Output, ...]
    options: ColumnOptions  # Its entries have the exact names of `columns`.
    transformation: Transformation | None
    batch_size: int
    shapes: Mapping[str, Shape]  # Row shapes in the training data.
    without_nan: frozenset[str]  # The features in which a NaN counts as a null.
    optional: frozenset[str]  # Columns that a batch does without if they hold a null.
    modules: Mapping[str, str]  # The digests of the user's modules on the driver.
    by_length: Sequence[str] = ()  # The columns whose length decides which rows share a batch.
    predictions: Predictions | None = None  # What makes the outputs of a model with a task.
    _checked: set[tuple[Shape, ...]] = field(default_factory=set)  # Shapes that passed `check_lengths`.

    def __call__(self, arrays: Sequence[pa.Array]) -> pa.StructArray:
        """Return the outputs as the fields c0, c1 and so on. They are null in a row that was dropped."""
        arrays = [self._nans_as_nulls(*each) for each in zip(self.columns, arrays, strict=True)]
        batch = pa.RecordBatch.from_arrays(arrays, names=list(self.columns))
        if unusable := [name for name in self.optional if count_nulls(batch[name])]:
            batch = batch.select([name for name in self.columns if name not in unusable])
        places, scored, parts = np.full(len(batch), -1), 0, []
        for rows, columns in self._batches(batch):
            places[rows] = np.arange(scored, scored := scored + len(rows))
            scorer, task = self.scorer.shared(), self.predictions
            values = task.values(scorer, columns) if task else scorer.predict(columns, len(self.outputs))
            parts.append(
                [output.of_batch(each, columns) for output, each in zip(self.outputs, values, strict=True)]
            )
        edited_code.check_same(self.modules)  # Loading the scorer has imported the user's modules by now.
        parts = parts or [[output.array(np.empty(0)) for output in self.outputs]]
        results = [pa.concat_arrays(pieces) for pieces in zip(*parts, strict=True)]
        if self.by_length or scored < len(batch):
            sources = pa.array(places, mask=places < 0)
            results = [column.take(sources) for column in results]
        results = [self._at_own_length(*each, batch) for each in zip(self.outputs, results, strict=True)]
        if self.predictions is not None:
            results = self.predictions.with_label_index(results, dict(zip(self.columns, arrays, strict=True)))
        return pa.StructArray.from_arrays(results, [f"c{index}" for index in range(len(results))])

    def batches(self, arrays: Sequence[pa.Array]) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield each batch that the scorer would get without the labels, with the numbers of its rows."""
        needed = (each for each in zip(self.columns, arrays, strict=True) if each[0] not in self.optional)
        return self._batches(pa.record_batch({name: self._nans_as_nulls(name, its) for name, its in needed}))

    def _at_own_length(self, output: Output, results: pa.Array, batch: pa.RecordBatch) -> pa.Array:
        """Keep a value for each item in line with the frame's own array, if that was truncated."""
        name: str = getattr(output, "items_of", None) or ""
        if name not in batch.schema.names or not is_list(batch[name].type) or name not in self.options.forms:
            return results
        return with_cut_items(results, batch[name], self.options.forms[name])

    @cached_property
    def _parts(self) -> tuple[Transformation, Transformation]:
        """The built-in steps that finish decoding, and the rest, which may have to be tried on a batch."""
        return (self.transformation or Transformation()).split()

    def _nans_as_nulls(self, name: str, cells: pa.Array) -> pa.Array:
        """Let ``on_null`` reach the NaNs of an encoded column, which are gone before ``_settle_nans``."""
        is_encoded = name in self.options.undecoded and pa.types.is_floating(cells.type)
        if (
            not is_encoded
            or name not in self.without_nan
            or (policy := self.options.null_policy(name)) == KEEP
        ):
            return cells
        if (is_nan := pc.is_nan(cells)).true_count and policy == "error":
            raise nan_error(name)
        return pc.if_else(is_nan, pa.nulls(len(cells), cells.type), cells)

    def _rows_to_drop(self, batch: pa.RecordBatch) -> Array:
        dropped = np.zeros(len(batch), bool)
        policies = {name: self.options.null_policy(name) for name in batch.schema.names}
        for name, policy in policies.items():
            if policy == "drop" and count_nulls(batch[name]):
                dropped |= rows_with_nulls(batch[name])
        for name, policy in policies.items():
            is_suspect = policy == "error" and count_nulls(batch[name])
            if is_suspect and (nulls := count_nulls(batch[name].filter(pa.array(~dropped)))):
                raise null_error(name, nulls, len(batch), exact=False)
        return dropped

    def _batches(self, batch: pa.RecordBatch) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield each batch that the scorer gets, with the numbers of its rows."""
        rows = np.flatnonzero(~self._rows_to_drop(batch))
        if not len(rows):
            return
        if self.by_length:
            order = by_length({name: batch[name] for name in self.by_length}, self.by_length)
            rows = order[np.isin(order, rows)]
        kept = batch.take(rows) if self.by_length or len(rows) < len(batch) else batch
        row_bytes = sum(values.nbytes for values in self._decode(kept.slice(0, 1), kept).values())
        size = max(1, min(self.batch_size, _BATCH_BYTES // max(row_bytes, 1)))
        for start in range(0, len(kept), size):
            yield from self._transformed(kept.slice(start, size), rows[start : start + size], kept)

    def _transformed(
        self, piece: pa.RecordBatch, rows: Array, whole: pa.RecordBatch
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        decoded = self._decode(piece, whole)
        if (dropped := self._settle_nans(decoded)).any():
            piece, rows = piece.filter(pa.array(~dropped)), rows[~dropped]
            decoded = take(decoded, np.flatnonzero(~dropped))
        if not len(rows):
            return
        rest = self._parts[1]
        if (shapes := tuple(values.shape[1:] for values in decoded.values())) not in self._checked:
            check_lengths(self.scorer.shared, decoded, self.features, self.shapes, rest)
            self._checked.add(shapes)
        is_in_order = not _reorders(unpadded(rest), decoded)
        decoded = unpadded(rest)(decoded)
        if row_count(decoded) == len(rows) and is_in_order:
            yield from padded_parts(rest.sequences, rows, decoded)
        elif row_count(decoded) > len(rows):
            raise ValueError(
                f"The transformation made {row_count(decoded)} rows of {len(rows)}, and transform gives one "
                "prediction a row. Call setApplyTransformations(False), or set one that adds no rows."
            )
        elif row_count(decoded):
            # The result does not show which rows were dropped or moved, so each is transformed alone.
            for row in range(len(rows)):
                yield from self._transformed(piece.slice(row, 1), rows[row : row + 1], whole)

    def _decode(self, batch: pa.RecordBatch, whole: pa.RecordBatch) -> dict[str, Array]:
        # A batch of nulls or of empty arrays does not show the shape to fill or pad to.
        shapes = {
            name: self.shapes[name]
            for name in batch.schema.names
            if self.shapes.get(name)
            if name in self.options.pad_to or name in self.options.forms or count_nulls(batch[name])
        }
        first, rest = self._parts
        shapes = self._shapes_to_fill(batch, whole) | shapes
        return first(decode_batch(batch, self.options, shapes, ragged=rest.has_user_steps))

    def _shapes_to_fill(self, piece: pa.RecordBatch, whole: pa.RecordBatch) -> dict[str, Shape]:
        """Take the shape of a column that is all null in ``piece`` from another row, if no fit gave it."""
        shapes, options = {}, self.options
        for name, cells in zip(piece.schema.names, piece.columns, strict=True):
            if cells.null_count < len(cells) or not (is_list(cells.type) or is_vector(cells.type)):
                continue
            is_settled = self.shapes.get(name) or name in (
                *options.pad_to,
                *options.forms,
                *options.undecoded,
            )
            if not is_settled and len(present := whole.select([name]).drop_null()):
                shapes[name] = decode_batch(present.slice(0, 1), options)[name].shape[1:]
        return shapes

    def _settle_nans(self, batch: Mapping[str, Array]) -> Array:
        """Apply ``on_null`` to the NaNs that the network never met: raise, fill, or mark the rows to drop."""
        dropped = np.zeros(row_count(batch), bool)
        for name, values in batch.items():
            if name not in self.without_nan or not _has_nan(values):
                continue
            if (on_null := self.options.null_policy(name)) == "error":
                raise nan_error(name)
            if on_null == "drop":
                dropped |= _rows_with_nan(values)
            else:
                for array in _floating_arrays(values):
                    array[np.isnan(array)] = float(on_null)
        return dropped


def _reorders(transformation: Transformation, batch: Mapping[str, Array]) -> bool:
    """Tell whether the function sorts or shuffles rows. If not, rotating a few rotates its result."""
    count = row_count(batch)
    if transformation.batch_fn is None or count < 2:
        return False
    rows = np.linspace(0, count - 1, min(count, _ROWS_FOR_ORDER)).astype(int)
    try:
        plain, rotated = (
            row_hashes(flattened(transformation(copy.deepcopy(take(dict(batch), at)))).values())
            for at in (rows, np.roll(rows, 1))
        )
    except Exception:  # If the function is at fault, it raises again on the whole batch.
        return False
    return rotated != plain[-1:] + plain[:-1] and sorted(rotated) == sorted(plain)


def row_hashes(columns: Iterable[Any]) -> list[int]:
    """Hash each row, in a way that is the same for arrays, tensors and lists, and for any type of number."""
    arrays = (each.numpy() if hasattr(each, "numpy") else each for each in columns)
    return [hash(tuple(map(_cell, cells))) for cells in zip(*arrays, strict=True)]


def _cell(cell: Any) -> Any:
    values = np.asarray(cell)
    if values.dtype.kind in "biuf":
        return values.astype(np.float32).tobytes()
    if values.ndim:
        return tuple(map(_cell, cell))
    return cell.encode() if isinstance(cell, str) else bytes(cell)


def nan_error(name: str) -> ValueError:
    return ValueError(
        f"Column {name!r} holds NaN, and the fit saw none in the rows that it checked, so that counts as a "
        'null. Replace it (df.fillna), or set on_null to "drop" or to a fill value. If the network takes '
        'NaN, setOnNull(float("nan")) lets it through.'
    )


def _floating_arrays(values: Array) -> list[Array]:
    """List the floating-point arrays of a column: the column itself, or its rows if it is ragged."""
    if isinstance(values, Ragged):
        return _floating_arrays(values.values)
    if is_ragged(values):
        return [array for cell in values for array in _floating_arrays(cell)]
    return [values] if values.dtype.kind == "f" else []


def _has_nan(values: Array) -> bool:
    return any(np.isnan(array).any() for array in _floating_arrays(values))


def _rows_with_nan(values: Array) -> Array:
    if isinstance(values, Ragged):
        owners = np.repeat(np.arange(len(values)), values.lengths)
        return np.isin(np.arange(len(values)), owners[_rows_with_nan(values.values)])
    if is_ragged(values):
        return np.array([_has_nan(cell) for cell in values])
    return np.asarray(np.isnan(values).any(axis=tuple(range(1, values.ndim))))
