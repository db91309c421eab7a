"""A Lightning fit's learning rates: scaled as a whole schedule, and changed between a run's fits."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler, swa_utils

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from tests.contract.frameworks import Lightning
from tests.lightning_api.modules import Regression
from tests.recovery.loaders import preempted_after

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler")


class Ramp(lr_scheduler.LRScheduler):
    """Holds a rate under a name that only it knows."""

    def __init__(self, optimizer, start):
        self.start = start
        super().__init__(optimizer)

    def get_lr(self):
        return [self.start + (base - self.start) * min(1, self.last_epoch / 3) for base in self.base_lrs]


def warm_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.5, total_iters=1),
        lr_scheduler.CosineAnnealingLR(optimizer, 3, 0.01),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


SCHEDULES = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4, eta_min=0.01),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, eta_min=0.01),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=0.02),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.2, step_size_up=2),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=7),
    "averaging": lambda optimizer: swa_utils.SWALR(optimizer, 0.03, anneal_epochs=2),
    "sequence": warm_cosine,
    "unknown": lambda optimizer: Ramp(optimizer, 0.004),
    "held": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4, eta_min=0.02),
}


def step(scheduler):
    scheduler.step(*([1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []))


def rates_alone(make, count, rate=0.1):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], rate)
    scheduler, rates = make(optimizer), []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        step(scheduler)
    return rates


def column(name, *models):
    return [epoch[name] for model in models for epoch in model.getEpochMetrics()]


def test_every_rate_that_a_scheduler_holds_is_scaled(regression):
    class Many(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.values = nn.ParameterList(torch.zeros(1) for _ in SCHEDULES)

        def training_step(self, batch, batch_idx):
            for name, scheduler in zip(SCHEDULES, [*self.lr_schedulers(), self.held], strict=True):
                self.log(name, scheduler.optimizer.param_groups[0]["lr"])
                step(scheduler)

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD([each], 0.1) for each in self.values]
            *given, self.held = (
                make(each) for make, each in zip(SCHEDULES.values(), optimizers, strict=True)
            )
            return optimizers, given

    estimator = Lightning().estimator(
        model=Many(), backend=LocalBackend(2), epochs=6, train_steps_per_epoch=1
    )
    model = estimator.fit_on_parquet(train_path=regression.paths["train_path"])
    for name, make in SCHEDULES.items():
        assert column(name, model) == pytest.approx([2 * each for each in rates_alone(make, 6)], rel=1e-5), (
            name
        )


class Scheduled(Regression):
    def __init__(self, make=None, **others):
        super().__init__(**others)
        self.make = make

    def on_train_epoch_start(self):
        group = self.trainer.optimizers[0].param_groups[0]
        self.log_dict({"rate": group["lr"], "momentum": group["momentum"], "flat": 1.0})

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.make is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.make(optimizer), "monitor": "flat"}


@pytest.mark.release
def test_the_rate_of_weight_averaging_is_scaled(regression):
    averaging = pl.callbacks.StochasticWeightAveraging(0.005, swa_epoch_start=2, annealing_epochs=1)
    estimator = Lightning().estimator(
        model=Scheduled(), backend=LocalBackend(2), epochs=4, callbacks=[averaging]
    )
    assert column("rate", estimator.fit_on_parquet(**regression.paths))[-1] == pytest.approx(0.01)


@pytest.fixture
def fit(regression, store):
    def fit(module, **params):
        defaults = {"model": module, "epochs": 2, "train_steps_per_epoch": 1, "store": store, "run_id": "run"}
        return Lightning().estimator(**defaults | params).fit_on_parquet(**regression.paths)

    return fit


def decay(gamma):
    return lambda optimizer: lr_scheduler.ExponentialLR(optimizer, gamma)


def plateau(factor):
    return lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=factor, patience=0)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"lr": 0.001}, [0.001, 0.001]),
        ({"make": decay(0.5)}, {"make": decay(0.5), "momentum": 0.1}, [0.005, 0.0025]),
        ({"make": decay(0.5)}, {"make": decay(0.5), "lr": 0.001}, [0.001, 0.0005]),
        ({"make": decay(0.5)}, {"make": decay(0.1)}, [0.0002, 0.00002]),
        ({"make": decay(0.5)}, {}, [0.02, 0.02]),
        ({"make": plateau(0.5)}, {"make": plateau(0.1)}, [0.01, 0.001]),
        ({"make": plateau(0.5)}, {"make": plateau(0.5), "lr": 0.001}, [0.001, 0.001]),
    ],
    ids=["rate", "momentum", "scheduled rate", "schedule", "no schedule", "plateau", "plateau's rate"],
)
def test_a_continued_run_takes_the_settings_that_changed_and_goes_on_with_the_rest(
    fit, first, second, expected
):
    fit(Scheduled(**first))
    model = fit(Scheduled(**second))
    assert column("epoch", model) == [2, 3]
    assert column("rate", model) == pytest.approx(expected)
    assert column("momentum", model) == pytest.approx([second.get("momentum", 0.5)] * 2)


def test_an_interrupted_fit_takes_a_new_rate_and_its_cycle_still_ends_with_it(fit):
    def cycle(peak):
        return lambda optimizer: lr_scheduler.OneCycleLR(optimizer, peak, total_steps=9)

    class ByStep(Scheduled):
        def configure_optimizers(self):
            made = super().configure_optimizers()
            return [made["optimizer"]], [{"scheduler": made["lr_scheduler"], "interval": "step"}]

    with pytest.raises(WorkerError, match="preempted"):
        fit(ByStep(cycle(0.1)), epochs=9, data_loader_class=preempted_after(3))
    rates = column("rate", fit(ByStep(cycle(0.01)), epochs=9))
    assert rates[:3] == pytest.approx(rates_alone(cycle(0.1), 3), rel=1e-5)
    shorter = rates_alone(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6), 6)
    assert rates[3:] == pytest.approx(shorter, rel=1e-5)


def test_a_plain_modules_run_takes_a_new_rate_and_refuses_another_loss(fit):
    def plain(rate, loss):
        network = nn.Linear(3, 1)
        return fit(network, optimizer=torch.optim.SGD(network.parameters(), rate), loss=loss)

    first, second = (Lightning().weights(plain(rate, nn.MSELoss()).getModel()) for rate in (0.1, 0))
    assert first.tolist() == second.tolist()
    with pytest.raises(ValueError, match="loss is MSELoss there, and L1Loss here"):
        plain(0.1, nn.L1Loss())


def test_a_run_refuses_another_layer_activation_or_loss_and_takes_other_logging(fit):
    class Net(Regression):
        def __init__(self, layer=nn.ReLU):
            super().__init__()
            self.layer = layer()

        def forward(self, x):
            return self.network(self.layer(x).tanh())

        def training_step(self, batch, batch_idx):
            return self.loss(self(batch["x"])[:, 0], batch["y"])

        def loss(self, output, label):
            return functional.mse_loss(output, label)

    class Absolute(Net):
        def loss(self, output, label):
            return functional.l1_loss(output, label)

    class Gelu(Net):
        def forward(self, x):
            return self.network(functional.gelu(self.layer(x)))

    class Logs(Net):
        def training_step(self, batch, batch_idx):
            self.log("share", batch["y"].sigmoid().mean())
            return super().training_step(batch, batch_idx)

    fit(Net())
    for module, words in [
        (Net(nn.Tanh), "ReLU there.*Tanh"),
        (Absolute(), "l1_loss"),
        (Gelu(), "tanh there.*gelu"),
    ]:
        with pytest.raises(ValueError, match=words):
            fit(module)
    assert column("epoch", fit(Logs())) == [2, 3]


def test_the_first_line_gives_a_modules_rate(fit, capsys):
    fit(Scheduled(lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1), lr=0.03), verbose=1)
    assert "a learning rate of 0.03." in "".join(capsys.readouterr())


def test_a_plain_modules_scheduler_is_refused_unless_a_callback_steps_it(fit):
    class Steps(pl.Callback):
        def __init__(self, scheduler):
            self.scheduler = scheduler

        def on_train_epoch_end(self, trainer, module):
            self.scheduler.step()

    network = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    scheduler, parts = decay(0.5)(optimizer), {"optimizer": optimizer, "loss": nn.MSELoss()}
    with pytest.raises(ValueError, match=r"nothing would step it.*configure_optimizers"):
        fit(network, **parts)
    model = fit(network, **parts, callbacks=[Steps(scheduler)])
    assert model.getOptimizer().param_groups[0]["lr"] == pytest.approx(0.025)
