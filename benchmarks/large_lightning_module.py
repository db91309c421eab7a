"""The large network for Lightning. It is apart, so that the others do not import Lightning."""

import pytorch_lightning as pl
import torch
from torch import nn

from benchmarks.large_networks import Network, adamw


class Regression(pl.LightningModule):
    def __init__(self, width: int, notes: str, is_frozen: bool = False) -> None:
        super().__init__()
        self.network = Network(width, notes, is_frozen)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.network(x)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return nn.functional.mse_loss(self(batch["x"]), batch["y"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self)
