"""Networks whose table starts with each row's number in it, so that a misplaced row shows."""

import pytorch_lightning as pl
import torch
from torch import nn

from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import ShardedEmbedding, ShardedEmbeddingBag, TorchEstimator


class Numbered(nn.Module):
    """Gives the mean of an id's row, half of it through a tied layer."""

    def __init__(self, rows, width):
        super().__init__()
        self.table = ShardedEmbedding(rows, width)
        self.table.held_rows()[:] = torch.arange(self.table.held.start, self.table.held.stop)[:, None]
        self.tied = ShardedEmbeddingBag(1, width)
        self.tied.weight, self.tied.num_embeddings = self.table.weight, rows
        self.unused = nn.Parameter(torch.zeros(3))

    def forward(self, id):
        return (self.table(id) + self.tied(id[:, None])).mean(dim=1) / 2 + 0 * self.unused.sum()


class NumberedModule(Numbered, pl.LightningModule):
    def __init__(self, rows, width, rate):
        super().__init__(rows, width)
        self.rate = rate

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch["id"]), batch["y"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self(batch["id"]), batch["y"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def estimator(loop, rows, width, rate, **params):
    """Train with SGD in the "built-in" loop, under a "train_fn" or in "lightning"."""

    def train(ctx):
        network = ctx.prepare(Numbered(rows, width))
        optimizer = torch.optim.SGD(network.parameters(), rate)
        ctx.track(network=network, optimizer=optimizer)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                ctx.backward(nn.functional.mse_loss(network(batch["id"]), batch["y"]))
                optimizer.step()
                optimizer.zero_grad()
        return network

    params = {"feature_cols": ["id"], "label_cols": ["y"], "verbose": 0, **params}
    if loop == "train_fn":
        return TorchEstimator(train_fn=train, **params)
    if loop == "lightning":
        return LightningEstimator(model_fn=lambda: NumberedModule(rows, width, rate), **params)
    return TorchEstimator(
        model_fn=lambda: Numbered(rows, width),
        optimizer_fn=lambda network: torch.optim.SGD(network.parameters(), rate),
        loss=nn.MSELoss(),
        **params,
    )
