"""From an estimator's parameters to what staging, the launch and the workers are asked to do."""

from __future__ import annotations

import logging
import math
import random
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from typing import Any, ClassVar

from pyspark.sql import SparkSession

from data_loaders import Dataset
from data_loaders.decode.rows import row_count
from data_loaders.petastorm.engine import check_readable, deal, exact_steps
from data_loaders.plan.read_plan import validation_steps
from data_loaders.reading.readers import shuffles_whole
from horovod_spark_ext import extras, internals
from horovod_spark_ext.collectives import as_compression, horovod_engine
from horovod_spark_ext.launch import SparkBackend
from horovod_spark_ext.launch.spark.preflight import check_executors
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.worker_context import gpu_environment
from horovod_spark_ext.scoring.scorer import Array
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.spark_ml.batching import Batching, WholeBatches, WorkerBatches
from horovod_spark_ext.spark_ml.params import EstimatorParams
from horovod_spark_ext.spark_ml.retries import Attempts, Recovery
from horovod_spark_ext.staging import mixing
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.store_checks import check_credentials
from horovod_spark_ext.stores.store import Store
from horovod_spark_ext.training.data_module import ReaderDataModule
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.reader_options import ReaderOptions, ReaderParams
from horovod_spark_ext.training.shapes import check_count

logger = logging.getLogger(__name__)

Sample = Mapping[str, Array]

# An odd count, so that the batch axis is not mistaken for a layer's width.
_SAMPLE_ROWS = 7
_SAMPLE_BYTES = 64 << 20
# The ratio of Petastorm's largest shard to its smallest, above which the sampling is worth a warning.
_UNEVEN = 1.25


class Planning(EstimatorParams):
    """What a fit and an evaluation share. A framework's estimator overrides the methods that come first."""

    _framework: ClassVar[str]
    _round_steps: ClassVar[Callable[[float], int]] = math.floor

    @abstractmethod
    def _float_dtype(self) -> str:
        """The type in which the network takes floating columns."""

    def _tensor_library(self) -> str:
        """Whose tensors the collectives carry: "torch" or "tensorflow"."""
        return "torch"

    def _sums_loss(self) -> bool:
        """Whether every loss is a sum over rows. Its gradient grows with the batch, so its rate must not."""
        return False

    def _learning_rate(self) -> float | None:
        """The rate that the user gave, or None if only a worker can know it."""
        return None

    def _worker_modules(self) -> list[str]:
        """What every worker imports, for a warm start. None of them may be the user's."""
        return []

    def _worker_env(self) -> dict[str, str]:
        return {}

    def _check_shared_params(self) -> None:
        """Raise for the mistakes that are the same in every framework, and in an evaluation too."""
        for name in ("model", "feature_cols", "label_cols"):
            value = self.getOrDefault(name)
            if value is None or (isinstance(value, list) and not value):
                raise ValueError(f"{type(self).__name__} needs {name}, and it is not set.")
        if self.getBackend() is not None and self.getNumProc() is not None:
            raise ValueError("Set num_proc or backend, not both: a backend has its own number of workers.")
        check_count("input_shapes", self.getInputShapes(), "feature_cols", self.getFeatureCols())
        check_count("label_shapes", self.getLabelShapes(), "label_cols", self.getLabelCols())
        is_transformed = self.getTransformationFn() or self.getBatchTransformationFn()
        if is_transformed and self.getApplyTransformations() is None and internals.is_under_tuner():
            raise ValueError(
                "A tuner scores each model, and these are trained with a transformation. Pass "
                "apply_transformations=True to run it there too, or False if it is only for training."
            )

    def _backend_and_store(self, spark: SparkSession | None, *, must_last: bool) -> tuple[Any, Store]:
        backend = self.getBackend() or SparkBackend(self.getNumProc(), verbose=self.getVerbose())
        if (store := self.getStore()) is None and must_last:
            store = defaults.lasting_store(spark, backend, self.getRunId())
        store = store or defaults.temporary_store(spark, backend)
        check_credentials(spark, store)
        return backend, store

    def _checked_cluster(
        self, spark: SparkSession | None, backend: Any, store: Store, batching: Batching
    ) -> tuple[Attempts, dict[str, str]]:
        """Check that the executors are ready, and return the launcher and the workers' environment."""
        recovery = Recovery(**{each.name: self.getOrDefault(each.name) for each in fields(Recovery)})
        attempts = Attempts(backend, spark, recovery, batching, self._worker_modules())
        env = self._worker_env() | gpu_environment(use_gpu=self.getUseGpu())
        check_executors(attempts.backend, spark, store, env, recovery.start_timeout)
        return attempts, env

    def _batch_sizes(self) -> tuple[int, int]:
        return self.getBatchSize(), self.getValBatchSize() or self.getBatchSize()

    def _batching(self, run: Run) -> Batching:
        """Unless the user has chosen the workers, their number must not change what is learnt."""
        batch_size, val_batch_size = self._batch_sizes()
        if self._has_chosen_workers() or self.getScaleLr():
            is_summed = self._sums_loss() and run.version_2_workers is None
            return WorkerBatches(batch_size, val_batch_size, self.getScaleLr() and not is_summed)
        splits_validation = self.getValidationStepsPerEpoch() is not None
        if (workers := run.version_2_workers) is None:
            return WholeBatches(batch_size, val_batch_size, splits_validation)
        # A run of format version 1 or 2 took a batch for each slot and scaled its rate by their number. It
        # keeps that whole batch and that rate, however many workers resume it.
        lr_factor = 1 if self.isSet("scale_lr") else workers
        return WholeBatches(
            batch_size * workers, val_batch_size * workers, splits_validation, lr_factor, min_share=batch_size
        )

    def _collective(self) -> str:
        return horovod_engine.on_driver(self.getCollective(), self._tensor_library())

    def _has_own_reader(self) -> bool:
        return _reads_itself(self.getDataModule())

    def _reads_with_petastorm(self) -> bool:
        return self.getReaderEngine() == "petastorm" and not self._has_own_reader()

    def _check_petastorm(self, *, stages: bool) -> None:
        extras.require_petastorm()
        if stages and self.getCompressSparseCols():
            raise ValueError("Petastorm cannot read sparse vectors. Leave compress_sparse_cols out.")
        if not stages and (self.getPadTo() or not isinstance(self.getOnNull(), str)):
            raise ValueError(
                "Petastorm loses nulls and refuses arrays of different lengths, so fit_on_parquet cannot "
                "fill (on_null) or pad (pad_to) with it. Use fit(df), or the native reader."
            )

    def _request(self, workers: int) -> DataRequest:
        return DataRequest(
            feature_cols=tuple(self.getFeatureCols()),
            label_cols=tuple(self.getLabelCols()),
            sample_weight_col=self.getSampleWeightCol(),
            validation=self.getValidation(),
            seed=self.getRandomSeed() or 0,
            options=self._column_options(self._float_dtype()),
            compress_sparse=self.getCompressSparseCols(),
            dense_vectors=(self._reads_with_petastorm() or self._has_own_reader())
            and not self.getCompressSparseCols(),
            cache_key=None if internals.is_under_tuner() else self.getCacheKey(),
            num_processes=workers,
            partitions_per_process=self.getPartitionsPerProcess(),
            verbose=self.getVerbose(),
            for_petastorm=self._reads_with_petastorm(),
            reads_folders=self._has_own_reader(),
            allow_ragged=self._transformation() is not None or self.getDataModule() is not None,
        )

    def _job(self, run: Run, workers: int, data: PreparedData, batching: Batching) -> Job:
        module = self.getDataModule()
        if self._has_own_reader() and data.val and data.val_url is None:
            raise ValueError(
                f"The data_module {module.__name__} reads whole folders, so validation="
                f"{self.getValidation()!r} cannot split one for it. Pass val_path, or use fit(df)."
            )
        if self._has_own_reader() and data.is_partial:
            raise ValueError(
                "This data_module reads whole folders, and one of them also holds rows of the other set: a "
                "folder inside it, or rows that the validation column flags. Write the training and the "
                "validation rows to separate folders, or use fit(df)."
            )
        return Job(
            run=run,
            reader_options=self._reader_options(run, data, workers, batching),
            epochs=self.getEpochs(),
            feature_cols=tuple(self.getFeatureCols()),
            label_cols=tuple(self.getLabelCols()),
            sample_weight_col=self.getSampleWeightCol(),
            lr_scale=batching.lr_scale(workers),
            backward_passes_per_step=self.getBackwardPassesPerStep(),
            compression=as_compression(self.getGradientCompression()),
            collective=self._collective(),
            use_gpu=self.getUseGpu(),
            mp_start_method=self.getMpStartMethod(),
            verbose=self.getVerbose(),
            data_module=module,
            train_url=data.train_url,
            val_url=data.val_url,
            continuous_cols=self.getContinuousCols(),
            categorical_cols=self.getCategoricalCols(),
            checkpoint_every_n_steps=self.getCheckpointEveryNSteps(),
            mixed_precision=self.getMixedPrecision(),
            averages_sums=run.version_2_workers is not None,
            batches_per_step=batching.shares(workers)[0] * workers // self.getBatchSize(),
            by_position=run.version_2_workers is not None,
        )

    def _reader_options(
        self, run: Run, data: PreparedData, workers: int, batching: Batching
    ) -> ReaderOptions:
        batch_size, val_batch_size = batching.shares(workers)
        train_steps = max(1, type(self)._round_steps(data.train.num_rows / (batch_size * workers)))
        val_steps = 0 if data.val is None else validation_steps(data.val.num_rows, val_batch_size, workers)
        params = {each.name: self.getOrDefault(each.name) for each in fields(ReaderParams)}
        params["shuffle_buffer_size"] = params["shuffle_buffer_size"] or None
        reader_options = ReaderOptions(
            **params,
            train=data.train,
            val=data.val,
            batch_size=batch_size,
            val_batch_size=val_batch_size,
            train_steps=self.getTrainStepsPerEpoch() or train_steps,
            val_steps=self.getValidationStepsPerEpoch() or val_steps,
            exact_validation=self.getValidationStepsPerEpoch() is None,
            size=workers,
            seed=run.seed,
            passes=self.getLoaderNumEpochs(),
            transformation=self._transformation(),
            verbose=self.getVerbose() > 1,
        )
        return _with_petastorm(reader_options) if self._reads_with_petastorm() else reader_options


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
    row_bytes = sum(column.row_bytes for column in train.columns.values())
    rows = train.head(max(1, min(_SAMPLE_ROWS, _SAMPLE_BYTES // max(row_bytes, 1))))
    if transformation is None:
        return rows
    try:
        rows = transformation(rows)
    except Exception:
        # It may need what only executors have. If not, a worker will raise the same error.
        logger.debug("The transformation does not run on the driver.", exc_info=True)
        return None
    return rows if row_count(rows) else None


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
    options, run = job.reader_options, job.run
    has_own_reader = _reads_itself(job.data_module)
    # A module with its own reader may want any file in the user's folder, so that is not replaced. A run that
    # an earlier release began has counted its place in the stored order.
    if not options.shuffle or (has_own_reader and data.staged is None) or run.keeps_stored_order:
        yield data
        return
    if spark is None and isinstance(backend, SparkBackend):
        spark = SparkSession.active()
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
                job.label_cols,
                run.store,
                spark,
                all_columns=gives_folders,
                fewest_row_groups=fewest,
                verbose=job.verbose,
            )
            return held.enter_context(copying)

        is_lenient = bool(options.transformation)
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


def _with_petastorm(options: ReaderOptions) -> ReaderOptions:
    """``options`` on Petastorm's shards. Refuses data that it cannot read, and warns of unfair shards."""
    for dataset in (options.train, options.val):
        if dataset is not None:
            check_readable(dataset)
    rows = [shard.rows for shard in deal(options.train, options.size)]
    if max(rows) > _UNEVEN * min(rows):
        warnings.warn(
            f"Petastorm deals whole row groups, which gives the workers between {min(rows):,} and "
            f"{max(rows):,} training rows each. All take the same number of steps, so rows in small shards "
            "are trained on more often. Repartition the data evenly, or use the native reader.",
            stacklevel=2,
        )
    if options.val is not None and options.exact_validation:
        options = replace(options, val_steps=exact_steps(options.val, options.val_batch_size, options.size))
    return replace(options, engine="petastorm")


def _reads_itself(module: type[Any] | None) -> bool:
    """Whether this is a data module that opens the folders itself, and does not use our readers."""
    return module is not None and not issubclass(module, ReaderDataModule)
