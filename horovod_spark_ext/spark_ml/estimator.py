"""The part of ``fit`` and of ``evaluate`` that is the same in every framework."""

from __future__ import annotations

import copy
import math
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any, ClassVar, TypeVar

from pyspark.ml import Estimator
from pyspark.sql import DataFrame, SparkSession
from typing_extensions import Self

from data_loaders.decode.arrow import is_nested
from data_loaders.parquet.filters import Filters
from data_loaders.parquet.tables import Table
from data_loaders.plan import validation_steps
from data_loaders.preprocessing.statistics import Wanted
from data_loaders.reading.length_groups import check_length_columns
from data_loaders.user_warnings import warn
from horovod_spark_ext import extras, internals
from horovod_spark_ext.collectives import as_compression, horovod_engine
from horovod_spark_ext.launch.backend import SparkBackend
from horovod_spark_ext.launch.failure import WorkerError
from horovod_spark_ext.launch.spark.preflight import check_executors
from horovod_spark_ext.runs.learnt import write_learnt
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.spark_ml import defaults, planning, resume, sources
from horovod_spark_ext.spark_ml.batch_choice import BatchChoice
from horovod_spark_ext.spark_ml.batching import (
    Batching,
    GlobalBatches,
    WorkerBatches,
    describe,
)
from horovod_spark_ext.spark_ml.declaration import options_of, title_of
from horovod_spark_ext.spark_ml.labels import Label
from horovod_spark_ext.spark_ml.model import HorovodModel
from horovod_spark_ext.spark_ml.params import ColumnParams, EstimatorParams, sequences
from horovod_spark_ext.spark_ml.params.task import REGRESSION
from horovod_spark_ext.spark_ml.planning import Sample, random_state_kept
from horovod_spark_ext.spark_ml.reporting import explain_divergence, reporting, split_timings, summary
from horovod_spark_ext.spark_ml.retries import Attempts
from horovod_spark_ext.spark_ml.saving.persistence import CONFIDENTIAL, Saveable
from horovod_spark_ext.staging.plan import check_frame
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.stage import open_parquet, stage_frame
from horovod_spark_ext.staging.statistics import learn
from horovod_spark_ext.staging.store_checks import check_credentials
from horovod_spark_ext.staging.validation_frame import OpenData, with_validation_frame
from horovod_spark_ext.stores import leases
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store, without_runs
from horovod_spark_ext.tracking import MlflowTracker, TensorBoardTracker, Tracker, active_mlflow_run
from horovod_spark_ext.training.classes import SUBJECT, WEIGHT_COLUMN, UnknownClassError
from horovod_spark_ext.training.columns import wants_columns
from horovod_spark_ext.training.early_stopping import check_monitor
from horovod_spark_ext.training.feed import ReaderOptions
from horovod_spark_ext.training.fit_state import DivergedError
from horovod_spark_ext.training.job import Job, Outcome, Trainer
from horovod_spark_ext.training.shapes import check_count

M = TypeVar("M", bound=HorovodModel)
T = TypeVar("T")

_ADAM_RATE = 0.001  # A task brings Adam, which has this default in torch and in Keras.
_FOR_VALIDATION = (
    "val_batch_size",
    "validation_steps_per_epoch",
    "val_reader_num_workers",
    "val_async_data_loader_queue_size",
)
_FOR_CHECKPOINTS = ("checkpoint_every_n_steps", "checkpoint_every_seconds", "keep_checkpoints")
_FOR_STAGING = ("cache_key", "compress_sparse_cols", "partitions_per_process")
_FOR_OUR_READERS = (
    "group_by_length",
    "data_loader_class",
    "batch_transformation_fn",
    "shuffle_buffer_size",
    "disk_cache_share",
    "reader_engine",
)


class HorovodEstimator(EstimatorParams, Saveable, Estimator[M]):
    """Stages a frame, trains a copy of the network on it across workers, and returns a Spark ML model.

    Every parameter is a keyword of the constructor, and ``explainParams()`` describes them. A framework's
    estimator overrides the methods that come first.
    """

    _framework: ClassVar[str]
    _run_stem: ClassVar[str]  # The start of a generated run id.
    _checkpoint_suffix: ClassVar[str] = ""
    _rounds_steps_up: ClassVar[bool] = False  # Whether rows that do not fill a batch add a step to an epoch.

    _is_one_of_many = False  # True under `fitMultiple`, whose fits must not resume one another.
    _tuners_mlflow_run: Any = None  # The run that was active where a tuner copied this for its trials.

    @abstractmethod
    def get_model_class(self) -> type[M]:
        """Return the class of the model that ``fit`` makes. A subclass may name its own."""

    @abstractmethod
    def _check_params(self) -> None:
        """Raise for the framework's own mistakes that are known before there is any data."""

    @abstractmethod
    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        """What each worker runs, once the network is known to fit ``sample``. Rank 0 returns the outcome.

        ``sample`` is a few transformed rows, or None if only a worker can know what its batches hold.
        """

    @abstractmethod
    def _evaluator(self, job: Job, sample: Sample | None) -> Trainer:
        """What each worker runs to validate once. The outcome's history is the metrics."""

    @abstractmethod
    def _saved_state(self, checkpoint: bytes) -> Mapping[str, Any]:
        """The ``FitState.state_dict()`` that a checkpoint carries."""

    @abstractmethod
    def _model_params(self, job: Job, outcome: Outcome) -> dict[str, Any]:
        """Collect the fit's results: ``model``, and the framework's other keywords for the fitted model."""

    def _run_signature(self) -> dict[str, str]:
        """What a continued run must share with its earlier fits, as text that is the same in any process."""
        return {
            "feature_cols": repr(self._network_features()) + self._encoding_signature(),
            "label_cols": repr(self._network_labels()) + (f" for {self._task()}" if self._task() else ""),
        }

    def _builds_network(self) -> bool:
        """Whether the workers build the network, so that the driver has none."""
        return False

    def _keeps_checkpoints(self) -> bool:
        """Whether the user's callbacks keep files in the run that the fitted model does not hold."""
        return False

    def _tensor_library(self) -> str:
        """Whose tensors the collectives carry: "torch" or "tensorflow"."""
        return "torch"

    def _sums_loss(self) -> bool:
        """Whether every loss is a sum over rows. Its gradient grows with the batch, so its rate must not."""
        return False

    def _finds_own_step(self) -> bool:
        """Whether the rate multiplies a step that the optimizer has sized, so that more would overshoot."""
        return False

    def _learning_rate(self) -> float | None:
        """The rate of the user's optimizer, or None if only a worker can know it."""
        return None

    def _metric_names(self) -> list[str] | None:
        """The names of an epoch's metrics if there is validation, or None if the user's code decides them."""
        return None

    def _asks_for_mask(self, column: str) -> bool:
        """Whether the network or a loss names this column's mask, as far as the driver can tell."""
        return False

    def _may_change_label(self) -> bool:
        """Whether a transformation may change labels or drop rows, so that counting them must run it."""
        return self._user_transformation().has_user_steps

    def _shards(self) -> bool:
        """Whether the workers share the network, so that each further one leaves the others more memory."""
        return False

    def _worker_modules(self) -> list[str]:
        """What every worker imports, for a warm start. None of them may be the user's."""
        return []

    def _scoring_modules(self) -> list[str]:
        """What Spark's Python workers may import ahead of ``transform``. It must fix no setting in them."""
        return []

    def _worker_env(self) -> dict[str, str]:
        return {}

    def _logs_to_tensorboard(self) -> bool:
        return True

    def _without_effect(self) -> dict[str, str]:
        """For each parameter that would do nothing in this fit, the reason."""
        module = self.getDataModule()
        reasons: dict[str, str] = {}
        if "categorical" not in (encoded := self._encoded()) or self._is_given("preprocessing"):
            reasons |= dict.fromkeys(("max_categories", "min_category_count"), "no vocabulary is learnt")
        if module is None:
            unused = (
                f"{feature}_cols" for feature in ("categorical", "continuous") if feature not in encoded
            )
            reasons |= dict.fromkeys(unused, "a column that is also in feature_cols stays as it is")
        elif self._has_own_reader():
            reasons |= dict.fromkeys(_FOR_OUR_READERS, f"{module.__name__} reads the data its own way")
        if self._reads_with_petastorm():
            reasons["disk_cache_share"] = "Petastorm decodes the rows in every pass"
        if internals.is_under_tuner():
            reasons["cache_key"] = "one key cannot stand for all of a tuner's folds"
        if self._tensor_library() != "tensorflow":
            reasons["tensorflow_dataset_prefetch_buffer_size"] = "only Keras on TensorFlow uses tf.data"
        return reasons

    def copy(self, extra: Mapping[Any, Any] | None = None) -> Self:
        estimator = super().copy(extra)
        # A tuner copies its estimator or Pipeline on the user's thread, and fits it on others, where no
        # MLflow run is active.
        if (active := active_mlflow_run()) is not None and internals.is_under_tuner():
            estimator._tuners_mlflow_run = active  # noqa: SLF001
        return estimator

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[Any]) -> Iterator[tuple[int, M]]:
        """Fit once for each map of parameters, each time in a run of its own.

        Args:
            dataset: The frame to train on.
            paramMaps: The parameters to override in each fit, by Param or by name.

        Returns:
            A thread-safe iterator of ``(index in paramMaps, model)``. Each ``next`` runs one fit, and raises
            what ``fit`` would.
        """
        estimator: HorovodEstimator[M] = self.copy()
        estimator._is_one_of_many = True
        estimator._tuners_mlflow_run = active_mlflow_run() or self._tuners_mlflow_run
        return super(HorovodEstimator, estimator).fitMultiple(dataset, paramMaps)

    def fit_on_parquet(
        self,
        params: Mapping[Any, Any] | None = None,
        dataset_idx: int | None = None,
        *,
        train_path: str | os.PathLike[str] | Table | None = None,
        val_path: str | os.PathLike[str] | Table | None = None,
        filters: Filters = None,
    ) -> M:
        """Train on Parquet that is already written, or on a Delta or Iceberg table.

        `data_loaders.open_dataset` lists the layouts that are read. A path without a scheme is on the store's
        file system, but an absolute one is local if the store is a bucket. The store's `storage_options`
        apply to URLs of its own kind, or to any if it is local. Without `val_path`, `validation` selects the
        validation set that was staged with the data, or else splits the rows. If one path is inside the
        other, the outer is read without it.

        Args:
            params: Parameters to override, by Param or by name, as in ``fit``.
            dataset_idx: The index that ``prepare_data`` gave. By default it is that of the enclosing
                ``prepare_data``, and outside one the data is at the store's training path.
            train_path: The training rows, in place of the store's: a path, a ``deltalake.DeltaTable`` or a
                ``pyiceberg`` table. A run that is resumed reads the version that it began with.
            val_path: The validation rows that go with them.
            filters: The rows to keep of both, as pyarrow takes them: (column, operator, value) tuples, a
                list of such lists, or an Expression.

        Returns:
            The fitted model.

        Raises:
            TypeError: If ``params`` is not a dict, or names no parameter.
            ValueError: If the parameters, the network and the data do not fit together.
            FileNotFoundError: If a table's version has been vacuumed or has expired.
            DivergedError: If the loss or the weights stop being finite.
            WorkerError: If a worker raises, or is lost and no retry is left.
        """
        if params is not None and not isinstance(params, Mapping):
            raise TypeError(
                f"params must be a dict of parameters, but got {params!r}. Give a path as train_path=."
            )
        estimator: HorovodEstimator[M] = self.copy(params)
        given = (dataset_idx, train_path, val_path, filters)
        with without_secrets(estimator.getStore()):
            return estimator._fit_on(lambda store, request: open_parquet(store, request, *given), None)

    def _fit(self, dataset: DataFrame) -> M:
        check_frame(dataset)
        with without_secrets(self.getStore()):
            return self._fit_on(partial(stage_frame, dataset), dataset)

    def _fit_on(self, open_data: OpenData, dataset: DataFrame | None) -> M:
        began, spark = time.perf_counter(), None if dataset is None else dataset.sparkSession
        if (val_frame := self._validation_frame()) is not None:
            open_data = partial(with_validation_frame, open_data, dataset, val_frame)
        self = self if self._has_own_reader() else self._with_masks(self._asks_for_mask)
        self._check_shared_params()
        self._check_params()
        self._check_monitor(validates=spark is None or bool(self.getValidation()))
        self._collective()  # Refuse a missing Horovod before any staging.
        self._warn(self._without_effect())
        if spark is None:
            self._warn(dict.fromkeys(_FOR_STAGING, "fit_on_parquet stages nothing"))
        if self._reads_with_petastorm():
            self._check_petastorm(stages=spark is not None)
        # A tuner's trials get generated names, so no later program could resume one.
        is_resumable = self.getRunId() is not None and not internals.is_tuner_trial()
        backend, store = self._backend_and_store(spark, must_last=is_resumable or self._keeps_checkpoints())
        begin = partial(self._begin, store, self._run_name())
        run = begin()
        batching = self._batch_choice().before_staging(run)
        attempts = self._checked_cluster(spark, backend, store, batching)
        workers = attempts.workers
        leases.check_unlocked(store, run.run_id)
        if not store.saving_runs():
            self._warn(dict.fromkeys(_FOR_CHECKPOINTS, "the store keeps no runs"))
        checked = time.perf_counter()
        request = replace(
            self._request(batching.staging_workers if isinstance(batching, GlobalBatches) else workers),
            resumed=run.dataset,
            continued=run.found["dataset"] if run.found and run.found["finished"] else None,
            resumed_validation=resume.resumed_validation(run, has_frame=val_frame is not None),
            pinned=resume.pinned_versions(run),
        )
        wanted = replace(request, statistics=self._wanted_statistics())
        with attempts.warming_up(), open_data(store, wanted) as data:
            session = defaults.session_for(spark, attempts.backend)
            # The user's estimator stays as it is, since a tuner may be fitting it in other threads too.
            self = self.copy({"_learnt": self._learn(data, run, session) or None})
            if not self.isSet("disk_cache_share") and defaults.forbids_disk_cache(session):
                self.setParams(disk_cache_share=0)
            staging = time.perf_counter() - checked
            if data.val is None:
                self._warn(dict.fromkeys(_FOR_VALIDATION, "there is no validation data"))
                self._check_monitor(validates=False)
            job = self._job(run, attempts.workers, data, batching)
            if (refilled := self._batch_choice().after_staging(job, batching)) is not None:
                attempts.rebatch(refilled)
                job = self._job(run, attempts.workers, data, refilled)
            sample = planning.sample_of(job)
            found = sources.sources_of(job, self.getSourceCols(), sample)
            with random_state_kept():
                trial = None if job.has_custom_batches else planning.augmented(sample, job)
                trainer = self._trainer(job, trial)
            # The lock is taken only now, so that a refused fit writes nothing. The run is then read again,
            # because another fit may have changed it in the meantime.
            with leases.run_lock(store, run.run_id):
                is_asked = self.isSet("keep_checkpoints")
                run = replace(begin(), keep=self.getKeepCheckpoints(), keeps_when_finished=is_asked)
                run = replace(run, has_global_order=job.reader_options.global_batch_size is not None)
                is_named = run.run_id == self.getRunId()
                run = resume.with_rows(run, data, request, is_named=is_named)
                write_learnt(run, job.learnt)
                held = time.perf_counter()
                with (
                    resume.keeping_dataset(run, is_named=is_named),
                    planning.mixed_data(data, replace(job, run=run), found.of_labels, session) as mixed,
                ):
                    staging += time.perf_counter() - held
                    outcome = self._train(attempts, trainer, run, mixed)
        with random_state_kept():
            model = self._fitted(job, data, outcome, sample, attempts, found)
        total = time.perf_counter() - began
        return model.setParams(timings=split_timings(total, staging, attempts.lost_seconds, attempts.spent))

    def _wanted_statistics(self, *, encodes: bool = True) -> Wanted:
        """What ``_learn`` needs to know of the stored columns. Staging's tasks gather it as they write."""
        encoded = self._encoded() if encodes else {}
        wanted = self._filled(Wanted, **{feature: tuple(names) for feature, names in encoded.items()})
        return label.asking(wanted) if (label := self._label()) else wanted

    def _label(self) -> Label | None:
        """Describe the label if the fit has something to learn about it."""
        if self._task() is None and self.getClassWeight() is None:
            return None
        [name] = self._network_labels()
        is_made = self._may_change_label() or name not in self._read_labels()
        # The mean of a label that is made costs a pass through the transformation, so it must be asked for.
        model_fn = self.getOrDefault("model_fn")
        needs_moments = bool(model_fn and wants_columns(model_fn)) if is_made else self._builds_network()
        return Label(name, self._task(), self.getClasses(), self.getClassWeight(), is_made, needs_moments)

    def _check_label(self) -> None:
        """Refuse a ``task`` or a ``class_weight`` that could not take effect."""
        labels, is_weighted = self._network_labels(), self.getClassWeight() is not None
        self._check_task(labels)
        if is_weighted and (self._task() == REGRESSION or len(labels) != 1):
            raise ValueError(
                f"class_weight needs one label of classes, but label_cols is {labels} and task is "
                f"{self._task()!r}. Weight the rows with sample_weight_col instead."
            )
        if self._weight_column() == WEIGHT_COLUMN in (*self._network_features(), *labels):
            raise ValueError(f"A batch has the class weights as {WEIGHT_COLUMN!r}. Rename that column.")
        if (is_weighted or self._task() not in (None, REGRESSION)) and self._has_own_reader():
            raise ValueError(
                f"The data_module {self.getDataModule().__name__} reads the data its own way, so the classes "
                "cannot be encoded or weighted. Derive it from PetastormDataModule, or leave task and "
                "class_weight out."
            )

    def _learn(self, data: PreparedData, run: Run, spark: SparkSession | None) -> dict[str, Any]:
        """Learn from the rows what the built-in steps and the network need, as plain data by subject.

        The fit goes on with a copy of the estimator that has the result as ``_learnt``. So does the model.
        """
        # A continued run has its own encoding. A staged dataset keeps its statistics as they were asked for.
        encodes = data.staged is not None or not (self._encoded() and run.has_checkpoint())
        statistics = learn(data, self._wanted_statistics(encodes=encodes), run.store, spark)
        learnt: dict[str, Any] = {}
        if structs := [name for name, each in data.train.columns.items() if is_nested(each.stored_type)]:
            learnt["structs"] = structs
        learnt |= self._learn_encoding(data, run, statistics)
        if label := self._label():
            self = self.copy({"_learnt": dict(learnt)})  # The user's transformation gets encoded columns.
            learnt[SUBJECT] = label.learn(data, run, spark, statistics, self._transformation())
            learnt[SUBJECT]["has_default_loss"] = self._has_default_loss()
        return learnt

    def _evaluate(
        self, dataset: DataFrame, check: Callable[[PreparedData], None], *, by_position: bool
    ) -> dict[str, float]:
        """Validate ``model`` on every row as a fit would, and keep no run. A model's ``evaluate`` calls this.

        ``check`` may refuse the staged rows. ``by_position`` is the fitted model's ``_by_position``.
        """
        self._check_shared_params()
        with without_secrets(self.getStore()):
            backend, store = self._backend_and_store(dataset.sparkSession, must_last=False)
            # The result is the same on any number of workers, so every slot may take part.
            batching = WorkerBatches(*self._batch_sizes(), scales_lr=False)
            attempts = self._checked_cluster(dataset.sparkSession, backend, store, batching)
            run = Run.begin(without_runs(store), defaults.unique_name("evaluation"), self._framework, "", 0)
            request = replace(self._request(attempts.workers), for_evaluation=True)
            with attempts.warming_up(), stage_frame(dataset, store, request) as staged:
                if (classes := self._classes()) and (label := self._label()):
                    label.check_known(classes, staged, run, dataset.sparkSession)
                check(staged)
                data = replace(staged, val=staged.train, val_url=staged.train_url)

                def job_for(run: Run, workers: int) -> Job:
                    job = self._job(run, workers, data, batching)
                    read_once = replace(job.reader_options, disk_cache_share=0)
                    return replace(job, by_position=by_position, reader_options=read_once)

                job = job_for(run, attempts.workers)
                with random_state_kept():
                    sample = None if job.has_custom_batches else planning.sample_of(job)
                    evaluator = self._evaluator(job, sample)
                try:
                    with reporting(run, attempts.backend, self.getVerbose()) as listen:
                        return dict(attempts.train(evaluator, run, job_for, listen).history)
                except WorkerError as failure:
                    if isinstance(failure.__cause__, UnknownClassError):
                        raise failure.__cause__ from None
                    raise

    def _begin(self, store: Store, name: str) -> Run:
        run = Run.begin(store, name, self._framework, self._checkpoint_suffix, self.getRandomSeed())
        run = resume.with_signature(run, self._run_signature())
        if run.has_old_record and (checkpoint := run.latest_checkpoint()) is not None:
            return replace(run, version_2_workers=self._saved_state(checkpoint)["workers"])
        return run

    def _train(self, attempts: Attempts, trainer: Trainer, run: Run, data: PreparedData) -> Outcome:
        job_for = partial(self._job, data=data, batching=attempts.batching)
        with random_state_kept():
            rate = self.getLearningRate() or self._learning_rate()
        if rate is None and self._unscaled_by() == "task":
            rate = _ADAM_RATE
        opening = describe(
            attempts.batching,
            attempts.workers,
            attempts.slots(),
            rate,
            is_scalable=self._unscaled_by() is None,
        )
        trackers, began = self._trackers(run, attempts.workers), time.perf_counter()
        try:
            with reporting(run, attempts.backend, self.getVerbose(), trackers, opening) as listen:
                outcome = attempts.train(trainer, run, job_for, listen)
                listen(summary(outcome, self._early_stopping(), run, time.perf_counter() - began))
                return outcome
        except WorkerError as failure:
            if not isinstance(failure.__cause__, DivergedError):
                raise
            error = explain_divergence(failure.__cause__, job_for(run, attempts.workers), data, rate)
        if not internals.is_tuner_trial():
            raise error
        warn(f"{error} This trial is scored as the untrained network.")
        # A fit of no epochs makes that model, because a lazy network gets its weights only on a worker.
        fresh = Run.begin(without_runs(run.store), run.run_id, self._framework, "", run.seed)
        return attempts.train(trainer, fresh, lambda *each: replace(job_for(*each), epochs=0))

    def _trackers(self, run: Run, workers: int) -> list[Tracker]:
        names = options_of(type(self)).keys() - {*CONFIDENTIAL, "_learnt"}
        params = {param.name: value for param, value in self.extractParamMap().items() if param.name in names}
        if self._validation_frame() is not None:
            params["validation"] = "a DataFrame"
        params |= {"num_proc": workers, "random_seed": run.seed, "run_id": run.run_id}
        params["scale_lr"] = self.getScaleLr()
        has_logs = run.store.saving_runs() and self._logs_to_tensorboard()
        trackers: list[Tracker] = [TensorBoardTracker(run)] if has_logs else []
        is_trial = self._is_one_of_many or internals.is_tuner_trial()
        if (parent := active_mlflow_run() or (self._tuners_mlflow_run if is_trial else None)) is not None:
            trackers.append(MlflowTracker(parent, run.run_id, params, is_trial=is_trial))
        return trackers

    def _saved_values(self) -> dict[str, Any]:
        values = super()._saved_values()
        if self._validation_frame() is not None:
            del values["validation"]
            warn("The DataFrame in validation is not saved. Call setValidation on the loaded estimator.")
        return values

    def _warn(self, reasons: Mapping[str, str]) -> None:
        for name, reason in reasons.items():
            if self._is_given(name):
                warn(f"{name} has no effect: {reason}.")

    def _run_name(self) -> str:
        given: str | None = self.getRunId()
        if given is None or self._is_one_of_many or internals.is_under_tuner():
            return defaults.unique_name(given or self._run_stem)
        return given

    def _fitted(
        self,
        job: Job,
        data: PreparedData,
        outcome: Outcome,
        sample: Sample | None,
        attempts: Attempts,
        found: sources.Sources,
    ) -> M:
        columns = data.train.columns
        values = {
            **self._given(*options_of(ColumnParams)),
            "feature_columns": self._named_features(),
            "label_columns": self._network_labels(),
            "history": outcome.history,
            "epoch_metrics": outcome.epoch_metrics,
            "_best": outcome.best and asdict(outcome.best),
            "run_id": job.run.run_id,
            "_metadata": sources.made_metadata(job, sample) | data.metadata,
            "_optional_sources": found.optional or None,
            "_row_shapes": {
                name: list(shape)
                for name, each in columns.items()
                if (shape := sequences.known_shape(each)) is not None
            },
            **self._model_params(job, outcome),
            "_validation": self._validation_values(),
        }
        model = self.get_model_class()(**values)

        def launch(function: Trainer) -> Outcome:
            run = Run.begin(without_runs(job.run.store), job.run.run_id, self._framework, "", 0)
            # A copy leaves the fit's timings as they are.
            return copy.copy(attempts).train(function, run, lambda run, _: replace(job, run=run))

        model._record_fit(self._surrounding_values(), job, data, sample, launch)
        return model

    def _check_shared_params(self) -> None:
        """Raise for the mistakes that are the same in every framework, and in an evaluation too."""
        needed = {
            "model": self._builds_network() or self.isSet("model"),
            "feature_cols": self._network_features(),
        }
        for name, value in needed.items():
            if not value:
                raise ValueError(f"{title_of(type(self))} needs {name}, and it is not set.")
        self._check_label()
        if self.getBackend() is not None and self.getNumProc() is not None:
            raise ValueError("Set num_proc or backend, not both: a backend has its own number of workers.")
        if self.getOrDefault("scale_lr") and (source := self._unscaled_by()):
            raise ValueError(
                f"scale_lr=True cannot be applied, because a rate given through {source} is never scaled. "
                "Leave scale_lr out, and give the rate that you want."
            )
        own = "a data_module that reads the files itself" if self._has_own_reader() else None
        other = "Petastorm" if self._reads_with_petastorm() else own
        self._check_global_batch(other)
        self._check_sequences(is_transformed=bool(self._user_transformation()), other_reader=other)
        if self.getAugmentFn() is not None and self._has_own_reader():
            raise ValueError(
                f"The data_module {self.getDataModule().__name__} reads the data its own way, so augment_fn "
                "would never run. Augment in that module, or derive it from PetastormDataModule."
            )
        self._check_encoding(self._read_columns(), other)
        check_count("input_shapes", self.getInputShapes(), "feature_cols", self._network_features())
        check_count("label_shapes", self.getLabelShapes(), "label_cols", self._network_labels())
        is_transformed = self.getTransformationFn() or self.getBatchTransformationFn()
        is_open = self.getApplyTransformations() is None and not self.getSourceCols()
        if is_transformed and is_open and internals.is_under_tuner():
            raise ValueError(
                "A tuner scores each model, and these are trained with a transformation. Pass "
                "apply_transformations=True to run it there too, or False if it is only for training."
            )

    def _check_monitor(self, *, validates: bool, names: Sequence[str] | None = None) -> None:
        """Refuse a ``monitor`` that the driver can tell no epoch will have. The first epoch checks the rest.

        ``names`` are the ``_metric_names`` of a framework that needs rows to find them.
        """
        if (monitor := self._monitored()) is None:
            return
        names = names or self._metric_names()
        # The user's own code may log a value under a name such as val_loss with no validation rows.
        if not validates and monitor.startswith("val_") and (names is not None or not self.getMonitor()):
            raise ValueError(
                f"The best epoch is chosen by {monitor!r}, but there is no validation data. Set validation, "
                "or give monitor a metric of training."
            )
        if names is not None:
            check_monitor(monitor, [name for name in names if validates or not name.startswith("val_")])
        self._early_stopping()

    def _check_petastorm(self, *, stages: bool) -> None:
        extras.require_petastorm()
        if self.getGroupByLength():
            raise ValueError("Petastorm cannot group rows by length. Leave group_by_length out.")
        if stages and self.getCompressSparseCols():
            raise ValueError("Petastorm cannot read sparse vectors. Leave compress_sparse_cols out.")
        policies = self._column_options().null_entries.values() or [self.getOnNull()]
        if not stages and (self.getPadTo() or any(each not in ("error", "drop") for each in policies)):
            raise ValueError(
                "Petastorm loses nulls and refuses arrays of different lengths, so fit_on_parquet cannot "
                "fill (on_null) or pad (pad_to) with it. Use fit(df), or the native reader."
            )

    def _backend_and_store(self, spark: SparkSession | None, *, must_last: bool) -> tuple[Any, Store]:
        backend = self.getBackend() or SparkBackend(self.getNumProc(), verbose=self.getVerbose())
        store = self.getStore() or defaults.store_for(spark, backend, self.getRunId(), must_last=must_last)
        defaults.adopt(store)
        check_credentials(spark, store)
        return backend, store

    def _checked_cluster(
        self, spark: SparkSession | None, backend: Any, store: Store, batching: Batching
    ) -> Attempts:
        """Check that the executors are ready, and return the launcher."""
        # The variable hides GPUs from the user's code and its libraries too.
        env = self._worker_env() | ({} if self.getUseGpu() else {"CUDA_VISIBLE_DEVICES": ""})
        attempts = Attempts(
            backend, spark, self, batching, env, self._worker_modules(), self._scoring_modules()
        )
        check_executors(attempts.backend, spark, store, env, self.getStartTimeout())
        return attempts

    def _batch_choice(self) -> BatchChoice:
        return BatchChoice(
            self,
            *self._batch_sizes(),
            has_chosen_workers=self._has_chosen_workers(),
            has_other_reader=self._has_own_reader() or self._reads_with_petastorm(),
            has_unscaled_rate=self._unscaled_by() is not None,
            is_sharded=self._shards(),
            sums_loss=self._sums_loss,
            finds_own_step=self._finds_own_step,
        )

    def _collective(self) -> str:
        return horovod_engine.on_driver(self.getCollective(), self._tensor_library())

    def _has_own_reader(self) -> bool:
        return planning.reads_itself(self.getDataModule())

    def _reads_with_petastorm(self) -> bool:
        return self.getReaderEngine() == "petastorm" and not self._has_own_reader()

    def _filled(self, kind: type[T], **values: Any) -> T:
        """Build a dataclass from ``values``. Any other field with a parameter's name gets that parameter."""
        options = options_of(EstimatorParams)
        for field in fields(kind):  # type: ignore[arg-type]
            if field.name in options and field.name not in values:
                values[field.name] = getattr(self, f"get{options[field.name].stem}")()
        return kind(**values)

    def _request(self, workers: int) -> DataRequest:
        weight = self.getSampleWeightCol()
        return self._filled(
            DataRequest,
            features_named_by="source_cols" if self.getSourceCols() else "feature_cols",
            sample_weight_col=weight if self._is_read(weight) else None,
            validation=self.getValidation() if self._validation_frame() is None else None,
            feature_cols=tuple(self._read_features()),
            label_cols=tuple(self._read_labels()),
            seed=self.getRandomSeed() or 0,
            options=self._column_options(),
            compress_sparse=self.getCompressSparseCols(),
            cache_key=None if internals.is_under_tuner() else self.getCacheKey(),
            num_processes=workers,
            for_petastorm=self._reads_with_petastorm(),
            reads_folders=self._has_own_reader(),
            allow_ragged=bool(self._user_transformation()) or self.getDataModule() is not None,
        )

    def _job(self, run: Run, workers: int, data: PreparedData, batching: Batching) -> Job:
        if self._has_own_reader() and (data.is_partial or (data.val and data.val_url is None)):
            raise ValueError(
                f"The data_module {self.getDataModule().__name__} reads whole folders, and cannot split one "
                "that holds both training and validation rows, whether validation picks them or they are in "
                "a folder inside it. Write them to separate folders and pass val_path, or use fit(df)."
            )
        self._check_encodable(data)
        check_length_columns(self.getGroupByLength() or (), data.train)
        batch_size, val_batch_size = batching.shares(workers)
        step_rows = batching.step_rows(workers)
        rounded = math.ceil if self._rounds_steps_up else math.floor
        train_steps = max(1, rounded(data.train.num_rows / step_rows))
        val_steps = 0 if data.val is None else validation_steps(data.val.num_rows, val_batch_size, workers)
        whole = batching if isinstance(batching, GlobalBatches) else None
        is_global = whole or (isinstance(batching, WorkerBatches) and batching.has_global_order)
        options = self._filled(
            ReaderOptions,
            train=data.train,
            val=data.val,
            batch_size=batch_size,
            global_batch_size=step_rows if is_global else None,
            global_val_batch_size=whole and whole.val_rows,
            uneven_rows=step_rows if step_rows % workers and not whole else None,
            val_batch_size=val_batch_size,
            train_steps=self.getTrainStepsPerEpoch() or train_steps,
            val_steps=self.getValidationStepsPerEpoch() or val_steps,
            exact_validation=self.getValidationStepsPerEpoch() is None,
            size=workers,
            seed=run.seed,
            passes=self.getLoaderNumEpochs(),
            shuffle_buffer_size=self.getShufflingBufferSize() or None,
            transformation=self._transformation(),
            verbose=self.getVerbose() > 1,
        )
        job = self._filled(
            Job,
            run=run,
            sample_weight_col=self._weight_column(),
            reader_options=planning.with_petastorm(options) if self._reads_with_petastorm() else options,
            feature_cols=tuple(self._network_features()),
            label_cols=tuple(self._network_labels()),
            learnt=self.getOrDefault("_learnt") or {},
            column_facts=self._encoding_facts(),
            foreign_weights=self._foreign_weights() if self._builds_network() else (),
            fills_empty_shares=whole is not None and self.getGlobalBatchSize() is None,
            lr_scale=batching.lr_scale(workers),
            early_stopping=self._early_stopping(),
            compression=as_compression(self.getGradientCompression()),
            collective=self._collective(),
            train_url=data.train_url,
            val_url=data.val_url,
            builds_network=self._builds_network(),
            averages_sums=run.version_2_workers is not None,
            sharding="full" if self._shards() else None,
            piece_rows=whole and whole.piece_rows,
            batches_per_step=1 if whole else step_rows // self.getBatchSize(),
            by_position=run.version_2_workers is not None,
        )
        return label.bound(job, self._about_task()) if (label := self._label()) else job
