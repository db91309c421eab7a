"""The frames and the network that `benchmarks.fit` times."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

EPOCHS = 3
VALIDATION = 0.1
WORKERS = 2
LEARNING_RATE = 0.001


@dataclass(frozen=True)
class Workload:
    rows: int
    width: int
    batch_size: int

    @property
    def steps(self) -> int:
        return max(1, int(self.rows * (1 - VALIDATION)) // (self.batch_size * WORKERS))

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(self.width, 64), nn.ReLU(), nn.Linear(64, 1))


WORKLOADS = {
    "wide": Workload(100_000, 846, 256),
    "clicks": Workload(1_000_000, 39, 1024),
    "tiny": Workload(1024, 2, 32),
}


def peak_mebibytes() -> float:
    """Of this process alone: Linux starts a child's ru_maxrss at its parent's size."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
