"""What a fit asks of staging, and what it gets."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from data_loaders import ColumnOptions, Dataset
from horovod_spark_ext.staging.column_spec import NonFinite


@dataclass(frozen=True)
class DataRequest:
    """The columns to train on and how to split their rows. Checked when it is built."""

    feature_cols: tuple[str, ...]
    label_cols: tuple[str, ...]
    sample_weight_col: str | None = None
    validation: float | str | None = None
    seed: int = 0
    options: ColumnOptions = field(default_factory=ColumnOptions)
    compress_sparse: bool = False
    cache_key: str | None = None
    num_processes: int = 1
    partitions_per_process: int = 10
    verbose: int = 0
    for_petastorm: bool = False  # It fails on ragged arrays before any transformation can even them out.
    reads_folders: bool = False  # For a data module that opens the files itself.
    allow_ragged: bool = False  # For a reader that evens out the lengths itself.
    keep_nulls: bool = False  # Likewise for nulls. One in a vector or a padded column is still an error.
    dense_vectors: bool = False  # For a reader that knows lists, but not the struct of a sparse vector.
    for_evaluation: bool = False  # It takes no `dataset_idx`, and leaves the store's data paths alone.
    kept: dict[str, Any] | None = None  # The `PreparedData.staged` of an unfinished fit that this one ends.

    def __post_init__(self) -> None:
        for name in ("num_processes", "partitions_per_process"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
                raise ValueError(f"{name} must be a whole number above 0, got {value!r}.")
        if not isinstance(self.seed, numbers.Integral):
            raise ValueError(f"random_seed must be a whole number, got {self.seed!r}.")
        if self.cache_key is not None and (not isinstance(self.cache_key, str) or not self.cache_key):
            raise ValueError(f"cache_key must be non-empty text or None, got {self.cache_key!r}.")
        if not self.feature_cols:
            raise ValueError("feature_cols is empty. Name at least one column to train on.")
        object.__setattr__(self, "validation", _checked_validation(self.validation))

    @property
    def columns(self) -> list[str]:
        """Features, labels and the weight, each once."""
        weight = () if self.sample_weight_col is None else (self.sample_weight_col,)
        return list(dict.fromkeys([*self.feature_cols, *self.label_cols, *weight]))


@dataclass(frozen=True)
class PreparedData:
    """Data that is ready to read. `val_url` is None where `val` is a split of the training files."""

    train: Dataset
    val: Dataset | None
    train_url: str
    val_url: str | None
    metadata: dict[str, dict[str, Any]]
    dataset_idx: int | None
    staged: dict[str, Any] | None = None  # The `Binding.origin()` of a dataset in the cache.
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
