"""What the driver does with the rows before a launch: it samples, mixes, cleans and deals them."""

from __future__ import annotations

import copy
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from pyspark.sql import Column, SparkSession, functions, types

from data_loaders import Dataset, Transformation
from data_loaders.decode.rows import row_count
from data_loaders.decode.structs import StructError
from data_loaders.petastorm.engine import check_readable, deal, exact_steps
from data_loaders.reading.augmentation import Augmentation
from data_loaders.reading.readers import shuffles_whole
from data_loaders.user_warnings import warn
from horovod_spark_ext.scoring.scorer import Array
from horovod_spark_ext.staging import mixing
from horovod_spark_ext.staging.plan import is_vector
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.training.data_module import ReaderDataModule
from horovod_spark_ext.training.feed import ReaderOptions
from horovod_spark_ext.training.job import Job

logger = logging.getLogger(__name__)

Sample = Mapping[str, Array]

# An odd count, so that the batch axis is not mistaken for a layer's width.
_SAMPLE_ROWS = 7
_SAMPLE_BYTES = 64 << 20
# The ratio of Petastorm's largest shard to its smallest, above which the sampling is worth a warning.
_UNEVEN = 1.25


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore the user's ``random`` state, from which Keras draws seeds for each copy of a network."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def sample_of(job: Job) -> Sample | None:
    """A few transformed training rows, or None if the driver cannot make any."""
    train, transformation = job.reader_options.train, job.reader_options.transformation
    rows = train.head(max(1, min(_SAMPLE_ROWS, _SAMPLE_BYTES // max(train.row_bytes, 1))))
    try:
        rows = transformation(rows)
    except StructError:
        raise
    except Exception:
        # It may need what only executors have. If not, a worker will raise the same error.
        logger.debug("The transformation does not run on the driver.", exc_info=True)
        return None
    return rows if row_count(rows) else None


def augmented(sample: Sample | None, job: Job) -> Sample | None:
    """The sample as a training step would get it, or None if the driver cannot make that."""
    if sample is None or (augment_fn := job.reader_options.augment_fn) is None:
        return sample
    try:
        return Augmentation(Transformation(), augment_fn, 0)((copy.deepcopy(dict(sample)), ()))
    except Exception:
        # It may need a whole batch, or what only executors have. If not, a worker will raise the same error.
        logger.debug("augment_fn does not run on the driver.", exc_info=True)
        return None


@contextmanager
def mixed_data(
    data: PreparedData, job: Job, labels: Sequence[str], spark: SparkSession | None
) -> Iterator[PreparedData]:
    """``data``, with a shuffled copy in place of ordered rows that a reader could not mix by itself.

    The choice does not depend on the number of workers, which may change while a run keeps its place.
    ``job`` is the fit as planned on ``data``. The tasks of ``spark`` write the copy, or else the driver does.
    ``labels`` are the stored columns that the labels come from.
    """
    options, run = job.reader_options, job.run
    has_own_reader = reads_itself(job.data_module)
    # A module with its own reader may want any file in the user's folder, so that is not replaced. A run that
    # an earlier release began has counted its place in the stored order.
    if not options.shuffle or (has_own_reader and data.staged is None) or run.keeps_stored_order:
        yield data
        return
    # Petastorm keeps each worker on the same row groups, so even a small table must be mixed across them.
    deals_row_groups = has_own_reader or options.engine == "petastorm"
    # Any data module may open the folders, so it is given the copy's. The exception is the user's own
    # Parquet, which holds things that a copy lacks, such as Petastorm's schema.
    gives_folders = job.data_module is not None and data.staged is not None
    with ExitStack() as held:

        def mix(dataset: Dataset) -> Dataset:
            fewest = max(mixing.FEWEST_ROW_GROUPS, len(dataset.row_group_rows) if deals_row_groups else 0)
            copying = mixing.mixed(
                dataset,
                labels,
                run.store,
                spark,
                all_columns=gives_folders,
                fewest_row_groups=fewest,
                verbose=job.verbose,
            )
            return held.enter_context(copying)

        is_lenient = options.transformation.has_user_steps
        if deals_row_groups or not shuffles_whole(data.train, options.shuffle_buffer_size, is_lenient):
            train = mix(data.train)
            url = str(train.url) if gives_folders and train.is_shuffled_copy else data.train_url
            data = replace(data, train=replace(train, is_mixed=True), train_url=url)
        # A fixed number of validation steps takes the first rows, which must then stand for all.
        if data.val is not None and not options.exact_validation:
            val = mix(data.val)
            val_url = str(val.url) if gives_folders and val.is_shuffled_copy else data.val_url
            data = replace(data, val=val, val_url=val_url)
        yield data


def without_nans(column: Column, data_type: types.DataType, on_null: str | float) -> Column:
    """The column with each NaN filled, or with a null by which staging drops its row."""
    if isinstance(data_type, types.ArrayType):
        return functions.transform(column, lambda each: without_nans(each, data_type.elementType, on_null))
    if not is_vector(data_type):
        fill = functions.lit(None if isinstance(on_null, str) else float(on_null))
        return functions.when(functions.isnan(column), fill).otherwise(column)
    stored = column if isinstance(data_type, types.StructType) else functions.unwrap_udt(column)
    if isinstance(on_null, str):  # A vector cannot hold a null, but can be one.
        return functions.when(~functions.exists(stored["values"], functions.isnan), column)
    return stored.withField(
        "values", without_nans(stored["values"], types.ArrayType(types.DoubleType()), on_null)
    )


def with_petastorm(options: ReaderOptions) -> ReaderOptions:
    """``options`` on Petastorm's shards. Refuses data that it cannot read, and warns of unfair shards."""
    for dataset in (options.train, options.val):
        if dataset is not None:
            check_readable(dataset)
    rows = [shard.rows for shard in deal(options.train, options.size)]
    if max(rows) > _UNEVEN * min(rows):
        warn(
            f"Petastorm deals whole row groups, which gives the workers between {min(rows):,} and "
            f"{max(rows):,} training rows each. All take the same number of steps, so rows in small shards "
            "are trained on more often. Repartition the data evenly, or use the native reader."
        )
    if options.val is not None and options.exact_validation:
        options = replace(options, val_steps=exact_steps(options.val, options.val_batch_size, options.size))
    return replace(options, engine="petastorm")


def reads_itself(module: type[Any] | None) -> bool:
    """Whether this is a data module that opens the folders itself, and does not use our readers."""
    return module is not None and not issubclass(module, ReaderDataModule)
