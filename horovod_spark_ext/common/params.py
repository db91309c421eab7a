"""The parameters that all estimators, and all models, have."""

from horovod_spark_ext.spark_ml.params import EstimatorParams, ModelParams

__all__ = ["EstimatorParams", "ModelParams"]
