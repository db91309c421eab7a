"""From a Spark DataFrame to a PyTorch loader or a `tf.data.Dataset`."""

from data_loaders.petastorm.spark.spark_dataset_converter import SparkDatasetConverter, make_spark_converter

__all__ = ["SparkDatasetConverter", "make_spark_converter"]
