"""A run whose dataset was deleted gets the files again in which it has its position."""

import json

import pytest

from horovod_spark_ext.common.util import delete_cached_datasets
from horovod_spark_ext.staging.stage import stage_frame
from tests.staging.frames import request

pytestmark = pytest.mark.release

# What the last release before Manifest.most_tasks wrote for the frame below.
EARLIER = (12797, 11203)


def staged(df, store, **keywords):
    """The row groups of the training set, and what a run would record of it."""
    with stage_frame(df, store, request(*df.columns, **keywords)) as data:
        return data.train.row_group_rows, json.loads(json.dumps(data.staged))


@pytest.mark.parametrize("how", ["resumed", "continued"])
@pytest.mark.parametrize("is_staged_by_another_fit", [False, True])
def test_another_number_of_workers_writes_the_same_files(spark, store, is_staged_by_another_fit, how):
    df = spark.range(0, 40, 1, 4)
    groups, recorded = staged(df, store, num_processes=1, partitions_per_process=1)
    delete_cached_datasets(store)
    if is_staged_by_another_fit:
        assert staged(df, store, num_processes=2, partitions_per_process=1)[0] == (20, 20)
    assert (
        staged(df, store, num_processes=4, partitions_per_process=1, **{how: recorded})[0] == groups == (40,)
    )


def test_a_continued_run_stages_other_rows_for_its_present_workers(spark, store):
    _, recorded = staged(spark.range(8), store, partitions_per_process=1)
    asked = {"num_processes": 2, "partitions_per_process": 1, "continued": recorded}
    assert staged(spark.range(0, 40, 1, 4), store, **asked)[0] == (20, 20)


def test_a_run_of_an_earlier_release_gets_that_releases_row_groups(spark, store, tmp_path):
    rows = spark.range(0, 30_000, 1, 1).selectExpr("id", "array_repeat(double(id), int(id % 80)) x")
    rows.write.parquet(path := str(tmp_path / "rows"))
    df, settings = spark.read.parquet(path), {"validation": 0.2, "allow_ragged": True}
    groups, recorded = staged(df, store, **settings)
    del recorded["most_tasks"]
    for _ in range(2):  # The run may be interrupted again.
        delete_cached_datasets(store)
        earlier, recorded = staged(df, store, resumed=recorded, **settings)
        assert earlier == EARLIER != groups
