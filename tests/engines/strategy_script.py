"""A plain Lightning program that each process of horovodrun runs."""

import json
import sys
from pathlib import Path

import lightning.pytorch as other
import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

from horovod_spark_ext.lightning import HorovodStrategy
from tests.lightning_api.modules import Regression

folder = Path(sys.argv[1])
arrays = np.load(folder / "rows.npz")
rows = [{"x": x, "y": y} for x, y in zip(arrays["x"], arrays["y"], strict=True)]
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "num_sanity_val_steps": 0,
}


class Automatic(Regression):
    def __init__(self):
        super().__init__()
        self.label_sum = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.label_sum.update(batch["y"])
        self.log("label_sum", self.label_sum)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Manual(other.LightningModule):
    def __init__(self, rank):
        super().__init__()
        self.automatic_optimization = False
        # Rank 1 starts elsewhere, and must be given rank 0's weights.
        self.slope, self.offset = (
            torch.nn.Parameter(torch.full(shape, 1.0 * rank)) for shape in ((3,), (1,))
        )

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(((batch["x"] @ self.slope + self.offset - batch["y"]) ** 2).mean())
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([each], 0.02, 0.5) for each in self.parameters()]


def in_order(trainer):
    return DataLoader(rows, 3, sampler=DistributedSampler(rows, 2, trainer.global_rank, shuffle=False))


def weights(module):
    return torch.cat([each.detach().ravel() for each in module.parameters()]).tolist()


first = pl.Trainer(
    strategy=HorovodStrategy(), max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1.0, **QUIET
)
first.fit(automatic := Automatic(), in_order(first), DataLoader(rows, 4))
second = other.Trainer(
    strategy=HorovodStrategy(scale_lr=False, package="lightning.pytorch"), max_epochs=1, **QUIET
)
second.fit(manual := Manual(second.global_rank), in_order(second))
found = {
    "automatic": weights(automatic),
    "manual": weights(manual),
    "label_sum": first.callback_metrics["label_sum"].item(),
}
(folder / f"rank-{first.global_rank}.json").write_text(json.dumps(found))
