"""Detects a user's loader that resamples the validation rows, which would make the metrics wrong."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from data_loaders.decode.arrow import Array
from data_loaders.reading.readers import ValidationReader

_COLUMNS_AT_EACH_END = 4  # An estimator's labels are the last columns.
_VALUES_HASHED = 256
_KEPT_ROWS = 1 << 16
_MOSTLY = 0.9
_MANY_VALUES = 16
_MOST_STAND_INS = 3  # The values that a loader may put in place of others: two bounds and a filling.
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class _Column:
    """A hash for each of a column's first rows, and the count and the sum of all rows' hashes."""

    rows: int = 0
    total: int = 0
    parts: list[Array] = field(default_factory=list)

    def add(self, values: Any) -> None:
        if (hashes := _hashes(values)) is not None:
            if self.rows < _KEPT_ROWS:
                self.parts.append(hashes)
            self.rows += len(hashes)
            self.total += int(hashes.sum())

    @property
    def first(self) -> Array:
        return np.concatenate(self.parts)[:_KEPT_ROWS]

    @property
    def distinct(self) -> int:
        return len(np.unique(self.first))

    @property
    def tells_rows_apart(self) -> bool:
        """Whether it has many values, and most neighbours differ in it."""
        first = self.first
        return self.distinct > _MANY_VALUES and bool((first[1:] != first[:-1]).mean() > 0.5)

    def is_kept_in(self, given: "_Column") -> bool:
        """Whether `given` has just these values, in any order, and the same number of copies of each."""
        return (given.rows // self.rows * self.total - given.total) % 2**64 == 0


class CheckedLoader:
    """A user's validation loader, which may change values but must keep each row once.

    The first round of its batches is compared with the reader's, and the last of them raises if rows were
    dropped or repeated. The loader is built here, because it may read in its constructor.
    """

    def __init__(self, reader: ValidationReader, build: Callable[[], Iterable[Any]]) -> None:
        names = list(reader.dataset.columns)
        names = names[:_COLUMNS_AT_EACH_END] + names[-_COLUMNS_AT_EACH_END:]
        self._read, self._given = ({name: _Column() for name in names} for _ in range(2))
        self._steps_to_read = self._steps_to_give = reader.steps
        reader.on_batch = self._note_read
        self._loader = build()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if self._steps_to_give:
                self._steps_to_give -= 1
                _note(self._given, batch)
                if not self._steps_to_give and (difference := self._difference()):
                    raise ValueError(
                        f"The data_loader_class {type(self._loader).__name__} resamples the validation rows: "
                        f"it {difference}, so the metrics would be wrong. The class is built for both "
                        'training and validation. Resample only where its argument name is "train", and '
                        "otherwise yield one batch for each that the reader gives. To drop rows from both, "
                        "use a transformation."
                    )
            yield batch

    def _note_read(self, batch: Mapping[str, Any]) -> None:
        if self._steps_to_read:
            _note(self._read, batch)
            self._steps_to_read -= 1

    def _difference(self) -> str | None:
        pairs = {name: (self._read[name], given) for name, given in self._given.items()}
        pairs = {name: (read, given) for name, (read, given) in pairs.items() if read.rows and given.rows}
        if not pairs:
            return None
        if self._steps_to_read:
            return f"ended the validation with {self._steps_to_read:,} of the reader's batches unread"
        # A loader may make the same number of rows from each, as with windows over a sequence.
        if all(given.rows % read.rows for read, given in pairs.values()):
            read, given = next(iter(pairs.values()))
            return f"gave {given.rows:,} rows for the {read.rows:,} that this worker validates on"
        # Resampling cannot leave a column of many values intact, so one such column proves that there was
        # none. An intact column of few values clears only the columns that have no more values than it.
        kept = [read for read, given in pairs.values() if read.is_kept_in(given)]
        if any(read.tells_rows_apart for read in kept):
            return None
        vouched = max((read.distinct for read in kept), default=0)
        for name, (read, given) in reversed(pairs.items()):
            if read.distinct > vouched and _is_resampled(read, given):
                return f"gave some values of column {name!r} more often than they occur, and others less"
        return None


def _note(columns: Mapping[str, _Column], batch: Any) -> None:
    batch = batch._asdict() if hasattr(batch, "_asdict") else batch
    if isinstance(batch, Mapping):
        for name, column in columns.items():
            column.add(batch.get(name))


def _is_resampled(read: _Column, given: _Column) -> bool:
    """Whether a column holds the values that were read, in other proportions."""
    copies, before, after = given.rows // read.rows, read.first, given.first
    if np.isin(after, before).mean() < _MOSTLY:
        return False
    (values, had), (new_values, has) = (np.unique(each, return_counts=True) for each in (before, after))
    _, old, new = np.intersect1d(values, new_values, return_indices=True)
    # A sample repeats rows. Values that were changed leave the others as rare as they were.
    repeated = np.count_nonzero(has[new] > copies * had[old])
    if repeated <= (_MOST_STAND_INS if len(values) > _MANY_VALUES else 0):
        return False
    # Clipping a value, or merging two classes, also changes proportions, but leaves each row in its place.
    rows = min(len(before), len(after))
    pairs = np.unique(np.column_stack([before[:rows], after[:rows]]), axis=0)
    is_function = copies == 1 and len(pairs) == len(np.unique(before[:rows]))
    # If the values all differ, any resampling also looks like a function of them. There it counts as one
    # only if some values are still in their places.
    return not is_function or (2 * len(pairs) > rows and (before[:rows] == after[:rows]).mean() < 0.1)


def _hashes(values: Any) -> Array | None:
    """A number for each row, whatever type its values have been given. None for what is not numbers."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError):
        return None
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        return None
    rows = array.reshape(len(array), -1)
    with np.errstate(over="ignore"):
        bits = rows[:, :: -(-rows.shape[1] // _VALUES_HASHED)].astype(np.float32).view(np.uint32)
    mixed = (bits.astype(np.uint64) + np.arange(bits.shape[1], dtype=np.uint64) * _ODD + _ODD) * _ODD
    hashes: Array = ((mixed ^ (mixed >> np.uint64(31))) * _ODD).sum(axis=1)
    return hashes
