"""LightningModules with blocks large enough to be FSDP's units, for workers to import."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional

WIDTH = 256


def layers(width=WIDTH, blocks=4):
    torch.manual_seed(1)
    hidden = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(blocks)]
    return nn.Sequential(nn.Linear(3, width), *hidden, nn.Linear(width, 1))


def adamw(module):
    # Adam magnifies the rounding of a gradient that is smaller than its epsilon.
    return torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], 1e-3, eps=1e-3)


class Deep(pl.LightningModule):
    """Its step calls a layer directly, and reads a bare weight."""

    def __init__(self, width=WIDTH, blocks=4):
        super().__init__()
        self.save_hyperparameters()
        self.shift = nn.Parameter(torch.full((1,), 0.5))
        self.make_layers()

    def make_layers(self):
        self.layers = layers(**self.hparams)

    def forward(self, x):
        return self.layers(x)[:, 0] + self.shift

    def loss(self, batch):
        return functional.mse_loss(self.layers(batch["x"])[:, 0] + self.shift, batch["y"])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", functional.mse_loss(self(batch["x"]), batch["y"]))

    def configure_optimizers(self):
        return adamw(self)


class Late(Deep):
    """It builds its layers in `configure_model`."""

    def make_layers(self):
        pass

    def configure_model(self):
        if not hasattr(self, "layers"):
            self.layers = layers(**self.hparams)


class SelfSharding(Late):
    """It is written for Lightning's `ModelParallelStrategy`, and builds anew at each call."""

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        self.layers = layers(**self.hparams)
        for block in self.layers[1:3]:
            fully_shard(block, mesh=self.device_mesh["data_parallel"])


class Manual(Deep):
    """It does by hand what the Trainer is asked for elsewhere: two batches an update, and clipping."""

    def __init__(self, width=WIDTH, blocks=4):
        super().__init__(width, blocks)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(functional.mse_loss(self(batch["x"]), batch["y"]) / 2)
        if batch_idx % 2:
            self.clip_gradients(self.optimizers(), 0.5, "norm")
            self.optimizers().step()
            self.optimizers().zero_grad()


class BestAtFirst(Deep):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.current_epoch))

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.layers[0].weight.norm())


def frozen_base(width=WIDTH, blocks=4):
    module = Deep(width, blocks)
    module.layers[:-1].requires_grad_(False)
    return module
