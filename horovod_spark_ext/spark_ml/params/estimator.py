"""The parameters that all estimators share, and the settings that follow from several of them."""

from __future__ import annotations

from typing import Any

from pyspark.sql import DataFrame

from data_loaders.reading.transformation import Step
from horovod_spark_ext.runtime.edited_code import describe_function
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.params.columns import ColumnParams
from horovod_spark_ext.spark_ml.params.reading import ReadingParams
from horovod_spark_ext.spark_ml.params.training import ObjectiveParams, ScheduleParams
from horovod_spark_ext.spark_ml.params.workers import RecoveryParams, WorkerParams
from horovod_spark_ext.training.classes import WEIGHT_COLUMN, EncodeLabel, add_unit_weights
from horovod_spark_ext.training.early_stopping import DEFAULT_MONITOR, EarlyStopping, mode_of

WORKERS = ("num_proc", "backend")
# The user's classes for making batches. Whoever only scores with a saved model need not have them.
_LOADING = ("data_loader_class", "data_module")
# These say where the fit ran. A model has them only in the process that fitted it.
SURROUNDINGS = (
    "store",
    *WORKERS,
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
_UNSCALED = ("learning_rate", "optimizer_fn", "train_fn")
# With another value for one of these, an epoch's metrics cannot be compared with those of an earlier fit.
_SHAPE_METRICS = ("loss_weights", "sample_weight_col", "validation_steps_per_epoch", "on_null", "pad_to")


class EstimatorParams(
    ReadingParams, ScheduleParams, RecoveryParams, WorkerParams, ObjectiveParams, ColumnParams
):
    """The parameters of every estimator."""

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
        objective += map(describe_function, functions)
        return EarlyStopping(monitor, mode, self.getPatience(), repr(objective))

    def _has_chosen_workers(self) -> bool:
        return self.getNumProc() is not None or self.getBackend() is not None

    def getMetrics(self) -> Any:
        """Get ``metrics``: what to measure besides the loss."""
        metrics = self.getOrDefault("metrics")
        return [] if metrics is None else metrics

    def _batch_sizes(self) -> tuple[int, int]:
        return self.getBatchSize(), self.getValBatchSize() or self.getBatchSize()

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
        return self._given(*filter(self.hasParam, (*SURROUNDINGS, "backend_env")))

    def _validation_values(self) -> dict[str, Any]:
        """The parameters that decide what validation computes. The model saves them, as ``_validation``."""
        ours = ("data_loaders.", "horovod_spark_ext.")
        own = [name for name, cls in self._given(*_LOADING).items() if not cls.__module__.startswith(ours)]
        values = self._given("label_shapes", "sample_weight_col", "class_weight")
        return values | {"batch_size": self._batch_sizes()[1], "loaded_by": own}
