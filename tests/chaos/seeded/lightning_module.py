"""The module of the seeded Lightning fits. It is apart, so that other fits' workers import no Lightning."""

import pytorch_lightning as pl
from torch.nn import functional as F


class Regression(pl.LightningModule):
    def __init__(self, build, optimizer_fn):
        super().__init__()
        self.network, self.optimizer_fn = build(), optimizer_fn

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch["x"]), batch["y"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self(batch["x"]), batch["y"]))

    def configure_optimizers(self):
        return self.optimizer_fn(self.network)
