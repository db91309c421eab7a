"""What cannot train on shards as it does in one process is refused with the cause and the remedy."""

import pytest
import torch
from torch import nn

from horovod_spark_ext import Compression
from horovod_spark_ext.common.backend import WorkerError
from tests.sharding.networks import LOOPS, WIDTH, Net, sgd


def with_weight(weight):
    network = nn.Linear(3, 1)
    network.extra = nn.Parameter(weight(network))
    return network


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"collective": "horovod"}, "runs on torch.distributed"),
        ({"gradient_compression": Compression.fp16}, "Leave gradient_compression out"),
        ({"train_minibatch_fn": print}, "Write the loop as a train_fn"),
        ({"sharding": "hybrid"}, "'full'"),
    ],
)
def test_settings_that_need_whole_gradients(sharded, paths, params, message):
    with pytest.raises(ValueError, match=message):
        sharded(**LOOPS["builtin"] | params).fit_on_parquet(**paths)


def test_an_old_torch(sharded, paths, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cpu")
    with pytest.raises(ValueError, match=r"needs torch 2\.13 or later, but this is 2\.4\.1"):
        sharded(**LOOPS["train_fn"]).fit_on_parquet(**paths)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(nn.Embedding(3, 1, sparse=True)), "'0', which has sparse gradients"),
        (lambda: nn.Embedding(3, 1, max_norm=1), "has max_norm"),
        (lambda: torch.jit.script(nn.Linear(3, 1)), "the network, which is TorchScript"),
        (lambda: nn.LazyLinear(1), "'weight', which is lazy"),
        (lambda: nn.Linear(3, 1, device="meta"), "has no values. Build the network on the CPU"),
        (lambda: with_weight(lambda _: torch.tensor(1.0)), r"'extra', which has no axis.*\(1,\)"),
        (lambda: with_weight(lambda layer: layer.weight.detach().t()), "shares its memory with"),
    ],
)
def test_networks(sharded, paths, build, message):
    with pytest.raises(ValueError, match=message):
        sharded(model=build(), optimizer_fn=sgd, loss=nn.MSELoss()).fit_on_parquet(**paths)


@pytest.mark.parametrize("name", ["LBFGS", "SparseAdam", "Adafactor", "Rprop"])
def test_optimizers(sharded, paths, name):
    network = nn.Linear(3, 1)
    optimizer = getattr(torch.optim, name)(network.parameters())
    with pytest.raises(ValueError, match=f"{name} cannot update sharded weights"):
        sharded(model=network, optimizer=optimizer, loss=nn.MSELoss()).fit_on_parquet(**paths)


class ReadsItsLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        return x @ self.layers[0].weight[:3]


def stale_optimizer(ctx):
    network = Net()
    optimizer = sgd(network)
    ctx.prepare(network)
    optimizer.zero_grad()


def gradient_penalty(ctx):
    x = torch.ones(2, 3, requires_grad=True)
    torch.autograd.grad(ctx.prepare(Net())(x).sum(), x, create_graph=True)


def loose_weight(ctx):
    network = ctx.prepare(Net())
    ctx.track(optimizer=torch.optim.SGD([*network.parameters(), nn.Parameter(torch.ones(2))]))


@pytest.mark.release
@pytest.mark.parametrize(
    ("train", "message"),
    [
        (stale_optimizer, "Make optimizers and lists of parameters after ctx.prepare"),
        (gradient_penalty, "create_graph=True cannot be used"),
        (lambda ctx: ctx.prepare(ctx.prepare(Net()).first), "shares weights with a network"),
        (loose_weight, r"shape \[2\] that is in no sharded network"),
        (lambda ctx: ctx.track(o=torch.optim.LBFGS(ctx.prepare(Net()).parameters())), "LBFGS cannot update"),
        (lambda ctx: ctx.prepare(nn.Linear(3, 1 + ctx.rank)), "Rank 1 built a network whose weights differ"),
        (lambda ctx: ctx.prepare(nn.Embedding(3, 1, sparse=True)), "has sparse gradients"),
        (lambda ctx: ctx.prepare(ReadsItsLayers())(torch.ones(1, 3)), "on a layer that holds both"),
    ],
)
def test_what_only_a_worker_sees(sharded, paths, train, message):
    with pytest.raises(WorkerError, match=message):
        sharded(train_fn=train).fit_on_parquet(**paths)
