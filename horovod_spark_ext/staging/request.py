"""What a fit asks of staging and what it gets, down to each column.

These objects travel to Spark's tasks and to workers, so this module does not import pyspark.
"""

from __future__ import annotations

import decimal
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from data_loaders import ColumnOptions, Dataset
from data_loaders.arguments import whole_number
from data_loaders.decode.arrow import is_nested
from data_loaders.decode.nulls import Text
from data_loaders.parquet.row_groups import TableVersion
from data_loaders.preprocessing.statistics import Wanted
from horovod_spark_ext.staging import rounding

FillValue = str | float | int | bool | decimal.Decimal | Text


class NonFinite(NamedTuple):
    """How many of a column's values are NaN, and how many infinite."""

    nans: int = 0
    infinities: int = 0


@dataclass(frozen=True)
class ColumnSpec:
    """How one column is stored. Its repr is part of the cache's key, so its fields must stay as they are."""

    name: str
    element: pa.DataType
    depth: int  # List levels around each element; 1 for a vector.
    is_vector: bool = False
    pad_to: int | None = None
    fill: FillValue | None = None  # What replaces a null element, if the policy is to fill.
    keeps_nulls: bool = False
    dense: bool = False  # Whether a sparse vector is written out in full.
    # This changes nothing that is stored, so it is left out of the repr.
    is_float32_asked_for: bool = field(default=False, repr=False)
    drops_nulls: bool = field(default=False, repr=False)  # The key has it in a place of its own.
    # Whether rows keep their own lengths for the reader, so that a null one is filled with no items.
    is_uneven: bool = field(default=False, repr=False)
    is_hashed: bool = field(default=False, repr=False)  # Then the reader fills and pads it, after hashing.

    @property
    def refuses_nulls(self) -> bool:
        # A struct is filled before its nulls are counted, so those are the ones that its fill does not suit.
        is_filled = self.fill is not None and not is_nested(self.element)
        return not (is_filled or self.keeps_nulls or self.drops_nulls)

    def stored_type(self, sparse: bool) -> pa.DataType:
        stored = self.element
        for _ in range(self.depth):
            stored = pa.list_(stored)
        if not sparse:
            return stored
        fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": stored}
        return pa.struct(fields)


@dataclass
class ColumnStats:
    """What staging saw in one column. The manifest stores these fields by name.

    `nulls` counts all rows if nulls drop them. Otherwise the fields count the rows that were kept, before
    filling and padding.
    """

    lengths: list[list[int]] = field(default_factory=list)  # [shortest, longest] for each list level.
    nulls: int = 0
    nans: int = 0
    infinities: int = 0
    changed_by_cast: int = 0
    sparse_rows: int = 0
    dense_rows: int = 0
    most_entries: int = 0
    is_measured: bool = False  # Whether the fields below were counted. Format version 1 lacks them.
    negatives: int = 0  # Counted in scalar columns only, as is the next.
    beyond_float32: int = 0  # Doubles that would be infinite as float32.
    narrow_ranges: rounding.Ranges | None = None

    def see_lengths(self, level: int, shortest: int, longest: int) -> None:
        if level == len(self.lengths):
            self.lengths.append([shortest, longest])
        known = self.lengths[level]
        self.lengths[level] = [min(shortest, known[0]), max(longest, known[1])]

    def add(self, other: ColumnStats) -> None:
        for level, (shortest, longest) in enumerate(other.lengths):
            self.see_lengths(level, shortest, longest)
        self.nulls += other.nulls
        self.nans += other.nans
        self.infinities += other.infinities
        self.changed_by_cast += other.changed_by_cast
        self.sparse_rows += other.sparse_rows
        self.dense_rows += other.dense_rows
        self.negatives += other.negatives
        self.beyond_float32 += other.beyond_float32
        self.most_entries = max(self.most_entries, other.most_entries)
        self.is_measured |= other.is_measured
        self.narrow_ranges = rounding.merged(self.narrow_ranges, other.narrow_ranges)

    def stored_lengths(self, spec: ColumnSpec) -> list[list[int]]:
        """Return `lengths` as they are once padded."""
        if spec.pad_to is None:
            return self.lengths
        return [[spec.pad_to, spec.pad_to], *self.lengths[1:]]


@dataclass(frozen=True)
class DataRequest:
    """The columns to train on and how to split their rows. Checked when it is built."""

    feature_cols: tuple[str, ...]
    label_cols: tuple[str, ...]
    sample_weight_col: str | None = None
    features_named_by: str = "feature_cols"  # The parameter that an error about one of them blames.
    validation: float | str | None = None
    seed: int = 0
    options: ColumnOptions = field(default_factory=ColumnOptions)
    compress_sparse: bool = False
    cache_key: str | None = None
    num_processes: int = 1
    partitions_per_process: int = 10
    verbose: int = 0
    for_petastorm: bool = False  # Petastorm fails on ragged arrays before a transformation sees them.
    reads_folders: bool = False  # For a data module that opens the files itself.
    allow_ragged: bool = False  # For a reader that evens out the lengths itself.
    keep_nulls: bool = False  # Likewise for nulls. One in a vector or a padded column is still an error.
    for_evaluation: bool = False  # Such data gets no `dataset_idx` and no copy in the store's data paths.
    resumed: dict[str, Any] | None = None  # The `PreparedData.staged` of the unfinished fit to resume.
    resumed_validation: dict[str, Any] | None = None  # Its `staged_validation`.
    continued: dict[str, Any] | None = None  # The `PreparedData.staged` of the run's last, finished fit.
    # The versions of the tables that an unfinished fit read, by "train" and "val".
    pinned: Mapping[str, TableVersion] = field(default_factory=dict)
    statistics: Wanted = field(default_factory=Wanted)  # What the tasks summarise as they write.

    def __post_init__(self) -> None:
        whole_number("num_processes", self.num_processes, 1)
        whole_number("partitions_per_process", self.partitions_per_process, 1)
        if not isinstance(self.seed, numbers.Integral):
            raise ValueError(f"random_seed must be a whole number, got {self.seed!r}.")
        if self.cache_key is not None and (not isinstance(self.cache_key, str) or not self.cache_key):
            raise ValueError(f"cache_key must be non-empty text or None, got {self.cache_key!r}.")
        if not self.feature_cols:
            raise ValueError("feature_cols is empty. Name at least one column to train on.")
        object.__setattr__(self, "validation", _checked_validation(self.validation))

    @property
    def columns_by_argument(self) -> dict[str, tuple[str, ...]]:
        weight = () if self.sample_weight_col is None else (self.sample_weight_col,)
        targets = {"label_cols": self.label_cols, "sample_weight_col": weight}
        encoded = {argument: tuple(names) for argument, names in self.options.encoded_by_argument.items()}
        plain = tuple(name for name in self.feature_cols if name not in chain(*encoded.values()))
        return {self.features_named_by: plain, **encoded, **targets}

    @property
    def most_tasks(self) -> int | None:
        """The `Manifest.most_tasks` to stage with. A run's position belongs to the files that it had."""
        if (recorded := self.resumed or self.continued) is not None:
            return recorded.get("most_tasks")
        return int(self.num_processes * self.partitions_per_process)

    @property
    def columns(self) -> list[str]:
        """Features, labels and the weight, each once."""
        return list(dict.fromkeys(name for names in self.columns_by_argument.values() for name in names))


@dataclass(frozen=True)
class PreparedData:
    """Data that is ready to read. `val_url` is None where `val` is a split of the training files."""

    train: Dataset
    val: Dataset | None
    train_url: str
    val_url: str | None
    metadata: dict[str, dict[str, Any]]
    staged: dict[str, Any] | None = None  # The `Binding.origin()` of a dataset in the cache.
    staged_validation: dict[str, Any] | None = None  # That of a DataFrame that was given as `validation`.
    is_partial: bool = False  # Whether `train_url` or `val_url` also holds rows that belong to the other set.
    is_split_by_fraction: bool = False  # Whether we drew `val` at random, in staging or as it is read.
    # The columns that hold NaN or infinity. None where only `scan_non_finite` can tell.
    non_finite: Mapping[str, NonFinite] | None = None


def _checked_validation(validation: object) -> float | str | None:
    if not validation:
        return None
    if isinstance(validation, str):
        return validation
    if isinstance(validation, numbers.Real) and 0 < float(validation) < 1:
        return float(validation)
    raise ValueError(
        f"validation must be a fraction in [0, 1), such as 0.1, or the name of a column, got {validation!r}."
    )
