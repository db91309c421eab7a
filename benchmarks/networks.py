"""The workloads' network in PyTorch."""

import torch
from torch import nn

from benchmarks.workloads import HIDDEN


class Network(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, *columns: torch.Tensor) -> torch.Tensor:
        return self.layers((columns[0] if len(columns) == 1 else torch.cat(columns, 1)).float())
