"""The network of benchmarks.embeddings, its rows, and the notes that it takes of its steps."""

import time
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.large_networks import note

WORKERS = 4
WIDTH = 64
BATCH_SIZE = 1024  # For each worker.
HISTORY = 20
UNTIMED, STEPS = 10, 60
LEARNING_RATE = 0.01
# How many ids a row has, and whether they follow Zipf's law as real ones do, or are all equally likely.
WORKLOADS = {"ids": (1, False), "bags": (HISTORY, True), "uniform-bags": (HISTORY, False)}


def make_rows(workload: str, table_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the labels of all steps. The frequent ids are spread over the table."""
    (length, is_skewed), random = WORKLOADS[workload], np.random.default_rng(0)
    shape = (STEPS * WORKERS * BATCH_SIZE, length)
    if is_skewed:
        ranks = (table_rows ** random.random(shape)).astype(np.int64)  # The k-th is drawn 1/k as often.
        ids = ranks * 2_654_435_761 % table_rows
    else:
        ids = random.integers(table_rows, size=shape)
    return ids, (ids[:, 0] % 2).astype(np.float32)


class Head(nn.Module):
    """The dense layers. They write their notes only in the last step, so that no step waits for a file."""

    def __init__(self, notes: str) -> None:
        super().__init__()
        note(notes, imports=psutil.Process().memory_info().rss)
        self.layers = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))
        self.notes, self.clocks = notes, []

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.clocks.append((time.perf_counter(), time.process_time()))
            if len(self.clocks) == STEPS:
                wall, cpu = np.diff(self.clocks[UNTIMED:], axis=0).T
                note(self.notes, step=float(np.median(wall)), cpu=float(cpu.mean()))
        return self.layers(vectors)[:, 0]


class Network(nn.Module):
    def __init__(self, workload: str, table_rows: int, notes: str) -> None:
        from horovod_spark_ext.torch import ShardedEmbedding, ShardedEmbeddingBag

        super().__init__()
        self.head = Head(notes)
        if workload == "ids":
            self.table: nn.Module = ShardedEmbedding(table_rows, WIDTH)
        else:
            self.table = ShardedEmbeddingBag(table_rows, WIDTH, mode="sum")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.table(ids).flatten(1))


def adagrad(network: nn.Module) -> Any:
    return torch.optim.Adagrad(network.parameters(), LEARNING_RATE)
