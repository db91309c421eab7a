"""The network for Lightning. It is apart, so that the other workers do not import Lightning."""

import pytorch_lightning as pl
from torch.nn import functional

from tests.gpu.networks import adamw


class Classifier(pl.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.network = build()

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return functional.binary_cross_entropy_with_logits(self(batch["x"]), batch["y"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=len(batch["y"]))

    def configure_optimizers(self):
        return adamw(self)
