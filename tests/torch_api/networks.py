"""Plain modules for workers to import."""

import torch
from torch import nn


def zero_linear(width=3, bias=True, dropout=0.0):
    network = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, 1, bias=bias))
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    return network


class TwoHeads(nn.Module):
    """Ids for a table and numbers for a layer, to a regression and a classification."""

    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(30, 2, sparse=sparse)
        self.amount = nn.Linear(6, 1)
        self.kind = nn.Linear(6, 3)
        self.unused = nn.Linear(1, 1)

    def forward(self, item, count, x):
        joined = torch.cat([self.table(item), count, x], dim=1)
        return self.amount(joined), self.kind(joined)


class Remembers(nn.Module):
    """Gives an id's last digit, which a float32 loses above 2**24."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(10.0)[:, None], freeze=False)

    def forward(self, item):
        return self.table(item.long() % 10)
