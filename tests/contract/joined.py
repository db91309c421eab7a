"""Networks of the two encoded features, for test_preprocessing.py."""

import pytorch_lightning as pl
import torch


class Joined(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(weights))

    def forward(self, categorical, continuous):
        assert categorical.dtype == torch.int64
        return torch.cat([categorical, continuous], 1) @ self.weights


class LightningJoined(Joined, pl.LightningModule):
    def error(self, batch):
        return ((self(batch["categorical"], batch["continuous"]) - batch["y"]) ** 2).mean()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.error(batch), on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.error(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)
