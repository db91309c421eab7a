"""The parameters that the three estimators share, and those that their three models share.

A model keeps some of its fit's parameters, so that ``evaluate`` can run that fit's validation alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame
from typing_extensions import Self

from data_loaders import ColumnOptions, Preprocessing, Transformation
from data_loaders.arguments import fraction, seconds
from data_loaders.decode.nulls import OnNull, checked_on_null
from data_loaders.decode.structs import FlattenStructs
from data_loaders.preprocessing.statistics import MAX_CATEGORIES, MIN_CATEGORY_COUNT
from data_loaders.preprocessing.tally import MOST_DISTINCT
from data_loaders.reading.disk_cache import DISK_CACHE_SHARE
from data_loaders.reading.transformation import Step
from horovod_spark_ext.runtime.pauses import GRACE_SECONDS
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.batching import GlobalBatches
from horovod_spark_ext.spark_ml.declaration import Option, option, options_of, title_of
from horovod_spark_ext.spark_ml.preprocessing import ENCODED, PreprocessingParams
from horovod_spark_ext.spark_ml.sequences import SequenceParams
from horovod_spark_ext.spark_ml.task_params import (
    CLASSIFICATION,
    TaskParams,
    check_class_weight,
    check_classes,
)
from horovod_spark_ext.stores.store import Store
from horovod_spark_ext.training.classes import WEIGHT_COLUMN, EncodeLabel, add_unit_weights
from horovod_spark_ext.training.early_stopping import DEFAULT_MONITOR, BestEpoch, EarlyStopping, mode_of

_WORKERS = ("num_proc", "backend")
# The user's classes for making batches. Whoever only scores with a saved model need not have them.
_LOADING = ("data_loader_class", "data_module")
# These say where the fit ran. A model has them only in the process that fitted it.
_SURROUNDINGS = (
    "store",
    *_WORKERS,
    "collective",
    "use_gpu",
    "mp_start_method",
    "verbose",
    "max_retries",
    "min_num_proc",
    "start_timeout",
    "stall_timeout",
    "grace_period",
    *_LOADING,
    "continuous_cols",
    "categorical_cols",
)
_OBJECTIVE = ("batch_size", "loss", "loss_weights", "metrics", "sample_weight_col", "label_shapes")
_UNSCALED = ("learning_rate", "optimizer_fn", "train_fn")
# With another value for one of these, an epoch's metrics cannot be compared with those of an earlier fit.
_SHAPE_METRICS = ("loss_weights", "sample_weight_col", "validation_steps_per_epoch", "on_null", "pad_to")
_FOR_EVALUATE = (*_OBJECTIVE, *_SURROUNDINGS, "on_null", "cache_key")


class ProcessLocal(dict[str, Any]):
    """A dict that is empty after pickling, for values that may hold credentials or open files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class ColumnParams(PreprocessingParams, SequenceParams, TaskParams):
    """How columns become a network's inputs. A fitted model takes these over from its estimator."""

    input_shapes: Option[Sequence[Sequence[int] | None]] = option(
        "One shape for each feature column, with the batch axis (`[-1, 8, 8]`) or without (`[8, 8]`). "
        "Inferred if absent.",
        checks.shapes,
    )
    column_dtypes: Option[Mapping[str, Any]] = option(
        "The exact type in which a column reaches the model, such as `{'user_id': 'int64'}`.",
        checks.dict_of(checks.dtype),
    )
    on_null: Option[OnNull] = option(
        "What a null does: `'error'`, `'drop'` (the row is not trained on, and its prediction is null), or "
        "a number to put in its place. Or a dict of those by column, where other text fills a text column.",
        checked_on_null,
        default="error",
    )
    group_by_length: Option[Sequence[str]] = option(
        "Stored columns of text or arrays. Rows of like length in them share a batch, so little is padded.",
        checks.names,
    )
    source_cols: Option[Sequence[str]] = option(
        "The columns that are read, if a transformation makes features, labels or the weight out of others. "
        "`transform` then runs it too, and does not need a column that only a label comes from.",
        checks.names,
    )
    transformation_fn: Option[Callable[..., Any]] = option(
        "A function from one row, a dict of NumPy values, to a new row, or to None to drop it.",
        checks.function,
    )
    batch_transformation_fn: Option[Callable[..., Any]] = option(
        "A function from a dict of arrays to another. It is the fast way. Runs after `transformation_fn`.",
        checks.function,
    )
    transformation_edit_fields: Option[Sequence[Any]] = option(
        "The columns that the transformations add or change, each `(name, numpy_dtype, shape, nullable)`.",
        checks.list_of(),
    )
    transformation_removed_fields: Option[Sequence[str]] = option(
        "The columns that are left out after the transformations.", checks.names
    )
    apply_transformations: Option[bool] = option(
        "Whether `transform` runs the transformations on the features first. After a fit with a "
        "transformation, or with a loader that changes features, `transform` needs this choice, unless "
        "there are `source_cols`.",
        checks.flag,
    )
    _learnt: Option[Mapping[str, Any]] = option("What the fit learnt from its rows before it trained.")

    def _named_features(self) -> list[str]:
        """List the features that the user named."""
        raise NotImplementedError

    def _network_features(self) -> list[str]:
        """List the columns of a finished batch that are the network's inputs, in their order."""
        return [*self._named_features(), *self._encoded()]

    def _network_labels(self) -> list[str]:
        """List the columns of a finished batch that are the labels, in their order."""
        raise NotImplementedError

    def _read_features(self) -> list[str]:
        """List the frame's columns from which the network's inputs come."""
        sources = self._sources()
        named, unneeded = (sources, self._optional()) if sources else (self._named_features(), self._masks())
        needed = [name for name in named if name not in unneeded]
        return needed + [name for name in self._encoded_columns() if name not in needed]

    def _read_labels(self) -> list[str]:
        """List the frame's columns from which the labels come, as far as their names tell."""
        return [name for name in self._network_labels() if self._is_read(name)]

    def _sources(self) -> list[str]:
        """List the ``source_cols`` that a frame is read by, in place of the features' and labels' names."""
        return list(self.getSourceCols() or ())

    def _optional(self) -> Mapping[str, Any]:
        """Return the sources that a frame may lack. A fit needs them all."""
        return {}

    def _is_read(self, name: str) -> bool:
        """Tell whether a label or the weight is read from the frame, and not only made."""
        return not self._sources() or name in self._sources()

    def _learnt_about(self, subject: str) -> Any:
        """Return one part of ``_learnt``, or None if the fit has not learnt it."""
        return (self.getOrDefault("_learnt") or {}).get(subject)

    def _steps(self) -> tuple[list[Step], list[Step]]:
        """List the built-in steps that run before the user's transformations, and those that run after."""
        before: list[Step] = [*self._encoding_steps()]
        after: list[Step] = []
        first, last = self._sequence_steps()
        if self._learnt_about("structs"):
            last = [FlattenStructs([*self._network_features(), *self._network_labels()]), *last]
        return [*before, *first], [*last, *after]

    def _read_columns(self) -> list[str]:
        return [*self._read_features(), *self._read_labels(), *self._sources()]

    def _float_dtype(self) -> str:
        """Name the type in which the network takes floating columns. Each framework overrides this."""
        return "float32"

    def _column_options(self) -> ColumnOptions:
        return ColumnOptions(
            float_dtype=self._float_dtype(),
            unrounded=frozenset(self._network_labels() if self._task() == CLASSIFICATION else ()),
            column_dtypes=self.getColumnDtypes() or {},
            on_null=self.getOnNull(),
            **self._encoding_options(),
            **self._options_for_reading(),
        )

    def _transformation(self) -> Transformation:
        """Build all that happens to a decoded batch. Its built-in steps may need ``_learnt``."""
        before, after = self._steps()
        return replace(self._user_transformation(), before=tuple(before), after=tuple(after))

    def _user_transformation(self) -> Transformation:
        return Transformation(
            row_fn=self.getTransformationFn(),
            batch_fn=self.getBatchTransformationFn(),
            edit_fields=self.getTransformationEditFields(),
            removed_fields=self.getTransformationRemovedFields(),
        )


class EstimatorParams(ColumnParams):
    """The parameters of every estimator."""

    model: Option[Any] = option("The network to train. `fit` trains a copy.")
    feature_cols: Option[Sequence[str]] = option(
        "The input columns, in the order of the model's inputs.", checks.names
    )
    label_cols: Option[Sequence[str]] = option(
        "The target columns, in the order of the model's outputs. None are needed if the loss takes none.",
        checks.names,
    )
    label_shapes: Option[Sequence[Sequence[int] | None]] = option(
        "One shape for each label column. Taken from the model's outputs if absent.", checks.shapes
    )
    sample_weight_col: Option[str] = option("A column that weights each row's loss.", checks.text)
    augment_fn: Option[Callable[..., Any]] = option(
        "A function of `(batch, rng)` that returns a changed training batch. `rng` is a NumPy Generator, new "
        "in every pass and the same after a resume. Validation and `transform` never run it.",
        checks.function_of("batch", "rng"),
    )
    classes: Option[Sequence[Any]] = option(
        "A classification's classes, in the order of the network's outputs. If absent, they are the label's "
        "values in the training and validation rows, in ascending order.",
        check_classes,
    )
    class_weight: Option[str | Mapping[Any, float]] = option(
        "A weight for each value of the label, or `'balanced'`. It multiplies a training row's weight, and "
        "leaves validation as it is.",
        check_class_weight,
    )
    optimizer: Option[Any] = option("An optimizer for the model.")
    loss: Option[Any] = option("One loss for all labels, or one for each.")
    loss_weights: Option[Any] = option("One factor for each label's loss.")
    metrics: Option[Any] = option("What to measure besides the loss.")
    callbacks: Option[Sequence[Any]] = option(
        "Keras's or Lightning's callbacks. They run on every worker, and read metrics over all workers.",
        checks.list_of(),
        default=(),
    )

    store: Option[Store] = option(
        "Where staged data and runs are kept. On a local master it may be absent: the folder is then "
        "temporary, unless the fit has a `run_id` or keeps several checkpoint files.",
        checks.store,
    )
    num_proc: Option[int] = option(
        "The number of workers, each with a batch of its own unless `global_batch_size` is set. If absent, "
        "one batch is split among as many of Spark's task slots as can each take 16 rows or more.",
        checks.positive,
    )
    backend: Option[Any] = option("What starts the workers, in place of `num_proc`.")
    collective: Option[str] = option(
        "What averages gradients: `'horovod'`, `'native'` (the framework's own), or `'auto'`, which takes "
        "Horovod where it is installed for the framework.",
        checks.one_of("auto", "horovod", "native"),
        default="auto",
    )
    run_id: Option[str] = option(
        "The run's name. A fit continues from the checkpoint of a run with this name. Unique by default.",
        checks.text,
    )
    use_gpu: Option[bool] = option(
        "Whether a worker trains on its GPU, if it has one.", checks.flag, default=True
    )
    mp_start_method: Option[str] = option(
        "The start method of `multiprocessing` on the workers.", checks.one_of("fork", "forkserver", "spawn")
    )
    verbose: Option[int] = option(
        "0 shows no progress, 1 a bar and a line for each epoch, 2 lines for steps too.",
        checks.whole(0, 2),
        default=1,
    )

    checkpoint_every_n_steps: Option[int] = option(
        "Also takes a checkpoint after this many steps of an epoch, at the next whole update.",
        checks.positive,
    )
    checkpoint_every_seconds: Option[float] = option(
        "Also takes a checkpoint this long after the last one, and 0 never does. If absent, after 300 s, or "
        "after 100 times as long as the last one took if that is more.",
        checks.seconds_or_zero,
    )
    keep_checkpoints: Option[int] = option(
        "How many of the run's latest checkpoints are kept. If unset, a finished fit may keep only one.",
        checks.positive,
        default=3,
    )
    max_retries: Option[int] = option(
        "How often a fit starts again from its last checkpoint after losing a worker without notice.",
        checks.whole(0),
        default=2,
    )
    min_num_proc: Option[int] = option(
        "The fewest workers to go on with. The fit then takes the slots that there are, up to `num_proc`, "
        "and grows when more are free.",
        checks.positive,
    )
    start_timeout: Option[float] = option(
        "Seconds to wait for slots and for the workers to meet. The backend's own if absent.", seconds
    )
    stall_timeout: Option[float] = option(
        "Seconds without progress on any worker after which the fit is ended, with the stuck worker's stack. "
        "Just under the backend's `timeout` if absent.",
        seconds,
    )
    grace_period: Option[float] = option(
        "Seconds that workers have to begin a checkpoint after SIGTERM, the decommissioning of an executor "
        "or Ctrl-C.",
        seconds,
        default=GRACE_SECONDS,
    )

    epochs: Option[int] = option("How many epochs this fit trains.", checks.positive, default=1)
    monitor: Option[str] = option(
        "The metric, as `getEpochMetrics()` names it, whose best epoch `fit` returns. It is `'val_loss'` if "
        "only `patience` is given. With neither, `fit` returns the last epoch.",
        checks.text,
    )
    mode: Option[str] = option(
        "Whether the `'min'` or the `'max'` of `monitor` is best. A name such as loss or auc implies it.",
        checks.one_of("min", "max"),
    )
    patience: Option[int] = option(
        "The fit stops after this many epochs in a row that do not improve `monitor`. If absent it runs on.",
        checks.whole(0),
    )
    batch_size: Option[int] = option(
        "Rows in a step over all workers; with `num_proc`, `backend` or `scale_lr=True`, in each worker. "
        "With `global_batch_size`, if you set it, the most rows that a worker runs at once.",
        checks.positive,
        default=32,
    )
    global_batch_size: Option[int] = option(
        "Rows in a step over all workers. Each step then has the same rows on any number of workers, and the "
        "rate is not scaled. Without `num_proc`, `backend` or `scale_lr=True`, it is `batch_size` if absent.",
        checks.positive,
    )
    val_batch_size: Option[int] = option(
        "Rows in a validation step: over all workers where the batch is global, and otherwise in each. By "
        "default it follows the training batch.",
        checks.positive,
    )
    train_steps_per_epoch: Option[int] = option(
        "The steps of an epoch. By default the rows divided by the whole batch, at least 1.", checks.positive
    )
    validation: Option[float | str | DataFrame] = option(
        "The share of rows to validate on, a column that is true or above 0 for those rows, or a DataFrame "
        "of them. A DataFrame is never saved with the estimator.",
        checks.validation,
    )
    validation_steps_per_epoch: Option[int] = option(
        "Batches that each worker validates on. By default every validation row counts exactly once.",
        checks.positive,
    )
    random_seed: Option[int] = option(
        "Seeds the validation split, the order of rows and the framework.", checks.whole(0, 2**63 - 1)
    )
    learning_rate: Option[float] = option(
        "The learning rate, in place of the optimizer's own. It is never scaled. With no optimizer, Adam's.",
        checks.rate,
    )
    scale_lr: Option[bool] = option(
        "Whether the learning rate is multiplied by the number of workers. If absent, it is with `num_proc` "
        "or `backend`, except for L-BFGS. A summed loss's never is, nor one from `learning_rate`, "
        "`optimizer_fn` or `train_fn`, nor one with `global_batch_size`.",
        checks.flag,
    )
    backward_passes_per_step: Option[int] = option(
        "Batches whose gradients are averaged into one update.", checks.positive, default=1
    )
    mixed_precision: Option[str] = option(
        "The type to compute in where that is safe, `'bfloat16'` or `'float16'`. Weights keep their type.",
        checks.one_of("bfloat16", "float16"),
    )
    gradient_compression: Option[Any] = option(
        "`Compression.fp16` sends gradients between workers as 16-bit floats.", checks.compression
    )

    cache_key: Option[str] = option(
        "Your name for the frame's contents. A dataset staged under it is used with no other check.",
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
        "Whether each pass shuffles the training rows. Sorted rows are then read from a shuffled copy.",
        checks.flag,
        default=True,
    )
    shuffle_buffer_size: Option[int] = option(
        "The shuffle window in rows. By default it is set in bytes.",
        checks.whole(0),
        stem="ShufflingBufferSize",
    )
    loader_num_epochs: Option[int] = option(
        "Passes over the training rows after which all workers stop. Endless if absent.", checks.positive
    )
    inmemory_cache_all: Option[bool] = option(
        "Whether a worker reads its rows once and keeps them: in the disk cache if they fit, else in memory.",
        checks.flag,
        default=False,
        stem="InMemoryCacheAll",
    )
    disk_cache_share: Option[float] = option(
        "The part of a host's free local disk that decoded rows may take, for later passes and fits. With 0, "
        "none are written.",
        fraction,
        default=DISK_CACHE_SHARE,
    )
    reader_engine: Option[str] = option(
        "What reads the Parquet files: `'native'`, or `'petastorm'` for that library, which you install.",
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
        "Where reading and transformations run: `'thread'`, `'process'`, or `'dummy'` for no pool.",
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
        "A loader class to put between the reader and the trainer. The infinite async loader if absent.",
        checks.a_class,
    )
    data_module: Option[type[Any]] = option("A data module class that supplies the batches.", checks.a_class)
    continuous_cols: Option[Sequence[str]] = option(
        "Numbers or times that become one standardised feature, `continuous`, with nulls at the mean. A "
        "`data_module` is handed the list instead.",
        checks.names,
    )
    categorical_cols: Option[Sequence[str]] = option(
        "Columns that become one int64 feature, `categorical`, with 0 for a null, rare or unseen value. A "
        "`data_module` is handed the list instead.",
        checks.names,
    )
    max_categories: Option[int] = option(
        "The most values in the vocabulary of each of `categorical_cols`. It keeps the most frequent.",
        checks.whole(1, MOST_DISTINCT),
        default=MAX_CATEGORIES,
    )
    min_category_count: Option[int] = option(
        "A category that fewer training rows have is rare.", checks.positive, default=MIN_CATEGORY_COUNT
    )
    tensorflow_dataset_prefetch_buffer_size: Option[int] = option(
        "Batches that `tf.data` prefetches for Keras; 0 leaves the choice to us.", checks.whole(0), default=0
    )

    def _named_features(self) -> list[str]:
        return list(self.getFeatureCols() or ())

    def _network_labels(self) -> list[str]:
        return list(self.getLabelCols() or ())

    def _validation_frame(self) -> DataFrame | None:
        validation = self.getValidation()
        return validation if checks.is_frame(validation) else None

    def _steps(self) -> tuple[list[Step], list[Step]]:
        before, after = super()._steps()
        if classes := self._classes():
            after.append(EncodeLabel(classes))
        if self.getClassWeight() is not None and self.getSampleWeightCol() is None:
            after.append(add_unit_weights)
        return before, after

    def _weight_column(self) -> str | None:
        """Name the column of a finished batch that weights its rows."""
        return self.getSampleWeightCol() or (None if self.getClassWeight() is None else WEIGHT_COLUMN)

    def _has_default_loss(self) -> bool:
        """Whether the loss is the one that the task brings."""
        return False

    def _has_default_optimizer(self) -> bool:
        """Whether the optimizer is the one that the task brings."""
        return False

    def getScaleLr(self) -> bool:
        """Get ``scale_lr``: whether the learning rate is multiplied by the number of workers."""
        given: bool | None = self.getOrDefault("scale_lr")
        grows = self._has_chosen_workers() and self.getGlobalBatchSize() is None
        return grows and self._unscaled_by() is None if given is None else given

    def _unscaled_by(self) -> str | None:
        """Name the parameter through which the rate is given, if it is one whose rate is never scaled."""
        known = filter(self.hasParam, _UNSCALED)
        given = next((name for name in known if self.getOrDefault(name) is not None), None)
        return given or ("task" if self._has_default_optimizer() else None)

    def _monitored(self) -> str | None:
        """Name the metric whose best epoch the fit returns, if the user has asked for that."""
        is_asked = self.getPatience() is not None or self.getMode() is not None
        return self.getMonitor() or (DEFAULT_MONITOR if is_asked else None)

    def _early_stopping(self) -> EarlyStopping | None:
        """Build the rule. Raises ``ValueError`` if it is not clear which way the metric should go."""
        if (monitor := self._monitored()) is None:
            return None
        if self.getMonitor() is None and self.getMode() == "max":
            raise ValueError(
                f"mode='max' would choose the epoch with the highest {monitor}. Name your metric in monitor."
            )
        if (mode := self.getMode() or mode_of(monitor)) is None:
            raise ValueError(
                f"The name in monitor, {monitor!r}, does not tell what is best. Check it, and pass "
                "mode='min' or mode='max'."
            )
        functions = self.getTransformationFn(), self.getBatchTransformationFn()
        objective = [self.getOrDefault(name) for name in _SHAPE_METRICS]
        objective += [cuts] if (cuts := self.getTruncateTo()) else []
        objective += [getattr(each, "__name__", type(each).__name__) for each in functions]
        return EarlyStopping(monitor, mode, self.getPatience(), repr(objective))

    def _has_chosen_workers(self) -> bool:
        return self.getNumProc() is not None or self.getBackend() is not None

    def getMetrics(self) -> Any:
        """Get ``metrics``: what to measure besides the loss."""
        metrics = self.getOrDefault("metrics")
        return [] if metrics is None else metrics

    def _batch_sizes(self) -> tuple[int, int]:
        return self.getBatchSize(), self.getValBatchSize() or self.getBatchSize()

    def _global_batches(self, min_share: int) -> GlobalBatches:
        """Read the sizes of a fit with a global batch. ``min_share`` holds where it chooses its workers."""
        least = None if self._has_chosen_workers() else min_share
        if (rows := self.getGlobalBatchSize()) is None:
            return GlobalBatches(*self._batch_sizes(), min_share=least)
        most = self.getBatchSize() if self.isSet("batch_size") else None
        # A fixed number of validation steps must have the same rows on any number of workers.
        is_fixed = self.getValidationStepsPerEpoch() is not None
        val_rows = self.getValBatchSize() or (min(rows, most or rows) if is_fixed else rows)
        val_most = None if self.getValBatchSize() else most
        return GlobalBatches(rows, val_rows, most, val_most, least, "global_batch_size")

    def _check_global_batch(self, other_reader: str | None) -> None:
        if self.getGlobalBatchSize() is None:
            return
        if self.getOrDefault("scale_lr"):
            raise ValueError(
                "scale_lr=True cannot be applied with global_batch_size, which makes the fit the same on any "
                "number of workers. Leave scale_lr out, and give the rate that you want."
            )
        if other_reader is not None:
            raise ValueError(
                f"global_batch_size needs the built-in reader: {other_reader} gives each worker an order of "
                "its own. Leave one of the two out."
            )

    def _surrounding_values(self) -> dict[str, Any]:
        return self._given(*filter(self.hasParam, (*_SURROUNDINGS, "backend_env")))

    def _validation_values(self) -> dict[str, Any]:
        """The parameters that decide what validation computes. The model saves them, as ``_validation``."""
        ours = ("data_loaders.", "horovod_spark_ext.")
        own = [name for name, cls in self._given(*_LOADING).items() if not cls.__module__.startswith(ours)]
        values = self._given("label_shapes", "sample_weight_col", "class_weight")
        return values | {"batch_size": self._batch_sizes()[1], "loaded_by": own}


class ModelParams(ColumnParams):
    """The parameters of every model."""

    model: Option[Any] = option("The trained network.")
    feature_columns: Option[Sequence[str]] = option(
        "The input columns, in the order of the network's inputs.", checks.names
    )
    label_columns: Option[Sequence[str]] = option("One name for each of the network's outputs.", checks.names)
    outputCols: Option[Sequence[str]] = option(
        "The columns that `transform` adds; `<label>__output` if absent. With no labels that is `output`, or "
        "`output_0`, `output_1` and so on.",
        checks.names,
    )
    raw_outputs: Option[bool] = option(
        "Whether a single output is the network's own value, as a double. False rounds it to its label's "
        "type.",
        checks.flag,
        default=True,
    )
    batch_size: Option[int] = option(
        "The most rows that `transform` gives the network at once.", checks.positive, default=1024
    )
    use_gpu: Option[bool] = option(
        "Whether `transform` runs the network on its task's GPU, if it has one.", checks.flag, default=False
    )
    history: Option[Any] = option("The fit's history, in the framework's own shape.")
    epoch_metrics: Option[Sequence[Mapping[str, float]]] = option(
        "One flat dict for each epoch of the fit, with `epoch` and every metric."
    )
    _best: Option[Mapping[str, Any]] = option("The epoch that `monitor` chose, with its rule and its value.")
    timings: Option[Mapping[str, float]] = option(
        "The fit's seconds: `staging`, `start`, `data`, `compute`, `checkpoints` and `lost`."
    )
    run_id: Option[str] = option("The run that trained the network.", checks.text)
    _metadata: Option[Mapping[str, Mapping[str, Any]]] = option(
        "The Spark types of the columns that the network was trained on."
    )
    _row_shapes: Option[Mapping[str, Sequence[int]]] = option("The shape of a row of each of those columns.")
    _prepared_shapes: Option[Mapping[str, Sequence[int]]] = option(
        "The shape of a row of each feature after the fit's transformations."
    )
    _units: Option[Mapping[str, str]] = option(
        "What the values of each of those columns count, such as days."
    )
    _column_types: Option[Mapping[str, Any]] = option(
        "Their Arrow types and the session's time zone, by which `predict` reads a pandas frame."
    )
    _without_nan: Option[Sequence[str]] = option("The features in which the fit saw no NaN.")
    _loader_changes: Option[bool] = option(
        "Whether the fit's own loader changes validation features, once that is known."
    )
    _by_position: Option[bool] = option(
        "Whether columns go to the network as they did before format version 3, which ignored most names.",
        default=False,
    )
    _from_horovod: Option[bool] = option(
        "Whether `horovod.spark` saved the model, which then calls its network and rounds as that did.",
        default=False,
    )
    _output_sizes: Option[Sequence[int]] = option(
        "How many values each output has in a row, where the fit found that out."
    )

    _optional_sources: Option[Mapping[str, Any]] = option(
        "The `source_cols` that no feature comes from, each with a row to stand in for it if one is needed."
    )
    _output_layouts: Option[Sequence[Any]] = option("What each output holds, found with `_output_sizes`.")

    _validation: Option[Mapping[str, Any]] = option(
        "The estimator's parameters that `evaluate` needs and the model has not."
    )

    def _named_features(self) -> list[str]:
        return list(self.getFeatureColumns() or ())

    def _network_labels(self) -> list[str]:
        return list(self.getLabelColumns() or ())

    def _sources(self) -> list[str]:
        # Without the transformations, a frame has the features themselves.
        return [] if self.getApplyTransformations() is False else super()._sources()

    def _optional(self) -> Mapping[str, Any]:
        return self.getOrDefault("_optional_sources") or {}

    def setParams(self, **values: Any) -> Self:
        # The sizes of the outputs were measured on the network that is being replaced.
        return super().setParams(**({"_output_sizes": None} if "model" in values else {}) | values)

    def setModel(self, value: Any) -> Self:
        """Set ``model``, the trained network, to ``value``, and return this object."""
        return self._set(model=value, _output_sizes=None)

    def _steps(self) -> tuple[list[Step], list[Step]]:
        before, after = super()._steps()
        if classes := self._classes():
            after.append(EncodeLabel(classes, allows_unknown=True))
        return before, after

    def getClasses(self) -> list[Any] | None:
        """Get the label's values, in the order of ``probability`` and of the network's outputs.

        Returns:
            The classes, or None unless the task is ``"classification"``.
        """
        return None if (classes := self._classes()) is None else classes.labels

    def setLabelColoumns(self, value: Sequence[str]) -> Self:
        """The same as ``setLabelColumns``, in ``horovod.spark``'s spelling."""
        return self._set(label_columns=value)

    def getPreprocessing(self) -> Preprocessing | None:
        """Get what the fit learnt for ``categorical_cols`` and ``continuous_cols``.

        Returns:
            An object with ``vocabularies``, ``means`` and ``stds`` by column, or None if it encoded none.
        """
        return None if (learnt := self._learnt_about(ENCODED)) is None else Preprocessing.from_dict(learnt)

    def getBestEpoch(self) -> int | None:
        """Get the epoch whose weights the model has, if the estimator's ``monitor`` chose one.

        Returns:
            Its ``epoch`` as in ``getEpochMetrics()``, counted from 0 over the run's fits. None if the fit had
            neither ``monitor`` nor ``patience``.
        """
        return None if (best := self._best_epoch()) is None else best.epoch

    def _best_epoch(self) -> BestEpoch | None:
        return None if (best := self.getOrDefault("_best")) is None else BestEpoch(**best)

    def getOutputCols(self) -> list[str]:
        """Get ``outputCols``: the columns that ``transform`` adds."""
        given: list[str] | None = self.getOrDefault("outputCols")
        if not given and self.getLabelColumns() == []:
            count = len(self.getOrDefault("_output_sizes") or [1])
            return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
        return given or [f"{label}__output" for label in self.getLabelColumns() or ()]

    def _estimator_values(self, surroundings: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
        """An estimator's keywords for evaluating this model, with the user's ``params`` on top."""
        if unknown := [name for name in params if name not in _FOR_EVALUATE]:
            raise TypeError(f"evaluate has no parameter {unknown[0]!r}. It takes {', '.join(_FOR_EVALUATE)}.")
        own = {"model": "model", "feature_cols": "feature_columns", "label_cols": "label_columns"}
        needed = {"model": self.isSet("model"), "feature_columns": self._network_features()}
        needed["label_columns"] = self.isSet("label_columns")
        if missing := [name for name, value in needed.items() if not value]:
            raise ValueError(f"{title_of(type(self))} needs {' and '.join(missing)} to evaluate a frame.")
        own |= {name: name for name in options_of(ColumnParams) if self.isSet(name)}
        values: dict[str, Any] = {name: self._given(source).get(source) for name, source in own.items()}
        values |= {**(self.getOrDefault("_validation") or {}), **surroundings, "shuffle": False}
        if params.keys() & _WORKERS:
            values |= dict.fromkeys((*_WORKERS, "min_num_proc"))
        values |= params
        if values.get("data_module") is None:  # What is encoded then follows from `_learnt` alone.
            for name in ("categorical_cols", "continuous_cols"):
                if params.get(name):
                    raise TypeError(
                        f"evaluate takes {name} only for a data_module: the fit's encoding stays."
                    )
                values.pop(name, None)
        if lacking := [name for name in values.pop("loaded_by", ()) if name not in values]:
            raise ValueError(
                f"The model was trained with a {lacking[0]} of your own, which is not saved with it. Pass it "
                f"to evaluate, or pass {lacking[0]}=None to read the rows as they are."
            )
        return values
