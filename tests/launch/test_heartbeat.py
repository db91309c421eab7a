"""A launch that is stuck or silent is ended and explained, and a slow one is left alone."""

import contextlib
import ctypes
import io
import os
import signal
import time

import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError, WorkerLostError
from horovod_spark_ext.runtime import progress, worker_context
from tests.contract.frameworks import Torch
from tests.contract.loaders import PlainLoader
from tests.launch import jobs


def launch(backend, job, folder, **limits):
    return jobs.launch(backend, job, folder / "mail", **limits)


@pytest.fixture
def clock(tmp_path):
    clock = jobs.FastClock(tmp_path)
    with clock.injected():
        yield clock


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
    def job():
        jobs.start_family(tmp_path)
        if worker_context.rank() == 1:
            clock.start()
            time.sleep(600)
        worker_context.current().exchange("address", "")

    # At a higher speed, the driver would not wait for the slower of the two stall reports.
    clock = jobs.FastClock(tmp_path, speed=1)
    message = r"rank 1 on .* did not meet the others within start_timeout=1 s"
    with clock.injected(), pytest.raises(WorkerError, match=message):
        launch(LocalBackend(2, start_timeout=1), job, tmp_path)


def test_a_backend_that_does_not_return_from_a_stall_is_reported(tmp_path, clock, caplog):
    class Lingers(jobs.OwnProcesses):
        def run(self, fn, args=(), env=None):
            results = super().run(fn, args, env)
            jobs.wait_for(lambda: "run() has not returned. Worker rank 0" in caplog.text)
            return results

    def job():
        progress.enter(progress.Phase.TRAINING)
        clock.start()
        time.sleep(600)

    with pytest.raises(WorkerError, match="is stuck"):
        launch(Lingers(1, 1), job, tmp_path, stall_timeout=30)
    assert "has not returned" in caplog.text


@pytest.mark.release
def test_a_host_that_is_silent_for_two_minutes_is_lost(clock):
    def job():
        if worker_context.rank() == 1:
            clock.start()
            os.killpg(0, signal.SIGSTOP)  # The group is this worker and its supervisor.
        time.sleep(600)

    with pytest.raises(WorkerLostError, match=r"^Worker rank 1 on \S+ has been silent for 120 s"):
        LocalBackend(2).run(job)
    assert clock.monotonic() > 110


def test_the_time_for_which_a_launch_was_suspended_does_not_count_as_silence(tmp_path):
    def job():
        worker_context.current().exchange("up", "")
        time.sleep(0.5)
        clock.start()
        time.sleep(1)
        return "done"

    clock = jobs.FastClock(tmp_path, speed=1, jump=3600)
    with clock.injected():
        assert launch(jobs.OwnProcesses(), job, tmp_path) == ["done"] * 2


@pytest.mark.release
def test_heartbeats_go_on_and_output_waits_while_the_drivers_screen_is_blocked(tmp_path, clock):
    class Blocked(io.StringIO):
        def write(self, text):
            jobs.wait_for(lambda: clock.monotonic() > 200)  # Either side gives up after 120 s of silence.
            return super().write(text)

    def job():
        worker_context.current().exchange("up", "")
        clock.start()
        lines = most_waiting = 0
        while clock.monotonic() < 200:
            print(lines)
            lines, most_waiting = lines + 1, max(most_waiting, len(list(tmp_path.glob("mail/*/output.*"))))
            time.sleep(0.02)
        return lines, most_waiting

    with contextlib.redirect_stdout(Blocked()) as screen:
        results = launch(jobs.OwnProcesses(), job, tmp_path)
    for rank, (lines, most_waiting) in enumerate(results):
        own = [line for line in screen.getvalue().splitlines() if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}]<stdout>:{number}" for number in range(lines)]
        assert most_waiting < 100
