"""The part of ``fit`` that is the same in every framework."""

from __future__ import annotations

import os
import time
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

from pyspark.ml import Estimator
from pyspark.sql import DataFrame, SparkSession

from horovod_spark_ext import internals
from horovod_spark_ext.launch.failure import WorkerError
from horovod_spark_ext.runs import lock
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.spark_ml import defaults, resume
from horovod_spark_ext.spark_ml.batching import describe
from horovod_spark_ext.spark_ml.declaration import options_of
from horovod_spark_ext.spark_ml.evaluation import Evaluating
from horovod_spark_ext.spark_ml.model import HorovodModel, record_fit
from horovod_spark_ext.spark_ml.params import ColumnParams
from horovod_spark_ext.spark_ml.persistence import Saveable
from horovod_spark_ext.spark_ml.planning import Sample, mixed_data, random_state_kept, sample_of
from horovod_spark_ext.spark_ml.reporting import explain_divergence, reporting, split_timings
from horovod_spark_ext.spark_ml.retries import Attempts, Trainer
from horovod_spark_ext.staging.existing import open_parquet
from horovod_spark_ext.staging.plan import check_frame
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.stage import stage_frame
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store, without_runs
from horovod_spark_ext.tracking.trackers import MlflowTracker, TensorBoardTracker, Tracker
from horovod_spark_ext.training.fit_state import DivergedError
from horovod_spark_ext.training.job import Job, Outcome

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


class HorovodEstimator(Evaluating, Saveable, Estimator[M]):
    """Stages a frame, trains a copy of the network on it across workers, and returns a Spark ML model.

    Every parameter is a keyword of the constructor, and ``explainParams()`` describes them. A framework's
    estimator fills in the abstract methods.
    """

    _run_stem: ClassVar[str]  # The start of a generated run id.
    _checkpoint_suffix: ClassVar[str] = ""

    _is_one_of_many = False  # True under `fitMultiple`, whose fits must not resume one another.

    @abstractmethod
    def get_model_class(self) -> type[M]:
        """Return the class of the model that ``fit`` makes. A subclass may name its own."""

    @abstractmethod
    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        """What each worker runs, once the network is known to fit ``sample``. Rank 0 returns the outcome.

        ``sample`` is a few transformed rows, or None if only a worker can know what its batches hold.
        """

    @abstractmethod
    def _model_params(self, outcome: Outcome) -> dict[str, Any]:
        """``model`` and the framework's other keywords for the fitted model."""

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

    def _logs_to_tensorboard(self) -> bool:
        return True

    def _check_params(self) -> None:
        """Raise for whatever is known to be wrong before there is any data."""
        self._check_shared_params()

    def _without_effect(self) -> dict[str, str]:
        """For each parameter that would do nothing in this fit, the reason."""
        module = self.getDataModule()
        reasons: dict[str, str] = {}
        if module is None:
            reasons |= dict.fromkeys(("continuous_cols", "categorical_cols"), "only a data_module uses it")
        elif self._has_own_reader():
            reasons |= dict.fromkeys(_FOR_OUR_READERS, f"{module.__name__} reads the data its own way")
        if internals.is_under_tuner():
            reasons["cache_key"] = "one key cannot stand for all of a tuner's folds"
        if self._framework != "keras":
            reasons["tensorflow_dataset_prefetch_buffer_size"] = "only Keras uses tf.data"
        return reasons

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[Any]) -> Iterator[tuple[int, M]]:
        """Fit once for each map of parameters, each time in a run of its own.

        Args:
            dataset: The frame to train on.
            paramMaps: The parameters to override in each fit, by Param or by name.

        Returns:
            A thread-safe iterator of ``(index in paramMaps, model)``. Each ``next`` runs one fit, and raises
            what ``fit`` would.
        """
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

        Args:
            params: Parameters to override, by Param or by name, as in ``fit``.
            dataset_idx: The index that ``prepare_data`` gave. By default it is that of the enclosing
                ``prepare_data``, and outside one the data is at the store's training path.
            train_path: The training rows, in place of the store's.
            val_path: The validation rows that go with them.

        Returns:
            The fitted model.

        Raises:
            TypeError: If ``params`` is not a dict, or names no parameter.
            ValueError: If the parameters, the network and the data do not fit together.
            DivergedError: If the loss or the weights stop being finite.
            WorkerError: If a worker raises, or is lost and no retry is left.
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
        batching = self._batching(run)
        attempts, env = self._checked_cluster(spark, backend, store, batching)
        workers = attempts.workers
        lock.check_free(store, run.run_id)
        if not store.saving_runs():
            self._warn(dict.fromkeys(_FOR_CHECKPOINTS, "the store keeps no runs"))
        checked = time.perf_counter()
        request = replace(self._request(workers), resumed=run.dataset)
        with open_data(store, request) as data:
            staging = time.perf_counter() - checked
            if data.val is None:
                self._warn(dict.fromkeys(_FOR_VALIDATION, "there is no validation data"))
            job = self._job(run, workers, data, batching)
            sample = sample_of(job)
            with random_state_kept():
                trainer = self._trainer(job, None if job.has_custom_batches else sample)
            # The lock is taken only now, so that a refused fit writes nothing. The run is then read again,
            # because another fit may have changed it in the meantime.
            with lock.hold(store, run.run_id):
                run = replace(begin(), keep=self.getKeepCheckpoints())
                is_named = run.run_id == self.getRunId()
                run = resume.with_rows(run, data, request, is_named=is_named)
                held = time.perf_counter()
                with (
                    resume.keeping_dataset(run, is_named=is_named),
                    mixed_data(data, replace(job, run=run), spark, attempts.backend) as mixed,
                ):
                    staging += time.perf_counter() - held
                    outcome = self._train(attempts, trainer, run, mixed, env)
        with random_state_kept():
            model = self._fitted(job, data, outcome, sample)
        total = time.perf_counter() - began
        return model.setParams(timings=split_timings(total, staging, attempts.lost_seconds, attempts.spent))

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
        with random_state_kept():
            rate = self._learning_rate()
        opening = describe(attempts.batching, attempts.workers, attempts.slots(), rate)
        trackers = self._trackers(run, job_for(run, attempts.workers))
        try:
            with reporting(run, attempts.backend, self.getVerbose(), trackers, opening) as listen:
                return attempts.train(trainer, run, job_for, env, listen)
        except WorkerError as failure:
            if not isinstance(failure.__cause__, DivergedError):
                raise
            error = explain_divergence(failure.__cause__, job_for(run, attempts.workers), data, rate)
        if not internals.is_tuner_trial():
            raise error
        warnings.warn(f"{error} This trial is scored as the untrained network.", stacklevel=2)
        # A fit of no epochs makes that model, because a lazy network gets its weights only on a worker.
        fresh = Run.begin(without_runs(run.store), run.run_id, self._framework, "", run.seed)
        return attempts.train(trainer, fresh, lambda *each: replace(job_for(*each), epochs=0), env)

    def _trackers(self, run: Run, job: Job) -> list[Tracker]:
        names = options_of(type(self)).keys() - _NEVER_TRACKED
        params = {param.name: value for param, value in self.extractParamMap().items() if param.name in names}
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
        record_fit(model, self, job, data, sample)
        return model
