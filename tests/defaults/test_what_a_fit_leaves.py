"""By default a fit leaves no rows where it must not, loses no end of a file, and compares like with like."""

import functools
from types import SimpleNamespace

import pytest

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.runtime.edited_code import describe_function
from horovod_spark_ext.spark_ml import defaults, planning
from tests.contract.frameworks import Torch
from tests.contract.loaders import PlainLoader


@pytest.mark.parametrize(
    ("settings", "given", "is_off"),
    [
        ({"spark.master": "yarn"}, None, False),
        ({"spark.io.encryption.enabled": "TRUE"}, None, True),
        ({"spark.master": "k8s://cluster"}, None, True),
        ({"spark.master": "k8s://cluster"}, 0.25, False),
    ],
)
def test_decoded_rows_stay_off_encrypted_and_limited_disks(
    regression, store, monkeypatch, settings, given, is_off
):
    jobs, sample_of = [], planning.sample_of
    monkeypatch.setattr(defaults, "session_for", lambda *_: SimpleNamespace(conf=settings))
    monkeypatch.setattr(planning, "sample_of", lambda job: jobs.append(job) or sample_of(job))
    estimator = Torch().estimator(store=store, disk_cache_share=given)
    estimator.fit_on_parquet(**regression.paths)
    assert (jobs[0].reader_options.disk_cache_share == 0) == is_off
    assert estimator.isSet("disk_cache_share") == bool(given)


@pytest.mark.release
def test_a_file_that_a_worker_leaves_open_keeps_its_end(regression, tmp_path):
    class Logging(PlainLoader):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            file = (tmp_path / self.name).open("w")
            setattr(functools, f"kept_for_{self.name}", file)
            file.write("the end")

    Torch().estimator(backend=LocalBackend(1), data_loader_class=Logging).fit_on_parquet(**regression.paths)
    assert (tmp_path / "train").read_text() == "the end"


def test_a_run_does_not_keep_a_best_epoch_that_was_measured_under_another_lambda(regression, store):
    def fit(factor):
        estimator = Torch().estimator(store=store, run_id="run", monitor="val_loss", epochs=1)
        estimator.setBatchTransformationFn(lambda batch: batch | {"y": batch["y"] * factor})
        return estimator.fit_on_parquet(**regression.paths)

    first, second = fit(0.01), fit(100)
    assert second.getEpochMetrics()[0]["val_loss"] > first.getEpochMetrics()[0]["val_loss"]
    assert second.getBestEpoch() == 1


def test_a_function_is_described_by_its_code_and_numbers_and_not_by_its_place():
    same = [lambda x: x + 1]
    same += [lambda x: x + 1]
    others = [lambda x: x + 2, lambda x: x - 1, *(functools.partial(same[0], each) for each in (1, 2))]
    assert len(set(map(describe_function, same))) == 1
    assert len(set(map(describe_function, same + others))) == 5
    assert describe_function(None) == "NoneType"
