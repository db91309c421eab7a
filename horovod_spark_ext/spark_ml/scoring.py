"""What a Spark task does in ``transform``: Arrow columns in, output columns out, row for row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from data_loaders import ColumnOptions, Transformation
from data_loaders.columns import decode_batch, setting
from data_loaders.nulls import count_nulls, null_error, rows_with_nulls
from data_loaders.transformation import row_count
from horovod_spark_ext.spark_ml.outputs import Output
from horovod_spark_ext.spark_ml.scorer import Array, PackedScorer, Scorer
from horovod_spark_ext.training.shapes import Shape

# Sparse vectors become dense, so a batch is bounded in bytes as well as in rows.
_BATCH_BYTES = 64 << 20


@dataclass(frozen=True)
class Scoring:
    scorer: PackedScorer
    columns: tuple[str, ...]  # What is read: the features, and whatever else a transformation gets.
    features: tuple[str, ...]
    outputs: tuple[Output, ...]
    options: ColumnOptions
    transformation: Transformation | None
    batch_size: int
    shapes: Mapping[str, Shape]  # Row shapes in the training data.

    def __call__(self, arrays: Sequence[pa.Array]) -> list[pa.Array]:
        """The output columns. A row that ``on_null`` or a transformation drops gets nulls."""
        batch = pa.RecordBatch.from_arrays(list(arrays), names=list(self.columns))
        scored = np.flatnonzero(~self._rows_to_drop(batch))
        kept = batch if len(scored) == len(batch) else batch.take(scored)
        positions, parts = [], []
        for rows, features in self._batches(kept):
            positions.append(scored[rows])
            values = predict(self.scorer.shared(), features, len(self.outputs))
            parts.append([output.array(each) for output, each in zip(self.outputs, values, strict=True)])
        parts = parts or [[output.array(np.empty(0)) for output in self.outputs]]
        columns = [pa.concat_arrays(pieces) for pieces in zip(*parts, strict=True)]
        if len(columns[0]) == len(batch):
            return columns
        source = np.full(len(batch), -1)
        source[np.concatenate([scored[:0], *positions])] = np.arange(len(columns[0]))
        return [column.take(pa.array(source, mask=source < 0)) for column in columns]

    def _rows_to_drop(self, batch: pa.RecordBatch) -> Array:
        dropped = np.zeros(len(batch), bool)
        for name, column in zip(self.columns, batch.columns, strict=True):
            if not self.options.fills_nulls and (nulls := count_nulls(column)):
                if self.options.on_null == "error":
                    raise null_error(name, nulls, len(batch), exact=False)
                dropped |= rows_with_nulls(column)
        return dropped

    def _batches(self, batch: pa.RecordBatch) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Each batch of features, with the numbers of its rows."""
        if not len(batch):
            return
        row_bytes = sum(values.nbytes for values in self._decode(batch.slice(0, 1)).values())
        size = max(1, min(self.batch_size, _BATCH_BYTES // max(row_bytes, 1)))
        for start in range(0, len(batch), size):
            piece = batch.slice(start, size)
            yield from self._transformed(piece, np.arange(start, start + len(piece)))

    def _transformed(self, piece: pa.RecordBatch, rows: Array) -> Iterator[tuple[Array, dict[str, Array]]]:
        decoded = self._decode(piece)
        if self.transformation is not None:
            decoded = self.transformation(decoded)
        if row_count(decoded) == len(rows):
            yield rows, select_features(decoded, self.features)
        elif row_count(decoded) > len(rows):
            raise ValueError(
                f"The transformation made {row_count(decoded)} rows of {len(rows)}, and transform gives one "
                "prediction a row. Call setApplyTransformations(False), or set one that adds no rows."
            )
        elif row_count(decoded):
            # Nothing says which rows were dropped, so each is asked about alone.
            for row in range(len(rows)):
                yield from self._transformed(piece.slice(row, 1), rows[row : row + 1])

    def _decode(self, batch: pa.RecordBatch) -> dict[str, Array]:
        options = self.options if self.options.fills_nulls else replace(self.options, on_null="error")
        # A batch of nulls or of empty arrays does not show the shape to fill or pad to.
        shapes = {
            name: shape
            for name, shape in self.shapes.items()
            if options.fills_nulls or setting(options.pad_to, name) is not None
        }
        return decode_batch(batch, options, shapes, ragged=self.transformation is not None)


def select_features(batch: Mapping[str, Array], features: Sequence[str]) -> dict[str, Array]:
    if missing := [name for name in features if name not in batch]:
        raise ValueError(
            f"The transformed rows have the columns {list(batch)}, and lack the features {missing}. Return "
            "them from the transformation."
        )
    return {name: batch[name] for name in features}


def predict(scorer: Scorer, features: Mapping[str, Array], outputs: int | None = None) -> list[Array]:
    """The scorer's outputs, checked to have an entry for each row, and to be ``outputs`` in number."""
    rows = row_count(features)
    values = [np.asarray(each) for each in scorer(features)]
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
