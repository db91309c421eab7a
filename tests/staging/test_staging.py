"""One evaluation of the frame, into plain Parquet, split as asked."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from horovod_spark_ext.common.util import list_cached_datasets
from horovod_spark_ext.staging import writer
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.plan import for_arrow
from horovod_spark_ext.staging.request import ColumnSpec
from horovod_spark_ext.staging.stage import stage_frame
from horovod_spark_ext.staging.writer import validation_rows
from horovod_spark_ext.stores import access
from tests.staging.frames import request, rows, staged_rows, staged_url


def staged_files(store):
    return [path for path in Path(store.get_localized_path(store.prefix_path)).rglob("*") if path.is_file()]


def test_a_fraction_splits_the_rows_between_two_folders_of_plain_parquet(spark, store):
    df = spark.createDataFrame(
        [(Vectors.dense(i, -i), i / 2, i, "x") for i in range(100)], ["v", "s", "y", "z"]
    )
    with stage_frame(df, store, request("v", "s", labels=("y",), validation=0.2)) as data:
        train, val = rows(data.train), rows(data.val)
        by_spark = spark.read.parquet(data.train_url).collect()
    assert sorted(train["y"] + val["y"]) == list(range(100))
    assert 18 <= len(val["y"]) <= 22
    assert sorted(map(tuple, by_spark), key=lambda row: row[2]) == [([y, -y], y / 2, y) for y in train["y"]]
    assert val["v"] == [[y, -y] for y in val["y"]]


def test_the_frame_is_evaluated_once_in_one_stage_and_never_row_by_row(spark, store, spark_jobs):
    evaluated = spark.sparkContext.accumulator(0)

    def count(batches):
        for batch in batches:
            evaluated.add(batch.num_rows)
            yield batch

    df = spark.range(50, numPartitions=3).mapInArrow(count, "id long")
    with spark_jobs() as jobs:
        staged_url(df, store, validation=0.3)
    assert evaluated.value == 50
    assert [len(spark.sparkContext.statusTracker().getJobInfo(job).stageIds) for job in jobs] == [1]
    executions = spark._jsparkSession.sharedState().statusStore().executionsList()
    plan = executions.last().physicalPlanDescription()
    assert "MapInArrow" in plan
    assert "Exchange" not in plan
    assert "EvalPython" not in plan


def test_a_vector_from_a_udf_is_made_once_though_staging_reads_two_of_its_fields(spark, store):
    made = spark.sparkContext.accumulator(0)

    def vector(number):
        made.add(1)
        return Vectors.dense([number, 1])

    df = spark.range(50).withColumn("x", F.udf(vector, VectorUDT(), useArrow=False)("id"))
    with stage_frame(df, store, request("x")) as data:
        assert data.train.num_rows == made.value == 50


def test_no_null_list_of_indices_goes_to_arrow_and_a_null_vector_stays_null(spark):
    vectors = [(Vectors.dense([1, 2]),), (Vectors.sparse(2, [1], [3]),), (None,)]
    df = spark.createDataFrame(vectors, StructType().add("x", VectorUDT()))
    sent = [row[0] and tuple(row[0]) for row in df.select(for_arrow(df.x, VectorUDT())).collect()]
    assert sent == [(1, None, [], [1, 2]), (0, 2, [1], [3]), None]


def test_partitions_per_process_limits_the_files_and_does_not_change_the_split(spark, store):
    held_out = []
    for most in (1, 3):
        df = spark.range(60, numPartitions=6)
        asked = request("id", validation=0.5, partitions_per_process=most, cache_key=str(most))
        with stage_frame(df, store, asked) as data:
            assert len(data.train.paths) == most
            held_out.append(sorted(rows(data.val)["id"]))
    assert held_out[0] == held_out[1]


@given(st.floats(0.01, 0.99), st.integers(0, 500), st.integers(0, 2**20), st.integers(-5, 2**70))
def test_a_partitions_validation_share_is_right_to_two_rows_at_any_batch_size(
    fraction, count, partition, seed
):
    ids = (partition << 33) + np.arange(count)
    chosen = validation_rows(ids, fraction, seed)
    assert abs(chosen.sum() - fraction * count) <= 2
    in_batches = [validation_rows(part, fraction, seed) for part in np.array_split(ids, 3)]
    assert np.array_equal(np.concatenate(in_batches), chosen)


def test_every_row_is_equally_likely_to_be_held_out():
    chances = np.mean([validation_rows(np.arange(20), 0.3, seed) for seed in range(2000)], axis=0)
    np.testing.assert_allclose(chances, 0.3, atol=0.04)


@pytest.mark.parametrize("flag", ["id % 5 = 0", "if(id % 5 = 0, 0.5, 0)"])
def test_a_validation_column_chooses_the_rows_and_is_not_stored(spark, store, flag):
    df = spark.range(10).withColumn("Held", F.expr(flag))
    with stage_frame(df, store, request("id", validation="held")) as data:
        assert (rows(data.train), rows(data.val)) == ({"id": [1, 2, 3, 4, 6, 7, 8, 9]}, {"id": [0, 5]})
        assert pq.read_schema(data.val.paths[0]).names == ["id"]


def test_empty_partitions_make_no_files(spark, store):
    with stage_frame(spark.range(2, numPartitions=5), store, request("id")) as data:
        assert (rows(data.train), len(data.train.paths), data.val) == ({"id": [0, 1]}, 2, None)


@pytest.mark.parametrize(
    ("features", "keywords", "message"),
    [
        (["amont"], {}, "feature_cols names the column 'amont'.*Did you mean 'amount'"),
        (["id"], {"labels": ("y",)}, "label_cols names the column 'y'"),
        (["id"], {"sample_weight_col": "w"}, "sample_weight_col names the column 'w'"),
        (["id"], {"validation": "v"}, "validation names the column 'v'"),
        (["id"], {"validation": "text"}, "'text' of type string. It must be boolean or numeric"),
        (["id"], {"validation": 1.0}, r"fraction in \[0, 1\).*got 1.0"),
        (["id"], {"validation": 2}, "got 2"),
        (["id"], {"validation": -0.1}, "got -0.1"),
        (["id"], {"pad_to": {"id": 3}}, "Only arrays and vectors are padded"),
        (["id"], {"column_dtypes": {"di": "int8"}}, "column_dtypes names the column 'di'"),
        (["text"], {"column_dtypes": {"text": "int8"}}, "column_dtypes.*'text'.*string"),
        (["pairs"], {}, "'pairs' has type map<int,int>"),
        (["twice"], {}, "has 2 that match"),
    ],
)
def test_what_the_schema_shows_is_refused_before_any_job(
    spark, store, spark_jobs, features, keywords, message
):
    df = spark.sql("select 1 id, 2 amount, 'a' text, map(1, 2) pairs, 1 twice, 2 twice")
    with spark_jobs() as jobs, pytest.raises(ValueError, match=message):
        staged_url(df, store, *features, **keywords)
    assert (jobs, staged_files(store)) == ([], [])


def test_what_is_not_a_batch_frame_is_named(spark, store):
    with pytest.raises(TypeError, match=r"pandas.*fit_on_parquet"):
        staged_url(spark.range(1).toPandas(), store, "id")
    with pytest.raises(ValueError, match="streaming"):
        staged_url(spark.readStream.format("rate").load(), store, "value")


@pytest.mark.parametrize(
    ("query", "validation", "message"),
    [
        ("select * from range(5) where false", None, "The DataFrame is empty"),
        ("select * from range(5) where id < 0", 0.5, "The DataFrame is empty"),
        ("select * from range(3)", 1e-9, "leaves the validation set empty: it got none of 3 rows"),
        ("select id, true v from range(3)", "v", "leaves the training set empty"),
        ("select id, nullif(id - 1, 1) v from range(5)", "v", "'v' has 2 null or negative values in 5 rows"),
    ],
)
def test_an_empty_frame_or_split_is_named_and_leaves_no_files(spark, store, query, validation, message):
    with pytest.raises(ValueError, match=message):
        staged_url(spark.sql(query), store, "id", validation=validation)
    assert staged_files(store) == []


def test_a_job_that_fails_leaves_no_dataset(spark, store):
    df = spark.range(4, numPartitions=4).selectExpr("if(id < 3, id, raise_error('bad row')) id")
    with pytest.raises(PySparkException, match="bad row"):
        staged_url(df, store, num_processes=1, partitions_per_process=1)
    assert (list_cached_datasets(store), staged_files(store)) == ([], [])


def test_files_of_attempts_that_did_not_report_are_not_part_of_the_dataset(spark, store):
    root = store.get_localized_path(catalog.root(store))

    def leave_a_file(batches):
        [folder] = Path(root).glob("*-*")
        (folder / "train").mkdir(exist_ok=True)
        name = f"part-{TaskContext.get().partitionId():05d}-000-0123456789ab.parquet"
        (folder / "train" / name).write_text("torn")
        yield from batches

    url = staged_url(spark.range(4).mapInArrow(leave_a_file, "id long"), store)
    assert pq.read_table(store.get_localized_path(url))["id"].to_pylist() == [0, 1, 2, 3]


def test_a_task_that_outlives_its_job_takes_its_files_with_it(store):
    folder = f"{store.prefix_path}/dataset"
    access.write_bytes(store, f"{folder}/{writer.OPEN_MARKER}", b"")

    def batches():
        yield pa.record_batch({"id": [1]})
        access.delete(store, f"{folder}/{writer.OPEN_MARKER}")

    job = writer.WriteJob(store, folder, (ColumnSpec("id", pa.int64(), 0),), request("id"))
    with pytest.raises(FileNotFoundError, match="no longer being staged"):
        list(writer.write_partition(job, batches()))
    assert staged_files(store) == []


def test_the_manifest_has_a_version_is_written_last_and_describes_the_row_groups(spark, store):
    df = spark.range(0, 1200, 1, 1).select(F.array_repeat("id", 1000).alias("a"))
    folder = Path(store.get_localized_path(staged_url(df, store))).parent
    manifest = json.loads((folder / "_manifest.json").read_text())
    [file] = manifest["files"]
    path = folder / "train" / file["name"]
    footer = pq.read_metadata(path)
    assert manifest["format_version"] == 3
    assert os.path.getmtime(path) <= os.path.getmtime(folder / "_manifest.json")
    assert file["row_group_rows"] == [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
    assert sum(file["row_group_rows"]) == 1200
    assert max(file["row_group_rows"]) * 8000 <= writer.ROW_GROUP_BYTES


def test_large_arrow_types_and_small_batches_give_the_same_rows(spark, store, settings):
    df = spark.range(5).selectExpr("string(id) s", "array(binary(string(id))) b")
    arrow = "spark.sql.execution.arrow"
    with settings({f"{arrow}.useLargeVarTypes": "true", f"{arrow}.maxRecordsPerBatch": "1"}):
        assert staged_rows(df, store) == {"s": list("01234"), "b": [[b"%d" % i] for i in range(5)]}
