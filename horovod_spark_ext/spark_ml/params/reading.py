"""The parameters that say how rows are staged and reach a worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from data_loaders import Preprocessing
from data_loaders.arguments import fraction
from data_loaders.preprocessing.statistics import MAX_CATEGORIES, MIN_CATEGORY_COUNT
from data_loaders.preprocessing.tally import MOST_DISTINCT
from data_loaders.reading.disk_cache import DISK_CACHE_SHARE
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Declared, Option, option


class ReadingParams(Declared):
    """Staging, shuffling, readers and loaders."""

    cache_key: Option[str] = option(
        "Your name for the frame's contents. A dataset staged under it is used with no other check.\n\n"
        "The columns and the validation split still count. Change the key when the data changes. Tuners "
        "ignore it.",
        checks.text,
    )
    compress_sparse_cols: Option[bool] = option(
        "Whether vectors are staged and described as sparse.", checks.flag, default=False
    )
    partitions_per_process: Option[int] = option(
        "Staging writes at most this many files for each worker, or for each 16 rows of a global batch.",
        checks.positive,
        default=10,
    )
    shuffle: Option[bool] = option(
        "Whether each pass shuffles the training rows. Sorted rows are then read from a shuffled copy.\n\n"
        "The copy is an entry of the store's cache, also under `fit_on_parquet`, and is reused until the "
        "files change. Writing it counts as staging, and needs room for twice the data meanwhile. "
        "Validation rows are mixed only with `validation_steps_per_epoch`.",
        checks.flag,
        default=True,
    )
    shuffle_buffer_size: Option[int] = option(
        "The shuffle window in rows. By default it is set in bytes.\n\n"
        "That is 32 MiB, and a reader holds three windows at most. Its open row groups take up to 512 MiB "
        "more, and the batches that it is making up to 256 MiB. Row groups of a few megabytes read "
        "fastest.",
        checks.whole(0),
        stem="ShufflingBufferSize",
    )
    loader_num_epochs: Option[int] = option(
        "Passes over the training rows after which all workers stop. Endless if absent.\n\n"
        "The fit still ends after `epochs` if that comes first. Its last epoch may be short.",
        checks.positive,
    )
    inmemory_cache_all: Option[bool] = option(
        "Whether a worker reads its rows once and keeps them: in the disk cache if they fit, else in memory.",
        checks.flag,
        default=False,
        stem="InMemoryCacheAll",
    )
    disk_cache_share: Option[float] = option(
        "The part of a host's free local disk that decoded rows may take, for later passes and fits. With "
        "0, none are written.\n\n"
        "The files lie in the `spark.local.dir` with the most room, or without Spark in the temporary "
        "folder, and never on a tmpfs or network mount. Only their user can read them. They go with the "
        "executor, or after 15 idle minutes. Rows that do not fit are streamed from Parquet. The results "
        "of transformations are not kept, and `evaluate` writes nothing.\n\n"
        "The default is 0 with `spark.io.encryption.enabled`, since the files are not encrypted, and on "
        "Kubernetes, where a pod that passes its limit of ephemeral storage is evicted.",
        fraction,
        default=DISK_CACHE_SHARE,
    )
    reader_engine: Option[str] = option(
        "What reads the Parquet files: `'native'`, or `'petastorm'` for that library, which you install. "
        "With Petastorm, rows are fair only within a worker's shard, and their order repeats only with "
        "`inmemory_cache_all`, one reader thread or a shard that fits the shuffle window. It takes no "
        "structs, nested or uneven arrays, partition columns or sparse structs, and `fit_on_parquet` cannot "
        "fill, drop, pad, split or filter part of a file.",
        checks.one_of("native", "petastorm"),
        default="native",
    )
    train_reader_num_workers: Option[int] = option(
        "Threads or processes that read training rows in each worker.",
        checks.positive,
        default=2,
        stem="TrainReaderNumWorker",
    )
    val_reader_num_workers: Option[int] = option(
        "Threads or processes that read validation rows in each worker.",
        checks.positive,
        default=2,
        stem="ValReaderNumWorker",
    )
    reader_pool_type: Option[str] = option(
        "Where reading and transformations run: `'thread'`, `'process'`, or `'dummy'` for no pool.\n\n"
        "Batches come in the same order in all three. With `'process'`, your functions must survive "
        "cloudpickle.",
        checks.one_of("thread", "process", "dummy"),
        default="thread",
    )
    train_async_data_loader_queue_size: Option[float] = option(
        "Training batches held ready: a count (0 for no thread), or a share of an epoch. If absent 64, or "
        "fewer where those would pass 256 MB.",
        checks.queue_size,
    )
    val_async_data_loader_queue_size: Option[float] = option(
        "The same for validation batches.", checks.queue_size
    )
    debug_data_loader: Option[bool] = option(
        "Whether loaders report what their queues do.", checks.flag, default=False
    )
    data_loader_class: Option[type[Any]] = option(
        "A loader class to put between the reader and the trainer. The infinite async loader if absent. "
        "Each worker builds it with the keywords `reader`, `batch_size`, `limit_step_per_epoch`, `name`, "
        "`shuffling_queue_capacity` and `verbose`, and those of `AsyncDataLoaderMixin` if it takes them. "
        "One that ends early is started again.",
        checks.a_class,
    )
    data_module: Option[type[Any]] = option("A data module class that supplies the batches.", checks.a_class)
    continuous_cols: Option[Sequence[str]] = option(
        "Numbers or times that become one standardised feature, `continuous`, with nulls at the mean. A "
        "`data_module` is handed the list instead. NaN and infinity count as nulls, and a column that is "
        "constant in the training rows is always 0.",
        checks.names,
    )
    categorical_cols: Option[Sequence[str]] = option(
        "Columns that become one int64 feature, `categorical`, with 0 for a null, rare or unseen value. A "
        "`data_module` is handed the list instead. A column that is also in `feature_cols` is not encoded. "
        "A transformation gets the feature, and a raw column only if `source_cols` names it.",
        checks.names,
    )
    max_categories: Option[int] = option(
        "The most values in the vocabulary of each of `categorical_cols`. It keeps the most frequent. It "
        "may be up to 250,000. In a column with more distinct values, one that at most 1 row in 250,000 has "
        "is rare.",
        checks.whole(1, MOST_DISTINCT),
        default=MAX_CATEGORIES,
    )
    min_category_count: Option[int] = option(
        "A category that fewer training rows have is rare.", checks.positive, default=MIN_CATEGORY_COUNT
    )
    preprocessing: Option[Preprocessing] = option(
        "The vocabularies, means and deviations to use in place of learning them, as from a model's "
        "`getPreprocessing()`.\n\n"
        "Pass it when the network starts from trained weights that you load yourself, from a file or in "
        "`model_fn` or `train_fn`: with new vocabularies, ids would point at other embedding rows. A "
        "continued run and a `model` from `getModel()` keep theirs without it. So does a `model` into "
        "which you copy the weights of `getModel()` in the same process.",
        checks.preprocessing,
    )
    tensorflow_dataset_prefetch_buffer_size: Option[int] = option(
        "Batches that `tf.data` prefetches for Keras; 0 leaves the choice to us.", checks.whole(0), default=0
    )
