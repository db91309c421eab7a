"""The import paths that programs written for ``horovod.spark`` use."""
