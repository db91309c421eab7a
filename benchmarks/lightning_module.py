"""The workloads' network for Lightning. It is apart, so that the floors do not import Lightning."""

import pytorch_lightning as pl
import torch
from torch import nn

from benchmarks.workloads import LEARNING_RATE, peak_mebibytes


class Regression(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.network(features)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return nn.functional.mse_loss(self(batch["features"])[:, 0], batch["label"])

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx))

    def on_train_epoch_end(self) -> None:
        self.log("peak_mebibytes", peak_mebibytes(), reduce_fx="max")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)
