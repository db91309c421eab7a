"""Finds what a network's outputs hold: numbers, text or integer arrays, and which have a value for each item.

An output's length may equal a padded input's by chance. So the network is also run with more padding, and
only an output that grows with it counts as one with a value for each item.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np

from data_loaders import Ragged
from data_loaders.decode.ragged import is_mask
from data_loaders.decode.sequences import mask_name

Predict = Callable[[Mapping[str, Any]], Sequence[Any]]

_MORE_PADDING = 3


class Layout(TypedDict, total=False):
    """One output. Saved models hold these as plain data."""

    element: str  # "string", "int64" or "float64".
    shape: list[int | None]  # That of a row, with None on the axis that has the row's items.
    items_of: str  # The feature whose items those are.
    follows: str  # The padded feature that changes its shape, though it has no value for each item.


def size_of(layout: Layout) -> int:
    """Count an output's values a row. The result is 0 if they follow the row's length."""
    return math.prod(length or 0 for length in layout["shape"])


def find_layouts(
    predict: Predict, batch: Mapping[str, Any], features: Sequence[str], labels: Sequence[str]
) -> list[Layout]:
    """Describe each output that ``predict`` gives for ``batch``, which may also have the ``labels``."""
    outputs = predict(batch)
    layouts = [Layout(element=element_of(each), shape=list(each.shape[1:])) for each in outputs]
    masks = {name: mask for name in batch if (mask := mask_of(batch, name)) is not None}
    for name in (name for name in features if name in masks):
        alike = [other for other, mask in masks.items() if np.array_equal(mask, masks[name])]
        wider, length = _with_more_padding(predict, batch, name, alike), masks[name].shape[1]
        for index, (layout, output) in enumerate(zip(layouts, outputs, strict=True)):
            if "items_of" in layout or isinstance(output, Ragged):
                continue
            if wider is not None:
                _compare(layout, wider[index].shape[1:], name, length)
            elif set(labels[index : index + 1]) & set(alike) and layout["shape"][:1] == [length]:
                # The network takes one length only. This output's label was padded just as the feature was.
                layout["items_of"], layout["shape"][0] = name, None
    for layout, output in zip(layouts, outputs, strict=True):
        for name in features if isinstance(output, Ragged) else ():
            if isinstance(rows := batch.get(name), Ragged) and np.array_equal(rows.lengths, output.lengths):
                layout.setdefault("items_of", name)
    return layouts


def element_of(values: Any) -> str:
    return "string" if values.dtype.kind in "OSU" else "int64" if values.dtype.kind in "iu" else "float64"


def mask_of(batch: Mapping[str, Any], name: str) -> Any:
    """Return a column's mask or None. A ragged column has the one that a network gets by padding it."""
    if isinstance(rows := batch[name], Ragged):
        return rows.with_values(np.zeros(len(rows.values), bool)).padded()[1]
    return mask if is_mask(mask := batch.get(mask_name(name))) else None


def _with_more_padding(
    predict: Predict, batch: Mapping[str, Any], name: str, alike: Sequence[str]
) -> Sequence[Any] | None:
    """Predict with a column wider, or else all that are ``alike``, since the network may pair their items."""
    for names in dict.fromkeys([(name,), tuple(alike)]):
        with suppress(Exception):
            return predict(
                {**batch, **{key: new for each in names for key, new in _wider(batch, each).items()}}
            )
    return None


def _wider(batch: Mapping[str, Any], name: str) -> dict[str, Any]:
    values, mask = batch[name], mask_of(batch, name)
    rows = values if isinstance(values, Ragged) else Ragged.from_lengths(values[mask], mask.sum(1))
    padded, mask = rows.padded(mask.shape[1] + _MORE_PADDING)
    # A row grows too: a ragged column has no padding, and a network may cut its output to the longest row.
    mask[0] = True
    if not isinstance(values, Ragged):
        return {name: padded, mask_name(name): mask}
    return {name: Ragged.from_lengths(padded[mask], mask.sum(1))}


def _compare(layout: Layout, wider: Sequence[int], name: str, length: int) -> None:
    shape = layout["shape"]
    changed = [axis for axis, (old, new) in enumerate(zip(shape, wider, strict=False)) if old != new]
    if len(changed) == 1 and (shape[changed[0]], wider[changed[0]]) == (length, length + _MORE_PADDING):
        shape[changed[0]], layout["items_of"] = None, name
    elif changed:
        layout["follows"] = name
