"""LightningModules and callbacks for workers to import."""

import json
from pathlib import Path

import pytorch_lightning as pl
import torch

from tests.torch_api.networks import zero_linear


class Regression(pl.LightningModule):
    def __init__(self, width=3, lr=0.02, momentum=0.5, bias=True, dropout=0.0):
        super().__init__()
        self.network = zero_linear(width, bias, dropout)
        self.lr, self.momentum = lr, momentum

    def forward(self, x):
        return self.network(x)

    def errors(self, batch):
        return (self(batch["x"])[:, 0] - batch["y"]) ** 2 * batch.get("weight", 1)

    def training_step(self, batch, batch_idx):
        loss = self.errors(batch).mean()
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.errors(batch).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, self.momentum)


class Witness(pl.Callback):
    """Writes what each rank saw and decided."""

    def __init__(self, folder):
        self.folder, self.epochs = Path(folder), []

    def on_train_epoch_end(self, trainer, module):
        self.epochs.append({name: value.tolist() for name, value in trainer.callback_metrics.items()})

    def on_train_end(self, trainer, module):
        saver = trainer.checkpoint_callback
        seen = {
            "epochs": self.epochs,
            "steps": trainer.global_step,
            "best": saver and Path(saver.best_model_path).name,
            "state": {name: value.tolist() for name, value in module.state_dict().items()},
        }
        (self.folder / f"witness-{trainer.global_rank}").write_text(json.dumps(seen))

    def of(self, rank):
        return json.loads((self.folder / f"witness-{rank}").read_text())
