"""SIGTERM and Ctrl-C take a checkpoint at the next step, so that no finished step is trained twice."""

import ctypes
import multiprocessing
import signal
import subprocess
import sys
import time

import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerLostError
from tests.contract.frameworks import Torch
from tests.elastic import strikes
from tests.launch.jobs import InDriver

TORCH = Torch()


@pytest.mark.engine
@pytest.mark.release_except("torch")
def test_after_sigterm_no_finished_step_is_trained_twice(framework, fit, check_undisturbed, caplog):
    model, folder = fit(framework, "noticed", strikes.to_worker, 5)
    check_undisturbed(framework, model, folder)
    assert strikes.launches_in(folder)[0] in [(2, 5), (2, 6)]
    assert "starts again from its last checkpoint. Worker rank 1 on" in caplog.text
    assert "got SIGTERM" in caplog.text and "retry" not in caplog.text


@pytest.mark.release
@pytest.mark.parametrize("strike", [strikes.to_supervisor, strikes.to_group])
def test_sigterm_to_the_supervisor_or_the_process_group_is_a_notice_too(fit, check_undisturbed, strike):
    model, folder = fit(TORCH, "noticed", strike, 5)
    check_undisturbed(TORCH, model, folder)
    assert strikes.launches_in(folder)[0] in [(2, 5), (2, 6)]


@pytest.mark.release
def test_a_notice_in_a_short_validation_waits_for_the_epochs_checkpoint(framework, fit, check_undisturbed):
    model, folder = fit(framework, "noticed", strikes.to_worker, 2, loader={"of": "validation"})
    check_undisturbed(framework, model, folder)
    assert strikes.launches_in(folder) == [(2, 12), (2, 12)]


@pytest.mark.release
@pytest.mark.parametrize("workers", [1, 3])
def test_notices_spend_no_retry_while_the_fit_gets_further(fit, workers):
    backend = LocalBackend(workers)
    _, folder = fit(TORCH, "noticed", strikes.to_worker, 2, loader={"times": 5}, backend=backend)
    assert len(strikes.launches_in(folder)) == 6
    assert len(strikes.rows_in(folder)) == 48 // workers


@pytest.mark.release
def test_a_checkpoint_that_has_begun_may_outlast_the_grace_period_and_is_the_last(fit, tmp_path):
    class Slow:
        def state_dict(self):
            if (tmp_path / "slow/rows-0").exists() and strikes.is_first(tmp_path / "sent"):
                strikes.to_worker()
                time.sleep(4)
            return {}

        def load_state_dict(self, state):
            pass

    def train_fn(ctx):
        ctx.track(slow=Slow())
        return strikes.train_fn(ctx)

    parts = dict.fromkeys(["model", "optimizer", "loss"]) | {"train_fn": train_fn}
    _, folder = fit(TORCH, "slow", grace_period=1, checkpoint_every_seconds=0, **parts)
    assert strikes.launches_in(folder) == [(2, 12), (2, 12)]


def sigterm_then_hang():
    strikes.to_worker()
    ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.


@pytest.mark.release
def test_a_validation_that_outlasts_the_grace_period_is_repeated_and_the_epoch_is_not(
    framework, fit, check_undisturbed
):
    loader = {"of": "validation", "pause": 0.1}
    params = {"grace_period": 1, "checkpoint_every_seconds": 600}
    model, folder = fit(framework, "late", sigterm_then_hang, 2, loader=loader, **params)
    if framework.name == "train_fn":  # Its loop gets one step, whose variables it may need afterwards.
        assert strikes.launches_in(folder) == [(2, 12), (2, 13)]
        for rank in (0, 1):
            lines = (folder / f"rows-{rank}").read_text().splitlines(keepends=True)
            (folder / f"rows-{rank}").write_text("".join(lines[:11] + lines[12:]))
    check_undisturbed(framework, model, folder)
    assert len(strikes.launches_in(folder)) == 2


@pytest.mark.release
def test_a_worker_that_reaches_no_checkpoint_is_stopped_after_the_grace_period(fit):
    _, folder = fit(TORCH, "late", sigterm_then_hang, 5, grace_period=1)
    assert strikes.launches_in(folder)[1] == (2, 24)


@pytest.mark.release
def test_notices_at_every_start_end_the_fit_and_do_not_wait_for_the_grace_period(fit, tmp_path, caplog):
    with pytest.raises(WorkerLostError, match=r"No retry is left \(max_retries=1\)"):
        fit(TORCH, "never", sigterm_then_hang, 1, loader={"times": 99}, max_retries=1, grace_period=600)
    assert caplog.text.count("got SIGTERM") == 3
    assert len(list((tmp_path / "never").glob("struck-*"))) == 5


@pytest.mark.release
def test_a_workers_own_children_still_die_of_sigterm_and_that_is_no_notice(fit):
    def terminate_a_child():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM

    _, folder = fit(TORCH, "parent", terminate_a_child)
    assert strikes.launches_in(folder) == [(2, 24)]


@pytest.mark.release
def test_ctrl_c_takes_a_checkpoint_and_a_second_fit_trains_the_rest(
    framework, fit, check_undisturbed, caplog
):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit(framework, "stopped", strikes.ctrl_c(), 5)
    assert "Press Ctrl-C again" in caplog.text and "fit again with run_id='stopped'" in caplog.text
    assert signal.getsignal(signal.SIGINT) is handler
    model, folder = fit(framework, "stopped")
    check_undisturbed(framework, model, folder)
    assert strikes.launches_in(folder) == [(2, 5), (2, 19)]


def test_ctrl_c_takes_a_checkpoint_also_when_the_driver_trains(fit):
    with pytest.raises(KeyboardInterrupt):
        fit(TORCH, "stopped", lambda: signal.raise_signal(signal.SIGINT), 5, backend=InDriver())
    _, folder = fit(TORCH, "stopped", backend=InDriver())
    assert sorted(strikes.rows_in(folder)) == sorted([[row] for row in range(24)] * 2)


@pytest.mark.release
def test_a_second_ctrl_c_stops_at_once(fit):
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        fit(TORCH, "stopped", strikes.ctrl_c(2, then_sleep=600), 5, grace_period=600)
    assert time.monotonic() - began < 100


IN_A_TERMINAL = """
import os, signal, sys, time
from pyspark.sql import SparkSession
from horovod_spark_ext.common.store import Store
from tests.contract.frameworks import Torch
from tests.elastic import strikes

folder, rows, group = *sys.argv[1:], os.getpgrp()
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
loader = strikes.noting(folder, lambda: (os.killpg(group, signal.SIGINT), time.sleep(2)), 5)
params = {"num_proc": 2, "batch_size": 1, "run_id": "mine", "data_loader_class": loader}
estimator = Torch().estimator(store=Store.create(f"{folder}/store"), **params)
try:
    estimator.fit_on_parquet(train_path=rows)
except KeyboardInterrupt:
    estimator.fit_on_parquet(train_path=rows)
"""


@pytest.mark.release
def test_a_terminals_ctrl_c_reaches_the_whole_group_and_leaves_the_spark_session_usable(regression, tmp_path):
    command = [sys.executable, "-c", IN_A_TERMINAL, tmp_path, regression.paths["train_path"]]
    subprocess.run(command, check=True, start_new_session=True, timeout=200)
    assert strikes.launches_in(tmp_path) == [(2, 5), (2, 7)]
