"""The part of ``fit`` that is the same in every framework."""

from __future__ import annotations

import os
import random
import time
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, ClassVar, TypeVar

from pyspark.ml import Estimator
from pyspark.sql import DataFrame, SparkSession
from typing_extensions import Self

from horovod_spark_ext import internals
from horovod_spark_ext.launch import SparkBackend
from horovod_spark_ext.launch.failure import WorkerError
from horovod_spark_ext.launch.spark.preflight import check_executors
from horovod_spark_ext.runs import lock
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.worker_context import gpu_environment
from horovod_spark_ext.spark_ml import defaults, diverged, resume
from horovod_spark_ext.spark_ml.declaration import options_of
from horovod_spark_ext.spark_ml.model import HorovodModel
from horovod_spark_ext.spark_ml.params import ColumnParams
from horovod_spark_ext.spark_ml.persistence import Saveable
from horovod_spark_ext.spark_ml.planning import Batching, Planning, Sample, WorkerBatches, describe, sample_of
from horovod_spark_ext.spark_ml.reporting import account, following
from horovod_spark_ext.spark_ml.resume import keeping_dataset
from horovod_spark_ext.spark_ml.retries import Attempts, Recovery, Trainer
from horovod_spark_ext.spark_ml.stored_order import mixed_data
from horovod_spark_ext.staging.existing import open_parquet
from horovod_spark_ext.staging.plan import check_frame
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.stage import stage_frame
from horovod_spark_ext.staging.store_checks import check_credentials
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store, without_runs
from horovod_spark_ext.tracking.mlflow import MlflowTracker
from horovod_spark_ext.tracking.tensorboard import TensorBoardTracker
from horovod_spark_ext.tracking.tracker import Tracker
from horovod_spark_ext.training.data_module import ReaderDataModule
from horovod_spark_ext.training.divergence import DivergedError
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.shapes import check_count

M = TypeVar("M", bound=HorovodModel)

_FOR_VALIDATION = (
    "val_batch_size",
    "validation_steps_per_epoch",
    "val_reader_num_workers",
    "val_async_data_loader_queue_size",
)
_FOR_CHECKPOINTS = ("checkpoint_every_n_steps", "keep_checkpoints")
_FOR_STAGING = ("cache_key", "compress_sparse_cols", "partitions_per_process")
_NEVER_TRACKED = ("store", "backend", "backend_env")  # They may hold credentials.
_FOR_OUR_READERS = ("data_loader_class", "batch_transformation_fn", "shuffle_buffer_size", "reader_engine")


class HorovodEstimator(Planning, Saveable, Estimator[M]):
    """Stages a frame, trains a copy of the network on it across workers, and returns a Spark ML model."""

    _framework: ClassVar[str]
    _run_stem: ClassVar[str]
    _checkpoint_suffix: ClassVar[str] = ""

    _is_one_of_many = False

    @abstractmethod
    def get_model_class(self) -> type[M]:
        """The class that ``fit`` returns. A subclass may name its own."""

    @abstractmethod
    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        """What each worker runs, once the network is known to fit ``sample``. Rank 0 returns the outcome.

        ``sample`` is a few transformed rows, or None if only a worker can know what its batches hold.
        """

    @abstractmethod
    def _model_params(self, outcome: Outcome) -> dict[str, Any]:
        """``model`` and the framework's other keywords for the fitted model."""

    def _evaluator(self, job: Job, sample: Sample | None) -> Trainer:
        """What each worker runs to validate once. The outcome's history is the metrics."""
        raise NotImplementedError(f"{type(self).__name__} cannot evaluate a model.")

    def _run_signature(self) -> dict[str, str]:
        """What a continued run must share with its earlier fits, as text that is the same in any process."""
        return {
            "feature_cols": repr(list(self.getFeatureCols())),
            "label_cols": repr(list(self.getLabelCols())),
        }

    def _keeps_checkpoints(self) -> bool:
        """Whether the user's callbacks keep files in the run that the fitted model does not hold."""
        return False

    def _saved_state(self, checkpoint: bytes) -> Mapping[str, Any]:
        """The ``FitState.state_dict()`` that a checkpoint carries."""
        raise NotImplementedError(f"{type(self).__name__} cannot read a checkpoint on the driver.")

    def _validation_values(self) -> dict[str, Any]:
        """The parameters that decide what validation computes, and that the model has no other place for."""
        return self._given("label_shapes", "sample_weight_col")

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: self.getOrDefault(name) for name in names if self.isSet(name)}

    def _logs_to_tensorboard(self) -> bool:
        return True

    def _worker_modules(self) -> list[str]:
        """What every worker imports, for a warm start. None of them may be the user's."""
        return []

    def _worker_env(self) -> dict[str, str]:
        return {}

    def _check_params(self) -> None:
        """Raise for whatever is known to be wrong before there is any data."""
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

    def _without_effect(self) -> dict[str, str]:
        """For each parameter that would do nothing in this fit, the reason."""
        module = self.getDataModule()
        reasons: dict[str, str] = {}
        if module is None:
            reasons |= dict.fromkeys(("continuous_cols", "categorical_cols"), "only a data_module uses it")
        elif not issubclass(module, ReaderDataModule):
            reasons |= dict.fromkeys(_FOR_OUR_READERS, f"{module.__name__} reads the data its own way")
        if internals.is_under_tuner():
            reasons["cache_key"] = "one key cannot stand for all of a tuner's folds"
        if self._framework != "keras":
            reasons["tensorflow_dataset_prefetch_buffer_size"] = "only Keras uses tf.data"
        return reasons

    def copy(self, extra: Mapping[Any, Any] | None = None) -> Self:
        """A copy with the same uid. The keys of ``extra`` are Params or their names."""
        extra = extra or {}
        by_name = {key: value for key, value in extra.items() if isinstance(key, str)}
        return super().copy({key: extra[key] for key in extra if key not in by_name}).setParams(**by_name)

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[Any]) -> Iterator[tuple[int, M]]:
        """One fit for each map of parameters, each in a run of its own."""
        estimator = self.copy()
        estimator._is_one_of_many = True
        return super(HorovodEstimator, estimator).fitMultiple(dataset, paramMaps)

    def fit_on_parquet(
        self,
        params: Mapping[Any, Any] | None = None,
        dataset_idx: int | None = None,
        *,
        train_path: str | os.PathLike[str] | None = None,
        val_path: str | os.PathLike[str] | None = None,
    ) -> M:
        """Train on Parquet that is already written.

        The data is at ``train_path``, else under ``dataset_idx``, else that of the enclosing
        ``prepare_data``, else at the store's training path. ``params`` overrides parameters, as in ``fit``.
        """
        if params is not None and not isinstance(params, Mapping):
            raise TypeError(
                f"params must be a dict of parameters, but got {params!r}. Give a path as train_path=."
            )
        estimator = self.copy(params)
        with without_secrets(estimator.getStore()):
            return estimator._fit_on(
                lambda store, request: open_parquet(store, request, dataset_idx, train_path, val_path), None
            )

    def _fit(self, dataset: DataFrame) -> M:
        check_frame(dataset)
        with without_secrets(self.getStore()):
            return self._fit_on(partial(stage_frame, dataset), dataset.sparkSession)

    def _fit_on(
        self,
        open_data: Callable[[Store, DataRequest], AbstractContextManager[PreparedData]],
        spark: SparkSession | None,
    ) -> M:
        began = time.perf_counter()
        self._check_params()
        self._collective()
        self._warn(self._without_effect())
        if spark is None:
            self._warn(dict.fromkeys(_FOR_STAGING, "fit_on_parquet stages nothing"))
        if self._reads_with_petastorm():
            self._check_petastorm(stages=spark is not None)
        # A tuner's trials get names of their own, and no program could take one up again.
        must_last = (
            self.getRunId() is not None and not internals.is_tuner_trial()
        ) or self._keeps_checkpoints()
        backend, store = self._backend_and_store(spark, must_last=must_last)
        begin = partial(self._begin, store, self._run_name())
        run = begin()
        batching = self._batching(run)
        attempts, env = self._checked_cluster(spark, backend, store, batching)
        workers = attempts.workers
        lock.check_free(store, run.run_id)
        if not store.saving_runs():
            self._warn(dict.fromkeys(_FOR_CHECKPOINTS, "the store keeps no runs"))
        checked = time.perf_counter()
        request = replace(self._request(workers), kept=run.dataset)
        with open_data(store, request) as data:
            staging = time.perf_counter() - checked
            if data.val is None:
                self._warn(dict.fromkeys(_FOR_VALIDATION, "there is no validation data"))
            job = self._job(run, workers, data, batching)
            sample = sample_of(job)
            with _random_state_kept():
                trainer = self._trainer(job, None if job.has_custom_batches else sample)
            # Held only now, so that a refused fit writes nothing. Another may have come and gone meanwhile.
            with lock.hold(store, run.run_id):
                run, is_named = (
                    replace(begin(), keep=self.getKeepCheckpoints()),
                    run.run_id == self.getRunId(),
                )
                run = resume.with_rows(run, data, request, is_named=is_named)
                held = time.perf_counter()
                with (
                    keeping_dataset(run, is_named=is_named),
                    mixed_data(data, replace(job, run=run), spark, attempts.backend) as mixed,
                ):
                    staging += time.perf_counter() - held
                    outcome = self._train(attempts, trainer, run, mixed, env)
        with _random_state_kept():
            model = self._fitted(job, data, outcome, sample)
        total = time.perf_counter() - began
        return model._set(timings=account(total, staging, attempts.lost_seconds, attempts.spent))

    def _begin(self, store: Store, name: str) -> Run:
        run = Run.begin(store, name, self._framework, self._checkpoint_suffix, self.getRandomSeed())
        run = resume.with_signature(run, self._run_signature())
        if run.has_old_record and (checkpoint := run.latest_checkpoint()) is not None:
            return replace(run, version_2_workers=self._saved_state(checkpoint)["workers"])
        return run

    def _train(
        self, attempts: Attempts, trainer: Trainer, run: Run, data: PreparedData, env: dict[str, str]
    ) -> Outcome:
        job_for = partial(self._job, data=data, batching=attempts.batching)
        with _random_state_kept():
            rate = self._learning_rate()
        opening = describe(attempts.batching, attempts.workers, attempts.slots(), rate)
        trackers = self._trackers(run, job_for(run, attempts.workers))
        try:
            with following(run, attempts.backend, self.getVerbose(), trackers, opening) as listen:
                return attempts.train(trainer, run, job_for, env, listen)
        except WorkerError as failure:
            if not isinstance(failure.__cause__, DivergedError):
                raise
            error = diverged.explained(failure.__cause__, job_for(run, attempts.workers), data, rate)
        if not internals.is_tuner_trial():
            raise error
        warnings.warn(f"{error} This trial is scored as the untrained network.", stacklevel=2)
        # A worker makes it, because a network may get its weights only there.
        fresh = Run.begin(without_runs(run.store), run.run_id, self._framework, "", run.seed)
        return attempts.train(trainer, fresh, lambda *each: replace(job_for(*each), epochs=0), env)

    def _evaluate(self, dataset: DataFrame, check: Callable[[PreparedData], None]) -> dict[str, float]:
        """Validate ``model`` on every row, as a fit would. No run is kept."""
        check_frame(dataset)
        HorovodEstimator._check_params(self)
        with without_secrets(self.getStore()):
            backend, store = self._backend_and_store(dataset.sparkSession, must_last=False)
            # The result is the same on any number of workers, so every slot may take part.
            batching = WorkerBatches(*self._batch_sizes(), scales_lr=False)
            attempts, env = self._checked_cluster(dataset.sparkSession, backend, store, batching)
            run = Run.begin(without_runs(store), defaults.unique_name("evaluation"), self._framework, "", 0)
            request = replace(self._request(attempts.workers), for_evaluation=True)
            with stage_frame(dataset, store, request) as staged:
                check(staged)
                data = replace(staged, val=staged.train, val_url=staged.train_url)
                job_for = partial(self._job, data=data, batching=batching)
                job = job_for(run, attempts.workers)
                with _random_state_kept():
                    evaluator = self._evaluator(job, None if job.has_custom_batches else sample_of(job))
                with following(run, attempts.backend, self.getVerbose()) as listen:
                    outcome = attempts.train(evaluator, run, job_for, env, listen)
        return dict(outcome.history)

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
        """The launches and the workers' variables, once executors are known to be ready."""
        recovery = Recovery(**{each.name: self.getOrDefault(each.name) for each in fields(Recovery)})
        attempts = Attempts(backend, spark, recovery, batching, self._worker_modules())
        env = self._worker_env() | gpu_environment(use_gpu=self.getUseGpu())
        check_executors(attempts.backend, spark, store, env, recovery.start_timeout)
        return attempts, env

    def _trackers(self, run: Run, job: Job) -> list[Tracker]:
        names = (name for name in options_of(type(self)) if name not in _NEVER_TRACKED)
        params = {name: self.getOrDefault(name) for name in names}
        params |= {"num_proc": job.reader_options.size, "random_seed": run.seed, "run_id": run.run_id}
        params["scale_lr"] = self.getScaleLr()
        has_logs = run.store.saving_runs() and self._logs_to_tensorboard()
        trackers: list[Tracker] = [TensorBoardTracker(run)] if has_logs else []
        return trackers + list(filter(None, [MlflowTracker.of_active_run(run.run_id, params)]))

    def _warn(self, reasons: Mapping[str, str]) -> None:
        for name, reason in reasons.items():
            if self._is_given(name):
                warnings.warn(f"{name} has no effect: {reason}.", stacklevel=5)

    def _run_name(self) -> str:
        given: str | None = self.getRunId()
        if given is None or self._is_one_of_many or internals.is_under_tuner():
            return defaults.unique_name(given or self._run_stem)
        return given

    def _fitted(self, job: Job, data: PreparedData, outcome: Outcome, sample: Sample | None) -> M:
        columns = data.train.columns
        values = {
            **self._given(*options_of(ColumnParams)),
            "feature_columns": self.getFeatureCols(),
            "label_columns": self.getLabelCols(),
            "history": outcome.history,
            "epoch_metrics": outcome.epoch_metrics,
            "run_id": job.run.run_id,
            "_metadata": data.metadata,
            "_row_shapes": {
                name: list(each.shape) for name, each in columns.items() if None not in each.shape
            },
            **self._model_params(outcome),
        }
        model = self.get_model_class()(**values)
        model._record_fit(self, job, data, sample)
        return model


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Keras draws seeds from ``random`` for each copy of a network, and the user may have seeded it."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
