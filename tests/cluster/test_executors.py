"""Fits and launches on two executor processes with a slot each."""

import os
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import horovod_spark_ext
from horovod_spark_ext.common.backend import SparkBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.launch.spark import preflight
from horovod_spark_ext.stores import access
from tests.cluster import fits, large, pythons, sessions
from tests.contract.frameworks import LR, Torch, numpy_sgd, regression_rows
from tests.launch import jobs

pytestmark = pytest.mark.timeout(600)

X, Y = regression_rows(24)
TORCH = Torch()


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "given_at_submit.py").write_text("ANSWER = 42\n")
    with sessions.local_cluster(folder, **{"spark.submit.pyFiles": folder / "given_at_submit.py"}) as session:
        yield session


@pytest.fixture(scope="module")
def frame(spark):
    return fits.frame_of(spark, X, Y)


@pytest.fixture(scope="module")
def undisturbed(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    params = {"num_proc": 2, "store": Store.create(str(folder / "store")), "epochs": 2, "dropout": 0.3}
    model = TORCH.estimator(**params, data_loader_class=fits.watched(folder)).fit(frame)
    return SimpleNamespace(folder=folder, params=params, weights=TORCH.weights(model.getModel()))


def files_in(store):
    return [path for path in Path(store.prefix_path.removeprefix("file://")).rglob("*") if path.is_file()]


def with_python(spark, python, monkeypatch):
    """A frame of a session that has not been checked yet, and whose tasks run in `python`."""
    monkeypatch.setattr(spark.sparkContext, "pythonExec", python)
    return fits.frame_of(spark.newSession(), X, Y)


@pytest.mark.quick
def test_three_workers_on_two_slots_are_refused_with_both_numbers_before_any_data_is_written(frame, store):
    with pytest.raises(ValueError, match="num_proc=3 needs 3 task slots at once, but Spark has 2 "):
        TORCH.estimator(num_proc=3, store=store).fit(frame)
    assert files_in(store) == []


@pytest.mark.quick
def test_a_store_that_executors_cannot_see_is_refused_before_any_data_is_written(frame):
    store = Store.create("memory://only-on-the-driver")
    message = f"Host {socket.gethostname()} cannot see memory://only-on-the-driver"
    with pytest.raises(ValueError, match=re.escape(message)):
        TORCH.estimator(num_proc=2, store=store).fit(frame)
    filesystem, path = access.locate(store, store.prefix_path)
    assert filesystem.find(path) == []


@pytest.mark.quick
def test_another_version_on_executors_is_refused_with_both_places(spark, store, tmp_path, monkeypatch):
    frame = with_python(spark, pythons.python_with_version(tmp_path / "old", "0.0.7"), monkeypatch)
    with pytest.raises(RuntimeError, match=r"another version of horovod_spark_ext: 0\.0\.7 ") as refusal:
        TORCH.estimator(num_proc=2, store=store).fit(frame)
    assert str(tmp_path / "old") in str(refusal.value) and str(pythons.SOURCE) in str(refusal.value)
    assert files_in(store) == []


@pytest.mark.parametrize(
    ("absent", "ships", "message"),
    [
        ((), False, "lacks horovod_spark_ext. Run `pip install horovod-spark-ext`"),
        (("psutil",), True, "lacks psutil, which the driver cannot send"),
    ],
)
def test_what_executors_lack_and_are_not_sent_is_named(
    spark, store, tmp_path, monkeypatch, absent, ships, message
):
    frame = with_python(spark, pythons.python_without(tmp_path / "bare", *absent), monkeypatch)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        TORCH.estimator(backend=SparkBackend(2, ship_package=ships), store=store).fit(frame)
    assert files_in(store) == []


def test_an_executable_that_executors_lack_is_refused_before_any_data_is_written(frame, store, tmp_path):
    backend = SparkBackend(2, executable=tmp_path / "no-python")
    with pytest.raises(RuntimeError, match=r"cannot start a worker: .*no-python"):
        TORCH.estimator(backend=backend, store=store).fit(frame)
    assert files_in(store) == []


@pytest.mark.quick
@pytest.mark.usefixtures("spark")
def test_py_files_reach_the_worker_from_its_own_executor():
    def job():
        import given_at_submit

        return given_at_submit.ANSWER, given_at_submit.__file__

    answers, paths = zip(*horovod_spark_ext.run(job), strict=True)
    assert answers == (42, 42)
    assert len(set(paths)) == 2  # On one host, the driver's copy would be found too.


@pytest.mark.quick
def test_on_one_host_workers_listen_on_loopback_alone(undisturbed):
    for listeners in fits.listeners_in(undisturbed.folder, 2):
        assert {address for address, _, _ in listeners} == {"127.0.0.1"}


@pytest.mark.quick
def test_a_second_fit_asks_the_executors_nothing(spark, undisturbed, monkeypatch):
    monkeypatch.setattr(preflight, "SparkJob", lambda *args, **kwargs: pytest.fail("They were asked."))
    model = TORCH.estimator(**undisturbed.params)
    monkeypatch.setattr("horovod_spark_ext.spark_ml.estimator.stage_frame", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):  # It has come past the checks.
        model.fit(spark.range(1))
    preflight.check_package(spark)


@pytest.mark.quick
def test_a_lost_executor_restarts_the_fit_which_ends_with_the_undisturbed_weights(
    frame, undisturbed, tmp_path, caplog
):
    loader = fits.watched(tmp_path, pause_after=4)
    estimator = TORCH.estimator(**undisturbed.params, data_loader_class=loader, checkpoint_every_n_steps=1)
    estimator.setGracePeriod(1)  # The paused workers outlive their tasks by that long.
    model = fits.disturbed(lambda: estimator.fit(frame), tmp_path, 2, psutil.Process.kill)

    assert "retry 1 of 2" in caplog.text
    assert fits.steps_in(tmp_path, 2) == fits.steps_in(undisturbed.folder, 2)  # None was taken twice.
    assert np.abs(undisturbed.weights).min() > 0.01
    np.testing.assert_array_equal(TORCH.weights(model.getModel()), undisturbed.weights)


def test_two_fits_at_once_take_turns_and_both_train(frame, store, tmp_path):
    def fit(name):
        (tmp_path / name).mkdir()
        loader = fits.watched(tmp_path / name)
        return TORCH.estimator(num_proc=2, store=store, data_loader_class=loader).fit(frame)

    with ThreadPoolExecutor(2) as pool:
        models = dict(zip("ab", pool.map(fit, "ab"), strict=True))
    spans = []
    for name, model in models.items():
        expected = numpy_sgd(fits.steps_in(tmp_path / name, 2), X, Y, lr=2 * LR)
        np.testing.assert_allclose(TORCH.weights(model.getModel()), expected, atol=1e-5)
        spans.append(sorted(map(os.path.getmtime, (tmp_path / name).iterdir())))
    first, second = sorted(spans)
    assert first[-1] < second[0]


def test_with_min_num_proc_a_restart_on_fewer_slots_loses_and_repeats_no_row(spark, frame, store, tmp_path):
    context = spark.sparkContext._jsc.sc()

    def take_away(executor):
        words = executor.cmdline()
        assert context.killExecutor(words[words.index("--executor-id") + 1])  # Spark does not replace it.

    jobs.wait_for(lambda: context.getExecutorIds().size() == 2)
    estimator = TORCH.estimator(
        num_proc=2,
        min_num_proc=1,
        store=store,
        epochs=2,
        batch_size=2,
        scale_lr=False,
        grace_period=1,
        checkpoint_every_n_steps=1,
        data_loader_class=fits.watched(tmp_path, pause_after=2),
    )
    try:
        model = fits.disturbed(lambda: estimator.fit(frame), tmp_path, 2, take_away)
        began = time.monotonic()
        with pytest.raises(ValueError, match=r"needs 2 task slots at once, but Spark has 1 after start_t"):
            TORCH.estimator(num_proc=2, store=store, start_timeout=1).fit(frame)
        assert time.monotonic() - began > 1
    finally:
        context.requestExecutors(1)

    before, after = fits.steps_in(tmp_path, 2), fits.steps_in(tmp_path, 1)
    rows = [row for step in before + after for row in step]
    assert len(before) == 2
    assert sorted(rows[:24]) == list(range(24))
    assert Counter(rows) == dict.fromkeys(range(24), 2)
    np.testing.assert_allclose(TORCH.weights(model.getModel()), numpy_sgd(before + after, X, Y), atol=1e-5)


def test_two_executors_score_a_model_in_the_store_from_one_copy(spark, store, tmp_path):
    scratch = Path(
        spark.sparkContext.parallelize([0], 1).map(lambda _: os.environ["SPARK_LOCAL_DIRS"]).first()
    )
    large.check_model_in_store(spark, store, tmp_path / "model")
    copies = list(scratch.parents[2].rglob("horovod-spark-ext-weights/*/weights-1"))
    assert copies and all(each.samefile(copies[0]) for each in copies)
