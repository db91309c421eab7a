"""`optimizer_fn`, `scheduler_fn` and `max_grad_norm` give the weights of a plain PyTorch loop."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, lr_scheduler

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.torch import TorchEstimator
from tests.contract.frameworks import Lightning, Torch, write_rows
from tests.contract.loaders import PlainLoader
from tests.recovery.loaders import preempted_after, take_steps

IN_ORDER = np.arange(24).reshape(6, 4).tolist()
MAX_NORM = 3.0


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def estimator(**params):
    return Torch().estimator(**{"model": network(), "optimizer": None, "shuffle": False} | params)


# Workers get these by value, so they need not import this file.
def sgd(rate=0.05):
    return lambda model: SGD(model.parameters(), rate, 0.5)


def two_optimizers():
    return lambda model: (Adam(model[0].parameters(), 0.02), SGD(model[2].parameters(), 0.05, 0.5))


def one_cycle(peak=0.1):
    return lambda optimizer, total_steps: lr_scheduler.OneCycleLR(optimizer, peak, total_steps)


def linear():
    return lambda optimizer, total_steps: lr_scheduler.LinearLR(optimizer, 1, 0, total_steps)


def own_step(model, optimizer, align, loss_fn, inputs, labels, *_):
    optimizer.zero_grad()
    outputs, labels = align(model(*inputs), labels)
    (loss := loss_fn(outputs, labels)).backward()
    optimizer.step()
    return outputs, loss


def by_hand(regression, updates, optimizer_fn, scheduler_fn=None, max_grad_norm=None, model=None, rates=None):
    """One update on each list of rows. `rates` gives the first optimizer's rate in each."""
    model = model or network()
    optimizers = made if isinstance(made := optimizer_fn(model), tuple) else (made,)
    schedulers = [scheduler_fn(each, len(updates)) for each in optimizers] if scheduler_fn else []
    for index, rows in enumerate(updates):
        model.zero_grad()
        x, y = torch.tensor(regression.x[rows]), torch.tensor(regression.y[rows])
        functional.mse_loss(model(x)[:, 0], y).backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        if rates:
            optimizers[0].param_groups[0]["lr"] = rates[index]
        for each in (*optimizers, *filter(None, schedulers)):
            each.step()
    return model


def assert_equal(fitted, model, atol=1e-6):
    np.testing.assert_allclose(Torch().weights(fitted.getModel()), Torch().weights(model), atol=atol)


def all_options():
    return {"optimizer_fn": two_optimizers(), "scheduler_fn": one_cycle(), "max_grad_norm": MAX_NORM}


@pytest.mark.parametrize("workers", [1, 3, pytest.param(8, marks=pytest.mark.release)])
def test_two_optimizers_with_schedules_clipping_and_accumulation_equal_one_process(
    workers, regression, tmp_path
):
    params = {"epochs": 2, "batch_size": 2, "train_steps_per_epoch": 5, "backward_passes_per_step": 2}
    params |= {"data_loader_class": preempted_after(99, tmp_path)}
    params |= {"backend": LocalBackend(workers)} if workers > 1 else {}
    fitted = estimator(**all_options(), **params).fit_on_parquet(**regression.paths)

    steps = take_steps(tmp_path)
    groups = [(0, 1), (2, 3), (4,), (5, 6), (7, 8), (9,)]
    updates = [[row for step in group for row in steps[step]] for group in groups]
    assert_equal(fitted, by_hand(regression, updates, **all_options()))
    unclipped = by_hand(regression, updates, two_optimizers(), one_cycle())
    assert np.abs(Torch().weights(unclipped) - Torch().weights(fitted.getModel())).max() > 1e-3
    adam, momentum = fitted.getOptimizer()
    assert adam.state[fitted.getModel()[0].weight]["step"] == 6
    assert momentum.state[fitted.getModel()[2].bias]["momentum_buffer"].any()


@pytest.mark.release
def test_the_options_apply_to_a_sharded_network(regression, store, tmp_path):
    pytest.importorskip("torch", minversion="2.13")
    params = {
        "sharding": "full",
        "backend": LocalBackend(3),
        "store": store,
        "batch_size": 2,
        "metrics": "mse",
    }
    fit = estimator(**all_options(), **params, data_loader_class=preempted_after(99, tmp_path))
    fitted = fit.fit_on_parquet(**regression.paths)
    assert_equal(fitted, by_hand(regression, take_steps(tmp_path), **all_options()))
    assert fitted.getEpochMetrics()[0]["val_mse"] == pytest.approx(fitted.getEpochMetrics()[0]["val_loss"])


def test_the_schedule_of_a_given_optimizer_is_scaled_with_its_rate(regression, tmp_path):
    model = network()
    params = {"model": model, "optimizer": sgd()(model), "scheduler_fn": one_cycle(0.05), "batch_size": 2}
    params |= {"backend": LocalBackend(3), "data_loader_class": preempted_after(99, tmp_path)}
    fitted = estimator(**params).fit_on_parquet(**regression.paths)
    assert_equal(fitted, by_hand(regression, take_steps(tmp_path), sgd(), one_cycle(0.15)))


def test_one_of_several_optimizers_may_have_no_scheduler(regression):
    def only_for_sgd(optimizer, total_steps):
        return linear()(optimizer, total_steps) if isinstance(optimizer, SGD) else None

    options = {"optimizer_fn": two_optimizers(), "scheduler_fn": only_for_sgd}
    fitted = estimator(**options).fit_on_parquet(**regression.paths)
    assert_equal(fitted, by_hand(regression, IN_ORDER, **options))


def test_a_finite_loaders_short_last_epoch_is_in_total_steps(regression):
    options = {"optimizer_fn": sgd(), "scheduler_fn": linear()}
    fit = estimator(**options, loader_num_epochs=1, epochs=9, train_steps_per_epoch=4)
    assert_equal(fit.fit_on_parquet(**regression.paths), by_hand(regression, IN_ORDER, **options))


def on_plateau(**settings):
    return lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5, **settings)


@pytest.mark.parametrize(
    "params",
    [{}, {"mixed_precision": "float16"}, {"scheduler_fn": on_plateau(threshold=0.9)}],
    ids=["cycle", "float16", "plateau"],
)
def test_a_fit_that_is_interrupted_ends_with_the_same_bits(params, regression, store):
    fit = estimator(**all_options() | params, epochs=5, data_loader_class=PlainLoader)
    expected = fit.fit_on_parquet(**regression.paths)
    fit.setParams(store=store, run_id="run", checkpoint_every_n_steps=1)
    for steps in (1, 11, 9):
        with pytest.raises(WorkerError, match="preempted"):
            fit.fit_on_parquet({"data_loader_class": preempted_after(steps)}, **regression.paths)
    assert_equal(fit.fit_on_parquet(**regression.paths), expected.getModel(), atol=0)


class LearntLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, output, label):
        return (output + self.shift - label).square().mean()


def learnt_parts():
    model, loss = network(), LearntLoss()
    return {"model": model, "loss": loss, "optimizer": SGD([*model.parameters(), loss.shift], 0.02)}


def loss_of(fitted, regression):
    x, y = torch.tensor(regression.val_x), torch.tensor(regression.val_y)
    return fitted.getLoss()(fitted.getModel()(x)[:, 0], y).item()


@pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)
def test_the_model_has_a_loss_with_its_trained_parameters(framework, regression):
    fitted = framework.estimator(**learnt_parts()).fit_on_parquet(**regression.paths)
    assert loss_of(fitted, regression) == pytest.approx(fitted.getEpochMetrics()[-1]["val_loss"])


def learnt_loss(optimizer):
    loss = LearntLoss()
    optimizer.add_param_group({"params": [loss.shift]})
    return loss


@pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)
@pytest.mark.parametrize("built", [("loss",), ("model",), ("loss", "model")], ids="+".join)
@pytest.mark.release_except("torch")
def test_a_trained_loss_is_returned_also_if_the_workers_build_it_or_the_network(framework, built, regression):
    loss = LearntLoss()
    parts = {"loss": loss, "optimizer_fn": lambda model: SGD([*model.parameters(), loss.shift], 0.02)}
    if "loss" in built:
        parts = {"loss": None, "loss_constructors": [learnt_loss], "optimizer_fn": sgd(0.02)}
    parts |= {"model": None, "model_fn": network} if "model" in built else {"model": network()}
    fitted = framework.estimator(**parts, optimizer=None).fit_on_parquet(**regression.paths)
    assert fitted.getLoss().shift.item() != 0 and fitted.getLossConstructors() is None
    assert ("<not loaded>" in fitted.explainParam("model")) == ("model" in built)
    assert loss_of(fitted, regression) == pytest.approx(fitted.getEpochMetrics()[-1]["val_loss"])


@pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)
def test_a_losss_parameters_are_resumed_and_go_back_to_the_best_epoch(framework, regression, store):
    worst = {"monitor": "val_loss", "mode": "max"}
    fit = framework.estimator(**learnt_parts(), **worst, epochs=3, data_loader_class=PlainLoader)
    expected = fit.fit_on_parquet(**regression.paths).getEpochMetrics()
    fit.setParams(store=store, run_id="run", checkpoint_every_n_steps=1)
    with pytest.raises(WorkerError, match="preempted"):
        fit.fit_on_parquet({"data_loader_class": preempted_after(8)}, **regression.paths)
    fitted = fit.fit_on_parquet(**regression.paths)
    assert (fitted.getEpochMetrics(), fitted.getBestEpoch()) == (expected, 0)
    assert loss_of(fitted, regression) == pytest.approx(expected[0]["val_loss"])


def test_after_a_resize_the_schedule_goes_on_at_the_same_share_and_ends_with_the_fit(
    regression, store, tmp_path
):
    fit = estimator(optimizer_fn=sgd(), scheduler_fn=linear(), store=store, run_id="run", epochs=2)
    with pytest.raises(WorkerError, match="preempted"):
        fit.fit_on_parquet({"data_loader_class": preempted_after(7)}, **regression.paths)
    resized = {"backend": LocalBackend(3), "data_loader_class": preempted_after(99, tmp_path)}
    fitted = fit.fit_on_parquet(resized, **regression.paths)

    rates = [0.05 * (1 - step / 12) for step in range(6)] + [0.05 * (1 - step / 4) for step in (2, 3)]
    assert_equal(fitted, by_hand(regression, IN_ORDER + take_steps(tmp_path), sgd(), rates=rates))


@pytest.mark.parametrize(
    ("change", "rates"),
    [
        ({}, [0.05 * (1 - step / 12) for step in range(6, 12)]),
        ({"optimizer_fn": sgd(0.02)}, [0.02 * (1 - step / 6) for step in range(6)]),
        ({"scheduler_fn": lambda each, _: lr_scheduler.StepLR(each, 3, 0.5)}, [0.05] * 3 + [0.025] * 3),
        ({"scheduler_fn": None}, [0.05] * 6),
    ],
    ids=["the same", "another rate", "another scheduler", "none"],
)
def test_a_continued_run_stretches_its_schedule_or_starts_a_changed_one(change, rates, regression, store):
    fit = estimator(optimizer_fn=sgd(), scheduler_fn=linear(), store=store, run_id="run")
    fit.fit_on_parquet(**regression.paths)
    first = [0.05 * (1 - step / 6) for step in range(6)]
    expected = by_hand(regression, IN_ORDER * 2, sgd(), rates=first + rates)
    assert_equal(fit.fit_on_parquet(change, **regression.paths), expected)


def test_a_cycle_that_has_ended_is_stretched_over_the_next_fit(regression, store):
    fit = estimator(optimizer_fn=sgd(), scheduler_fn=one_cycle(), store=store, run_id="run")
    fit.fit_on_parquet(**regression.paths)
    [group] = fit.fit_on_parquet(**regression.paths).getOptimizer().param_groups

    scheduler = one_cycle()(optimizer := sgd()(network()), 12)
    for each in (optimizer, scheduler) * 12:
        each.step()
    assert [group[key] for key in ("lr", "momentum")] == [
        optimizer.param_groups[0][key] for key in ("lr", "momentum")
    ]


@pytest.mark.parametrize(
    ("params", "name"),
    [({}, "val_loss"), ({"monitor": "mae", "metrics": "mae"}, "mae")],
    ids=["default", "monitor"],
)
def test_a_plateau_is_judged_by_each_epochs_monitored_value(params, name, regression):
    options = {"optimizer_fn": sgd(), "scheduler_fn": on_plateau(threshold=0.1), "epochs": 8}
    fitted = estimator(**options, **params).fit_on_parquet(**regression.paths)

    scheduler, rates = options["scheduler_fn"](optimizer := sgd()(network()), 0), []
    for epoch in fitted.getEpochMetrics():
        rates += [optimizer.param_groups[0]["lr"]] * 6
        scheduler.step(epoch[name])
    epochs = 1 + np.argmin([each["mae"] for each in fitted.getEpochMetrics()]) if params else 8
    assert rates[6 * epochs - 1] < 0.05
    assert_equal(fitted, by_hand(regression, IN_ORDER * epochs, sgd(), rates=rates))


def test_float16_clips_unscaled_gradients_and_an_overflow_skips_all_optimizers_and_schedulers(regression):
    fitted = estimator(**all_options(), mixed_precision="float16", epochs=2).fit_on_parquet(
        **regression.paths
    )

    model, scaler, skipped = network(), torch.amp.GradScaler("cpu"), 0
    optimizers = two_optimizers()(model)
    schedulers = [one_cycle()(each, 12) for each in optimizers]
    for rows in IN_ORDER * 2:
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = model(torch.tensor(regression.x[rows]))[:, 0]
        scaler.scale(functional.mse_loss(output.float(), torch.tensor(regression.y[rows]))).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        if nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).isfinite():
            for each in (*optimizers, *schedulers):
                each.step()
        else:
            skipped += 1
        scaler.update()
    assert 0 < skipped < 6
    assert_equal(fitted, model)


def test_sparse_gradients_are_clipped_as_dense_ones_are(tmp_path):
    ids, y = np.arange(24) % 3, np.arange(24, dtype=np.float32)
    dense = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1))
    sparse = copy.deepcopy(dense)
    sparse[0].sparse = True
    options = {"optimizer_fn": lambda model: SGD(model.parameters(), 0.1), "max_grad_norm": MAX_NORM}
    fitted = estimator(model=sparse, **options).fit_on_parquet(train_path=write_rows(tmp_path, x=ids, y=y))
    assert_equal(fitted, by_hand(SimpleNamespace(x=ids, y=y), IN_ORDER, **options, model=dense))


def test_a_closures_gradients_are_clipped_and_its_rate_is_scheduled(regression):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), 0.5, max_iter=2)

    fit = estimator(optimizer_fn=lbfgs, scheduler_fn=linear(), max_grad_norm=1, batch_size=24, epochs=2)
    scheduler = linear()(optimizer := lbfgs(model := network()), 2)

    def closure():
        model.zero_grad()
        (
            loss := functional.mse_loss(model(torch.tensor(regression.x))[:, 0], torch.tensor(regression.y))
        ).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1) > 1
        return loss

    for _ in range(2):
        optimizer.step(closure)
        scheduler.step()
    assert_equal(fit.fit_on_parquet(**regression.paths), model, atol=1e-5)


def test_the_options_apply_to_each_update_of_a_train_minibatch_fn(regression):
    options = all_options() | {"optimizer_fn": sgd()}
    fitted = estimator(**options, train_minibatch_fn=own_step).fit_on_parquet(**regression.paths)
    assert_equal(fitted, by_hand(regression, IN_ORDER, **options))


def test_parameters_in_no_optimizer_stay_and_do_not_count_in_the_norm(regression):
    options = {"optimizer_fn": lambda model: sgd()(model[2]), "max_grad_norm": 1}
    with pytest.warns(UserWarning, match=r"No optimizer .* \['0.weight', '0.bias'\], so they stay"):
        fitted = estimator(**options).fit_on_parquet(**regression.paths)
    (model := network())[0].requires_grad_(False)
    assert_equal(fitted, by_hand(regression, IN_ORDER, **options, model=model))


def test_a_loss_constructor_gets_the_optimizer_of_optimizer_fn(regression):
    def make_loss(optimizer):
        assert isinstance(optimizer, SGD)
        return nn.MSELoss()

    fit = estimator(optimizer_fn=sgd(), loss=None, loss_constructors=[make_loss])
    assert_equal(fit.fit_on_parquet(**regression.paths), by_hand(regression, IN_ORDER, sgd()))


@pytest.mark.release
def test_a_saved_estimator_keeps_the_options_and_a_saved_model_its_optimizers(spark, regression, tmp_path):
    fit = estimator(**all_options(), metrics="rmse")
    fit.save(str(tmp_path / "estimator"))
    loaded = TorchEstimator.load(str(tmp_path / "estimator")).setBackend(fit.getBackend())
    loaded.fit_on_parquet(**regression.paths).save(str(tmp_path / "model"))
    model = fit.get_model_class().load(str(tmp_path / "model"))

    assert_equal(model, expected := by_hand(regression, IN_ORDER, **all_options()))
    assert model.getOptimizer()[0].state[model.getModel()[0].weight]["step"] == 6
    errors = expected(torch.tensor(regression.val_x))[:, 0].detach().numpy() - regression.val_y
    evaluated = model.evaluate(spark.read.parquet(regression.paths["val_path"]), backend=fit.getBackend())
    assert evaluated["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)


def with_scheduler(model):
    lr_scheduler.StepLR(optimizer := sgd()(model), 1)
    return optimizer


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"optimizer_fn": lambda model: None}, r"must return an optimizer.*\['NoneType'\]"),
        (
            {"optimizer_fn": lambda model: [sgd()(model), linear()(sgd()(model), 1)]},
            "belongs in scheduler_fn",
        ),
        ({"optimizer_fn": with_scheduler}, "nothing would step it.*in scheduler_fn"),
        ({"optimizer_fn": lambda model: sgd()(network())}, "hold none of the parameters"),
        (
            {"optimizer_fn": lambda model: [sgd()(model), sgd()(model[2])]},
            "'2.weight'.*more than one optimizer",
        ),
        (
            {"optimizer_fn": lambda model: [sgd()(model[0]), torch.optim.LBFGS(model[2].parameters())]},
            "LBFGS .* must be the only optimizer",
        ),
        (
            {
                "optimizer_fn": lambda model: torch.optim.LBFGS(model.parameters()),
                "mixed_precision": "float16",
            },
            "LBFGS needs a closure",
        ),
        ({"optimizer_fn": two_optimizers(), "train_minibatch_fn": own_step}, "takes one optimizer"),
        ({"scheduler_fn": lambda optimizer, steps: None}, "must return one scheduler"),
        (
            {"scheduler_fn": lambda optimizer, steps: linear()(sgd()(network()), 1)},
            "optimizer that it is given",
        ),
        ({"scheduler_fn": lambda optimizer, steps: one_cycle()(optimizer, 5)}, "ends after 5 .* has 6"),
        ({"scheduler_fn": on_plateau(mode="max")}, "watches val_loss, which needs mode='min'"),
    ],
)
def test_a_function_that_returns_the_wrong_thing_is_refused(params, message, regression):
    with pytest.raises(WorkerError, match=message):
        estimator(**{"optimizer_fn": sgd()} | params).fit_on_parquet(**regression.paths)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"optimizer": sgd()(network())}, "optimizer or optimizer_fn, not both"),
        ({"optimizer_fn": None}, "needs an optimizer.*optimizer_fn"),
        ({"optimizer_fn": sgd()(network())}, "optimizer_fn must be a function"),
        ({"optimizer_fn": Adam}, r"optimizer_fn must be a function of \(model\)"),
        ({"scheduler_fn": lambda optimizer: None}, r"function of \(optimizer, total_steps\)"),
        (
            {"scheduler_fn": partial(lr_scheduler.StepLR, gamma=0.5, step_size=2)},
            r"\(optimizer, total_steps\)",
        ),
        ({"max_grad_norm": 0}, "max_grad_norm must be a number above 0"),
        ({"scale_lr": True}, "optimizer_fn is never scaled"),
    ],
)
def test_a_wrong_option_is_refused_on_the_driver(params, message, regression):
    with pytest.raises(ValueError, match=message):
        estimator(**{"optimizer_fn": sgd()} | params).fit_on_parquet(**regression.paths)
