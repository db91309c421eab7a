"""The base class of a ``data_module`` for the Keras and PyTorch estimators."""

from data_loaders.stored_paths import publish
from horovod_spark_ext.training.data_module import DataModule

__all__ = ["DataModule"]

publish(__name__)
