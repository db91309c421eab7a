"""Values of `intermediate_format` in column metadata, and the HDFS driver's name."""

from horovod_spark_ext.staging.metadata import ARRAY, CUSTOM_SPARSE, NOCHANGE, PETASTORM_HDFS_DRIVER

__all__ = ["ARRAY", "CUSTOM_SPARSE", "NOCHANGE", "PETASTORM_HDFS_DRIVER"]
