"""A user's whole job, for an environment that has one framework: python job.py torch|lightning|keras"""

import sys

from pyspark.sql import SparkSession

from horovod_spark_ext.common.store import Store


def with_torch(**params):
    import torch

    from horovod_spark_ext.torch import TorchEstimator

    network = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    return TorchEstimator(model=network, optimizer=optimizer, loss=torch.nn.MSELoss(), **params)


def with_lightning(**params):
    import pytorch_lightning as pl
    import torch

    from horovod_spark_ext.lightning import LightningEstimator

    class Line(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def forward(self, x):
            return self.layer(x).squeeze(1)

        def training_step(self, batch, batch_idx):
            return torch.nn.functional.mse_loss(self(batch["x"]), batch["y"])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return LightningEstimator(model=Line(), **params)


def with_keras(**params):
    import keras

    from horovod_spark_ext.keras import KerasEstimator

    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    return KerasEstimator(model=network, optimizer=keras.optimizers.SGD(0.1), loss="mse", **params)


if __name__ == "__main__":
    spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    df = spark.range(2000).selectExpr("array(rand(1), rand(2)) as x").selectExpr("x", "x[0] - 2 * x[1] as y")
    estimator = globals()[f"with_{sys.argv[1]}"](
        feature_cols=["x"],
        label_cols=["y"],
        num_proc=2,
        epochs=8,
        validation=0.1,
        store=Store.create("store"),
        run_id="first",
    )
    model = estimator.fit(df)
    model.save("model")
    [(error,)] = type(model).load("model").transform(df).selectExpr("avg(abs(y - y__output))").collect()
    print(f"Mean error: {error}")
    try:
        model.plot_history("history.png")
    except ImportError as missing:
        print(missing)
