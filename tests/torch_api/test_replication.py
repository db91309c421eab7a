"""Replicated training gives one process's weights in whatever way a loop uses its networks."""

import os
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import horovod_spark_ext
from horovod_spark_ext import Compression
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.torch import TorchEstimator
from horovod_spark_ext.torch.parallel import one_bucket
from tests.contract.frameworks import Lightning, Torch
from tests.contract.loaders import PlainLoader
from tests.launch.jobs import InDriver
from tests.recovery.loaders import preempted_after
from tests.torch_api import awkward_loops, replicated
from tests.torch_api.awkward_loops import LOOPS, OneProcess, batches_of
from tests.torch_api.replicated import Profiled, Wide, WideModule

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")]


def own(function, workers, **params):
    defaults = {
        "feature_cols": ["x"],
        "label_cols": ["y"],
        "batch_size": 2,
        "random_seed": 0,
        "verbose": 0,
        "backend": LocalBackend(workers) if workers > 1 else InDriver(),
        "collective": os.environ.get("TEST_COLLECTIVE"),
    }
    return TorchEstimator(train_fn=function, **defaults | params)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((3, Compression.none), id="3"),
        pytest.param((3, Compression.fp16), id="3, compressed", marks=pytest.mark.release),
        pytest.param((8, Compression.none), id="8", marks=pytest.mark.release),
        pytest.param((2, Compression.none), id="2", marks=pytest.mark.release),
    ],
)
def trained(request, regression, tmp_path_factory):
    """Each rank's weights after each of the loops, all in one launch, and how close they must be."""
    (workers, compression), folder = request.param, tmp_path_factory.mktemp("weights")

    def train(ctx):
        batches = batches_of(ctx.rank, ctx.size, ctx.size)
        awkward_loops.run("torchscript", ctx, batches)  # Its first calls in a process round otherwise.
        weights = {name: awkward_loops.run(name, ctx, batches) for name in LOOPS}
        with mock.patch.object(one_bucket, "FIRST_BUCKET_BYTES", 0):  # Small networks then go through DDP.
            weights |= {(name, "DDP"): awkward_loops.run(name, ctx, batches) for name in LOOPS}
        torch.save(weights, folder / str(ctx.rank))
        for _ in ctx.epochs():
            pass
        return nn.Linear(3, 1)

    own(train, workers, gradient_compression=compression).fit_on_parquet(**regression.paths)
    ranks = [torch.load(folder / str(rank), weights_only=True) for rank in range(workers)]
    return ranks, 1e-6 if compression is Compression.none else 1e-3


@pytest.mark.parametrize("name", LOOPS)
def test_an_own_loop_gives_every_rank_the_weights_of_one_process(trained, name):
    (first, *others), tolerance = trained
    expected = awkward_loops.run(name, OneProcess(), batches_of(0, 1, 1 + len(others)))
    torch.testing.assert_close(first[name], expected, rtol=0, atol=tolerance)
    for other in others:
        torch.testing.assert_close(other[name], first[name], rtol=0, atol=0)


@pytest.mark.parametrize("name", LOOPS)
def test_a_small_network_gets_the_bits_that_ddp_would_give_it(trained, name):
    for weights in trained[0]:
        torch.testing.assert_close(weights[name, "DDP"], weights[name], rtol=0, atol=0)


def built_in(network, workers, **params):
    optimizer = replicated.sgd(network)
    return Torch().estimator(model=network, optimizer=optimizer, backend=LocalBackend(workers), **params)


def lightning(network, workers, **params):
    return Lightning().estimator(model=WideModule(network), backend=LocalBackend(workers), **params)


def own_loop(network, workers, **params):
    return own(partial(replicated.train, network), workers, **params)


@pytest.mark.parametrize("workers", [3, pytest.param(8, marks=pytest.mark.release)])
@pytest.mark.parametrize("make", [built_in, own_loop, lightning])
@pytest.mark.release
def test_a_network_of_several_buckets_resumes_with_the_same_bits(make, workers, regression, store):
    estimator = make(Wide(), workers, epochs=1, batch_size=1, train_steps_per_epoch=8)
    expected = estimator.fit_on_parquet({"data_loader_class": PlainLoader}, **regression.paths)
    estimator.setParams(store=store, run_id="run", checkpoint_every_n_steps=2)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(7)}, **regression.paths)
    # The loader fails again unless the fit goes on from its checkpoint.
    resumed = estimator.fit_on_parquet({"data_loader_class": preempted_after(6)}, **regression.paths)
    weights = [each.getModel().state_dict() for each in (resumed, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("make", [built_in, own_loop, lightning])
@pytest.mark.release
def test_buckets_leave_before_backward_reaches_the_first_layer_despite_an_unused_one(make, regression):
    estimator = make(Profiled(), 2, collective="native", train_steps_per_epoch=4)
    model = estimator.fit_on_parquet(**regression.paths).getModel()
    assert getattr(model, "network", model).early == 1


def test_batch_norm_keeps_each_ranks_own_statistics_until_validation(regression, tmp_path):
    def train(ctx):
        net = ctx.prepare(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)))
        alone, seen = nn.BatchNorm1d(3), {}
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        ctx.track(model=net, optimizer=optimizer)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                alone(batch["x"].float())
                functional.mse_loss(net(batch["x"].float())[:, 0], batch["y"].float()).backward()
                optimizer.step()
                optimizer.zero_grad()
            seen = {"alone": alone.running_mean, "trained": net[0].running_mean.clone(), "batches": 0}
            for batch in ctx.val_batches():
                with torch.enable_grad():  # A saliency map, of which the ranks draw unequal numbers.
                    net(batch["x"].float().requires_grad_()).sum().backward()
                net.zero_grad()
                seen["batches"] += 1
        torch.save(seen | {"validated": net[0].running_mean}, tmp_path / str(ctx.rank))
        return net

    own(train, 2, val_batch_size=1).fit_on_parquet(**regression.paths)
    ranks = [torch.load(tmp_path / str(rank), weights_only=True) for rank in range(2)]
    assert sorted(each["batches"] for each in ranks) == [2, 3]
    for each in ranks:
        assert torch.equal(each["trained"], each["alone"])
        assert torch.equal(each["validated"], ranks[0]["alone"])
    assert not torch.equal(ranks[0]["alone"], ranks[1]["alone"])


class Tempered(nn.Module):
    """A loss with a weight of its own."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, label):
        return functional.mse_loss(output * self.scale, label)


class Searching(nn.Linear):
    """Runs backward passes of its own, as many as its rank has."""

    def forward(self, x):
        for _ in range(horovod_spark_ext.rank()):
            with torch.enable_grad():
                (0 * self.bias.sum()).backward()
        return super().forward(x)[:, 0]


@pytest.mark.release
def test_the_built_in_loop_averages_a_losss_parameter_and_leaves_a_modules_own_passes_alone(regression):
    def parts():
        torch.manual_seed(0)
        network, loss = Searching(3, 1), Tempered()
        return network, loss, torch.optim.SGD([*network.parameters(), loss.scale], 0.02)

    network, loss, optimizer = parts()
    estimator = Torch().estimator(model=network, loss=loss, optimizer=optimizer, backend=LocalBackend(3))
    model = estimator.setParams(batch_size=8, epochs=3, scale_lr=False).fit_on_parquet(**regression.paths)
    network, loss, optimizer = parts()
    x, y = (torch.tensor(each, dtype=torch.float32) for each in (regression.x, regression.y))
    for _ in range(3):
        loss(functional.linear(x, network.weight, network.bias)[:, 0], y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert abs(loss.scale - 1) > 0.01
    torch.testing.assert_close(model.getModel().state_dict(), network.state_dict())


def skips_backward(ctx, net, optimizer, x):
    if ctx.rank == 0:
        net(x).sum().backward()
    optimizer.step()


def freezes_alone(ctx, net, optimizer, x):
    net.bias.requires_grad_(ctx.rank == 0)
    net(x).sum().backward()


def steps_in_backward(ctx, net, optimizer, x):
    net.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    net(x).sum().backward()


def steps_in_validation(ctx, net, optimizer, x):
    for _ in ctx.val_batches():
        with torch.enable_grad():
            net(x).sum().backward()
        optimizer.step()


def catches_an_error_in_backward(ctx, net, optimizer, x):
    for step in range(3):
        (output := net(x.requires_grad_())).register_hook(
            lambda gradient, step=step: gradient * (1 / (step - 1))
        )
        with suppress(ZeroDivisionError):
            output.sum().backward()


MISTAKES = {
    skips_backward: r"Rank 1 reached optimizer\.step\(\) without a backward\(\) that other ranks have called",
    freezes_alone: "Rank 0 trains 2 tensors and rank 1 trains 1",
    steps_in_backward: r"optimizer\.step\(\) was called inside backward\(\)",
    steps_in_validation: "gradients that are not averaged over ranks",
    catches_an_error_in_backward: r"An earlier backward\(\) failed",
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.release_except("skips_backward")
def test_a_loop_whose_ranks_would_drift_apart_is_refused(mistake, regression):
    def train(ctx):
        # Only a network of several buckets sends any during a backward pass.
        net = ctx.prepare(nn.Linear(3, 100_000 if mistake is catches_an_error_in_backward else 1))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in ctx.epochs():
            mistake(ctx, net, optimizer, torch.ones(1, 3))
        return net

    engine = {"collective": "native"} if mistake is catches_an_error_in_backward else {}
    with pytest.raises(WorkerError, match=MISTAKES[mistake]):
        own(train, 2, **engine).fit_on_parquet(**regression.paths)


@pytest.mark.parametrize("is_alike", [False, pytest.param(True, marks=pytest.mark.release)])
def test_noise_that_each_rank_draws_for_itself_gets_one_warning(is_alike, regression, capfd):
    def train(ctx):
        net, generator = ctx.prepare(nn.Linear(3, 1)), torch.Generator() if is_alike else None
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        ctx.track(model=net)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                net(batch["x"].float()).mean().backward()
                net.bias.grad.add_(torch.randn(1, generator=generator))
                optimizer.step()
                optimizer.zero_grad()
        return net

    own(train, 2).fit_on_parquet(**regression.paths)
    assert capfd.readouterr().err.count("The weight 'bias' differs between ranks 0 and 1") == (not is_alike)


def test_a_fit_in_the_driver_leaves_torchs_backward_alone(regression):
    plain = torch.autograd.backward

    def train(ctx):
        net = ctx.prepare(nn.Linear(3, 1))
        ctx.track(model=net)
        for _ in ctx.epochs():
            ctx.log(is_plain=float(torch.autograd.backward is plain))
        return net

    assert own(train, 1).fit_on_parquet(**regression.paths).getEpochMetrics()[0]["is_plain"] == 1
