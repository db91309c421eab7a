"""The cache behind `data_loaders.petastorm.spark.make_spark_converter`.

The converter loads this module through an entry point, and calls `stage` and `delete`, only on a driver.
"""

import atexit
import contextlib
import threading
from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame, types

from data_loaders.decode.columns import ColumnOptions
from data_loaders.parquet.dataset import Dataset
from horovod_spark_ext.staging import rounding
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.plan import array_element
from horovod_spark_ext.staging.request import DataRequest
from horovod_spark_ext.staging.stage import stage_frame
from horovod_spark_ext.stores.store import Store

_lock = threading.Lock()
# By the URL of the files: the store, and the open block that keeps them from being evicted.
_held: dict[str, tuple[Store, contextlib.ExitStack]] = {}


def stage(
    df: DataFrame,
    store_url: str,
    dtype: str | None,
    storage_options: Mapping[str, Any] | None,
    cache_key: str | None,
) -> tuple[str, Dataset]:
    """Stage every column, or find them staged, and return the URL and the dataset of the files.

    The files are kept from eviction until `delete` is called or the process ends.
    """
    store = Store.create(store_url, storage_options=storage_options)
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
    """Release the files, and delete them unless a fit or another process is using them."""
    with _lock:
        if url not in _held:
            return
        store, held = _held.pop(url)
    atexit.unregister(held.close)
    held.close()
    names = [cached.name for cached in catalog.list_cached_datasets(store) if url.startswith(cached.path)]
    catalog.delete_cached_datasets(store, names)


def _check_rounding(store: Store, url: str, dataset: Dataset) -> None:
    """Staging lets a type that was asked for round any value, but here float32 is only the default."""
    manifest = catalog.read_manifest(store, str(catalog.name_in(store, url)))
    for name, stats in manifest.columns.items() if manifest else ():
        if (column := dataset.columns[name]).dtype == "float32":
            rounding.refuse_loss(column, stats.narrow_ranges, dataset.num_rows, "pass dtype=None")


def _float_types(df: DataFrame, dtype: str | None) -> dict[str, str]:
    chosen = {}
    for field in df.schema.fields:
        element, _ = array_element(field.dataType)
        if isinstance(element, types.UserDefinedType):
            chosen[field.name] = dtype or "float64"
        elif dtype is not None and isinstance(element, types.FloatType | types.DoubleType):
            chosen[field.name] = dtype
    return chosen
