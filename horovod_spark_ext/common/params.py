"""The parameters that all estimators, and all models, have."""

from horovod_spark_ext.spark_ml.model_params import ModelParams
from horovod_spark_ext.spark_ml.params import EstimatorParams

__all__ = ["EstimatorParams", "ModelParams"]
