"""Staging into stores that are not a plain local folder."""

import logging
import os
import pickle
import re
import socket

import pytest

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets, prepare_data
from horovod_spark_ext.staging.stage import open_parquet, stage_frame
from horovod_spark_ext.staging.store_checks import check_credentials
from tests.staging.frames import request, rows, staged_rows, staged_url, write_parquet
from tests.stores.requests import requests_of
from tests.stores.sequential_fs import TOKEN, SequentialStore


@pytest.mark.parametrize("scheme", ["s3a", "sequential"])
def test_options_reach_executors_and_readers_and_stay_out_of_logs_and_files(
    spark, s3, tmp_path, spark_jobs, caplog, scheme
):
    caplog.set_level(logging.DEBUG, "horovod_spark_ext")
    store, secret = SequentialStore(tmp_path), TOKEN
    if scheme == "s3a":
        store = Store.create(s3.folder().replace("s3", "s3a", 1), storage_options=s3.storage_options)
        secret = s3.storage_options["secret"]
    df, asked = spark.range(6).selectExpr("id", "id < 2 v"), request("id", validation="v", verbose=1)
    with stage_frame(df, store, asked) as data:
        on_a_worker = pickle.loads(pickle.dumps(data.train))
        assert (rows(on_a_worker), rows(data.val)) == ({"id": [2, 3, 4, 5]}, {"id": [0, 1]})
    with spark_jobs() as jobs, stage_frame(df, store, asked) as again:
        assert again.train_url == data.train_url
    assert jobs == []
    with open_parquet(store, request("id"), train_path=data.val_url) as existing:
        assert rows(existing.train) == {"id": [0, 1]}

    root = store.get_localized_path(store.prefix_path)
    written = b"".join(map(store.fs.cat_file, store.fs.find(root))).decode("latin-1")
    assert "Staged 4 training and 2 validation rows" in caplog.text
    assert secret not in written + caplog.text + repr(data) + repr(list_cached_datasets(store))
    assert len(delete_cached_datasets(store)) == 1
    assert store.fs.find(root) == []


def test_a_cache_hit_on_s3_takes_few_requests_and_still_notices_a_lost_file(spark, s3):
    store, df = Store.create(s3.folder(), storage_options=s3.storage_options), spark.range(4)
    url = staged_url(df, store)
    with requests_of(store) as requests:
        assert staged_url(df, store) == url
    assert len(requests) <= 8
    store.fs.rm_file(store.fs.ls(url)[0])
    assert staged_url(df, store) != url


def test_a_bucket_store_copies_to_its_own_path_and_reads_local_parquet(spark, s3, tmp_path):
    store = Store.create(s3.folder(), train_path=s3.folder(), storage_options=s3.storage_options)
    with prepare_data(1, store, spark.range(3), ["id"], ["id"]) as idx:
        assert store.get_parquet_dataset(store.get_train_data_path(idx)).read()["id"].to_pylist() == [0, 1, 2]
    with open_parquet(store, request("x"), train_path=write_parquet(tmp_path / "a.parquet", x=[1])) as data:
        assert rows(data.train) == {"x": [1]}


def test_a_store_that_executors_cannot_see_is_named_with_the_host(spark):
    store = Store.create("memory://only-in-the-driver")
    with pytest.raises(
        ValueError, match=f"host '{re.escape(socket.gethostname())}' cannot see {store.prefix_path}"
    ):
        staged_url(spark.range(2), store)
    assert store.fs.find("only-in-the-driver") == []


def test_a_store_path_is_text(spark, tmp_path):
    store = Store.create(tmp_path / "a b%20[1]*#é=1")
    assert staged_rows(spark.range(2), store) == {"id": [0, 1]}


@pytest.fixture
def no_aws_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if re.match("AWS_(?!EC2_METADATA)", name)]:
        monkeypatch.delenv(name)


@pytest.mark.usefixtures("no_aws_credentials")
def test_credentials_that_only_hadoop_has_are_explained(spark, s3, tmp_path):
    endpoint = {"endpoint_url": s3.storage_options["endpoint_url"]}
    store, hadoop = Store.create(s3.folder(), storage_options=endpoint), spark._jsc.hadoopConfiguration()
    message = r"Hadoop's configuration \(fs.s3a.access.key\).*storage_options=\{\"key\""
    check_credentials(spark, store)
    hadoop.set("fs.s3a.access.key", "hadoops-own-key")
    try:
        with pytest.raises(ValueError, match=message) as caught:
            staged_url(spark.range(1), store)
        assert "hadoops-own-key" not in str(caught.value)
        local = Store.create(tmp_path, storage_options=endpoint)
        with (
            pytest.raises(ValueError, match=message),
            open_parquet(local, request("x"), train_path=s3.folder()),
        ):
            pass
        check_credentials(spark, Store.create(s3.folder(), storage_options=s3.storage_options))
    finally:
        hadoop.unset("fs.s3a.access.key")


@pytest.mark.usefixtures("no_aws_credentials")
def test_a_key_for_one_bucket_says_nothing_about_another(spark, settings):
    with settings({"fs.s3a.bucket.mine.access.key": "key"}):
        check_credentials(spark, Store.create("s3a://other/x"))
        with pytest.raises(ValueError, match=r"fs\.s3a\.bucket\.mine\.access\.key"):
            check_credentials(spark, Store.create("s3a://mine/x"))
