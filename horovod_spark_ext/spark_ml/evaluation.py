"""``model.evaluate``: a run of the estimator's validation alone, on the parameters that the model kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pyspark.sql import Column, DataFrame, functions, types

from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.spark_ml.batching import WorkerBatches
from horovod_spark_ext.spark_ml.declaration import options_of
from horovod_spark_ext.spark_ml.params import ColumnParams, ModelParams
from horovod_spark_ext.spark_ml.planning import Planning, Sample, random_state_kept, sample_of
from horovod_spark_ext.spark_ml.reporting import reporting
from horovod_spark_ext.spark_ml.retries import Trainer
from horovod_spark_ext.staging.plan import check_frame, is_vector
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.staging.stage import stage_frame
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import without_runs
from horovod_spark_ext.training.job import Job

_WORKERS = ("num_proc", "backend")
# The user's classes for making batches. Whoever only scores with a saved model need not have them.
_LOADING = ("data_loader_class", "data_module")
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
    *_LOADING,
    "continuous_cols",
    "categorical_cols",
)
_OBJECTIVE = ("batch_size", "loss", "loss_weights", "metrics", "sample_weight_col", "label_shapes")
_KEYWORDS = (*_OBJECTIVE, *_SURROUNDINGS, "on_null", "cache_key")
_LOADED_BY = "loaded_by"


class ProcessLocal(dict[str, Any]):
    """A dict that is empty after pickling, for values that may hold credentials or open files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class Evaluating(Planning):
    """The part of an estimator that its model's ``evaluate`` runs on."""

    def _evaluator(self, job: Job, sample: Sample | None) -> Trainer:
        """What each worker runs to validate once. The outcome's history is the metrics."""
        raise NotImplementedError(f"{type(self).__name__} cannot evaluate a model.")

    def _validation_values(self) -> dict[str, Any]:
        """The parameters that decide what validation computes, and that the model has no other place for."""
        return self._given("label_shapes", "sample_weight_col")


def evaluate(
    estimator: Evaluating, dataset: DataFrame, check: Callable[[PreparedData], None], *, by_position: bool
) -> dict[str, float]:
    """Validate the estimator's ``model`` on every row, as a fit would. No run is kept.

    ``check`` may refuse the staged rows. ``by_position`` is the fitted model's ``_by_position``.
    """
    check_frame(dataset)
    estimator._check_shared_params()
    with without_secrets(estimator.getStore()):
        backend, store = estimator._backend_and_store(dataset.sparkSession, must_last=False)
        # The result is the same on any number of workers, so every slot may take part.
        batching = WorkerBatches(*estimator._batch_sizes(), scales_lr=False)
        attempts, env = estimator._checked_cluster(dataset.sparkSession, backend, store, batching)
        run = Run.begin(without_runs(store), defaults.unique_name("evaluation"), estimator._framework, "", 0)
        request = replace(estimator._request(attempts.workers), for_evaluation=True)
        with stage_frame(dataset, store, request) as staged:
            check(staged)
            data = replace(staged, val=staged.train, val_url=staged.train_url)

            def job_for(run: Run, workers: int) -> Job:
                return replace(estimator._job(run, workers, data, batching), by_position=by_position)

            job = job_for(run, attempts.workers)
            with random_state_kept():
                evaluator = estimator._evaluator(job, None if job.has_custom_batches else sample_of(job))
            with reporting(run, attempts.backend, estimator.getVerbose()) as listen:
                outcome = attempts.train(evaluator, run, job_for, env, listen)
    return dict(outcome.history)


def surroundings_of(estimator: Evaluating) -> ProcessLocal:
    """The parameters that say where the fit ran. The model has them only in this process."""
    return ProcessLocal(estimator._given(*_SURROUNDINGS, *filter(estimator.hasParam, ["backend_env"])))


def validation_of(estimator: Evaluating) -> dict[str, Any]:
    """The parameters that decide what the fit's validation computed. They are saved with the model."""
    own = [name for name, cls in estimator._given(*_LOADING).items() if not _is_ours(cls)]
    return {**estimator._validation_values(), "batch_size": estimator._batch_sizes()[1], _LOADED_BY: own}


def values_for(
    model: ModelParams, surroundings: Mapping[str, Any], params: Mapping[str, Any]
) -> dict[str, Any]:
    """An estimator's keywords for evaluating ``model``, with the user's ``params`` on top."""
    if unknown := [name for name in params if name not in _KEYWORDS]:
        raise TypeError(f"evaluate has no parameter {unknown[0]!r}. It takes {', '.join(_KEYWORDS)}.")
    own = {"model": "model", "feature_cols": "feature_columns", "label_cols": "label_columns"}
    if missing := [name for name in own.values() if model.getOrDefault(name) is None]:
        raise ValueError(f"{type(model).__name__} needs {' and '.join(missing)} to evaluate a frame.")
    own |= {name: name for name in options_of(ColumnParams) if model.isSet(name)}
    values = {name: model.getOrDefault(source) for name, source in own.items()}
    values |= {**(model.getOrDefault("_validation") or {}), **surroundings, "shuffle": False}
    if params.keys() & _WORKERS:
        values |= dict.fromkeys((*_WORKERS, "min_num_proc"))
    values |= params
    if lacking := [name for name in values.pop(_LOADED_BY, ()) if name not in values]:
        raise ValueError(
            f"The model was trained with a {lacking[0]} of your own, which is not saved with it. Pass it to "
            f"evaluate, or pass {lacking[0]}=None to read the rows as they are."
        )
    return values


def own_loaders(model: ModelParams) -> list[str]:
    """The parameters of the fit that held a class of the user's for making batches."""
    return list((model.getOrDefault("_validation") or {}).get(_LOADED_BY, ()))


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


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith(("data_loaders.", "horovod_spark_ext."))
