"""LightningModules with every kind of state that a resume could lose."""

import pytorch_lightning as pl
import torch
from torch.optim import lr_scheduler
from torchmetrics import MeanAbsoluteError

from tests.lightning_api.modules import Regression
from tests.recovery.networks import Noisy


class Scheduled(pl.LightningModule):
    def __init__(self, plateau=False):
        super().__init__()
        self.network, self.error, self.plateau = Noisy(), MeanAbsoluteError(), plateau
        self.register_buffer("counts", torch.zeros(3))

    def forward(self, x):
        return self.network(x)

    def on_train_epoch_start(self):
        # No checkpoint holds the first, and the others must not happen twice.
        self.network.layers[0].requires_grad_(self.current_epoch != 1)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        self.counts[0] += 1

    def training_step(self, batch, batch_idx):
        self.counts[1:] += torch.tensor([batch_idx, self.trainer.is_last_batch])
        output = self(batch["x"])
        loss = ((output - batch["y"]) ** 2).mean()
        self.error(output, batch["y"])
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", ((self(batch["x"]) - batch["y"]) ** 2).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        schedule = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}
        if self.plateau:
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=1, threshold=0.5)
            schedule |= {"scheduler": plateau, "monitor": "val_loss", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Manual(Scheduled):
    """Gathers the gradients of three batches by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()


class Thaws(Scheduled):
    """Frozen at first. It is let go once, and asks once to stop."""

    def on_train_start(self):
        self.network.layers[:2].requires_grad_(False).eval()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.network.requires_grad_(True).train()
            self.trainer.should_stop = True


class Cycled(Regression):
    """Logs each epoch's last rate."""

    def on_train_batch_start(self, batch, batch_idx):
        self.rate = self.trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_epoch_end(self):
        self.log("rate", self.rate)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}
