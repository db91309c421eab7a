"""Asking for the Petastorm engine where the library is missing, or cannot be imported."""

import sys
from pathlib import Path

import pytest

from horovod_spark_ext.common.datamodule import DataModule
from tests.contract.frameworks import Torch


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "it is not installed"),
        ("import a_library_that_it_needs", "importing it fails with .*a_library_that_it_needs"),
        ("import pyarrow; pyarrow.gone", "importing it fails with AttributeError.*gone"),
    ],
)
def test_the_cause_and_the_install_command_come_before_any_staging(
    framework, source, cause, spark, store, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "petastorm", None)
    if source:
        (tmp_path / "petastorm.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["petastorm"]
    estimator = framework.estimator(reader_engine="petastorm", store=store)
    with pytest.raises(ImportError, match=f"{cause}.*pip install --no-deps petastorm==0.13.1"):
        estimator.fit(spark.range(8).selectExpr("array(id, id, id) x", "id y"))
    assert not list(Path(tmp_path, "store").rglob("*.*"))


def test_a_module_with_its_own_reader_needs_no_engine_and_says_so(regression, monkeypatch):
    class Constant(DataModule):
        def train_data(self):
            return [{"x": regression.x, "y": regression.y}]

        val_data = train_data

    monkeypatch.setitem(sys.modules, "petastorm", None)
    estimator = Torch().estimator(reader_engine="petastorm", data_module=Constant)
    with pytest.warns(UserWarning, match="reader_engine has no effect: Constant reads"):
        model = estimator.fit_on_parquet(train_path=regression.paths["train_path"])
    assert Torch().weights(model.getModel()).all()
