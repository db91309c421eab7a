"""Data preparation, under the import path that `horovod.spark` users know."""

from horovod_spark_ext.staging import (
    CachedDataset,
    check_shape_compatibility,
    clear_training_cache,
    delete_cached_datasets,
    frame_metadata,
    get_dataset_properties,
    list_cached_datasets,
    prepare_data,
    to_list,
)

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
