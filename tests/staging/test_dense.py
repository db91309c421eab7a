"""Staging sparse vectors as plain lists."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F

from horovod_spark_ext.staging import conform
from horovod_spark_ext.staging.request import ColumnSpec
from tests.staging.frames import staged_rows, staged_url

VECTORS = [Vectors.sparse(3, [2], [5]), Vectors.dense(1, 2, 3), None, Vectors.sparse(3, [], [])]


def test_dense_vectors_are_lists_and_never_share_a_cache_entry_with_sparse_ones(spark, store):
    df = spark.createDataFrame(list(zip(VECTORS)), ["v"]).coalesce(1)
    as_structs, as_lists = (
        pq.read_table(staged_url(df, store, on_null=7, reads_folders=flag))["v"] for flag in (False, True)
    )
    assert pa.types.is_struct(as_structs.type)
    assert as_lists.to_pylist() == [[0, 0, 5], [1, 2, 3], [7, 7, 7], [0, 0, 0]]


@pytest.mark.spark_version
def test_computed_vectors_are_made_once_and_keep_their_nulls_and_their_places(spark, store):
    calls, vectors = spark.sparkContext.accumulator(0), VECTORS

    def vector(row):
        calls.add(1)
        return vectors[row]

    make = F.udf(vector, VectorUDT(), useArrow=False)
    df = spark.range(4, numPartitions=1).select(make("id").alias("v"), "id", make(3 - F.col("id")).alias("w"))
    rows = staged_rows(df, store, on_null=7)
    expected = [[0, 0, 5], [1, 2, 3], [7, 7, 7], [0, 0, 0]]
    assert rows == {"v": expected, "id": [0, 1, 2, 3], "w": expected[::-1]}
    assert calls.value == 8


def test_wide_vectors_are_written_out_a_few_rows_at_a_time():
    spec = ColumnSpec("v", pa.float64(), 1, is_vector=True, dense=True)
    cells = [{"type": 0, "size": 1 << 21, "indices": [row], "values": [1.0]} for row in range(5)]
    batch = pa.record_batch([pa.array(cells, spec.stored_type(sparse=True))], ["v"])
    pieces = [piece.column(0) for piece in conform.with_dense_vectors([batch], [spec])]
    assert list(map(len, pieces)) == [2, 2, 1]
    ones = [np.flatnonzero(row.values.to_numpy()).tolist() for piece in pieces for row in piece]
    assert ones == [[0], [1], [2], [3], [4]]
