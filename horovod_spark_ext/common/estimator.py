"""The base classes of the estimators and their models."""

from data_loaders.stored_paths import publish
from horovod_spark_ext.spark_ml.estimator import HorovodEstimator
from horovod_spark_ext.spark_ml.model import HorovodModel

__all__ = ["HorovodEstimator", "HorovodModel"]

publish(__name__)
