import pytorch_lightning as pl
import torch

from horovod_spark_ext.torch import ShardedEmbedding
from tests.embeddings.networks import OPTIMIZERS, Recommender, optimizer_of


class Automatic(Recommender, pl.LightningModule):
    def __init__(self, name="sgd", may_skip=True):
        super().__init__()
        self.name, self.may_skip = name, may_skip

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return optimizer_of(self.name, self)


class Listing(Automatic):
    """It lists its parameters while its tables are not yet sharded."""

    def __init__(self):
        super().__init__("adagrad")
        self.listed = list(self.parameters())

    def configure_optimizers(self):
        kind, _, settings = OPTIMIZERS[self.name]
        return kind(self.listed, **settings)


class Manual(Automatic):
    """It has torch's usual pair of optimizers for sparse gradients."""

    def __init__(self, is_bare):
        super().__init__("adam")
        self.automatic_optimization, self.is_bare = False, is_bare
        self.may_skip = not is_bare

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        loss.backward() if self.is_bare else self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
        for optimizer in self.optimizers():
            optimizer.zero_grad()

    def configure_optimizers(self):
        dense, sparse, settings = OPTIMIZERS["adam"]
        tables = [self.users.weight, self.rare.weight, self.items.weight]
        return dense(self.head.parameters(), **settings), sparse(tables, **settings)


class Wide(pl.LightningModule):
    """Its table is too large to be gathered at once, and its loss rises with each epoch."""

    def __init__(self):
        super().__init__()
        self.table = ShardedEmbedding(40, 1 << 16)
        with torch.no_grad():
            self.table.weight.copy_(torch.arange(40.0)[:, None])

    def forward(self, user):
        return self.table(user).mean(1)

    def training_step(self, batch, batch_idx):
        return -self.table(batch["user"]).sum(1).mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch["user"]).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)
