"""A network with one output for each kind of loss, which notes the rows that it trains on."""

import json
from pathlib import Path

import torch
from torch import nn

import horovod_spark_ext


class Heads(nn.Module):
    def __init__(self, widths, notes):
        super().__init__()
        self.body = nn.Linear(3, 4)
        self.heads = nn.ModuleList(nn.Linear(4, width) for width in widths)
        self.notes = notes

    def forward(self, x):
        if self.training and self.notes is not None:
            with Path(self.notes, f"rank-{horovod_spark_ext.rank()}").open("a") as file:
                print(json.dumps([round(each * 64) for each in x[:, 0].tolist()]), file=file)
        hidden = torch.tanh(self.body(x))
        return [head(hidden) for head in self.heads]
