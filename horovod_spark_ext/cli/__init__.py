"""The `horovod-spark-ext` command."""
