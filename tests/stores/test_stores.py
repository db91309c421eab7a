import json
import os
import pickle
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from unittest import mock

import fsspec
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from horovod_spark_ext.common.store import DBFSLocalStore, FilesystemStore, HDFSStore, LocalStore, Store
from horovod_spark_ext.stores import access, leases
from tests.s3_server import s3  # noqa: F401
from tests.stores.requests import requests_of
from tests.stores.sequential_fs import TOKEN, SequentialStore


@pytest.fixture(params=["local", "memory", "sequential", "s3", "s3a"])
def store(request, tmp_path):
    if request.param == "local":
        return LocalStore(tmp_path / "a store [1] #é")
    if request.param == "memory":
        return Store.create(f"memory://{uuid.uuid4().hex}/store")
    if request.param == "sequential":
        return SequentialStore(tmp_path)
    bucket = request.getfixturevalue("s3")
    return Store.create(
        bucket.folder().replace("s3", request.param, 1), storage_options=bucket.storage_options
    )


def test_a_file_written_by_the_driver_is_read_by_a_pickled_store(store):
    path = store.get_run_path("run") + "/deep/file"
    access.write_bytes(store, path, b"old")
    store.write_text(path, "né")
    assert pickle.loads(pickle.dumps(store)).read(path) == "né".encode()


def test_changes_made_by_another_process_are_seen_after_a_listing(store):
    other = pickle.loads(pickle.dumps(store))
    first, second = (f"{store.get_run_path('run')}/{name}.ckpt" for name in "ab")
    access.write_bytes(store, first, b"")
    store.fs.ls(store.get_localized_path(store.get_run_path("run")))
    access.write_bytes(other, second, b"")
    access.delete(other, first)
    assert (store.exists(first), store.exists(second)) == (False, True)
    assert store.get_checkpoints("run") == [store.get_localized_path(second)]


def delete_file(store, folder):
    access.delete(store, f"{folder}/x/file")


def delete_folder(store, folder):
    access.delete_own(store, folder, lambda name: True)


@pytest.mark.parametrize("remove", [delete_file, delete_folder])
def test_delete_takes_a_path_as_text_and_spares_what_it_would_match(store, remove):
    for name in ("a[bc]", "ab", "a[bc]d"):
        access.write_bytes(store, f"{store.prefix_path}/{name}/x/file", b"1")
    remove(store, f"{store.prefix_path}/a[bc]")
    remove(store, f"{store.prefix_path}/absent")
    left = [store.exists(f"{store.prefix_path}/{name}/x/file") for name in ("a[bc]", "ab", "a[bc]d")]
    assert left == [False, True, True]


def test_sync_copies_a_local_folder_into_the_run_and_follows_changes(store):
    remote = pickle.loads(pickle.dumps(store.to_remote("run", None)))
    with remote.get_local_output_dir() as folder:
        Path(folder, "logs").mkdir()
        Path(folder, "logs", "events[0]").write_text("1")
        Path(folder, "model.ckpt").write_text("first")
        remote.sync(folder)
        Path(folder, "model.ckpt").write_text("second")
        remote.sync(folder)
    assert not os.path.exists(folder)
    assert store.read(remote.logs_path + "/events[0]") == b"1"
    assert [store.read(path) for path in store.get_checkpoints("run")] == [b"second"]


def test_parquet_is_recognised_and_opened(store):
    folder, buffer = store.get_train_data_path(), pa.BufferOutputStream()
    assert not store.is_parquet_dataset(folder)
    pq.write_table(pa.table({"x": [1, 2]}), buffer)
    access.write_bytes(store, folder + "/part.parquet", buffer.getvalue().to_pybytes())
    store.write_text(store.prefix_path + "/text/notes", "no Parquet here")
    assert store.is_parquet_dataset(folder)
    assert not store.is_parquet_dataset(store.prefix_path + "/text")
    assert store.get_parquet_dataset(folder).read().to_pydict() == {"x": [1, 2]}


def test_full_and_localized_paths_undo_each_other(store):
    path = store.get_run_path("run")
    full = store.get_full_path_fn()(store.get_localized_path(path))
    assert full == path


def test_a_subclass_that_brings_its_own_file_system_is_read_and_written_through_it(tmp_path):
    rooted = fsspec.filesystem("dir", path=str(tmp_path), fs=fsspec.filesystem("file"))

    class ByAttribute(FilesystemStore):
        fs = rooted

    store = ByAttribute("memory://folder")
    store.write_text(f"{store.prefix_path}/file", "text")
    assert (tmp_path / "folder" / "file").read_bytes() == store.read(f"{store.prefix_path}/file") == b"text"


def test_a_small_file_on_s3_takes_one_request_to_write_read_or_delete(s3):  # noqa: F811
    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    path = f"{store.prefix_path}/file"
    with requests_of(store) as requests:
        store.write_text(path, "text")
        assert store.read(path) == b"text"
        access.delete(store, path)
        with pytest.raises(FileNotFoundError):
            store.read(path)
    assert requests == ["PutObject", "GetObject", "DeleteObject", "GetObject"]


def test_a_reader_never_sees_half_a_local_file(tmp_path):
    store, path = LocalStore(tmp_path), tmp_path / "file"
    versions = [bytes([number]) * 1_000_000 for number in range(20)]
    access.write_bytes(store, path, versions[0])
    writer = threading.Thread(
        target=lambda: [access.write_bytes(store, path, version) for version in versions]
    )
    writer.start()
    while writer.is_alive():
        assert store.read(path) in versions
    assert os.listdir(tmp_path) == ["file"]


def test_the_layout_is_that_of_horovod_spark(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, root = LocalStore("work/"), f"file://{tmp_path}/work"
    assert store.prefix_path == root
    assert store.get_train_data_path() == f"{root}/intermediate_train_data"
    assert store.get_val_data_path(3) == f"{root}/intermediate_val_data.3"
    assert store.get_test_data_path(0) == f"{root}/intermediate_test_data.0"
    assert store.get_checkpoint_path("my run.1") == f"{root}/runs/my run.1"
    assert store.get_logs_path("r") == f"{root}/runs/r/logs"
    assert store.get_checkpoint_filename() == "checkpoint"


def test_every_path_can_be_overridden():
    store = FilesystemStore("/p", "/train", "/val", "/test", "/runs", False, None, "best")
    remote = store.to_remote("r", 1)
    paths = (remote.train_data_path, remote.val_data_path, remote.test_data_path, remote.run_path)
    assert paths == ("file:///train.1", "file:///val.1", "file:///test.1", "file:///runs/r")
    assert (remote.saving_runs, remote.checkpoint_path, remote.logs_path) == (False, None, None)
    assert remote.checkpoint_filename == "best"


@given(st.lists(st.text("./%\\*2EF a", min_size=1, max_size=5), min_size=2, max_size=2, unique=True))
def test_each_run_id_gets_its_own_folder_directly_inside_the_runs_folder(run_ids):
    store = LocalStore("/p")
    first, second = (store.get_localized_path(store.get_run_path(run_id)) for run_id in run_ids)
    assert os.path.dirname(first) == "/p/runs"
    assert first != second


def test_secrets_stay_out_of_repr(tmp_path):
    store = SequentialStore(tmp_path)
    assert TOKEN not in repr(store) + repr(store.to_remote("run", 0))
    assert "hunter2" not in repr(FilesystemStore("ftp://me:hunter2@127.0.0.1/x"))


def test_a_store_with_a_mocked_data_path_can_still_be_pickled(tmp_path):
    store = LocalStore(tmp_path)
    store.get_train_data_path = mock.Mock(return_value="/chosen")
    assert pickle.loads(pickle.dumps(store.to_remote("run", 0))).train_data_path == "/chosen"


def test_a_mistyped_bucket_is_not_created(s3):  # noqa: F811
    store = Store.create("s3://no-such-bucket/x", storage_options=s3.storage_options)
    with pytest.raises(FileNotFoundError, match="bucket"):
        store.write_text(store.get_run_path("run") + "/file", "")
    assert not fsspec.filesystem("s3", **s3.storage_options).exists("no-such-bucket")


@pytest.mark.parametrize(
    ("path", "arguments", "prefix"),
    [
        ("hdfs://NameNode:8020/x", {}, "hdfs://NameNode:8020/x"),
        ("hdfs://a:1/x", {"host": "b", "port": 2}, "hdfs://b:2/x"),
        ("hdfs:///x", {}, "hdfs:///x"),
        ("/x", {"host": "b"}, "hdfs://b/x"),
    ],
)
def test_hdfs_host_and_port_come_from_the_arguments_then_the_url(path, arguments, prefix):
    store = HDFSStore(path, user="me", runs_path="/runs", **arguments)
    assert store.prefix_path == prefix
    assert store.get_runs_path() == prefix.removesuffix("/x") + "/runs"
    assert store.get_localized_path(store.get_train_data_path()) == "/x/intermediate_train_data"
    assert store.storage_options == {"user": "me"}


def test_an_hdfs_store_hands_its_arguments_to_pyarrow_and_works_through_its_interface(tmp_path, monkeypatch):
    connect = mock.Mock(return_value=pyarrow.fs.LocalFileSystem())
    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", connect)
    store = HDFSStore(
        f"hdfs://127.0.0.1:1{tmp_path}", user="me", kerb_ticket="/ticket", extra_conf={"a": "b"}
    )
    path = store.get_run_path("run") + "/model.ckpt"
    for content in ("old", "new"):
        store.write_text(path, content)
    assert (store.read(path), store.get_checkpoints("run")) == (b"new", [f"{tmp_path}/runs/run/model.ckpt"])
    delete_folder(store, store.get_runs_path())
    assert os.listdir(tmp_path) == []
    wanted = {
        "host": "127.0.0.1",
        "port": 1,
        "user": "me",
        "kerb_ticket": "/ticket",
        "extra_conf": {"a": "b"},
    }
    assert wanted.items() <= connect.call_args.kwargs.items()


def test_hdfs_refuses_other_schemes_and_warns_of_a_driver_it_ignores():
    with pytest.raises(ValueError, match="s3://bucket"):
        HDFSStore("s3://bucket/x")
    with pytest.warns(UserWarning, match="no effect"):
        HDFSStore("/x", driver="libhdfs3")


@pytest.mark.parametrize("path", ["dbfs:/x", "/dbfs/x", "file:/dbfs/x", "file:///dbfs/x"])
def test_every_spelling_of_a_dbfs_path_means_the_mount(path, monkeypatch):
    assert DBFSLocalStore.normalize_path(path) == "/dbfs/x"
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    store = Store.create(path)
    assert (type(store), store.prefix_path) == (DBFSLocalStore, "file:///dbfs/x")


def test_create_chooses_by_scheme(monkeypatch):
    monkeypatch.delenv("DATABRICKS_RUNTIME_VERSION", raising=False)
    kinds = [type(Store.create(path)) for path in ("hdfs:///x", "/dbfs/x", "s3a://bucket/x")]
    assert kinds == [HDFSStore, FilesystemStore, FilesystemStore]
    with pytest.raises(ValueError, match="not a DBFS path"):
        DBFSLocalStore("dbfs://x")
    with pytest.raises(ValueError, match="prefix_path"):
        Store.create(None)


def test_a_lease_outlives_its_lifetime_while_held_and_ends_when_released(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.01)
    store, folder = LocalStore(tmp_path), str(tmp_path)
    with leases.lease(store, folder, "data.1"):
        later = time.time() + 10 * leases.LIFETIME_SECONDS
        [file] = tmp_path.glob("data*")
        monkeypatch.setattr(leases, "time", mock.Mock(time=lambda: later))
        while json.loads(file.read_text())["expires"] < later:
            time.sleep(0.01)
        assert leases.held_names(store, folder) == {"data.1"}
    assert leases.held_names(store, folder) == set()


def test_a_dead_holders_lease_expires_and_stores_never_import_pyspark(tmp_path, monkeypatch):
    program = (
        "import os, sys; from horovod_spark_ext.stores import leases\n"
        "from horovod_spark_ext.common.store import Store\n"
        "with leases.lease(Store.create(sys.argv[1]), sys.argv[1], 'data'):\n"
        "    os._exit('pyspark' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, str(tmp_path)], check=True)
    store = LocalStore(tmp_path)
    assert leases.held_names(store, str(tmp_path)) == {"data"}
    monkeypatch.setattr(leases, "time", mock.Mock(time=lambda: time.time() + leases.LIFETIME_SECONDS))
    assert leases.held_names(store, str(tmp_path)) == set()
    assert os.listdir(tmp_path) == []
