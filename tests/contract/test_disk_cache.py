"""Fits on a host share their decoded rows, and learn the same as without them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from horovod_spark_ext.common.backend import SparkBackend
from tests.contract.frameworks import Torch, write_rows

pytestmark = pytest.mark.native_reader

WIDTH = 3000


@pytest.fixture
def path(tmp_path):
    """Over 32 MiB, since fewer rows would be held in memory."""
    x = np.random.default_rng(0).standard_normal((3000, WIDTH), np.float32)
    return write_rows(tmp_path / "rows", [[250] * 12], x=x, y=x[:, 0])


def weights(framework, path, **params):
    estimator = framework.estimator(WIDTH, epochs=2, lr=0.001, batch_size=500, **params)
    return framework.weights(estimator.fit_on_parquet(train_path=path).getModel())


@pytest.mark.release_except("torch")
def test_disk_cache_share_decides_whether_rows_are_written_and_changes_no_weight(
    framework, path, monkeypatch
):
    writes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: writes.append(given) or pwrite(*given))
    expected = weights(framework, path, disk_cache_share=0)
    assert not writes
    np.testing.assert_array_equal(weights(framework, path), expected)
    assert writes


@pytest.mark.release
def test_a_second_fit_finds_the_rows_in_sparks_local_folder(spark, path, store):
    (local,) = spark.sparkContext.parallelize([0], 1).map(lambda _: os.environ["SPARK_LOCAL_DIRS"]).collect()
    earlier = set(Path(local).glob("horovod-spark-ext-rows-*/rows"))

    def written():
        weights(Torch(), path, backend=SparkBackend(2), store=store)
        files = set(Path(local).glob("horovod-spark-ext-rows-*/rows")) - earlier
        return {file: file.stat().st_mtime_ns for file in files}

    first = written()
    assert len(first) == 1 and written() == first


LOCAL_FIT = """
import glob, sys, tempfile
from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.test_disk_cache import Torch, weights
weights(Torch(), sys.argv[1], backend=LocalBackend(1, keep_warm=0))
assert glob.glob(f"{tempfile.gettempdir()}/horovod-spark-ext-rows-*/*/rows")
"""


@pytest.mark.release
def test_the_rows_of_local_workers_go_with_the_driver(path, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    variables = os.environ | {"TMPDIR": str(temporary)}
    subprocess.run(
        [sys.executable, "-c", LOCAL_FIT, path], env=variables, cwd=Path(__file__).parents[2], check=True
    )
    assert not list(temporary.glob("horovod-spark-ext-rows-*"))
