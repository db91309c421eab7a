"""A network that notes where and in which type it computes, and the loops that train it."""

import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import horovod_spark_ext

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
FEATURES = 8
MAX_GRAD_NORM = 0.5


class Network(nn.Module):
    """Rank 0 adds a line to the file `notes` at each training step, and is killed at line `killed_at`."""

    def __init__(self, notes, *, killed_at=None, dropout=0.1, is_frozen=False):
        super().__init__()
        self.notes, self.killed_at = Path(notes), killed_at
        torch.manual_seed(0)
        self.base = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Dropout(dropout))
        self.base.requires_grad_(not is_frozen)
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        hidden = self.base(x)
        if self.training and horovod_spark_ext.rank() == 0:
            with self.notes.open("a") as file:
                print(hidden.device.type, hidden.dtype, file=file)
            if len(self.notes.read_text().splitlines()) == self.killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
        elif not self.training:
            self.notes.with_suffix(".eval").write_text(f"{hidden.device.type} {hidden.dtype}")
        return self.head(hidden)[:, 0]


def adamw(network):
    return torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], 0.03)


def two_optimizers(network):
    return adamw(network.base), torch.optim.SGD(network.head.parameters(), 0.1, 0.5)


def decay(optimizer, total_steps):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_steps)


def own_loop(build, ctx):
    network = ctx.prepare(build())
    optimizer = adamw(network)
    ctx.track(model=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            loss = functional.binary_cross_entropy_with_logits(network(batch["x"]), batch["y"])
            ctx.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            ctx.log(loss=loss)
        for batch in ctx.val_batches():
            ctx.log(val_loss=functional.binary_cross_entropy_with_logits(network(batch["x"]), batch["y"]))
    return network
