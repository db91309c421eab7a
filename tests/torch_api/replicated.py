"""A network whose gradients fill several of DDP's buckets, and the loops that train it."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.first, self.middle, self.last = nn.Linear(3, 600), nn.Linear(600, 600), nn.Linear(600, 1)
            self.unused = nn.Linear(3, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x.float()).tanh()).tanh())[:, 0]


class WideModule(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return functional.mse_loss(self(batch["x"]), batch["y"].float())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return sgd(self)


def sgd(network):
    return torch.optim.SGD(network.parameters(), 0.01, 0.9)


def train(network, ctx):
    network = ctx.prepare(network)
    optimizer = sgd(network)
    ctx.track(model=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            functional.mse_loss(network(batch["x"]), batch["y"].float()).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)  # So only a first step's gradients are new tensors.
    return network


class Profiled(Wide):
    """Counts the allreduces that began before its second step's backward pass reached the first layer."""

    profile = None

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("early", torch.tensor(0))

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps == 2:
            Profiled.profile = torch.autograd.profiler.profile().__enter__()
        if self.training and self.steps == 3:
            Profiled.profile.__exit__(None, None, None)
            events = sorted(Profiled.profile.function_events, key=lambda each: each.time_range.start)
            names = [each.name for each in events]
            layers = [index for index, name in enumerate(names) if name == "AddmmBackward0"]
            self.early += names[layers[0] : layers[-1]].count("c10d::allreduce_")
        return super().forward(x)
