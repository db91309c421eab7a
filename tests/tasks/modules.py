import pytorch_lightning as pl
import torch

from tests.tasks.networks import LR, torch_network


class Classifier(pl.LightningModule):
    def __init__(self, width, loss=torch.nn.functional.cross_entropy):
        super().__init__()
        self.network, self.loss = torch_network(width), loss

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch["x"]), batch["y"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)
