"""Keeps the order in which rows are stored from deciding what a fit learns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from pyspark.sql import SparkSession

from data_loaders import Dataset
from data_loaders.reading.readers import shuffles_whole
from horovod_spark_ext.launch import SparkBackend
from horovod_spark_ext.staging import mixing
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.training.data_module import ReaderDataModule
from horovod_spark_ext.training.job import Job


@contextmanager
def mixed_data(
    data: PreparedData, job: Job, spark: SparkSession | None, backend: Any
) -> Iterator[PreparedData]:
    """``data``, with a shuffled copy in place of ordered rows that a reader could not mix by itself.

    The choice does not depend on the number of workers, which may change while a run keeps its place.

    Args:
        data: What staging or ``fit_on_parquet`` has opened.
        job: The fit, as planned on ``data``.
        spark: The frame's session, if there is a frame.
        backend: Where it runs on Spark, Spark's tasks write the copy even without a frame.
    """
    reader_options, run = job.reader_options, job.run
    has_own_reader = job.data_module is not None and not issubclass(job.data_module, ReaderDataModule)
    # Such a module may want anything in the user's folder. A released fit's place is in the old order.
    if not reader_options.shuffle or (has_own_reader and data.staged is None) or run.keeps_stored_order:
        yield data
        return
    if spark is None and isinstance(backend, SparkBackend):
        spark = SparkSession.active()
    # Petastorm keeps each worker on the same row groups, so even a small table must be mixed across them.
    deals_row_groups = has_own_reader or reader_options.engine == "petastorm"
    # Any module may open the folders. The user's own hold what a copy lacks, such as Petastorm's schema.
    gives_folders = job.data_module is not None and data.staged is not None
    with ExitStack() as held:

        def mix(dataset: Dataset) -> Dataset:
            fewest = max(mixing.FEWEST_ROW_GROUPS, len(dataset.row_group_rows) if deals_row_groups else 0)
            copying = mixing.mixed(
                dataset,
                job.label_cols,
                run.store,
                spark,
                all_columns=gives_folders,
                fewest_row_groups=fewest,
                verbose=job.verbose,
            )
            return held.enter_context(copying)

        is_lenient = bool(reader_options.transformation)
        if deals_row_groups or not shuffles_whole(data.train, reader_options.shuffle_buffer_size, is_lenient):
            train = mix(data.train)
            url = str(train.url) if gives_folders and train.is_shuffled_copy else data.train_url
            data = replace(data, train=replace(train, is_mixed=True), train_url=url)
        # A fixed number of validation steps takes the first rows, which must then stand for all.
        if data.val is not None and not reader_options.exact_validation:
            val = mix(data.val)
            val_url = str(val.url) if gives_folders and val.is_shuffled_copy else data.val_url
            data = replace(data, val=val, val_url=val_url)
        yield data
