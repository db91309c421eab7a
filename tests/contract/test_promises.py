"""What every estimator promises, on two real workers."""

import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from tests.contract import loaders
from tests.contract.frameworks import LR, numpy_sgd, regression_rows, squared_errors, write_rows
from tests.contract.with_text import with_text

BATCH, STEPS, EPOCHS = 5, 2, 3


@pytest.fixture(scope="module")
def two_fits(framework, regression, tmp_path_factory):
    """Three epochs on two workers, then three more under the same run_id. Passes and epochs never align."""
    folder = tmp_path_factory.mktemp("two_fits")
    loader, take = loaders.recording(folder)
    estimator = framework.estimator(
        backend=LocalBackend(2),
        store=Store.create(str(folder / "store")),
        run_id="run",
        epochs=EPOCHS,
        batch_size=BATCH,
        val_batch_size=2,
        train_steps_per_epoch=STEPS,
        data_loader_class=loader,
    )
    fits = []
    for _ in range(2):
        model = estimator.fit_on_parquet(**regression.paths)
        # A framework may fetch batches that it never trains on.
        ranks = [take("train", rank)[: STEPS * EPOCHS] for rank in (0, 1)]
        steps = [first + second for first, second in zip(*ranks, strict=True)]
        fits.append(SimpleNamespace(model=model, steps=steps, weights=framework.weights(model.getModel())))
    return fits


@pytest.mark.engine
@pytest.mark.reader
def test_two_workers_reach_the_weights_of_one_process_on_the_same_rows(two_fits, regression):
    expected = numpy_sgd(two_fits[0].steps, regression.x, regression.y, lr=2 * LR)
    assert np.abs(expected).min() > 0.05
    np.testing.assert_allclose(two_fits[0].weights, expected, atol=1e-5)


@pytest.mark.engine
@pytest.mark.reader
def test_three_epochs_and_three_more_equal_six_with_the_learning_rate_scaled_once(two_fits, regression):
    expected = numpy_sgd(two_fits[0].steps + two_fits[1].steps, regression.x, regression.y, lr=2 * LR)
    np.testing.assert_allclose(two_fits[1].weights, expected, atol=1e-5)
    assert [epoch["epoch"] for epoch in two_fits[1].model.getEpochMetrics()] == [3, 4, 5]


@pytest.mark.native_reader
@with_text
def test_at_every_step_of_both_fits_any_two_rows_counts_differ_by_one_at_most(two_fits, regression):
    counts = Counter(dict.fromkeys(range(len(regression.x)), 0))
    for rows in two_fits[0].steps + two_fits[1].steps:
        assert len(rows) == 2 * BATCH
        counts.update(rows)
        assert max(counts.values()) - min(counts.values()) <= 1
    assert set(counts.values()) == {5}


@pytest.mark.engine
@pytest.mark.reader
def test_every_validation_row_counts_once_when_rows_do_not_divide_by_workers(two_fits, regression):
    for fit in two_fits:
        expected = squared_errors(fit.weights, regression.val_x, regression.val_y).mean()
        assert fit.model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.native_reader
@pytest.mark.engine
def test_a_finite_loader_stops_both_ranks_and_one_validation_row_is_the_metric(framework, store, tmp_path):
    x, y = regression_rows(23)
    loader, take = loaders.recording(tmp_path)
    estimator = framework.estimator(
        backend=LocalBackend(2),
        store=store,
        epochs=9,
        train_steps_per_epoch=4,
        loader_num_epochs=2,
        data_loader_class=loader,
    )
    model = estimator.fit_on_parquet(
        train_path=write_rows(tmp_path / "train", [[6], [6], [6], [5]], x=x, y=y),
        val_path=write_rows(tmp_path / "val", x=x[7:8], y=y[7:8] + 9),
    )
    # 46 rows are 6 steps of 2 x 4: one whole epoch and a short one.
    rows = [row for rank in (0, 1) for batch in take("train", rank)[:6] for row in batch]
    assert Counter(rows) == dict.fromkeys(range(23), 2)
    epochs = model.getEpochMetrics()
    assert len(epochs) == 2
    [expected] = squared_errors(framework.weights(model.getModel()), x[7:8], y[7:8] + 9)
    assert epochs[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.native_reader
@pytest.mark.release_except("torch")
@pytest.mark.spark_version
def test_on_spark_with_most_rows_in_one_partition_every_row_is_trained_on_once_an_epoch(
    framework, spark, store
):
    rows = [(Vectors.sparse(1000, [row], [1.0]), 1.0) for row in range(1000)]
    parts = [rows[:900], [], rows[900:], []]
    df = spark.sparkContext.parallelize(parts, 4).flatMap(iter).toDF(["x", "y"])
    assert Counter(df.select(functions.spark_partition_id()).toPandas().iloc[:, 0]) == {0: 900, 2: 100}
    estimator = framework.estimator(
        1000, lr=5.0, momentum=0.0, bias=False, num_proc=2, store=store, epochs=4, batch_size=20
    )
    model = estimator.fit(df)
    # Each row has a weight of its own, and each visit halves its distance from 1.
    visits = -np.log2(1 - framework.weights(model.getModel()))
    np.testing.assert_allclose(visits, 4, atol=1e-3)


@pytest.mark.engine
@pytest.mark.release_except("torch")
@with_text
def test_an_error_on_one_rank_reaches_the_caller_and_leaves_no_process(
    framework, spark, regression, store, capfd
):
    estimator = framework.estimator(
        num_proc=2, store=store, epochs=50, data_loader_class=loaders.RaisesOnRankOne
    )
    with pytest.raises(
        WorkerError, match=r"(?s)[Rr]ank 1.*in _iterate.*the second batch is cursed"
    ) as caught:
        estimator.fit_on_parquet(**regression.paths)
    assert caught.value.rank == 1
    printed = dict(re.findall(r"\[(\d)\]<stdout>:rank \1 is process (\d+)", capfd.readouterr().out))
    assert "1" in printed
    assert not any(_is_running(int(pid)) for pid in printed.values())


@with_text
def test_a_loader_that_runs_dry_on_one_rank_is_an_error_and_not_a_hang(framework, regression, store):
    estimator = framework.estimator(
        backend=LocalBackend(2), store=store, epochs=3, data_loader_class=loaders.DryOnRankOne
    )
    with pytest.raises(WorkerError, match="DryOnRankOne ran dry after 3 batches") as caught:
        estimator.fit_on_parquet(train_path=regression.paths["train_path"])
    assert caught.value.rank == 1


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
