"""The workloads' network for Lightning 1 and 2. It is apart, so that the others do not import Lightning."""

import pytorch_lightning as pl
import torch
from torch import nn

from benchmarks.networks import Network
from benchmarks.workloads import LEARNING_RATE

if pl.__version__ < "2":  # It formats this enum, which Python 3.11 does otherwise than 3.10.
    pl.trainer.states.TrainerFn.__str__ = str.__str__


class Regression(pl.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = Network(width)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.network(features)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return nn.functional.mse_loss(self(batch["features"])[:, 0], batch["label"].float())

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=len(batch["label"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)
