"""The parameters that the estimators share, and those that their models share, by purpose."""

from data_loaders.stored_paths import publish
from horovod_spark_ext.spark_ml.params.columns import ColumnParams
from horovod_spark_ext.spark_ml.params.estimator import EstimatorParams
from horovod_spark_ext.spark_ml.params.model import ModelParams, ProcessLocal
from horovod_spark_ext.spark_ml.params.reading import ReadingParams
from horovod_spark_ext.spark_ml.params.training import ObjectiveParams, ScheduleParams
from horovod_spark_ext.spark_ml.params.workers import RecoveryParams, WorkerParams

__all__ = [
    "ColumnParams",
    "EstimatorParams",
    "ModelParams",
    "ObjectiveParams",
    "ProcessLocal",
    "ReadingParams",
    "RecoveryParams",
    "ScheduleParams",
    "WorkerParams",
]

# A pickled parameter names the class that declares it.
publish(__name__)
