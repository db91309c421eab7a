"""Decides what ``transform`` does about the preprocessing that a fit had: run it, skip it, or refuse.

``transform`` can run a transformation, but not a user's loader or data module. Whether one of those changes
the features is found by trying it on the driver. That may have side effects, so it waits until it is needed.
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

from data_loaders import Transformation
from horovod_spark_ext.scoring.task import row_hashes
from horovod_spark_ext.spark_ml import evaluation
from horovod_spark_ext.spark_ml.params import ModelParams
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
    options = job.reader_options
    rows = options.train if options.val is None else options.val
    row_bytes = sum(column.row_bytes for column in rows.columns.values())
    most_rows = min(rows.num_rows, _MAX_ROWS, _MAX_BYTES // max(row_bytes, 1))
    steps = max(1, math.ceil(most_rows / options.val_batch_size))
    options = replace(options, train=rows, val=rows, size=1, val_steps=steps, exact_validation=False)
    options = replace(options, shuffle=False, inmemory_cache_all=False, reader_pool_type="dummy")
    job = replace(job, reader_options=options, val_url=job.val_url or job.train_url, verbose=0)
    try:
        with options.val_reader() as reader:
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
    with module_class(**module_arguments(job, job.reader_options, module_class), **extra) as module:
        loader = module.val_data()
        try:
            yield loader
        finally:
            close_loader(loader)


def _rows(batch: Any, features: Sequence[str]) -> list[int]:
    if not isinstance(batch, Mapping):
        batch = batch._asdict() if hasattr(batch, "_asdict") else batch[0]
    return row_hashes(batch[name] for name in features)


class Preprocessing(ModelParams):
    """The part of a model that knows what stood between the frame and the network in its fit."""

    _untried = evaluation.ProcessLocal()  # The job of a fit whose own loader has not been tried yet.

    def _validation_batches(self, job: Job) -> Batches:
        """The job's validation batches as the user's loader hands them out, each with features by name."""
        raise NotImplementedError(f"{type(self).__name__} cannot run a loader on the driver.")

    def _try_loader(self) -> None:
        if (job := self._untried.get("job")) is not None:
            self._untried = evaluation.ProcessLocal()
            self._set(_loader_changes=changes_features(job, self._validation_batches))

    def _preprocessing(self) -> str | None:
        """The fit's preprocessing in words for an error message, or None if it had none."""
        self._try_loader()
        changes, loaders = self.getOrDefault("_loader_changes"), evaluation.own_loaders(self)
        if changes:
            return f"a {loaders[0]} that changes the features"
        given = self._transformation() or Transformation()
        edited = {edit[0] for edit in given.edit_fields or ()}
        if given.row_fn or given.batch_fn or edited.intersection(self.getFeatureColumns()):
            return "a transformation"
        return f"a {loaders[0]} that may change the features" if loaders and changes is None else None

    def _applied_transformation(self) -> Transformation | None:
        """What ``transform`` runs first. Raises if the network would get other features than in the fit."""
        choice, preprocessing = self.getApplyTransformations(), self._preprocessing()
        as_they_are = "setApplyTransformations(False) if the frame's features are ready for the network"
        if choice is not False and self.getOrDefault("_loader_changes"):
            raise ValueError(
                f"The model was trained with {preprocessing}, which transform cannot run. Make that change "
                "in the estimator's batch_transformation_fn and pass apply_transformations=True, or call "
                f"{as_they_are}."
            )
        if choice is None and preprocessing is not None:
            to_run = "setApplyTransformations(True) to run it first, or " if self._transformation() else ""
            raise ValueError(
                f"The model was trained with {preprocessing}, so transform needs a choice. Call {to_run}"
                f"{as_they_are}. An estimator takes apply_transformations too."
            )
        return self._transformation() if choice else None
