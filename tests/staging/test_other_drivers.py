"""One store, used from another process: a classic driver, and a Spark Connect client."""

import json
import subprocess
import sys

import pytest

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets
from tests.staging.frames import staged_rows, staged_url, write_parquet
from tests.staging.other_driver import from_files


@pytest.fixture(scope="module")
def other_driver(tmp_path_factory):
    command = [sys.executable, "-m", "tests.staging.other_driver"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("driver"), **pipes) as process:

        def call(name, store, *arguments):
            print(json.dumps([name, store.prefix_path, *arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


@pytest.mark.release
def test_another_driver_hits_and_keeps_what_it_uses(spark, store, other_driver, tmp_path):
    source = write_parquet(tmp_path / "source" / "a.parquet", x=[1, 2])
    by_files = staged_url(from_files(spark, source), store, "v")
    by_key = staged_url(spark.createDataFrame([(1,)], ["x"]), store, cache_key="monday")
    hits, jobs, its_own = other_driver("stage_and_hold", store, source)
    assert (hits, jobs) == ([by_files, by_key], [0, 1])

    keeps_none = LocalStore(store.prefix_path, max_cached_datasets=0)
    assert staged_rows(spark.createDataFrame([(8,)], ["x"]), keeps_none) == {"x": [8]}
    assert delete_cached_datasets(store) == []
    assert [f"{found.path}/train" for found in list_cached_datasets(store)] == [its_own]
    assert store.get_parquet_dataset(its_own).read().to_pydict() == {"x": [9]}
    other_driver("release", store)
    assert len(delete_cached_datasets(store)) == 1


@pytest.mark.release
def test_a_connect_frame_hits_again_unless_its_view_its_files_or_the_time_changed(
    store, other_driver, tmp_path
):
    pytest.importorskip("grpc")
    seen = other_driver("through_connect", store, write_parquet(tmp_path / "source" / "a.parquet", x=[0]))
    assert seen["rows"] == [[[1, 2]], [[0, 3]]]
    assert seen["urls"][0] == seen["urls"][1]
    assert seen["view"] == seen["file"] == [1, 2]
    assert seen["times"][0] < seen["times"][1]
