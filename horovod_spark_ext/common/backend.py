"""Where a fit's workers run."""

from data_loaders.stored_paths import publish
from horovod_spark_ext.launch.backend import Backend, LocalBackend, SparkBackend
from horovod_spark_ext.launch.failure import WorkerError, WorkerLostError

__all__ = ["Backend", "LocalBackend", "SparkBackend", "WorkerError", "WorkerLostError"]

publish(__name__)
