"""One small network for PyTorch's loop, `train_fn` and Lightning, which shows its batches to the witness."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from horovod_spark_ext.torch import ShardedEmbedding, TorchEstimator
from tests.chaos.seeded import witness

_TABLE_ROWS = 37


class Net(nn.Module):
    def __init__(self, folder, has_table):
        super().__init__()
        self.folder, self.first, self.last = folder, nn.Linear(3, 8), nn.Linear(8, 1)
        self.table = ShardedEmbedding(_TABLE_ROWS, 8) if has_table else None

    def forward(self, x):
        witness.see(self.folder, x[:, 0].tolist(), self.training)
        hidden = self.first(x)
        if self.table is not None:
            hidden = hidden + self.table((x[:, 0] * witness.SCALE).round().long() % _TABLE_ROWS) / 4
        return self.last(torch.tanh(hidden))[:, 0]


def make_optimizer(network):
    """Either optimizer has a state that a restart must bring back. A table takes no momentum."""
    if network.table is not None:
        return torch.optim.Adagrad(network.parameters(), 0.02, initial_accumulator_value=0.1)
    return torch.optim.SGD(network.parameters(), 0.01, momentum=0.5)


def train(build, ctx):
    network = ctx.prepare(build())
    optimizer = make_optimizer(network)
    ctx.track(network=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            ctx.backward(F.mse_loss(network(batch["x"]), batch["y"]))
            optimizer.step()
            optimizer.zero_grad()
        for batch in ctx.val_batches():
            ctx.log(val_loss=F.mse_loss(network(batch["x"]), batch["y"]))
    return network


def estimator(fit, folder, **params):
    *state, loop = fit.split("-")
    build = partial(Net, folder, "embedding" in state)
    params |= {"sharding": "full"} if "sharded" in state else {}
    if loop == "lightning":
        from horovod_spark_ext.lightning import LightningEstimator
        from tests.chaos.seeded.lightning_module import Regression

        return LightningEstimator(model_fn=partial(Regression, build, make_optimizer), logger=False, **params)
    if loop == "train_fn":
        return TorchEstimator(train_fn=partial(train, build), **params)
    return TorchEstimator(model_fn=build, optimizer_fn=make_optimizer, loss=nn.MSELoss(), **params)


def weights(network):
    return np.concatenate([each.detach().numpy().ravel() for each in network.parameters()])
