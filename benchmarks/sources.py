"""Writes the data that all contenders read. The label is the first feature less the second."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks import reading, trial
from benchmarks.workloads import SAMPLE_ROWS, WORKLOADS, Workload

FEW_ROWS = (SAMPLE_ROWS, 1600)  # For a transform that is too slow for all.
IMAGES, IMAGE_SIDE = 10_000, 128
_SPARSE_ENTRIES = 20
_SHOPS, _SHOP_FEATURES = 1000, 9


def frame(data: str, name: str, folder: str) -> dict[str, Any]:
    spark, workload = trial.session(), WORKLOADS[name]
    if workload.layout == "derived":
        return _events_and_shops(spark, workload, f"{data}/{name}")
    for rows in FEW_ROWS:
        _frame(spark, workload, rows, 2).write.parquet(f"{data}/{name}-{rows}", mode="overwrite")
    _frame(spark, workload, workload.rows, 8).write.parquet(f"{data}/{name}")
    return {}


def arrays(data: str, name: str, folder: str) -> dict[str, Any]:
    df = trial.session().read.parquet(f"{data}/{name}")
    df.withColumn("features", vector_to_array("features", "float32")).write.parquet(f"{data}/{name}-arrays")
    return {}


def files(data: str, name: str, folder: str) -> dict[str, Any]:
    """Plain Parquet for the loaders."""
    if name == "images":
        _images(Path(data, name).as_uri())
    else:
        table = reading.scalars(100_000) if name == "scalar-files" else reading.vectors(10_000)
        # One row group a file. Petastorm copies its whole buffer for each, so small ones would be unfair.
        reading.write_files(Path(data, name), table, 30, len(table))
    return {}


def _frame(spark: SparkSession, workload: Workload, rows: int, parts: int) -> DataFrame:
    ids = spark.range(rows, numPartitions=parts)
    if workload.layout == "sparse":
        made = functions.udf(partial(_sparse, workload.width), VectorUDT(), useArrow=False)
        first = functions.udf(lambda vector: float(vector[0] - vector[1]), "double", useArrow=False)
        return ids.select(made("id").alias("features")).withColumn("label", first("features"))
    df = ids.mapInArrow(partial(_dense, workload.width), "features array<double>, label double")
    if workload.layout == "scalars":
        return df.select(*(df.features[n].alias(name) for n, name in enumerate(workload.columns)), "label")
    return df.withColumn("features", array_to_vector("features"))


def _events_and_shops(spark: SparkSession, workload: Workload, path: str) -> dict[str, Any]:
    """Two tables that share the features. A tenth of the shops is closed, which leaves `workload.rows`."""
    own = workload.width - _SHOP_FEATURES
    events = _frame(spark, Workload(0, own, 0, "scalars"), workload.rows * 10 // 9, 8)
    events.withColumn("shop", functions.monotonically_increasing_id() % _SHOPS).write.parquet(
        f"{path}/events"
    )
    features = (functions.randn(n).alias(f"c{n}") for n in range(own, workload.width))
    shops = spark.range(_SHOPS).selectExpr("id as shop", "id % 10 > 0 as is_open").select("*", *features)
    shops.write.parquet(f"{path}/shops")
    return {}


def _dense(width: int, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        x = np.random.default_rng(batch["id"][0].as_py()).standard_normal((len(batch), width))
        lists = pa.ListArray.from_arrays(np.arange(len(x) + 1, dtype=np.int32) * width, x.ravel())
        yield pa.RecordBatch.from_arrays([lists, pa.array(x[:, 0] - x[:, 1])], ["features", "label"])


def _sparse(width: int, row: int) -> Any:
    generator = np.random.default_rng(row)
    indices = np.unique([0, 1, *generator.integers(width, size=_SPARSE_ENTRIES - 2)])
    return Vectors.sparse(width, indices, generator.standard_normal(len(indices)))


def _images(url: str) -> None:
    """A Petastorm dataset of JPEG files: blocks of random colours."""
    from pyspark.sql.types import LongType

    from data_loaders.petastorm.codecs import CompressedImageCodec, ScalarCodec
    from data_loaders.petastorm.etl.dataset_metadata import materialize_dataset
    from data_loaders.petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row

    fields = [
        UnischemaField("label", np.int64, (), ScalarCodec(LongType())),
        UnischemaField("image", np.uint8, (IMAGE_SIDE, IMAGE_SIDE, 3), CompressedImageCodec("jpeg")),
    ]
    spark, schema, generator = trial.session(), Unischema("Images", fields), np.random.default_rng(0)
    blocks = generator.integers(256, size=(IMAGES, IMAGE_SIDE // 8, IMAGE_SIDE // 8, 3), dtype=np.uint8)
    rows = [
        dict_to_spark_row(schema, {"label": number, "image": each.repeat(8, 0).repeat(8, 1)})
        for number, each in enumerate(blocks)
    ]
    with materialize_dataset(spark, url, schema, row_group_size_mb=4):
        spark.createDataFrame(rows, schema.as_spark_schema()).write.parquet(url)
