"""Finds out whether a user's loader or data module changes the features, which ``transform`` cannot do.

The loader is tried on the driver, and only when the answer is first needed, since it may have side effects.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from horovod_spark_ext.spark_ml.row_hashes import row_hashes
from horovod_spark_ext.training.data_module import module_arguments
from horovod_spark_ext.training.feed import close_loader
from horovod_spark_ext.training.job import Job

logger = logging.getLogger(__name__)

Batches = AbstractContextManager[Iterable[Any]]

_MAX_ROWS = 4096
_MAX_BYTES = 64 << 20


def changes_features(job: Job, open_batches: Callable[[Job], Batches]) -> bool | None:
    """Whether the first validation rows leave the loader with other features than they came with.

    None means that the loader could not be tried. ``open_batches`` builds a job's validation loader.
    """
    reading = job.reading
    rows = reading.train if reading.val is None else reading.val
    row_bytes = sum(column.row_bytes for column in rows.columns.values())
    size = reading.val_batch_size
    steps = max(1, math.ceil(min(rows.num_rows, _MAX_ROWS, _MAX_BYTES // max(row_bytes, 1)) / size))
    reading = replace(reading, train=rows, val=rows, size=1, val_steps=steps, exact_validation=False)
    reading = replace(reading, shuffle=False, inmemory_cache_all=False, pool_type="dummy")
    job = replace(job, reading=reading, val_url=job.val_url or job.train_url, verbose=0)
    try:
        with reading.val_reader() as reader:
            stored = [row for batch in islice(reader, steps) for row in _rows(batch, job.feature_cols)]
        with open_batches(job) as batches:
            loaded = [row for batch in islice(batches, steps) for row in _rows(batch, job.feature_cols)]
    except Exception:
        # It may need what only a worker has, or the fit's rows may be gone by now.
        logger.debug("The user's loader does not run on the driver.", exc_info=True)
        return None
    # An endless loader fills its last batch with rows of the next pass.
    return bool(Counter(loaded[: len(stored)]) - Counter(stored)) if loaded else None


@contextmanager
def validation_batches(job: Job, default: type[Any], **extra: Any) -> Iterator[Iterable[Any]]:
    """The batches of a data module that has ``val_data``. ``extra`` is the framework's keywords for it."""
    module_class = job.data_module or default
    with module_class(**module_arguments(job, job.reading, module_class), **extra) as module:
        loader = module.val_data()
        try:
            yield loader
        finally:
            close_loader(loader)


def _rows(batch: Any, features: Sequence[str]) -> list[int]:
    if not isinstance(batch, Mapping):
        batch = batch._asdict() if hasattr(batch, "_asdict") else batch[0]
    return row_hashes(batch[name] for name in features)
