"""What `run_elastic` does without Horovod. `tests/engines/test_elastic.py` has the commits."""

import io
import os
import signal
from unittest import mock

import pytest

import horovod_spark_ext
from horovod_spark_ext import run_elastic
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.elastic.commits import temporary_folder


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_proc": 1, "min_num_proc": 2}, ValueError, "they are 2, 1 and 1"),
        ({"num_proc": 2, "max_num_proc": 1}, ValueError, "they are 2, 2 and 1"),
        ({"min_num_proc": 1, "min_np": 2}, ValueError, "contradicts min_np=2"),
        ({"num_proc": 99, "min_num_proc": 1}, ValueError, "num_proc=99 needs 99 task slots"),
        ({"reset_limit": -1}, ValueError, "reset_limit"),
        ({"elastic_timeout": 0}, ValueError, "elastic_timeout"),
        ({"store": 3}, TypeError, "store must be a Store or a path"),
    ],
)
def test_arguments_that_cannot_take_effect_are_refused(spark, arguments, error, message):
    with pytest.raises(error, match=message):
        run_elastic(print, **arguments)


def test_a_cluster_must_be_given_a_store(spark):
    on_yarn = mock.patch.object(type(spark.conf), "get", return_value="yarn")
    with on_yarn, pytest.raises(ValueError, match="store is required"):
        run_elastic(print, num_proc=1)


@pytest.mark.release
def test_a_lost_function_runs_again_on_up_to_max_num_proc_with_its_variables_and_streams(spark, tmp_path):
    def greet(word, *, folder):
        if horovod_spark_ext.rank() == 0 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        print(word, os.environ["WHOM"])
        return horovod_spark_ext.rank()

    options = {"num_proc": 1, "max_np": 2, "env": {"WHOM": "world"}, "stdout": io.StringIO()}
    with pytest.warns(DeprecationWarning, match="max_np is deprecated"):
        assert run_elastic(greet, ("hello",), {"folder": tmp_path}, **options) == [0, 1]
    assert "[0]<stdout>:hello world" in options["stdout"].getvalue()


def test_a_killed_drivers_commits_are_deleted_and_a_running_ones_and_the_users_files_are_not(tmp_path):
    store, commit = Store.create(str(tmp_path)), "mail-0123456789ab/commit.0.0.1"
    dead, live, root = "d" * 32, "a" * 32, tmp_path / "elastic_commits"
    with temporary_folder(store, live):
        for name in (f"{dead}/{commit}", f"{dead}/notes.txt", f"{live}/{commit}"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        with temporary_folder(store, "b" * 32):
            assert (root / live / commit).exists()
    assert [path for path in root.rglob("*") if path.is_file()] == [root / dead / "notes.txt"]
