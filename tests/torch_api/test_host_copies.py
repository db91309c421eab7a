"""A host fetches a network from its store once, for all its executors and tasks."""

import gc
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.runs.model_files import ModelFolder
from horovod_spark_ext.scoring.host_copies import on_this_host
from tests.s3_server import s3  # noqa: F401


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("SPARK_LOCAL_DIRS", f"{tmp_path}/executor,{tmp_path}/second-disk")


def stored(store, content):
    return {"weights": ModelFolder.new(store, "run").add("weights", lambda path: path.write_bytes(content))}


def score(files, executor, start):
    os.environ["SPARK_LOCAL_DIRS"] = executor
    start.wait(60)
    assert on_this_host(files, "key")["weights"].read() == b"one"


def test_tasks_of_two_executors_that_start_together_share_one_file(s3, tmp_path):  # noqa: F811
    files = stored(Store.create(s3.folder(), storage_options=s3.storage_options), b"one")
    context = multiprocessing.get_context("spawn")
    start = context.Barrier(3)
    tasks = [context.Process(target=score, args=(files, str(tmp_path / name), start)) for name in "aab"]
    for task in tasks:
        task.start()
    for task in tasks:
        task.join()

    assert [task.exitcode for task in tasks] == [0, 0, 0]
    copies = list(tmp_path.glob("[ab]/*/*/weights"))
    assert len(copies) == 2 and os.path.samefile(*copies)


def test_a_copy_is_removed_at_a_later_download_unless_it_is_in_use(store, tmp_path):
    def copies():
        return {each.read_bytes() for each in tmp_path.glob("executor/*/*/weights")}

    used = on_this_host(stored(store, b"used"), "used")
    on_this_host(stored(store, b"dropped"), "dropped")
    gc.collect()
    on_this_host(stored(store, b"new"), "new")
    assert copies() == {b"used", b"new"} and used["weights"].read() == b"used"


def test_a_folder_that_others_can_write_to_is_not_read(store, tmp_path):
    files = stored(store, b"one")
    first = on_this_host(files, "key")["weights"].path
    next(Path(tmp_path).glob("horovod-spark-ext-weights-*")).chmod(0o777)
    first.unlink()
    first.write_bytes(b"stale")
    assert on_this_host(files, "key")["weights"].read() == b"one"
