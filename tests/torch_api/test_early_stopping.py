"""`monitor` and `patience` with a `train_fn`, and with weights that are large, frozen or sharded."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from tests.contract.frameworks import Lightning, Torch, numpy_sgd
from tests.contract.test_runs import NeverStarts
from tests.recovery.loaders import preempted_after
from tests.torch_api import loops
from tests.torch_api.networks import zero_linear

SCORES = (1.0, 2.0, 2.0, 3.0, 1.0, 3.0, 2.0, 4.0)
NO_PARTS = dict.fromkeys(("model", "optimizer", "loss"))


def scored(ctx, *, every=1, last=None, leaves="stop", tracks=True, returns=lambda net: net):
    """Validates in every `every`-th epoch, and ends the fit itself in the epoch `last`."""
    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.SGD(net.parameters(), 0.02, 0.5)
    ctx.track(optimizer=optimizer, **({"model": net} if tracks else {}))
    for epoch in ctx.epochs():
        for batch in ctx.train_batches():
            ctx.log(loss=loops.plain_step(ctx, net, optimizer, batch))
        for _ in ctx.val_batches() if (epoch + 1) % every == 0 else ():
            ctx.log(val_score=SCORES[epoch])
        if epoch == last:
            if leaves == "break":
                break
            ctx.stop()
    return returns(net)


def fit(regression, patience=5, monitor="val_score", **options):
    rule = {"monitor": monitor, "mode": "max", "patience": patience, "epochs": len(SCORES)}
    estimator = Torch().estimator(train_fn=partial(scored, **options), batch_size=24, **rule, **NO_PARTS)
    return estimator.fit_on_parquet(**regression.paths)


def check(model, regression, *, best, epochs):
    assert (model.getBestEpoch(), len(model.getEpochMetrics())) == (best, epochs)
    expected = numpy_sgd([range(24)] * (best + 1), regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-6)


def test_the_epochs_of_a_train_fn_end_and_the_code_after_them_has_the_best_weights(regression):
    def doubled(net):
        net[1].bias.data *= 2
        return net

    check(fit(regression, patience=3), regression, best=3, epochs=7)
    bias = fit(regression, patience=1, returns=doubled).getModel()[1].bias.item()
    assert bias == pytest.approx(2 * numpy_sgd([range(24)] * 2, regression.x, regression.y)[-1])


def test_an_epoch_in_which_it_does_not_validate_does_not_count(regression):
    check(fit(regression, patience=1, every=2), regression, best=3, epochs=6)


@pytest.mark.parametrize("leaves", ["stop", "break"])
def test_a_train_fn_that_ends_the_fit_itself_gets_the_best_epoch_so_far(regression, leaves):
    check(fit(regression, last=4, leaves=leaves), regression, best=3, epochs=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tracks": False}, "Sequential of train_fn is not tracked"),
        ({"returns": lambda net: zero_linear()}, "Sequential of train_fn is not tracked"),
        ({"monitor": "score", "every": 2}, r"metrics are \['loss', 'val_score'\]. Did you mean 'val_score'"),
    ],
)
def test_a_train_fn_that_cannot_be_given_its_best_epoch_is_refused(regression, options, message):
    with pytest.raises(WorkerError, match=message):
        fit(regression, **options)


@pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)
def test_the_driver_knows_the_names_of_a_plain_modules_metrics(framework, regression):
    params = framework.plain_parts() | {"metrics": ["mae"], "epochs": 2}
    model = framework.estimator(monitor="val_mae", **params).fit_on_parquet(**regression.paths)
    assert model.getBestEpoch() == np.argmin([each["val_mae"] for each in model.getEpochMetrics()])
    with pytest.raises(ValueError, match="monitor is 'val_mse'") as caught:
        framework.estimator(monitor="val_mse", backend=NeverStarts(), **params).fit_on_parquet(
            **regression.paths
        )
    assert str(sorted(model.getEpochMetrics()[0].keys() - {"epoch"})) in str(caught.value)


def wide():
    """Its frozen layer makes a checkpoint a folder."""
    torch.manual_seed(0)
    layers = nn.Linear(3, 256), nn.Tanh(), nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 1)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)
@pytest.mark.parametrize(
    "kind", ["folder", *(pytest.param(each, marks=pytest.mark.release) for each in ("sharded", "no runs"))]
)
def test_the_best_weights_outlast_the_checkpoints_of_their_epoch(framework, kind, regression, tmp_path):
    if kind != "folder":
        pytest.importorskip("torch", minversion="2.13")
    network = wide()
    errors = network(torch.tensor(regression.x))[:, 0] - torch.tensor(regression.y)
    errors.square().mean().backward()
    torch.optim.SGD(network.parameters(), 0.001).step()

    def estimator(workers):
        return framework.estimator(
            model=None,
            optimizer=None,
            model_fn=wide,
            loss=nn.MSELoss(),
            optimizer_fn=lambda net: torch.optim.SGD(net.parameters(), 0.5),
            learning_rate=0.001,
            monitor="loss" if framework.name == "torch" else "train_loss",
            mode="max",
            patience=4,
            epochs=9,
            store=Store.create(str(tmp_path), save_runs=kind != "no runs"),
            run_id="run",
            keep_checkpoints=None if kind == "no runs" else 1,
            batch_size=24 // workers,
            **({"sharding": "full", "backend": LocalBackend(workers)} if workers > 1 else {}),
        )

    before, after = (1, 1) if kind == "folder" else (2, 3)
    if kind != "no runs":
        with pytest.raises(WorkerError, match="preempted"):
            estimator(before).fit_on_parquet({"data_loader_class": preempted_after(3)}, **regression.paths)
    model = estimator(after).fit_on_parquet(**regression.paths)
    assert (model.getBestEpoch(), len(model.getEpochMetrics())) == (0, 5)
    np.testing.assert_allclose(Torch().weights(model.getModel()), Torch().weights(network), atol=1e-6)
