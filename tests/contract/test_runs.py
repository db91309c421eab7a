"""Runs, seeds and checks, with the worker in the driver."""

import json
import random

import numpy as np
import pytest

from horovod_spark_ext.common.backend import WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.stores import access
from tests.contract import loaders
from tests.contract.frameworks import FRAMEWORKS, regression_rows, write_rows
from tests.contract.with_text import with_text


@pytest.fixture(scope="module")
def six_epochs(framework, regression):
    model = framework.estimator(epochs=6, dropout=0.25).fit_on_parquet(**regression.paths)
    return framework.weights(model.getModel())


def test_a_seed_gives_the_same_weights_whatever_the_reader_threads(framework, regression, six_epochs):
    estimator = framework.estimator(epochs=6, dropout=0.25, train_reader_num_workers=5)
    state = random.getstate()
    model = estimator.fit_on_parquet(**regression.paths)
    np.testing.assert_array_equal(framework.weights(model.getModel()), six_epochs)
    assert random.getstate() == state
    assert not framework.weights(estimator.getModel()).any(), "fit trained the user's own network"


@pytest.mark.release_except("lightning")
def test_a_run_on_s3_continues_from_its_checkpoint(framework, regression, six_epochs, s3):
    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    estimator = framework.estimator(epochs=3, dropout=0.25, store=store, run_id="a run/with ' text")
    estimator.fit_on_parquet(**regression.paths)
    model = estimator.fit_on_parquet(**regression.paths)
    np.testing.assert_allclose(framework.weights(model.getModel()), six_epochs, atol=1e-6)
    assert model.getRunId() == "a run/with ' text"
    fs, run = access.locate(store, store.get_run_path(model.getRunId()))
    assert not any(s3.storage_options["secret"].encode() in fs.cat_file(path) for path in fs.find(run))


@pytest.mark.reader
@with_text
def test_the_same_run_id_finishes_an_interrupted_fit(framework, regression, six_epochs, store):
    class FailsInFifthEpoch(loaders.PlainLoader):
        epochs = 0

        def _iterate(self):
            self.epochs += self.name == "train"
            for number, batch in enumerate(super()._iterate()):
                if (self.epochs, number) == (5, 4):
                    raise ConnectionError("preempted")
                yield batch

    estimator = framework.estimator(epochs=6, dropout=0.25, store=store, run_id="run")
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": FailsInFifthEpoch}, **regression.paths)
    model = estimator.fit_on_parquet(**regression.paths)
    np.testing.assert_allclose(framework.weights(model.getModel()), six_epochs, atol=1e-6)
    assert [epoch["epoch"] for epoch in model.getEpochMetrics()] == list(range(6))

    # A driver that died after the last checkpoint has nothing left to train.
    record = f"{store.get_run_path('run')}/run.json"
    store.write_text(record, json.dumps(json.loads(store.read(record)) | {"finished": False}))
    again = estimator.fit_on_parquet(**regression.paths)
    np.testing.assert_array_equal(framework.weights(again.getModel()), framework.weights(model.getModel()))
    assert again.getEpochMetrics() == model.getEpochMetrics()


def test_a_run_goes_on_with_new_data_but_not_with_another_network(framework, regression, store, tmp_path):
    framework.estimator(store=store, run_id="run").fit_on_parquet(**regression.paths)
    x, y = regression_rows(40, seed=5)
    loader, take = loaders.recording(tmp_path)
    estimator = framework.estimator(store=store, run_id="run", data_loader_class=loader)
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path / "new", x=x, y=y))
    assert [epoch["epoch"] for epoch in model.getEpochMetrics()] == [1]
    assert sorted(row for batch in take("train", 0)[:10] for row in batch) == list(range(40))
    with pytest.raises((WorkerError, ValueError), match="'run'"):
        framework.estimator(store=store, run_id="run", bias=False).fit_on_parquet(**regression.paths)
    other = next(each for each in FRAMEWORKS if each is not framework)
    with pytest.raises(ValueError, match=f"belongs to a {framework.name} estimator"):
        other.estimator(store=store, run_id="run").fit_on_parquet(**regression.paths)


@with_text
def test_ten_rows_in_a_batch_of_32_train_and_a_store_may_keep_no_runs(framework, tmp_path):
    x, y = regression_rows(10)
    store = Store.create(str(tmp_path / "store"), save_runs=False)
    estimator = framework.estimator(batch_size=32, store=store)
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path / "rows", x=x, y=y))
    assert framework.weights(model.getModel()).all()
    assert [path for path in (tmp_path / "store").rglob("*") if path.is_file()] == []


class NeverStarts:
    def num_processes(self):
        return 2

    def run(self, fn, args=(), env=None):
        raise AssertionError("a worker was started")


def test_a_network_of_another_width_is_refused_with_the_column_and_both_shapes(framework, regression):
    with pytest.raises(ValueError, match="'x'") as caught:
        framework.estimator(5, backend=NeverStarts()).fit_on_parquet(**regression.paths)
    assert all(f"{width}]" in str(caught.value) or f"{width},)" in str(caught.value) for width in (3, 5))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (
            {"feature_cols": ["x", "weight"], "input_shapes": [[3]]},
            "input_shapes has 1 entries.*has 2 columns",
        ),
        ({"input_shapes": [[2, 2]]}, r"'x'.*\(3,\).*\[2, 2\]"),
        ({"label_shapes": [[1], [1]]}, "label_shapes has 2 entries.*has 1 columns"),
        ({"feature_cols": ["z"]}, "no column 'z'"),
        ({"model": None}, "needs model"),
        ({"label_cols": []}, "needs label_cols"),
        ({"num_proc": 2}, "num_proc or backend, not both"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(framework, regression, params, message):
    with pytest.raises(ValueError, match=message):
        framework.estimator(backend=NeverStarts(), **params).fit_on_parquet(**regression.paths)


@with_text
def test_an_unknown_keyword_or_a_bad_value_is_refused_by_the_constructor(framework):
    with pytest.raises(TypeError, match=r"no parameter 'batchsize'. Did you mean 'batch_size'"):
        framework.estimator(batchsize=3)
    with pytest.raises(ValueError, match="validation must be a fraction"):
        framework.estimator(validation=1.5)
    with pytest.raises(ValueError, match="backward_passes_per_step must be a whole number of 1 or more"):
        framework.estimator(backward_passes_per_step=0)


@pytest.mark.spark_version
def test_frames_that_cannot_be_trained_on_are_refused_with_the_cause(framework, spark, store):
    df = spark.createDataFrame([([1.0, 2.0, 3.0], 1.0, False)], "x array<double>, y double, held boolean")
    with pytest.raises(ValueError, match=r"(?s)\b3\b.*\b2\b"):
        framework.estimator(store=store, num_proc=3).fit(df)
    with pytest.raises(ValueError, match="label_cols names the column 'y'"):
        framework.estimator(store=store).fit(df.drop("y"))
    assert not store.exists(store.prefix_path), "something was written before the refusal"
    with pytest.raises(ValueError, match=r"no rows|empty"):
        framework.estimator(store=store).fit(df.limit(0))
    with pytest.raises(ValueError, match="validation"):
        framework.estimator(store=store, validation="held").fit(df)
