"""What training and evaluation both set up on a worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from horovod_spark_ext.keras import custom_objects
from horovod_spark_ext.keras.batches import Batches, Datasets
from horovod_spark_ext.keras.datamodule import PetastormDataModule
from horovod_spark_ext.keras.engine import Engine, open_engine
from horovod_spark_ext.keras.layout import Layout
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.settings import Settings
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.fit_state import process_settings
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.reader_options import ReaderOptions


@contextmanager
def keras_worker(job: Job, settings: Settings, pickled_recipe: bytes) -> Iterator[tuple[Engine, Recipe]]:
    """The recipe stays pickled until the device is chosen: TensorFlow must not run an op before."""
    context = worker_context.current()
    with (
        settings.applied(),
        process_settings(job, context),
        open_engine(settings.backend, job, context) as engine,
    ):
        recipe: Recipe = pickling.load_payload(pickled_recipe)
        if not context.in_driver:
            custom_objects.register(recipe.archive.objects)
        with keras.saving.custom_object_scope(dict(recipe.archive.objects)):
            yield engine, recipe


@contextmanager
def open_batches(
    job: Job, reader_options: ReaderOptions, layout: Layout, prefetch: int = 0
) -> Iterator[tuple[Batches, Batches | None]]:
    """Those for training and for validation."""
    datasets = Datasets(layout)
    # tf.data costs a step about a millisecond, and the loader prefetches without it.
    is_wanted = job.data_module is not None or prefetch
    extra: dict[str, Any] = {
        "make_dataset": datasets if is_wanted else None,
        "tensorflow_dataset_prefetch_buffer_size": prefetch,
    }
    with (
        open_feeds(job, reader_options, PetastormDataModule, **extra) as (train_feed, val_feed),
        ExitStack() as opened,
    ):
        train = Batches(train_feed, datasets, job.sample_weight_col)
        val = None if val_feed is None else Batches(val_feed, datasets, job.sample_weight_col)
        for batches in filter(None, (train, val)):
            opened.callback(batches.close)
        yield train, val
