"""Advice for a program that cannot import what it needs. tests/install has really missing packages."""

import os
import subprocess
import sys
import venv
from types import SimpleNamespace

import pytest

from horovod_spark_ext.launch.spark.preflight import check_local_python


@pytest.mark.parametrize(
    "line",
    [
        "from horovod_spark_ext.torch import TorchEstimator",
        "from horovod_spark_ext.common.util import prepare_data",
        "from horovod_spark_ext.data_loaders import PytorchDataLoader",
    ],
)
@pytest.mark.parametrize("name", ["data_loaders.py", "data_loaders/__init__.py"])
def test_the_users_own_data_loaders_is_named(tmp_path, name, line):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("BATCH = 1")
    (tmp_path / "train.py").write_text(line)
    ended = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert ended.returncode
    assert (
        f"{tmp_path / name.partition('/')[0]} shadows the data_loaders package"
        in ended.stderr.splitlines()[-1]
    )


def test_a_local_master_whose_tasks_run_in_another_python_says_so(tmp_path, monkeypatch):
    venv.create(tmp_path / "other")
    python = str(tmp_path / "other" / "bin" / "python")
    spark = SimpleNamespace(sparkContext=SimpleNamespace(pythonExec=python, environment={}))
    check_local_python(spark)  # It finds the checkout on PYTHONPATH.
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not os.path.exists(f"{each}/setup.py")])
    with pytest.raises(RuntimeError, match=f"tasks with {python}, which lacks .* os.environ..PYSPARK_PYTHON"):
        check_local_python(spark)


def test_scoring_does_not_import_spark_ml():
    program = "import sys, horovod_spark_ext.scoring.task; print('pyspark.ml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
