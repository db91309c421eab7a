"""`learning_rate` with groups and schedules, against plain torch that is given the rate from the start."""

import numpy as np
import pytest
import torch
from torch.optim import SGD, lr_scheduler

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from tests.contract.frameworks import LR, Lightning, Torch
from tests.lightning_api.modules import Regression
from tests.torch_api.networks import zero_linear

ROWS, STEPS, RATE = 24, 5, 0.07


def one_group(network, rate):
    return SGD(network.parameters(), rate)


def two_groups(network, rate):
    weight, bias = network.parameters()
    return SGD([{"params": [weight], "lr": rate / 4}, {"params": [bias]}], rate)


def constant(optimizer, rate):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)


def warm_up_from_0(optimizer, rate):
    warm_up = lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    return lr_scheduler.SequentialLR(optimizer, [warm_up, lr_scheduler.ExponentialLR(optimizer, 0.5)], [2])


def one_cycle(optimizer, rate):
    return lr_scheduler.OneCycleLR(optimizer, rate, total_steps=STEPS)


def cyclic(optimizer, rate):
    return lr_scheduler.CyclicLR(optimizer, rate / 10, rate, step_size_up=2)


class Absolute(lr_scheduler.LRScheduler):
    """It keeps a rate under a name of its own."""

    def __init__(self, optimizer, rate):
        self.peak = rate
        super().__init__(optimizer)

    def get_lr(self):
        return [self.peak / (1 + self.last_epoch)]


CASES = [(two_groups, constant), (two_groups, warm_up_from_0), (one_group, one_cycle), (one_group, cyclic)]


def alone(regression, make_optimizer, make_scheduler):
    optimizer = make_optimizer(network := zero_linear(), RATE)
    scheduler = make_scheduler(optimizer, RATE)
    for _ in range(STEPS):
        errors = network(torch.tensor(regression.x))[:, 0] - torch.tensor(regression.y)
        errors.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return Torch().weights(network)


def fit(framework, regression, **params):
    estimator = framework.estimator(
        batch_size=ROWS, train_steps_per_epoch=STEPS, learning_rate=RATE, **params
    )
    return estimator.fit_on_parquet(train_path=regression.paths["train_path"])


def check(model, expected):
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-6)


@pytest.mark.parametrize(("make_optimizer", "make_scheduler"), CASES)
def test_it_is_the_highest_rate_of_optimizer_fn_and_scheduler_fn(regression, make_optimizer, make_scheduler):
    model = fit(
        Torch(),
        regression,
        optimizer=None,
        optimizer_fn=lambda network: make_optimizer(network, LR),
        scheduler_fn=lambda optimizer, steps: make_scheduler(optimizer, LR),
    )
    check(model, alone(regression, make_optimizer, make_scheduler))


@pytest.mark.parametrize(("make_optimizer", "make_scheduler"), [*CASES, (one_group, Absolute)])
def test_it_is_the_highest_rate_of_configure_optimizers(regression, make_optimizer, make_scheduler):
    class Scheduled(Regression):
        def configure_optimizers(self):
            optimizer = make_optimizer(self, LR)
            return [optimizer], [{"scheduler": make_scheduler(optimizer, LR), "interval": "step"}]

    check(fit(Lightning(), regression, model=Scheduled()), alone(regression, make_optimizer, make_scheduler))


def test_a_floor_above_it_does_not_raise_the_rate(regression):
    def cosine(optimizer, steps):
        return lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=2 * RATE)

    model = fit(Torch(), regression, momentum=0.0, scheduler_fn=cosine)
    check(model, alone(regression, one_group, constant))


def test_a_scheduler_of_the_users_own_class_follows_it_or_is_refused(regression):
    def following(optimizer, steps):
        return Absolute(optimizer, optimizer.param_groups[0]["lr"])

    model = fit(Torch(), regression, momentum=0.0, scheduler_fn=following)
    check(model, alone(regression, one_group, Absolute))
    with pytest.raises(WorkerError, match="learning_rate would have no effect, since the scheduler"):
        fit(Torch(), regression, scheduler_fn=lambda optimizer, steps: Absolute(optimizer, LR))


@pytest.mark.release
def test_without_it_such_a_scheduler_is_scaled_for_the_workers(regression):
    estimator = Torch().estimator(
        momentum=0.0,
        scheduler_fn=lambda optimizer, steps: Absolute(optimizer, RATE / 2),
        backend=LocalBackend(2),
        batch_size=ROWS // 2,
        train_steps_per_epoch=STEPS,
    )
    check(estimator.fit_on_parquet(**regression.paths), alone(regression, one_group, Absolute))


@pytest.mark.parametrize("learning_rate", [RATE, None])
def test_an_optimizer_that_has_been_through_a_cycle_starts_a_new_schedule_at_the_full_rate(
    regression, learning_rate
):
    def cycle(optimizer, steps):
        peak = LR if learning_rate else RATE
        return lr_scheduler.OneCycleLR(optimizer, peak, total_steps=steps, cycle_momentum=False)

    def refit(**params):
        estimator = Torch().estimator(momentum=0.0, batch_size=ROWS, train_steps_per_epoch=STEPS, **params)
        return estimator.fit_on_parquet(**regression.paths)

    first = refit(scheduler_fn=cycle)
    network, optimizer = first.getModel(), first.getOptimizer()
    for each in network.parameters():
        each.data.zero_()
    model = refit(
        model=network,
        optimizer=optimizer,
        scheduler_fn=lambda optimizer, steps: constant(optimizer, None),
        learning_rate=learning_rate,
    )
    check(model, alone(regression, one_group, constant))


def test_a_hook_that_computes_the_rate_from_the_modules_own_gets_the_new_one(regression):
    class Decaying(Regression):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = self.lr / (1 + self.global_step)

    model = fit(Lightning(), regression, model=(module := Decaying(momentum=0.0)))
    check(model, alone(regression, one_group, Absolute))
    assert module.lr == LR


@pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)
def test_the_returned_optimizer_has_it_and_the_users_has_not(framework, regression):
    optimizer = two_groups(network := zero_linear(), LR)
    model = fit(framework, regression, model=network, optimizer=optimizer, loss=torch.nn.MSELoss())
    check(model, alone(regression, two_groups, constant))
    assert [each["lr"] for each in model.getOptimizer().param_groups] == [pytest.approx(RATE / 4), RATE]
    assert [each["lr"] for each in optimizer.param_groups] == [LR / 4, LR]


def test_a_scheduler_that_it_cannot_reach_is_refused(regression):
    class Hidden(Regression):
        def configure_optimizers(self):
            self.schedulers = [constant(optimizer := one_group(self, LR), LR)]
            return optimizer

    with pytest.raises(WorkerError, match="learning_rate cannot reach the scheduler"):
        fit(Lightning(), regression, model=Hidden())


def test_it_is_refused_with_a_train_fn(regression):
    with pytest.raises(ValueError, match="learning_rate"):
        fit(Torch(), regression, train_fn=lambda ctx: None, model=None, optimizer=None, loss=None)
