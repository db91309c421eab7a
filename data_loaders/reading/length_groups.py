"""Reorders shuffled rows so that those of like length share a step, and batches need little padding.

The stream of all ranks' rows is cut into groups of one step each. Within a stretch of groups, a rank sorts
its rows by length and gives them to the groups in a random order that all ranks share. So no rank waits for
another's longer rows, and one step's length says nothing about the next. Rows move only inside their own
window, so a pass keeps its rows, and a place in the stream still says which have been delivered.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import Array, as_numpy, is_bytes, is_list, is_text, one_chunk, storage_type
from data_loaders.decode.rows import Rows, row_count, take
from data_loaders.parquet.dataset import Dataset
from data_loaders.plan import Reorder, Span, Window
from data_loaders.reading.pipeline import HeldRows, Pipeline

# With more, the rows of a step are hardly more alike, and the steps of a small dataset repeat in each pass.
_STRETCH_GROUPS = 50


def check_length_columns(names: Sequence[str], dataset: Dataset) -> None:
    """Raise `ValueError` unless each name is that of a column whose rows have a length."""
    if isinstance(names, str):
        raise ValueError(f"group_by_length must be a list of names; got the text {names!r}.")
    types = {name: column.stored_type for name, column in dataset.columns.items()}
    for name in names:
        if name not in types:
            raise ValueError(
                f"group_by_length names {name!r}, but the columns that are read are {list(types)}. Name the "
                "stored column, not one that a transformation makes."
            )
        if not _has_length(types[name]):
            raise ValueError(
                f"group_by_length names the column {name!r}, which holds {types[name]}. Only text, bytes and "
                "arrays have a length."
            )


def row_lengths(rows: Mapping[str, Any], names: Sequence[str]) -> Array:
    """Add up each row's items of arrays, and bytes of text. A null has none."""
    total = np.zeros(row_count(rows), np.int64)
    for cells in (rows[name] for name in names if name in rows):
        # A column that is decoded this early, alone or in a `Selection`, has one shape in all rows.
        if not isinstance(cells, np.ndarray) and _has_length(cells.type):
            measure = pc.list_value_length if is_list(cells.type) else pc.binary_length
            total += as_numpy(measure(one_chunk(cells)).fill_null(0))
    return total


def by_length(rows: Mapping[str, Any], names: Sequence[str]) -> Array:
    """The rows' positions, longest first, so that a batch that is too large for memory fails early."""
    return np.argsort(-row_lengths(rows, names), kind="stable")


def _has_length(data_type: pa.DataType) -> bool:
    kind = storage_type(data_type)
    return is_list(kind) or is_text(kind) or is_bytes(kind)


@dataclass(frozen=True)
class LengthGroups:
    """Groups of `rows` rows of all ranks together, by the length of `columns`."""

    columns: Sequence[str]
    rows: int
    seed: int

    def arrange(self, lengths: Array, span: Span) -> Array:
        """For each place of `span`, the index of the row that goes there."""
        groups = (np.arange(span.start, span.stop) * span.world_size + span.rank) // self.rows
        stretches, places = np.divmod(groups, _STRETCH_GROUPS)
        numbers, index = np.unique(stretches, return_inverse=True)
        turns = [
            np.random.default_rng((each, self.seed % 2**64)).permutation(_STRETCH_GROUPS) for each in numbers
        ]
        turn = np.reshape(turns, (-1, _STRETCH_GROUPS))[index, places]
        order = np.empty(len(groups), np.int64)
        order[np.lexsort((turn, stretches))] = np.lexsort((lengths, stretches))
        return order

    def of_held(self, held: HeldRows) -> Reorder:
        """Return the function that arranges positions in these rows."""
        lengths = row_lengths(held.rows, self.columns)
        return lambda rows, span: rows[self.arrange(lengths[rows], span)]

    def load(self, pipeline: Pipeline, windows: Iterable[Window]) -> Iterator[Rows]:
        """The rows that the windows deliver. Each is read whole, since the rows that it skips had a say."""
        windows, ahead = tee(windows)
        whole = (each._replace(skip=0, until=each.until and each.span.rows) for each in ahead)
        for window, rows in zip(windows, pipeline.load(whole), strict=True):
            order = self.arrange(row_lengths(rows, self.columns), window.span)
            yield take(rows, order[window.skip : window.until])
