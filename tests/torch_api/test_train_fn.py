"""A training loop of the user's own, against the built-in loop and against one plain process."""

import os
import re
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torchmetrics import Metric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.regression import MeanAbsoluteError
from torchmetrics.wrappers import Running

from horovod_spark_ext import DivergedError
from horovod_spark_ext.collectives.roll_call import RollCall
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.torch import TorchEstimator, TorchModel, TrainContext
from tests.contract.frameworks import Torch, numpy_sgd, write_rows
from tests.contract.loaders import PlainLoader
from tests.launch.jobs import InDriver
from tests.recovery.loaders import preempted_after, take_steps
from tests.recovery.networks import Noisy
from tests.torch_api import loops
from tests.torch_api.networks import zero_linear

IN_ORDER = np.arange(24).reshape(6, 4).tolist()
weights_of = Torch().weights


def settings(workers=1, **params):
    return {
        "feature_cols": ["x"],
        "label_cols": ["y"],
        "batch_size": 4,
        "random_seed": 0,
        "verbose": 0,
        "collective": os.environ.get("TEST_COLLECTIVE"),
        "backend": InDriver() if workers == 1 else LocalBackend(workers),
    } | params


@pytest.fixture
def fit(regression):
    def run(function, workers=1, **params):
        estimator = TorchEstimator(train_fn=function, **settings(workers, **params))
        return estimator.fit_on_parquet(**regression.paths)

    return run


def built_in(regression, workers=1, **params):
    network = Noisy()
    parts = {
        "model": network,
        "optimizer": torch.optim.Adam(network.parameters(), 0.05),
        "loss": nn.MSELoss(),
    }
    estimator = TorchEstimator(**parts, scale_lr=False, **settings(workers, **params))
    return estimator.fit_on_parquet(**regression.paths)


def assert_same(model, expected):
    torch.testing.assert_close(
        model.getModel().state_dict(), expected.getModel().state_dict(), rtol=0, atol=0
    )
    assert model.getEpochMetrics() == expected.getEpochMetrics()
    assert model.getHistory() == expected.getHistory()


def batch_of(regression, rows):
    return {"x": torch.from_numpy(regression.x[rows]), "y": torch.from_numpy(regression.y[rows])}


def updates(notes, passes):
    """The rows of each update of a one-epoch fit."""
    steps = take_steps(notes)
    return [[row for step in steps[at : at + passes] for row in step] for at in range(0, len(steps), passes)]


@pytest.mark.parametrize(
    ("step", "params"),
    [
        (loops.plain_step, {}),
        (loops.plain_step, {"mixed_precision": "bfloat16"}),
        (loops.plain_step, {"batch_size": 23, "loader_num_epochs": 1}),  # BatchNorm gets a last single row.
        (loops.plain_step, {"monitor": "val_loss", "mode": "max", "patience": 1}),
        (loops.our_step, {"backward_passes_per_step": 4}),
        (loops.our_step, {"backward_passes_per_step": 2, "mixed_precision": "float16"}),
    ],
)
def test_a_fit_equals_the_built_in_one_bit_for_bit(step, params, fit, regression):
    model = fit(partial(loops.noisy, step=step), epochs=3, **params)
    assert_same(model, built_in(regression, epochs=3, **params))
    assert "forward" not in vars(model.getModel())


def test_the_built_in_loop_is_a_function_of_the_same_context(fit, regression, monkeypatch):
    calls = []

    def noting(name, method):
        return lambda *args, **kwargs: (calls.append(name), method(*args, **kwargs))[1]

    for name in ("prepare", "track", "epochs", "train_batches", "val_batches", "backward"):
        monkeypatch.setattr(TrainContext, name, noting(name, getattr(TrainContext, name)))
    built_in(regression, epochs=2)
    assert calls == ["prepare", "track", "epochs", *["train_batches", *["backward"] * 6, "val_batches"] * 2]


@pytest.mark.release
def test_the_built_in_loop_makes_no_roll_calls(regression):
    def refuse(*args):
        raise RuntimeError("a roll call")

    def loss(output, label):
        RollCall._send = refuse
        return nn.functional.mse_loss(output, label)

    def train(ctx):
        RollCall._send = refuse
        return loops.noisy(ctx)

    parts = {"model": zero_linear(), "learning_rate": 0.01, "loss": loss}
    model = TorchEstimator(**parts, **settings(2)).fit_on_parquet(**regression.paths)
    assert set(model.getEpochMetrics()[0]) == {"epoch", "loss", "val_loss"}
    with pytest.raises(WorkerError, match="a roll call"):
        TorchEstimator(train_fn=train, **settings(2)).fit_on_parquet(**regression.paths)


@pytest.mark.engine
def test_three_workers_equal_the_built_in_fit_also_after_one_is_killed_inside_an_epoch(
    fit, regression, store, tmp_path
):
    shared = {"epochs": 2, "batch_size": 2}
    expected = built_in(regression, 3, **shared)
    assert_same(fit(loops.noisy, 3, **shared), expected)
    killed = partial(loops.noisy, before_step=partial(loops.kill_once, rank=1, step=7, notes=tmp_path))
    assert_same(fit(killed, 3, store=store, checkpoint_every_n_steps=2, **shared), expected)
    steps = list(map(int, (tmp_path / "steps").read_text().split()))
    assert steps[:7] == list(range(7)) and steps[7:][-2:] == [6, 7] and len(steps) <= 10


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.release)])
def test_a_loop_with_state_everywhere_ends_with_the_same_bits_after_any_interruption(workers, fit, store):
    shared = {"epochs": 3, "batch_size": 4 if workers == 1 else 2, "train_steps_per_epoch": 3}
    expected = fit(loops.stateful, workers, data_loader_class=PlainLoader, **shared)
    steps = 1 if workers == 1 else 4
    shared |= {"store": store, "run_id": "run", "checkpoint_every_n_steps": 1}
    for _ in range(8 // steps):
        with pytest.raises(WorkerError, match="preempted"):
            fit(loops.stateful, workers, data_loader_class=preempted_after(steps), **shared)
    assert_same(fit(loops.stateful, workers, data_loader_class=preempted_after(1), **shared), expected)
    assert [each["total_steps"] for each in expected.getEpochMetrics()] == [9] * 3


@pytest.mark.parametrize(
    ("workers", "passes"), [(1, 4), (3, 1), pytest.param(3, 3, marks=pytest.mark.release)]
)
@pytest.mark.engine
def test_a_gan_with_two_optimizers_equals_one_process(workers, passes, fit, regression, tmp_path):
    model = fit(
        partial(loops.gan, is_plain=passes == 1),
        workers,
        batch_size=2,
        backward_passes_per_step=passes,
        data_loader_class=preempted_after(None, tmp_path),
    )
    networks = loops.gan_parts()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.5) for each in networks]
    for rows in updates(tmp_path, passes):
        loops.gan_step(networks, optimizers, batch_of(regression, rows), torch.Tensor.backward)
    np.testing.assert_allclose(weights_of(model.getModel()), weights_of(networks[0]), atol=1e-6)


@pytest.mark.parametrize("workers", [1, 3, pytest.param(8, marks=pytest.mark.release)])
@pytest.mark.engine
def test_counts_with_accumulation_and_clipping_equal_one_process(workers, fit, regression, tmp_path):
    loader, passes = preempted_after(None, tmp_path), 2 if workers == 8 else 5
    model = fit(
        loops.counted, workers, batch_size=1, backward_passes_per_step=passes, data_loader_class=loader
    )
    network = zero_linear()
    optimizer, norms = torch.optim.SGD(network.parameters(), 0.1, 0.5), []
    for rows in updates(tmp_path, passes):
        optimizer.zero_grad()
        loops.positive_loss(network, batch_of(regression, rows))[0].backward()
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), 3.0))
        optimizer.step()
    assert max(norms) > 3 and (regression.y <= 1).any()
    np.testing.assert_allclose(weights_of(model.getModel()), weights_of(network), atol=1e-6)
    validation = {"x": torch.from_numpy(regression.val_x), "y": torch.from_numpy(regression.val_y)}
    expected = loops.positive_loss(network, validation)[0].item()
    assert model.getEpochMetrics() == [{"epoch": 0, "val_loss": pytest.approx(expected, rel=1e-5)}]


@pytest.mark.engine
def test_a_plain_backward_weights_ranks_that_have_unequal_rows(regression, tmp_path):
    path = write_rows(tmp_path / "rows", x=regression.x[:22], y=regression.y[:22])
    loader = preempted_after(None, tmp_path)
    shared = settings(3, batch_size=3, epochs=9, loader_num_epochs=1, data_loader_class=loader)
    model = TorchEstimator(train_fn=loops.regression, **shared).fit_on_parquet(train_path=path)
    last_batches = [path.read_text().splitlines()[-1] for path in tmp_path.glob("rank-*")]
    assert len({each.count(",") for each in last_batches}) > 1
    expected = numpy_sgd(take_steps(tmp_path), regression.x, regression.y)
    np.testing.assert_allclose(weights_of(model.getModel()), expected, atol=1e-6)


def test_an_overflow_in_float16_skips_the_update_and_clipping_sees_true_gradients(fit):
    norms = []

    def step(ctx, net, optimizer, batch):
        before = weights_of(net)
        ctx.backward(loss := loops.mse(net, batch))
        norm = float(nn.utils.clip_grad_norm_(net.parameters(), 100))
        optimizer.step()
        optimizer.zero_grad()
        assert (weights_of(net) == before).all() == (norm == 0)
        norms.append(norm)
        if ctx.step == ctx.total_steps - 1:
            assert norms[0] == 0 and 0 < max(norms) < 100
        return loss

    model = fit(partial(loops.regression, step=step), epochs=2, mixed_precision="float16")
    assert weights_of(model.getModel()).any()


def closure_step(ctx, net, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        (loss := loops.mse(net, batch)).backward()
        return loss

    return optimizer.step(closure)


@pytest.mark.release
def test_a_line_search_takes_one_path_on_all_ranks(fit):
    searching = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")
    model = fit(
        partial(loops.regression, optimizer=(searching,), step=closure_step), 3, batch_size=8, epochs=2
    )
    np.testing.assert_allclose(weights_of(model.getModel()), [1, -2, 0.5, 1], atol=1e-3)


@pytest.mark.parametrize("workers", [1, 3, pytest.param(8, marks=pytest.mark.release)])
@pytest.mark.release
def test_logged_values_are_those_of_all_the_rows(workers, fit, regression):
    model = fit(loops.logging, workers, batch_size=3 if workers == 8 else 2, epochs=2)
    feature, label = regression.x[:, 1], regression.y
    expected = {
        "train_mae": np.abs(feature - label).mean(),
        "train_r": np.corrcoef(feature, label)[0, 1],
        "label": label.mean(),
        "last_rank": workers - 1,
        "val_auc": roc_auc_score(regression.val_y > 1, regression.val_x[:, 2]),
        "val_label": regression.val_y.mean(),
        "val_seen": regression.val_y.mean(),
    }
    assert model.getEpochMetrics() == [pytest.approx(expected | {"epoch": at}, rel=1e-5) for at in (0, 1)]
    assert model.getHistory()[0]["validation"]["all_metrics"][0].keys() == {"auc", "label", "seen"}


def test_a_metric_that_keeps_every_batch_is_not_copied_batch_by_batch(fit, regression, monkeypatch):
    copy_tensor, copied = torch.Tensor.__deepcopy__, []
    monkeypatch.setattr(torch.Tensor, "__deepcopy__", lambda *args: copied.append(1) or copy_tensor(*args))

    def train(ctx):
        area = BinaryAUROC()
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                area.update(batch["x"][:, 2].sigmoid(), batch["y"] > 1)
                ctx.log(auc=area)
        return nn.Linear(3, 1)

    [epoch] = fit(train, batch_size=1).getEpochMetrics()

    assert epoch["auc"] == pytest.approx(roc_auc_score(regression.y > 1, regression.x[:, 2]))
    assert len(copied) < len(regression.y)


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.release)])
def test_a_running_metric_has_the_last_batches_of_all_ranks(workers, regression):
    network = zero_linear()
    parts = {"model": network, "optimizer": torch.optim.SGD(network.parameters(), 0), "loss": nn.MSELoss()}
    params = settings(workers, batch_size=6 // workers, shuffle=False)
    estimator = TorchEstimator(metrics=[Running(MeanAbsoluteError(), window=4)], **parts, **params)

    [epoch] = estimator.fit_on_parquet(**regression.paths).getEpochMetrics()

    assert epoch["running"] == pytest.approx(np.abs(regression.y).mean(), rel=1e-5)


def test_in_the_driver_a_metric_finds_its_lists_as_it_does_in_plain_torch(regression):
    class Median(Metric):
        def __init__(self):
            super().__init__()
            self.add_state("labels", [], dist_reduce_fx="cat")

        def update(self, output, label):
            self.labels.append(label)

        def compute(self):
            return torch.cat(self.labels).quantile(0.5)

    [epoch] = built_in(regression, metrics=[Median()]).getEpochMetrics()

    assert epoch["median"] == pytest.approx(np.median(regression.y))


STRAYING = {
    "raise": "^Worker rank 1 .* raised KeyError: 'only here'",
    "break before backward": "Rank 1 left the loop over ctx.train_batches.. after 2 steps of epoch 1",
    "break after the step": "Rank 1 left the loop over ctx.train_batches.* 0, 2 asked for the next batch",
    "break before all_reduce": "Rank 1 left the loop over ctx.train_batches.* another rank is still in it",
    "all_reduce": "while rank 1 waits in torch.distributed.all_reduce",
    "continue": "Rank 1 asked for the next batch in step 2 of epoch 1, while ranks 0, 2 began a backward",
    "no count": "Rank 1 began a backward pass in step 2 of epoch 1, while ranks 0, 2 called .* with a count",
    "return": "Rank 1 left the loop over ctx.train_batches",
    "break in validation": "Rank 1 left the loop over ctx.val_batches",
    "break the epochs": "Rank 1 left the loop over ctx.epochs",
}


@pytest.mark.parametrize("deed", STRAYING, ids=lambda deed: deed.replace(" ", "_"))
@pytest.mark.release_except("raise", "break_before_backward")
@pytest.mark.engine
def test_a_rank_that_leaves_a_loop_alone_is_named(deed, fit):
    with pytest.raises(WorkerError, match=STRAYING[deed]):
        fit(partial(loops.strays, deed=deed), 3, batch_size=2, epochs=2)


@pytest.mark.parametrize(
    ("deed", "rank", "steps"),
    [("stop", 1, [2]), ("break after the step", None, [2, 4]), ("break the epochs", None, [4])],
    ids=["stop", "batches", "epochs"],
)
@pytest.mark.release_except("stop")
@pytest.mark.engine
def test_one_rank_may_stop_the_fit_and_all_may_break(deed, rank, steps, fit, regression, tmp_path):
    loader = preempted_after(None, tmp_path)
    function = partial(loops.strays, deed=deed, rank=rank)
    model = fit(function, 3, batch_size=2, epochs=2, data_loader_class=loader)
    assert [each["steps"] for each in model.getEpochMetrics()] == steps
    assert all("val_loss" in each for each in model.getEpochMetrics())
    expected = numpy_sgd(take_steps(tmp_path)[: steps[-1]], regression.x, regression.y)
    np.testing.assert_allclose(weights_of(model.getModel()), expected, atol=1e-6)


@pytest.mark.release
def test_a_collective_in_unequal_numbers_of_validation_batches_is_named(regression, tmp_path):
    paths = regression.paths | {
        "val_path": write_rows(tmp_path / "v", x=regression.x[:7], y=regression.y[:7])
    }
    function = partial(loops.strays, deed="all_reduce in validation")
    with pytest.raises(WorkerError, match=r"ended ctx.val_batches.* waits in torch.distributed.all_reduce"):
        TorchEstimator(train_fn=function, **settings(3, val_batch_size=1)).fit_on_parquet(**paths)


@pytest.mark.engine
def test_all_ranks_may_break_though_only_some_hold_the_loop(fit, regression, tmp_path):
    loader = preempted_after(None, tmp_path)
    model = fit(loops.breaks_under_a_bar, 3, batch_size=2, epochs=3, data_loader_class=loader)
    assert [each.get("steps") for each in model.getEpochMetrics()] == [2, None]
    expected = numpy_sgd(take_steps(tmp_path)[:4], regression.x, regression.y)
    np.testing.assert_allclose(weights_of(model.getModel()), expected, atol=1e-6)


@pytest.mark.release
def test_the_gradients_that_a_loop_asks_for_are_not_weighted_by_its_rows(regression, tmp_path):
    path = write_rows(tmp_path / "rows", x=regression.x[:22], y=regression.y[:22])
    loader = preempted_after(None, tmp_path)
    shared = settings(3, batch_size=3, epochs=9, loader_num_epochs=2, data_loader_class=loader)
    for first_step in (0, 1):  # The last step, whose rows are unequal, is of each kind once.
        function = partial(loops.regression, step=partial(loops.penalised_step, first_step=first_step))
        model = TorchEstimator(train_fn=function, **shared).fit_on_parquet(train_path=path)
        network = zero_linear()
        optimizer = torch.optim.SGD(network.parameters(), 0.02, 0.5)
        for rows in take_steps(tmp_path):
            loops.penalised_step(SimpleNamespace(step=1), network, optimizer, batch_of(regression, rows))
        np.testing.assert_allclose(weights_of(model.getModel()), weights_of(network), atol=1e-6)


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.release)])
def test_an_epoch_has_the_values_of_its_last_validation_also_after_a_restart(workers, fit, regression, store):
    shared = {"store": store, "run_id": "run", "checkpoint_every_n_steps": 1, "batch_size": 2}
    with pytest.raises(WorkerError, match="preempted"):
        fit(loops.validates_inside, workers, data_loader_class=preempted_after(3), **shared)
    model = fit(loops.validates_inside, workers, data_loader_class=preempted_after(None), **shared)
    outputs = model.getModel()(torch.from_numpy(regression.val_x)).detach().numpy().reshape(-1)
    loss = np.mean((outputs - regression.val_y) ** 2)
    expected = {"epoch": 0, "val_loss": loss, "val_error": loss, "val_step": 2}
    assert model.getEpochMetrics() == [pytest.approx(expected, rel=1e-5)]


def test_no_checkpoint_lies_among_batches_that_a_loop_has_only_collected(fit, store):
    shared = {"store": store, "run_id": "run", "checkpoint_every_n_steps": 1}
    with pytest.raises(WorkerError, match="preempted"):
        fit(loops.collects, data_loader_class=preempted_after(5), **shared)
    model = fit(loops.collects, data_loader_class=preempted_after(None), **shared)
    assert_same(model, fit(loops.collects, data_loader_class=PlainLoader))


def test_a_loop_that_is_left_but_still_held_ends_at_the_next_call(fit):
    def train(ctx):
        net = ctx.prepare(zero_linear())
        optimizer = torch.optim.SGD(net.parameters(), 0.02)
        ctx.track(model=net)
        before = ctx.val_batches()
        next(before)
        for _ in ctx.epochs():
            batches = ctx.train_batches()
            for batch in batches:
                loops.plain_step(ctx, net, optimizer, batch)
                inside = ctx.val_batches()
                next(inside)
                if ctx.step % 2:
                    break
            ctx.log(step=ctx.step)
        return net

    assert [each["step"] for each in fit(train, epochs=2).getEpochMetrics()] == [1, 3]
    assert torch.is_grad_enabled()


def partly_tracked(ctx, *, omits):
    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    objects = {"network": net, "optimizer": optimizer, "scheduler": scheduler}
    ctx.track(**{name: each for name, each in objects.items() if name != omits})
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            loops.plain_step(ctx, net, optimizer, batch)
        scheduler.step(1.0)
    return zero_linear() if omits == "result" else net


@pytest.mark.parametrize("omits", ["network", "optimizer", "scheduler"])
def test_a_run_with_untracked_state_warns_and_is_never_resumed(omits, fit, store):
    with pytest.warns(UserWarning, match=f"does not pass the .*{omits}.* to ctx.track"):
        fit(partial(partly_tracked, omits=omits), store=store, run_id="run")
    with pytest.raises(WorkerError, match=f"cannot go on from its checkpoint, which lacks the .*{omits}"):
        fit(partial(partly_tracked, omits=omits), store=store, run_id="run")


def test_a_run_is_not_resumed_by_another_loop(fit, regression, store):
    shared = {"store": store, "run_id": "run"}
    fit(partial(partly_tracked, omits=None), **shared)
    with pytest.raises(WorkerError, match=r"holds the state of .*scheduler.*, but train_fn tracks"):
        fit(partial(partly_tracked, omits="scheduler"), **shared)
    with pytest.raises(WorkerError, match="that train_fn returned is not tracked"):
        fit(partial(partly_tracked, omits="result"), **shared)
    with pytest.raises(ValueError, match="another network or objective"):
        built_in(regression, **shared)


def scheduled(ctx, *, rate):
    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.SGD(net.parameters(), rate)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, ctx.total_steps)
    ctx.track(model=net, optimizer=optimizer, scheduler=scheduler)
    for _ in ctx.epochs():
        ctx.log(rate=optimizer.param_groups[0]["lr"])
        for batch in ctx.train_batches():
            loops.plain_step(ctx, net, optimizer, batch)
            scheduler.step()
    return net


SCHEDULES = {
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.05, steps),
    "warm-up": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.CosineAnnealingLR(optimizer, steps)],
        [3],
    ),
}


def averaged(ctx, *, schedule):
    """Has a loss scaler of its own, and returns a running average of a copy of the network."""
    net = ctx.prepare(Noisy())
    average, scaler = AveragedModel(net), torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer = torch.optim.AdamW(net.parameters(), 0.05)
    scheduler = SCHEDULES[schedule](optimizer, ctx.total_steps)
    ctx.track(scheduler=scheduler, optimizer=optimizer, model=net, average=average, scaler=scaler)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            optimizer.zero_grad()
            scaler.scale(loops.mse(net, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            average.update_parameters(net)
            ctx.log(scale=scaler.get_scale(), rate=scheduler.get_last_lr()[0])
    return average.module


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_a_scaler_and_an_average_resume_with_the_same_bits(schedule, fit, store):
    function, shared = partial(averaged, schedule=schedule), {"epochs": 2, "mixed_precision": "bfloat16"}
    expected = fit(function, data_loader_class=PlainLoader, **shared)
    shared |= {"store": store, "run_id": "run", "checkpoint_every_n_steps": 2}
    for steps in (2, 4):
        with pytest.raises(WorkerError, match="preempted"):
            fit(function, data_loader_class=preempted_after(steps), **shared)
    assert_same(model := fit(function, data_loader_class=preempted_after(6), **shared), expected)
    assert "forward" not in vars(model.getModel())


def test_a_lazy_network_resumes(fit, store):
    function = partial(loops.regression, network=lambda: nn.LazyLinear(1))
    expected = fit(function, data_loader_class=PlainLoader)
    shared = {"store": store, "run_id": "run", "checkpoint_every_n_steps": 1}
    with pytest.raises(WorkerError, match="preempted"):
        fit(function, data_loader_class=preempted_after(2), **shared)
    assert_same(fit(function, data_loader_class=preempted_after(4), **shared), expected)


def test_a_continued_run_takes_its_new_rate_and_its_longer_schedule(fit, store):
    rates = [
        fit(partial(scheduled, rate=rate), store=store, run_id="run").getEpochMetrics()[0]["rate"]
        for rate in (0.02, 0.02, 0.004)
    ]
    # The second fit begins half of the way down its cosine, and the third two thirds of the way.
    assert rates == pytest.approx([0.02, 0.02 / 2, 0.004 / 4])


@pytest.mark.release
def test_another_worker_count_trains_each_row_once_at_the_same_rate(fit, regression, store, tmp_path):
    shared = {"store": store, "run_id": "run", "epochs": 2, "batch_size": 2, "checkpoint_every_n_steps": 1}
    with pytest.raises(WorkerError, match="preempted"):
        fit(loops.regression, data_loader_class=preempted_after(3, tmp_path), **shared)
    steps = take_steps(tmp_path)
    model = fit(loops.regression, 3, data_loader_class=preempted_after(None, tmp_path), **shared)
    steps += take_steps(tmp_path)
    assert sorted(row for step in steps for row in step) == sorted([*range(24)] * 2)
    expected = numpy_sgd(steps, regression.x, regression.y)
    np.testing.assert_allclose(weights_of(model.getModel()), expected, atol=1e-6)


def test_the_context_describes_the_fit_and_no_more(regression):
    def train(ctx):
        assert isinstance(ctx, TrainContext)
        assert (ctx.rank, ctx.size, ctx.device.type, ctx.step, ctx.total_steps) == (0, 1, "cpu", 0, 12)
        described = {name: (each.dtype, each.shape) for name, each in ctx.columns.items()}
        assert described == {"x": (torch.float32, (3,)), "y": (torch.float32, (1,))}
        assert {name for name in dir(ctx) if not name.startswith("_")} == {
            *("rank", "size", "device", "step", "total_steps", "columns", "prepare", "track", "epochs"),
            *("train_batches", "val_batches", "backward", "log", "metrics", "stop"),
        }
        steps = [(ctx.step, batch["y"].shape) for _ in ctx.epochs() for batch in ctx.train_batches()]
        assert steps == [(step, (4, 1)) for step in range(12)]
        return zero_linear()

    estimator = TorchEstimator(train_fn=train, **settings(epochs=2, label_shapes=[[-1, 1]]))
    assert estimator.fit_on_parquet(**regression.paths).getEpochMetrics() == [{"epoch": 0}, {"epoch": 1}]


@pytest.mark.parametrize("logs", [True, False])
def test_a_loop_that_diverges_says_so(logs, fit):
    def step(*arguments):
        loss = loops.plain_step(*arguments)
        return loss if logs else 0

    with pytest.raises(DivergedError, match="loss is not finite" if logs else "weight is no longer finite"):
        fit(partial(loops.regression, optimizer=(torch.optim.SGD, 1e12), step=step))


def in_step(action):
    return partial(loops.regression, before_step=action)


def unprepared(ctx):
    net = zero_linear()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            loops.plain_step(ctx, net, optimizer, batch)


def layer_step(ctx, net, optimizer, batch):
    return loops.plain_step(ctx, net[1], optimizer, batch)


def broadcast_step(ctx, net, optimizer, batch):
    return nn.functional.mse_loss(net(batch["x"]).reshape(-1, 1), batch["y"])


def silenced(ctx):
    warnings.simplefilter("ignore")
    return loops.regression(ctx)


MISUSES = {
    "outputs of shape .4, 1. and labels of shape .4.,": (partial(loops.regression, step=broadcast_step), {}),
    "outputs of shape .4. and labels of shape .4, 1.,": (silenced, {"label_shapes": [[-1, 1]]}),
    "must return the trained": (lambda ctx: None, {}),
    "ctx.track takes objects with state_dict": (lambda ctx: ctx.track(epoch=3), {}),
    "ctx.track must be called before": (in_step(lambda ctx: ctx.track()), {}),
    "ctx.prepare must be called before": (in_step(lambda ctx: ctx.prepare(zero_linear())), {}),
    "inside the loop over ctx.epochs": (lambda ctx: list(ctx.train_batches()), {}),
    "at most once in an epoch": (in_step(lambda ctx: list(ctx.train_batches())), {}),
    "only once": (lambda ctx: [*ctx.epochs(), *ctx.epochs()], {}),
    "ctx.log must be called inside": (lambda ctx: ctx.log(loss=1), {}),
    "must be one number": (in_step(lambda ctx: ctx.log(errors=torch.ones(4))), {}),
    "count must be 0 or more": (in_step(lambda ctx: ctx.log(error=1, count=-1)), {}),
    "both in training and in validation": (in_step(lambda ctx: ctx.log(val_loss=1)), {}),
    "in no prepared network": (unprepared, {}),
    "backward_passes_per_step=2 takes effect in ctx.backward": (
        loops.regression,
        {"backward_passes_per_step": 2},
    ),
    "backward_passes_per_step=3 takes effect in ctx.backward": (
        partial(loops.regression, step=lambda ctx, net, _, batch: loops.mse(net, batch).backward() or 0),
        {"backward_passes_per_step": 3},
    ),
    "must call ctx.backward equally often": (
        partial(loops.regression, step=lambda ctx, *rest: ctx.step or loops.our_step(ctx, *rest)),
        {"backward_passes_per_step": 3},
    ),
    "'float16' takes effect in ctx.backward": (loops.regression, {"mixed_precision": "float16"}),
    "applies to calls of a prepared": (
        partial(loops.regression, step=layer_step),
        {"mixed_precision": "bfloat16"},
    ),
    "never reads batch..weight": (loops.regression, {"sample_weight_col": "weight"}),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_loop_that_would_go_wrong_is_refused(message, fit):
    function, params = MISUSES[message]
    with pytest.raises(WorkerError, match=message):
        fit(function, **params)
    assert torch.is_grad_enabled()


def test_the_weight_column_is_in_the_batch(fit, regression):
    def step(ctx, net, optimizer, batch):
        return loops.plain_step(ctx, net, optimizer, batch) * 0 + dict(batch)["weight"].mean()

    model = fit(partial(loops.regression, step=step), sample_weight_col="weight")
    assert model.getEpochMetrics()[0]["loss"] == pytest.approx(regression.weight.mean())


@pytest.mark.parametrize(
    "params",
    [
        {"model": zero_linear()},
        {"model_fn": zero_linear},
        {"optimizer": torch.optim.SGD(zero_linear().parameters())},
        {"optimizer_fn": lambda network: torch.optim.SGD(network.parameters())},
        {"scheduler_fn": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, steps)},
        {"max_grad_norm": 1.0},
        {"loss": nn.MSELoss()},
        {"loss_constructors": [nn.MSELoss]},
        {"loss_weights": [1.0]},
        {"metrics": ["mae"]},
        {"callbacks": [print]},
        {"train_minibatch_fn": print},
        {"learning_rate": 0.1},
        {"scale_lr": True},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_setting_that_the_function_would_ignore_is_refused(params, fit):
    [name] = params
    with pytest.raises(ValueError, match=f"{name}.*train_fn|train_fn.*{name}"):
        fit(loops.regression, **params)


@pytest.mark.release
def test_logged_values_reach_the_screen_tensorboard_and_mlflow(fit, store, tmp_path, capfd):
    import mlflow

    from tests.product import test_mlflow, test_tensorboard

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    try:
        experiment = mlflow.create_experiment("loops", artifact_location=(tmp_path / "files").as_uri())
        with mlflow.start_run(experiment_id=experiment) as run:
            model = fit(loops.logging, epochs=2, store=store, run_id="run", verbose=1)
        tracked = test_mlflow.curve(run.info.run_id, "val_auc")
    finally:
        mlflow.set_tracking_uri(None)
    expected = test_tensorboard.history(model, "val_auc")
    assert tracked == expected
    assert test_tensorboard.curve(test_tensorboard.logs_of(store) / "epochs", "epochs/val_auc") == expected
    assert len(re.findall(r"Epoch \d/2 .*val_auc=", capfd.readouterr().out)) == 2


@pytest.mark.release
def test_the_model_transforms_saves_loads_and_evaluates(spark, regression, tmp_path):
    df = spark.read.parquet(write_rows(tmp_path / "rows", x=regression.x, y=regression.y))
    TorchEstimator(train_fn=loops.regression, **settings(shuffle=False)).save(str(tmp_path / "estimator"))
    TorchEstimator.load(str(tmp_path / "estimator")).setBackend(InDriver()).fit(df).save(
        str(tmp_path / "model")
    )
    model = TorchModel.load(str(tmp_path / "model"))

    weights = numpy_sgd(IN_ORDER, regression.x, regression.y)
    expected = regression.x @ weights[:-1] + weights[-1]
    np.testing.assert_allclose([row.y__output for row in model.transform(df).collect()], expected, atol=1e-5)
    scores = model.evaluate(df, loss=nn.MSELoss(), backend=InDriver())
    assert scores == {"loss": pytest.approx(np.mean((expected - regression.y) ** 2), rel=1e-5)}
    with pytest.raises(ValueError, match=r"train_fn.*Pass loss to evaluate"):
        model.evaluate(df, backend=InDriver())


@pytest.mark.release
def test_outputs_are_rounded_only_once_the_loss_is_known(spark, regression, tmp_path):
    df = spark.read.parquet(write_rows(tmp_path / "rows", x=regression.x, y=regression.y > 1))

    def train(ctx):
        network = zero_linear()
        nn.init.constant_(network[1].bias, 0.2)
        list(ctx.epochs())
        return network

    model = TorchEstimator(train_fn=train, **settings()).fit(df).setRawOutputs(False)
    with pytest.raises(ValueError, match=r"logits. Give it the loss with setLoss"):
        model.transform(df)
    assert all(row.y__output for row in model.setLoss(nn.BCEWithLogitsLoss()).transform(df).collect())
