"""Pads the batches that are scored, so that one very long row does not make a thousand others as long."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from data_loaders import Transformation
from data_loaders.decode.arrow import Array
from data_loaders.decode.rows import Rows, between
from data_loaders.decode.sequences import ShapeSequences

# A batch is split while padding makes it this many times as large, unless it stays small all the same.
_MOST_GROWTH, _FEW_ITEMS = 4, 1 << 12


def unpadded(transformation: Transformation) -> Transformation:
    """Return the transformation, but leaving ragged the columns that it would pad to their longest row."""
    step = transformation.sequences
    ragged = {name: replace(step.forms[name], pad_to=None, is_ragged=True) for name in step.longest}
    # The scorer names a feature that is missing, and any other column may be one that only training needs.
    changed = replace(step, forms={**step.forms, **ragged}, optional=list(step.forms))
    after = [changed if each is step else each for each in transformation.after]
    return replace(transformation, after=tuple(after))


def padded_parts(step: ShapeSequences, rows: Array, batch: Rows) -> Iterator[tuple[Array, Rows]]:
    """Yield a batch from ``unpadded`` in parts that are padded, each with its share of ``rows``."""
    forms = {name: step.forms[name] for name in step.longest if name in batch}
    lengths = [batch[name].lengths for name in forms]
    if any(len(rows) * each.max() > max(_MOST_GROWTH * each.sum(), _FEW_ITEMS) for each in lengths):
        half = len(rows) // 2
        yield from padded_parts(step, rows[:half], between(batch, 0, half))
        yield from padded_parts(step, rows[half:], between(batch, half, len(rows)))
    else:
        yield rows, ShapeSequences(forms)(batch)
