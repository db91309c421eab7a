"""Names that `horovod.spark` programs compare with."""

ARRAY = "array"
CUSTOM_SPARSE = "custom_sparse_format"
NOCHANGE = "nochange"

PETASTORM_HDFS_DRIVER = "libhdfs"
