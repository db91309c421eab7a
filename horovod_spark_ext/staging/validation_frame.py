"""Stages a DataFrame that was given as ``validation``, as a dataset of its own in the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from pyspark.sql import DataFrame

from data_loaders.preprocessing.statistics import Wanted
from horovod_spark_ext.staging import values
from horovod_spark_ext.staging.plan import plan_staging
from horovod_spark_ext.staging.request import DataRequest, NonFinite, PreparedData
from horovod_spark_ext.staging.stage import stage_frame
from horovod_spark_ext.stores.store import Store

OpenData = Callable[[Store, DataRequest], AbstractContextManager[PreparedData]]

_UNSUITED = "The DataFrame in validation does not suit the fit."


@contextmanager
def with_validation_frame(
    open_training: OpenData, training: DataFrame | None, frame: DataFrame, store: Store, request: DataRequest
) -> Iterator[PreparedData]:
    """Yield the training data with ``frame`` as its validation set. ``training`` is None for Parquet.

    Raises:
        ValueError: The frame lacks a column, has it in another type or shape, or has no rows.
    """
    # The user's cache_key stands for the training rows, and says nothing of these.
    own = replace(request, cache_key=None, for_evaluation=True, resumed=request.resumed_validation)
    own = replace(own, statistics=Wanted(counted=request.statistics.counted))
    _check_schema(training, frame, own)
    with open_training(store, request) as data, ExitStack() as held:
        if data.val is not None:
            raise ValueError(
                "Give the validation rows as val_path or as a DataFrame in validation, not both."
            )
        try:
            val = held.enter_context(stage_frame(frame, store, own))
        except ValueError as error:
            raise ValueError(f"{_UNSUITED} {error}") from error
        yield replace(
            data,
            val=values.like_training(data.train, val.train, request),
            val_url=val.train_url,
            staged_validation=val.staged,
            non_finite=_added(data, val),
        )


def _check_schema(training: DataFrame | None, frame: DataFrame, request: DataRequest) -> None:
    """Compare the columns that are read, before either frame is staged."""
    expected = None if training is None else plan_staging(training, request)
    try:
        found = plan_staging(frame, request)
    except ValueError as error:
        raise ValueError(
            f"{_UNSUITED} {error} Prepare it as the training frame was: a Pipeline's earlier stages do not "
            "run on it."
        ) from None
    if expected is None:
        return
    for spec, *types in zip(expected.specs, expected.source_types, found.source_types, strict=True):
        first, second = (each.simpleString() for each in types)
        if first != second:
            raise ValueError(
                f"Column {spec.name!r} is {first} in the training frame and {second} in the DataFrame in "
                "validation. Cast one of them, so that both have one type."
            )


def _added(train: PreparedData, val: PreparedData) -> dict[str, NonFinite] | None:
    if train.non_finite is None or val.non_finite is None:
        return None
    total = dict(train.non_finite)
    for name, counts in val.non_finite.items():
        before = total.get(name, NonFinite())
        total[name] = NonFinite(before.nans + counts.nans, before.infinities + counts.infinities)
    return total
