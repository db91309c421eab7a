"""How a column of uneven arrays reaches a network: truncated, padded with a mask, or as a `Ragged`.

Such a column is decoded as a `Ragged`, and gets its final form in a step after the user's transformation. So
a mask always tells padding from real zeros, and no transformation's result depends on a row's batch mates.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from data_loaders.arguments import whole_number
from data_loaders.decode.ragged import MASK, Ragged, is_mask

LONGEST = "longest"
PadTo = int | Literal["longest"]
TruncateTo = int | tuple[int, Literal["first", "last"]]

_MAX_PADDED_BYTES = 4 << 30


def mask_name(column: str) -> str:
    return f"{column}_mask"


@dataclass(frozen=True)
class SequenceForm:
    """One column's entries in `pad_to`, `truncate_to`, `ragged_cols` and `mask_cols`."""

    pad_to: PadTo | None = None
    limit: int | None = None
    keeps_last: bool = False
    is_ragged: bool = False
    has_mask: bool = False

    @property
    def length(self) -> int | None:
        """The length that every row is padded to, if it is the same in every batch."""
        return self.pad_to if isinstance(self.pad_to, int) else None

    def truncated(self, rows: Ragged) -> Ragged:
        lengths = rows.lengths
        if self.limit is None or lengths.max(initial=0) <= self.limit:
            return rows
        kept = np.minimum(lengths, self.limit)
        return rows.spans(rows.offsets + (lengths - kept) * self.keeps_last, kept)

    def arrays(self, name: str, rows: Ragged) -> dict[str, Any]:
        """The column in this form, and its mask if it has one."""
        rows = self.truncated(rows)
        if self.is_ragged:
            return {name: rows}
        shortest, longest = (int(rows.lengths.min()), int(rows.lengths.max())) if len(rows) else (0, 0)
        if self.pad_to is None and shortest < longest:
            raise ValueError(
                f"Column {name!r} has arrays of length {shortest} and of length {longest} after truncate_to, "
                f"and a tensor needs one length. Pass pad_to={{{name!r}: 'longest'}}, or use ragged_cols."
            )
        if longest > (self.length or longest):
            raise ValueError(
                f"Column {name!r} has an array of length {longest}, but pad_to gives it {self.length}. Pass "
                f"the greatest length, or truncate_to={{{name!r}: {self.length}}}."
            )
        width = self.length or longest
        size = len(rows) * width * math.prod(rows.values.shape[1:]) * rows.dtype.itemsize
        if size > _MAX_PADDED_BYTES:
            raise ValueError(
                f"A batch of {len(rows):,} rows of column {name!r} would take {size / 2**30:,.1f} GiB once "
                f"padded to {width:,} items. Use truncate_to, ragged_cols or a smaller batch."
            )
        values, mask = rows.padded(self.length if self.pad_to else longest)
        return {name: values, mask_name(name): mask} if self.has_mask else {name: values}


def checked_pad_to(argument: str, value: Any) -> PadTo:
    if isinstance(value, str) and value != LONGEST:
        raise ValueError(f"{argument} must be a length or 'longest'; got {value!r}.")
    return "longest" if isinstance(value, str) else whole_number(argument, value, 1)


def checked_truncate_to(argument: str, value: Any) -> TruncateTo:
    if not isinstance(value, tuple | list):
        return whole_number(argument, value, 1)
    if len(value) != 2 or value[1] not in ("first", "last"):
        raise ValueError(f"{argument} must be a length, or a pair such as (100, 'last'); got {value!r}.")
    return whole_number(argument, value[0], 1), value[1]


def sequence_forms(
    pad_to: Mapping[str, PadTo],
    truncate_to: Mapping[str, TruncateTo],
    ragged_cols: Sequence[str],
    mask_cols: Sequence[str],
) -> dict[str, SequenceForm]:
    """Check the four options, and return the form of each column that has more than a length to pad to."""
    for argument, names in (("ragged_cols", ragged_cols), ("mask_cols", mask_cols)):
        if isinstance(names, str):
            raise ValueError(f"{argument} must be a list of names; got the text {names!r}.")
    pads = {name: checked_pad_to(f"pad_to[{name!r}]", each) for name, each in pad_to.items()}
    cuts = {name: checked_truncate_to(f"truncate_to[{name!r}]", each) for name, each in truncate_to.items()}
    forms = {}
    for name in (*(name for name in pads if pads[name] == LONGEST), *cuts, *ragged_cols, *mask_cols):
        pad, cut = pads.get(name), cuts.get(name)
        limit, end = cut if isinstance(cut, tuple) else (cut, "first")
        if name in ragged_cols and pad is not None:
            raise ValueError(f"Column {name!r} is in both ragged_cols and pad_to. Keep it in one of them.")
        if name in mask_cols and pad is None:
            raise ValueError(f"mask_cols names {name!r}, which is not padded: pad_to has {list(pads)}.")
        has_mask = pad == LONGEST or name in mask_cols
        if has_mask and mask_name(name) in (*pads, *cuts, *ragged_cols):
            raise ValueError(
                f"Column {name!r} gets a mask named {mask_name(name)!r}, which is also the name of a column. "
                "Leave that column out, or give it another name."
            )
        forms[name] = SequenceForm(pad, limit, end == "last", name in ragged_cols, has_mask)
    return forms


@dataclass(frozen=True)
class ShapeSequences:
    """The step that gives each column its form.

    Attributes:
        forms: The form of each column.
        optional: The columns that a batch may lack, as one to score lacks its labels.
        padded: The columns that an earlier step has padded, so that only their masks tell their lengths.
    """

    forms: Mapping[str, SequenceForm]
    optional: Collection[str] = ()
    padded: Collection[str] = ()

    @property
    def longest(self) -> list[str]:
        """The columns whose length is that of the batch's longest row."""
        return [name for name, form in self.forms.items() if form.pad_to == LONGEST]

    @property
    def masks(self) -> list[str]:
        return [mask_name(name) for name, form in self.forms.items() if form.has_mask]

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = dict(batch)
        for name, form in self.forms.items():
            if name not in batch and name not in self.optional:
                raise ValueError(
                    f"Column {name!r} is to be padded, truncated or ragged, but the transformed rows have "
                    f"only {list(batch)}. Return it from the transformation, or correct the name."
                )
            if name in batch and (rows := self._rows(batch, name, form)) is not None:
                batch |= form.arrays(name, rows)
        return batch

    def _rows(self, batch: dict[str, Any], name: str, form: SequenceForm) -> Ragged | None:
        """The column without padding, or None if it has its form already."""
        values, mask = batch[name], batch.get(mask_name(name))
        if isinstance(values, Ragged):
            return values
        if not isinstance(values, np.ndarray) or (values.ndim == 1 and not np.ndim(values[0])):
            raise ValueError(f"Column {name!r} is to be padded, truncated or ragged, but holds no arrays.")
        if values.shape[1:] == (0,) and values.dtype == np.float64:
            # NumPy takes empty lists for floats. Integers are safer: they are cast if floats are wanted.
            values = values.astype(np.int64)
        rows = Ragged.from_rows(values)
        if not form.has_mask or (mask is None and name not in self.padded):
            return rows
        # Pieces that a transformation padded to different lengths have been joined as object arrays.
        marks = None if mask is None else Ragged.from_rows(mask)
        if marks is None or marks.values.ndim != 1 or not np.array_equal(marks.lengths, rows.lengths):
            raise ValueError(
                f"The transformation gave the padded column {name!r} with shape {values.shape}, and "
                f"{'no' if mask is None else f'one of shape {np.shape(mask)} as its'} {mask_name(name)!r}. "
                "Return the mask too, changed as the column is."
            )
        is_real = marks.values.astype(bool)
        if values.shape[1:2] == (form.length,):
            batch[mask_name(name)] = is_real.reshape(values.shape[:2]).view(MASK)
            return None
        return Ragged(rows.values[is_real], np.concatenate([[0], is_real.cumsum()])[rows.offsets])


def sequence_steps(
    forms: Mapping[str, SequenceForm], read: Collection[str], optional: Collection[str] = ()
) -> tuple[list[ShapeSequences], list[ShapeSequences]]:
    """The steps before and after a transformation. It gets a `read` column of a fixed length padded."""
    for name in (name for name, form in forms.items() if form.has_mask and mask_name(name) in read):
        raise ValueError(
            f"Column {name!r} gets a mask named {mask_name(name)!r}, and a column of that name is read too. "
            "Leave that column out, or give it another name."
        )
    early = {name: form for name, form in forms.items() if name in read and form.length}
    late = {name: form for name, form in forms.items() if name not in early or form.has_mask}
    before, after = ShapeSequences(early, read), ShapeSequences(late, [*read, *optional], list(early))
    return [before] if early else [], [after] if late else []


def widened(parts: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Pad each column that has a mask to its greatest length in any part, so that the parts can be joined."""
    results = [dict(part) for part in parts]
    for name in (name for name in parts[0] if mask_name(name) in parts[0]):
        masks = [part.get(mask_name(name)) for part in parts]
        if all(_is_mask_of(mask, part[name]) for mask, part in zip(masks, parts, strict=True)):
            width = max(part[name].shape[1] for part in parts)
            for part in (part for part in results if part[name].shape[1] < width):
                for each in (name, mask_name(name)):
                    part[each] = Ragged.from_rows(part[each]).padded(width)[0]
    return results


def _is_mask_of(mask: Any, values: Any) -> bool:
    return is_mask(mask) and isinstance(values, np.ndarray) and mask.shape == values.shape[:2]


def narrowed(batch: dict[str, Any], longest: Sequence[str]) -> dict[str, Any]:
    """Cut off the padding that no row of the `longest` columns needs, now that the batch has other rows."""
    for name in longest:
        if _is_mask_of(mask := batch.get(mask_name(name)), batch.get(name)) and mask is not None:
            width = int(np.flatnonzero(mask.any(0)).max(initial=0)) + 1
            batch = batch | {each: batch[each][:, :width] for each in (name, mask_name(name))}
    return batch
