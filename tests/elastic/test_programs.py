"""What notices, growth and timed checkpoints mean for programs that were not written with them in mind."""

import contextlib
import signal
import subprocess
import sys

import pytest

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.launch import growth
from tests.contract.frameworks import Torch
from tests.elastic import strikes
from tests.launch.jobs import InDriver, OwnProcesses

TORCH = Torch()
EVERY_ROW_TWICE = sorted([[row] for row in range(24)] * 2)


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        assert signal.signal(number, previous) is handler


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_a_programs_own_handler_of_ctrl_c_runs_after_the_checkpoint(fit):
    with handling(signal.SIGINT, lambda *_: sys.exit(7)), pytest.raises(SystemExit, match="7"):
        fit(TORCH, "stopped", press_ctrl_c, 5, backend=InDriver())
    _, folder = fit(TORCH, "stopped", backend=InDriver())
    assert sorted(strikes.rows_in(folder)) == EVERY_ROW_TWICE


def test_a_fit_goes_on_if_that_handler_returns(fit):
    calls = []
    with handling(signal.SIGINT, lambda number, _: calls.append(number)):
        _, folder = fit(TORCH, "kept", press_ctrl_c, 5, backend=InDriver())
    assert calls == [signal.SIGINT]
    assert sorted(strikes.rows_in(folder)) == EVERY_ROW_TWICE


def test_with_a_store_that_keeps_no_runs_a_handler_runs_at_once_and_nothing_starts_again(
    regression, tmp_path
):
    store, steps = Store.create(str(tmp_path / "store"), save_runs=False), []
    loader = strikes.noting(tmp_path, press_ctrl_c, 5)
    with handling(signal.SIGINT, lambda *_: steps.append(len(strikes.rows_in(tmp_path)))):
        TORCH.estimator(store=store, batch_size=1, data_loader_class=loader).fit_on_parquet(
            **regression.paths
        )
    assert (steps, len(strikes.rows_in(tmp_path))) == ([5], 24)


TERMINATED = """
import os, signal, sys, time
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from tests.contract.frameworks import Torch
from tests.elastic import strikes

folder, rows, driver = *sys.argv[1:], os.getpid()

def terminate_twice():
    for _ in range(2):
        os.kill(driver, signal.SIGTERM)
        time.sleep(1)

params = {"batch_size": 1, "run_id": "mine", "data_loader_class": strikes.noting(folder, terminate_twice, 5)}
estimator = Torch().estimator(store=Store.create(f"{folder}/store"), backend=LocalBackend(2), **params)
estimator.fit_on_parquet(train_path=rows)
"""


@pytest.mark.release
def test_sigterm_ends_the_driver_after_a_checkpoint(regression, tmp_path):
    command = [sys.executable, "-c", TERMINATED, tmp_path, regression.paths["train_path"]]
    assert [subprocess.run(command, timeout=200).returncode for _ in range(2)] == [-signal.SIGTERM, 0]
    assert strikes.launches_in(tmp_path) == [(2, 5), (2, 7)]


@pytest.mark.release
def test_a_backend_of_the_users_starts_again_after_a_notice(fit):
    _, folder = fit(TORCH, "own", strikes.to_worker, 5, backend=OwnProcesses())
    assert len(strikes.launches_in(folder)) == 2
    assert sorted(strikes.rows_in(folder, 0) + strikes.rows_in(folder, 1)) == EVERY_ROW_TWICE


def forgetful_train_fn(ctx):
    """It does not track its optimizer, which has a state."""
    parts = TORCH.plain_parts()
    network, optimizer = ctx.prepare(parts["model"]), parts["optimizer"]
    ctx.track(model=network)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            optimizer.zero_grad()
            ctx.backward((network(batch["x"]).squeeze(-1) - batch["y"]).square().mean())
            optimizer.step()
        for _ in ctx.val_batches():
            pass
    return network


FORGETFUL = dict.fromkeys(["model", "optimizer", "loss"]) | {"train_fn": forgetful_train_fn}


@pytest.mark.release
def test_a_fit_that_could_not_resume_does_not_grow(fit, monkeypatch):
    monkeypatch.setattr(growth, "STEADY_SECONDS", 0.1)
    monkeypatch.setattr(growth, "_PAYBACK", 0)
    backend = strikes.Changing(2, lambda sizes: 2 if sizes else 1)
    fit(TORCH, "small", backend=backend, min_num_proc=1, loader={"pause": 0.15}, **FORGETFUL)
    assert backend.sizes == [1]


@pytest.mark.release
@pytest.mark.parametrize("workers", [1, 2])
def test_a_fit_that_could_not_resume_starts_afresh_after_a_notice_in_its_first_epoch(fit, workers):
    params = {"backend": strikes.Changing(workers, None), "checkpoint_every_seconds": 0.5}
    _, folder = fit(TORCH, "fresh", strikes.to_worker, 5, loader={"pause": 0.25}, **params, **FORGETFUL)
    assert strikes.launches_in(folder)[1] == (workers, 48 // workers)
