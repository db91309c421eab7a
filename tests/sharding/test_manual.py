"""The manual's page and the example, run as they are written."""

import pytest

from horovod_spark_ext.common.backend import LocalBackend
from tests.manual import run_page, runs, script


@pytest.mark.release
@runs("sharding")
def test_the_three_fits_of_the_page_learn(spark, store, paths):
    given = {"feature_cols": ["x"], "label_cols": ["y"], "backend": LocalBackend(2), "store": store}
    names = {"given": given | {"batch_size": 4, "epochs": 4}, "df": spark.read.parquet(paths["train_path"])}
    run_page("sharding", names)
    for model in (names["model"], names["own"], names["lightning"]):
        first, *_, last = model.getEpochMetrics()
        assert last["loss"] < 0.8 * first["loss"]


@pytest.mark.release
def test_the_example_reads_digits_on_every_slot(spark, capfd):
    assert script("examples/sharded_fit.py")["main"](spark) >= 0.85
    assert "Training on 2 workers with a batch of 64 rows" in capfd.readouterr().out
