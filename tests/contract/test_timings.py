"""The clock is the test's own, or the bounds are measured, so nothing depends on the machine's speed."""

import threading
import time
from types import SimpleNamespace

import pytest

from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime import timing
from horovod_spark_ext.runtime.timing import Spent
from horovod_spark_ext.spark_ml.reporting import split_timings
from horovod_spark_ext.training.feed import Feed
from tests.contract.with_text import with_text
from tests.launch.jobs import InDriver


@with_text
def test_waits_and_checkpoints_are_told_apart(framework, store, regression, monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    write, make = Run.write_checkpoint, Feed.__init__

    def slow_write(*args, **kwargs):
        clock.now += 100
        write(*args, **kwargs)

    def slow_batches(loader):
        for batch in loader:
            if threading.current_thread() is threading.main_thread():  # Not a feed behind tf.data.
                clock.now += 1000
            yield batch

    def slow_feed(self, loader, *args, **kwargs):
        make(self, loader, *args, **kwargs)
        self._batches = slow_batches(loader)

    monkeypatch.setattr(Run, "write_checkpoint", slow_write)
    monkeypatch.setattr(Feed, "__init__", slow_feed)
    estimator = framework.estimator(store=store, epochs=2)
    timings = estimator.fit_on_parquet(train_path=regression.paths["train_path"]).getTimings()

    assert (timings["checkpoints"], timings["compute"], timings["lost"]) == (200, 0, 0)
    assert timings["data"] >= 5000
    assert "waited for data" in caplog.text


@with_text
def test_the_first_batch_is_part_of_the_start(framework, store, regression, monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    make = Feed.__init__

    def late_batches(loader):
        clock.now += 1000
        yield from loader

    def late_feed(self, loader, *args, **kwargs):
        make(self, loader, *args, **kwargs)
        self._batches = late_batches(loader)

    monkeypatch.setattr(Feed, "__init__", late_feed)
    estimator = framework.estimator(store=store, inmemory_cache_all=True)
    timings = estimator.fit_on_parquet(train_path=regression.paths["train_path"]).getTimings()

    assert clock.now >= 1000
    assert (timings["data"], timings["compute"]) == (0, 0)
    assert "waited for data" not in caplog.text


@pytest.mark.release_except("torch")
@with_text
def test_each_part_lies_within_its_own_interval_and_is_saved_with_the_model(
    framework, store, regression, spark, tmp_path
):
    class SlowToStart(InDriver):
        def run(self, fn, args=(), env=None):
            self.called = time.perf_counter()
            time.sleep(0.5)
            self.started = time.perf_counter()
            results = super().run(fn, args, env)
            self.ended = time.perf_counter()
            return results

    backend, df = SlowToStart(), spark.read.parquet(regression.paths["train_path"])
    estimator = framework.estimator(store=store, backend=backend)
    began = time.perf_counter()
    model = estimator.fit(df)
    timings = model.getTimings()
    assert 0 < timings["staging"] < backend.called - began
    assert backend.started - backend.called < timings["start"]
    assert 0 < timings["data"] + timings["compute"] + timings["checkpoints"] < backend.ended - backend.started
    assert timings["lost"] == 0 and min(timings.values()) >= 0
    model.save(str(tmp_path / "model"))
    assert type(model).load(str(tmp_path / "model")).getTimings() == timings


@pytest.mark.parametrize(("waited", "warns"), [(1.9, False), (2.1, True)])
def test_a_short_wait_is_no_cause_for_a_warning(waited, warns, caplog):
    split_timings(10, 0, 0, [Spent(training=3, data=waited)])
    assert ("waited for data" in caplog.text) == warns


@pytest.mark.parametrize(("waited", "warns"), [(19, False), (21, True)])
def test_the_rank_that_waits_longest_is_named_beyond_a_fifth(waited, warns, caplog):
    ranks = [Spent(training=100, data=1, checkpoints=5), Spent(training=100, data=waited)]
    assert split_timings(150, 30, 8, ranks) == {
        "staging": 30,
        "start": 12,
        "data": waited,
        "compute": 95 - waited,
        "checkpoints": 5,
        "lost": 8,
    }
    assert ("rank 1 waited for data for 21%" in caplog.text) == warns
