"""Whole programs that shard: a loop of the user's, a Lightning module and the example."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import TorchEstimator
from tests.manual import script


@pytest.mark.release
def test_a_train_fn_and_a_lightning_module_learn_with_no_change(spark, store, paths):
    given = {"feature_cols": ["x"], "label_cols": ["y"], "backend": LocalBackend(2), "store": store}
    given |= {"batch_size": 4, "epochs": 4}
    df = spark.read.parquet(paths["train_path"])

    def build(columns):
        blocks = [nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(4)]
        return nn.Sequential(nn.Linear(columns["x"].size, 256), *blocks, nn.Linear(256, 1))

    def train(ctx):
        network = ctx.prepare(build(ctx.columns))
        optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
        ctx.track(network=network, optimizer=optimizer)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                loss = nn.functional.mse_loss(network(batch["x"]).squeeze(1), batch["y"])
                ctx.backward(loss)
                nn.utils.clip_grad_norm_(network.parameters(), 1.0)  # The norm over all shards.
                optimizer.step()
                optimizer.zero_grad()
                ctx.log(loss=loss)
        return network

    own = TorchEstimator(train_fn=train, sharding="full", **given).fit(df)

    class Regressor(pl.LightningModule):
        def __init__(self, columns):
            super().__init__()
            self.network = build(columns)

        def forward(self, x):
            return self.network(x).squeeze(1)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.mse_loss(self(batch["x"]), batch["y"])
            self.log("loss", loss, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    lightning = LightningEstimator(
        model_fn=Regressor, sharding="full", trainer_args={"gradient_clip_val": 1.0}, **given
    ).fit(df)
    for model in (own, lightning):
        first, *_, last = model.getEpochMetrics()
        assert last["loss"] < 0.8 * first["loss"]


@pytest.mark.release
def test_the_example_reads_digits_on_every_slot(spark, capfd):
    assert script("examples/sharded_fit.py")["main"](spark) >= 0.85
    assert "Training on 2 workers with a batch of 64 rows" in capfd.readouterr().out
