"""What a Spark task does in ``transform``: Arrow columns in, output columns out, row for row."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders import ColumnOptions, Transformation
from data_loaders.decode.columns import decode_batch
from data_loaders.decode.rows import row_count
from data_loaders.decode.values import count_nulls, null_error, rows_with_nulls
from horovod_spark_ext.runtime import edited_code
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.scorer import Array, PackedScorer, Scorer
from horovod_spark_ext.training.shapes import Shape, batch_shape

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
    _checked: set[tuple[Shape, ...]] = field(default_factory=set)  # Shapes that passed `check_lengths`.

    def __call__(self, arrays: Sequence[pa.Array]) -> pa.StructArray:
        """The outputs, as fields c0, c1 and so on. They are null in a row that was dropped."""
        outputs = self._score(pa.RecordBatch.from_arrays(list(arrays), names=list(self.columns)))
        return pa.StructArray.from_arrays(outputs, [f"c{index}" for index in range(len(outputs))])

    def _score(self, batch: pa.RecordBatch) -> list[pa.Array]:
        if unusable := [name for name in self.optional if count_nulls(batch[name])]:
            batch = batch.select([name for name in self.columns if name not in unusable])
        scored = np.flatnonzero(~self._rows_to_drop(batch))
        kept = batch if len(scored) == len(batch) else batch.take(scored)
        positions, parts = [], []
        for rows, columns in self._batches(kept):
            positions.append(scored[rows])
            values = predict(self.scorer.shared(), columns, self.features, len(self.outputs))
            parts.append([output.array(each) for output, each in zip(self.outputs, values, strict=True)])
        edited_code.check_same(self.modules)  # Loading the scorer has imported the user's modules by now.
        parts = parts or [[output.array(np.empty(0)) for output in self.outputs]]
        results = [pa.concat_arrays(pieces) for pieces in zip(*parts, strict=True)]
        if len(results[0]) == len(batch):
            return results
        source = np.full(len(batch), -1)
        source[np.concatenate([scored[:0], *positions])] = np.arange(len(results[0]))
        return [column.take(pa.array(source, mask=source < 0)) for column in results]

    def _rows_to_drop(self, batch: pa.RecordBatch) -> Array:
        dropped = np.zeros(len(batch), bool)
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if not self.options.fills_nulls and (nulls := count_nulls(column)):
                if self.options.on_null == "error":
                    raise null_error(name, nulls, len(batch), exact=False)
                dropped |= rows_with_nulls(column)
        return dropped

    def _batches(self, batch: pa.RecordBatch) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Each batch that the scorer gets, with the numbers of its rows."""
        if not len(batch):
            return
        row_bytes = sum(values.nbytes for values in self._decode(batch.slice(0, 1)).values())
        size = max(1, min(self.batch_size, _BATCH_BYTES // max(row_bytes, 1)))
        for start in range(0, len(batch), size):
            piece = batch.slice(start, size)
            yield from self._transformed(piece, np.arange(start, start + len(piece)))

    def _transformed(self, piece: pa.RecordBatch, rows: Array) -> Iterator[tuple[Array, dict[str, Array]]]:
        decoded = self._decode(piece)
        if (dropped := self._settle_nans(decoded)).any():
            piece, rows = piece.filter(pa.array(~dropped)), rows[~dropped]
            decoded = {name: values[~dropped] for name, values in decoded.items()}
        if not len(rows):
            return
        if (shapes := tuple(values.shape[1:] for values in decoded.values())) not in self._checked:
            check_lengths(self.scorer.shared, decoded, self.features, self.shapes, self.transformation)
            self._checked.add(shapes)
        is_in_order = True
        if self.transformation is not None:
            is_in_order = not _reorders(self.transformation, decoded)
            decoded = self.transformation(decoded)
        if row_count(decoded) == len(rows) and is_in_order:
            yield rows, decoded
        elif row_count(decoded) > len(rows):
            raise ValueError(
                f"The transformation made {row_count(decoded)} rows of {len(rows)}, and transform gives one "
                "prediction a row. Call setApplyTransformations(False), or set one that adds no rows."
            )
        elif row_count(decoded):
            # The result does not show which rows were dropped or moved, so each is transformed alone.
            for row in range(len(rows)):
                yield from self._transformed(piece.slice(row, 1), rows[row : row + 1])

    def _decode(self, batch: pa.RecordBatch) -> dict[str, Array]:
        options = self.options if self.options.fills_nulls else replace(self.options, on_null="error")
        # A batch of nulls or of empty arrays does not show the shape to fill or pad to.
        shapes = {
            name: self.shapes[name]
            for name in batch.schema.names
            if self.shapes.get(name)
            if name in options.pad_to or (options.fills_nulls and count_nulls(batch[name]))
        }
        return decode_batch(batch, options, shapes, ragged=self.transformation is not None)

    def _settle_nans(self, batch: Mapping[str, Array]) -> Array:
        """Apply ``on_null`` to the NaNs that the network never met: raise, fill, or mark the rows to drop."""
        dropped, on_null = np.zeros(row_count(batch), bool), self.options.on_null
        for name, values in batch.items():
            if name not in self.without_nan or not _has_nan(values):
                continue
            if on_null == "error":
                raise nan_error(name)
            if on_null == "drop":
                dropped |= _rows_with_nan(values)
            else:
                _fill_nans(values, float(on_null))
        return dropped


def _reorders(transformation: Transformation, batch: Mapping[str, Array]) -> bool:
    """Whether the function sorts or shuffles rows. If not, rotating a few of them rotates its result."""
    count = row_count(batch)
    if transformation.batch_fn is None or count < 2:
        return False
    rows = np.linspace(0, count - 1, min(count, _ROWS_FOR_ORDER)).astype(int)
    try:
        plain, rotated = (
            row_hashes(transformation(copy.deepcopy({name: batch[name][at] for name in batch})).values())
            for at in (rows, np.roll(rows, 1))
        )
    except Exception:  # If the function is at fault, it raises again on the whole batch.
        return False
    return rotated != plain[-1:] + plain[:-1] and sorted(rotated) == sorted(plain)


def row_hashes(columns: Iterable[Any]) -> list[int]:
    """A hash of each row, which is the same for arrays, tensors and lists, and for any type of number."""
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


def _has_nan(values: Array) -> bool:
    if values.dtype.kind == "f":
        return bool(np.isnan(values).any())
    return _is_ragged(values) and any(map(_has_nan, values))


def _rows_with_nan(values: Array) -> Array:
    if values.dtype.kind == "f":
        return np.asarray(np.isnan(values).any(axis=tuple(range(1, values.ndim))))
    return np.array([_has_nan(cell) for cell in values])


def _fill_nans(values: Array, fill: float) -> None:
    if values.dtype.kind == "f":
        values[np.isnan(values)] = fill
    for cell in values if _is_ragged(values) else ():
        _fill_nans(cell, fill)


def _is_ragged(values: Array) -> bool:
    return values.dtype.kind == "O" and values.size > 0 and isinstance(values.flat[0], np.ndarray)


def check_lengths(
    scorer: Callable[[], Scorer],
    batch: Mapping[str, Array],
    features: Sequence[str],
    trained: Mapping[str, Shape],
    transformation: Transformation | None,
) -> None:
    """Raise if a feature has a length of 1 that the network takes only by broadcasting it.

    Any other wrong length makes the network itself raise. A network that really takes any length also takes
    one that is neither 1 nor the trained one, so it is tried on such a length.
    """
    others = {
        name: shape
        for name in features
        if name in trained and name in batch and not _is_ragged(batch[name])
        if (shape := _another_shape(batch[name].shape[1:], trained[name])) is not None
    }
    if not others:
        return
    trial = {name: values.copy() for name, values in batch.items()}
    for name, shape in others.items():
        values = batch[name] if batch[name].ndim > len(shape) else batch[name].reshape(-1, *[1] * len(shape))
        trial[name] = np.broadcast_to(values, (len(values), *shape)).copy()
    network = scorer()
    try:
        trial = trial if transformation is None else transformation(trial)
        if row_count(trial):
            predict(network, trial, features)
    except Exception as error:
        name = next(iter(others))
        raise ValueError(
            f"Column {name!r} has shape {batch_shape(batch[name].shape[1:])}, but the model was trained on "
            f"{batch_shape(trained[name])} and takes no other length. Assemble the column as for the fit."
        ) from error


def _another_shape(given: Shape, trained: Shape) -> Shape | None:
    """``given`` with a third length on each axis that has shrunk to 1, or None if no axis has."""
    if len(given) != len(trained):
        if math.prod(given) != 1 or len(given) > len(trained):
            return None
        given = (1,) * len(trained)
    shape = tuple(
        (3 if old == 2 else 2) if new == 1 and old > 1 else new
        for new, old in zip(given, trained, strict=True)
    )
    return None if shape == given else shape


def predict(
    scorer: Scorer, batch: Mapping[str, Array], features: Sequence[str], outputs: int | None = None
) -> list[Array]:
    """The scorer's outputs, checked to have an entry for each row, and to be ``outputs`` in number."""
    if not scorer.takes_other_columns:
        if missing := [name for name in features if name not in batch]:
            raise ValueError(
                f"The transformed rows have the columns {list(batch)}, and lack the features {missing}. "
                "Return them from the transformation."
            )
        batch = {name: batch[name] for name in features}
    rows = row_count(batch)
    values = [np.asarray(each) for each in scorer(batch)]
    if outputs not in (None, len(values)):
        raise ValueError(
            f"The network has {len(values)} outputs, but the model has {outputs} output columns. Give "
            "label_columns and setOutputCols one name for each output."
        )
    # A network that squeezes its output loses the batch axis of a single row.
    values = [each.reshape(1, -1) if rows == 1 else each for each in values]
    for each in values:
        if each.shape[:1] != (rows,):
            raise ValueError(
                f"The network gave an output of shape {each.shape} for {rows} rows. Its first axis must be "
                "the batch's."
            )
    return values
