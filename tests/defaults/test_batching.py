"""A number of workers that the user did not choose changes neither the batch nor the rate."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import LR, MOMENTUM, Torch, numpy_sgd, regression_rows, write_rows
from tests.manual import blocks
from tests.recovery.loaders import preempted_after, take_steps
from tests.stored.make import FILES, X, Y

# What the fits in default-size-runs-2 had trained on, on local[2], when they were interrupted.
STORED_STEPS = [
    [9, 0, 3, 21, 12, 14, 13, 23],
    [17, 2, 18, 20, 1, 11, 16, 8],
    [6, 5, 4, 10, 15, 22, 19, 7],
    [19, 16, 8, 21, 11, 15, 14, 4],
    [12, 22, 3, 17, 23, 18, 2, 7],
]


def readme_on(master):
    """All that the README's program prints, and its loss."""
    [program] = blocks("README.md")
    program = "import torch; torch.manual_seed(0)\n" + program.replace("local[2]", master)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    return printed, float(re.search(r"\{'loss': (\S+)\}", printed)[1])


@pytest.mark.release
def test_the_readmes_program_learns_on_eight_slots_and_says_how_to_use_the_idle_ones():
    printed, loss = readme_on("local[8]")
    assert loss < 1e-3
    assert (
        "Training on 2 workers with a batch of 32 rows (16 each) and a learning rate of 0.1. "
        "6 of 8 task slots are idle: batch_size=128 would use them all"
    ) in printed


@pytest.mark.release
@pytest.mark.timeout(600)
def test_the_readmes_program_reaches_the_same_loss_on_any_machine():
    losses = [readme_on(f"local[{slots}]")[1] for slots in (1, 2, 3, 8)]
    print(losses)
    # The loss starts near 1 and falls by a steady factor, so this is a difference of a few steps in 280.
    assert max(losses) < 1.5 * min(losses) < 1e-3


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    x, y = regression_rows(96)
    return x, y, write_rows(tmp_path_factory.mktemp("table"), x=x, y=y)


def fit_and_check(framework, table, notes, capfd, *, whole_batch, rate, **params):
    x, y, path = table
    estimator = framework.estimator(data_loader_class=preempted_after(None, notes), verbose=1, **params)
    model = estimator.fit_on_parquet(train_path=path)
    steps = take_steps(notes)[: len(x) // whole_batch]
    assert {len(rows) for rows in steps} == {whole_batch}
    np.testing.assert_allclose(framework.weights(model.getModel()), numpy_sgd(steps, x, y, rate), atol=1e-6)
    return re.search(r"Training on .*", capfd.readouterr().out)[0]


@pytest.mark.release_except("keras")
def test_by_default_two_slots_share_the_batch_at_the_users_rate(framework, spark, table, tmp_path, capfd):
    line = fit_and_check(
        framework, table, tmp_path, capfd, whole_batch=32, rate=LR, num_proc=None, batch_size=32
    )
    assert line == "Training on 2 workers with a batch of 32 rows (16 each) and a learning rate of 0.02."


def test_a_batch_too_small_to_share_leaves_a_slot_idle(spark, table, tmp_path, capfd):
    line = fit_and_check(
        Torch(), table, tmp_path, capfd, whole_batch=24, rate=LR, num_proc=None, batch_size=24
    )
    assert line.startswith("Training on 1 worker with a batch of 24 rows and a learning rate of 0.02. 1 of 2")
    assert "batch_size=32 would use them all, and so would num_proc=2 with global_batch_size=24" in line


@pytest.mark.parametrize(
    "choice",
    [
        {"num_proc": None, "scale_lr": True},
        pytest.param({"num_proc": 2}, marks=pytest.mark.release),
        pytest.param({"backend": LocalBackend(2)}, marks=pytest.mark.release),
    ],
    ids=["scale_lr", "num_proc", "backend"],
)
def test_a_choice_of_workers_or_of_scaling_gives_each_worker_a_batch(spark, table, tmp_path, capfd, choice):
    line = fit_and_check(
        Torch(), table, tmp_path, capfd, whole_batch=24, rate=2 * LR, batch_size=12, **choice
    )
    assert line.endswith("a batch of 24 rows (12 each) and a learning rate of 0.04 (0.02 x 2).")


@pytest.mark.release
def test_a_least_number_of_workers_need_not_divide_the_batch(spark, table, tmp_path, capfd):
    given = {"num_proc": None, "min_num_proc": 2, "batch_size": 19}
    line = fit_and_check(Torch(), table, tmp_path, capfd, whole_batch=19, rate=LR, **given)
    assert line.startswith("Training on 2 workers with a batch of 19 rows (9 or 10 each)")


@pytest.mark.release
def test_a_run_of_version_2_keeps_its_batch_and_rate_and_loses_no_row(framework, spark, store, tmp_path):
    shutil.copytree(FILES / "default-size-runs-2", store.get_localized_path(store.get_runs_path()))
    rows = write_rows(tmp_path / "rows", x=X, y=Y)
    estimator = framework.estimator(
        num_proc=None,
        store=store,
        run_id=framework.name,
        epochs=3,
        data_loader_class=preempted_after(None, tmp_path),
    )
    steps = list(STORED_STEPS)
    # The second fit finds a record and checkpoints of the present version.
    for count in (4, 9):
        model = estimator.fit_on_parquet(train_path=rows)
        steps += take_steps(tmp_path)[:count]
        expected = numpy_sgd(steps, X, Y, lr=2 * LR)
        np.testing.assert_allclose(framework.weights(model.getModel()), expected, atol=1e-5)
    passes = np.reshape(steps, (6, 24))
    assert np.sort(passes).tolist() == [list(range(24))] * 6


@pytest.mark.release
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("scaling", [{}, {"scale_lr": False}], ids=["scaled", "unscaled"])
def test_a_run_of_version_2_keeps_the_steps_of_a_summed_loss_on_fewer_workers(
    spark, store, tmp_path, monkeypatch, weights, scaling
):
    from torch import nn

    from horovod_spark_ext.spark_ml.batching import WholeBatches

    shutil.copytree(FILES / "default-size-runs-2", store.get_localized_path(store.get_runs_path()))
    real = WholeBatches.workers_for
    monkeypatch.setattr(WholeBatches, "workers_for", lambda self, slots, least: real(self, 1, least))
    estimator = Torch().estimator(
        num_proc=None,
        store=store,
        run_id="torch",
        epochs=2,
        loss=nn.MSELoss(reduction="sum"),
        sample_weight_col=weights,
        data_loader_class=preempted_after(None, tmp_path),
        **scaling,
    )
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path / "rows", x=X, y=Y, w=np.ones(24)))
    [last] = take_steps(tmp_path)[:1]
    before, earlier = (numpy_sgd(STORED_STEPS[:count], X, Y, lr=2 * LR) for count in (5, 4))
    design = np.c_[X, np.ones(24)][last]
    # Its two workers averaged their sums, or with sample weights their means.
    gradient = 2 * design.T @ (design @ before - Y[last]) / (8 if weights else 2)
    velocity = MOMENTUM * (earlier - before) / (2 * LR) + gradient
    expected = before - (LR if scaling else 2 * LR) * velocity
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)


@pytest.mark.release
def test_a_run_of_version_2_warms_up_from_the_rate_of_one_of_its_workers(spark, store, tmp_path):
    from horovod_spark_ext.keras.callbacks import LearningRateWarmupCallback
    from tests.contract.frameworks import Keras

    shutil.copytree(FILES / "default-size-runs-2", store.get_localized_path(store.get_runs_path()))
    warm_up = LearningRateWarmupCallback(LR, warmup_epochs=10)
    estimator = Keras().estimator(
        num_proc=None, store=store, run_id="keras", epochs=2, scale_lr=False, callbacks=[warm_up]
    )
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path / "rows", x=X, y=Y))
    # The run had two workers, so the rate climbs from a half, and two of the ten epochs are over.
    assert model.getHistory()["lr"][-1] == pytest.approx(LR * (0.5 + 0.5 * 2 / 10))
