"""Networks whose layers are just large enough to be gathered apart, and one process's training of them."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 256
ROWS = 24
MAX_NORM = 0.05


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dense = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rare = nn.Parameter(torch.randn(WIDTH) / 8)
        self.unused = nn.Linear(2, 2)

    def forward(self, hidden, is_rare):
        hidden = self.dense(self.norm(hidden))
        return hidden + is_rare[:, None, None] * self.rare if is_rare.any() else hidden


class Net(nn.Module):
    """It has each habit that a network built on the meta device, or FSDP by itself, would get wrong."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.mix, self.tied = nn.Linear(WIDTH, 5), nn.Linear(WIDTH, 5)
        self.tied.weight = self.mix.weight
        self.scale = nn.Parameter(torch.tensor(0.5), requires_grad=False)
        self.register_buffer("table", torch.rand(2, WIDTH), persistent=False)
        self.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.normal_(layer.weight, std=0.05))
        self.blocks[0].dense.weight.data[::2] *= 2
        self.blocks[1].requires_grad_(False)

    def run(self, block, *inputs):
        return block(*inputs)

    def forward(self, x):
        hidden = self.first(x)[:, None] + self.table
        for block in self.blocks:
            change = self.run(block, hidden, x[:, 0] == 0)  # Only one row, and so one rank, uses `rare`.
            change += hidden  # The block has returned a view.
            hidden = torch.tanh(change)
        return (self.mix(hidden) * self.scale + self.tied(hidden)).mean((1, 2))


def sgd(network):
    return torch.optim.SGD(network.parameters(), 0.5, momentum=0.9, weight_decay=0.01)


def rows(count=ROWS):
    x = np.random.default_rng(count).normal(size=(count, 3)).astype(np.float32)
    x[:, 0] = np.arange(count) / 8
    return x, x.sum(1)


def one_process(updates, build=Net, optimizer_fn=sgd):
    """``updates`` lists each one's rows. A number stands for updates on every row, in whatever order."""
    torch.manual_seed(0)
    network = build()
    optimizer, (x, y) = optimizer_fn(network), map(torch.from_numpy, rows())
    norms = []
    for picked in [slice(None)] * updates if isinstance(updates, int) else updates:
        optimizer.zero_grad()
        F.mse_loss(network(x[picked]), y[picked]).backward()
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), MAX_NORM))
        optimizer.step()
    assert not norms or max(norms) > MAX_NORM, "nothing was clipped"
    return network


def train(ctx):
    network = ctx.prepare(Net())
    optimizer = sgd(network)
    ctx.track(network=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            loss = F.mse_loss(network(batch["x"]), batch["y"])
            ctx.backward(loss)
            ctx.log(loss=loss, norm=nn.utils.clip_grad_norm_(network.parameters(), MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()
        for batch in ctx.val_batches():
            ctx.log(val_loss=F.mse_loss(network(batch["x"]), batch["y"]))
    return network


LOOPS = {
    "builtin": {"model_fn": Net, "optimizer_fn": sgd, "loss": nn.MSELoss(), "max_grad_norm": MAX_NORM},
    "train_fn": {"train_fn": train},
}


def tensors_of(network):
    found = (*network.parameters(), *network.buffers())
    return np.concatenate([each.detach().numpy().ravel() for each in found])
