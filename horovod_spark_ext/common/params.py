"""The parameters that all estimators, and all models, have."""

from data_loaders.stored_paths import publish
from horovod_spark_ext.spark_ml.params import EstimatorParams, ModelParams

__all__ = ["EstimatorParams", "ModelParams"]

publish(__name__)
