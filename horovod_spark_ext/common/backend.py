"""Where a fit's workers run."""

from horovod_spark_ext.launch import Backend, LocalBackend, SparkBackend, WorkerError, WorkerLostError

__all__ = ["Backend", "LocalBackend", "SparkBackend", "WorkerError", "WorkerLostError"]
