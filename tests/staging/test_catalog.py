"""Disk use stays bounded, and what is in use stays."""

import json
from pathlib import Path

import pytest

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.stage import stage_frame
from horovod_spark_ext.stores import access, leases
from tests.staging.frames import request, rows, staged_rows, staged_url


def sizes(store):
    return [dataset.train_rows for dataset in list_cached_datasets(store)]


def test_the_least_recently_used_goes_first(spark, tmp_path):
    store = LocalStore(tmp_path, max_cached_datasets=2)
    for count in (1, 2, 1, 3):
        staged_url(spark.range(count), store)
    assert sizes(store) == [3, 1]


def test_a_dataset_in_use_outlasts_the_limits_and_then_goes(spark, tmp_path):
    store = LocalStore(tmp_path, max_cached_bytes=1)
    with stage_frame(spark.range(1), store, request("id")) as data:
        staged_url(spark.range(2), store)
        assert (delete_cached_datasets(store), sizes(store)) == ([], [1])
        assert rows(data.train) == {"id": [0]}
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_datasets_are_listed_and_deleted_by_name(spark, store):
    staged_url(spark.range(1), store)
    with stage_frame(spark.range(5).selectExpr("id", "id < 2 v"), store, request("id", validation="v")):
        used, free = list_cached_datasets(store)
    assert (used.columns, used.train_rows, used.val_rows, used.in_use, free.in_use) == (
        ("id",),
        3,
        2,
        True,
        False,
    )
    files = Path(store.get_localized_path(used.path)).rglob("*.parquet")
    assert used.size_bytes == sum(file.stat().st_size for file in files)
    assert delete_cached_datasets(store, [free.name]) == [free.name]
    assert (store.exists(free.path), sizes(store)) == (False, [3])
    with pytest.raises(ValueError, match=r"no dataset named '\.\.'"):
        delete_cached_datasets(store, [".."])


def test_a_dataset_leased_in_the_middle_of_its_removal_survives(spark, store, monkeypatch):
    staged_url(spark.range(1), store)
    answers = iter([set(), {list_cached_datasets(store)[0].name}])
    with monkeypatch.context() as patch:
        patch.setattr(leases, "held_names", lambda *_: next(answers))
        assert delete_cached_datasets(store) == []
    assert sizes(store) == [1]


def test_what_a_killed_driver_left_is_removed_and_nothing_else_is(spark, store):
    killed, writing, newer = (f"{digit * 32}-0123abcd" for digit in "012")
    for name in (killed, writing, newer, "the user's folder"):
        access.write_bytes(
            store, f"{catalog.root(store)}/{name}/train/part-00000-000-0123456789ab.parquet", b""
        )
    store.write_text(f"{catalog.root(store)}/{newer}/_manifest.json", json.dumps({"format_version": 99}))
    with catalog.lease(store, writing):
        staged_url(spark.range(1), store)
    left = [
        store.exists(f"{catalog.root(store)}/{name}")
        for name in (killed, writing, newer, "the user's folder")
    ]
    assert left == [False, True, True, True]


def test_a_dataset_that_the_frame_reads_is_not_evicted_under_it(spark, tmp_path):
    store = LocalStore(tmp_path, max_cached_datasets=1)
    df = spark.read.parquet(staged_url(spark.range(2), store)).selectExpr("id + 1 id")
    # Spark reads a folder's files in an order of its own.
    assert sorted(staged_rows(df, store)["id"]) == [1, 2]
    assert df.count() == 2
