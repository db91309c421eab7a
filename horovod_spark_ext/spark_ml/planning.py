"""From an estimator's parameters to what staging and the workers are asked to do."""

# MERGED How a step's rows and the learning rate follow from the number of workers.
# MERGED The driver's checks for ``reader_engine="petastorm"``.

from __future__ import annotations

import importlib
import logging
import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from data_loaders.decode.rows import row_count
from data_loaders.petastorm.engine import check_readable, deal, exact_steps
from data_loaders.plan.read_plan import validation_steps
from horovod_spark_ext import internals
from horovod_spark_ext.collectives import horovod_engine
from horovod_spark_ext.collectives.base import as_compression
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.scoring.scorer import Array
from horovod_spark_ext.spark_ml.params import EstimatorParams
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.training.data_module import ReaderDataModule
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.reader_options import ReaderOptions, ReaderParams

# With fewer rows a worker spends its step on the exchange of gradients, and BatchNorm's statistics get noisy.
MIN_SHARE = 16


@dataclass(frozen=True)
class WorkerBatches:
    """Each worker takes ``batch_size`` rows, so the whole batch grows with their number, as in Horovod."""

    batch_size: int
    val_batch_size: int
    scales_lr: bool

    def workers_for(self, slots: int, least: int) -> int:
        return slots

    def shares(self, workers: int) -> tuple[int, int]:
        """The rows in one worker's training batch and in its validation batch."""
        return self.batch_size, self.val_batch_size

    def lr_scale(self, workers: int) -> int:
        return workers if self.scales_lr else 1

    def advice(self, slots: int) -> str:
        """How to put ``slots`` workers to use."""
        return f"num_proc={slots} would use them all"


@dataclass(frozen=True)
class WholeBatches:
    """The workers split ``batch_size`` rows evenly, so their number changes neither the batch nor the rate.

    Attributes:
        splits_validation: Whether the validation batch must split evenly too. That matters only where a fixed
            number of batches, and not every row, is validated on.
        lr_factor: What the rate is multiplied by, for any number of workers.
        min_share: The fewest rows that are worth a worker.
    """

    batch_size: int
    val_batch_size: int
    splits_validation: bool = False
    lr_factor: int = 1
    min_share: int = MIN_SHARE

    def workers_for(self, slots: int, least: int) -> int:
        """The most workers, from ``least`` to ``slots``, that can each take an equal and useful share."""
        whole = math.gcd(self.batch_size, self.val_batch_size) if self.splits_validation else self.batch_size
        counts = [count for count in range(least, slots + 1) if whole % count == 0]
        if not counts:
            raise ValueError(
                f"A batch of {whole} rows cannot be split evenly among min_num_proc={least} or more workers "
                f"on {slots} task slots. Lower min_num_proc, or make batch_size a multiple of it."
            )
        useful = [count for count in counts if self.batch_size // count >= self.min_share]
        return max(useful, default=counts[0])

    def shares(self, workers: int) -> tuple[int, int]:
        """The rows in one worker's training batch and in its validation batch."""
        return self.batch_size // workers, math.ceil(self.val_batch_size / workers)

    def lr_scale(self, workers: int) -> int:
        return self.lr_factor

    def advice(self, slots: int) -> str:
        """How to put ``slots`` workers to use."""
        enough = slots * max(MIN_SHARE, math.ceil(self.batch_size / slots))
        return (
            f"batch_size={enough} would use them all, and so would num_proc={slots}, which multiplies the "
            "batch and the rate"
        )


Batching = WorkerBatches | WholeBatches


def describe(batching: Batching, workers: int, slots: int | None, rate: float | None) -> str:
    """The line that starts a fit. ``rate`` is the user's and ``slots`` the cluster's, where known."""
    share, scale = batching.shares(workers)[0], batching.lr_scale(workers)
    who = "1 worker" if workers == 1 else f"{workers} workers"
    batch = f"a batch of {share * workers:,} rows" + (f" ({share:,} each)" if workers > 1 else "")
    if rate is None:
        speed = "the optimizer's own learning rate" + (f" times {scale}" if scale > 1 else "")
    else:
        speed = f"a learning rate of {rate * scale:.4g}" + (f" ({rate:.4g} x {scale})" if scale > 1 else "")
    line = f"Training on {who} with {batch} and {speed}."
    if slots is not None and slots > workers:
        verb = "is" if slots - workers == 1 else "are"
        line += f" {slots - workers} of {slots} task slots {verb} idle: {batching.advice(slots)}."
    return line


# Petastorm's own requirements hold setuptools at a version that torch refuses.
INSTALL_COMMAND = (
    'pip install "pyarrow<15" "numpy<2" dill diskcache future packaging pandas pyzmq six'
    " && pip install --no-deps petastorm==0.13.1"
)
# The ratio of the largest shard to the smallest, above which the sampling is worth a warning.
_UNEVEN = 1.25


def require_petastorm() -> None:
    """Raise with the cause and the remedy, unless the library imports."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            importlib.import_module("petastorm")
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "petastorm"
        cause = "it is not installed" if is_absent else f"importing it fails with {error!r}"
        raise ImportError(
            f"reader_engine='petastorm' needs Petastorm, and {cause}. It runs on pyarrow 14, NumPy 1 and so "
            f"pyspark 3.5; this is pyarrow {pa.__version__} with NumPy {np.__version__}. Leave reader_engine "
            f"out to use the native reader, or run this on the driver and every executor: {INSTALL_COMMAND}"
        ) from error


def with_petastorm(reader_options: ReaderOptions) -> ReaderOptions:
    """``reading`` on Petastorm's shards. Refuses data that it cannot read, and warns of unfair shards."""
    for dataset in (reader_options.train, reader_options.val):
        if dataset is not None:
            check_readable(dataset)
    rows = [shard.rows for shard in deal(reader_options.train, reader_options.size)]
    if max(rows) > _UNEVEN * min(rows):
        warnings.warn(
            f"Petastorm deals whole row groups, which gives the workers between {min(rows):,} and "
            f"{max(rows):,} training rows each. All take the same number of steps, so rows in small shards "
            "are trained on more often. Repartition the data evenly, or use the native reader.",
            stacklevel=2,
        )
    if reader_options.val is not None and reader_options.exact_validation:
        reader_options = replace(
            reader_options,
            val_steps=exact_steps(reader_options.val, reader_options.val_batch_size, reader_options.size),
        )
    return replace(reader_options, engine="petastorm")


logger = logging.getLogger(__name__)

Sample = Mapping[str, Array]

# An odd count, so that the batch axis is not mistaken for a layer's width.
_SAMPLE_ROWS = 7
_SAMPLE_BYTES = 64 << 20


class Planning(EstimatorParams):
    _round_steps: ClassVar[Callable[[float], int]] = math.floor

    _by_position = False  # It is set for the evaluation of a model that takes its inputs so.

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
        # Such a run took a batch for each slot and scaled its rate, and keeps both on any machine.
        lr_factor = 1 if self.isSet("scale_lr") else workers
        return WholeBatches(
            batch_size * workers, val_batch_size * workers, splits_validation, lr_factor, min_share=batch_size
        )

    def _collective(self) -> str:
        return horovod_engine.on_driver(self.getCollective(), self._tensor_library())

    def _has_own_reader(self) -> bool:
        module = self.getDataModule()
        return module is not None and not issubclass(module, ReaderDataModule)

    def _reads_with_petastorm(self) -> bool:
        return self.getReaderEngine() == "petastorm" and not self._has_own_reader()

    def _check_petastorm(self, *, stages: bool) -> None:
        require_petastorm()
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
        if module and not issubclass(module, ReaderDataModule) and data.val and data.val_url is None:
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
            by_position=self._by_position or run.version_2_workers is not None,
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
        return with_petastorm(reader_options) if self._reads_with_petastorm() else reader_options


def sample_of(job: Job) -> Sample | None:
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
