"""The driver's checks for ``reader_engine="petastorm"``."""

from __future__ import annotations

import importlib
import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa

from data_loaders.petastorm_readers import exact_steps
from data_loaders.petastorm_shards import check_readable, deal
from horovod_spark_ext.training.reading import Reading

# Petastorm's own requirements hold setuptools at a version that torch refuses.
INSTALL_COMMAND = (
    'pip install "pyarrow<15" "numpy<2" dill diskcache future packaging pandas pyzmq six'
    " && pip install --no-deps petastorm==0.13.1"
)
# The ratio of the largest shard to the smallest, above which the sampling is worth a warning.
_UNEVEN = 1.25


def require_petastorm() -> None:
    """Raise with the cause and the remedy, unless the library imports."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            importlib.import_module("petastorm")
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "petastorm"
        cause = "it is not installed" if is_absent else f"importing it fails with {error!r}"
        raise ImportError(
            f"reader_engine='petastorm' needs Petastorm, and {cause}. It runs on pyarrow 14, NumPy 1 and so "
            f"pyspark 3.5; this is pyarrow {pa.__version__} with NumPy {np.__version__}. Leave reader_engine "
            f"out to use the native reader, or run this on the driver and every executor: {INSTALL_COMMAND}"
        ) from error


def with_petastorm(reading: Reading) -> Reading:
    """``reading`` on Petastorm's shards. Refuses data that it cannot read, and warns of unfair shards."""
    for dataset in (reading.train, reading.val):
        if dataset is not None:
            check_readable(dataset)
    rows = [shard.rows for shard in deal(reading.train, reading.size)]
    if max(rows) > _UNEVEN * min(rows):
        warnings.warn(
            f"Petastorm deals whole row groups, which gives the workers between {min(rows):,} and "
            f"{max(rows):,} training rows each. All take the same number of steps, so rows in small shards "
            "are trained on more often. Repartition the data evenly, or use the native reader.",
            stacklevel=2,
        )
    if reading.val is not None and reading.exact_validation:
        reading = replace(reading, val_steps=exact_steps(reading.val, reading.val_batch_size, reading.size))
    return replace(reading, engine="petastorm")
