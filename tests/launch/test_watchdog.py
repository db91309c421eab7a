"""A stuck launch is ended and explained, and a slow one is left alone."""

import ctypes
import time
from types import SimpleNamespace

import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.launch import dispatch, heartbeat
from horovod_spark_ext.launch.channel import PULSE, STARTED, Mailbox
from horovod_spark_ext.launch.dispatch import run_workers
from horovod_spark_ext.launch.failure import WorkerLostError
from horovod_spark_ext.launch.spec import Ticket
from horovod_spark_ext.launch.watchdog import Watchdog
from horovod_spark_ext.runtime import progress, worker_context
from tests.contract.frameworks import Torch
from tests.contract.loaders import PlainLoader
from tests.launch import jobs


def launch(backend, job, folder, **limits):
    return run_workers(backend, job, (), mailbox_url=str(folder / "mail"), storage_options=None, **limits)


def test_stall_timeout_ends_a_fit_with_the_stuck_rank_its_step_and_its_stack(regression, store, caplog):
    class Blocks(PlainLoader):
        drawn = 0

        def _iterate(self):
            for batch in super()._iterate():
                if worker_context.rank() == 1 and self.drawn == 5:  # An epoch has 3 steps.
                    time.sleep(600)
                self.drawn += 1
                yield batch

    estimator = Torch().estimator(
        backend=LocalBackend(2), store=store, epochs=3, data_loader_class=Blocks, stall_timeout=2
    )
    with pytest.raises(WorkerError, match=r"rank 1 on .* is stuck after step 2 of epoch 2") as caught:
        estimator.fit_on_parquet(train_path=regression.paths["train_path"])
    assert caught.value.rank == 1
    assert "in _iterate\n    time.sleep(600)" in caught.value.traceback
    assert "Rank 0 is waiting" in str(caught.value)
    assert "retry" not in caplog.text


def test_a_worker_that_holds_the_gil_shows_its_stack_under_any_backend_and_is_ended(tmp_path):
    def job():
        jobs.start_family(tmp_path)
        progress.reach(3, 7)
        progress.enter(progress.Phase.TRAINING)
        if worker_context.rank() == 1:
            while True:
                ctypes.PyDLL(None).sleep(600)
        worker_context.current().exchange("gradients", "")

    with pytest.raises(WorkerError, match=r"rank 1 on .* is stuck after step 7 of epoch 3") as caught:
        launch(jobs.OwnProcesses(), job, tmp_path, stall_timeout=0.5)
    assert "ctypes.PyDLL(None).sleep(600)" in caught.value.traceback
    assert jobs.survivors(tmp_path) == []


@pytest.mark.release
def test_a_slow_start_and_a_long_wait_for_a_rank_that_works_are_not_a_stall(tmp_path):
    def job():
        progress.enter(progress.Phase.PREPARING)
        time.sleep(1.5)  # As compiling the first step does.
        progress.enter(progress.Phase.TRAINING)
        for _ in range(30 * worker_context.rank()):
            time.sleep(0.1)
            progress.count_batch()
        return worker_context.current().exchange("done", "yes")

    assert launch(LocalBackend(2), job, tmp_path, stall_timeout=1) == [["yes", "yes"]] * 2


def test_start_timeout_names_the_rank_that_does_not_come_to_the_rendezvous(tmp_path):
    class Started(LocalBackend):
        """The limit must not depend on how fast this machine starts a process."""

        def _follow(self, attempt, tasks, ticket):
            jobs.wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
            super()._follow(attempt, tasks, ticket)

    def job():
        jobs.start_family(tmp_path)
        time.sleep(600 * worker_context.rank())
        worker_context.current().exchange("address", "")

    with pytest.raises(WorkerError, match=r"rank 1 on .* did not meet the others within start_timeout=0.5 s"):
        launch(Started(2, start_timeout=0.5), job, tmp_path)


def test_a_backend_that_does_not_return_from_a_stall_is_reported(tmp_path, monkeypatch, caplog):
    class Lingers(jobs.OwnProcesses):
        def run(self, fn, args=(), env=None):
            results = super().run(fn, args, env)
            jobs.wait_for(lambda: "run() has not returned. Worker rank 0" in caplog.text)
            return results

    def job():
        progress.enter(progress.Phase.TRAINING)
        time.sleep(600)

    monkeypatch.setattr(dispatch, "_RETURN_SECONDS", 0.1)
    with pytest.raises(WorkerError, match="is stuck"):
        launch(Lingers(2, 2), job, tmp_path, stall_timeout=0.2)
    assert "has not returned" in caplog.text


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Calls a watchdog over two ranks each ``gap`` seconds of a made-up clock. Some ranks send pulses."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: clock.now))
    mailbox = Mailbox(str(tmp_path))
    mailbox.write(f"{STARTED}1", b"far-host")
    watchdog = Watchdog(Ticket(mailbox, 2, 600, 1800, {}), is_parent=True)

    def watch(seconds, alive, gap=1):
        for _ in range(seconds // gap):
            clock.now += gap
            names = {f"{STARTED}0", f"{STARTED}1", *(f"{PULSE}{rank}.0.{clock.now}" for rank in alive)}
            if (error := watchdog.check(names)) is not None:
                return error
        return None

    return watch


def test_a_host_that_is_silent_for_two_minutes_is_lost(watched):
    assert watched(1000, alive=[0, 1]) is None
    assert watched(115, alive=[0]) is None
    error = watched(10, alive=[0])
    assert isinstance(error, WorkerLostError)
    assert str(error).startswith("Worker rank 1 on far-host has been silent for 120 s")


def test_the_time_that_the_driver_was_suspended_does_not_count_as_silence(watched):
    assert watched(5, alive=[0, 1]) is None
    assert watched(3600, alive=[], gap=3600) is None
