"""Networks with every kind of state that a resume could lose."""

import random

import numpy as np
import torch
from torch import nn


class Noisy(nn.Module):
    """Draws from all three generators, and keeps statistics."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, x):
        noise = (random.random() + np.random.rand()) / 10 if self.training else 0
        return self.layers(x + noise)[:, 0]


def steps_late(model, optimizer, align, loss_fn, inputs, labels, weights, passes, batch_idx):
    """A train_minibatch_fn that leaves each update to the next batch."""
    if batch_idx:
        optimizer.step()
        optimizer.zero_grad()
    outputs, labels = align(model(*inputs), labels)
    loss = loss_fn(outputs, labels, weights)
    loss.backward()
    return outputs, loss
