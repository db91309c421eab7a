"""Trains a LightningModule on scikit-learn's handwritten digits, on two Spark workers.

The images are from the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak.
"""

import os
import sys

import pytorch_lightning as pl
import torch
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession, functions
from sklearn.datasets import load_digits
from torch import nn

from horovod_spark_ext.lightning import LightningEstimator


class Digits(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels / 16)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch["pixels"]), batch["digit"])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        scores = self(batch["pixels"])
        self.log("val_loss", nn.functional.cross_entropy(scores, batch["digit"]))
        self.log("val_accuracy", (scores.argmax(dim=1) == batch["digit"]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003)


def main(spark: SparkSession) -> float:
    images, digits = load_digits(return_X_y=True)
    rows = [(Vectors.dense(image), int(digit)) for image, digit in zip(images, digits, strict=True)]
    held_out = spark.createDataFrame(rows[::5], ["pixels", "digit"])
    del rows[::5]
    # Sorted by label, the worst order to train in. The reader mixes the rows.
    train = spark.createDataFrame(sorted(rows, key=lambda row: row[1]), ["pixels", "digit"])

    torch.manual_seed(0)
    estimator = LightningEstimator(
        model=Digits(),
        feature_cols=["pixels"],
        label_cols=["digit"],
        num_proc=2,
        epochs=40,
        validation=0.15,
        random_seed=0,
        patience=5,
    )
    model = estimator.fit(train)

    scores = vector_to_array("digit__output")
    guess = functions.array_position(scores, functions.array_max(scores)) - 1
    is_right = (guess == functions.col("digit")).cast("double")
    [(accuracy, count)] = (
        model.transform(held_out).agg(functions.avg(is_right), functions.count("*")).collect()
    )
    epochs = model.getEpochMetrics()
    best = epochs[model.getBestEpoch()]
    print(f"Kept epoch {best['epoch'] + 1} of {len(epochs)}, with val_loss {best['val_loss']:.4f}")
    print(f"Accuracy on {count} held-out digits: {accuracy:.3f}")
    return float(accuracy)


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false")
    main(builder.config("spark.ui.enabled", "false").getOrCreate())
