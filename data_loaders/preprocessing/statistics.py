"""The statistics of columns: what is asked for, the mergeable summary of some rows, and the result."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_loaders.arguments import whole_number
from data_loaders.decode.arrow import as_arrow, as_numpy, is_list, is_vector, one_chunk, storage_array
from data_loaders.decode.columns import ColumnOptions, decode_column, describe
from data_loaders.decode.kinds import TEXTS, comparable, doubles, kind_of
from data_loaders.preprocessing.moments import Moments, Sums
from data_loaders.preprocessing.tally import MOST_DISTINCT, Tally

MAX_CATEGORIES, MIN_CATEGORY_COUNT = 50_000, 2

# The role of a tally: a vocabulary, or a label's values in one of the splits.
_VOCABULARY, _TRAIN, _VAL = "vocabulary", "train", "val"


@dataclass(frozen=True)
class Wanted:
    """The columns to learn about. Its repr is part of the name of a cached summary.

    Attributes:
        categorical: Those that get a vocabulary, from training rows.
        continuous: Those that get a mean and a deviation, from training rows.
        counted: Those whose every value is counted, in training and in validation rows.
    """

    categorical: tuple[str, ...] = ()
    continuous: tuple[str, ...] = ()
    counted: tuple[str, ...] = ()
    max_categories: int = MAX_CATEGORIES
    min_category_count: int = MIN_CATEGORY_COUNT

    def __post_init__(self) -> None:
        whole_number("min_category_count", self.min_category_count, 1)
        whole_number("max_categories", self.max_categories, 1)
        if self.max_categories > MOST_DISTINCT:
            raise ValueError(
                f"max_categories must be at most {MOST_DISTINCT:,}; got {self.max_categories:,}. Use "
                "hash_cols for a larger table."
            )

    def __bool__(self) -> bool:
        return bool(self.columns(_TRAIN))

    def columns(self, split: str) -> list[str]:
        """The columns to read of "train" or "val"."""
        learnt = (*self.categorical, *self.continuous) if split == _TRAIN else ()
        return list(dict.fromkeys([*learnt, *self.counted]))


class ValueCounts(NamedTuple):
    """A column's distinct values in ascending order, their counts, and the number of nulls and NaNs."""

    kind: str
    values: list[Any]
    counts: list[int]
    missing: int


@dataclass(frozen=True)
class Statistics:
    """What was `Wanted`, by column. Dates are days, and other times microseconds."""

    kinds: dict[str, str] = field(default_factory=dict)
    vocabularies: dict[str, list[Any]] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    counts: dict[str, ValueCounts] = field(default_factory=dict)
    val_counts: dict[str, ValueCounts] = field(default_factory=dict)  # Empty without validation rows.


@dataclass
class Summary:
    """All that the statistics need of some rows, in bounded memory. Summaries merge in any order."""

    wanted: Wanted
    kinds: dict[str, str] = field(default_factory=dict)
    sums: dict[str, Sums] = field(default_factory=dict)
    tallies: dict[tuple[str, str], Tally] = field(default_factory=dict)  # By role and column.

    def add(self, split: str, columns: Mapping[str, pa.Array]) -> None:
        """Add rows of "train" or "val". The items of arrays count as rows."""
        for name in self.wanted.columns(split):
            cells = _items(name, one_chunk(columns[name]))
            if split == _TRAIN and self.kinds.get(name, "null") == "null":
                self.kinds[name] = kind_of(cells.type) or str(cells.type)
            if split == _TRAIN and name in self.wanted.continuous:
                sums = self.sums.setdefault(name, Sums())
                if kind_of(cells.type) not in (None, *TEXTS):  # Whoever asked refuses such a column by name.
                    sums.add(doubles(cells))
            roles = [_VOCABULARY] * (split == _TRAIN and name in self.wanted.categorical)
            for role in roles + [split] * (name in self.wanted.counted):
                values = comparable(name, cells)
                self.tallies.setdefault((role, name), Tally()).add(values, len(cells) - len(values))

    def merge(self, other: "Summary") -> None:
        self.kinds |= {
            name: its for name, its in other.kinds.items() if self.kinds.get(name, "null") == "null"
        }
        for name, sums in other.sums.items():
            self.sums.setdefault(name, Sums()).merge(sums)
        for key, tally in other.tallies.items():
            self.tallies.setdefault(key, Tally()).merge(tally)

    def finish(self) -> None:
        """Once every row is in, keep only what the statistics are made of."""
        for (role, _), tally in self.tallies.items():
            tally.flush()
            if role == _VOCABULARY:
                tally.keep_frequent(self.wanted.min_category_count, self.wanted.max_categories)
            elif not tally.error:
                tally.keep_frequent(1, MOST_DISTINCT)

    def settle(self, summarise: Callable[["Summary"], "Summary"]) -> bool:
        """Decide the vocabularies that `finish` left open, and return whether there were any.

        `summarise` adds all training rows to copies of the empty summary that it is given, and merges those.
        """
        unsure = {key: tally for key, tally in self.tallies.items() if key[0] == _VOCABULARY and tally.error}
        if unsure:
            names = tuple(name for _, name in unsure)
            wanted = replace(self.wanted, categorical=names, continuous=(), counted=())
            again = summarise(Summary(wanted, tallies={key: unsure[key].to_recount() for key in unsure}))
            for key, tally in again.tallies.items():
                fewest = max(self.wanted.min_category_count, tally.rows // MOST_DISTINCT + 1)
                tally.keep_frequent(fewest, self.wanted.max_categories)
                self.tallies[key] = tally
        return bool(unsure)

    def statistics(self) -> Statistics:
        """The result, after `finish` and `settle`. Raises `ValueError` for a label with too many values."""
        counts: dict[str, dict[str, ValueCounts]] = {_VOCABULARY: {}, _TRAIN: {}, _VAL: {}}
        for (role, name), tally in self.tallies.items():
            if tally.error:
                raise ValueError(
                    f"Column {name!r} has over {MOST_DISTINCT:,} distinct values, which is too many to be "
                    "classes. Check that it is the label, or train it as a regression."
                )
            values = tally.values.to_pylist()
            counts[role][name] = ValueCounts(self.kinds[name], values, tally.counts.tolist(), tally.missing)
        return Statistics(
            kinds=self.kinds,
            vocabularies={name: counts[_VOCABULARY][name].values for name in self.wanted.categorical},
            moments={name: self.sums[name].moments() for name in self.wanted.continuous},
            counts=counts[_TRAIN],
            val_counts=counts[_VAL],
        )

    def to_bytes(self) -> bytes:
        """An Arrow stream of one row, with two lists for each tally, and the rest as JSON in its metadata."""
        lists, tallies = [], []
        for key, tally in self.tallies.items():
            tally.flush()
            edges = as_arrow(np.array([0, len(tally.values)], np.int64))
            lists += [
                pa.LargeListArray.from_arrays(edges, each) for each in (tally.values, as_arrow(tally.counts))
            ]
            tallies.append([*key, tally.rows, tally.missing, tally.error, tally.is_closed])
        sums = {name: astuple(each) for name, each in self.sums.items()}
        header = json.dumps({"kinds": self.kinds, "sums": sums, "tallies": tallies})
        table = pa.Table.from_arrays(lists, list(map(str, range(len(lists)))), metadata={"summary": header})
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, wanted: Wanted, data: bytes) -> "Summary":
        table = pa.ipc.open_stream(data).read_all()
        header = json.loads(table.schema.metadata[b"summary"])
        lists = iter(column.chunk(0).flatten() for column in table.columns)
        tallies = {
            (role, name): Tally(next(lists), as_numpy(next(lists)).copy(), *numbers)
            for role, name, *numbers in header["tallies"]
        }
        return cls(
            wanted, header["kinds"], {name: Sums(*its) for name, its in header["sums"].items()}, tallies
        )


def merged(wanted: Wanted, summaries: Iterable[Summary]) -> Summary:
    """Merge summaries one at a time, so that a lazy iterable is never in memory whole."""
    total = Summary(wanted)
    for summary in summaries:
        total.merge(summary)
    return total


def _items(name: str, cells: pa.Array) -> pa.Array:
    cells = storage_array(cells)
    if is_vector(cells.type):
        dense = decode_column(cells, describe(name, cells.type, ColumnOptions()))
        return as_arrow(dense.reshape(-1))
    return _items(name, cells.flatten()) if is_list(cells.type) else cells
