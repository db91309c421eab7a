"""Converted frames in the estimators' cache.

Only a driver calls these functions. They import Spark and `horovod_spark_ext` themselves, so that a
converter can be unpickled and read on a worker that has neither.
"""

import atexit
import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from data_loaders.decode.columns import ColumnOptions
from data_loaders.parquet.dataset import Dataset

_lock = threading.Lock()
# By the URL of the files: the store, and the open block that keeps them from being evicted.
_held: dict[str, tuple[Any, contextlib.ExitStack]] = {}


def stage(
    df: Any,
    store_url: str,
    dtype: str | None,
    storage_options: Mapping[str, Any] | None,
    cache_key: str | None,
) -> tuple[str, Dataset]:
    """Stages every column, or finds them staged, and holds them until `delete` or the end of the process."""
    from horovod_spark_ext.staging.request import DataRequest
    from horovod_spark_ext.staging.stage import stage_frame
    from horovod_spark_ext.stores.store import Store

    store = Store.create(
        store_url, storage_options=None if storage_options is None else dict(storage_options)
    )
    request = DataRequest(
        feature_cols=tuple(df.columns),
        label_cols=(),
        options=ColumnOptions(column_dtypes=_float_types(df, dtype)),
        cache_key=cache_key,
        allow_ragged=True,
        keep_nulls=True,
    )
    with contextlib.ExitStack() as block:
        data = block.enter_context(stage_frame(df, store, request))
        if dtype == "float32":
            _check_rounding(store, data.train_url, data.train)
        with _lock:
            if data.train_url not in _held:
                held = block.pop_all()
                _held[data.train_url] = store, held
                atexit.register(held.close)
    return data.train_url, data.train


def delete(url: str) -> None:
    """Lets go of the files, and deletes them unless someone else holds them."""
    with _lock:
        if url not in _held:
            return
        store, held = _held.pop(url)
    from horovod_spark_ext.staging.catalog import delete_cached_datasets, list_cached_datasets

    atexit.unregister(held.close)
    held.close()
    names = [cached.name for cached in list_cached_datasets(store) if url.startswith(cached.path)]
    delete_cached_datasets(store, names)


def _check_rounding(store: Any, url: str, dataset: Dataset) -> None:
    """Staging lets a type that was asked for round any value, but here float32 is only the default."""
    from horovod_spark_ext.staging import rounding
    from horovod_spark_ext.staging.manifest import read_manifest

    manifest = read_manifest(store, url.rpartition("/")[0])
    for name, stats in manifest.columns.items() if manifest else ():
        if (column := dataset.columns[name]).dtype == "float32":
            rounding.refuse_loss(column, stats.narrow_ranges, dataset.num_rows, "pass dtype=None")


def _float_types(df: Any, dtype: str | None) -> dict[str, str]:
    from pyspark.sql import types

    chosen = {}
    for field in df.schema.fields:
        element = field.dataType
        while isinstance(element, types.ArrayType):
            element = element.elementType
        if isinstance(element, types.UserDefinedType):
            chosen[field.name] = dtype or "float64"
        elif dtype is not None and isinstance(element, types.FloatType | types.DoubleType):
            chosen[field.name] = dtype
    return chosen
