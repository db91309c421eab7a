"""A hit runs no Spark job, and is never anything but the rows that the frame would give now."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyspark.ml import Estimator, Pipeline
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.feature import SQLTransformer, VectorAssembler
from pyspark.ml.tuning import CrossValidator
from pyspark.sql import functions as F

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.common.util import list_cached_datasets, prepare_data
from horovod_spark_ext.staging import stage
from horovod_spark_ext.staging.stage import stage_frame
from tests.staging.frames import request, rows, staged_rows, staged_url, write_parquet


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "my source" / "part.parquet"
    write_parquet(path, x=[1, 2], y=[3, 4])
    return path


def read(spark, file):
    return spark.read.parquet(str(file.parent))


def test_a_second_fit_runs_no_job_even_with_other_workers_or_column_roles(spark, store, spark_jobs):
    df = spark.createDataFrame([(i, -i) for i in range(10)], ["x", "y"])
    first = staged_url(df, store, "x", labels=("y",), validation=0.3)
    with spark_jobs() as jobs:
        again = staged_url(df, store, "y", "x", validation=0.3, num_processes=8, partitions_per_process=2)
    assert (again, jobs) == (first, [])


def test_a_new_frame_over_unchanged_files_runs_no_job(spark, store, file, spark_jobs):
    first, df = staged_url(read(spark, file).where("x > 0"), store), read(spark, file).where("x > 0")
    with spark_jobs() as jobs:
        assert staged_url(df, store) == first
    assert jobs == []


def test_columns_types_policies_the_split_and_its_seed_are_all_in_the_key(spark, store):
    df = spark.range(0, 20, 1, 1).selectExpr("array(id / 3) x", "id y", "-id z", "id < 5 v", "id < 9 w")
    changes = [
        {"labels": ("y",)},
        {"labels": ("z",)},
        {"float_dtype": "float32"},
        {"pad_to": {"x": 2}},
        {"on_null": 0},
        {"on_null": 1},
        {"validation": "v"},
        {"validation": "w"},
        {"validation": 0.25},
        {"validation": 0.5},
        {"validation": 0.5, "seed": 1},
    ]
    urls = [staged_url(df, store, "x", **change) for change in [{}, *changes]]
    assert len(set(urls)) == len(urls)


def test_a_larger_frame_on_the_same_store_has_its_own_row_count(spark, store):
    for count in (40, 400):
        with stage_frame(spark.range(count), store, request("id")) as data:
            assert data.train.num_rows == count


@pytest.mark.parametrize("same_frame", [True, False])
def test_a_file_rewritten_in_place_with_its_old_size_and_time_is_staged_anew(spark, store, file, same_frame):
    df, before = read(spark, file), file.stat()
    staged_url(df, store)
    write_parquet(file, x=[5, 6], y=[3, 4])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert staged_rows(df if same_frame else read(spark, file), store)["x"] == [5, 6]


def test_a_file_rewritten_under_a_udf_is_noticed_by_the_same_frame(spark, store, file):
    df = read(spark, file).mapInArrow(lambda batches: batches, "x long, y long")
    staged_url(df, store)
    write_parquet(file, x=[5, 6], y=[3, 4])
    assert staged_rows(df, store)["x"] == [5, 6]


def test_an_added_file_reaches_a_new_frame_and_not_the_old_one(spark, store, file):
    old = read(spark, file)
    staged_url(old, store)
    write_parquet(file.with_name("more.parquet"), x=[7], y=[7])
    assert sorted(staged_rows(read(spark, file), store)["x"]) == [1, 2, 7]
    assert staged_rows(old, store)["x"] == [row.x for row in old.collect()] == [1, 2]


def test_rows_read_while_their_file_changed_are_not_reused(spark, store, file, monkeypatch):
    write_frame = stage.write_frame

    def write_and_touch(*args):
        manifest = write_frame(*args)
        os.utime(file, (1, 1))
        return manifest

    monkeypatch.setattr(stage, "write_frame", write_and_touch)
    folder = Path(store.get_localized_path(staged_url(read(spark, file), store))).parent
    assert json.loads((folder / "_manifest.json").read_text())["reusable"] is False


def test_a_replaced_view_and_a_changed_table_are_staged_anew(spark, store):
    for number in (1, 2):
        spark.range(number).createOrReplaceTempView("staging_view")
        assert staged_rows(spark.table("staging_view"), store) == {"id": list(range(number))}
    spark.sql("create table staging_table (x int, p int) using parquet partitioned by (p)")
    try:
        df = spark.table("staging_table")
        for number in (1, 2):
            spark.sql(f"insert into staging_table values (0, {number})")
            now = sorted(row.p for row in df.select("p").collect())
            assert sorted(staged_rows(df, store)["p"]) == now
            assert sorted(staged_rows(spark.table("staging_table"), store)["p"]) == [1, 2][:number]
    finally:
        spark.sql("drop table staging_table")


def test_a_udf_that_reads_something_else_is_run_again_for_a_new_frame(spark, store, tmp_path):
    path = tmp_path / "number"
    lookup = F.udf(lambda _: int(path.read_text()), "int", useArrow=False)
    for number in (1, 2):
        path.write_text(str(number))
        assert staged_rows(spark.range(1).select(lookup("id").alias("n")), store) == {"n": [number]}


def test_a_jdbc_table_is_read_again_for_a_new_frame(spark, store, tmp_path):
    spark._jvm.System.setProperty("derby.stream.error.file", str(tmp_path / "derby.log"))
    table = {"url": "jdbc:derby:memory:staging;create=true", "table": "numbers"}
    for number in (1, 2):
        spark.range(number, number + 1, numPartitions=1).write.jdbc(**table, mode="overwrite")
        assert staged_rows(spark.read.jdbc(**table), store) == {"id": [number]}


def test_the_same_frame_follows_the_clock(spark, store):
    df = spark.range(1).select(F.current_timestamp().alias("t"))
    assert staged_rows(df, store)["t"] < staged_rows(df, store)["t"]


def test_a_setting_that_changes_the_rows_is_followed(spark, store, settings):
    def hour():
        return staged_rows(spark.range(1).selectExpr("hour(timestamp_seconds(id)) h"), store)["h"]

    with settings({"spark.sql.session.timeZone": "Asia/Tokyo"}):
        assert hour() == [9]
    assert hour() == [0]


def test_rows_held_in_sparks_cache_are_served_only_while_spark_holds_them(spark, store, file):
    df = read(spark, file).cache()
    df.count()
    write_parquet(file, x=[5, 6], y=[3, 4])
    assert staged_rows(df, store)["x"] == [1, 2]
    df.unpersist(blocking=True)
    assert staged_rows(df, store)["x"] == staged_rows(read(spark, file), store)["x"] == [5, 6]


def test_frames_over_a_cached_list_match_only_while_they_read_the_same_cache_entry(spark, store, spark_jobs):
    one, other = (spark.createDataFrame([(value, -value)], ["x", "y"]) for value in (1, 2))
    assert staged_url(one.alias("a"), store) != staged_url(one.alias("a"), store)
    # Whether this entry serves `one` too depends on Spark's version.
    lookalike = one.select("*").cache()
    is_served = one.storageLevel.useMemory
    assert (staged_url(one.alias("a"), store) == staged_url(one.alias("a"), store)) == is_served
    lookalike.unpersist()

    url = staged_url(one.cache().selectExpr("x as z"), store)
    with spark_jobs() as jobs:
        assert staged_url(one.selectExpr("x as z"), store) == url
    assert jobs == []
    assert staged_rows(one.selectExpr("y as z"), store) == {"z": [-1]}
    assert staged_rows(other.cache().selectExpr("x as z"), store) == {"z": [2]}
    assert staged_url(one.unpersist().cache().selectExpr("x as z"), store) != url
    spark.catalog.clearCache()


def test_a_cache_key_stands_for_the_rows_but_not_for_the_columns(spark, store, spark_jobs):
    staged_url(spark.sql("select 1 x, 1 y"), store, "x", cache_key="monday")
    later = spark.sql("select 2 x, 2 y")
    with spark_jobs() as jobs:
        assert staged_rows(later, store, "x", cache_key="monday") == {"x": [1]}
    assert jobs == []
    assert staged_rows(later, store, "y", cache_key="monday") == {"y": [2]}
    assert staged_rows(later, store, "x", cache_key="tuesday") == {"x": [2]}


@pytest.mark.parametrize(
    "damage",
    [
        lambda train: shutil.rmtree(train.parents[2]),
        lambda train: next(train.iterdir()).unlink(),
        lambda train: next(train.iterdir()).write_bytes(b"PAR1"),
        lambda train: (train.parent / "_manifest.json").write_text('{"format_ver'),
    ],
    ids=["store deleted", "file deleted", "file truncated", "manifest torn"],
)
def test_a_damaged_dataset_is_staged_anew(spark, store, damage):
    df = spark.range(4)
    damage(Path(store.get_localized_path(staged_url(df, store))))
    assert staged_rows(df, store) == {"id": [0, 1, 2, 3]}
    assert len(list_cached_datasets(store)) == 1


def test_parallel_fits_stage_one_frame_once_and_keep_different_frames_apart(spark, store):
    frames = [spark.createDataFrame([(number,)], ["x"]) for number in (1, 2)] * 3
    together = threading.Barrier(len(frames), timeout=120)

    def fit(df):
        together.wait()
        with (
            prepare_data(1, store, df, ["x"], ["x"]) as dataset_idx,
            stage_frame(df, store, request("x")) as data,
        ):
            together.wait()
            return dataset_idx, data.train_url, rows(data.train)["x"][0]

    with ThreadPoolExecutor(len(frames)) as pool:
        results = list(pool.map(fit, frames))
    assert results == results[:2] * 3
    assert ({idx for idx, _, _ in results}, [x for _, _, x in results[:2]]) == ({0, 1}, [1, 2])
    assert len(list_cached_datasets(store)) == 2


@pytest.mark.release_except("max_cached_datasets")
@pytest.mark.parametrize("limit", ["max_cached_datasets", "max_cached_bytes"])
def test_rows_that_are_only_evaluated_push_out_no_training_set(spark, store, limit):
    def held():
        return sorted(each.train_rows for each in list_cached_datasets(store))

    staged_url(spark.range(0, 30, 1, 1), store)
    size = list_cached_datasets(store)[0].size_bytes
    store = LocalStore(store.prefix_path, **{limit: 1 if limit == "max_cached_datasets" else size})
    for count in (1, 2):
        staged_url(spark.range(0, count, 1, 1), store, for_evaluation=True)
    assert held() == ([2, 30] if limit == "max_cached_datasets" else [30])
    staged_url(spark.range(0, 2, 1, 1), store)
    assert held() == [2]


class _Recorder(Estimator):
    def __init__(self, store):
        super().__init__()
        self.store, self.fits = store, []

    def _fit(self, df):
        with stage_frame(df, self.store, request("id")) as data:
            assert sorted(rows(data.train)["id"]) == sorted(row.id for row in df.collect())
            self.fits.append(data.train_url)
        return SQLTransformer(statement="select 1")


class _Indifferent(Evaluator):
    def _evaluate(self, df):
        return 0.0


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_each_fold_of_a_cross_validator_is_staged_once(spark, store, in_pipeline):
    estimator = recorder = _Recorder(store)
    df = spark.createDataFrame([(i,) for i in range(30)], ["id"])
    if in_pipeline:
        # Every fit then gets a frame object of its own.
        estimator = Pipeline(stages=[VectorAssembler(inputCols=["id"], outputCol="v"), recorder])
    CrossValidator(
        estimator=estimator, estimatorParamMaps=[{}] * 3, evaluator=_Indifferent(), numFolds=2, parallelism=2
    ).fit(df)
    assert [recorder.fits.count(url) for url in dict.fromkeys(recorder.fits)] == [3, 3, 1]
