"""Trains a transformer on scikit-learn's handwritten digits, with its weights split among Spark's task slots.

Raise WIDTH and DEPTH for a network that no single worker could hold. Nothing else has to change.

The images are from the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak.
"""

import os
import sys

import torch
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from torch import nn

from horovod_spark_ext.torch import TorchEstimator

WIDTH, DEPTH = 128, 4


class RowTransformer(nn.Module):
    """Reads an image as a sequence of its 8 rows. Nothing in it knows about sharding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.positions = nn.Parameter(torch.randn(8, WIDTH) / 2)
        # A worker gathers the weights of one entry of this list at a time.
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(DEPTH)
        )
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(pixels.view(-1, 8, 8) / 16) + self.positions
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden.mean(dim=1))


def main(spark: SparkSession) -> float:
    images, digits = load_digits(return_X_y=True)
    rows = [(image.tolist(), int(digit)) for image, digit in zip(images, digits, strict=True)]
    held_out = spark.createDataFrame(rows[::5], "pixels array<float>, digit long")
    del rows[::5]
    train = spark.createDataFrame(rows, held_out.schema)

    estimator = TorchEstimator(
        model_fn=RowTransformer,  # Each worker calls it. The driver never holds the weights.
        sharding="full",
        optimizer_fn=lambda network: torch.optim.AdamW(network.parameters(), 1e-3),
        max_grad_norm=1.0,
        loss=nn.CrossEntropyLoss(),
        metrics="accuracy",
        feature_cols=["pixels"],
        label_cols=["digit"],
        batch_size=64,  # Shared among all the slots.
        epochs=6,
        validation=0.1,
        random_seed=0,
    )
    accuracy = estimator.fit(train).evaluate(held_out)["accuracy"]
    print(f"Accuracy on {held_out.count()} held-out digits: {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false")
    main(builder.config("spark.ui.enabled", "false").getOrCreate())
