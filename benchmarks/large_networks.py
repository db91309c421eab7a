"""The large network, which notes when each of its steps begins, and the loops that train it.

Run as a program, it is one rank of plain DistributedDataParallel.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch._dynamo  # Every optimizer imports it, so it counts among a worker's imports.
from torch import distributed, nn

from benchmarks.workloads import WORKERS

LAYERS = 24
FEATURES = 16
HEAD_WIDTH = 64
BATCH_SIZE = 16
STEPS = 10
LEARNING_RATE = 1e-5


def note(notes: str, **values: float) -> None:
    """Add a line to this process's file in the folder `notes`."""
    with Path(notes, str(os.getpid())).open("a") as file:
        print(json.dumps(values), file=file)


class Network(nn.Module):
    def __init__(self, width: int, notes: str, is_frozen: bool = False) -> None:
        super().__init__()
        note(notes, imports=psutil.Process().memory_info().rss)
        self.notes = notes
        self.first = nn.Linear(FEATURES, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(LAYERS))
        self.requires_grad_(not is_frozen)
        self.head = nn.Sequential(nn.Linear(width, HEAD_WIDTH), nn.ReLU(), nn.Linear(HEAD_WIDTH, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training:
            note(self.notes, step=time.time())
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x.relu()) / LAYERS
        return self.head(x)[:, 0]


def adamw(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], LEARNING_RATE)


def own_loop(build: Any, ctx: Any) -> nn.Module:
    network = ctx.prepare(build())
    optimizer = adamw(network)
    ctx.track(model=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            loss = nn.functional.mse_loss(network(batch["x"]), batch["y"])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ctx.log(loss=loss)
    return network


def plain_ddp(width: str, notes: str, meeting_file: str, rank: str) -> None:
    distributed.init_process_group("gloo", f"file://{meeting_file}", rank=int(rank), world_size=WORKERS)
    network = nn.parallel.DistributedDataParallel(Network(int(width), notes))
    optimizer = adamw(network)
    for x in torch.randn(STEPS, BATCH_SIZE, FEATURES):
        nn.functional.mse_loss(network(x), x[:, 0] - x[:, 1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.barrier()
    os._exit(0)


if __name__ == "__main__":
    plain_ddp(*sys.argv[1:])
