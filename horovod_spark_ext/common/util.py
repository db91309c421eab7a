"""Data preparation, under the import path that `horovod.spark` users know."""

from data_loaders.stored_paths import publish
from horovod_spark_ext.staging.cache.catalog import (
    CachedDataset,
    delete_cached_datasets,
    list_cached_datasets,
)
from horovod_spark_ext.staging.cache.handles import clear_training_cache, get_dataset_properties
from horovod_spark_ext.staging.metadata import check_shape_compatibility, frame_metadata, to_list
from horovod_spark_ext.staging.stage import prepare_data

# Private upstream too, but programs use it to build a Model by hand.
_get_metadata = frame_metadata

__all__ = [
    "CachedDataset",
    "check_shape_compatibility",
    "clear_training_cache",
    "delete_cached_datasets",
    "get_dataset_properties",
    "list_cached_datasets",
    "prepare_data",
    "to_list",
]

publish(__name__)
